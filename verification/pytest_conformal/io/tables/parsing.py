"""Parse numbers, times and missing values from text fields."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from pytest_conformal.arrays import FloatArray
from pytest_conformal.categories import BOOLEAN_VALUES, parse_seconds
from pytest_conformal.errors import InputError
from pytest_conformal.io.tables.batch import MISSING_CATEGORY_NAMES, RowLocator

MISSING_NUMBER_TOKENS = MISSING_CATEGORY_NAMES | {"na", "None", "missing"}

_NUMBER = re.compile(
    r"[+-]?(?:(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?|inf|infinity|nan(?:\(\w*\))?)",
    re.ASCII | re.IGNORECASE,
)
# Fortran omits the exponent letter when the exponent has three digits.
_BARE_EXPONENT = re.compile(r"([+-]?\d*\.\d+)([+-]\d{3})", re.ASCII)
_CHARACTER_REPLACEMENTS = {"d": "e", "D": "e", "−": "-"}
_TRANSLATIONS_BY_DECIMAL_MARK = {
    ".": str.maketrans(_CHARACTER_REPLACEMENTS),
    ",": str.maketrans(_CHARACTER_REPLACEMENTS | {",": ".", ".": ","}),
}
_DECIMAL_NUMBER = re.compile(r"[+\-−]?\d*([.,])\d+(?:[eEdD][+-]?\d+)?")
_POSSIBLE_THOUSANDS_GROUPING = re.compile(r"[+\-−]?[1-9]\d{0,2}[.,]\d{3}")
_FRACTION = re.compile(r"[.,].*")
_MIN_FIXED_FORMAT_FIELD_COUNT = 10


def parse_float(field: str, decimal_mark: str = ".") -> float | None:
    """Return the value of `field`: NaN if it is missing, and None if it is not a number."""
    text = field.strip()
    if text in MISSING_NUMBER_TOKENS:
        return np.nan
    text = text.translate(_TRANSLATIONS_BY_DECIMAL_MARK[decimal_mark])
    if _NUMBER.fullmatch(text):  # float() alone would also accept 1_0
        return float(text.partition("(")[0])
    if match := _BARE_EXPONENT.fullmatch(text):
        return float("e".join(match.groups()))
    return None


def find_first_value(fields: Iterable[str]) -> str:
    """Return the first field that is not missing, which decides the type of its column."""
    return next((text for text in fields if text.strip() not in MISSING_NUMBER_TOKENS), "")


def parse_numeric_column(
    fields: Sequence[str], column_name: str, locate_row: RowLocator, decimal_mark: str = "."
) -> FloatArray:
    """Parse numbers, or times as seconds.

    A mixture is an error, because spreadsheets convert some numbers to dates.
    """
    first_field = find_first_value(fields)
    is_time = parse_seconds(first_field) is not None
    if is_time:
        values = [
            np.nan if field.strip() in MISSING_NUMBER_TOKENS else parse_seconds(field)
            for field in fields
        ]
    else:
        values = [
            BOOLEAN_VALUES.get(field.strip().lower(), parse_float(field, decimal_mark))
            for field in fields
        ]
    if None not in values:
        return np.array(values, np.float64)
    index = values.index(None)
    field = fields[index].strip()
    subject = f"{locate_row(index)}: {field[:60]!r} in column '{column_name}'"
    if is_time:
        raise InputError(
            f"{subject} is not a timestamp or duration, unlike {first_field.strip()!r}. "
            "A column must have one type.",
            code="table-invalid-time",
        )
    raise InputError(
        f"{subject} is not a number. {_suggest_number_fix(field, column_name, decimal_mark)}",
        code="table-invalid-number",
    )


def detect_decimal_mark(rows: Sequence[list[str]], column_indices: Sequence[int]) -> str:
    """Return the decimal mark of the first unambiguous field, searching `column_indices` first.

    `1,234` is ambiguous. Without another field the mark is a point, and `1,234` is then invalid.
    """
    requested_fields = (row[index] for row in rows for index in column_indices)
    all_fields = (field for row in rows for field in row)
    return _find_decimal_mark(requested_fields) or _find_decimal_mark(all_fields) or "."


def is_truncated_number(last_field: str, previous_fields: Sequence[str]) -> bool:
    """Whether `last_field` has a shorter fraction than the fixed format of `previous_fields`."""
    lengths = {_get_fraction_length(field) for field in previous_fields}
    if len(previous_fields) < _MIN_FIXED_FORMAT_FIELD_COUNT or len(lengths) > 1:
        return False
    return any(map(str.isdigit, last_field)) and _get_fraction_length(last_field) < lengths.pop()


def _find_decimal_mark(fields: Iterable[str]) -> str | None:
    for field in map(str.strip, fields):
        match = _DECIMAL_NUMBER.fullmatch(field)
        if match and not _POSSIBLE_THOUSANDS_GROUPING.fullmatch(field):
            return match[1]
    return None


def _get_fraction_length(field: str) -> int:
    fraction = _FRACTION.search(field.strip())
    return len(fraction[0]) if fraction else 0


def _suggest_number_fix(field: str, column_name: str, decimal_mark: str) -> str:
    if re.match(r"\d\d?(?:([-/.])\w{1,3}\1| [A-Z][a-z]+ )\d{2,4}\b", field):
        return "Write dates in ISO 8601 format, such as 2024-01-31."
    if re.fullmatch(r"[+-]?[\d.,' \u00a0\u202f]*\d([eEdD][+-]?\d+)?", field):
        if decimal_mark == ",":
            return "This file has decimal commas: use them throughout, with no thousands separator."
        return "Write it with a decimal point and no thousands separator."
    if set(field) == {"*"}:
        return "The value overflowed its Fortran format: write the file with a wider field."
    if field.casefold() == column_name.casefold():
        return "Delete the repeated header, or list the concatenated files separately."
    return (
        "Correct it, leave it empty if it is missing, or start a line of units with '# '. "
        "A text input requires `type: category`."
    )
