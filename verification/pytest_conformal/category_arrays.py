"""Categorical inputs: object arrays of a table's own values, tagged with the column's type.

The tag is metadata of the array's dtype, so it survives indexing, copying and pickling. An array
without one holds the fields of a text file, whose type is unknown.
"""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_conformal.categories import canonicalize, canonicalize_names, format_duration

type ObjectArray = NDArray[np.object_]

_MAX_COMPARISON_COUNT = 10


@dataclass(frozen=True, eq=False)
class StoredType:
    dtype: Any  # a NumPy or pandas dtype, or its name so that reading a file does not import pandas
    dictionary: Any = None  # the Arrow array of all categories, if `dtype` is "category"
    is_ordered: bool = False
    is_in_memory: bool = False  # only then are None and NaN different missing values


IN_MEMORY_OBJECTS = StoredType("object", is_in_memory=True)


class CategoryNames(list[str]):
    """The names of a batch's categories, and what is derived from them. Do not modify it."""

    @cached_property
    def canonical(self) -> list[str]:
        return canonicalize_names(self)

    def compute_digests(self, codes: NDArray[np.integer]) -> NDArray[np.uint64]:
        """Hash the canonical names at `codes`, each once. Records depend on this hash function."""
        digests = self._digests
        if not digests.all():
            pending_codes = np.flatnonzero(np.bincount(codes[digests[codes] == 0]))
            pending_digests = [
                hashlib.blake2b(name.encode("utf-8", "replace"), digest_size=8).digest()
                for name in map(self.canonical.__getitem__, pending_codes.tolist())
            ]
            digests[pending_codes] = np.frombuffer(b"".join(pending_digests), np.uint64)
        return np.asarray(digests[codes])

    def find_candidates(self, names: Iterable[str]) -> list[int]:
        """Return the indices of the names equivalent to `names`, and of any hash collisions."""
        hashes = list(map(hash, canonicalize_names(names)))
        return np.flatnonzero(find_members(self._lookup_hashes, hashes)).tolist()

    @cached_property
    def _digests(self) -> NDArray[np.uint64]:
        return np.zeros(len(self), np.uint64)  # 0 until it is computed

    @cached_property
    def _lookup_hashes(self) -> NDArray[np.int64]:
        return np.fromiter(map(hash, self.canonical), np.int64, len(self))


def find_members(values: NDArray[np.integer], members: Sequence[int]) -> NDArray[np.bool_]:
    """Like `np.isin`, whose "sort" mode only compares if there are few `members`."""
    kind: Any = "sort" if len(members) < _MAX_COMPARISON_COUNT else None
    return np.isin(values, np.array(members, values.dtype), kind=kind)


def build_category_array(values: Iterable[Any], stored_type: StoredType | None) -> ObjectArray:
    dtype = np.dtype(object, metadata={"stored_type": stored_type})
    return np.fromiter(values, object).view(dtype)


def get_stored_type(values: NDArray[Any]) -> StoredType | None:
    return values.dtype.metadata["stored_type"] if values.dtype.metadata else None


def find_common_dtype(arrays: Sequence[NDArray[Any]]) -> np.dtype[Any]:
    """Like `np.result_type`, but keep the stored type if all `arrays` have the same."""
    if arrays[0].dtype != object:
        return np.result_type(*{array.dtype for array in arrays})
    names = {stored and str(stored.dtype) for stored in map(get_stored_type, arrays)}
    return arrays[0].dtype if len(names) == 1 else np.dtype(object)


def format_category(value: Any) -> str:
    """Return the name of a stored value, which is "" if it is missing. A string is its own name."""
    if isinstance(value, str):
        return str(value)
    if value is None or type(value).__name__ == "NAType" or value != value:
        return ""
    match value:
        case bool() | np.bool_():
            return "true" if value else "false"
        case bytes():
            return value.decode(errors="backslashreplace")
        case np.datetime64():
            return canonicalize(value.astype(np.promote_types(value.dtype, "M8[s]")))
        case datetime():
            return canonicalize(value)
        case np.timedelta64() | timedelta():
            return format_duration(int(np.timedelta64(value).astype("m8[ns]").astype(np.int64)))
        case float() | np.floating() if float(value).is_integer():
            return str(int(value))
    return str(value)


def format_distinct_categories(values: Sequence[Any]) -> CategoryNames:
    """Apply `format_category` to each value. For strings and integers, `str` does the same."""
    is_plain = set(map(type, values)) <= {str, int}
    return CategoryNames(map(str if is_plain else format_category, values))


def assign_codes[Key](keys: Iterable[Key], codes_by_key: dict[Key, int]) -> NDArray[np.int32]:
    """Return the code of each key. A new key is added to `codes_by_key`, with the next code."""
    next_codes = map(len, repeat(codes_by_key))
    return np.fromiter(map(codes_by_key.setdefault, keys, next_codes, strict=False), np.int32)


def factorize_objects(values: NDArray[Any]) -> tuple[NDArray[np.intp], list[Any]]:
    """Return flat codes and the distinct values. 1, 1.0 and True differ, as do None and NaN."""
    elements = values.ravel().tolist()
    may_collide = len(set(map(type, elements)) - {str, type(None)}) > 1
    keys = list(zip(map(type, elements), elements, strict=True)) if may_collide else elements
    codes_by_key: dict[Any, int] = dict.fromkeys(keys, 0)
    distinct: dict[Any, tuple[int, Any]] = {}
    for key in codes_by_key:
        value = key[1] if may_collide else key
        is_nan = isinstance(value, float) and value != value  # each NaN object is a key of its own
        codes_by_key[key] = distinct.setdefault(np.nan if is_nan else key, (len(distinct), value))[
            0
        ]
    codes = np.fromiter(map(codes_by_key.__getitem__, keys), np.intp, len(keys))
    return codes, [value for _, value in distinct.values()]


def find_missing_objects(values: NDArray[Any]) -> NDArray[np.bool_]:
    """Mask the elements whose name is empty. The usual types need no names."""
    is_plain = set(map(type, values.flat)) <= {str, int, float}
    mask = (values == "") | (values != values) if is_plain else format_categories(values) == ""
    return np.asarray(mask)


def format_categories(values: NDArray[Any]) -> ObjectArray:
    """Apply `format_category` to each element."""
    codes, distinct = factorize_objects(values)
    names: ObjectArray = np.fromiter(format_distinct_categories(distinct), object)
    return names[codes].reshape(values.shape)
