"""Convert inputs to the format, column names and categories that an estimator was fitted on."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_conformal.arrays import InputArrays
from pytest_conformal.categories import canonicalize
from pytest_conformal.category_arrays import (
    StoredType,
    build_category_array,
    factorize_objects,
    format_category,
    get_stored_type,
)
from pytest_conformal.errors import InputError, format_list
from pytest_conformal.io.names import match_names, normalize_name
from pytest_conformal.models.boosters import get_booster_library
from pytest_conformal.models.conversion import build_argument, to_pandas_categorical
from pytest_conformal.models.fitted_features import (
    FittedCategories,
    get_feature_names,
    iter_fitted_categories,
)

type _LookupKey = tuple[bool, str]  # whether a category is a string, and its name

_MISSING_KEY = (False, "")


class FeatureConverter:
    def __init__(self, estimator: Any, takes: str | None, model_name: str) -> None:
        self._estimator = estimator
        self._takes = takes or "dataframe"
        self._model_name = model_name
        self._feature_names = get_feature_names(estimator)
        self._fitted_categories = list(iter_fitted_categories(estimator, set()))

    def convert(self, inputs: InputArrays) -> Any:
        """Build the argument of the estimator's `predict`."""
        argument = self._build_argument(inputs)
        if get_booster_library(self._estimator) == "xgboost":
            import xgboost

            return xgboost.DMatrix(argument, enable_categorical=True)
        return argument

    def _build_argument(self, inputs: InputArrays) -> Any:
        inputs = {
            name: self._restore_categories(name, values) if values.dtype == object else values
            for name, values in inputs.items()
        }
        if self._takes != "dataframe":
            if inputs.keys() == set(self._feature_names):
                inputs = {name: inputs[name] for name in self._feature_names}
            return build_argument(inputs, self._takes)
        if not self._feature_names and hasattr(self._estimator, "n_features_in_"):
            array = build_argument(inputs, "array")
            return array.reshape(len(array), -1)
        frame = build_argument(inputs, "dataframe")
        is_category = [name in inputs and inputs[name].dtype == object for name in frame]
        indices = self._match_features(list(frame.columns), inputs)
        frame = frame.iloc[:, indices].set_axis(self._feature_names or frame.columns, axis=1)
        self._cast_booster_categories(frame, frame.columns[np.take(is_category, indices)])
        return frame

    def _match_features(self, column_names: list[str], inputs: InputArrays) -> list[int]:
        """Return the index of each feature's column: by name, or by position if none matches."""
        feature_names = self._feature_names
        indices = match_names(feature_names, column_names, self._model_name, "input")
        if not indices and len(feature_names) in (0, len(column_names)):
            return list(range(len(column_names)))
        if len(indices) != len(feature_names):
            raise InputError(
                f"{self._model_name} was fitted on {format_list(feature_names, 20)}, but the "
                f"spec's inputs are {format_list(inputs, 20)}. "
                "Use the model's names under `inputs`.",
                code="model-input-names",
            )
        return list(indices.values())

    def _cast_booster_categories(self, frame: Any, declared_names: Any) -> None:
        """Boosters require the `category` dtype, which most file formats do not store."""
        required = [fitted for fitted in self._fitted_categories if fitted.requires_category_dtype]
        if len(required) == sum(dtype == "category" for dtype in frame.dtypes):
            return
        has_unnamed = any(fitted.feature_name is None for fitted in required)
        for name in frame.columns[frame.dtypes != "category"]:
            fitted = self._find_named_categories(name)
            if fitted and fitted.requires_category_dtype:
                frame[name] = to_pandas_categorical(frame[name].to_numpy(object), fitted.values)
            elif has_unnamed and name in declared_names:
                frame[name] = frame[name].astype("category")

    def _find_named_categories(self, name: str) -> FittedCategories | None:
        """Return those of the first component that knows `name`, with or without a prefix."""
        key = normalize_name(name)
        for fitted in self._fitted_categories:
            fitted_key = normalize_name(fitted.feature_name or "")
            if key in (fitted_key, fitted_key.partition("__")[2]):  # as ColumnTransformer adds
                return fitted
        return None

    def _restore_categories(self, name: str, values: NDArray[Any]) -> NDArray[Any]:
        """Recover what a file does not store: the types of text fields, and None versus NaN.

        An encoder fitted on the integer 3 would silently treat the field "3" as unknown.
        """
        stored_type = get_stored_type(values)
        if not self._fitted_categories or (stored_type and stored_type.is_in_memory):
            return values
        codes, distinct = factorize_objects(values)
        named = self._find_named_categories(name)
        candidates = [named] if named else self._fitted_categories
        lookups = [_index_categories(fitted.values) for fitted in candidates]
        keys = [_list_lookup_keys(value) for value in distinct]
        lookup = max(lookups, key=lambda lookup: sum(not lookup.keys().isdisjoint(k) for k in keys))
        if stored_type:  # only its missing values are ambiguous
            if lookup.get(_MISSING_KEY, np.nan) is not None:
                return values
            keys = [[_MISSING_KEY] if value != value else [] for value in distinct]
        restored = (
            next((lookup[key] for key in value_keys if key in lookup), value)
            for value, value_keys in zip(distinct, keys, strict=True)
        )
        return build_category_array(restored, stored_type and StoredType("object"))[codes]


def _index_categories(categories: Any) -> dict[_LookupKey, Any]:
    """Encoders sort NaN after None, so it takes precedence."""
    return {_list_lookup_keys(category)[0]: category for category in categories}


def _list_lookup_keys(value: Any) -> list[_LookupKey]:
    """A string matches by its spelling first. Other values match by their canonical name."""
    name = canonicalize(format_category(value))
    value_key = (False, {"true": "1", "false": "0"}.get(name, name))
    return [(True, value.strip()), value_key] if isinstance(value, str) else [value_key]
