"""Paired tests that compare the losses of two predictions, by row or by group."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtr

from pytest_conformal.arrays import (
    FloatArray,
    IntArray,
    concatenate_rows,
    map_cell_blocks,
    map_row_blocks,
)
from pytest_conformal.stats.coverage_counts import Outcome

_CONSTANT_ALPHA = 0.05  # of the comparison with a constant, divided between the two losses
_CANDIDATE_ALPHA = 3e-3
_MAX_CANDIDATE_ERROR_RATIO = 0.7  # of the candidate's mean absolute error to the model's
_MAX_SCREENING_ROWS = 128
_MAX_SCREENING_VALUES = 1 << 19
_MAX_CANDIDATE_COUNT = 3
_OUTPUT_BATCH_SIZE = 256


@dataclass(frozen=True)
class ConstantComparison:
    outcome: Outcome
    mean_error: float
    constant_mean_error: float
    r_squared: float


def compare_with_constant(
    labels: FloatArray,
    predictions: FloatArray,
    group_ids: IntArray | None = None,
    duplication_factor: float = 1.0,
) -> ConstantComparison:
    """Test whether the model has a lower absolute or squared error than the best constant.

    Either loss suffices: a conditional mean may be worse in the first, and a conditional median in
    the second. An improvement that is not significant is inconclusive. Arrays have shape
    (rows, cells), with one constant per cell.
    """
    labels, predictions = (values.reshape(len(labels), -1) for values in (labels, predictions))

    def summarize_cells(cells: slice) -> tuple[FloatArray, FloatArray, FloatArray]:
        ordered = np.sort(labels[:, cells], axis=0)
        median = (ordered[(len(labels) - 1) // 2] + ordered[len(labels) // 2]) / 2
        deviations = np.maximum(ordered[-1] - median, median - ordered[0])
        return median, labels[:, cells].mean(axis=0), deviations

    median, mean, deviations = concatenate_rows(map_cell_blocks(summarize_cells, *labels.shape))
    max_deviation = float(deviations.max())
    scale = max_deviation or 1.0  # prevents overflow and underflow of the squares

    def compute_losses(rows: tuple[FloatArray, FloatArray]) -> tuple[FloatArray, ...]:
        actual, predicted = rows
        return (
            *(abs(actual - estimate).mean(axis=1) for estimate in (predicted, median)),
            *((((actual - estimate) / scale) ** 2).mean(axis=1) for estimate in (predicted, mean)),
        )

    absolute_loss, constant_absolute_loss, squared_loss, constant_squared_loss = concatenate_rows(
        map_row_blocks(compute_losses, (labels, predictions))
    )
    loss_pairs = (absolute_loss, constant_absolute_loss), (squared_loss, constant_squared_loss)
    improved_pairs = [
        (loss, constant_loss)
        for loss, constant_loss in loss_pairs
        if loss.sum() < constant_loss.sum() * (1 - 1e-9)
    ]
    outcome: Outcome = "inconclusive" if improved_pairs else "fail"
    if not absolute_loss.any() or any(
        _compute_p_value(loss, constant_loss, group_ids, duplication_factor) <= _CONSTANT_ALPHA / 2
        for loss, constant_loss in improved_pairs
    ):
        outcome = "pass"
    r_squared = 1 - squared_loss.sum() / constant_squared_loss.sum() if max_deviation else 0.0
    return ConstantComparison(
        outcome, float(absolute_loss.mean()), float(constant_absolute_loss.mean()), float(r_squared)
    )


def evaluate_candidate(
    labels: FloatArray,
    predictions: FloatArray,
    candidate_predictions: FloatArray,
    group_ids: IntArray | None,
    comparison_count: int,
    duplication_factor: float = 1.0,
) -> float | None:
    """Return the candidate's mean absolute error if it is substantially and significantly lower.

    `comparison_count` is for the Bonferroni correction. It includes every candidate of every
    output, also those that screening removed.
    """
    errors = _reduce_to_rows(np.abs(labels - predictions))
    candidate_errors = _reduce_to_rows(np.abs(labels - candidate_predictions))
    if not candidate_errors.mean() < _MAX_CANDIDATE_ERROR_RATIO * errors.mean():
        return None
    p_value = _compute_p_value(candidate_errors, errors, group_ids, duplication_factor)
    is_significant = p_value <= _CANDIDATE_ALPHA / comparison_count
    return float(candidate_errors.mean()) if is_significant else None


def select_screening_rows(row_count: int, cell_count: int = 1) -> IntArray:
    sample_size = min(_MAX_SCREENING_ROWS, math.ceil(_MAX_SCREENING_VALUES / cell_count))
    return np.unique(np.linspace(0, row_count - 1, sample_size).astype(int))


def find_closer_predictions(
    labels: FloatArray, predictions: FloatArray, declared_indices: IntArray
) -> list[list[int]]:
    """For each `labels[i]`, find predictions closer to it than `predictions[declared_indices[i]]`.

    Both arrays have shape (outputs, screening rows), so all distances take one matrix product.
    """
    center = np.median(labels, axis=0)
    labels, predictions = labels - center, predictions - center
    candidate_indices = []
    with np.errstate(all="ignore"):
        squared_norms = (predictions**2).sum(axis=1)
        for start in range(0, len(labels), _OUTPUT_BATCH_SIZE):
            block = slice(start, start + _OUTPUT_BATCH_SIZE)
            # Squared distances minus the label's squared norm, which does not affect their order.
            block_distances = squared_norms - 2 * labels[block] @ predictions.T
            for distances, index in zip(block_distances, declared_indices[block], strict=True):
                closer_indices = np.flatnonzero(distances < distances[index])
                order = np.argsort(distances[closer_indices])[:_MAX_CANDIDATE_COUNT]
                candidate_indices.append(closer_indices[order].tolist())
    return candidate_indices


def _reduce_to_rows(losses: FloatArray) -> FloatArray:
    return losses if losses.ndim == 1 else losses.reshape(len(losses), -1).mean(axis=1)


def _compute_p_value(
    losses: FloatArray,
    baseline_losses: FloatArray,
    group_ids: IntArray | None,
    duplication_factor: float,
) -> float:
    """Return the p-value of a one-sided paired t-test for `losses` < `baseline_losses`."""
    differences = baseline_losses - losses
    if group_ids is not None:
        # Normalize per group: with few groups, unequal scales hide even a 100-fold improvement.
        nonempty_mask = np.bincount(group_ids) > 0
        totals = np.bincount(group_ids, baseline_losses + losses)[nonempty_mask]
        group_differences = np.bincount(group_ids, differences)[nonempty_mask]
        differences = group_differences / np.where(totals > 0, totals, 1)
    sample_size = len(differences) / duplication_factor
    if sample_size < 2 or differences.mean() <= 0:
        return 1.0
    differences = differences / np.abs(differences).max()
    standard_error = differences.std() / math.sqrt(sample_size - 1)
    if not standard_error:
        return 0.0
    return float(stdtr(sample_size - 1, -differences.mean() / standard_error))
