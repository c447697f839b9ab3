"""The interface of a check: the cases that it declares and the results that it returns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Protocol

import msgspec

from pytest_conformal.records.cases import Diagnostic, Verdict
from pytest_conformal.records.schema import History
from pytest_conformal.scan.results import ScanResults
from pytest_conformal.spec.document import KeyPath
from pytest_conformal.spec.schema import Spec


@dataclass(frozen=True)
class Case:
    """One check, applied to one split and output. Each case is a pytest item."""

    check: str
    key: KeyPath  # the spec key that declares the case
    split: str = ""
    output: str = ""
    extra_level: Fraction | None = None  # None at the spec's first confidence level

    @property
    def name(self) -> str:
        level = str(float(self.extra_level)) if self.extra_level else ""
        parameters = "-".join(filter(None, [self.split, self.output, level]))
        return f"{self.check}[{parameters}]" if parameters else self.check


@dataclass(frozen=True)
class CheckResult:
    verdict: Verdict
    diagnostic: Diagnostic  # the runner clears `title` and `hint` unless the verdict rejects
    metrics: msgspec.Struct  # serialized as the case's `figures`


class Check(Protocol):
    """The functions that every check module defines."""

    def declare_cases(self, spec: Spec, history: History) -> Iterator[Case]:
        """Yield the cases without reading any table, so that pytest can collect them."""

    def evaluate_cases(self, cases: Sequence[Case], results: ScanResults) -> Iterator[CheckResult]:
        """Yield one result for each case, in order. One call lets the cases share computation."""
