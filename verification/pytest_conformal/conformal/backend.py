"""Array API helpers, so that the same interval code runs on NumPy, JAX, PyTorch and ONNX."""

from typing import Any, Literal

import numpy as np

from pytest_conformal.category_arrays import find_missing_objects

type Array = Any  # of any library that implements the Array API
_ARRAY_LIBRARIES = ("jax", "jaxlib", "torch", "ndonnx")


def is_non_numpy_array(value: object) -> bool:
    """Test for another library's array. It may be a tracer, whose values cannot be read."""
    return any(cls.__module__.partition(".")[0] in _ARRAY_LIBRARIES for cls in type(value).__mro__)


def get_namespace(array: Array) -> Any:
    if isinstance(array, np.ndarray | np.generic):
        return np
    from array_api_compat import array_namespace

    return array_namespace(array)


def make_constant(values: Array, like: Array) -> Array:
    """Convert NumPy `values` to the library and device of `like`, and floats to its dtype."""
    xp, values = get_namespace(like), np.asarray(values)
    if xp is np:
        return values
    dtype = like.dtype if values.dtype.kind == "f" else None
    return xp.asarray(values.copy(), dtype=dtype, device=getattr(like, "device", None))


def convert_like(values: Array, like: Array) -> Array:
    """Convert NumPy `values` as `make_constant` does, and return other arrays unchanged."""
    return values if is_non_numpy_array(values) else make_constant(values, like)


def is_string_array(values: Array) -> bool:
    """Test for the string dtype of a non-NumPy array."""
    return "utf8" in str(values.dtype).lower()


def is_missing_category(values: Array) -> Array:
    """Mask the missing values of a categorical column: empty strings, None or NaN."""
    if isinstance(values, np.ndarray) and values.dtype == object:
        return find_missing_objects(values)
    return values == "" if is_string_array(values) else values != values


def apply_odd_extension(function_name: Literal["log1p", "expm1"], values: Array) -> Array:
    """Return sign(x) * f(|x|)."""
    xp = get_namespace(values)
    if xp is np and values.ndim:
        result = np.abs(values)
        return np.copysign(getattr(np, function_name)(result, out=result), values, out=result)
    # Unlike `abs` and `sign`, this form has the correct gradient at zero.
    signs = xp.where(values < 0, make_constant(-1.0, values), make_constant(1.0, values))
    if type(values).__module__.startswith("ndonnx"):
        return signs * _emulate_in_onnx(function_name, signs * values)
    return signs * getattr(xp, function_name)(signs * values)


def reduce_all_cells(mask: Array) -> Array:
    """Return `all(mask, axis=1)`. In ONNX, `all` exports a slow branch, so this uses a sum."""
    xp = get_namespace(mask)
    return mask.all(axis=1) if xp is np else xp.sum(xp.astype(~mask, xp.float32), axis=1) == 0


def _emulate_in_onnx(function_name: Literal["log1p", "expm1"], magnitudes: Array) -> Array:
    """ONNX has neither function. Kahan's factor cancels the rounding error of a number near 1."""
    xp = get_namespace(magnitudes)
    shifted = 1 + magnitudes if function_name == "log1p" else xp.exp(magnitudes)
    logarithm, difference = xp.log(shifted), shifted - 1
    result, argument = (
        (logarithm, difference) if function_name == "log1p" else (difference, logarithm)
    )
    corrected = xp.where(shifted == 1, magnitudes, result * (magnitudes / argument))
    return xp.where(magnitudes < 1, corrected, result)
