"""The result of the gate for one spec."""

import json
import math
from collections.abc import Sequence
from copy import replace
from dataclasses import dataclass, field
from functools import cached_property

from pytest_conformal.errors import InputError
from pytest_conformal.records.approval_schema import Approval
from pytest_conformal.records.cases import ERROR_TITLE, REJECTING_VERDICTS, CaseResult, Diagnostic
from pytest_conformal.records.files import SerializedRecord, serialize_record
from pytest_conformal.records.metrics import CoverageMetrics
from pytest_conformal.records.plots import ExampleRow, Plot
from pytest_conformal.records.schema import RecordData, SpecVerdict
from pytest_conformal.serving.record import Record


@dataclass(frozen=True)
class Certificate:
    """The result of `certify`.

    Attributes
    ----------
    name : str
        The spec's name.
    cases : tuple of CaseResult
        The cases that ran, in declaration order. Each has `name`, `verdict`, `code`, `message`
        and `figures`.
    model_sha256 : str or None
        The model's hash, or None if an error occurred before it was computed.
    changes : tuple of str
        The differences from the approved record.
    approval : Approval or None
        The `time`, `reviewer` and `reason` of the approved record that the spec was compared with.

    Examples
    --------
    >>> import numpy as np
    >>> from pytest_conformal import certify
    >>> rng = np.random.default_rng(0)
    >>> def make_table():
    ...     predictions = rng.normal(scale=20, size=2000)
    ...     return {"y": predictions + rng.normal(size=2000), "y_pred": predictions}
    >>> certificate = certify({
    ...     "model": {"sha256": "ab" * 32},
    ...     "outputs": ["y"],
    ...     "calibration": {"data": make_table()},
    ...     "splits": {"test": {"data": make_table(), "coverage": "exchangeable"}},
    ... })
    >>> certificate.verdict
    'certified'
    >>> 0.85 < certificate.shown < certificate.metrics["test/y/coverage"]
    True
    >>> certificate.record.outputs
    ('y',)
    """

    name: str
    path: str  # the spec's path, which is the prefix of its case ids
    cases: tuple[CaseResult, ...] = ()
    blocked_ids: tuple[str, ...] = ()  # cases that could not run after an `error` case
    not_run_ids: tuple[str, ...] = ()  # cases that were deselected or skipped
    use: str | None = None
    model_sha256: str | None = None
    record_data: RecordData | None = None  # None if an error prevented the record
    plots: tuple[Plot, ...] = ()
    examples: dict[str, tuple[ExampleRow, ...]] = field(default_factory=dict)  # by output
    # By split, then by output.
    coverage_upper_bounds: dict[str, dict[str, float]] = field(default_factory=dict)
    approved_coverages: dict[str, float] = field(default_factory=dict)  # by case name
    approved_model_sha256: str | None = None
    approval: Approval | None = None
    changes: tuple[str, ...] = ()
    renamed_from: str | None = None  # the name in the approved record, if it differs

    @classmethod
    def from_error(
        cls, name: str, path: str, case_ids: Sequence[str], error: InputError
    ) -> Certificate:
        """Report `error` as the first of `case_ids`, and mark the others as blocked."""
        error_case = CaseResult(
            id=case_ids[0],
            spec=name,
            check="spec",
            split=None,
            output=None,
            line=1,
            verdict="error",
            code=error.code,
            message=str(error),
            figures={},
            diagnostic=Diagnostic(error.code, str(error), ERROR_TITLE),
        )
        return cls(name, path, (error_case,), blocked_ids=tuple(case_ids[1:]))

    @cached_property
    def verdict(self) -> SpecVerdict:
        """One of "certified", "rejected", "no-interval" and "incomplete"."""
        if any(case.verdict in REJECTING_VERDICTS for case in self.cases):
            return "rejected"
        if self.not_run_ids or self.blocked_ids or not self.cases or not self.record_data:
            return "incomplete"
        return "no-interval" if self.record_data.no_interval else "certified"

    @cached_property
    def shown(self) -> float | None:
        """The minimum over all claims of the 95% lower confidence bound on coverage.

        None if the spec has no claim.
        """
        lower_bounds = (
            metrics.coverage_lower_bound
            for _, metrics in self.coverage_cases
            if metrics.required_coverage is not None
        )
        return min(lower_bounds, default=None)

    @cached_property
    def coverage_cases(self) -> list[tuple[CaseResult, CoverageMetrics]]:
        """Every evaluated `coverage` case at the first confidence level, with its metrics."""
        return [(case, case.coverage_metrics) for case in self.cases if case.coverage_metrics]

    @cached_property
    def extra_level_cases(self) -> list[tuple[CaseResult, CoverageMetrics]]:
        """The same at the other confidence levels."""
        return [(case, metrics) for case in self.cases if (metrics := case.extra_level_metrics)]

    @property
    def metrics(self) -> dict[str, float]:
        """A flat mapping of finite numbers, for an experiment tracker.

        The keys are `certified`, `shown`, `<output>/half_width` and `<split>/<output>/<metric>`.
        An extra confidence level has `<split>/<output>/<level>/<metric>`.
        """
        values = {"certified": float(self.verdict == "certified"), "shown": self.shown}
        for name, output in self.record_data.outputs.items() if self.record_data else ():
            values[f"{name}/half_width"] = output.half_width
        for case, metrics in [*self.coverage_cases, *self.extra_level_cases]:
            prefix = f"{case.split}/{case.output}"
            prefix += f"/{metrics.confidence}" if case.extra_level_metrics else ""
            values |= {
                f"{prefix}/coverage": metrics.coverage,
                f"{prefix}/miss_rate_below": metrics.miss_rate_below,
                f"{prefix}/miss_rate_above": metrics.miss_rate_above,
                f"{prefix}/lower_bound": metrics.coverage_lower_bound,
                f"{prefix}/mean_half_width": metrics.mean_half_width,
                f"{prefix}/interval_score": metrics.interval_score,
                f"{prefix}/whole_coverage": metrics.simultaneous_coverage,
            }
        return {
            key: float(value)
            for key, value in values.items()
            if value is not None and math.isfinite(value)
        }

    @cached_property
    def serialized_record(self) -> SerializedRecord | None:
        """The content of the record's files. None unless every case ran without an error."""
        is_complete = not self.not_run_ids and all(case.verdict != "error" for case in self.cases)
        return serialize_record(self.record_data) if self.record_data and is_complete else None

    @cached_property
    def record(self) -> Record:
        """The `Record` that serves the intervals.

        Raises
        ------
        InputError
            If `verdict` is "rejected" or "incomplete".
        """
        is_servable = self.verdict in ("certified", "no-interval")
        if not (self.record_data and self.serialized_record and is_servable):
            messages = (case.message for case in self.cases if case.verdict in REJECTING_VERDICTS)
            reason = next(messages, "")
            raise InputError(
                f"{self.name} is {self.verdict}, so nothing is served. {reason}".strip(),
                code="record-not-certified",
            )
        return Record(self.record_data, json.loads(self.serialized_record.text))

    def select_cases(self, case_ids: set[str]) -> Certificate:
        """Return a copy in which only `case_ids` ran. An `error` case is always retained."""
        selected = tuple(
            case for case in self.cases if case.id in case_ids or case.verdict == "error"
        )
        reported_ids = case_ids | {case.id for case in selected}
        all_ids = dict.fromkeys([*(case.id for case in self.cases), *self.blocked_ids])
        not_run_ids = tuple(case_id for case_id in all_ids if case_id not in reported_ids)
        return replace(self, cases=selected, not_run_ids=not_run_ids)
