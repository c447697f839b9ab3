"""The fast path: parse a block with pyarrow if every line in it is a regular row."""

import re
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import csv

from pytest_conformal.io.tables.parsing import MISSING_NUMBER_TOKENS
from pytest_conformal.io.tables.text.blocks import count_character
from pytest_conformal.io.tables.text.layout import WHITESPACE, TextLayout

_FORTRAN_EXPONENT_TRANSLATION = bytes.maketrans(b"dD", b"eE")
_HASH_LINE = re.compile(r"\n[ \t]*#.*")


def parse_block(
    first_line_number: int,
    text: str,
    layout: TextLayout,
    decimal_mark: str,
    float_indices: list[int],
    string_indices: list[int],
) -> dict[int, Any] | None:
    """Return Arrow arrays by column index, or None if the block must be parsed line by line."""
    if "#" in text and _HASH_LINE.search("\n" + text):
        if '"' in text:  # the line may be inside a quoted field
            return None
        text = "\n".join(
            line
            for line_number, line in enumerate(text.split("\n"), first_line_number)
            if "#" not in line or layout.is_data_row(line, line_number)
        )
    data = original_data = text.encode()
    if layout.delimiter == WHITESPACE:
        data = _normalize_whitespace(data)
    has_quotes = b'"' in data
    if has_quotes and (
        len(data) != len(original_data) or (" " in text and f'{layout.delimiter} "' in text)
    ):
        return None
    float_types = dict.fromkeys(float_indices, pa.float64())
    float_types |= dict.fromkeys(range(len(layout.header), layout.field_count), pa.null())
    string_types = dict.fromkeys(string_indices, pa.dictionary(pa.int32(), pa.string()))
    arrays = _read_csv(data, layout, decimal_mark, float_types | string_types)
    if arrays is None and (translated := data.translate(_FORTRAN_EXPONENT_TRANSLATION)) != data:
        floats = _read_csv(translated, layout, decimal_mark, float_types)
        strings = _read_csv(data, layout, decimal_mark, string_types)
        arrays = None if floats is None or strings is None else floats | strings
    if arrays and has_quotes:  # an unmatched quotation mark merges the following lines
        row_count = len(next(iter(arrays.values())))
        line_count = count_character(data, "\n") + (not data.endswith(b"\n"))
        if count_character(data, '"') % 2 or row_count != line_count:
            return None
    return arrays or None


def _read_csv(
    data: bytes, layout: TextLayout, decimal_mark: str, types_by_index: dict[int, Any]
) -> dict[int, Any] | None:
    column_types = {str(index): arrow_type for index, arrow_type in types_by_index.items()}
    column_names = [str(index) for index in range(layout.field_count)]
    try:
        table = csv.read_csv(
            pa.BufferReader(data),
            csv.ReadOptions(column_names=column_names, block_size=len(data) + 1, use_threads=False),
            csv.ParseOptions(delimiter=layout.delimiter),
            csv.ConvertOptions(
                column_types=column_types,
                include_columns=column_types,
                null_values=MISSING_NUMBER_TOKENS,
                decimal_point=decimal_mark,
            ),
        )
    except pa.ArrowInvalid:
        return None
    columns = {index: table.column(str(index)) for index in types_by_index}
    return {
        index: column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        for index, column in columns.items()
    }


def _normalize_whitespace(data: bytes) -> bytes:
    """Keep one space between fields, and none at either end of a line."""
    characters = np.frombuffer(data.replace(b"\t", b" "), np.uint8)
    whitespace_mask = (characters == ord(" ")) | (characters == ord("\n"))
    keep_mask = characters != ord(" ")
    keep_mask[1:] |= ~whitespace_mask[:-1]
    collapsed: bytes = characters[keep_mask].tobytes()
    return collapsed.replace(b" \n", b"\n").removesuffix(b" ")
