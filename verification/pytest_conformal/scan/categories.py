"""The categories in a table's inputs. Unseen ones are served only if a claim tested some."""

import heapq
import re
from collections.abc import Collection, Sequence
from copy import replace
from dataclasses import dataclass
from itertools import compress

import numpy as np

from pytest_conformal.arrays import FloatArray
from pytest_conformal.categories import canonicalize_names, get_natural_sort_key, parse_number
from pytest_conformal.conformal.binning import MAX_BIN_COUNT
from pytest_conformal.conformal.region import ValidRegion
from pytest_conformal.io.tables import Categorical
from pytest_conformal.scan.batch import ScoredBatch

# Between NUL characters, this finds every name that `float` reads as a number or as infinity.
_POSSIBLE_NUMBER = re.compile(r"\0([-+.\d\s_einftyEINFTY]+)(?=\0)")


@dataclass(frozen=True)
class SeenCategories:
    names: set[str]  # at most MAX_BIN_COUNT + 1, as they are spelled
    is_typed: bool


type Categories = dict[str, SeenCategories]  # by input


class CategoryAccumulator:
    def __init__(self, region: ValidRegion) -> None:
        self._input_names = [name for name, kind in region.inputs.items() if kind.is_category]

    def summarize_batch(self, batch: ScoredBatch) -> Categories:
        columns = {name: batch.rows.categoricals[name] for name in self._input_names}
        return {
            name: SeenCategories(_find_first_names(column), column.stored_type is not None)
            for name, column in columns.items()
        }

    def merge_states(self, left: Categories, right: Categories) -> Categories:
        return {
            name: SeenCategories(
                _truncate(left[name].names | right[name].names),
                left[name].is_typed or right[name].is_typed,
            )
            for name in left
        }

    def finalize_state(self, state: Categories) -> Categories:
        return state


def restrict_to_tested_categories(
    region: ValidRegion,
    calibration: Categories,
    splits: Sequence[Categories],
    claimed_splits: Sequence[Categories],
) -> ValidRegion:
    """`claimed_splits` are those of `splits` that have a required coverage."""
    inputs = dict(region.inputs)
    for name, calibrated in calibration.items():
        seen = calibrated.names.union(*(split[name].names for split in splits))
        tested = canonicalize_names(set().union(*(split[name].names for split in claimed_splits)))
        inputs[name] = replace(
            inputs[name],
            categories=tuple(_select_first(seen, MAX_BIN_COUNT)),
            is_closed=0 < len(seen) <= MAX_BIN_COUNT
            and {*tested} <= {*canonicalize_names(calibrated.names)},
            is_typed=any(table[name].is_typed for table in (calibration, *splits)),
        )
    return replace(region, inputs=inputs)


def _find_first_names(column: Categorical) -> set[str]:
    names = list(filter(None, compress(column.names, np.bincount(column.codes).tolist())))
    first_names = _select_first(names, MAX_BIN_COUNT + 1)
    # A set of all names takes long, and is necessary only if several values have one name.
    has_duplicates = len(set(first_names)) < len(first_names)
    return _truncate(set(names if has_duplicates else first_names))


def _truncate(names: set[str]) -> set[str]:
    """One name above the limit shows that it was exceeded."""
    return names if len(names) <= MAX_BIN_COUNT else set(_select_first(names, MAX_BIN_COUNT + 1))


def _select_first(names: Collection[str], count: int) -> list[str]:
    """Equal to `sorted(names, key=get_natural_sort_key)[:count]`, but compute few of the keys."""
    numbers = _parse_numbers(names)
    text_mask = np.isnan(numbers)
    if (text_count := count - np.count_nonzero(~text_mask)) > 0:
        candidates = heapq.nsmallest(int(text_count), compress(names, text_mask.tolist()))
        candidates += compress(names, (~text_mask).tolist())
    else:
        limit = np.partition(numbers, count - 1)[count - 1]
        candidates = list(compress(names, (numbers <= limit).tolist()))
    return sorted(candidates, key=get_natural_sort_key)[:count]


def _parse_numbers(names: Collection[str]) -> FloatArray:
    try:
        return np.fromiter(map(float, names), float)
    except ValueError:
        numbers = np.full(len(names), np.nan)
        if possible := set(_POSSIBLE_NUMBER.findall("\0".join(["", *names, ""]))):
            matches = list(map(possible.__contains__, names))
            numbers[np.array(matches)] = list(map(parse_number, compress(names, matches)))
        return numbers
