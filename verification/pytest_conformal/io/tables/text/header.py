"""Detect the header and the delimiter of a text file, using the requested column names."""

import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

from pytest_conformal.errors import InputError
from pytest_conformal.io.tables.columns import ColumnRequest
from pytest_conformal.io.tables.parsing import MISSING_NUMBER_TOKENS, parse_float
from pytest_conformal.io.tables.text.layout import (
    DELIMITERS,
    WHITESPACE,
    TextLayout,
    is_blank,
    is_comment,
    match_header_prefix,
    normalize_column_name,
    split_fields,
    split_header,
)

_MAX_TITLE_LINE_COUNT = 100  # excluding comments and blank lines
_MAX_LINE_COUNT = 5000
_MAX_INSPECTED_FIELD_COUNT = 50
_UNIT_FIELD = re.compile(r"-?|\[.*\]|\([^\d].*\)|\(1?\)|\(1/.*\)")


class _HeaderScore(NamedTuple):
    """Candidate headers are compared lexicographically by these fields; the maximum is used."""

    requested_name_count: int
    has_names: bool
    matches_first_row: bool
    negated_header_number_count: int
    first_row_number_count: int
    negated_empty_name_count: int  # empty names indicate columns aligned with several tabs
    is_uncommented: bool
    negated_first_row_line_number: int
    header_line_number: int


class _Row(NamedTuple):
    line_number: int
    text: str
    fields: list[str]


def detect_layout(location: str, text: str, request: ColumnRequest) -> TextLayout:
    """Select the header line that has the most requested names and is consistent with its rows."""
    numbered_lines = enumerate(text.split("\n"), 1)
    nonblank_lines = ((number, line) for number, line in numbered_lines if not is_blank(line))
    lines = list(islice(nonblank_lines, _MAX_LINE_COUNT))
    content_lines = [(number, line) for number, line in lines if not is_comment(line)]
    requested_names = set(map(normalize_column_name, request.names))
    required_names = {
        normalize_column_name(name) for name in request.names if name not in request.optional
    }
    best: tuple[_HeaderScore, TextLayout] | None = None
    title_line_count, last_line_number = 0, len(text)
    for line_number, line in lines:
        if title_line_count > _MAX_TITLE_LINE_COUNT or line_number > last_line_number:
            break
        title_line_count += not is_comment(line)
        for score, layout in _iter_candidates(
            location, line_number, line, content_lines[title_line_count:], requested_names
        ):
            if best is None or score > best[0]:
                best = score, layout
                # A line with all required names and a numeric row below it ends the search.
                if (
                    required_names
                    and required_names <= set(map(normalize_column_name, layout.header))
                    and score.matches_first_row
                    and score.first_row_number_count
                ):
                    last_line_number = layout.first_row_line_number - 1
    if best is None:
        raise InputError(f"{location} is empty. Write it again.", code="file-empty")
    score, layout = best
    if not score.requested_name_count and not score.has_names:
        raise InputError(
            f"{location} has no header. Add a first line with the column names "
            "(`header=` in numpy.savetxt).",
            code="table-missing-header",
        )
    _raise_if_row_precedes_header(layout, content_lines[:_MAX_TITLE_LINE_COUNT])
    return layout


def parse_units_row(layout: TextLayout, text: str) -> list[str]:
    """Return each column's unit, or "", from a row such as `[m],(keV),-` below the header."""
    lines = text.split("\n", layout.first_row_line_number)
    lines = lines[layout.header_line_number : layout.first_row_line_number - 1]
    rows = (split_fields(line.lstrip("# "), layout.delimiter) for line in lines)
    units_rows = (row for row in rows if len(row) == layout.field_count and _is_units_row(row))
    return [field[1:-1] for field in next(units_rows, [""] * layout.field_count)]


