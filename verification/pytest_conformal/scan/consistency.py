"""Validate that a column has the same unit and shape in every file."""

import re
import unicodedata
from collections.abc import Mapping

from pytest_conformal.arrays import squeeze_shape
from pytest_conformal.conformal.grid import Grid
from pytest_conformal.errors import InputError
from pytest_conformal.io.tables import Batch
from pytest_conformal.ragged_arrays import VARIABLE_SIZE_HINT
from pytest_conformal.spec.schema import Spec

_DIMENSIONLESS_UNITS = ("", "-", "1")
_SI_PREFIX = re.compile(r"^(mega|[pnumckgt])(?=[a-z])")


class UnitRegistry:
    """The units that a spec, and the files read so far, declare for each column."""

    def __init__(self, spec: Spec) -> None:
        columns = spec.inputs | spec.outputs
        self._spec_units = {name: column.unit for name, column in columns.items()}
        self._first_declarations: dict[str, tuple[str, str]] = {}  # column -> (unit, file name)

    def register_units(self, file_name: str, units: Mapping[str, str]) -> None:
        """Raise InputError if a unit conflicts with the spec or with a previous file."""
        for name, unit in units.items():
            if _normalize_unit(unit) in _DIMENSIONLESS_UNITS:
                continue
            if _is_prefix_mismatch(unit, spec_unit := self._spec_units.get(name) or unit):
                raise InputError(
                    f"{file_name} has {name} in '{unit}', but its `unit` is '{spec_unit}'. "
                    "Correct the file or the spec.",
                    code="table-unit-mismatch",
                )
            first_unit, first_file = self._first_declarations.setdefault(name, (unit, file_name))
            if _normalize_unit(unit) != _normalize_unit(first_unit):
                raise InputError(
                    f"{file_name} has {name} in '{unit}', but {first_file} has it in "
                    f"'{first_unit}'. Convert one file or, if the units are equal, use the same "
                    "notation in both.",
                    code="table-unit-mismatch",
                )


def validate_batch_shapes(batch: Batch, grids: Mapping[str, Grid]) -> None:
    """Raise InputError unless each column has the shape of its grid, by default a scalar."""
    for name, values in batch.numbers.items():
        actual_shape, expected_shape = values.shape[1:], grids.get(name, Grid()).shape
        if actual_shape != expected_shape:
            raise InputError(
                f"{batch.locate_row(0)}: {name} has {_format_shape(actual_shape)} per row, but "
                f"requires {_format_shape(expected_shape)}. Array shapes are taken from the "
                "calibration's inputs and labels; `rows` converts dimensions to rows. "
                f"{VARIABLE_SIZE_HINT}",
                code="table-shape-mismatch",
            )
    for name, column in batch.ragged.items():
        expected_shape = grids[name].point_shape or ()
        if column.values.size and squeeze_shape(column.point_shape) != squeeze_shape(
            expected_shape
        ):
            raise InputError(
                f"{batch.locate_row(0)}: {name} has {_format_shape(column.point_shape)} per point, "
                f"but requires {_format_shape(expected_shape)}. Only the first axis may differ.",
                code="variable-size-shape-mismatch",
            )


def _format_shape(shape: tuple[int, ...]) -> str:
    return f"shape {shape}" if shape else "one number"


def _is_prefix_mismatch(unit: str, other_unit: str) -> bool:
    """Whether two units differ only in their SI prefix, as keV and eV do.

    A spec's `unit` is free text, so no other difference is certain to be an error.
    """
    units = {_normalize_unit(unit), _normalize_unit(other_unit)}
    base_units = [{text, _SI_PREFIX.sub("", text)} for text in units]
    return len(units) == 2 and bool(base_units[0] & base_units[1])


def _normalize_unit(unit: str) -> str:
    """`m^-3`, `M**-3` and `m⁻³` are equal. Only a prefix is case-sensitive: mW and MW differ."""
    text = re.sub(r"\bM(?=[a-zA-Z])", "mega", unicodedata.normalize("NFKC", unit)).casefold()
    return re.sub(r"[\s^*·{}$]", "", text).replace("−", "-").replace("μ", "u")
