"""The overlap between the calibration inputs and a target distribution, under covariate shift."""

import math
from collections.abc import Iterator
from fractions import Fraction

import numpy as np
from msgspec import Struct, field

from pytest_conformal.arrays import FloatArray
from pytest_conformal.conformal.calibration import TargetCalibration
from pytest_conformal.scan.results import Calibration
from pytest_conformal.scan.shift import CovariateShift
from pytest_conformal.stats.covariate_shift import (
    DensityRatios,
    compute_kish_size,
    compute_min_effective_size,
    compute_unseen_fraction,
)
from pytest_conformal.stats.independence import compute_effective_sample_size
from pytest_conformal.stats.rank import compute_default_required_coverage
from pytest_conformal.stats.sample_size import (
    MAX_SAMPLE_SIZE,
    SampleSize,
    compute_size_to_demonstrate,
)
from pytest_conformal.stats.tails import compute_tail_confidence, reduce_all_tails


class SupportOverlap(Struct, frozen=True, kw_only=True):
    target_row_count: int = field(name="states")
    calibration_row_count: int = field(name="rows")  # only the rows that set thresholds
    effective_sample_size: float = field(name="effective_rows")
    # Also the minimum of `target_row_count`.
    min_effective_sample_size: int = field(name="rows_needed")
    # Set if the overlap is insufficient: the size of a calibration on the target distribution.
    required_label_count: int | None = field(name="rows_to_label")
    # The fraction of target rows outside the support of the calibration inputs.
    out_of_support_fraction: float = field(name="unreached")

    @property
    def is_sufficient(self) -> bool:
        return self.required_label_count is None


def compute_support_overlap(calibration: Calibration, shift: CovariateShift) -> SupportOverlap:
    """Evaluate the overlap for the target with the fewest rows that set its thresholds."""
    target = max(calibration.targets.values(), key=lambda target: target.fit_row_count)
    weights = target.select_calibration_rows(shift.weights.calibration)
    confidence = calibration.guarantee.confidence_level
    grouped_sizes = _iter_grouped_effective_sizes(calibration, shift.weights.calibration)
    effective_size = min([compute_kish_size(weights), *grouped_sizes])
    tail_count = max(calibrated.tail_count for calibrated in calibration.targets.values())
    tail_confidence = compute_tail_confidence(confidence, tail_count)
    min_size, target_row_count = (
        compute_min_effective_size(tail_confidence),
        shift.target.accepted_row_count,
    )
    ratios = DensityRatios(weights, shift.weights.target)
    out_of_support_fraction = ratios.compute_out_of_support_fraction(tail_confidence)
    max_fraction = _compute_max_out_of_support_fraction(confidence)
    is_sufficient = (
        min(effective_size, target_row_count) >= min_size
        and out_of_support_fraction <= max_fraction
    )
    return SupportOverlap(
        target_row_count=target_row_count,
        calibration_row_count=len(weights),
        effective_sample_size=effective_size,
        min_effective_sample_size=min_size,
        required_label_count=(
            None if is_sufficient else _compute_label_count(confidence, len(calibration.targets))
        ),
        out_of_support_fraction=out_of_support_fraction,
    )


def find_unseen_inputs(shift: CovariateShift, confidence: Fraction) -> dict[str, float]:
    """Return the inputs that alone put too many target rows out of support, with that fraction."""
    fractions = {}
    for name, values in shift.target.inputs.items():
        samples = [column[~np.isnan(column)] for column in (values, shift.calibration.inputs[name])]
        if all(map(len, samples)):
            fractions[name] = compute_unseen_fraction(*samples)
    max_fraction = _compute_max_out_of_support_fraction(confidence)
    return {name: fraction for name, fraction in fractions.items() if fraction > max_fraction}


def compute_covered_fractions(
    target: TargetCalibration, weights: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the covered fraction and the weight of each row that sets a threshold."""
    covered_fractions = [
        reduce_all_tails(scores <= thresholds, target.tail_count).mean(axis=1)
        for calibration, thresholds in zip(target.bins, target.threshold_matrix, strict=True)
        for scores in calibration.iter_score_blocks()
    ]
    return np.concatenate(covered_fractions), target.select_calibration_rows(weights)


def format_support_overlap(overlap: SupportOverlap) -> str:
    message = (
        f"Weighted toward {overlap.target_row_count:,} target rows, "
        f"{overlap.calibration_row_count:,} calibration rows have an effective sample size of "
        f"{overlap.effective_sample_size:,.0f} (minimum {overlap.min_effective_sample_size:,}), "
        f"and {overlap.out_of_support_fraction:.0%} of the target rows are outside their support."
    )
    if overlap.target_row_count < overlap.min_effective_sample_size:
        message += " There are too few target rows to estimate their distribution."
    return message


def format_labeling_hint(overlap: SupportOverlap) -> str:
    return f"Label about {overlap.required_label_count} of the target rows, from different groups."


def _compute_max_out_of_support_fraction(confidence: Fraction) -> float:
    """If no out-of-support row is covered, coverage loses half of its margin over the default."""
    return (float(confidence) - compute_default_required_coverage(confidence)) / 2


def _compute_label_count(confidence: Fraction, case_count: int) -> int:
    row_count = compute_size_to_demonstrate(
        compute_default_required_coverage(confidence),
        confidence,
        SampleSize(1),
        case_count=case_count,
    )
    return 10 * math.ceil((row_count or MAX_SAMPLE_SIZE) / 10)


def _iter_grouped_effective_sizes(calibration: Calibration, weights: FloatArray) -> Iterator[float]:
    """Misses are correlated within a group, which reduces the effective sample size further."""
    if calibration.group_ids is None:
        return
    for target in calibration.targets.values():
        covered_fractions, row_weights = compute_covered_fractions(target, weights)
        group_ids = target.select_calibration_rows(calibration.group_ids)
        row_weights = row_weights * compute_kish_size(row_weights) / row_weights.sum()
        group_sums = (
            np.bincount(group_ids, values)
            for values in (covered_fractions * row_weights, row_weights)
        )
        yield compute_effective_sample_size(*group_sums)
