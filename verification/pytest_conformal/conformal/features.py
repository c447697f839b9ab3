"""Numeric feature matrices for inputs of any kind: scalar, categorical or array."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

import msgspec
import numpy as np

from pytest_conformal.arrays import FloatArray, InputArrays, IntArray
from pytest_conformal.categories import canonicalize
from pytest_conformal.category_arrays import factorize_objects, format_category
from pytest_conformal.conformal.backend import (
    Array,
    convert_like,
    get_namespace,
    is_non_numpy_array,
)
from pytest_conformal.conformal.limits import matches_category
from pytest_conformal.conformal.precision import is_integer_array

_MAX_CATEGORY_COUNT = 30  # per input; all rarer categories share the all-zero encoding


class Feature(msgspec.Struct, frozen=True):
    input_name: str = msgspec.field(name="input")
    # Stored in records. "gap" is a missing-value indicator, and "category" a one-hot indicator.
    kind: Literal["value", "gap", "category", "mean", "deviation"] = "value"
    category: str = ""


def derive_features(inputs: InputArrays) -> Iterator[Feature]:
    for name, values in inputs.items():
        if values.dtype == object:
            counts = Counter(_canonicalize_categories(values).tolist())
            categories = sorted(counts, key=lambda category: (-counts[category], category))
            for category in categories[:_MAX_CATEGORY_COUNT]:
                yield Feature(name, "category", category)
        elif values.ndim > 1:
            yield Feature(name, "mean")
            yield Feature(name, "deviation")
        else:
            yield Feature(name)
            if np.isnan(values).any():
                yield Feature(name, "gap")


def compute_feature_matrix(
    features: Sequence[Feature], inputs: Mapping[str, Array], like: Array
) -> Array:
    """Return a (rows, features) matrix in the library and dtype of the 2-D array `like`."""
    xp, columns = get_namespace(like), [like[:, :0]]
    categorical_names = {feature.input_name for feature in features if feature.kind == "category"}
    inputs = {
        name: _canonicalize_categories(values) if name in categorical_names else values
        for name, values in inputs.items()
    }
    for feature in features:
        values = inputs[feature.input_name]
        match feature.kind:
            case "category" if is_non_numpy_array(values):
                values = matches_category(values, feature.category)
            case "category":
                values = values == feature.category
            case "gap":
                values = get_namespace(values).isnan(values)
            case "mean" | "deviation":
                if is_integer_array(values):  # an integer sum could overflow
                    values = xp.astype(values, like.dtype)
                values = summarize_cells(values, feature.kind)
        columns.append(xp.astype(convert_like(values, like), like.dtype)[:, None])
    return xp.concat(columns, axis=1)


def summarize_cells(values: Array, statistic: str) -> Array:
    """Return each row's "mean" or mean absolute "deviation". Non-finite cells count as zero."""
    xp, cell_count = get_namespace(values), math.prod(values.shape[1:])
    finite_values = xp.where(xp.isfinite(values), values, xp.zeros_like(values))
    cells = xp.reshape(finite_values, (-1, cell_count))
    means = xp.sum(cells, axis=1) / cell_count
    if statistic == "mean":
        return means
    return xp.sum(xp.abs(cells - means[:, None]), axis=1) / cell_count


def shuffle_by_content(matrix: FloatArray) -> IntArray:
    """Return a pseudorandom row order whose result is invariant to the original row order."""
    return np.lexsort(matrix.T)[np.random.default_rng(0).permutation(len(matrix))]


def _canonicalize_categories(values: Array) -> Array:
    """Map 7, 7.0 and '7' to the same string. Non-NumPy arrays are returned unchanged."""
    if is_non_numpy_array(values):
        return values
    codes, distinct = factorize_objects(values)
    return np.array([canonicalize(format_category(value) or "nan") for value in distinct], str)[
        codes
    ]
