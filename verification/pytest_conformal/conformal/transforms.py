"""Invertible transforms from physical units to the space in which scores are computed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from pytest_conformal.conformal.backend import Array, apply_odd_extension, get_namespace

TransformName = Literal["identity", "log", "signed-log"]


@dataclass(frozen=True)
class Transform:
    forward: Callable[[Array], Array]
    inverse: Callable[[Array], Array]


def _apply_identity(values: Array) -> Array:
    return values


def _apply_elementwise(function_name: str, values: Array) -> Array:
    return getattr(get_namespace(values), function_name)(values)


TRANSFORMS = {
    "identity": Transform(_apply_identity, _apply_identity),
    "log": Transform(partial(_apply_elementwise, "log"), partial(_apply_elementwise, "exp")),
    "signed-log": Transform(
        partial(apply_odd_extension, "log1p"), partial(apply_odd_extension, "expm1")
    ),
}
