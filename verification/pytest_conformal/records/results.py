"""The results of a gate session, and the schema of `results.json`.

Wire names are a released format, pinned by tests/records/wire-names.json.
"""

import dataclasses
import hashlib
from collections import defaultdict
from pathlib import Path

from msgspec import Struct, field

from pytest_conformal.errors import InputError
from pytest_conformal.io.files import format_path
from pytest_conformal.records import codec
from pytest_conformal.records.cases import CaseEntry
from pytest_conformal.records.certificate import Certificate
from pytest_conformal.records.files import SerializedRecord
from pytest_conformal.records.schema import SpecVerdict
from pytest_conformal.records.store import format_record_path

RESULTS_FORMAT = 1


class Provenance(Struct, frozen=True):
    command: str = ""
    started: str = ""
    git_commit: str | None = None
    git_dirty: bool | None = None
    root: str = "."  # the base of the spec paths, relative to the reports directory


class SpecEntry(Struct, frozen=True, kw_only=True):
    verdict: SpecVerdict
    coverage_lower_bound: float | None = field(name="shown", default=None)
    record_path: str | None = field(name="record")  # relative to the reports directory
    record_sha256: str | None
    spec_path: str = field(name="path")
    model_sha256: str | None = None
    not_run_ids: tuple[str, ...] = field(name="not_run", default=())
    changes: tuple[str, ...] = ()
    renamed_from: str | None = None


class ComparisonRow(Struct, frozen=True, kw_only=True):
    spec: str
    split: str | None
    output: str | None
    coverage: float | None
    half_width: float | None = None
    median_width: float | None = None
    mean_half_width: float | None = None
    interval_score: float | None = None


class Comparison(Struct, frozen=True, kw_only=True):
    """The coverage cases of specs that share a model."""

    model_sha256: str
    specs: tuple[str, ...]
    rows: tuple[ComparisonRow, ...]


class ResultsFile(Struct, frozen=True, kw_only=True):
    format: int = RESULTS_FORMAT
    verdict: str
    omissions: tuple[str, ...] = ()
    specs: dict[str, SpecEntry]
    comparisons: tuple[Comparison, ...] = ()
    gate_tests: dict[str, str] = field(default_factory=dict)
    provenance: Provenance = field(default_factory=Provenance)
    cases: tuple[CaseEntry, ...]


def read_results(path: Path) -> ResultsFile:
    required_keys = ("verdict", "specs", "cases")
    content = codec.read_versioned_json(path, "a results file", required_keys, RESULTS_FORMAT)
    try:
        return codec.from_builtins(content, ResultsFile)
    except ValueError as error:
        raise InputError(
            f"{format_path(path)} is not a valid results file ({error}). Run the gate again.",
            code="record-unrecognized-file",
        ) from None


@dataclasses.dataclass
class GateSession:
    """The certificates and gate tests of one pytest session, or of one `certify()` call."""

    certificates: list[Certificate] = dataclasses.field(default_factory=list)
    # The outcome of each Python test in the gate, by node id: "pass", "fail" or "not run".
    gate_tests: dict[str, str] = dataclasses.field(default_factory=dict)
    # Reasons other than cases and gate tests that did not run.
    incomplete_reasons: list[str] = dataclasses.field(default_factory=list)
    provenance: Provenance = dataclasses.field(default_factory=Provenance)
    # False if the session crashed, or a gate test did not run although it was selected.
    is_trusted: bool = True

    @property
    def verdict(self) -> str:
        verdicts = {certificate.verdict for certificate in self.certificates}
        outcomes = set(self.gate_tests.values())
        if "rejected" in verdicts or "fail" in outcomes:
            return "rejected"
        has_omissions = self.incomplete_reasons or "incomplete" in verdicts or "not run" in outcomes
        return "certified" if self.certificates and not has_omissions else "incomplete"

    @property
    def omissions(self) -> list[str]:
        """A sentence for every reason why the session is incomplete."""
        sentences = list(self.incomplete_reasons)
        for certificate in self.certificates:
            if not_run_count := len(certificate.not_run_ids):
                counts = f"{not_run_count} of {not_run_count + len(certificate.cases)}"
                sentences.append(f"{certificate.path}: {counts} cases did not run.")
            elif not certificate.cases:
                sentences.append(f"{certificate.path} did not run.")
        if skipped_count := sum(outcome == "not run" for outcome in self.gate_tests.values()):
            test_count = len(self.gate_tests)
            sentences.append(f"{skipped_count} of the gate's {test_count} tests did not run.")
        return sentences

    def get_serialized_record(self, certificate: Certificate) -> SerializedRecord | None:
        """An unreliable session may record a rejection, but never a record that can be served."""
        is_reliable = self.is_trusted and "fail" not in self.gate_tests.values()
        is_recorded = is_reliable or certificate.verdict == "rejected"
        return certificate.serialized_record if is_recorded else None

    def serialize_results(self) -> str:
        certificates = self.certificates
        results = ResultsFile(
            verdict=self.verdict,
            omissions=tuple(self.omissions),
            specs={
                certificate.name: self._build_spec_entry(certificate)
                for certificate in certificates
            },
            comparisons=_build_comparisons(certificates),
            gate_tests=self.gate_tests,
            provenance=self.provenance,
            cases=tuple(
                case.to_entry() for certificate in certificates for case in certificate.cases
            ),
        )
        return codec.format_json(codec.sanitize_json(codec.to_builtins(results))) + "\n"

    def _build_spec_entry(self, certificate: Certificate) -> SpecEntry:
        record = self.get_serialized_record(certificate)
        record_path = format_record_path(certificate.name, certificate.model_sha256 or "")
        return SpecEntry(
            verdict=certificate.verdict,
            coverage_lower_bound=certificate.shown,
            record_path=record_path if record else None,
            record_sha256=hashlib.sha256(record.text.encode()).hexdigest() if record else None,
            spec_path=certificate.path,
            model_sha256=certificate.model_sha256,
            not_run_ids=certificate.not_run_ids,
            changes=certificate.changes,
            renamed_from=certificate.renamed_from,
        )


def _build_comparisons(certificates: list[Certificate]) -> tuple[Comparison, ...]:
    certificates_by_model: dict[str, list[Certificate]] = defaultdict(list)
    for certificate in certificates:
        if certificate.model_sha256 and certificate.coverage_cases:
            certificates_by_model[certificate.model_sha256].append(certificate)
    return tuple(
        Comparison(
            model_sha256=model_sha256,
            specs=tuple(certificate.name for certificate in compared),
            rows=tuple(
                ComparisonRow(
                    spec=case.spec,
                    split=case.split,
                    output=case.output,
                    coverage=metrics.coverage,
                    half_width=metrics.half_width,
                    median_width=metrics.median_width,
                    mean_half_width=metrics.mean_half_width,
                    interval_score=metrics.interval_score,
                )
                for certificate in compared
                for case, metrics in certificate.coverage_cases
            ),
        )
        for model_sha256, compared in certificates_by_model.items()
        if len(compared) > 1
    )
