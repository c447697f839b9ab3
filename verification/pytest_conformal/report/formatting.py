"""Number and verdict formatting that the terminal, HTML and Markdown reports share."""

import math
from collections.abc import Iterable

from pytest_conformal.errors import format_count
from pytest_conformal.records.metrics import CoverageMetrics

MISSING = "–"  # for a value that is not applicable or not finite
VERDICT_SYMBOLS = {  # in order of decreasing severity
    "rejected": "✗",
    "incomplete": "…",
    "certified": "✓",
    "no-interval": "○",
    "error": "!",
    "fail": "✗",
    "inconclusive": "?",
    "waived": "⚑",
    "pass": "✓",
    "measured": "○",
}
VERDICT_ORDER = {verdict: index for index, verdict in enumerate(VERDICT_SYMBOLS)}


def format_verdict(verdict: str) -> str:
    """Return a symbol and a label, so that no information depends on colour."""
    label = verdict.replace("-", " ")
    return f"{VERDICT_SYMBOLS[verdict]} {label}".replace(" ", "\N{NO-BREAK SPACE}")


def format_number(value: float | None, digit_count: int = 3) -> str:
    if value is None or not math.isfinite(value):
        return MISSING
    if 10**digit_count - 0.5 <= abs(value) < 1e6:
        return f"{value:,.0f}"
    return f"{value + 0:.{digit_count}g}"


def format_lower_bound(bound: float, required_coverage: float = 0) -> str:
    """Round down, but not below a `required_coverage` that `bound` reaches."""
    digit_count = max(2, math.ceil(-math.log10(max(1 - bound, 1e-9))))
    while (
        digit_count < 9
        and math.floor(bound * 10**digit_count) / 10**digit_count < required_coverage <= bound
    ):
        digit_count += 1
    return f"{math.floor(bound * 10**digit_count) / 10**digit_count:.{digit_count}f}"


def format_coverage(metrics: CoverageMetrics) -> str:
    """Use enough digits that a coverage outside the acceptance region differs from its bound."""
    lower, upper = metrics.acceptance_region or (0, 1)
    distance = max(lower - metrics.coverage, metrics.coverage - upper)
    digit_count = min(8, max(3, math.ceil(-math.log10(distance)))) if distance > 0 else 3
    return f"{metrics.coverage:.{digit_count}f}"


def format_range(fractions: Iterable[float]) -> str:
    values = list(fractions)
    return " to ".join(dict.fromkeys([f"{min(values):.3f}", f"{max(values):.3f}"]))


def format_sample_size(row_count: int, group_count: int | None) -> str:
    groups = f" in {format_count(group_count, 'group')}" if group_count else ""
    return format_count(row_count, "row") + groups


def format_time(iso_time: str) -> str:
    return iso_time.replace("T", " ").replace("+00:00", " UTC")


def replace_unprintable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)
