"""Match the names in a spec to a table's columns, or to a model's inputs and outputs."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

from pytest_conformal.errors import InputError, format_list

# Does not match the index in `y[3]` or the function argument in `log(y)`.
_UNIT_SUFFIX = re.compile(
    r"(?<=\S)(?:\s\[[^][]*\]|\[(?!\d+\])[^][]*\]|\s\((?:[^()]|\([^()]*\))*\))$"
)


def strip_unit(name: str) -> str:
    """Return `y` for `y [keV]` or `y (keV)`."""
    return _UNIT_SUFFIX.sub("", " ".join(name.split()))


def extract_unit(name: str) -> str:
    """Return `keV` for `y [keV]` or `y (keV)`, and "" if `name` has no unit."""
    return " ".join(name.split()).removeprefix(strip_unit(name)).strip()[1:-1]


def normalize_name(name: str) -> str:
    """Normalize case, whitespace and the Unicode form."""
    return "_".join(unicodedata.normalize("NFKC", name).casefold().split())


def match_names(
    requested: Iterable[str], available: Sequence[str], location: str, noun: str
) -> dict[str, int]:
    """Map each name of `requested` that has a match to its index in `available`.

    An exact match takes precedence. Otherwise unit, case and whitespace are ignored, and an
    ambiguous match is an error. An exact match is reserved for its name: if both are requested,
    `q` never matches a missing `Q`. `location` and `noun` are used in error messages.
    """
    names = list(dict.fromkeys(requested))
    reserved_names = set(names)
    by_exact, by_stripped, by_normalized, by_stripped_normalized = (
        defaultdict[str, list[int]](list) for _ in range(4)
    )
    for index, name in enumerate(available):
        by_exact[name.strip()].append(index)
        if name.strip() not in reserved_names:
            by_stripped[stripped_name := strip_unit(name)].append(index)
            by_normalized[normalize_name(name)].append(index)
            if stripped_name not in reserved_names:
                by_stripped_normalized[normalize_name(stripped_name)].append(index)
    names_by_index: dict[int, str] = {}
    for name in names:
        indices = (
            by_exact[name]
            or by_stripped[name]
            or by_normalized[normalize_name(name)]
            or by_stripped_normalized[normalize_name(name)]
        )
        if len(indices) > 1:
            candidates = (f"'{available[index]}' ({noun} {index + 1})" for index in indices)
            raise InputError(
                f"{location}: '{name}' is ambiguous: it matches {format_list(candidates)}. "
                "Rename all but one.",
                code="name-ambiguous",
            )
        if indices and (other_name := names_by_index.setdefault(indices[0], name)) != name:
            raise InputError(
                f"{location}: the {noun} '{available[indices[0]]}' matches both '{other_name}' "
                f"and '{name}'. Rename it to the exact name in the spec.",
                code="name-ambiguous",
            )
    return {name: index for index, name in names_by_index.items()}
