"""The stream on which long scans draw a progress bar, if any."""

from typing import TextIO

_stream: TextIO | None = None


def set_progress_stream(stream: TextIO | None) -> None:
    global _stream
    _stream = stream


def get_progress_stream() -> TextIO | None:
    return _stream
