"""Verify that each threshold is the order statistic that its guarantee requires, and MAPIE's.

The verification uses counting and integer arithmetic, and shares no code with the calibration.
"""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import partial

import numpy as np
from msgspec import Struct, field
from msgspec.structs import asdict
from scipy.special import bdtr

from pytest_conformal.arrays import BoolArray, IntArray, iter_blocks
from pytest_conformal.checks.base import Case, CheckResult
from pytest_conformal.checks.point_rank import evaluate_point_rank
from pytest_conformal.conformal.order_statistics import BinCalibration, CoverageGuarantee
from pytest_conformal.records.cases import Diagnostic
from pytest_conformal.records.schema import History
from pytest_conformal.scan.results import ScanResults
from pytest_conformal.spec.schema import Spec

_WEIGHT_SUM_TOLERANCE = 1e-9  # relative


class RankMetrics(Struct, frozen=True, kw_only=True):
    """One bin's threshold. For an array, that of the first cell that is compared with MAPIE."""

    row_count: int = field(name="rows")
    rank: int
    threshold: float
    mapie_threshold: float = field(name="mapie")
    is_mapie_one_rank_higher: bool = field(name="mapie_one_rank_high")


class ExactRankMetrics(RankMetrics, frozen=True, kw_only=True):
    bins: tuple[RankMetrics, ...]
    cell_count: int = field(name="cells")
    mapie_cell_count: int = field(name="cells_by_mapie")
    discrepancy: str | None = field(name="disagreement")


def declare_cases(spec: Spec, history: History) -> Iterator[Case]:
    for target in spec.targets if spec.calibration and not spec.is_uncalibrated else ():
        yield Case("exact_rank", ("calibration",), output=target)


