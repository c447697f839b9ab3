"""Comparisons of values with the limits and categories of a spec, in any array library."""

import math
from collections.abc import Callable
from functools import lru_cache, reduce
from operator import and_, ge, le

import numpy as np

from pytest_conformal.categories import canonicalize, parse_category_value
from pytest_conformal.conformal.backend import (
    Array,
    get_namespace,
    is_missing_category,
    is_string_array,
    make_constant,
)
from pytest_conformal.conformal.precision import (
    FLOAT32_INTEGER_LIMIT,
    is_integer_array,
    is_single_precision,
    round_down,
    round_to_float32,
    round_up,
)

Limits = tuple[float | None, float | None]  # (lower, upper); None is unbounded
type Rounding = Callable[[Array, Array], Array]  # `round_up` or `round_down`


def is_at_least(values: Array, limit: float) -> Array:
    """Compare as NumPy compares the same numbers in float64, whatever the dtype of `values`."""
    if is_integer_array(values):
        return _is_within_integers(values, limit, np.inf)
    return _compare_floats(values, limit, ge, round_up)


def is_within(values: Array, limits: Limits) -> Array:
    """Mask the finite values in the closed interval. A limit may have one value per column.

    A float32 that a limit of 2**24 or more rounds to is outside: it may be a rounded integer
    from either side of the limit.
    """
    (lower, upper), xp = limits, get_namespace(values)
    if is_integer_array(values):
        return _is_within_integers(
            values, -np.inf if lower is None else lower, np.inf if upper is None else upper
        )
    masks = [] if lower is not None and upper is not None else [xp.abs(values) < np.inf]
    for limit, compare, round_inward in ((lower, ge, round_up), (upper, le, round_down)):
        if limit is None:
            continue
        masks.append(_compare_floats(values, limit, compare, round_inward))
        if is_single_precision(values) and np.any(large := np.abs(limit) >= FLOAT32_INTEGER_LIMIT):
            undecidable = np.where(large, round_to_float32(limit), np.nan)
            masks.append(values != make_constant(undecidable, values))
    return reduce(and_, masks)


def matches_category(values: Array, category: str) -> Array:
    """Mask the numbers, or the strings of a non-NumPy array, that represent `category`."""
    if category == "nan":
        return is_missing_category(values)
    if is_string_array(values):
        return values == category
    name = canonicalize(category)
    is_exact = is_integer_array(values) and name.removeprefix("-").isdecimal()
    return is_within(values, (int(name) if is_exact else parse_category_value(name),) * 2)


def compute_decidable_mask(values: Array, category: str) -> Array | None:
    """Exclude the float32 that `category` rounds to, if `matches_category` cannot accept it."""
    rounded = round_to_float32(parse_category_value(category))
    if not is_single_precision(values) or np.isnan(rounded):
        return None
    is_matched = matches_category(rounded.astype(np.float32), category)
    return None if is_matched else values != float(rounded)


def widen_limits(limits: Limits) -> tuple[float, float]:
    """Return the minimum and maximum that `is_within` accepts, including float32 roundings."""
    lower = -np.inf if limits[0] is None else limits[0]
    upper = np.inf if limits[1] is None else limits[1]
    with np.errstate(over="ignore"):
        rounded_limits = np.array([lower, upper], dtype=np.float32).astype(float)
    endpoints = [lower, upper, *rounded_limits[is_within(rounded_limits, limits)].tolist()]
    return min(endpoints), max(endpoints)


def clip_to_limits(values: Array, limits: Limits | None, rounding: Rounding | None = None) -> Array:
    """Clip `values`, propagating NaN. `rounding` converts the limits to the dtype of `values`."""
    xp = get_namespace(values)
    for limit, clip in zip(limits or (None, None), (xp.maximum, xp.minimum), strict=True):
        if limit is not None:
            rounded_limit = rounding(limit, values) if rounding else limit
            values = clip(values, make_constant(rounded_limit, values))
    return values


def _is_within_integers(values: Array, lower: Array, upper: Array) -> Array:
    """Compare in the dtype of `values`, with the limits as Python integers, which are exact."""
    xp = get_namespace(values)
    info = xp.iinfo(values.dtype)
    ranges = [
        (math.ceil(max(low, info.min)), math.floor(min(high, info.max)))
        if low <= info.max and high >= info.min
        else (1, 0)
        for low, high in np.broadcast(np.array(lower, object), np.array(upper, object))
    ]
    device = getattr(values, "device", None)
    minima, maxima = (
        xp.asarray(side if len(side) > 1 else side[0], dtype=values.dtype, device=device)
        for side in map(list, zip(*ranges, strict=True))
    )
    return (values >= minima) & (values <= maxima)


def _compare_floats(
    values: Array, limit: float, compare: Callable[[Array, Array], Array], round_inward: Rounding
) -> Array:
    """Also accept a float32 that prints as `limit`, although its float64 value differs."""
    # Formatting a number takes as long as comparing a batch, and each batch has the same limits.
    round_limit = _round_cached_limit if isinstance(limit, float) else _round_limit_to_float32
    printed_limit = round_limit(limit)
    inner_limit = round_inward(limit, values)
    if is_single_precision(values):
        printed_limit = round_inward(printed_limit, values)
        outer_limit = np.where(compare(inner_limit, printed_limit), printed_limit, inner_limit)
        return compare(values, make_constant(outer_limit, values))
    mask = compare(values, make_constant(inner_limit, values))
    if np.all(printed_limit == limit):
        return mask
    return mask | (values == make_constant(printed_limit, values))


def _round_limit_to_float32(limit: float) -> Array:
    """Return the float32 that prints as the non-integer `limit`, or `limit` if there is none."""
    with np.errstate(over="ignore"):
        rounded = np.asarray(limit, dtype=np.float32)
    round_trip_mask = (rounded.astype(str).astype(float) == limit) & (np.mod(limit, 1) != 0)
    return np.where(round_trip_mask, rounded.astype(float), limit)[()]


_round_cached_limit = lru_cache(maxsize=1 << 14)(_round_limit_to_float32)
