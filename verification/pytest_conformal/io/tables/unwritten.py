"""Detect the unwritten tail of preallocated arrays, which file metadata does not reveal."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from pytest_conformal.arrays import BoolArray, FloatArray

# Reads (name, start, stop) along the first row dimension.
type RangeReader = Callable[[str, int, int], FloatArray]


def find_unwritten_tail(
    names: Sequence[str], length: int, step: int, read_range: RangeReader
) -> tuple[list[str], int] | None:
    """Find columns whose common tail of zeros is far longer than any other sequence of zeros.

    Return their names and the length of the tail. They are either all columns, or several
    non-integer columns whose tails start at the same row, because inputs may be written in
    advance. Flags and counts often end in zeros, so they are not sufficient on their own.
    """

    def read_zero_mask(name: str, start: int, stop: int) -> BoolArray:
        return ~np.asarray(read_range(name, start, stop).reshape(stop - start, -1).any(axis=1))

    candidates = [
        name for name in names if length > 1 and read_zero_mask(name, length - 2, length).all()
    ]
    if len(candidates) < min(2, len(names)) or not candidates:
        return None
    ranges = [(start, min(start + step, length)) for start in range(0, length, step)]
    zero_masks = {
        name: np.concatenate([read_zero_mask(name, start, stop) for start, stop in ranges])
        for name in candidates
    }
    names_by_last_index = defaultdict(list)
    for name, zero_mask in zero_masks.items():
        if not zero_mask.all():
            last_index = int(np.flatnonzero(~zero_mask)[-1])
            if np.modf(read_range(name, last_index, last_index + 1))[0].any():
                names_by_last_index[last_index].append(name)
    groups = [candidates] if len(candidates) == len(names) else []
    groups += [group for group in names_by_last_index.values() if len(group) > 1]
    for group in groups:
        nonzero_indices = np.flatnonzero(~np.all([zero_masks[name] for name in group], axis=0))
        zero_counts = np.diff(nonzero_indices, prepend=-1, append=length) - 1
        *interior_lengths, tail_length = zero_counts.tolist()
        if interior_lengths and tail_length > 2 * max(interior_lengths) + 1:
            return group, tail_length
    return None
