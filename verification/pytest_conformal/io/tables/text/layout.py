"""Split lines of text into rows of fields."""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from pytest_conformal.errors import InputError, format_count
from pytest_conformal.io.names import normalize_name, strip_unit

WHITESPACE = " "  # as a delimiter: any sequence of spaces and tabs
DELIMITERS = (",", "\t", ";", "|", WHITESPACE)

# Matches a line of only delimiters, or a horizontal rule such as ------.
is_blank = re.compile(r'[\s,;|\x1a]*|(?:""[,;\t])+""|[\s,;|+:]*(?:---|===)[-=\s,;|+:]*').fullmatch
# Matches an unambiguous comment: whitespace follows its `#`, unlike in the shot number #52011.
is_comment = re.compile(r"\s*#+(?:\s|$)").match
match_header_prefix = re.compile(
    r"\s*[#%!]+\s*(?:(?:columns|fields|variables)\s*[:=])?", re.IGNORECASE
).match
_SPREADSHEET_ERROR = re.compile(r"\s*#(?:N/A|[A-Z/0]+[!?])")


@dataclass(frozen=True)
class TextLayout:
    """The header and the row format of a text file."""

    location: str
    header: list[str]
    header_line_number: int
    first_row_line_number: int  # 0 if the file has no rows
    delimiter: str
    field_count: int  # exceeds len(header) if rows have a trailing delimiter
    rows_start_with_hash: bool

    def is_data_row(self, line: str, line_number: int) -> bool:
        if not line.lstrip().startswith("#"):
            return not is_blank(line)
        if not is_comment(line) and (self.rows_start_with_hash or _SPREADSHEET_ERROR.match(line)):
            return True
        self._raise_if_conflicting_header(line, line_number)
        if is_comment(line) or len(split_fields(line, self.delimiter)) != self.field_count:
            return False
        raise InputError(
            f"{self.location}:{line_number}: this line could be a row or a comment. "
            "Put a space after '#' to skip it, or remove '#' to read it.",
            code="table-ambiguous-comment",
        )

    def iter_rows(self, first_line_number: int, text: str) -> Iterator[tuple[int, list[str]]]:
        """Yield the line number and the fields of each row, skipping blank lines and comments."""
        row_start = 0  # the first line number of the row being parsed; 0 between rows

        def iter_lines() -> Iterator[str]:
            nonlocal row_start
            for line_number, line in enumerate(text.split("\n"), first_line_number):
                if row_start or self.is_data_row(line, line_number):
                    row_start = row_start or line_number
                    yield line + "\n"

        try:
            for fields in _create_csv_reader(iter_lines(), self.delimiter, strict=True):
                if len(fields) != self.field_count or "".join(fields[len(self.header) :]).strip():
                    raise self._make_field_count_error(len(fields), row_start)
                yield row_start, fields
                row_start = 0
        except csv.Error as error:
            raise InputError(
                f"{self.location}:{row_start}: this row cannot be split into fields ({error}). "
                "Close its quotation mark, and double any quotation mark inside a quoted field.",
                code="table-invalid-quoting",
            ) from error

    def _raise_if_conflicting_header(self, line: str, line_number: int) -> None:
        expected = [normalize_column_name(name) for name in self.header if name]
        for delimiter in DELIMITERS:
            names = [normalize_column_name(name) for name in split_header(line, delimiter) if name]
            shared_count = len({*expected} & {*names})
            is_header = len(names) == len(expected) and shared_count > max(1, len(expected) / 2)
            if is_header and names != expected:
                raise InputError(
                    f"{self.location}:{line_number}: this is a second header, whose columns or "
                    f"column order differ from line {self.header_line_number}. Split the file at "
                    "this line, or delete the line if it is a comment.",
                    code="table-conflicting-header",
                )

    def _make_field_count_error(self, actual_count: int, line_number: int) -> InputError:
        expected_count = len(self.header) if actual_count > len(self.header) else self.field_count
        if actual_count < expected_count:
            hint = "If the file is truncated, write it again. Start a comment line with '# '."
            if self.delimiter == WHITESPACE:
                hint += " In whitespace-aligned columns, write nan for a missing value."
        else:
            hint = "Name every column (R: `row.names=FALSE`), and quote fields with a delimiter."
            if self.delimiter == ",":
                hint += " Decimal commas require ';' as the delimiter."
        return InputError(
            f"{self.location}:{line_number}: this row has {format_count(actual_count, 'field')}, "
            f"but the header on line {self.header_line_number} requires {expected_count}. {hint}",
            code="table-field-count",
        )


def split_fields(line: str, delimiter: str) -> list[str]:
    """Return the stripped fields of `line`, even if its quotation marks are unbalanced."""
    try:
        fields = next(_create_csv_reader([line], delimiter, strict=False), [])
    except csv.Error:
        return [line]
    return [field.strip() for field in fields]


def split_header(line: str, delimiter: str) -> list[str]:
    """Split `line` into column names. `y [keV]` is one name, even if whitespace delimits."""
    line = line[prefix.end() :] if (prefix := match_header_prefix(line)) else line
    if delimiter == WHITESPACE and '"' not in line:
        return re.findall(r"\S+(?:\s+(?:\[[^][]*\]|\([^()]*\))(?!\S))?", line)
    return split_fields(line, delimiter)


def normalize_column_name(name: str) -> str:
    return normalize_name(strip_unit(name))


def _create_csv_reader(
    lines: Iterable[str], delimiter: str, *, strict: bool
) -> Iterator[list[str]]:
    if delimiter == WHITESPACE:
        lines = (line.replace("\t", " ").strip() for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
