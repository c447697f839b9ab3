"""The one path from a bin's scores to its thresholds, for every score and guarantee."""

from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, lru_cache

import numpy as np

from pytest_conformal.arrays import FloatArray, IntArray, concatenate_rows, iter_blocks, map_blocks
from pytest_conformal.errors import InputError
from pytest_conformal.ragged_arrays import RaggedArray
from pytest_conformal.stats.covariate_shift import compute_weighted_rank
from pytest_conformal.stats.rank import (
    compute_conformal_rank,
    compute_min_calibration_size,
    compute_min_pac_calibration_size,
    compute_new_group_rank,
    compute_pac_rank,
    select_order_statistics,
)
from pytest_conformal.stats.tails import compute_coverage_rank, compute_tail_confidence

_MAPIE_CELL_COUNT = 20  # of an array; one call for every cell would take minutes


@dataclass(frozen=True)
class CoverageGuarantee:
    confidence_level: Fraction
    per_group: bool = False  # for a row of a new group, with every group weighted equally
    probability: float | None = None  # over calibration sets, for a PAC guarantee

    def divide_among_tails(self, tail_count: int) -> CoverageGuarantee:
        """Return the guarantee of each threshold. By the union bound, together they give this."""
        probability = self.probability
        if probability is not None and tail_count > 1:
            probability = 1 - (1 - probability) / tail_count
        confidence_level = compute_tail_confidence(self.confidence_level, tail_count)
        return CoverageGuarantee(confidence_level, self.per_group, probability)

    @property
    def is_marginal(self) -> bool:
        return not self.per_group and self.probability is None


@dataclass(frozen=True)
class DiscardedScores:
    """A summary of an array's scores that were too low to keep. The others lose their row order."""

    row_count: int
    max_scores: FloatArray  # (cells,)
    mapie_columns: dict[int, FloatArray]  # all scores of the cells that MAPIE checks


@dataclass(frozen=True)
class BinCalibration:
    """The thresholds of one bin, with the scores that they were selected from.

    Under `tails: equal`, each cell has two adjacent columns: its lower and its upper tail.
    """

    all_scores: FloatArray  # (rows, cells), of all bins, since a subset may be too large to copy
    row_indices: IntArray | slice  # of this bin
    group_ids: IntArray | None  # of this bin's rows
    ranks: IntArray  # (cells,)
    values: FloatArray  # the exact order statistics, which are the served thresholds
    guarantee: CoverageGuarantee  # of each threshold
    weights: FloatArray | None = None  # of this bin's rows, under covariate-shift weighting
    discarded: DiscardedScores | None = None
    tail_count: int = 1
    # Under `variable_size` and `cover: cells`, these give `values`. `all_scores` has one per row.
    point_scores: RaggedArray | None = None

    @cached_property
    def row_count(self) -> int:
        discarded_count = self.discarded.row_count if self.discarded else 0
        return len(self.all_scores[self.row_indices, :0]) + discarded_count

    @property
    def rank(self) -> int:
        return int(self.ranks.max())

    @property
    def coverage_rank(self) -> int:
        """The rank that determines the distribution of the interval's coverage."""
        return max(1, compute_coverage_rank([self.rank] * self.tail_count, self.row_count))

    def get_scores(self, cells: int | slice = slice(None)) -> FloatArray:
        """In row order. If low scores were discarded, only MAPIE's cells are available."""
        if self.discarded:
            assert isinstance(cells, int)
            return self.discarded.mapie_columns[cells]
        return self.all_scores[self.row_indices, cells]

    def iter_score_blocks(self) -> Iterator[FloatArray]:
        """Yield this bin's retained scores, a block of rows at a time."""
        indices = self.row_indices
        for block in iter_blocks(self.row_count, len(self.values)):
            yield self.all_scores[block if isinstance(indices, slice) else indices[block]]

    @cached_property
    def mapie_thresholds(self) -> dict[int, float]:
        """For a sample of cells. The import is lazy, since it takes a second."""
        from pytest_conformal.conformal.mapie_quantile import compute_mapie_threshold

        thresholds = {}
        for cell in select_mapie_cells(len(self.ranks)):
            # MAPIE has only the marginal guarantee. For the others, the level encodes the rank.
            quantile_level = (self.ranks[cell] - 0.5) / (self.row_count + 1)
            if self.guarantee.is_marginal and self.weights is None:
                quantile_level = self.guarantee.confidence_level
            thresholds[cell] = compute_mapie_threshold(self.get_scores(cell), float(quantile_level))
        return thresholds


