"""Runs the `closed_loop` simulation with the surrogate, without and with sampled errors."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any, Literal

import numpy as np

from pytest_conformal.arrays import FloatArray, InputArrays, IntArray, take_rows
from pytest_conformal.errors import InputError, suggest_name
from pytest_conformal.io.files import format_path
from pytest_conformal.resources import CLOSED_LOOP
from pytest_conformal.scan.results import ScanResults
from pytest_conformal.search.domain import probe_model
from pytest_conformal.search.messages import format_inputs
from pytest_conformal.spec.sections import ClosedLoop

# held: one sampled error for a whole simulation. fresh: a new one at each call of the predictor.
type ErrorMode = Literal["held", "fresh"]
type SimulationOutputs = dict[str, FloatArray]  # by the names in `closed_loop.tolerances`

ERROR_MODES: tuple[ErrorMode, ...] = ("held", "fresh")


@dataclass(frozen=True)
class SimulationResults:
    reference: SimulationOutputs
    nominal: SimulationOutputs  # without sampled errors
    perturbed: dict[ErrorMode, list[SimulationOutputs]]
    error_messages: list[str]  # of the perturbed simulations that raised an exception


def run_simulations(results: ScanResults, settings: ClosedLoop) -> SimulationResults:
    simulator = _Simulator(results, settings)
    nominal = simulator.run_simulation(None)
    if not simulator.accepted_row_count:
        raise InputError(
            f"{settings.python} never calls the predictor with an input that the guard and domain "
            "accept, so it does not test the model. Call its argument in place of the model, and "
            "check the units of the inputs.",
            code="closed-loop-model-unused",
        )
    perturbed: dict[ErrorMode, list[SimulationOutputs]] = {mode: [] for mode in ERROR_MODES}
    error_messages = []
    for mode in ERROR_MODES:
        for _ in range(settings.draws):
            try:
                perturbed[mode].append(simulator.run_simulation(mode))
            except InputError as error:
                error_messages.append(str(error))
    return SimulationResults(simulator.reference, nominal, perturbed, error_messages)


class _Simulator:
    def __init__(self, results: ScanResults, settings: ClosedLoop) -> None:
        self._results, self._settings = results, settings
        self._predictor = results.calibration.predictor
        self._rng = np.random.default_rng(settings.seed)
        self._simulate = results.surrogate.loader.load_function(CLOSED_LOOP, settings.python)
        self.accepted_row_count = 0
        self.reference = self._read_reference()

    def run_simulation(self, mode: ErrorMode | None) -> SimulationOutputs:
        held_indices = self._sample_error_indices(1) if mode == "held" else None
        returned = self._simulate(partial(self._predict, mode, held_indices))
        outputs = self._parse_outputs(returned, self._settings.python)
        for name, values in outputs.items():
            if values.shape != (expected_shape := self.reference[name].shape):
                raise InputError(
                    f"{self._settings.python} returns {name} with shape {values.shape}, but the "
                    f"reference has shape {expected_shape}. Regenerate the reference.",
                    code="closed-loop-shape-mismatch",
                )
        return outputs

    def _read_reference(self) -> SimulationOutputs:
        path = self._results.manifest.code_files[CLOSED_LOOP][-1]
        location = format_path(path)
        try:
            reference = self._parse_outputs(json.loads(path.read_bytes()), location)
        except (json.JSONDecodeError, UnicodeDecodeError) as error:
            message = f"{location}: not valid JSON ({error}). Regenerate the reference."
            raise InputError(message, code="closed-loop-invalid-reference") from None
        for name, values in reference.items():
            if not np.isfinite(values).all():
                message = f"{location}: {name} is not finite. Regenerate the reference."
                raise InputError(message, code="closed-loop-non-finite-reference")
        return reference

    def _parse_outputs(self, raw_outputs: object, origin: str) -> SimulationOutputs:
        if not isinstance(raw_outputs, Mapping):
            raise InputError(
                f"{origin} must provide a mapping from result names to numbers, not a value of "
                f"type {type(raw_outputs).__name__}.",
                code="closed-loop-result-not-mapping",
            )
        outputs = {}
        for name in self._settings.tolerances:
            if name not in raw_outputs:
                hint = suggest_name(name, map(str, raw_outputs))
                message = f"{origin} has no result '{name}'. {hint}"
                raise InputError(message, code="closed-loop-missing-result")
            try:
                outputs[name] = np.array(raw_outputs[name]).astype(float, casting="same_kind")
                outputs[name].max()  # raises a ValueError if the array is empty
            except TypeError, ValueError:
                message = f"{origin}: {name} must be a real number or a non-empty array of them."
                raise InputError(message, code="closed-loop-non-numeric-result") from None
        return outputs

    def _sample_error_indices(self, count: int) -> IntArray:
        return self._rng.integers(len(self._predictor.error_sample), size=count)

    def _predict(
        self, mode: ErrorMode | None, held_indices: IntArray | None, raw_inputs: Any
    ) -> FloatArray:
        """Evaluate the guarded surrogate in physical units, with sampled errors if `mode` is set.

        The result has one column for each cell of each of the model's outputs.
        """
        surrogate, inputs = self._results.surrogate, self._parse_inputs(raw_inputs)
        accepted_mask = surrogate.compute_accepted_mask(inputs)
        row_count = len(accepted_mask)
        grids = {output: surrogate.methods[output].grid for output in surrogate.spec.model_outputs}
        values = {output: np.empty((row_count, *grid.shape)) for output, grid in grids.items()}
        if accepted_count := int(accepted_mask.sum()):
            self.accepted_row_count += accepted_count
            error_indices = (
                self._sample_error_indices(accepted_count) if mode == "fresh" else held_indices
            )
            accepted_inputs = take_rows(inputs, np.flatnonzero(accepted_mask))
            probes = probe_model(self._results, accepted_inputs)
            for output in values:
                probe = probes[output]
                cells = probe.physical_values
                if error_indices is not None:
                    cells = self._predictor.perturb(output, probe.prediction, error_indices)
                values[output][accepted_mask] = grids[output].from_cells(cells)
        if not accepted_mask.all():
            excluded_inputs = take_rows(inputs, np.flatnonzero(~accepted_mask))
            if not surrogate.loader.fallback:
                first_row = {name: column[0] for name, column in excluded_inputs.items()}
                raise InputError(
                    f"the guard or domain excludes {format_inputs(first_row)}, and the spec has "
                    "no `fallback`. Set `guard.fallback` to a model for such inputs, or widen the "
                    "guard and `domain`.",
                    code="closed-loop-no-fallback",
                )
            for output, fallback_values in surrogate.loader.fallback.predict(
                excluded_inputs
            ).items():
                values[output][~accepted_mask] = fallback_values
        matrix = np.hstack([array.reshape(row_count, -1) for array in values.values()])
        return matrix[0] if np.ndim(raw_inputs) == 1 else matrix

    def _parse_inputs(self, raw_inputs: Any) -> InputArrays:
        kinds = self._predictor.region.inputs
        matrix = np.array(raw_inputs, dtype=object, ndmin=2)
        column_ends = np.cumsum([prod(kind.grid.shape) for kind in kinds.values()])
        if matrix.ndim != 2 or matrix.shape[1] != column_ends[-1]:
            message = (
                f"the predictor expects shape (rows, {column_ends[-1]}), not {matrix.shape}. "
                "Pass one row for each state, with its columns in the order of `inputs`."
            )
            raise InputError(message, code="closed-loop-input-shape")
        blocks = np.hsplit(matrix, column_ends[:-1])
        return {
            name: block.reshape(-1, *kind.grid.shape).astype(object if kind.is_category else float)
            for (name, kind), block in zip(kinds.items(), blocks, strict=True)
        }
