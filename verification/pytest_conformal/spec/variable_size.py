"""The keys that can be combined with `variable_size`. Every other key is refused."""

from collections.abc import Collection, Iterator

from pydantic import BaseModel

from pytest_conformal.conformal.scores import get_score
from pytest_conformal.errors import InputError
from pytest_conformal.ragged_arrays import format_size_column
from pytest_conformal.spec.schema import Spec
from pytest_conformal.spec.values import SpecValueError

type _Key = tuple[str, ...]

_SPEC_KEYS = {
    *("conformal", "name", "use", "labels", "model", "inputs", "outputs", "confidence"),
    *("false_alarm", "training", "calibration", "splits", "max_widening", "waivers"),
}
_MODEL_KEYS = {"python", "sha256", "files", "takes", "returns"}
_TABLE_KEYS = {"data", "group", "where", "drop_missing", "about"}
_SPLIT_KEYS = _TABLE_KEYS | {"coverage", "demonstrate", "sequential", "slices"}
_INPUT_KEYS = {"variable_size", "unit", "columns"}
_OUTPUT_KEYS = {
    *("variable_size", "unit", "columns", "transform", "score", "cover", "prediction", "std"),
    *("max_half_width", "bounds"),
}


def validate_variable_size(spec: Spec) -> None:
    if not spec.variable_size_columns:
        return
    name = (spec.variable_size_outputs or spec.variable_size_inputs)[0]
    section = "outputs" if name in spec.outputs else "inputs"
    for key in _iter_unsupported_keys(spec):
        subject, hint = f"`{'.'.join(key)}`", "Remove one of them."
        if key == ("confidence",):
            subject, hint = "a list of `confidence` levels", "Keep one level."
        elif key == ("calibration",) and spec.is_uncalibrated:
            subject, hint = "`calibration: none`", "Add a calibration table."
        elif key == ("splits",):
            subject, hint = "`splits: none`", "Add a test split."
        problem = f"{subject} cannot be combined with `{section}.{name}.variable_size`. {hint}"
        raise SpecValueError(problem, *key, code="spec-conflicting-keys")
    for column in map(format_size_column, spec.variable_size_columns):
        for section in ("inputs", "outputs"):
            if column in getattr(spec, section):
                problem = f"the name '{column}' is reserved by `variable_size`. Rename the column."
                raise SpecValueError(problem, section, column, code="spec-reserved-name")


def _iter_unsupported_keys(spec: Spec) -> Iterator[_Key]:
    if spec.extra_levels:
        yield ("confidence",)
    # `domain: none` has no box, and so is allowed.
    yield from _iter_other_keys(spec, _SPEC_KEYS | (set() if spec.domain else {"domain"}))
    yield from _iter_other_keys(spec.model, _MODEL_KEYS, "model")
    if spec.variable_size_inputs and spec.model.takes not in (None, "dict"):
        yield "model", "takes"
    for name in spec.variable_size_inputs:
        yield from _iter_other_keys(spec.inputs[name], _INPUT_KEYS, "inputs", name)
    for name, output in spec.outputs.items():
        yield from _iter_other_keys(output, _OUTPUT_KEYS, "outputs", name)
        if "prediction" not in get_score(output.score).required_components:
            yield "outputs", name, "score"
    if spec.training:
        yield from _iter_other_keys(spec.training, _TABLE_KEYS, "training")
    if not spec.calibration or spec.is_uncalibrated:
        yield ("calibration",)
        return
    is_pointwise = any(output.is_pointwise for output in spec.outputs.values())
    calibration_keys = _TABLE_KEYS | (set() if is_pointwise else {"guarantee"})
    yield from _iter_other_keys(spec.calibration, calibration_keys, "calibration")
    if not spec.has_held_out_data:
        yield ("splits",)
    for name, split in spec.splits.items():
        yield from _iter_other_keys(split, _SPLIT_KEYS, "splits", name)
        if split.stated_slices:
            yield "splits", name, "slices"
    tables = {("calibration",): spec.calibration, ("training",): spec.training}
    for key, table in (*tables.items(), *((("splits", n), s) for n, s in spec.splits.items())):
        if table and table.where.keys() & set(spec.variable_size_columns):
            yield *key, "where"


def _iter_other_keys(section: BaseModel, keys: Collection[str], *prefix: str) -> Iterator[_Key]:
    """Yield the keys, other than `keys`, that `section` sets to a value that is not the default."""
    for name, field in type(section).model_fields.items():
        is_set = name in section.model_fields_set and name not in keys
        if is_set and getattr(section, name) != field.get_default(call_default_factory=True):
            yield *prefix, name


def raise_if_variable_size(spec: Spec, command: str) -> None:
    if names := spec.variable_size_columns:
        raise InputError(
            f"`{command}` does not support `variable_size`, which {spec.name} sets for {names[0]}.",
            code="variable-size-unsupported",
        )
