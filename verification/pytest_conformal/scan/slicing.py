"""Partition a column into named slices, and count the coverage of each in bounded memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from pytest_conformal.arrays import FloatArray, IntArray, add_padded
from pytest_conformal.categories import canonicalize
from pytest_conformal.conformal.binning import Binning
from pytest_conformal.records.metrics import SliceCoverage
from pytest_conformal.stats.coverage_counts import CoverageCounts
from pytest_conformal.stats.slicing import (
    DECILE_COUNT,
    assign_slices,
    choose_slice_count,
    find_shortest_edge,
    find_slice_ranges,
)

# Further groups share counters. Unions of independent groups are independent, so tests stay valid.
# A prime, so that row ids with the same offset in different files stay apart.
MAX_CLUSTER_COUNT = 4_093


@dataclass(frozen=True)
class Slicing:
    column: str
    names: list[str]
    edges: tuple[float, ...] | None = None  # None for categories

    @classmethod
    def from_categories(cls, column: str, categories: Sequence[str]) -> Self:
        names = [f"{column} = {name}" if name else f"{column} missing" for name in categories]
        return cls(column, names)

    @classmethod
    def from_values(
        cls, column: str, values: FloatArray, *, separate_zeros: bool, is_reference: bool = False
    ) -> Self:
        """With `is_reference`, the slices are for another table, which may have other values."""
        slice_count = DECILE_COUNT if is_reference else choose_slice_count(len(values))
        ranges = find_slice_ranges(values, slice_count, separate_zeros)
        minima, maxima = (limits.tolist() for limits in ranges)
        edges = tuple(map(find_shortest_edge, maxima[:-1], minima[1:], strict=True))
        names = Binning(column, edges).names if edges else [f"any {column}"]
        for index, (minimum, maximum) in enumerate(zip(minima, maxima, strict=True)):
            if minimum == maximum and not is_reference:
                names[index] = f"{column} = {canonicalize(minimum)}"
        return cls(column, [*names, f"{column} missing"], edges)

    def assign_slices(self, values: NDArray[Any]) -> IntArray:
        """For categories, `values` are already indices into `names`."""
        return values if self.edges is None else assign_slices(values, self.edges)


@dataclass(frozen=True)
class Slice:
    slicing: Slicing
    index: int
    counts: CoverageCounts

    def to_metrics(self) -> SliceCoverage:
        name, counts = self.slicing.names[self.index], self.counts
        return SliceCoverage(
            name, self.slicing.column, counts.coverage, counts.covered_count, counts.total_count
        )


@dataclass(frozen=True)
class SliceCounts:
    """Units by (cluster, slice), flattened. Independent units are all in cluster 0."""

    slicing: Slicing
    is_clustered: bool
    covered_counts: IntArray
    total_counts: IntArray

    def __add__(self, other: SliceCounts) -> SliceCounts:
        return replace(
            self,
            covered_counts=add_padded(self.covered_counts, other.covered_counts),
            total_counts=add_padded(self.total_counts, other.total_counts),
        )

    def iter_slices(self, duplication_factor: float) -> Iterator[Slice]:
        """Yield the slices that are not empty."""
        slice_count = len(self.slicing.names)
        for index in range(slice_count):
            covered_counts = self.covered_counts[index::slice_count]
            sizes = self.total_counts[index::slice_count]
            counts = CoverageCounts(
                int(covered_counts.sum()), int(sizes.sum()), duplication_factor=duplication_factor
            )
            if self.is_clustered:
                counts = replace(counts, group_covered_counts=covered_counts, group_sizes=sizes)
            if counts.total_count:
                yield Slice(self.slicing, index, counts)


class SliceCounter:
    """Assigns a batch to slices once, for any number of targets."""

    def __init__(self, slicing: Slicing, values: NDArray[Any], group_ids: IntArray | None) -> None:
        """`values` are (rows,) or (rows, cells). `group_ids` is None for independent units."""
        self._slicing, self._is_clustered = slicing, group_ids is not None
        indices = slicing.assign_slices(values).astype(np.intp).reshape(len(values), -1)
        counter_count = len(slicing.names)
        if group_ids is not None:
            cluster_ids = group_ids.astype(np.uint64)
            if cluster_ids.max() >= MAX_CLUSTER_COUNT:
                cluster_ids %= MAX_CLUSTER_COUNT
            indices += cluster_ids.view(np.intp)[:, None] * counter_count
            counter_count *= int(cluster_ids.max()) + 1
        self._indices = indices.ravel()
        self._sizes = np.bincount(self._indices, minlength=counter_count)

    def count_units(self, covered: NDArray[Any], totals: IntArray | None = None) -> SliceCounts:
        """Each value has `totals` units. Without `totals` it has one, and `covered` is a mask."""
        indices, sizes = self._indices, self._sizes
        if totals is None:
            return self.count_misses(np.flatnonzero(~covered))
        covered_counts, total_counts = (
            np.bincount(indices, weights, len(sizes)).astype(np.int64)
            for weights in (covered, totals)
        )
        return SliceCounts(self._slicing, self._is_clustered, covered_counts, total_counts)

    def count_misses(self, missed_indices: IntArray) -> SliceCounts:
        """Each value is one unit. Misses are rare, and so faster to count than covered units."""
        sizes = self._sizes
        missed_counts = np.bincount(self._indices.take(missed_indices), minlength=len(sizes))
        return SliceCounts(self._slicing, self._is_clustered, sizes - missed_counts, sizes)


def format_prediction_column(output: str) -> str:
    return f"predicted {output}"
