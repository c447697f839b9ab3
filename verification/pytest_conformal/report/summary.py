"""Text that every format shares: verdicts, rejection reasons, warnings and limitations."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath

from pytest_conformal.errors import format_count, format_list
from pytest_conformal.records.cases import ERROR_TITLE, REJECTING_VERDICTS, CaseResult
from pytest_conformal.records.certificate import Certificate
from pytest_conformal.records.results import GateSession
from pytest_conformal.records.schema import RecordData
from pytest_conformal.report.formatting import VERDICT_ORDER, format_lower_bound, format_range
from pytest_conformal.report.severity import compute_severity

GENERAL_LIMITATIONS = (
    "Coverage is marginal: an average over inputs distributed like the tested ones. It is no "
    "guarantee for a single input, for other input regions, or for a retrained model. Labels are "
    "treated as ground truth, so errors of the code that produced them are not counted."
)
UNAPPROVED_NOTICE = "There is no approved record, so no change or regression could be detected."
_DEFAULT_TITLES = {"error": ERROR_TITLE, "inconclusive": "The sample is too small"}


@dataclass(frozen=True)
class RejectionReason:
    """The rejecting cases that share a title. The first is the worst, and supplies the text."""

    title: str
    cases: list[CaseResult]

    @property
    def message(self) -> str:
        first, *others = self.cases
        message = first.diagnostic.message
        for sentence in first.diagnostic.secondary_sentences:
            message = message.replace(f" {sentence}", "")
        if not others:
            return message
        subjects = dict.fromkeys(map(_describe_subject, others))
        return f"{message} Other cases with this result: {format_list(subjects, max_count=3)}."

    @property
    def hint(self) -> str:
        return self.cases[0].diagnostic.hint


@dataclass(frozen=True)
class ModelSummary:
    """One model, with the certificates of the specs that calibrate it."""

    name: str
    sha256: str | None
    certificates: list[Certificate]


def _describe_subject(case: CaseResult) -> str:
    """Return what `case` tests, such as "Q_e on test"."""
    subject = " on ".join(filter(None, [case.output, case.split])) or case.name
    metrics = case.extra_level_metrics
    return f"{subject} at confidence {metrics.confidence:g}" if metrics else subject


def group_by_model(certificates: Iterable[Certificate]) -> list[ModelSummary]:
    """Sort by the severity of the verdict, then put specs with changes or waivers first."""

    def get_sort_key(certificate: Certificate) -> tuple[int, bool, str]:
        return VERDICT_ORDER[certificate.verdict], not needs_review(certificate), certificate.name

    by_model: dict[str, list[Certificate]] = {}
    for certificate in sorted(certificates, key=get_sort_key):
        by_model.setdefault(certificate.model_sha256 or certificate.path, []).append(certificate)
    return [
        ModelSummary(_get_model_name(members), members[0].model_sha256, members)
        for members in by_model.values()
    ]


def _get_model_name(certificates: list[Certificate]) -> str:
    records = filter(None, (certificate.record_data for certificate in certificates))
    if not (files := [file for record in records for file in record.model.files]):
        return certificates[0].name
    # Most files are named model.onnx, so the directory is what distinguishes them.
    parts = PurePosixPath(files[0]).parts[-2:]
    return "/".join(part for part in parts if part != "..")


def get_display_verdict(*certificates: Certificate) -> str:
    """Return the most severe verdict, but "inconclusive" for a rejection without a failure."""
    verdict = min((entry.verdict for entry in certificates), key=VERDICT_ORDER.__getitem__)
    verdicts = {case.verdict for certificate in certificates for case in certificate.cases}
    return "inconclusive" if verdict == "rejected" and not verdicts & {"fail", "error"} else verdict


def get_session_display_verdict(session: GateSession) -> str:
    if session.verdict != "rejected" or get_failed_gate_tests(session):
        return session.verdict
    return get_display_verdict(*session.certificates)


def is_unapproved(certificate: Certificate) -> bool:
    return bool(certificate.record_data and not certificate.approved_model_sha256)


def needs_review(certificate: Certificate) -> bool:
    return bool(certificate.changes or _get_waived_cases(certificate))


def format_bound_suffix(*certificates: Certificate) -> str:
    """Return the lower confidence bound that follows each occurrence of "certified"."""
    claims = [
        (metrics.coverage_lower_bound, metrics.required_coverage)
        for certificate in certificates
        for _, metrics in certificate.coverage_cases
        if certificate.verdict == "certified"
        and metrics.required_coverage is not None
        and metrics.coverage_lower_bound == certificate.shown
    ]
    if not claims:
        return ""
    bound, required = min(claims)
    records = filter(None, (certificate.record_data for certificate in certificates))
    is_held_out = [record.has_held_out_data for record in records if not record.no_interval]
    caveat = "" if all(is_held_out) else ", no held-out data tested"
    caveat += " for some specs" if caveat and any(is_held_out) else ""
    requirement = f"required {required:g}" + (", waived" if bound < required else "")
    return f", coverage lower bound {format_lower_bound(bound, required)} ({requirement}){caveat}"


def format_session_bound_suffix(session: GateSession) -> str:
    return format_bound_suffix(*session.certificates) if session.verdict == "certified" else ""


def format_title(session: GateSession) -> str:
    is_inconclusive = get_session_display_verdict(session) == "inconclusive"
    suffix = " as inconclusive" if is_inconclusive else format_session_bound_suffix(session)
    return f"Surrogate certification: {session.verdict}{suffix}"


def count_verdicts(verdicts: Iterable[str]) -> Counter[str]:
    """Return the counts with the most severe verdict first."""
    return Counter(sorted(verdicts, key=VERDICT_ORDER.__getitem__))


def format_totals(session: GateSession) -> str:
    certificates = session.certificates
    counts = count_verdicts(map(get_display_verdict, certificates))
    labels = {"no-interval": "with no interval"}
    totals = ", ".join(
        f"{count} {labels.get(verdict, verdict)}" for verdict, count in counts.items()
    )
    text = f"{format_count(len(certificates), 'spec')}: {totals}." if totals else "No specs."
    if changed_count := sum(bool(certificate.changes) for certificate in certificates):
        text += f" {changed_count} changed since approval."
    if unapproved_count := sum(map(is_unapproved, certificates)):
        text += f" {unapproved_count} not yet approved."
    if waived_count := sum(len(_get_waived_cases(certificate)) for certificate in certificates):
        text += f" {format_count(waived_count, 'failure')} waived."
    if failed_tests := get_failed_gate_tests(session):
        text += f" {format_count(len(failed_tests), 'gate test')} failed."
    return text


def format_commit(session: GateSession, digit_count: int | None = None) -> str:
    if not (commit := session.provenance.git_commit):
        return "no git commit"
    suffix = " with uncommitted changes" if session.provenance.git_dirty else ""
    return f"commit {commit[:digit_count]}{suffix}"


def get_failed_gate_tests(session: GateSession) -> list[str]:
    return [test_id for test_id, outcome in session.gate_tests.items() if outcome == "fail"]


def get_session_problems(session: GateSession) -> list[str]:
    """Return the failed gate tests and the reasons why the session is incomplete."""
    return [f"Failed: {test_id}" for test_id in get_failed_gate_tests(session)] + session.omissions


def sort_cases(cases: Iterable[CaseResult]) -> list[CaseResult]:
    """Sort by decreasing severity, and otherwise keep the declared order."""
    return sorted(cases, key=lambda case: VERDICT_ORDER[case.verdict])


def get_rejection_reasons(certificate: Certificate) -> list[RejectionReason]:
    """Return the reasons, with root causes before the failures that they can produce."""
    cases_by_key: dict[tuple[str, str], list[CaseResult]] = {}
    for case in sort_cases(certificate.cases):
        if case.verdict not in REJECTING_VERDICTS:
            continue
        default_title = _DEFAULT_TITLES.get(case.verdict, f"The {case.check} check fails")
        title = (case.diagnostic.title or default_title).rstrip(".")
        # All errors share one title, so their messages keep them separate.
        key = title, case.message if case.verdict == "error" else ""
        cases_by_key.setdefault(key, []).append(case)
    return [
        RejectionReason(title, sort_cases(sorted(cases, key=compute_severity, reverse=True)))
        for (title, _), cases in cases_by_key.items()
    ]


def describe_status(certificate: Certificate) -> str:
    """Explain an `incomplete` or `no-interval` verdict. Return "" for any other."""
    if certificate.verdict == "incomplete":
        executed_count = len(certificate.cases)
        declared = format_count(executed_count + len(certificate.not_run_ids), "case")
        executed = f"{executed_count} of {declared}" if executed_count else "no case"
        return f"Not fully checked, so not certified: {executed} ran."
    if certificate.record_data and certificate.verdict == "no-interval":
        return f"No prediction interval. {certificate.record_data.no_interval}"
    return ""


def get_warnings(certificate: Certificate) -> list[str]:
    """Return the caveats that must be displayed beside the verdict."""
    warnings = [
        f"Waived: {case.name}. {case.diagnostic.title}. Reason: {case.waiver_reason}"
        for case in _get_waived_cases(certificate)
    ]
    warnings += [warning for case in certificate.cases for warning in case.diagnostic.warnings]
    return list(dict.fromkeys(warnings))


def _get_waived_cases(certificate: Certificate) -> list[CaseResult]:
    return [case for case in certificate.cases if case.verdict == "waived"]


def get_limitations(certificate: Certificate) -> list[str]:
    """Return what the certificate does not establish, apart from GENERAL_LIMITATIONS."""
    limitations = [text for case in certificate.cases for text in case.diagnostic.limitations]
    if certificate.not_run_ids:
        names = (case_id.partition("::")[2] for case_id in certificate.not_run_ids)
        limitations.append(f"Not run: {format_list(names)}.")
    if record := certificate.record_data:
        limitations += _describe_unused_waivers(certificate, record)
        limitations += _describe_slice_limitations(certificate)
        limitations += _describe_setup_limitations(certificate, record)
    return list(dict.fromkeys(limitations))


def _describe_unused_waivers(certificate: Certificate, record: RecordData) -> Iterator[str]:
    verdicts = {case.name: case.verdict for case in certificate.cases}
    for waiver in record.waivers:
        if waiver.is_expired:
            yield f"The waiver of {waiver.case} has expired: it was for model {waiver.model[:12]}."
        elif verdicts.get(waiver.case) in ("pass", "measured"):
            yield f"{waiver.case} does not fail, so its waiver can be removed."


def _describe_slice_limitations(certificate: Certificate) -> Iterator[str]:
    entries = [
        (case, slices, worst)
        for case, metrics in certificate.coverage_cases
        if case.verdict == "pass"
        and (slices := metrics.default_slices)
        and (worst := metrics.worst_slice)
    ]
    if entries:
        case, _, worst = min(entries, key=lambda entry: entry[2].coverage)
        lower_bound = min(slices.min_lower_bound for _, slices, _ in entries)
        yield (
            "Coverage within a slice is not guaranteed: the lowest of the slices' lower bounds is "
            f"{format_lower_bound(lower_bound)}. The lowest observed coverage is "
            f"{worst.coverage:.3f} ({worst.covered_count:,} of {worst.total_count:,}), for "
            f"{case.output} on {case.split} with {worst.description}."
        )


def _describe_setup_limitations(certificate: Certificate, record: RecordData) -> Iterator[str]:
    if not record.model.hash_verified:
        yield "No model file was read, so the predictions are not verified against its hash."
    if not record.outputs:
        return
    calibration = record.calibration
    if calibration and calibration.is_valid_for_new_group is False:
        yield (
            f"Calibration pools the rows of {format_count(calibration.group_count or 0, 'group')}. "
            "Rows within a group are correlated, so coverage may be lower for a new group."
        )
    joint_coverages = [
        metrics.joint_coverage
        for _, metrics in certificate.coverage_cases
        if metrics.required_coverage is not None
    ]
    if joint_coverages and len(record.outputs) > 1 and not record.joint:
        yield (
            "Each output has a separate interval. The simultaneous coverage of all outputs is "
            f"only {format_range(joint_coverages)} on the tested rows."
        )
    dropped_counts = [
        f"{table.dropped_row_count:,} from {name}"
        for name, table in [("calibration", calibration), *record.splits.items()]
        if table and table.dropped_row_count
    ]
    if dropped_counts:
        yield f"Rows with missing values were dropped: {format_list(dropped_counts)}."
