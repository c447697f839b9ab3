"""Affine arithmetic on batches of boxes (Singh et al., NeurIPS 2018), with float32 rounding.

An affine form encloses one tensor of a graph. Its arrays have shape (*tensor_shape, boxes), and
coefficients have a further axis for the noise symbols. NaN means that a value may be non-finite.
Operations include float32 rounding error only where their docstring says so.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pytest_conformal.arrays import BoolArray, FloatArray

type Array = NDArray[Any]

UNIT_ROUNDOFF = 2.0**-24  # the relative error of one float32 operation
FLOAT64_MARGIN = 2.0**-44  # the relative margin for the float64 arithmetic of this package
UNDERFLOW_THRESHOLD = 2.0**-100  # a smaller result may have underflowed
_MAX_COEFFICIENT_COUNT = 20_000_000


class UnsupportedGraphError(Exception):
    """The graph cannot be enclosed. The message is a clause that can follow "because"."""


class NoiseSymbols(NamedTuple):
    """Identifies a block of noise symbols, each of which is in [-1, 1].

    With `per_row`, each row along the tensor's last axis has a separate block. The members of an
    ensemble then store no zero coefficients for the symbols of other members.
    """

    origin: object
    per_row: bool = False


INPUT_SYMBOLS = NoiseSymbols("inputs")


@dataclass(frozen=True)
class AffineForm:
    """Each element is within `error` of `center + terms @ symbols`, and in [`lower`, `upper`]."""

    center: FloatArray
    terms: dict[NoiseSymbols, FloatArray]
    error: FloatArray
    lower: FloatArray
    upper: FloatArray

    @staticmethod
    def from_bounds(lower: FloatArray, upper: FloatArray) -> AffineForm:
        return AffineForm((lower + upper) / 2, {}, (upper - lower) / 2, lower, upper)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.center.shape[:-1]

    @property
    def magnitude(self) -> FloatArray:
        return np.maximum(-self.lower, self.upper)

    def with_bounds(self, lower: FloatArray, upper: FloatArray) -> AffineForm:
        return replace(self, lower=lower, upper=upper)

    def refine_bounds(self) -> AffineForm:
        """Intersect the interval bounds with the range of the affine part."""
        radius = self._compute_radius(self.terms)
        radius = radius + FLOAT64_MARGIN * (np.abs(self.center) + radius)
        lower, upper = self.center - radius, self.center + radius
        return self.with_bounds(np.maximum(self.lower, lower), np.minimum(self.upper, upper))

    def reduce_symbols(self) -> AffineForm:
        """Fold all symbols except the inputs and the newest block into `error`, to save time."""
        folded = [key for key in self.terms if key != INPUT_SYMBOLS][:-1]
        terms = {key: term for key, term in self.terms.items() if key not in folded}
        return replace(self, terms=terms, error=self._compute_radius(folded))

    def _compute_radius(self, keys: Iterable[NoiseSymbols]) -> FloatArray:
        blocks = (np.abs(self.terms[key]) for key in keys)
        return self.error + sum(block @ np.ones(block.shape[-1]) for block in blocks)

    def round_to_float32(self) -> AffineForm:
        """Add the error of one rounding. It is monotone, so an exact bound such as 1 is kept."""
        error = self.error + 2 * UNIT_ROUNDOFF * self.magnitude + UNDERFLOW_THRESHOLD
        return AffineForm(self.center, self.terms, error, *round_outward(self.lower, self.upper))

    def apply_affine(
        self, slope: FloatArray, offset: FloatArray | float, error: FloatArray | float
    ) -> AffineForm:
        """Enclose `slope * self + offset ± error`. The caller must set the interval bounds."""
        center = slope * self.center + offset
        terms = {key: term * slope[..., None] for key, term in self.terms.items()}
        return AffineForm(center, terms, np.abs(slope) * self.error + error, center, center)

    def expand_row_symbols(self) -> AffineForm:
        """Convert `per_row` blocks to dense blocks, so that elements can move between rows."""
        terms: dict[NoiseSymbols, FloatArray] = {}
        for key, term in self.terms.items():
            if key.per_row:
                row_count = prod(self.shape[:-1])
                _validate_coefficient_count(row_count * term[..., 0, :].size)
                identity = np.eye(row_count).reshape(*self.shape[:-1], 1, 1, row_count, 1)
                key = NoiseSymbols(key.origin)
                term = (identity * term[..., None, :]).reshape(*term.shape[:-1], -1)
            terms[key] = terms[key] + term if key in terms else term
        return replace(self, terms=terms)

    def map_arrays(self, function: Callable[[FloatArray], FloatArray]) -> AffineForm:
        """Apply `function`, which may only index or sum elements, to every array."""
        terms = {key: function(term) for key, term in self.terms.items()}
        error, lower, upper = map(function, (self.error, self.lower, self.upper))
        return AffineForm(function(self.center), terms, error, lower, upper)

    def broadcast(self, shape: tuple[int, ...]) -> AffineForm:
        if shape == self.shape:
            return self
        form = self if shape[:-1] == self.shape[:-1] else self.expand_row_symbols()
        return form.map_arrays(lambda a: np.broadcast_to(a, shape + a.shape[len(self.shape) :]))


type Value = AffineForm | Array  # an array is a constant


def as_constant(value: Value | Sequence[float] | float) -> Array:
    if isinstance(value, AffineForm):
        raise UnsupportedGraphError("an operand must be constant, but depends on the inputs")
    return np.asarray(value)


def as_form(value: Value) -> AffineForm:
    if isinstance(value, AffineForm):
        return value
    if value.dtype.kind not in "fb":
        raise UnsupportedGraphError("it uses integer arithmetic")
    constant = value.astype(float)[..., None]
    return AffineForm.from_bounds(constant, constant)


def broadcast_values(*values: Value) -> list[AffineForm]:
    shape = np.broadcast_shapes(*(value.shape for value in values))
    return [as_form(value).broadcast(shape) for value in values]


def round_outward(lower: FloatArray, upper: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the tightest enclosing float32 interval, or NaN where it may overflow."""
    lower, upper = -_round_up(-lower), _round_up(upper)
    nan_if_overflow = 0 * lower + 0 * upper
    return lower + nan_if_overflow, upper + nan_if_overflow