def evaluate_cases(cases: Sequence[Case], results: ScanResults) -> Iterator[CheckResult]:
    for case in cases:
        target = results.calibration.targets[case.output]
        calibrations = target.bins
        guarantee = results.calibration.guarantee.divide_among_tails(target.tail_count)
        if calibrations[0].point_scores is not None:
            yield evaluate_point_rank(calibrations[0], case.output)
            continue
        ranks = [_summarize_rank(calibration, guarantee) for calibration in calibrations]
        discrepancies = (find_discrepancy(calibration, guarantee) for calibration in calibrations)
        metrics = ExactRankMetrics(
            **asdict(ranks[0]),
            bins=tuple(ranks) if len(ranks) > 1 else (),
            cell_count=len(calibrations[0].values) // target.tail_count,
            mapie_cell_count=len(
                {column // target.tail_count for column in calibrations[0].mapie_thresholds}
            ),
            discrepancy=next(filter(None, discrepancies), None),
        )
        is_weighted = bool(results.calibration.shift)
        diagnostic = _build_diagnostic(metrics, case.output, is_weighted, target.tail_count)
        yield CheckResult("fail" if metrics.discrepancy else "pass", diagnostic, metrics)


def find_discrepancy(calibration: BinCalibration, guarantee: CoverageGuarantee) -> str | None:
    """Describe the first incorrect threshold or rank of one bin, or return None."""
    thresholds, ranks, row_count = calibration.values, calibration.ranks, calibration.row_count
    # Count from the largest score, since the smallest scores may have been discarded.
    greater_counts, at_least_counts = np.zeros((2, len(thresholds)), dtype=np.uint32)
    for scores in calibration.iter_score_blocks():
        greater_counts += (scores > thresholds).sum(axis=0, dtype=np.uint32)
        at_least_counts += (scores >= thresholds).sum(axis=0, dtype=np.uint32)
    valid_mask = (greater_counts <= row_count - ranks) & (row_count - ranks < at_least_counts)
    if calibration.discarded:
        valid_mask &= calibration.discarded.max_scores <= thresholds
    for cell in np.flatnonzero(~valid_mask).tolist():
        threshold = thresholds[cell].item()
        return f"the threshold {threshold!r} is not order statistic {ranks[cell]} of {row_count}"
    for cells in iter_blocks(len(thresholds), row_count):
        minimal_mask = _compute_minimal_rank_mask(calibration, cells, guarantee)
        for rank in ranks[cells][~minimal_mask].tolist():
            return f"rank {rank} of {row_count} is not the lowest that satisfies the guarantee"
    for cell, mapie_threshold in calibration.mapie_thresholds.items():
        threshold = thresholds[cell].item()
        if mapie_threshold != thresholds[cell] and not _is_mapie_one_rank_higher(
            calibration, cell, guarantee
        ):
            return (
                f"MAPIE returns {mapie_threshold!r}, "
                f"but order statistic {ranks[cell]} is {threshold!r}"
            )
    return None


def _compute_minimal_rank_mask(
    calibration: BinCalibration, cells: slice, guarantee: CoverageGuarantee
) -> BoolArray:
    """True where a cell's rank satisfies the guarantee and the next lower rank does not."""
    thresholds, ranks = calibration.values[cells], calibration.ranks[cells]
    row_count = calibration.row_count
    if guarantee.per_group and (group_ids := calibration.group_ids) is not None:
        is_sufficient = partial(
            _is_group_coverage_sufficient, group_ids=group_ids, guarantee=guarantee
        )
        return np.array(
            [
                is_sufficient(scores <= threshold) > is_sufficient(scores < threshold)
                for scores, threshold in zip(
                    calibration.get_scores(cells).T, thresholds, strict=True
                )
            ]
        )
    if (weights := calibration.weights) is not None:
        scores = calibration.get_scores(cells)
        total_weight = weights.sum() + weights @ weights / weights.sum()
        required_weight = float(guarantee.confidence_level) * total_weight
        min_weight = required_weight * (1 - _WEIGHT_SUM_TOLERANCE)
        max_weight = required_weight * (1 + _WEIGHT_SUM_TOLERANCE)
        # The calibration uses the last rank where no rank has enough cumulative weight.
        sufficient_mask = (weights @ (scores <= thresholds) >= min_weight) | (ranks == row_count)
        return np.asarray(sufficient_mask & (weights @ (scores < thresholds) < max_weight))
    minimal_ranks = [
        rank
        for rank in np.unique(ranks).tolist()
        if _is_rank_sufficient(rank, row_count, guarantee)
        and not _is_rank_sufficient(rank - 1, row_count, guarantee)
    ]
    return np.isin(ranks, minimal_ranks)


def _is_rank_sufficient(rank: int, row_count: int, guarantee: CoverageGuarantee) -> bool:
    confidence = guarantee.confidence_level
    if guarantee.probability is None:
        return rank * confidence.denominator >= (row_count + 1) * confidence.numerator
    return rank > 0 and bool(bdtr(rank - 1, row_count, float(confidence)) >= guarantee.probability)


def _is_group_coverage_sufficient(
    covered_mask: BoolArray, group_ids: IntArray, guarantee: CoverageGuarantee
) -> bool:
    sizes = np.bincount(group_ids).tolist()
    counts = np.bincount(group_ids[covered_mask], minlength=len(sizes)).tolist()
    coverages = [Fraction(count, size) for count, size in zip(counts, sizes, strict=True) if size]
    return sum(coverages) >= guarantee.confidence_level * (len(coverages) + 1)


def _is_mapie_one_rank_higher(
    calibration: BinCalibration, cell: int, guarantee: CoverageGuarantee
) -> bool:
    """MAPIE's float rounding can do this only if (row_count + 1) * confidence is an integer."""
    mapie_threshold, rank = calibration.mapie_thresholds[cell], int(calibration.ranks[cell])
    if (
        mapie_threshold == calibration.values[cell]
        or not guarantee.is_marginal
        or calibration.weights is not None
        or (calibration.row_count + 1) * guarantee.confidence_level != rank
    ):
        return False
    sorted_scores = np.append(np.sort(calibration.get_scores(cell)), np.inf)
    return mapie_threshold == float(sorted_scores[rank])


def _summarize_rank(calibration: BinCalibration, guarantee: CoverageGuarantee) -> RankMetrics:
    cell, mapie_threshold = next(iter(calibration.mapie_thresholds.items()))
    return RankMetrics(
        row_count=calibration.row_count,
        rank=int(calibration.ranks[cell]),
        threshold=float(calibration.values[cell]),
        mapie_threshold=mapie_threshold,
        is_mapie_one_rank_higher=_is_mapie_one_rank_higher(calibration, cell, guarantee),
    )


def _build_diagnostic(
    metrics: ExactRankMetrics, target: str, is_weighted: bool, tail_count: int
) -> Diagnostic:
    if metrics.discrepancy:
        return Diagnostic(
            "exact-rank-mismatch",
            f"{target}: {metrics.discrepancy}.",
            "The calibration is not exact",
            "This is a bug in pytest-conformal or MAPIE, not in the model. Report it.",
        )
    statistic = "weighted order statistic" if is_weighted else "order statistic"
    comparison = "MAPIE agrees"
    if any(rank.is_mapie_one_rank_higher for rank in (metrics, *metrics.bins)):
        comparison = "MAPIE's float rounding gives the next rank, and the exact value is served"
    if metrics.cell_count > 1:
        summary = f"the threshold of each of {metrics.cell_count:,} cells is its exact {statistic}"
        comparison += f", on a seeded sample of {metrics.mapie_cell_count} cells"
    elif metrics.bins:
        summary = f"each of {len(metrics.bins)} thresholds is its bin's exact {statistic}"
    else:
        summary = (
            f"the threshold {metrics.threshold:.4g} is {statistic} "
            f"{metrics.rank:,} of {metrics.row_count:,}"
        )
    if tail_count > 1:
        summary = f"in one tail, {summary}, and the other tail is exact too"
    return Diagnostic("exact-rank-pass", f"{target}: {summary}; {comparison}.")