def _raise_if_row_precedes_header(layout: TextLayout, lines: list[tuple[int, str]]) -> None:
    for line_number, line in lines:
        if line_number >= layout.header_line_number:
            break
        fields = split_fields(line, layout.delimiter)
        is_mostly_numeric = _count_numbers(fields) * 2 > len(fields[:_MAX_INSPECTED_FIELD_COUNT])
        if len(fields) == layout.field_count and is_mostly_numeric:
            raise InputError(
                f"{layout.location}:{line_number}: this line is a data row, but the header is "
                f"on line {layout.header_line_number}. Move the header above it, or start the "
                "line with '# '.",
                code="table-row-before-header",
            )


def _iter_candidates(
    location: str,
    line_number: int,
    line: str,
    following_lines: list[tuple[int, str]],
    requested_names: set[str],
) -> Iterator[tuple[_HeaderScore, TextLayout]]:
    """Yield the score and the layout of each interpretation of `line` as the header."""
    is_commented = bool(match_header_prefix(line))
    for header_delimiter in DELIMITERS:
        if header_delimiter not in line + WHITESPACE:
            continue
        # numpy.savetxt writes the header verbatim, so the rows may have another delimiter.
        for delimiter in DELIMITERS if is_commented else (header_delimiter,):
            names = split_header(line, header_delimiter)
            rows = _iter_data_rows(following_lines, delimiter, len(names))
            first_rows = list(islice(rows, 2))
            row_line_number, row_text, fields = first_rows[0] if first_rows else _Row(0, "", [])
            # R's write.table omits the header of the row names, and quotes both.
            is_quoted = line[0] == row_text[:1] == '"'
            if is_quoted and len(fields) == len(names) + 1 and fields[-1] and all(names):
                names = ["", *names]
            matches_row = bool(fields) and not any(names[len(fields) :] + fields[len(names) :])
            if delimiter != header_delimiter and not (matches_row and len(names) > 1):
                continue
            field_count = len(fields) if matches_row else len(names)
            header = names[:field_count]
            rows_start_with_hash = len(first_rows) > 1 and all(
                row.text.lstrip()[0] == "#" for row in chain(first_rows, islice(rows, 50))
            )
            score = _HeaderScore(
                requested_name_count=len(requested_names & set(map(normalize_column_name, header))),
                has_names=_has_names(header),
                matches_first_row=matches_row,
                negated_header_number_count=-_count_numbers(names),
                first_row_number_count=_count_numbers(fields),
                negated_empty_name_count=-names[1:].count(""),
                is_uncommented=not is_commented,
                negated_first_row_line_number=-row_line_number,
                header_line_number=line_number,
            )
            layout = TextLayout(
                location=location,
                header=header,
                header_line_number=line_number,
                first_row_line_number=row_line_number,
                delimiter=delimiter,
                field_count=field_count,
                rows_start_with_hash=rows_start_with_hash,
            )
            yield score, layout


def _iter_data_rows(
    lines: list[tuple[int, str]], delimiter: str, name_count: int
) -> Iterator[_Row]:
    """Skip rows of units, and lines that start with `#` unless they have `name_count` fields."""
    for line_number, text in lines:
        fields = split_fields(text, delimiter)
        if (text.lstrip()[0] != "#" or len(fields) == name_count) and not _is_units_row(fields):
            yield _Row(line_number, text, fields)


def _has_names(fields: list[str]) -> bool:
    names = [name for name in fields[:_MAX_INSPECTED_FIELD_COUNT] if name]
    words = [name for name in names if name[0] not in "0123456789+-."]
    return (len(words) - _count_numbers(words)) * 2 >= len(names) and not _is_units_row(names)


def _is_units_row(fields: list[str]) -> bool:
    return all(map(_UNIT_FIELD.fullmatch, fields)) and len("".join(fields)) > 1


def _count_numbers(fields: list[str]) -> int:
    return sum(
        parse_float(field.replace(",", ".")) is not None
        for field in fields[:_MAX_INSPECTED_FIELD_COUNT]
        if field not in MISSING_NUMBER_TOKENS
    )
