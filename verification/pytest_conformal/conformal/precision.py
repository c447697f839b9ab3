"""Directed rounding of a record's constants to the precision of a caller's arrays."""

from typing import Any

import numpy as np

from pytest_conformal.conformal.backend import Array, get_namespace

FLOAT32_INTEGER_LIMIT = 2**24  # from here on, several integers round to the same float32
ROUNDING_ULPS = 4  # for a forward transform, an addition and an inverse transform


def is_single_precision(values: Array) -> bool:
    return bool(values.dtype == get_namespace(values).float32)


def is_integer_array(values: Array) -> bool:
    return bool(get_namespace(values).isdtype(values.dtype, "integral"))


def get_float_info(values: Array) -> np.finfo[Any]:
    return np.finfo(np.float32 if is_single_precision(values) else np.float64)


def round_to_float32(constants: Array) -> Array:
    """Return the nearest float32 values, as float64."""
    with np.errstate(over="ignore"):
        return np.asarray(constants, np.float32).astype(float)


def round_up(constants: Array, like: Array) -> Array:
    """Round toward +inf in the dtype of `like`, skipping the subnormals, which JAX reads as 0."""
    info, constants = get_float_info(like), np.asarray(constants, float)
    if isinstance(like, np.ndarray | np.generic) and not is_single_precision(like):
        return constants
    with np.errstate(over="ignore"):
        nearest = constants.astype(info.dtype)
        rounded = np.where(nearest < constants, np.nextafter(nearest, np.inf), nearest)
    normal = np.where(constants > 0, info.smallest_normal, 0)
    return np.where(np.abs(rounded) < info.smallest_normal, normal, rounded).astype(float)


def round_down(constants: Array, like: Array) -> Array:
    return 0.0 - round_up(np.negative(constants), like)
