"""The rows on which the export is verified: random ones, and ones at each edge and category."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from pytest_conformal.arrays import FloatArray, IntArray
from pytest_conformal.categories import parse_category_value
from pytest_conformal.serving.export.tracing import (
    ACCEPTED_INPUT,
    get_extra_input_dtypes,
    list_spellings,
)
from pytest_conformal.serving.record import Record

type Columns = dict[str, np.ndarray]
type Dtypes = Mapping[str, np.dtype[Any]]  # of the tensor that holds each column

_MIN_ROW_COUNT = 8
_MAX_ROW_COUNT = 256
_MAX_VALUE_COUNT = 1 << 20
_BISECTION_STEP_COUNT = 30


def generate_sample_columns(record: Record) -> Columns:
    """Generate seeded rows in the calibration range."""
    data, predictor, rng = record.parsed, record.predictor, np.random.default_rng(0)
    cell_count = sum(kind.grid.cell_count for kind in predictor.region.inputs.values())
    cell_count += sum(output.grid.cell_count for output in data.outputs.values())
    row_count = max(_MIN_ROW_COUNT, min(_MAX_ROW_COUNT, _MAX_VALUE_COUNT // cell_count))
    columns: Columns = {}
    for name in (*data.inputs, *get_extra_input_dtypes(predictor)):
        kind = predictor.region.inputs.get(name)
        if name == ACCEPTED_INPUT and not kind:
            columns[name] = np.arange(row_count) % 8 != 1
        elif categories := _list_categories(record, name):
            columns[name] = rng.choice(np.array(categories, object), row_count)
            if not isinstance(categories[0], str):
                columns[name] = columns[name].astype(float)
        else:
            limits: Any = data.input_ranges.get(name) or _list_edges(record, name) or (0.0, 1.0)
            shape = (row_count, *(kind.grid.shape if kind else ()))
            columns[name] = rng.uniform(min(limits), max(limits), shape)
    return columns


def iter_edge_batches(
    record: Record, columns: Columns, accepted_indices: IntArray, dtypes: Dtypes
) -> Iterator[Columns]:
    """Yield served rows of `columns`, each with one value set to a category or next to an edge."""
    changes = [
        (name, value) for name in columns for value in _list_edge_values(record, name, dtypes[name])
    ]
    batch_size = len(next(iter(columns.values())))
    for start in range(0, len(changes), batch_size):
        batch_changes = changes[start : start + batch_size]
        batch = select_rows(columns, np.resize(accepted_indices, len(batch_changes)))
        for row_index, (name, value) in enumerate(batch_changes):
            batch[name][row_index] = value
        yield round_columns(batch, dtypes)


def bisect_prediction_edges(
    edges: FloatArray, columns: Columns, predict: Callable[[Columns], FloatArray], dtypes: Dtypes
) -> list[Columns]:
    """Return rows whose predictions are just below, and at or just above, each of `edges`."""
    predictions = predict(columns)
    extreme_indices = np.nanargmin(predictions), np.nanargmax(predictions)
    below, above = (select_rows(columns, np.full(len(edges), index)) for index in extreme_indices)
    for _ in range(_BISECTION_STEP_COUNT):
        middle = {
            name: (values + above[name]) / 2 if values.dtype.kind == "f" else values
            for name, values in below.items()
        }
        middle = round_columns(middle, dtypes)
        above_mask = predict(middle) >= edges
        for name, values in middle.items():
            above[name][above_mask] = values[above_mask]
            below[name][~above_mask] = values[~above_mask]
    return [below, above]


def round_columns(columns: Columns, dtypes: Dtypes) -> Columns:
    """Round each number to a value that its tensor holds, so that both sides get the same."""
    rounded = dict(columns)
    for name, values in columns.items():
        dtype = dtypes[name]
        if values.dtype.kind != "f":
            continue
        if dtype.kind == "f":
            max_value = float(np.finfo(dtype).max)
            rounded[name] = values.clip(-max_value, max_value).astype(dtype).astype(float)
        else:
            rounded[name] = values.round()
    return rounded


def select_rows(columns: Columns, row_indices: IntArray) -> Columns:
    return {name: values[row_indices] for name, values in columns.items()}


def _list_categories(record: Record, name: str) -> list[Any]:
    """Return numbers for a numeric input, and otherwise strings."""
    kind, binning = record.predictor.region.inputs.get(name), record.predictor.binning
    if kind and kind.categories:
        return list(kind.categories)
    if not binning or binning.column != name:
        return []
    if get_extra_input_dtypes(record.predictor).get(name) == np.dtype(object):
        return list_spellings(binning.categories)
    if kind and kind.is_category:
        return list(binning.categories)
    return [parse_category_value(category) for category in binning.categories]


def _list_edges(record: Record, name: str) -> list[float]:
    """Return the bin edges and the finite limits of the column `name`."""
    region, binning = record.predictor.region, record.predictor.binning
    box = (region.guard.box if region.guard else None) or {}
    edges = (binning.edges or ()) if binning and binning.column == name else ()
    limits = [*region.domain.get(name, ()), *box.get(name, ()), *edges]
    return [limit for limit in limits if limit is not None and np.isfinite(limit)]


def _list_edge_values(record: Record, name: str, dtype: np.dtype[Any]) -> list[Any]:
    edges = np.array(_list_edges(record, name))
    if dtype.kind == "f":
        max_value = float(np.finfo(dtype).max)
        centers = edges[np.abs(edges) < max_value].astype(dtype)
        neighbors = [np.nextafter(centers, -np.inf), centers, np.nextafter(centers, np.inf)]
    else:  # a model may index a table with an integer, so stay in the calibration range
        limits = record.parsed.input_ranges.get(name, (None, None))
        neighbors = [(edges + step).clip(*limits) for step in (-1, 0, 1)]
    return [*_list_categories(record, name), *np.concatenate(neighbors).tolist()]
