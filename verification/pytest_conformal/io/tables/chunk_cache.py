"""Read consecutive slices of a chunked array, for a library that has no cache of decoded chunks."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_conformal.io.tables.stores import MAX_CHUNK_CACHE_SIZE, Slices


class ChunkCache:
    """Keeps the chunks of the last read, or each batch would decompress a large chunk again."""

    def __init__(
        self,
        read_slices: Callable[[Slices], NDArray[Any]],
        chunk_lengths: Sequence[Sequence[int]],
        item_size: int,
    ) -> None:
        """`chunk_lengths` has the length of every chunk along each axis."""
        self._read_slices, self._item_size = read_slices, item_size
        self._edges = [np.cumsum([0, *lengths]) for lengths in chunk_lengths]
        self._region: list[range] = []
        self._values: NDArray[Any] | None = None

    def read_slices(self, slices: Slices) -> NDArray[Any]:
        ranges = [range(edges[-1])[part] for edges, part in zip(self._edges, slices, strict=True)]
        return self._read_ranges(ranges) if ranges and all(ranges) else self._read_slices(slices)

    def _read_ranges(self, ranges: list[range]) -> NDArray[Any]:
        pairs = list(zip(ranges, self._region, strict=False))
        if self._values is None or any(part.start not in cached for part, cached in pairs):
            return self._fill_cache(ranges)
        for axis, (part, cached) in enumerate(pairs):
            if part.stop > cached.stop:
                pieces = range(part.start, cached.stop), range(cached.stop, part.stop)
                requests = ([*ranges[:axis], piece, *ranges[axis + 1 :]] for piece in pieces)
                return np.concatenate(list(map(self._read_ranges, requests)), axis)
        # A view would keep the chunks in memory for as long as its batch.
        return self._values[
            tuple(
                slice(part.start - cached.start, part.stop - cached.start) for part, cached in pairs
            )
        ].copy()

    def _fill_cache(self, ranges: list[range]) -> NDArray[Any]:
        self._values = None
        region = [
            range(
                edges[edges.searchsorted(part.start, "right") - 1],
                edges[edges.searchsorted(part.stop)],
            )
            for edges, part in zip(self._edges, ranges, strict=True)
        ]
        if region == ranges or math.prod(map(len, region)) * self._item_size > MAX_CHUNK_CACHE_SIZE:
            return self._read_slices(_to_slices(ranges))
        self._region, self._values = region, self._read_slices(_to_slices(region))
        return self._read_ranges(ranges)


def _to_slices(ranges: list[range]) -> Slices:
    return tuple(slice(part.start, part.stop) for part in ranges)
