"""Array type aliases, and row-wise operations on arrays and on containers of arrays."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from pytest_conformal.category_arrays import find_common_dtype
from pytest_conformal.mapped_arrays import concatenate_on_disk, release_mapped_pages, should_spill

FloatArray = NDArray[np.float64]
IntArray = NDArray[np.integer[Any]]
BoolArray = NDArray[np.bool_]
HashArray = NDArray[np.uint64]
# A model's inputs by name, in model order. A numeric input is float64 of shape (rows, ...), with
# NaN for an allowed missing value. A categorical input is an object array.
InputArrays = Mapping[str, NDArray[Any]]

ABSOLUTE_TIME_UNIT = "s since 1970"  # of an `Axis` of dates
_VALUES_PER_BLOCK = 1 << 17  # NumPy is fastest while its temporary arrays fit in the cache
_BLOCKS_PER_RELEASE = 8
_MAX_SERIAL_VALUE_COUNT = 1 << 20
_MIN_CELLS_PER_BLOCK = 64  # a narrower block wastes most of each cache line and loop
_MAX_THREAD_COUNT = 4  # each thread holds the temporary arrays of one block


class Axis(msgspec.Struct, frozen=True):
    """File metadata for one axis of an array column."""

    name: str | None = None
    coordinates: tuple[float, ...] | None = None
    unit: str | None = None


def iter_blocks(item_count: int, values_per_item: int) -> Iterator[slice]:
    """Yield cache-sized slices of rows or columns, so that no large array is copied whole."""
    step = max(1, _VALUES_PER_BLOCK // values_per_item)
    for index, start in enumerate(range(0, item_count, step), 1):
        yield slice(start, start + step)
        if step == 1 or index % _BLOCKS_PER_RELEASE == 0:
            release_mapped_pages()


def map_blocks[R](function: Callable[[slice], R], item_count: int, values_per_item: int) -> list[R]:
    """Call `function` on each slice of `iter_blocks`, on threads if the array is large."""
    blocks = iter_blocks(item_count, values_per_item)
    if item_count * values_per_item <= _MAX_SERIAL_VALUE_COUNT:
        return list(map(function, blocks))
    context = copy_context()  # it holds the caller's `np.errstate`
    thread_count = min(os.process_cpu_count() or 1, _MAX_THREAD_COUNT)
    with ThreadPoolExecutor(thread_count) as executor:
        # The buffer makes `blocks` advance, and so release pages, at the pace of the threads.
        results = list(
            executor.map(
                lambda block: context.copy().run(function, block),
                blocks,
                buffersize=2 * thread_count,
            )
        )
    release_mapped_pages()
    return results


def map_row_blocks[T, R](function: Callable[[T], R], tree: T) -> list[R]:
    """Call `function` on consecutive rows of the arrays in `tree`."""
    arrays: list[NDArray[Any]] = []
    _map_arrays(arrays.append, [tree])
    row_size = max(array[:1].size for array in arrays)
    return map_blocks(lambda rows: function(take_rows(tree, rows)), len(arrays[0]), row_size)


def map_cell_blocks[R](function: Callable[[slice], R], row_count: int, cell_count: int) -> list[R]:
    """Call `function` on consecutive slices of the cells of a (rows, cells) array."""
    values_per_cell = min(row_count, _VALUES_PER_BLOCK // _MIN_CELLS_PER_BLOCK)
    return map_blocks(function, cell_count, values_per_cell)


def transform_rows[T, R](function: Callable[[T], R], tree: T) -> R:
    """Return `function(tree)` without whole temporary arrays. It must treat rows independently."""
    chunks = map_row_blocks(lambda rows: spill_rows(function(rows)), tree)
    return chunks[0] if len(chunks) == 1 else drain_chunks(chunks)


def spill_rows[T](tree: T) -> T:
    """Move the arrays of `tree` that have large rows to temporary files."""
    return _map_arrays(
        lambda array: concatenate_on_disk([array]) if should_spill(array) else array, [tree]
    )


def sort_values(array: FloatArray) -> FloatArray:
    """Return `np.sort(array, axis=None)`, without making a spilled `array` resident."""
    values = np.empty(array.shape, array.dtype)
    map_blocks(lambda rows: np.copyto(values[rows], array[rows]), len(array), array[:1].size or 1)
    flat_values = values.ravel()
    if (half_count := (values.size + 1) // 2) > _MAX_SERIAL_VALUE_COUNT:
        flat_values.partition(half_count)  # so that two threads can sort
        halves = np.split(flat_values, [half_count])
        map_blocks(lambda block: halves[block.start].sort(), len(halves), half_count)
    else:
        flat_values.sort()
    return flat_values


def squeeze_shape(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(length for length in shape if length != 1)


def count_rows(inputs: InputArrays) -> int:
    return len(next(iter(inputs.values())))


def select_evenly_spaced(values: NDArray[Any], max_count: int) -> NDArray[Any]:
    """Return the middle element of each of at most `max_count` equal segments."""
    count = min(max_count, len(values))
    return values[(2 * np.arange(count) + 1) * len(values) // (2 * count)]


def renumber_by_first_appearance(ids: IntArray) -> IntArray:
    """Renumber from 0, so that 7, 3, 7 becomes 0, 1, 0."""
    _, first_indices, inverse = np.unique(ids, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first_indices))[inverse]


def find_segment_starts(values: NDArray[Any]) -> IntArray:
    """Return the index at which each segment of equal values starts."""
    return np.flatnonzero(np.append(True, values[1:] != values[:-1]))


def add_padded(left: IntArray, right: IntArray) -> IntArray:
    """Add two count vectors, padding the shorter with zeros."""
    if len(left) == len(right):
        return left + right
    longer, shorter = sorted((left, right), key=len, reverse=True)
    total = longer.astype(np.int64)
    total[: len(shorter)] += shorter
    return total


def take_rows[T](tree: T, rows: IntArray | slice) -> T:
    """Select the same rows of every array in a nested dataclass, dict or tuple."""
    if isinstance(rows, slice):
        return _map_arrays(lambda array: array[rows], [tree])
    return _map_arrays(lambda array: array.take(rows, axis=0), [tree])  # faster than indexing


def take_cells[T](tree: T, cells: slice) -> T:
    """Like `take_rows`, along the second axis. An array with one value for each row is kept."""
    return _map_arrays(lambda array: array[:, cells] if array[:1].size > 1 else array, [tree])


def concatenate_rows[T](trees: Sequence[T]) -> T:
    """Concatenate the corresponding arrays of containers that have the same structure."""
    return _map_arrays(
        lambda *arrays: np.concatenate(arrays, dtype=find_common_dtype(arrays)), trees
    )


def drain_chunks[T](chunks: list[T]) -> T:
    """Like `concatenate_rows`, but empty `chunks` while copying, to halve the peak memory.

    Arrays with large rows are concatenated in a temporary file.
    """
    unfilled_counts: dict[int, int] = {}

    def allocate(*arrays: NDArray[Any]) -> NDArray[Any]:
        if should_spill(arrays[0]):
            return concatenate_on_disk(arrays)
        dtype = find_common_dtype(arrays)
        target = np.empty((sum(map(len, arrays)), *arrays[0].shape[1:]), dtype)
        unfilled_counts[id(target)] = len(target)
        return target

    def fill(target: NDArray[Any], source: NDArray[Any]) -> NDArray[Any]:
        if stop := unfilled_counts.get(id(target)):
            unfilled_counts[id(target)] = start = stop - len(source)
            target[start:stop] = source
        return target

    result = _map_arrays(allocate, chunks)
    while chunks:  # newest first, since the allocator can only release the top of its heap
        _map_arrays(fill, [result, chunks.pop()])
    return result


@cache
def _get_field_names(node_type: Any) -> tuple[str, ...]:
    return tuple(field.name for field in fields(node_type)) if is_dataclass(node_type) else ()


def _map_arrays[T](function: Callable[..., Any], trees: Sequence[T]) -> T:
    """Apply `function` to corresponding arrays. Other leaves come from the first tree."""
    nodes: Sequence[Any] = trees
    node = nodes[0]
    if isinstance(node, np.ndarray):
        node = function(*nodes)
    elif isinstance(node, dict):
        node = {key: _map_arrays(function, [tree[key] for tree in nodes]) for key in node}
    elif isinstance(node, tuple):
        node = tuple(_map_arrays(function, children) for children in zip(*nodes, strict=True))
    elif names := _get_field_names(node.__class__):
        changes = {name: _map_arrays(function, [getattr(t, name) for t in nodes]) for name in names}
        node = type(node)(**changes)
    result: T = node
    return result
