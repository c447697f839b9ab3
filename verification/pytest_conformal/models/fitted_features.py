"""What a fitted estimator remembers of its training columns: their names and categories."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pytest_conformal.models.boosters import get_booster_library


@dataclass(frozen=True)
class FittedCategories:
    feature_name: str | None  # None if the component that holds them does not know it
    values: Any
    requires_category_dtype: bool = False


def get_feature_names(estimator: Any) -> list[str]:
    """Return the names of the training columns, or an empty list if the estimator has none."""
    match get_booster_library(estimator):
        case "lightgbm":
            return list(estimator.feature_name())
        case "xgboost":
            return list(estimator.feature_names or ())
    with suppress(AttributeError, TypeError):
        return [str(name) for name in estimator.feature_names_in_]
    return []


def iter_fitted_categories(component: Any, visited_ids: set[int]) -> Iterator[FittedCategories]:
    """Yield each column's categories from the encoders and boosters nested in `component`."""
    if id(component) in visited_ids:
        return
    visited_ids.add(id(component))
    children = []
    if library := get_booster_library(component):
        read_categories = _iter_lightgbm if library == "lightgbm" else _iter_xgboost
        yield from read_categories(component)
    elif isinstance(component, list | tuple):
        children = list(component)
    elif hasattr(component, "fit"):
        attributes = getattr(component, "__dict__", {})
        if isinstance(columns := attributes.get("categories_"), list):
            names = dict(enumerate(get_feature_names(component)))
            yield from (FittedCategories(names.get(i), values) for i, values in enumerate(columns))
        children = list(attributes.values())
    for child in children:
        yield from iter_fitted_categories(child, visited_ids)


def _iter_lightgbm(booster: Any) -> Iterator[FittedCategories]:
    """LightGBM lists the categories of `category` columns in order, without their names."""
    columns, names = booster.pandas_categorical or [], booster.feature_name()
    indices = booster.params.get("categorical_column") or booster.params.get("categorical_feature")
    # The counts differ if a column is ordered, or if one of plain integers is categorical.
    are_named = len(indices or ()) == len(columns)
    for position, values in enumerate(columns):
        yield FittedCategories(
            names[sorted(indices)[position]] if are_named else None, values, True
        )


def _iter_xgboost(booster: Any) -> Iterator[FittedCategories]:
    if "c" not in (booster.feature_types or ()):
        return
    for name, values in booster.get_categories(export_to_arrow=True).to_arrow() or ():
        if values is not None:
            yield FittedCategories(name, values.to_pandas(), True)
