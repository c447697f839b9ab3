"""64-bit hashes of table rows."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_conformal.arrays import FloatArray, HashArray, IntArray, take_rows
from pytest_conformal.ragged_arrays import RaggedArray
from pytest_conformal.scan.rows import Rows

GOLDEN_RATIO_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # odd, with evenly spread multiples
MAX_PRIORITY = np.uint64(2**64 - 1)  # a row's priority is a hash; samples keep the lowest
_MAX_EXACT_CELL_COUNT = 1_000


@dataclass(frozen=True)
class HashInputs:
    """The columns of a row hash, so that only the rows that are kept need to be hashed."""

    columns: dict[str, NDArray[Any]]  # a scalar column's values, or the hashes of another column
    exact_columns: frozenset[str]

    @classmethod
    def from_rows(
        cls,
        rows: Rows,
        columns: Sequence[str],
        exact_columns: Collection[str] = (),
        indices: IntArray | None = None,
    ) -> HashInputs:
        """`indices` selects some of the rows."""
        subset = slice(None) if indices is None else indices
        values = {
            name: take_rows(_reduce_column(rows, name, name in exact_columns), subset)
            if name in rows.numbers
            else rows.categoricals[name].names.compute_digests(
                rows.categoricals[name].codes[subset]
            )
            for name in columns
        }
        return cls(values, frozenset(exact_columns))

    def compute_hashes(self) -> HashArray:
        """Round to float32, except `exact_columns`, so that a float32 copy matches its source."""
        hashes = np.zeros(len(next(iter(self.columns.values()))), dtype=np.uint64)
        with np.errstate(over="ignore"):
            for name, values in self.columns.items():
                is_hashed = values.dtype == np.uint64
                hashes ^= values if is_hashed else _to_bits(values, name in self.exact_columns)
                hashes ^= hashes >> np.uint64(32)
                hashes *= GOLDEN_RATIO_MULTIPLIER
        return hashes


def compute_row_hashes(
    rows: Rows,
    columns: Sequence[str],
    exact_columns: Collection[str] = (),
    indices: IntArray | None = None,
) -> HashArray:
    return HashInputs.from_rows(rows, columns, exact_columns, indices).compute_hashes()


def _reduce_column(rows: Rows, name: str, is_exact: bool) -> NDArray[Any]:
    """Return one value for each row."""
    if (values := rows.numbers[name]).ndim == 1:
        return values
    if name in rows.ragged:
        if name not in rows.array_hash_cache:
            rows.array_hash_cache[name] = _hash_points(rows.batch.ragged[name].flatten_points())
        hashes = rows.array_hash_cache[name]
        return hashes if rows.batch_indices is None else hashes[rows.batch_indices]
    cells = rows.batch.numbers[name].reshape(rows.batch.row_count, -1)
    if name not in rows.array_hash_cache:
        rows.array_hash_cache[name] = _hash_cells(cells, is_exact=False)
    hashes = rows.array_hash_cache[name]
    if is_exact:  # a sample of cells is enough to detect what float32 loses
        step = 1 + cells.shape[1] // _MAX_EXACT_CELL_COUNT
        hashes = hashes + _hash_cells(cells[:, ::step], is_exact=True)
    return hashes if rows.batch_indices is None else hashes[rows.batch_indices]


def _hash_cells(cells: FloatArray, is_exact: bool) -> HashArray:
    with np.errstate(over="ignore"):
        bits = _to_bits(cells, is_exact)
    return np.asarray(np.einsum("rc,c->r", bits, _get_cell_weights(cells.shape[1])))


def _hash_points(points: RaggedArray) -> HashArray:
    weights = _get_cell_weights(1 << int(points.sizes.max()).bit_length())
    terms = np.concatenate([weights[:size] for size in points.sizes.tolist()])
    with np.errstate(over="ignore"):
        terms *= _to_bits(points.values, is_exact=False)
    return np.asarray(RaggedArray(terms, points.sizes).reduce_rows(np.add) + weights[points.sizes])


def _to_bits(values: FloatArray, is_exact: bool) -> NDArray[Any]:
    # Adding zero turns -0.0 into 0.0.
    values = np.add(values, 0, dtype=np.float64 if is_exact else np.float32)
    return values.view(np.uint64 if is_exact else np.uint32)


@lru_cache(maxsize=16)
def _get_cell_weights(cell_count: int) -> HashArray:
    return np.asarray(np.random.default_rng(0).bit_generator.random_raw(cell_count) | np.uint64(1))
