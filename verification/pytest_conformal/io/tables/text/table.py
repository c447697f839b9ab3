"""Read a text table in batches."""

from collections.abc import Collection, Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from pytest_conformal.arrays import Axis
from pytest_conformal.categories import parse_seconds
from pytest_conformal.errors import InputError
from pytest_conformal.io.remote import TablePath
from pytest_conformal.io.tables.arrow import convert_array
from pytest_conformal.io.tables.batch import (
    Batch,
    Categorical,
    Segment,
    TableSource,
    compute_batch_size,
)
from pytest_conformal.io.tables.columns import ColumnRequest, ColumnSelection
from pytest_conformal.io.tables.parsing import detect_decimal_mark, is_truncated_number, parse_float
from pytest_conformal.io.tables.text import arrow_parser
from pytest_conformal.io.tables.text.blocks import TextFile, TextSpan
from pytest_conformal.io.tables.text.header import detect_layout, parse_units_row
from pytest_conformal.io.tables.text.layout import is_blank, split_fields
from pytest_conformal.io.tables.typed_columns import Column, build_batch

type _ParsedRows = tuple[int, dict[int, Column]]  # the row count, and the columns by index


class TextTable(TableSource):
    def __init__(self, path: TablePath, request: ColumnRequest) -> None:
        self._file = file = TextFile(path)
        first_block = file.read_first_block()
        self._layout = layout = detect_layout(file.location, first_block, request)
        header, location = layout.header, f"{file.location}:{layout.header_line_number}"
        request.require_dimension_columns(header, location)
        numeric_indices = request.resolve_columns(header, location, lambda _: False).numeric_indices
        first_row_line = layout.first_row_line_number
        line_numbers = [first_row_line, *(span.line_number for span in file.spans[1:])]
        line_counts = np.diff([*line_numbers, file.max_line_count + 1]).tolist()
        segments = map(Segment, line_counts, file.spans, strict=True)
        self.segments = list(segments) if first_row_line else []

        line_number, body = self._strip_header(1, first_block if self.max_row_count else "")
        may_have_decimal_commas = ('"' if layout.delimiter == "," else ",") in body
        sample_size = None if may_have_decimal_commas or request.numeric_or_categorical else 1
        sample = [fields for _, fields in islice(layout.iter_rows(line_number, body), sample_size)]
        self._decimal_mark = (
            detect_decimal_mark(sample, numeric_indices) if may_have_decimal_commas else "."
        )

        def is_numeric(index: int) -> bool:
            return all(parse_float(row[index], self._decimal_mark) is not None for row in sample)

        selection = request.resolve_columns(header, location, is_numeric)
        self._selection = selection.with_units(parse_units_row(layout, first_block).__getitem__)
        time_indices = [
            index
            for index in numeric_indices
            if sample and parse_seconds(sample[0][index]) is not None
        ]
        self._string_indices = [*selection.categorical.values(), *time_indices]
        self._float_indices = [
            index for index in selection.numeric_indices if index not in self._string_indices
        ]
        self._batch_size = compute_batch_size(selection.stack_sizes)

    def get_axes(self, name: str) -> tuple[Axis, ...]:
        return self._selection.get_axes(name)

    def read_segment(
        self, segment: Segment, names: Collection[str] | None = None
    ) -> Iterator[Batch]:
        # Arrow cannot count the rows without parsing a column.
        selection, span = self._selection.select_names(names), segment.position
        selection = selection if selection.indices else self._selection
        for line_number, text in self._iter_body_blocks(span):
            row_offset = 0
            batches = self._parse_with_arrow(line_number, text, selection)
            for row_count, columns in batches or self._parse_by_line(line_number, text, selection):
                locate_row = partial(self._locate_row, span, line_number, row_offset)
                yield build_batch(row_count, columns, selection, locate_row, self._decimal_mark)
                row_offset += row_count
            if not text.endswith("\n"):
                self._raise_if_truncated(line_number, text)

    def _iter_body_blocks(self, span: TextSpan) -> Iterator[tuple[int, str]]:
        return (self._strip_header(*block) for block in self._file.iter_blocks(span))

    def _strip_header(self, line_number: int, text: str) -> tuple[int, str]:
        skipped_line_count = max(0, self._layout.first_row_line_number - line_number)
        return line_number + skipped_line_count, text.split("\n", skipped_line_count)[-1]

    def _parse_with_arrow(
        self, line_number: int, text: str, selection: ColumnSelection
    ) -> list[_ParsedRows]:
        """Return an empty list if the block must be parsed line by line."""
        indices = set(selection.indices)
        arrays = arrow_parser.parse_block(
            line_number,
            text,
            self._layout,
            self._decimal_mark,
            [index for index in self._float_indices if index in indices],
            [index for index in self._string_indices if index in indices],
        )
        if not arrays:
            return []
        batches = []
        block_row_count = len(next(iter(arrays.values())))
        for start in range(0, block_row_count, self._batch_size):
            row_count = min(self._batch_size, block_row_count - start)
            columns = {
                index: _convert_fields(array.slice(start, row_count))
                for index, array in arrays.items()
            }
            if _has_possibly_blank_rows(row_count, columns):
                return []
            batches.append((row_count, columns))
        return batches

    def _parse_by_line(
        self, line_number: int, text: str, selection: ColumnSelection
    ) -> Iterator[_ParsedRows]:
        numbered_rows = self._layout.iter_rows(line_number, text)
        while rows := [fields for _, fields in islice(numbered_rows, self._batch_size)]:
            columns: dict[int, Column] = {
                index: Categorical.from_strings([row[index] for row in rows])
                for index in selection.indices
            }
            yield len(rows), columns

    def _locate_row(
        self, span: TextSpan, block_line_number: int, row_offset: int, index: int
    ) -> str:
        """Read the block again, so that a batch retains neither its text nor its line numbers."""
        blocks = self._iter_body_blocks(span)
        text = next(text for line_number, text in blocks if line_number == block_line_number)
        rows = self._layout.iter_rows(block_line_number, text)
        line_number, _ = next(islice(rows, row_offset + int(index), None))
        return f"{self._file.location}:{line_number}"

    def _raise_if_truncated(self, line_number: int, text: str) -> None:
        """A file without a final line feed may be truncated inside a number."""
        layout, field_count = self._layout, self._layout.field_count
        lines = text.rsplit("\n", 100)[-100:]
        *previous_rows, last_row = (split_fields(line, layout.delimiter) for line in lines)
        previous_fields = [row[-1] for row in previous_rows if len(row) == field_count]
        is_requested = len(last_row) == field_count and field_count - 1 in self._float_indices
        if is_requested and is_truncated_number(last_row[-1], previous_fields):
            line_number += text.count("\n")
            raise InputError(
                f"{layout.location}:{line_number}: the file ends in '{last_row[-1]}', which is "
                "shorter than the numbers above it. If the file is truncated, write it again; "
                "otherwise add a final newline.",
                code="table-truncated",
            )


def _convert_fields(array: Any) -> Column:
    column = convert_array(array)
    if isinstance(column, Categorical):
        return Categorical.from_strings(column.names, column.codes)
    return column


def _has_possibly_blank_rows(row_count: int, columns: dict[int, Column]) -> bool:
    blank_mask = np.ones(row_count, np.bool_)
    for column in columns.values():
        if isinstance(column, Categorical):  # a field of a blank line or of a horizontal rule
            name_mask = np.array(
                [not name[:1].isalnum() and bool(is_blank(f"---{name}")) for name in column.names]
            )
            blank_mask &= name_mask[column.codes]
        else:
            blank_mask &= np.isnan(column.to_floats())
        if not blank_mask.any():
            return False
    return True


open_table = TextTable


def read_column_names(path: TablePath, request: ColumnRequest) -> list[str]:
    file = TextFile(path, header_only=True)
    return detect_layout(file.location, file.read_first_block(), request).header
