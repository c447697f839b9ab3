"""Compares an exported graph with its record, before the file is written."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import onnxruntime

from pytest_conformal.arrays import BoolArray, FloatArray, count_rows
from pytest_conformal.conformal.predictor import apply_nan_mask
from pytest_conformal.conformal.scores import PredictionComponents
from pytest_conformal.errors import InputError
from pytest_conformal.models.onnx_model import OnnxRunner
from pytest_conformal.models.outputs import Predictions
from pytest_conformal.serving.export.sample_rows import (
    Columns,
    Dtypes,
    bisect_prediction_edges,
    iter_edge_batches,
    round_columns,
    select_rows,
)
from pytest_conformal.serving.export.tracing import (
    ACCEPTED_INPUT,
    get_extra_input_dtypes,
    get_result_names,
    select_components,
)
from pytest_conformal.serving.record import Record

_FAILURE_HINT = "Nothing was written. Serve this record from Python, with `load_record`."
_WIDTH_TOLERANCE = 1e-3  # relative to an interval's width
_BOUND_TOLERANCE = 2e-5  # relative to a bound; one float32 step of log(1e38) is 8e-6


@dataclass(frozen=True)
class ExportVerifier:
    """The graph's intervals must contain the record's, and equal them in the graph's precision."""

    session: onnxruntime.InferenceSession
    record: Record
    runner: OnnxRunner
    output_names: list[str]

    def verify(self, sample_columns: Columns) -> None:
        """Raise an InputError for a mismatch on `sample_columns`, at an edge or at a category."""
        columns = round_columns(sample_columns, self._dtypes)
        accepted_masks = self._compare_rows(columns)
        for name, accepted_mask in accepted_masks.items():
            if not accepted_mask.any():
                raise InputError(
                    f"on sample inputs, the exported {name} is never served. {_FAILURE_HINT}",
                    code="export-never-served",
                )
        accepted_counts = np.sum(list(accepted_masks.values()), axis=0)
        served_indices = np.flatnonzero(accepted_counts == accepted_counts.max())
        for batch in iter_edge_batches(self.record, columns, served_indices, self._dtypes):
            self._compare_rows(batch)
        for name in self.output_names:
            if binning := self.record.predictor.outputs[name].method.prediction_binning:
                accepted_rows = select_rows(columns, np.flatnonzero(accepted_masks[name]))
                edges, predict = np.array(binning.edges), partial(self._predict_scalars, name)
                for batch in bisect_prediction_edges(edges, accepted_rows, predict, self._dtypes):
                    # Each library's rounding decides which of these rows get the wider bin.
                    self._compare_rows(batch, may_be_wider=True)

    def serves_every_output(self, sample_columns: Columns) -> bool:
        """Return whether each output is served in some row. A mismatch raises an InputError."""
        accepted_masks = self._compare_rows(round_columns(sample_columns, self._dtypes))
        return all(accepted_mask.any() for accepted_mask in accepted_masks.values())

    @cached_property
    def _dtypes(self) -> Dtypes:
        dtypes = {name: feed.dtype for feed in self.runner.feeds for name in feed.input_names}
        return dtypes | get_extra_input_dtypes(self.record.predictor)

    def _compare_rows(self, columns: Columns, may_be_wider: bool = False) -> dict[str, BoolArray]:
        """Return the mask of the rows that the graph serves, for each output."""
        tensors, model_outputs = self._run_graph(columns), self._run_model(columns)
        input_names = [tensor.name for tensor in self.session.get_inputs()]
        graph_columns = {
            name: values.astype(np.float32) if self._dtypes[name] == np.float32 else values
            for name, values in columns.items()
        }
        accepted_masks = {}
        for name in self.output_names:
            method = self.record.predictor.outputs[name].method
            actual = [
                method.grid.to_cells(tensors[key]) for key in get_result_names(name, input_names)
            ]
            with np.errstate(all="ignore"):
                exact, rounded = (
                    self._compute_results(
                        name, self._get_components(name, model_outputs, dtype), rows
                    )
                    for dtype, rows in ((float, columns), (actual[0].dtype, graph_columns))
                )
                scale_error = method.score.compute_float32_error()
                match_mask = _match_results(actual, exact, rounded, scale_error, may_be_wider)
            if binning := method.prediction_binning:  # the model may round differently in the graph
                bins = [
                    binning.assign_by_edges(results[0].astype(float)) for results in (actual, exact)
                ]
                match_mask |= (bins[0] != bins[1]) & np.isclose(
                    actual[0], exact[0], _WIDTH_TOLERANCE, 0
                )
            if not match_mask.all():
                row_index, cell_index = np.argwhere(~match_mask)[0]
                actual_bounds, expected_bounds = (
                    [float(bounds[row_index, cell_index]) for bounds in results[1:]]
                    for results in (actual, exact)
                )
                raise InputError(
                    f"on a sample input, the exported interval of {name} is {actual_bounds}, but "
                    f"the record's is {expected_bounds}. {_FAILURE_HINT}",
                    code="export-mismatch",
                )
            accepted_masks[name] = ~np.isnan(actual[1]).all(axis=1)
        return accepted_masks

    def _compute_results(
        self, name: str, components: PredictionComponents, columns: Columns
    ) -> list[FloatArray]:
        """Return the record's prediction, lower bound and upper bound, of shape (rows, cells)."""
        predictor = self.record.predictor
        interval = predictor.outputs[name]
        context = predictor.build_context(columns, columns.get(ACCEPTED_INPUT))
        bounds = interval.compute_bounds(predictor.build_prediction(name, components, context))
        valid_mask = predictor.compute_valid_mask(name, components, context)
        return [
            interval.method.compute_point_prediction(components),
            *(apply_nan_mask(bound, valid_mask) for bound in bounds),
        ]

    def _get_components(
        self, name: str, model_outputs: Predictions, dtype: Any
    ) -> PredictionComponents:
        predictor = self.record.predictor
        return {
            component: predictor.outputs[name].method.grid.to_cells(values).astype(dtype)
            for component, values in select_components(predictor, name, model_outputs).items()
        }

    def _predict_scalars(self, name: str, columns: Columns) -> FloatArray:
        components = self._get_components(name, self._run_model(columns), float)
        with np.errstate(all="ignore"):
            method = self.record.predictor.outputs[name].method
            return np.asarray(method.compute_required_prediction(components)[:, 0])

    def _run_model(self, columns: Columns) -> Predictions:
        return self.runner.predict(
            {name: columns[name] for name in self.record.predictor.region.inputs}
        )

    def _run_graph(self, columns: Columns) -> dict[str, np.ndarray]:
        """For a fixed batch size, the last batch wraps around."""
        extra_dtypes = get_extra_input_dtypes(self.record.predictor)
        row_count = count_rows(columns)
        batch_size = self.runner.fixed_batch_size or row_count
        batch_outputs = []
        for start in range(0, row_count, batch_size):
            batch = select_rows(columns, np.arange(start, start + batch_size) % row_count)
            tensors = {
                feed.name: feed.build_tensor(batch, self.record.name) for feed in self.runner.feeds
            }
            tensors |= {name: batch[name].astype(dtype) for name, dtype in extra_dtypes.items()}
            batch_outputs.append(self.session.run(None, tensors))
        return {
            output.name: np.concatenate([outputs[index] for outputs in batch_outputs])[:row_count]
            for index, output in enumerate(self.session.get_outputs())
        }