def _round_up(values: FloatArray) -> FloatArray:
    underflow_mask = np.abs(values) < UNDERFLOW_THRESHOLD
    values = np.where(underflow_mask, UNDERFLOW_THRESHOLD * (values > 0), values)
    nearest = values.astype(np.float32)
    # Adding slightly more than half an ULP gives the next float, and is faster than `nextafter`.
    increment = (nearest < values) * np.abs(nearest) * np.float32(1.01 * UNIT_ROUNDOFF)
    return np.asarray(nearest + increment, float)


def add(a: AffineForm, b: AffineForm) -> AffineForm:
    """`a` and `b` must have the same shape."""
    terms = a.terms | {
        key: a.terms[key] + term if key in a.terms else term for key, term in b.terms.items()
    }
    result = AffineForm(
        a.center + b.center, terms, a.error + b.error, a.lower + b.lower, a.upper + b.upper
    )
    return result.refine_bounds() if a.terms and b.terms else result


def negate(a: AffineForm) -> AffineForm:
    return a.apply_affine(np.array([-1.0]), 0, 0).with_bounds(-a.upper, -a.lower)


def subtract(a: AffineForm, b: AffineForm) -> AffineForm:
    return add(a, negate(b))


def multiply(a: AffineForm, b: AffineForm) -> AffineForm:
    """With midpoints m of a and n of b, ab = na + mb - mn + (a - m)(b - n)."""
    m, n = (a.lower + a.upper) / 2, (b.lower + b.upper) / 2
    form = add(a.apply_affine(n, -m * n, (a.upper - m) * (b.upper - n)), b.apply_affine(m, 0, 0))
    corners = [x * y for x in (a.lower, a.upper) for y in (b.lower, b.upper)]
    lower, upper = reduce(np.minimum, corners), reduce(np.maximum, corners)
    return form.with_bounds(lower, upper).refine_bounds()


def select(mask: BoolArray, a: AffineForm, b: AffineForm) -> AffineForm:
    """Take `a` where `mask` is true, and `b` elsewhere."""
    form = add(
        a.apply_affine(mask.astype(float), 0, 0), b.apply_affine((~mask).astype(float), 0, 0)
    )
    return form.with_bounds(np.where(mask, a.lower, b.lower), np.where(mask, a.upper, b.upper))


def add_relative_error(x: AffineForm, relative_error: float) -> AffineForm:
    """Widen each element in proportion to its magnitude, which preserves its sign."""
    lower = x.lower - relative_error * np.abs(x.lower)
    upper = x.upper + relative_error * np.abs(x.upper)
    return AffineForm(x.center, x.terms, x.error + relative_error * x.magnitude, lower, upper)


