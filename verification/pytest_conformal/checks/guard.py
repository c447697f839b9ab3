"""Checks that the guard accepts enough rows, excludes invalid inputs, and has a finite fallback."""

from collections.abc import Iterator, Sequence

import msgspec
import numpy as np
from scipy.special import bdtr

from pytest_conformal.arrays import add_padded
from pytest_conformal.checks.base import Case, CheckResult
from pytest_conformal.checks.formatting import format_fractions
from pytest_conformal.errors import format_list
from pytest_conformal.records.cases import Diagnostic, Verdict
from pytest_conformal.records.schema import History
from pytest_conformal.scan.excluded_rows import ExcludedRows
from pytest_conformal.scan.results import ScanResults, SplitResult
from pytest_conformal.search.guard_probe import probe_guard
from pytest_conformal.search.messages import format_inputs
from pytest_conformal.spec.schema import Spec
from pytest_conformal.spec.sections import GuardSection

_GROUP_ALPHA = 1e-3  # family-wise, over all groups of a split
_TITLE = "The guard does not meet its requirements"


class GuardProbeMetrics(msgspec.Struct, frozen=True, kw_only=True):
    probe_count: int = msgspec.field(name="probes")
    accepted_count: int = msgspec.field(name="let_through")
    accepted_example: dict[str, object] | None = msgspec.field(name="input")
    is_deterministic: bool = msgspec.field(name="is_steady")
    error_message: str | None = msgspec.field(name="failure")


class OutputErrors(msgspec.Struct, frozen=True):
    """Mean absolute errors in transformed units, on the accepted and on the excluded rows."""

    accepted_error: float = msgspec.field(name="served_error")
    excluded_error: float | None = msgspec.field(name="rejected_error")
    fallback_error: float | None = None
    system_coverage: float | None = None  # of model and fallback together, over all rows


class GuardSplitMetrics(msgspec.Struct, frozen=True, kw_only=True):
    accepted_count: int = msgspec.field(name="served")
    total_count: int = msgspec.field(name="total")
    accepted_fraction: float = msgspec.field(name="served_share")
    min_served: float | None
    outputs: dict[str, OutputErrors]
    group_accepted_fractions: dict[str, float] = msgspec.field(name="run_served_share")
    groups_below_minimum: tuple[str, ...] = msgspec.field(name="starved_runs")


def declare_cases(spec: Spec, history: History) -> Iterator[Case]:
    if not (guard := spec.guard) or not spec.calibration:
        return
    if spec.inputs and not guard.column and set(guard.box or ()) <= set(spec.inputs):
        yield Case("guard", ("guard",))
    for split in spec.splits:
        yield Case("guard", ("guard", "min_served"), split)


def evaluate_cases(cases: Sequence[Case], results: ScanResults) -> Iterator[CheckResult]:
    guard = results.spec.guard
    assert guard
    for case in cases:
        if case.split:
            yield _evaluate_split(results, guard, results.splits[case.split])
        else:
            yield _evaluate_probes(results, guard)


def _evaluate_probes(results: ScanResults, guard: GuardSection) -> CheckResult:
    spec, probe = results.spec, probe_guard(results)
    metrics = GuardProbeMetrics(
        probe_count=probe.probe_count,
        accepted_count=probe.accepted_count,
        accepted_example=probe.accepted_example,
        is_deterministic=probe.is_deterministic,
        error_message=probe.error_message,
    )
    # A guard that only filters the tables has weaker requirements than a deployed guard.
    is_deployed = spec.domain or guard.min_served is not None or guard.fallback or spec.closed_loop
    kind = "non-finite or out-of-domain" if spec.domain else "non-finite"
    probes = f"{probe.probe_count:,} {kind} probe inputs"
    verdict: Verdict
    if not probe.is_deterministic:
        verdict = "fail"
        diagnostic = Diagnostic(
            "guard-nondeterministic",
            "the guard excludes calibration rows that it accepted in a previous call.",
            _TITLE,
            "Its result for a row must be deterministic, and independent of the rest of the batch.",
        )
    elif not probe.probe_count:
        verdict = "measured"
        diagnostic = Diagnostic(
            "guard-not-probed", "the guard was not probed, because no input is numeric."
        )
    elif probe.error_message:
        verdict = "fail" if is_deployed else "measured"
        message = "the guard was called on NaN and infinity, which it must exclude."
        hint = "Return False for them, and do not raise an exception."
        diagnostic = Diagnostic(
            "guard-probe-error", f"{message} {probe.error_message}", _TITLE, hint
        )
    elif probe.accepted_example:
        verdict = "fail" if is_deployed or probe.accepts_all_invalid_row else "measured"
        diagnostic = Diagnostic(
            "guard-accepts-invalid",
            f"the guard accepts {probe.accepted_count:,} of {probes}, such as "
            f"{format_inputs(probe.accepted_example)}.",
            _TITLE,
            "It must exclude all such inputs.",
        )
    else:
        verdict = "pass"
        diagnostic = Diagnostic("guard-rejects-invalid", f"the guard excludes all {probes}.")
    return CheckResult(verdict, diagnostic, metrics)


