"""The exception that users are meant to read, and helpers that format its message."""

import difflib
from collections.abc import Iterable
from functools import partial
from typing import Any

_MAX_TEXT_LENGTH = 20_000


class InputError(ValueError):
    """A spec, table, model, record or argument is invalid.

    The message gives the location, the invalid value and a hint. `code` is a stable name for the
    kind of fault, such as ``table-missing-column``.
    """

    def __init__(self, message: str, *, code: str) -> None:
        super().__init__(message)
        self.code = code

    def __str__(self) -> str:
        # It may quote names from a file, and a model's exception.
        return escape_unprintable(truncate_text(super().__str__()), keep="\n")

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), code=self.code), self.args


def suggest_name(name: str, valid_names: Iterable[str]) -> str:
    """Return a sentence that offers the closest of `valid_names`, or else lists them."""
    choices = list(dict.fromkeys(valid_names))
    choices_by_casefolded_name = {choice.casefold(): choice for choice in choices}
    if closest := difflib.get_close_matches(name.casefold(), choices_by_casefolded_name, n=1):
        return f"Did you mean '{choices_by_casefolded_name[closest[0]]}'?"
    return f"Choose from: {format_list(choices, max_count=20)}." if choices else ""


def format_list(names: Iterable[str], max_count: int = 5) -> str:
    """Join the first `max_count` names, and count the others."""
    items = list(names)
    suffix = f" and {len(items) - max_count:,} more" if len(items) > max_count else ""
    return ", ".join(items[:max_count]) + suffix


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def truncate_text(text: str) -> str:
    """Keep the beginning and the end of a text that is too long for a report."""
    if (omitted_count := len(text) - _MAX_TEXT_LENGTH) <= 0:
        return text
    half = _MAX_TEXT_LENGTH // 2
    return f"{text[:half]}\n[{omitted_count:,} characters omitted]\n{text[-half:]}"


def escape_unprintable(text: str, keep: str = "") -> str:
    """Escape control characters, so that a name cannot send commands to the terminal."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)
