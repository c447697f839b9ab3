"""An enclosure rule for each ONNX operator. Parameters have their names from the ONNX standard."""

from collections.abc import Callable, Sequence
from functools import reduce
from math import prod
from typing import Any

import numpy as np
from onnx import TensorProto

from pytest_conformal.proofs import elementwise, forms
from pytest_conformal.proofs.forms import (
    AffineForm,
    UnsupportedGraphError,
    Value,
    as_constant,
    as_form,
    broadcast_values,
)

type Rule = Callable[..., Value | list[Value]]
type Operand = Value | Sequence[float] | float
_ZERO = np.zeros(())


def _as_integers(value: Operand) -> tuple[int, ...]:
    return tuple(int(element) for element in as_constant(value).ravel())


def _build_binary_rule(
    integer_operation: np.ufunc, form_operation: Callable[[AffineForm, AffineForm], AffineForm]
) -> Callable[..., Any]:
    def apply_rule(a: Value, b: Value) -> Value:
        if isinstance(a, np.ndarray) and a.dtype.kind == "i":
            return np.asarray(integer_operation(a, as_constant(b)))
        return form_operation(*broadcast_values(a, b)).round_to_float32()

    return apply_rule


_enclose_add = _build_binary_rule(np.add, forms.add)
_enclose_sub = _build_binary_rule(np.subtract, forms.subtract)
_enclose_mul = _build_binary_rule(
    np.multiply, lambda a, b: elementwise.build_power(2)(a) if a is b else forms.multiply(a, b)
)


def _enclose_div(a: Value, b: Value) -> AffineForm:
    x, y = broadcast_values(a, b)
    if isinstance(b, AffineForm):
        return forms.multiply(x, elementwise.build_power(-1)(y)).round_to_float32()
    quotients = x.lower / y.lower, x.upper / y.lower
    form = x.apply_affine(1 / y.lower, 0, 0)
    return form.with_bounds(np.minimum(*quotients), np.maximum(*quotients)).round_to_float32()


def _enclose_pow(x: Value, y: Value) -> AffineForm:
    if as_constant(y).size != 1 or len(y.shape) > len(x.shape):
        raise UnsupportedGraphError("its exponent is not a scalar")
    return elementwise.build_power(float(as_constant(y).item()))(as_form(x))


def _enclose_max(*values: Value) -> AffineForm:
    def enclose_pair(a: AffineForm, b: AffineForm) -> AffineForm:
        form = forms.add(b, elementwise.RELU(forms.subtract(a, b)))
        # A huge constant that stands for "no limit" would cause catastrophic cancellation.
        form = forms.select(a.lower >= b.upper, a, form)
        margin = forms.FLOAT64_MARGIN * np.where(a.lower >= b.upper, a.magnitude, b.magnitude)
        form = form.apply_affine(np.ones(1), 0, margin)
        return form.with_bounds(np.maximum(a.lower, b.lower), np.maximum(a.upper, b.upper))

    return reduce(enclose_pair, broadcast_values(*values))


def _enclose_min(*values: Value) -> AffineForm:
    return forms.negate(_enclose_max(*(forms.negate(as_form(value)) for value in values)))


def _enclose_clip(
    x: Value, min: Value | float | None = None, max: Value | float | None = None
) -> Value:
    for limit, rule, unbounded in ((min, _enclose_max, -np.inf), (max, _enclose_min, np.inf)):
        if limit is not None and as_constant(limit) != unbounded:
            x = rule(x, as_constant(limit))
    return x


def _enclose_sign(x: Value) -> AffineForm:
    return AffineForm.from_bounds(np.sign(as_form(x).lower), np.sign(as_form(x).upper))


def _enclose_comparison(comparison: np.ufunc, a: Value, b: Value) -> AffineForm:
    """Encode true as 1 and false as 0."""
    x, y = broadcast_values(a, b)
    nan_if_unbounded = 0 * (x.magnitude + y.magnitude)
    lower, upper = comparison(x.lower, y.upper), comparison(x.upper, y.lower)
    return AffineForm.from_bounds(lower + nan_if_unbounded, upper + nan_if_unbounded)


def _enclose_where(condition: Value, a: Value, b: Value) -> AffineForm:
    mask, x, y = broadcast_values(condition, a, b)
    hull = AffineForm.from_bounds(np.minimum(x.lower, y.lower), np.maximum(x.upper, y.upper))
    return forms.select(mask.lower == mask.upper, forms.select(mask.lower == 1, x, y), hull)