def apply_dense_layer(x: AffineForm, weights: FloatArray, bias: FloatArray) -> AffineForm:
    """Enclose `x @ weights + bias` in float32, for any order of summation."""
    inner_size = weights.shape[-2]
    batch_shape = x.shape[:-1]
    if weights.ndim > 2:
        weights = weights[..., None, :, :]
        batch_shape = np.broadcast_shapes(batch_shape, weights.shape[:-2])
    x = x.broadcast((*batch_shape, inner_size))
    matrix = weights.swapaxes(-1, -2)
    symbol_count = inner_size + sum(term.shape[-1] for term in x.terms.values())
    _validate_coefficient_count(prod(batch_shape) * matrix.shape[-2] * symbol_count)

    gamma, bias = compute_relative_rounding_error(inner_size + 3), bias[..., None]
    widened = add_relative_error(x, gamma)
    positive, negative = np.maximum(matrix, 0), np.minimum(matrix, 0)
    lower, upper = round_outward(
        positive @ widened.lower + negative @ widened.upper + bias - gamma * np.abs(bias),
        positive @ widened.upper + negative @ widened.lower + bias + gamma * np.abs(bias),
    )
    absolute_sums = np.abs(matrix) @ x.magnitude + np.abs(bias)
    nan_if_overflow = 0 * absolute_sums.astype(np.float32)  # a partial sum may overflow
    center = matrix @ x.center + bias
    terms = {
        key: (matrix @ term.reshape(*batch_shape, inner_size, -1)).reshape(
            *center.shape[:-1], *term.shape[-2:]
        )
        for key, term in x.terms.items()
    }
    # The accumulated errors become noise symbols, so that they can cancel in later layers.
    input_errors = np.ascontiguousarray(x.error.swapaxes(-1, -2))[..., None, :, :]
    error_symbols = NoiseSymbols(object(), per_row=prod(batch_shape) > 1)
    terms[error_symbols] = matrix[..., None, :] * input_errors
    error = gamma * absolute_sums + UNDERFLOW_THRESHOLD
    result = AffineForm(center, terms, error, lower + nan_if_overflow, upper + nan_if_overflow)
    return result.refine_bounds()


def reduce_sum(x: AffineForm, axes: tuple[int, ...], keepdims: bool) -> AffineForm:
    """Enclose a float32 sum, for any order of summation."""
    term_count = prod(x.shape[axis] for axis in axes)
    x = add_relative_error(x, compute_relative_rounding_error(term_count + 1))

    def sum_axes(values: FloatArray) -> FloatArray:
        return values.sum(axes, keepdims=True) if keepdims else values.sum(axes)

    nan_if_overflow = 0 * sum_axes(x.magnitude).astype(np.float32)
    total = x.expand_row_symbols().map_arrays(sum_axes)
    lower, upper = total.lower + nan_if_overflow, total.upper + nan_if_overflow
    return total.with_bounds(lower, upper).refine_bounds()


def reorder_elements(function: Callable[..., Array], *values: Value) -> Value:
    """Apply `function`, which may only index and concatenate its array arguments, to `values`."""
    if not any(isinstance(value, AffineForm) for value in values):
        return function(*values)
    forms = [as_form(value).expand_row_symbols() for value in values]
    sizes = [prod(form.shape) for form in forms]
    index_blocks = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    source_indices = function(
        *(indices.reshape(form.shape) for indices, form in zip(index_blocks, forms, strict=True))
    )
    box_count = max(form.center.shape[-1] for form in forms)

    def gather(arrays: Sequence[FloatArray | None], *symbol_shape: int) -> FloatArray:
        flattened = np.zeros((sum(sizes), box_count, *symbol_shape))
        for indices, form, array in zip(index_blocks, forms, arrays, strict=True):
            if array is not None:
                flattened[indices] = array.reshape(len(indices), *array.shape[len(form.shape) :])
        return flattened[source_indices]

    symbol_counts = {key: term.shape[-1] for form in forms for key, term in form.terms.items()}
    _validate_coefficient_count(max(sum(sizes), source_indices.size) * sum(symbol_counts.values()))
    terms = {
        key: gather([form.terms.get(key) for form in forms], symbol_count)
        for key, symbol_count in symbol_counts.items()
    }
    center, error, lower, upper = (
        gather([getattr(form, name) for form in forms])
        for name in ("center", "error", "lower", "upper")
    )
    return AffineForm(center, terms, error, lower, upper)


def compute_relative_rounding_error(operation_count: int) -> float:
    """Bound the accumulated relative error of float32 operations (Higham's gamma)."""
    return operation_count * UNIT_ROUNDOFF / (1 - operation_count * UNIT_ROUNDOFF)


def _validate_coefficient_count(coefficient_count: int) -> None:
    if coefficient_count > _MAX_COEFFICIENT_COUNT:
        raise UnsupportedGraphError(
            f"a layer needs {coefficient_count:,} coefficients, and the limit is "
            f"{_MAX_COEFFICIENT_COUNT:,}"
        )
