"""Convert the arrays that are passed to user code, and the values that it returns."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_conformal.arrays import FloatArray, InputArrays
from pytest_conformal.category_arrays import factorize_objects, format_category, get_stored_type
from pytest_conformal.errors import InputError


def build_argument(inputs: InputArrays, takes: str) -> Any:
    """Copy `inputs` into the format `takes`: "array", "dataframe" or "dict".

    A single array-valued input keeps its shape in the "array" format. Otherwise each of its cells
    becomes a column. A categorical input keeps the dtype that its table stores.
    """
    if takes == "dataframe":
        return _build_dataframe(inputs)
    if takes == "dict":
        return {name: _copy_with_stored_dtype(values, "biufMm") for name, values in inputs.items()}
    first, *others = inputs.values()
    if first.ndim > 1 and not others:
        return first.copy()
    columns = [
        _copy_with_stored_dtype(values, "biuf") if values.dtype == object else values
        for values in inputs.values()
    ]
    return np.hstack([values.reshape(len(values), -1) for values in columns])


def to_pandas_categorical(values: NDArray[Any], categories: Any, is_ordered: bool = False) -> Any:
    """A value that `categories` lacks is appended to them, since pandas would make it missing."""
    import pandas as pd

    index = pd.Index(categories)
    codes, distinct = factorize_objects(values)
    present = {code: value for code, value in enumerate(distinct) if not pd.isna(value)}
    if unseen := [value for value in present.values() if value not in index]:
        index = index.append(pd.Index(unseen).unique())
    lookup = np.full(len(distinct), -1)
    lookup[list(present)] = [index.get_loc(value) for value in present.values()]
    return pd.Categorical.from_codes(lookup[codes], index, is_ordered)


def _build_dataframe(inputs: InputArrays) -> Any:
    import pandas as pd

    columns = {}
    for name, values in inputs.items():
        if values.dtype == object:
            columns[name] = _build_category_series(values)
        elif values.ndim == 1:
            columns[name] = values
        else:
            cells = values.reshape(len(values), -1).T
            columns |= {f"{name}_{index}": cell for index, cell in enumerate(cells)}
    return pd.DataFrame(columns, copy=True)


def _build_category_series(values: NDArray[Any]) -> Any:
    import pandas as pd

    array = _copy_with_stored_dtype(values, "biufMm")
    if not (stored_type := get_stored_type(values)):
        has_none = any(value is None for value in array)  # which the `str` dtype turns into NaN
        return pd.Series(array, dtype=object if has_none else None)
    if stored_type.dictionary is not None:
        categories = stored_type.dictionary.drop_null().to_pandas()
        return to_pandas_categorical(values, categories, stored_type.is_ordered)
    dtype = pd.api.types.pandas_dtype(stored_type.dtype)
    if isinstance(dtype, pd.CategoricalDtype):
        return to_pandas_categorical(values, dtype.categories, dtype.ordered)
    if isinstance(dtype, np.dtype):
        return pd.Series(array, dtype=array.dtype)
    if isinstance(dtype, pd.DatetimeTZDtype):
        return pd.Series(pd.to_datetime(array, utc=True)).astype(dtype)
    return pd.Series(_replace_missing_with_none(array), dtype=object).astype(dtype)


def _copy_with_stored_dtype(values: NDArray[Any], kinds: str) -> NDArray[Any]:
    """Convert a categorical input to its stored dtype, if that is a NumPy dtype of `kinds`."""
    stored_type = get_stored_type(values)
    if not stored_type:
        return values.copy()
    dtype = stored_type.dtype
    if not isinstance(dtype, np.dtype) or dtype.kind not in kinds:
        return values.view(np.dtype(object)).copy()
    objects = _replace_missing_with_none(values)
    if dtype.kind in "biu" and None in objects:  # as pandas reads such a column
        return objects.astype(object if dtype.kind == "b" else float)
    return objects.astype(dtype)


def _replace_missing_with_none(values: NDArray[Any]) -> NDArray[Any]:
    """Every dtype converts None to its own missing value."""
    codes, distinct = factorize_objects(values)
    objects = (v if isinstance(v, str) or format_category(v) else None for v in distinct)
    return np.asarray(np.fromiter(objects, object)[codes])


def to_float_array(value: Any, producer: object) -> FloatArray:
    """Copy a NumPy, PyTorch or JAX array, a series or a list to float64. Masked cells become NaN.

    None of those libraries is imported. `producer` names the user code in error messages.
    """
    try:
        detached = value.detach().cpu() if hasattr(value, "detach") else value
        if str(type(detached).__module__) == "torch" and detached.is_floating_point():
            detached = detached.double()  # NumPy has no bfloat16
        array = np.asarray(detached)
        if np.can_cast(array.dtype, np.float64, "same_kind"):
            floats = array.astype(np.float64)
            if hasattr(value, "filled"):
                floats[np.ma.getmaskarray(value)] = np.nan
            return floats
        reason = f"its dtype is {array.dtype}"
        if array.dtype == object:  # as is every slice of an argument with a category input
            reason += "; convert it with `astype(float)`"
    except Exception as error:  # the object's conversion methods can raise any exception
        reason = str(error).rstrip(".")
    description = "None" if value is None else f"a {type(value).__name__} ({reason})"
    raise InputError(
        f"{producer} returned {description}. Return an array of real numbers.",
        code="function-non-numeric-result",
    )
