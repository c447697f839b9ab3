"""The result of a case, as stored in records and `results.json` and rendered in reports."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from msgspec import Struct

from pytest_conformal.records.metrics import CoverageMetrics
from pytest_conformal.records.plots import Plot

Verdict = Literal["pass", "fail", "inconclusive", "error", "waived", "measured"]
REJECTING_VERDICTS = ("fail", "inconclusive", "error")
ERROR_TITLE = "It could not be checked"


@dataclass(frozen=True)
class Diagnostic:
    """The text of a case's result. The report renders it without knowledge of the check."""

    code: str  # stable across releases, unlike the text
    message: str
    title: str = ""  # only for a rejecting case
    hint: str = ""
    warnings: tuple[str, ...] = ()  # displayed next to the spec's verdict
    limitations: tuple[str, ...] = ()  # what a pass does not establish
    plots: tuple[Plot, ...] = ()
    secondary_sentences: tuple[str, ...] = ()  # of `message`; the report's summary omits them


class CaseEntry(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The fields of a case that a record and `results.json` store."""

    id: str
    spec: str
    check: str
    split: str | None
    output: str | None
    line: int
    verdict: Verdict
    code: str | None = None  # absent from records of release 0.3 and older
    message: str
    figures: dict[str, Any]  # the check's metrics, by wire name

    @property
    def name(self) -> str:
        return self.id.partition("::")[2]


class CaseResult(CaseEntry, frozen=True, kw_only=True):
    """A case entry, plus the fields that are not stored."""

    code: str
    diagnostic: Diagnostic
    waiver_reason: str | None = None
    coverage_metrics: CoverageMetrics | None = None  # the typed `figures` of a coverage case
    extra_level_metrics: CoverageMetrics | None = None  # the same, at an extra confidence level

    def to_entry(self) -> CaseEntry:
        return CaseEntry(**{name: getattr(self, name) for name in CaseEntry.__struct_fields__})


def get_coverages(cases: Iterable[CaseEntry]) -> dict[str, float]:
    """Return the observed coverage of each evaluated `coverage` case, by case name."""
    return {
        case.name: case.figures["coverage"]
        for case in cases
        if case.check == "coverage" and "coverage" in case.figures
    }
