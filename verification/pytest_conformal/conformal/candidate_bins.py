"""The bins that a rounded value may belong to. A row gets the largest of their thresholds.

Each function returns index arrays of shape (rows,) that together hold each row's candidates. An
empty list means that the assigned bin is the only candidate.
"""

from collections import Counter, defaultdict
from functools import reduce
from operator import add

import numpy as np

from pytest_conformal.categories import parse_category_value
from pytest_conformal.conformal.backend import (
    Array,
    get_namespace,
    make_constant,
)
from pytest_conformal.conformal.binning import Binning
from pytest_conformal.conformal.limits import is_at_least
from pytest_conformal.conformal.precision import is_single_precision, round_to_float32


def list_candidate_bins(binning: Binning, values: Array, min_magnitude: float = 0) -> list[Array]:
    """List the bins of all numbers that round to `values`, if those are float32.

    An edge below `min_magnitude` decides as if `values` were exact.
    """
    if not is_single_precision(values):
        return []
    if not binning.edges:
        return [] if min_magnitude else _list_category_candidates(binning, values)
    edges = [(edge, float(round_to_float32(edge))) for edge in binning.edges]
    counts = Counter(rounded for edge, rounded in edges if abs(edge) >= min_magnitude)
    if not counts:
        return []
    above_masks, reached_masks = [], []
    for edge, rounded in edges:
        is_exact = abs(edge) < min_magnitude
        above_masks.append(is_at_least(values, edge) if is_exact else values > rounded)
        reached_masks.append(above_masks[-1] if is_exact else values >= rounded)
    return _list_indices(_count_true(above_masks), _count_true(reached_masks), max(counts.values()))


def list_bins_between(binning: Binning, minima: Array, maxima: Array) -> list[Array]:
    """List the bins that each closed interval from `minima` to `maxima` touches."""
    edges = binning.edges or ()
    first = _count_true([minima > make_constant(edge, minima) for edge in edges])
    last = _count_true([maxima >= make_constant(edge, maxima) for edge in edges])
    return _list_indices(first, last, len(edges))


def _list_category_candidates(binning: Binning, values: Array) -> list[Array]:
    indices_by_value = defaultdict(list)
    for index, category in enumerate(binning.categories):
        indices_by_value[float(round_to_float32(parse_category_value(category)))].append(index)
    groups = [group for group in indices_by_value.values() if len(group) > 1]
    if not groups:
        return []
    table = np.tile(np.arange(len(binning.categories)), (max(map(len, groups)), 1))
    for group in groups:
        table[: len(group), group] = np.array(group)[:, None]
    xp, assigned = get_namespace(values), binning.assign_bins(values)
    indices = xp.maximum(assigned, make_constant(0, assigned))
    return [xp.take(make_constant(row, indices), indices) for row in table]


def _count_true(masks: list[Array]) -> Array:
    xp = get_namespace(masks[0])
    dtype = make_constant(0, masks[0]).dtype
    return reduce(add, (xp.astype(mask, dtype) for mask in masks))


def _list_indices(first: Array, last: Array, max_difference: int) -> list[Array]:
    xp = get_namespace(first)
    return [first, *(xp.minimum(first + step, last) for step in range(1, max_difference)), last]