def _enclose_matmul(a: Value, b: Value, bias: Value = _ZERO) -> Value:
    if isinstance(b, AffineForm):
        if len(a.shape) < 2 or len(b.shape) < 2:
            raise UnsupportedGraphError("it multiplies by a non-constant vector")
        return _transpose_matrix(
            _enclose_matmul(_transpose_matrix(b), as_constant(_transpose_matrix(a)))
        )
    if b.ndim == 1:
        return _drop_axis(_enclose_matmul(a, b[:, None]), -1)
    if len(a.shape) == 1 and b.ndim > 2:
        return _drop_axis(_enclose_matmul(forms.reorder_elements(np.atleast_2d, a), b), -2)
    return forms.apply_dense_layer(as_form(a), b.astype(float), as_constant(bias).astype(float))


def _drop_axis(x: Value, axis: int) -> Value:
    return forms.reorder_elements(lambda a: a.squeeze(axis), x)


def _transpose_matrix(x: Value) -> Value:
    return forms.reorder_elements(lambda a: a.swapaxes(-1, -2), x)


def _enclose_biased_matmul(a: Value, b: Value, bias: Value) -> Any:
    """A runtime may initialize its accumulator with the bias, and round it with every product."""
    if isinstance(b, np.ndarray) and isinstance(bias, np.ndarray):
        shape = (np.zeros(a.shape, b.dtype) @ b).shape
        is_matrix_product = b.ndim == 2 or min(len(a.shape), b.ndim) > 1
        if is_matrix_product and np.broadcast_shapes(shape, bias.shape) == shape:
            return _enclose_matmul(a, b, bias)
    gamma = forms.compute_relative_rounding_error(a.shape[-1] + 3)
    return _enclose_add(
        *(forms.add_relative_error(as_form(term), gamma) for term in (_enclose_matmul(a, b), bias))
    )


def _enclose_gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Any:
    a, b = _transpose_matrix(a) if transA else a, _transpose_matrix(b) if transB else b
    a = a if alpha == 1 else _enclose_mul(a, np.array(alpha))
    c = _ZERO if c is None else c if beta == 1 else beta * as_constant(c).astype(float)
    return _enclose_biased_matmul(a, b, c)


def _enclose_linear_regressor(
    x: Value,
    coefficients: Operand,
    intercepts: Operand | None = None,
    targets: int = 1,
    post_transform: bytes = b"NONE",
) -> Value:
    if post_transform != b"NONE":
        raise UnsupportedGraphError("it has a `post_transform`")
    bias = np.zeros(targets) if intercepts is None else as_constant(intercepts)
    if bias.size != targets:  # ONNX Runtime then ignores the intercepts
        raise UnsupportedGraphError(f"it has {bias.size} `intercepts` for {targets} `targets`")
    matrix = forms.reorder_elements(np.atleast_2d, x)
    return _enclose_matmul(matrix, as_constant(coefficients).reshape(targets, -1).T, bias)


def _enclose_scaler(x: Value, offset: Operand, scale: Operand) -> Any:
    offsets, scales = as_constant(offset), as_constant(scale)
    if len(x.shape) > 2 and scales.size > 1:  # ONNX Runtime does not broadcast along the last axis
        raise UnsupportedGraphError(f"its input has {len(x.shape)} axes, but at most 2 are allowed")
    return _enclose_mul(_enclose_sub(x, offsets), scales)


def _enclose_batch_normalization(
    x: Value, *statistics: Value, epsilon: float = 1e-5, momentum: float = 0, training_mode: int = 0
) -> Any:
    if training_mode:
        raise UnsupportedGraphError("it is in training mode")
    shape = (-1, *[1] * (len(x.shape) - 2))
    scale, bias, mean, variance = (as_constant(s).astype(float).reshape(shape) for s in statistics)
    slope = scale / np.sqrt(variance + epsilon)
    # Runtimes reassociate this expression, so each of its three terms gets a relative error.
    terms = _enclose_mul(x, slope), -mean * slope, bias
    return reduce(
        _enclose_add,
        [
            forms.add_relative_error(as_form(term), elementwise.APPROXIMATION_ERROR)
            for term in terms
        ],
    )


