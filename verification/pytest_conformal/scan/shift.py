"""Covariate shift: unlabelled target rows, and the density ratios of the calibration rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pytest_conformal.arrays import FloatArray, IntArray, concatenate_rows, take_rows
from pytest_conformal.conformal.density_ratio import estimate_density_ratios
from pytest_conformal.conformal.features import summarize_cells
from pytest_conformal.records.metrics import ShiftedInput
from pytest_conformal.resources import CALIBRATION, TableKey
from pytest_conformal.scan.batch import iter_accepted_rows, predict_rows
from pytest_conformal.scan.columns import get_labelled_columns, get_unlabelled_columns
from pytest_conformal.scan.consistency import UnitRegistry
from pytest_conformal.scan.hashing import compute_row_hashes
from pytest_conformal.scan.reader import TableSummary, find_undeclared_group_column, open_reader
from pytest_conformal.scan.rows import CategoryEncoder, Rows
from pytest_conformal.stats.covariate_shift import (
    MAX_DENSITY_RATIO_ROWS,
    DensityRatios,
    compute_ks_critical_value,
    compute_ks_statistic,
    snap_to_grid,
)
from pytest_conformal.surrogate import Surrogate

_SHIFT_ALPHA = 0.01  # the probability of reporting any input that has not shifted


@dataclass(frozen=True)
class UnlabelledSample:
    """The accepted rows of a table, or a random sample of them."""

    summary: TableSummary
    accepted_row_count: int
    inputs: dict[str, FloatArray]  # one number per row: a value, category hash or array summary
    predictions: dict[str, FloatArray]
    group_ids: IntArray | None
    categorical_names: frozenset[str]

    @property
    def independent_count(self) -> int:
        return self.accepted_row_count if self.group_ids is None else len(np.unique(self.group_ids))


@dataclass(frozen=True)
class CovariateShift:
    calibration: UnlabelledSample
    target: UnlabelledSample
    weights: DensityRatios


def estimate_shift(surrogate: Surrogate, key: TableKey) -> CovariateShift:
    """Estimate the shift from the calibration table to table `key`, without reading its labels."""
    units = UnitRegistry(surrogate.spec)
    calibration = _read_sample(surrogate, CALIBRATION, units, None)
    target = _read_sample(surrogate, key, units, 4 * MAX_DENSITY_RATIO_ROWS)
    # A classifier separates two grids perfectly, however small the offset between them.
    target = _snap_sample(target, calibration)
    calibration = _snap_sample(calibration, target)
    tables = [sample.inputs | sample.predictions for sample in (calibration, target)]
    names = [name for name in tables[0] if name in tables[1]]
    source, destination = (np.column_stack([table[name] for name in names]) for table in tables)
    weights = estimate_density_ratios(source, destination, calibration.group_ids, target.group_ids)
    return CovariateShift(calibration, target, weights)


def find_shifted_inputs(
    reference: Mapping[str, FloatArray],
    current: Mapping[str, FloatArray],
    sample_sizes: Sequence[int],
) -> tuple[ShiftedInput, ...]:
    """Return the inputs whose distributions differ significantly, the most different first."""
    shifted = []
    for name in current:
        samples = [table[name][~np.isnan(table[name])] for table in (reference, current)]
        distance = compute_ks_statistic(*samples) if all(map(len, samples)) else 0.0
        alpha = _SHIFT_ALPHA / len(current)
        if distance > compute_ks_critical_value(sample_sizes[0], sample_sizes[1], alpha):
            quartiles = (tuple(np.quantile(s, [0.25, 0.5, 0.75]).tolist()) for s in samples)
            shifted.append(ShiftedInput(name, distance, *quartiles))
    return tuple(sorted(shifted, key=lambda shifted_input: -shifted_input.distance))


def _read_sample(
    surrogate: Surrogate, key: TableKey, units: UnitRegistry, max_row_count: int | None
) -> UnlabelledSample:
    # Unless a group is held out whole, the classifier memorizes it and treats it as shifted.
    group_column = find_undeclared_group_column(surrogate.manifest, key)
    columns = get_unlabelled_columns(surrogate.spec, group_column)
    if key == CALIBRATION:  # with its labels, so that `drop_missing` drops the same rows
        columns = get_labelled_columns(surrogate.spec)
    reader, encoder = open_reader(surrogate, key, columns, units), CategoryEncoder()
    rng, max_priority, accepted_row_count = np.random.default_rng(0), 1.0, 0
    chunks, categorical_names = [], set[str]()
    for rows in iter_accepted_rows(reader, surrogate):
        accepted_row_count += len(rows)
        priorities = rng.random(len(rows))
        selected_mask = priorities <= max_priority
        if not len(rows := rows.filter(selected_mask)):
            continue
        group_ids = (
            encoder.encode(rows.categoricals[group_column]) if group_column else rows.group_ids
        )
        inputs = dict(_iter_input_features(surrogate, rows))
        categorical_names |= rows.categoricals.keys() - rows.numbers.keys()
        predictions = dict(_iter_prediction_features(surrogate, rows))
        chunks.append((priorities[selected_mask], inputs, predictions, group_ids))
        if max_row_count and sum(len(chunk[0]) for chunk in chunks) > max_row_count:
            merged = concatenate_rows(chunks)
            max_priority = np.partition(merged[0], max_row_count - 1)[max_row_count - 1]
            chunks = [take_rows(merged, np.flatnonzero(merged[0] <= max_priority))]
    _, inputs, predictions, group_ids = concatenate_rows(chunks)
    return UnlabelledSample(
        reader.summary,
        accepted_row_count,
        inputs,
        predictions,
        group_ids,
        frozenset(categorical_names),
    )


def _snap_sample(sample: UnlabelledSample, reference: UnlabelledSample) -> UnlabelledSample:
    grids = reference.inputs | reference.predictions
    numeric_names = grids.keys() - sample.categorical_names
    inputs, predictions = (
        {
            name: snap_to_grid(values, grids[name]) if name in numeric_names else values
            for name, values in features.items()
        }
        for features in (sample.inputs, sample.predictions)
    )
    return replace(sample, inputs=inputs, predictions=predictions)


def _iter_input_features(surrogate: Surrogate, rows: Rows) -> Iterator[tuple[str, FloatArray]]:
    spec = surrogate.spec
    by_columns = [spec.calibration.by.column] if spec.calibration and spec.calibration.by else []
    for name in dict.fromkeys([*spec.inputs, *by_columns]):
        if name in rows.numbers:
            yield from _iter_summaries(name, rows.numbers[name])
        else:
            yield name, (compute_row_hashes(rows, [name]) >> np.uint64(32)).astype(float)


def _iter_prediction_features(surrogate: Surrogate, rows: Rows) -> Iterator[tuple[str, FloatArray]]:
    """Include the model's own uncertainty, which separates difficult rows from easy ones."""
    predictions = predict_rows(surrogate, rows, rows.get_inputs(surrogate.spec))
    for output, components in predictions.items():
        for component, cells in components.items():
            values = cells[:, 0] if cells.shape[1] == 1 else cells
            yield from _iter_summaries(f"{component} of {output}", values)


def _iter_summaries(name: str, values: FloatArray) -> Iterator[tuple[str, FloatArray]]:
    if values.ndim == 1:
        yield name, values
        return
    yield f"the mean of {name}", summarize_cells(values, "mean")
    yield f"the deviation of {name}", summarize_cells(values, "deviation")