@lru_cache
def select_mapie_cells(cell_count: int) -> tuple[int, ...]:
    return tuple(np.random.default_rng(0).permutation(cell_count)[:_MAPIE_CELL_COUNT].tolist())


def calibrate_bin(
    scores: FloatArray,
    group_ids: IntArray | None,
    guarantee: CoverageGuarantee,
    weights: FloatArray | None = None,
    row_indices: IntArray | None = None,
    discarded: DiscardedScores | None = None,
    tail_count: int = 1,
) -> BinCalibration:
    """Calibrate on `row_indices` of the (rows, cells) `scores`, or by default on all rows."""
    tail_guarantee = guarantee.divide_among_tails(tail_count)
    rows = slice(None) if row_indices is None else row_indices
    group_ids = None if group_ids is None else group_ids[rows]
    weights = None if weights is None else weights[rows]
    retained_count, discarded_count = len(scores[rows, :0]), discarded.row_count if discarded else 0
    row_count = retained_count + discarded_count

    def calibrate_block(cells: slice) -> tuple[IntArray, FloatArray]:
        block = scores[rows, cells]
        ranks = _compute_ranks(block, row_count, group_ids, tail_guarantee)
        if ranks.max() > row_count:
            raise _make_too_small_error(row_count, group_ids, guarantee, tail_count)
        if weights is not None:
            # If no rank is high enough the last is used, and the `toward` case reports that.
            confidence_level = tail_guarantee.confidence_level
            weighted = [compute_weighted_rank(cell, weights, confidence_level) for cell in block.T]
            ranks = np.minimum(weighted, row_count)
        return ranks, select_order_statistics(block, ranks - discarded_count)

    blocks = map_blocks(calibrate_block, scores.shape[1], max(retained_count, 1))
    ranks, values = concatenate_rows(blocks)
    return BinCalibration(
        scores, rows, group_ids, ranks, values, tail_guarantee, weights, discarded, tail_count
    )


def _compute_ranks(
    scores: FloatArray, row_count: int, group_ids: IntArray | None, guarantee: CoverageGuarantee
) -> IntArray:
    cell_count, confidence_level = scores.shape[1], guarantee.confidence_level
    if guarantee.per_group and group_ids is not None:
        return np.array([compute_new_group_rank(c, group_ids, confidence_level) for c in scores.T])
    if guarantee.probability is not None:
        rank = compute_pac_rank(row_count, confidence_level, guarantee.probability)
        return np.full(cell_count, rank)
    return np.full(cell_count, compute_conformal_rank(row_count, confidence_level))


def _make_too_small_error(
    row_count: int, group_ids: IntArray | None, guarantee: CoverageGuarantee, tail_count: int
) -> InputError:
    settings = f"confidence={float(guarantee.confidence_level):g}"
    settings += " with `tails: equal`" if tail_count > 1 else ""
    guarantee = guarantee.divide_among_tails(tail_count)
    confidence_level = guarantee.confidence_level
    size, unit, min_size = row_count, "rows", compute_min_calibration_size(confidence_level)
    if guarantee.per_group and group_ids is not None:
        size, unit = len(np.unique(group_ids)), "groups"
    elif guarantee.probability is not None:
        min_size = compute_min_pac_calibration_size(confidence_level, guarantee.probability)
    return InputError(
        f"{size:,} calibration {unit} are too few for a finite interval: "
        f"{settings} requires at least {min_size:,} {unit}.",
        code="calibration-too-small",
    )
