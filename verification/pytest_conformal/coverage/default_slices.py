"""Test the default slices of a claim, and suggest the spec key that fixes an undercovered one."""

from dataclasses import dataclass
from functools import cached_property

from pytest_conformal.categories import canonicalize
from pytest_conformal.output_mismatch import OutputMismatch, find_output_mismatches
from pytest_conformal.records.metrics import DefaultSliceMetrics
from pytest_conformal.scan.results import ScanResults
from pytest_conformal.scan.slicing import Slice, format_prediction_column
from pytest_conformal.stats.slicing import evaluate_slices


@dataclass(frozen=True)
class DefaultSliceResult:
    metrics: DefaultSliceMetrics
    worst_slice: Slice
    undercovered_slices: list[Slice]  # lowest coverage first


def evaluate_default_slices(
    results: ScanResults, split_name: str, target: str
) -> DefaultSliceResult | None:
    """Return None if the spec tests no default slices for `target`."""
    spec, split = results.spec, results.splits[split_name]
    if not (required_coverage := spec.get_min_slice_coverage(split_name, target)):
        return None
    slices = [
        entry
        for column_counts in split.counts.default_slices[target]
        for entry in column_counts.iter_slices(split.table.duplication_factor)
    ]
    test = evaluate_slices([entry.counts for entry in slices], required_coverage, spec.case_alpha)
    undercovered = [slices[index] for index in test.rejected_indices]
    worst = min(undercovered or slices, key=lambda entry: entry.counts.coverage)
    metrics = DefaultSliceMetrics(
        required_coverage=required_coverage,
        alpha=spec.case_alpha,
        slice_count=len(slices),
        undercovered_count=len(undercovered),
        # The lowest of the bounds is a valid bound on the lowest coverage, without a correction.
        min_lower_bound=min(entry.counts.lower_bound for entry in slices),
    )
    return DefaultSliceResult(metrics, worst, undercovered)


class SliceHints:
    """Formats the hints of one spec, and searches for output mismatches at most once."""

    def __init__(self, results: ScanResults) -> None:
        self._results = results

    def format_hint(self, target: str, undercovered: list[Slice]) -> str:
        """An output mismatch takes precedence, because separate bins would not correct it."""
        outputs = self._results.spec.outputs
        for name in [target] if target in outputs else outputs:
            if mismatch := self._mismatches.get(name):
                return f"{mismatch.description}. {mismatch.hint}"
        return _format_key_hint(self._results, target, undercovered)

    @cached_property
    def _mismatches(self) -> dict[str, OutputMismatch]:
        return find_output_mismatches(self._results)


def _format_key_hint(results: ScanResults, target: str, undercovered: list[Slice]) -> str:
    """Suggest only the keys that the spec allows and does not have yet."""
    spec, options = results.spec, []
    if spec.is_uncalibrated:
        return "Improve the model's intervals there, or exclude the slice with a `guard`."
    if bins := _format_bins_option(results, target, undercovered):
        options.append(bins)
    outputs = [target] if target in spec.outputs else spec.outputs
    if any(results.surrogate.methods[name].score.has_constant_width for name in outputs):
        options.append("`score: learned` in `outputs`")
    action = f"Set {', or '.join(options)}" if options else "Improve the model there"
    guard = "" if spec.variable_size_columns else ", or exclude the slice with a `guard`"
    return f"{action}. If the calibration table has few rows in that slice, add some{guard}."


def _format_bins_option(results: ScanResults, target: str, undercovered: list[Slice]) -> str:
    """Return the `by` key that makes bins of the worst column's undercovered slices, or ""."""
    spec, slicing = results.spec, undercovered[0].slicing
    assert spec.calibration
    if spec.variable_size_columns:
        return ""
    column, existing_bins = slicing.column, spec.calibration.by
    if slicing.edges is None:
        return "" if existing_bins else f"`by: {column}` in `calibration`"
    indices = {entry.index for entry in undercovered if entry.slicing is slicing}
    if len(slicing.names) - 1 in indices:  # a missing value has no bin
        return ""
    edges = {edge for index, edge in enumerate(slicing.edges) if indices & {index, index + 1}}
    if not edges:
        return ""
    if column == format_prediction_column(target):
        if spec.joint or results.get_grid(target).shape:
            return ""
        output_bins = spec.outputs[target].by
        edges |= set(output_bins.prediction if output_bins else ())
        return f"`by: {{prediction: {_format_edges(edges)}}}` in `outputs.{target}`"
    if column not in spec.inputs or spec.inputs[column].missing == "allow":
        return ""
    if existing_bins and (existing_bins.column != column or not existing_bins.edges):
        return ""
    edges |= set(existing_bins.edges or () if existing_bins else ())
    return f"`by: {{column: {column}, edges: {_format_edges(edges)}}}` in `calibration`"


def _format_edges(edges: set[float]) -> str:
    return f"[{', '.join(map(canonicalize, sorted(edges)))}]"