def _enclose_reduce_sum(
    x: Value, axes: Operand | None = None, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> AffineForm:
    rank = len(x.shape)
    selected_axes = () if axes is None else tuple(axis % rank for axis in _as_integers(axes))
    default_axes = () if noop_with_empty_axes else tuple(range(rank))
    return forms.reduce_sum(as_form(x), selected_axes or default_axes, bool(keepdims))


def _enclose_reduce_mean(x: Value, *axes: Any, **attributes: Any) -> AffineForm:
    total = _enclose_reduce_sum(x, *axes, **attributes)
    return _enclose_div(total, np.array(prod(x.shape) / prod(total.shape)))


def _enclose_sum(*values: Value) -> AffineForm:
    return _enclose_reduce_sum(
        forms.reorder_elements(lambda *arrays: np.stack(arrays), *broadcast_values(*values)), [0], 0
    )


def _enclose_cast(x: Value, to: int, saturate: int = 1) -> Value:
    if isinstance(x, np.ndarray) and x.dtype.kind == "i" and to == TensorProto.INT64:
        return x.astype(np.int64)
    if to not in (TensorProto.FLOAT, TensorProto.DOUBLE):
        raise UnsupportedGraphError(f"it casts to {TensorProto.DataType.Name(to).lower()}")
    if isinstance(x, AffineForm):
        return x.round_to_float32()
    return x.astype(np.float32 if to == TensorProto.FLOAT else float)


def _wrap_elementwise(rule: elementwise.ElementwiseRule) -> Rule:
    return lambda x: rule(as_form(x))


def _enclose_gelu(x: Value, approximate: bytes = b"none") -> AffineForm:
    return (elementwise.TANH_GELU if approximate == b"tanh" else elementwise.GELU)(as_form(x))


def _enclose_dropout(
    x: Value, ratio: object = 0, training_mode: Value | None = None, seed: int = 0
) -> Any:
    if training_mode is not None and as_constant(training_mode):
        raise UnsupportedGraphError("it is in training mode")
    return [x, np.ones(x.shape, dtype=bool)]


LINEAR_RULES: dict[str, Rule] = {
    "Add": _enclose_add,
    "BatchNormalization": _enclose_batch_normalization,
    "Cast": _enclose_cast,
    "Dropout": _enclose_dropout,
    "Gemm": _enclose_gemm,
    "Identity": lambda x: x,
    "MatMul": _enclose_matmul,
    "Mean": lambda *values: _enclose_div(_enclose_sum(*values), np.array(float(len(values)))),
    "Neg": lambda x: forms.negate(as_form(x)),
    "ReduceMean": _enclose_reduce_mean,
    "ReduceSum": _enclose_reduce_sum,
    "Shape": lambda x, start=0, end=None: np.array(x.shape[start:end], dtype=np.int64),
    "Sub": _enclose_sub,
    "Sum": _enclose_sum,
    "ai.onnx.ml.LinearRegressor": _enclose_linear_regressor,
    "ai.onnx.ml.Scaler": _enclose_scaler,
    "biased MatMul pattern": _enclose_biased_matmul,
}
NONLINEAR_RULES: dict[str, Rule] = {
    "Abs": _wrap_elementwise(elementwise.ABS),
    "Clip": _enclose_clip,
    "Div": _enclose_div,
    "Elu": lambda x, alpha=1.0: elementwise.build_elu(alpha)(as_form(x)),
    "Erf": _wrap_elementwise(elementwise.ERF),
    "Exp": _wrap_elementwise(elementwise.EXP),
    "Gelu": _enclose_gelu,
    "Greater": lambda a, b: _enclose_comparison(np.greater, a, b),
    "GreaterOrEqual": lambda a, b: _enclose_comparison(np.greater_equal, a, b),
    "LeakyRelu": lambda x, alpha=0.01: elementwise.build_leaky_relu(alpha)(as_form(x)),
    "Less": lambda a, b: _enclose_comparison(np.greater, b, a),
    "LessOrEqual": lambda a, b: _enclose_comparison(np.greater_equal, b, a),
    "Log": _wrap_elementwise(elementwise.LOG),
    "Max": _enclose_max,
    "Min": _enclose_min,
    "Mul": _enclose_mul,
    "Pow": _enclose_pow,
    "Reciprocal": _wrap_elementwise(elementwise.build_power(-1)),
    "Relu": _wrap_elementwise(elementwise.RELU),
    "Sigmoid": _wrap_elementwise(elementwise.SIGMOID),
    "Sign": _enclose_sign,
    "Softplus": _wrap_elementwise(elementwise.SOFTPLUS),
    "Sqrt": _wrap_elementwise(elementwise.build_power(0.5)),
    "Tanh": _wrap_elementwise(elementwise.TANH),
    "Where": _enclose_where,
    "SiLU pattern": _wrap_elementwise(elementwise.SILU),
    "signed Exp pattern": _wrap_elementwise(elementwise.SIGNED_EXP),
}
RULES = LINEAR_RULES | NONLINEAR_RULES