def _evaluate_split(results: ScanResults, guard: GuardSection, split: SplitResult) -> CheckResult:
    table, min_fraction = split.table, guard.min_served or 0.0
    group_fractions, groups_below_minimum = {}, []
    if split.is_grouped:
        group_names = table.summary.group_names
        accepted_counts = add_padded(np.zeros(len(group_names), int), split.counts.group_row_counts)
        if table.row_count < table.scored_row_count:
            accepted_counts = add_padded(accepted_counts, table.range_counts.outside_group_counts)
        total_counts = add_padded(accepted_counts, split.excluded.group_row_counts)
        fractions = (accepted_counts / total_counts).tolist()
        group_fractions = dict(zip(group_names, fractions, strict=True))
        p_values = bdtr(accepted_counts, total_counts, min_fraction)
        significant_indices = np.flatnonzero(p_values < _GROUP_ALPHA / len(group_names))
        groups_below_minimum = [group_names[index] for index in significant_indices]
    metrics = GuardSplitMetrics(
        accepted_count=table.scored_row_count,
        total_count=table.summary.row_count,
        accepted_fraction=table.scored_row_count / table.summary.row_count,
        min_served=guard.min_served,
        outputs={name: _compute_errors(results, split, name) for name in results.spec.outputs},
        group_accepted_fractions=group_fractions,
        groups_below_minimum=tuple(groups_below_minimum),
    )
    verdict: Verdict = "fail"
    hint = "Widen the guard, or decrease `min_served`."
    if split.excluded.fallback_nonfinite_count:
        code, hint = "guard-fallback-non-finite", "Make the fallback return finite values."
    elif metrics.accepted_fraction < min_fraction:
        code = "guard-served-too-few"
    elif groups_below_minimum:
        code = "guard-group-served-too-few"
    else:
        verdict = "measured" if guard.min_served is None else "pass"
        code = f"guard-{verdict}"
    limitations = ["The intervals do not apply to inputs that the guard excludes."]
    if guard.column:
        limitations.append(
            f"The guard column {guard.column} was computed externally. If it depends on the "
            "labels, the coverage is biased upward."
        )
    message = _format_split_message(split.name, metrics, split.excluded)
    diagnostic = Diagnostic(code, message, _TITLE, hint, limitations=tuple(limitations))
    return CheckResult(verdict, diagnostic, metrics)


def _compute_errors(results: ScanResults, split: SplitResult, output: str) -> OutputErrors:
    excluded, counts = split.excluded, split.get_target_counts(output)
    accepted_error = counts.error_sum.compute_mean(split.table.row_count)
    excluded_error = None if excluded.surrogate_failure else excluded.surrogate_errors[output].mean
    if not results.surrogate.loader.fallback:
        return OutputErrors(accepted_error, excluded_error)
    fallback = excluded.fallback_errors[output]
    covered_count = int(counts.cell_covered_counts.sum() or counts.bin_covered_counts.sum())
    covered_count += fallback.within_half_width_count
    cell_count = split.table.row_count * results.get_grid(output).cell_count + fallback.cell_count
    return OutputErrors(accepted_error, excluded_error, fallback.mean, covered_count / cell_count)


def _format_split_message(
    split_name: str, metrics: GuardSplitMetrics, excluded: ExcludedRows
) -> str:
    fraction = format_fractions(metrics.accepted_fraction, metrics.min_served or 0)[0]
    requirement = "" if metrics.min_served is None else f"; `min_served` is {metrics.min_served:g}"
    sentences = [
        f"the guard accepts {fraction} of {split_name} ({metrics.accepted_count:,} of "
        f"{metrics.total_count:,}){requirement}."
    ]
    if group_fractions := metrics.group_accepted_fractions.values():
        sentences.append(f"The lowest fraction in any group is {min(group_fractions):.3f}.")
    if group_names := metrics.groups_below_minimum:
        sentences.append(f"Groups significantly below `min_served`: {format_list(group_names)}.")
    output_errors = metrics.outputs.values()
    ratios = [
        errors.excluded_error / errors.accepted_error
        for errors in output_errors
        if errors.excluded_error and errors.accepted_error
    ]
    if excluded.surrogate_failure:
        sentences.append("The model cannot be evaluated on the excluded rows.")
    elif ratios:
        span = " to ".join(dict.fromkeys(f"{ratio:.2g}" for ratio in (min(ratios), max(ratios))))
        sentences.append(f"On the excluded rows the model's mean error is {span} times as large.")
    coverages = [
        errors.system_coverage for errors in output_errors if errors.system_coverage is not None
    ]
    if locate_first := excluded.locate_first_fallback_nonfinite:
        sentences.append(
            f"The fallback is not finite on {excluded.fallback_nonfinite_count:,} of the excluded "
            f"rows, first at {locate_first()}."
        )
    elif coverages:
        sentences.append(
            f"With the fallback, the lowest coverage of an output over all rows is "
            f"{min(coverages):.3f}."
        )
    return " ".join(sentences)