def _match_results(
    actual: list[FloatArray],
    exact: list[FloatArray],
    rounded: list[FloatArray],
    scale_error: float,
    may_be_wider: bool,
) -> BoolArray:
    """Each list holds the prediction, the lower bound and the upper bound.

    `exact` is the record's result in float64, and `rounded` in the dtypes of the graph.
    """
    # A one-sided interval has its finite bound's distance in place of a width.
    distances = sum(np.nan_to_num(np.abs(bound - rounded[0]), posinf=0) for bound in rounded[1:])
    width = rounded[2] - rounded[1]
    width = np.where(np.isfinite(width), width, distances)
    model_difference = np.nan_to_num(np.abs(actual[0] - exact[0]), posinf=0)
    # The model's own rounding may differ in the graph, which shifts the whole interval.
    allowed_shift = np.minimum(2 * model_difference, _WIDTH_TOLERANCE * np.abs(exact[0]))
    tolerance = _WIDTH_TOLERANCE * width + np.nan_to_num(allowed_shift)
    rejected_mask = np.isnan(actual[1]) & np.isnan(actual[2])
    match_mask = rejected_mask | (
        (actual[1] <= exact[1] + tolerance) & (actual[2] >= exact[2] - tolerance)
    )
    if not may_be_wider:
        tolerance = tolerance + scale_error * width
        for index in (1, 2):
            match_mask &= np.isclose(
                actual[index], rounded[index], _BOUND_TOLERANCE, tolerance, equal_nan=True
            )
    return np.asarray(match_mask)
