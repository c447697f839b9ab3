"""Enclose the outputs of an ONNX graph over boxes of inputs."""

from collections.abc import Callable, Mapping, Sequence
from copy import replace
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from pytest_conformal.arrays import FloatArray, IntArray
from pytest_conformal.proofs.forms import (
    INPUT_SYMBOLS,
    AffineForm,
    Array,
    UnsupportedGraphError,
    Value,
    as_form,
    reorder_elements,
    round_outward,
)
from pytest_conformal.proofs.graph import Graph, Node
from pytest_conformal.proofs.operators import NONLINEAR_RULES, RULES

_MAX_BATCH_COEFFICIENT_COUNT = 2_000_000
_MAX_BATCH_BOX_COUNT = 512


@dataclass(frozen=True)
class Enclosure:
    lower: FloatArray  # (boxes, cells); NaN where a value may be non-finite
    upper: FloatArray
    trend: FloatArray  # (boxes, cells, inputs): the linear coefficient of each input's symbol
    input_sensitivity: FloatArray  # (boxes, inputs): summed over the operands of nonlinear nodes


class Network:
    """An ONNX graph that is evaluated in affine arithmetic.

    `feeds` maps each input tensor to an array of its shape, with the input index of each element.
    `select_cells` builds one row of cells from the output tensors, by indexing only.
    """

    def __init__(
        self,
        path: Path,
        feeds: Mapping[str, IntArray],
        output_names: Sequence[str],
        select_cells: Callable[..., Array] = lambda *tensors: np.concatenate(tensors, axis=None),
    ) -> None:
        self._graph = Graph(path, output_names)
        self._feeds, self._output_names, self._select_cells = feeds, output_names, select_cells
        self._last_consumers = {name: node for node in self._graph.nodes for name in node.inputs}
        self._peak_coefficient_count = 1  # per box
        # One evaluation measures that count, and raises if a rule does not apply.
        origin = np.zeros((1, 1 + max(int(feed.max()) for feed in feeds.values())))
        self.enclose(origin, origin)

    def enclose(self, lower: FloatArray, upper: FloatArray, coarse: bool = False) -> Enclosure:
        """Bound every output of a float32 runtime for inputs in [`lower`, `upper`].

        Both have shape (boxes, inputs). `coarse` gives wider bounds in less time.
        """
        capacity = _MAX_BATCH_COEFFICIENT_COUNT // self._peak_coefficient_count
        batch_size = max(1, min(capacity, _MAX_BATCH_BOX_COUNT))
        batches = [slice(start, start + batch_size) for start in range(0, len(lower), batch_size)]
        with np.errstate(all="ignore"):
            results = [self._propagate(lower[batch], upper[batch], coarse) for batch in batches]
        return Enclosure(*map(np.concatenate, zip(*results, strict=True)))

    def _propagate(
        self, lower: FloatArray, upper: FloatArray, coarse: bool
    ) -> tuple[FloatArray, ...]:
        box_count, input_count = lower.shape
        box = AffineForm.from_bounds(*round_outward(lower.T, upper.T))
        terms = {INPUT_SYMBOLS: box.error[..., None] * np.eye(input_count)[:, None]}
        inputs = AffineForm(box.center, terms, 0 * box.error, box.lower, box.upper)
        values: dict[str, Value] = dict(self._graph.constants)
        for name, feed in self._feeds.items():
            values[name] = inputs.map_arrays(partial(np.take, indices=feed, axis=0))

        sensitivity = np.zeros((box_count, input_count))
        for node in self._graph.nodes:
            operands = [values[name] if name else None for name in node.inputs]
            for operand in operands:
                if isinstance(operand, AffineForm) and INPUT_SYMBOLS in operand.terms:
                    count = sum(term.size for term in operand.terms.values()) // box_count
                    self._peak_coefficient_count = max(self._peak_coefficient_count, count)
                    if node.operator in NONLINEAR_RULES:
                        magnitudes = np.abs(operand.terms[INPUT_SYMBOLS])
                        sensitivity += magnitudes.reshape(-1, box_count, input_count).sum(axis=0)
            for name, result in zip(node.outputs, _apply_rule(node, operands), strict=False):
                should_reduce = coarse and isinstance(result, AffineForm)
                values[name] = as_form(result).reduce_symbols() if should_reduce else result
            for name in node.inputs:
                if self._last_consumers[name] is node and name not in self._output_names:
                    values.pop(name, None)

        outputs = [_drop_error_symbols(values[name]) for name in self._output_names]
        # Passing `inputs` gives constant outputs a row for each box too.
        cells = as_form(
            reorder_elements(lambda _, *tensors: self._select_cells(*tensors), inputs, *outputs)
        )
        nan_if_unbounded = 0 * (cells.lower + cells.upper)
        return (
            (cells.lower + nan_if_unbounded).T,
            (cells.upper + nan_if_unbounded).T,
            cells.terms[INPUT_SYMBOLS].swapaxes(0, 1),
            sensitivity,
        )


def _drop_error_symbols(value: Value) -> AffineForm:
    """Only the interval bounds and the input coefficients of the result are valid."""
    form = as_form(value).refine_bounds()
    terms = {key: term for key, term in form.terms.items() if key == INPUT_SYMBOLS}
    return replace(form, terms=terms)


def _apply_rule(node: Node, operands: Sequence[Value | None]) -> list[Value]:
    try:
        results = (node.shape_rule or RULES[node.operator])(*operands, **node.attributes)
    except (UnsupportedGraphError, TypeError, ValueError, IndexError) as error:
        has_reason = isinstance(error, UnsupportedGraphError)
        reason = error if has_reason else "it has unknown attributes or shapes"
        message = f"the rule for {node.operator} does not apply: {reason}"
        raise UnsupportedGraphError(message) from error
    results = results if isinstance(results, list) else [results]
    if any(node.outputs[len(results) :]):
        raise UnsupportedGraphError(f"the rule for {node.operator} supports only its first output")
    return results
