"""Mondrian bins: the assignment of rows to bins that each have a separate threshold."""

from collections.abc import Iterable
from functools import reduce
from itertools import pairwise, repeat
from operator import add

import msgspec
import numpy as np

from pytest_conformal.arrays import IntArray
from pytest_conformal.categories import canonicalize, canonicalize_names
from pytest_conformal.category_arrays import (
    CategoryNames,
    factorize_objects,
    format_distinct_categories,
)
from pytest_conformal.conformal.backend import Array, get_namespace, make_constant
from pytest_conformal.conformal.limits import is_at_least, matches_category

MAX_BIN_COUNT = 1_000
UNKNOWN_BIN = -1


class Binning(msgspec.Struct, frozen=True):
    """Bins of one column, defined by numeric edges or by categories."""

    column: str
    edges: tuple[float, ...] | None = None  # a value equal to an edge is in the upper bin
    categories: tuple[str, ...] = ()

    @property
    def names(self) -> list[str]:
        if self.edges is None:
            return [f"{self.column} = {category}" for category in self.categories]
        # Full precision, since bins are identified by name.
        edges = [canonicalize(edge) for edge in self.edges]
        inner_names = [f"{lower} <= {self.column} < {upper}" for lower, upper in pairwise(edges)]
        return [f"{self.column} < {edges[0]}", *inner_names, f"{self.column} >= {edges[-1]}"]

    def assign_bins(self, values: Array) -> Array:
        """Return the bin index of each value, or `UNKNOWN_BIN`, in any array library."""
        xp = get_namespace(values)
        if self.edges:
            return xp.where(xp.isfinite(values), self.assign_by_edges(values), UNKNOWN_BIN)
        if xp is not np:
            return self._match_categories(values)
        if values.dtype == object:
            codes, distinct = factorize_objects(values)
            return self.assign_by_category(format_distinct_categories(distinct))[codes]
        unique_values, inverse = np.unique(values, return_inverse=True)
        return self._match_categories(unique_values)[inverse]

    def assign_by_edges(self, values: Array) -> Array:
        """Return the bin index of each number. NaN gets index 0."""
        return reduce(add, (_to_integers(is_at_least(values, edge)) for edge in self.edges or ()))

    def assign_by_category(self, names: Iterable[str]) -> IntArray:
        """Return the bin index of each name, or `UNKNOWN_BIN`. An exact match takes precedence."""
        exact = {category: index for index, category in enumerate(self.categories)}
        canonical = dict(zip(canonicalize_names(exact), exact.values(), strict=True))
        names = names if isinstance(names, CategoryNames) else CategoryNames(names)
        canonical_indices = map(canonical.get, names.canonical, repeat(UNKNOWN_BIN))
        return np.fromiter(map(exact.get, names, canonical_indices, strict=True), np.intp)

    def _match_categories(self, values: Array) -> Array:
        bin_indices = UNKNOWN_BIN
        for index, category in enumerate(self.categories):
            mask = matches_category(values, category)
            bin_indices = get_namespace(values).where(mask, make_constant(index, mask), bin_indices)
        return bin_indices


def group_rows_by_bin(bin_indices: IntArray, bin_count: int) -> list[IntArray]:
    """Return the row indices of each bin, excluding rows in `UNKNOWN_BIN`."""
    order = np.argsort(bin_indices, kind="stable")
    return [*np.split(order, np.searchsorted(bin_indices[order], np.arange(bin_count)))[1:]]


def _to_integers(mask: Array) -> Array:
    return get_namespace(mask).where(mask, make_constant(1, mask), make_constant(0, mask))
