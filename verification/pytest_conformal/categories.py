"""Canonical names for group ids and categories, so that equivalent spellings compare equal."""

import re
from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Literal

type TimeType = Literal["date", "duration"]

BOOLEAN_VALUES = {"true": 1.0, "false": 0.0}  # as the booleans of typed formats are read

_INTEGER = re.compile(r"([-+]?\d+)(\.0*)?", re.A)
_DECIMAL = re.compile(r"[-+]?(\d+\.\d*|\.\d+)([eE][-+]?\d+)?|[-+]?\d+[eE][-+]\d+", re.A)
_TIMESTAMP = re.compile(
    r"(\d{4}([-/])\d\d\2\d\d)(?:[T ](\d\d:\d\d(?::\d\d)?)(?:(?<=:\d\d:\d\d)\.(\d{1,9}))?"
    r" ?(?:Z|UTC|([-+]\d\d(?::?\d\d)?))?)?",
    re.A,
)
# The format in which pandas and Python write a duration, or a time of day.
_DURATION = re.compile(
    r"(?=.)(?:(-?\d+) days?,? ?\+?)?(?:(\d\d?):([0-5]\d):([0-5]\d)(?:\.(\d{1,9}))?)?", re.A
)
# A line that `canonicalize` may change. `_TIMESTAMP` is first, since it refers to its second group.
_NONCANONICAL_LINE = re.compile(
    rf"\n(?=[-+.\dtfTF])(?!\d+\n)(?:{_TIMESTAMP.pattern}|{_DURATION.pattern}|{_INTEGER.pattern}"
    rf"|{_DECIMAL.pattern}|(?i:{'|'.join(BOOLEAN_VALUES)}))(?=\n)",
    re.A,
)
_EPOCH = datetime(1970, 1, 1)
_SECOND = 10**9  # times are integer nanoseconds, which are exact
_DAY = 86_400 * _SECOND


def canonicalize(value: object) -> str:
    """Give `7`, `7.0` and 7 one name, and likewise each time. Other text, even `007`, is kept."""
    text = str(value).strip()
    if integer_match := _INTEGER.fullmatch(text):
        return integer_match[1]
    if _DECIMAL.fullmatch(text):
        return repr(float(text) + 0.0).removesuffix(".0")
    if (timestamp := _parse_timestamp(text)) is not None:
        return _format_timestamp(timestamp)
    if (duration := _parse_duration(text)) is not None:
        return format_duration(duration) if "day" in text else re.sub(r"\.0*$", "", text)
    return text.lower() if text.lower() in BOOLEAN_VALUES else text


def canonicalize_names(names: Iterable[str]) -> list[str]:
    """Apply `canonicalize` to each name. One search of all names finds those that need it."""
    stripped = list(map(str.strip, names))
    text = "\n".join(["", *stripped, ""])
    if text.count("\n") != len(stripped) + 1:  # a name has several lines
        return list(map(canonicalize, stripped))
    text, match_count = _NONCANONICAL_LINE.subn(lambda match: f"\n{canonicalize(match[0])}", text)
    return text.split("\n")[1:-1] if match_count else stripped


def parse_seconds(text: str) -> float | None:
    """Parse a timestamp as seconds since 1970, or a duration as seconds. No zone means UTC."""
    if (timestamp := _parse_timestamp(text.strip())) is not None:
        return timestamp // _SECOND + timestamp % _SECOND / _SECOND
    duration = _parse_duration(text.strip())
    return None if duration is None else duration / _SECOND


def get_time_type(text: str) -> TimeType | None:
    if _parse_timestamp(text.strip()) is not None:
        return "date"
    return None if _parse_duration(text.strip()) is None else "duration"


def format_duration(nanoseconds: int) -> str:
    """Format as seconds, except that a category such as `30 days` keeps its name."""
    if nanoseconds and not nanoseconds % _DAY:
        return f"{nanoseconds // _DAY} days"
    return canonicalize(nanoseconds / _SECOND)


def parse_number(name: str) -> float:
    """Return the number that `name` spells, or NaN."""
    try:
        return float(name)
    except ValueError:
        return float("nan")


def parse_category_value(name: str) -> float:
    """Return the value that this category has when its column is read as numbers, or NaN."""
    seconds = parse_seconds(name)
    return BOOLEAN_VALUES.get(name, parse_number(name)) if seconds is None else seconds


def get_natural_sort_key(name: str) -> tuple[bool, float, str]:
    """Sort numbers by value, before other text."""
    number = parse_number(name)
    return (number != number, number if number == number else 0.0, name)


def _parse_timestamp(text: str) -> int | None:
    if not (match := _TIMESTAMP.fullmatch(text)):
        return None
    date, _, time, fraction, zone = match.groups("")
    try:
        local = datetime.fromisoformat(f"{date.replace('/', '-')}T{time or '00'}{zone}")
        utc = local.replace(tzinfo=None) - (local.utcoffset() or timedelta())
    except ValueError, OverflowError:
        return None
    return (utc - _EPOCH) // timedelta(seconds=1) * _SECOND + int(fraction.ljust(9, "0"))


def _format_timestamp(nanoseconds: int) -> str:
    seconds, fraction = divmod(nanoseconds, _SECOND)
    name = (_EPOCH + timedelta(seconds=seconds)).isoformat()
    return f"{name}.{fraction:09}".rstrip("0") if fraction else name.removesuffix("T00:00:00")


def _parse_duration(text: str) -> int | None:
    if not (match := _DURATION.fullmatch(text)):
        return None
    *integer_fields, fraction = match.groups("0")
    days, hours, minutes, seconds = map(int, integer_fields)
    seconds += (hours * 60 + minutes) * 60
    return days * _DAY + seconds * _SECOND + int(fraction.ljust(9, "0"))
