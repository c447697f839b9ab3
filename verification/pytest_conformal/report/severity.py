"""Orders the failing cases of one check, so that a summary can quote the worst."""

from collections.abc import Callable
from typing import Any

from pytest_conformal.records.cases import CaseResult

type Figures = dict[str, Any]


def _compute_ratio(value: float | None, limit: float | None) -> float:
    return value / limit if value and limit else value or 0


def _compute_width_excess(figures: Figures) -> float:
    if limit := figures["max_half_width"]:
        widest_bin = figures["widest_bin"]
        half_width = widest_bin["half_width"] if widest_bin else figures["mean_half_width"]
        return _compute_ratio(half_width, limit)
    return _compute_ratio(figures["mean_error"], figures["constant_mean_error"])


def _compute_coverage_deviation(figures: Figures) -> float:
    violation = figures.get("crossed")
    if violation == "bin":
        deviations = (
            max(entry["band"][0] - coverage, coverage - entry["band"][1])
            for entry in figures["bins"]
            if entry["is_stray"] and entry["band"]
            for coverage in [entry["covered"] / entry["total"]]
        )
        return max(deviations, default=0)
    subset = {"slice": "worst_slice", "cell": "low_region"}.get(violation or "")
    coverage: float = (figures[subset] if subset else figures)["coverage"]
    return coverage if violation == "high" else -coverage


_SEVERITY_FUNCTIONS: dict[str, Callable[[Figures], float]] = {
    "coverage": _compute_coverage_deviation,
    "demonstrate": _compute_coverage_deviation,
    "slices": lambda figures: -figures["worst_slice"]["coverage"],
    "width": _compute_width_excess,
    "overlap": lambda figures: _compute_ratio(figures["shared_rows"], figures["examined"]),
    "independence": lambda figures: figures["serial_correlation"],
    "guard": lambda figures: -figures.get("served_share", 0),
    "robustness": lambda figures: figures["change"],
    "closed_loop": lambda figures: _compute_ratio(figures["difference"], figures["tolerance"]),
    "regression": lambda figures: figures.get("widening") or 0,
}


def compute_severity(case: CaseResult) -> float:
    """Return a number that is larger for the worse of two cases with the same title."""
    function = _SEVERITY_FUNCTIONS.get(case.check)
    return function(case.figures) if function and case.figures else 0
