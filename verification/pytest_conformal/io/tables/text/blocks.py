"""Decompress and decode a UTF-8 text file in blocks that end at row boundaries."""

import bz2
import gzip
import io
import lzma
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, nullcontext
from typing import Any, NamedTuple, TextIO

import numpy as np

from pytest_conformal.errors import InputError
from pytest_conformal.io.files import format_path, read_file_prefix, translate_read_errors
from pytest_conformal.io.remote import TablePath

_MAX_LINE_LENGTH = 4_000_000  # characters
_BLOCK_SIZE = 3 << 20
_FIRST_BLOCK_SIZE = 1 << 18
_SEGMENT_SIZE = 16 << 20
_HEADER_SCAN_LINE_COUNT = 100
_OPENERS_BY_SIGNATURE: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}


class TextSpan(NamedTuple):
    """Consecutive lines of a file."""

    line_number: int = 1
    start: int = 0  # in bytes
    stop: int | None = None


class TextFile:
    def __init__(self, path: TablePath, header_only: bool = False) -> None:
        """Count the lines of `path`. With `header_only`, stop once the header is covered."""
        self.path, self.location, self.max_line_count = path, format_path(path), 1
        self._decompress = _select_decompressor(path)
        self.spans, line_size, quote_count = [TextSpan()], 0, 0
        is_seekable = self._decompress is nullcontext
        with translate_read_errors(path, "text"), self._open_file() as file:
            while chunk := file.read(_BLOCK_SIZE) + file.readline(_BLOCK_SIZE):
                line_count = count_character(chunk, "\n") or count_character(chunk, "\r")
                self.max_line_count += line_count
                line_size = 0 if line_count else line_size + len(chunk)
                if line_size > 4 * _MAX_LINE_LENGTH:
                    break  # `iter_blocks` raises for this line
                if b"\r" in chunk and b"\n" in chunk:  # line endings may be mixed
                    self.max_line_count += chunk.count(b"\r") - chunk.count(b"\r\n")
                quote_count += count_character(chunk, '"') if b'"' in chunk else 0
                is_row_end = chunk.endswith(b"\n") and not quote_count % 2
                span, offset = self.spans[-1], file.tell()
                if is_seekable and is_row_end and offset - span.start >= _SEGMENT_SIZE:
                    self.spans[-1:] = (
                        span._replace(stop=offset),
                        TextSpan(self.max_line_count, offset),
                    )
                if header_only and self.max_line_count > _HEADER_SCAN_LINE_COUNT:
                    break

    def read_first_block(self) -> str:
        """Return the first block, which is small and contains the header."""
        with closing(self.iter_blocks(self.spans[0])) as blocks:
            return next(blocks, (1, ""))[1]

    def iter_blocks(self, span: TextSpan) -> Generator[tuple[int, str]]:
        """Yield the first line number and the text of each block."""
        line_number, size = span.line_number, _BLOCK_SIZE if span.start else _FIRST_BLOCK_SIZE
        with (
            translate_read_errors(self.path, "text"),
            self._open_file() as stream,
            io.TextIOWrapper(_SpanReader(stream, span), encoding="utf-8") as file,
        ):
            while text := self._decode_block(file, line_number, size):
                if (nul_index := text.find("\0")) >= 0:
                    line_number += text.count("\n", 0, nul_index)
                    raise InputError(
                        f"{self.location}:{line_number}: this line contains NUL bytes, so the "
                        "file is corrupt or in an unsupported format. Save it as CSV or Parquet, "
                        "or copy it again.",
                        code="table-binary-data",
                    )
                yield line_number, text.removeprefix("\ufeff")
                line_number += (line_count := count_character(text.encode(), "\n"))
                size = min(max(_BLOCK_SIZE, len(text) * 1000 // (line_count + 1)), _MAX_LINE_LENGTH)

    @contextmanager
    def _open_file(self) -> Iterator[Any]:
        with self.path.open("rb") as file, self._decompress(file) as stream:
            yield stream

    def _decode_block(self, file: TextIO, line_number: int, size: int) -> str:
        try:
            return self._read_complete_rows(file, line_number, size)
        except UnicodeDecodeError as error:
            # error.object is the decoder's last input, which ends at the buffer's position.
            offset = file.buffer.tell() - len(error.object) + error.start
            raise InputError(
                f"{self.location}:{self._find_line_number(offset)}: byte "
                f"{error.object[error.start]:#04x} is not valid UTF-8. "
                "Save the file as CSV UTF-8, or as Parquet.",
                code="table-invalid-encoding",
            ) from error

    def _find_line_number(self, offset: int) -> int:
        """Return the line that contains the byte at `offset`. LF, CR and CRLF each end a line."""
        line_number, last_byte = 1, b""
        with self._open_file() as file:
            while chunk := file.read(min(_BLOCK_SIZE, offset - file.tell())):
                line_number += count_character(chunk, "\n") + count_character(chunk, "\r")
                line_number -= (last_byte + chunk).count(b"\r\n")
                last_byte = chunk[-1:]
        return line_number

    def _read_complete_rows(self, file: TextIO, line_number: int, size: int) -> str:
        text = file.read(size)
        parts, quote_count = [text], count_character(text.encode(), '"') if '"' in text else 0
        extra_length, partial_line_length = 0, len(text) - text.rfind("\n") - 1
        while line := file.readline(_MAX_LINE_LENGTH + 1):
            if partial_line_length + len(line) - line.endswith("\n") > _MAX_LINE_LENGTH:
                line_number += sum(part.count("\n") for part in parts)
                raise InputError(
                    f"{self.location}:{line_number}: this line is longer than "
                    f"{_MAX_LINE_LENGTH:,} characters. Write one row per line, and save large "
                    "arrays as Parquet or HDF5.",
                    code="table-line-too-long",
                )
            parts.append(line)
            quote_count += line.count('"')
            extra_length, partial_line_length = extra_length + len(line), 0
            # Header detection needs the following rows, and a quoted field may span lines.
            needs_rows = line_number == 1 and len(parts) < 5
            is_inside_quotes = quote_count % 2 and extra_length < _FIRST_BLOCK_SIZE
            if not needs_rows and not is_inside_quotes:
                break
        return "".join(parts)


class _SpanReader(io.BufferedIOBase):
    """The part of a binary stream's interface that `TextIOWrapper` uses."""

    name = ""

    def __init__(self, stream: Any, span: TextSpan) -> None:
        self._stream, self._stop = stream, span.stop
        stream.seek(span.start)

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return int(self._stream.tell())

    def read1(self, size: int = -1) -> bytes:
        return bytes(
            self._stream.read(size if self._stop is None else min(size, self._stop - self.tell()))
        )


def count_character(data: bytes, character: str) -> int:
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord(character)))


def _select_decompressor(path: TablePath) -> Callable[..., Any]:
    prefix = read_file_prefix(path)
    for signature, opener in _OPENERS_BY_SIGNATURE.items():
        if prefix.startswith(signature):
            return opener
    return nullcontext
