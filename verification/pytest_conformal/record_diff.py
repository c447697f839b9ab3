"""The differences between the approved record and the current one."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Self

import msgspec

from pytest_conformal.errors import format_count, format_list
from pytest_conformal.io.hashes import has_digest
from pytest_conformal.records.cases import get_coverages
from pytest_conformal.records.schema import (
    BinEntry,
    CalibrationEntry,
    OutputEntry,
    RecordData,
    TableEntry,
)
from pytest_conformal.resources import FileManifest
from pytest_conformal.scan.results import HalfWidth
from pytest_conformal.spec.requirements import Change, diff_requirements

_MIN_REPORTED_WIDENING = 0.0005
_UNSET = "nothing"  # the value that `diff_requirements` reports for an absent key


class WidthChange(msgspec.Struct, frozen=True):
    """Compares mean half-widths, or medians if the approved record has no mean."""

    bin_name: str | None = msgspec.field(name="bin")
    approved_half_width: float = msgspec.field(name="approved")
    current_half_width: float = msgspec.field(name="now")

    @classmethod
    def from_entry(
        cls, bin_name: str | None, approved: OutputEntry | BinEntry, current: HalfWidth
    ) -> Self:
        if approved.mean_half_width is None:
            return cls(bin_name, approved.half_width, current.median)
        return cls(bin_name, approved.mean_half_width, current.mean)

    @property
    def widening(self) -> float:
        """The relative increase."""
        if not self.approved_half_width:
            return math.inf if self.current_half_width else 0.0
        return self.current_half_width / self.approved_half_width - 1


def describe_changes(
    approved: RecordData, data: RecordData, manifest: FileManifest
) -> Iterator[str]:
    """Yield one sentence for each difference between `approved` and the current `data`."""
    paths = {manifest.to_relative_path(path): path for path in manifest.list_files()}

    def has_approved_digest(file: str, digest: str) -> bool:
        """Rehash the file if an older record may use a different digest algorithm."""
        if digest.startswith("blake3:") and data.files[file].startswith("blake3:"):
            return digest == data.files[file]
        return has_digest(paths[file], digest)

    def has_same_content(approved_files: Sequence[str], current_files: Sequence[str]) -> bool:
        return len(approved_files) == len(current_files) and all(
            has_approved_digest(current_file, approved.files[approved_file])
            for approved_file, current_file in zip(approved_files, current_files, strict=True)
        )

    if approved.name != data.name:
        yield f"The spec was renamed: it was approved as {approved.name}."
    # Format 1 computed a different model hash from the same Python files.
    is_rehashed = (
        approved.format == 1
        and data.model.files
        and has_same_content(approved.model.files, data.model.files)
    )
    if approved.model_sha256 != data.model_sha256 and not is_rehashed:
        yield f"The model differs from the approved model {approved.model_sha256[:12]}."
    # Summaries truncate the list, so the changes that only a reviewer can judge come first.
    yield from _describe_coverage_decreases(approved, data)
    yield from _describe_requirement_changes(approved, data)
    yield from _describe_text_changes(approved, data)
    approved_tables, tables = _get_tables(approved), _get_tables(data)
    for label, table in tables.items():
        if approved_table := approved_tables.get(label):
            is_unchanged = table.digest is not None and has_same_content(
                approved_table.files, table.files
            )
            yield from _describe_table_change(label, approved_table, table, is_unchanged)
    described_files = set(data.model.files).union(*(table.files for table in tables.values()))
    modified_files = [
        file
        for file in data.files
        if file in approved.files
        and file not in described_files
        and not has_same_content([file], [file])
    ]
    if modified_files:
        yield f"Modified since approval: {format_list(modified_files)}."
    if approved.inputs != data.inputs:
        approved_inputs, current_inputs = (
            format_list(record.inputs, max_count=20) or "none" for record in (approved, data)
        )
        yield f"The inputs were {approved_inputs}; they are {current_inputs}."
    yield from _describe_width_changes(approved, data)


def _get_tables(data: RecordData) -> dict[str, TableEntry]:
    tables = {
        "The training table": data.training,
        "The calibration table": data.calibration,
        "The `toward` table": data.calibration.target_distribution if data.calibration else None,
        **{f"The split {name}": table for name, table in data.splits.items()},
    }
    return {label: table for label, table in tables.items() if table}


def _describe_table_change(
    label: str, approved: TableEntry, current: TableEntry, has_same_content: bool
) -> Iterator[str]:
    approved_count, current_count = (
        table.row_count + (table.fit_row_count if isinstance(table, CalibrationEntry) else 0)
        for table in (approved, current)
    )
    counts = f"{format_count(current_count, 'row')}, against the approved {approved_count:,}"
    if current_count < approved_count:
        content = "" if has_same_content else ", and has different content"
        yield f"{label} is smaller{content}: {counts}."
    elif not has_same_content and current_count == approved_count:
        yield f"{label} has different content, and still {format_count(current_count, 'row')}."
    elif not has_same_content:
        yield f"{label} has different content: {counts}."


def _describe_requirement_changes(approved: RecordData, current: RecordData) -> Iterator[str]:
    """An added or removed split or output gets one sentence, instead of one for each key."""
    changes = diff_requirements(approved.requirements, current.requirements)
    names_by_kind = {
        "split": ({*approved.splits}, {*current.splits}),
        "output": ({*approved.outputs}, {*current.outputs}),
    }
    for kind, (approved_names, current_names) in names_by_kind.items():
        for name in sorted(approved_names ^ current_names):
            changes = [
                change
                for change in changes
                if not change.key.startswith(f"{kind}s.{name}.")
                and not change.key.endswith(f".coverage.{name}")
            ]
            yield (
                f"The {kind} {name} is new."
                if name in current_names
                else f"Loosened: the {kind} {name} was removed."
            )
    # A table's path is irrelevant: `_describe_table_change` reports a change of its content.
    path_keys = {"training.data", "calibration.data", "calibration.toward.data"}
    path_keys |= {f"splits.{name}.data" for name in current.splits}
    yield from _format_changes(
        change
        for change in changes
        if change.key not in path_keys or change.current_value == _UNSET
    )


def _format_changes(changes: Iterable[Change]) -> Iterator[str]:
    """List loosened requirements first, and merge equal changes to one split's coverage claims."""
    outputs_by_sentence: dict[str, list[str]] = {}
    for change in sorted(changes, key=lambda change: not change.is_loosened):
        key, claim_separator, output = change.key.partition(".coverage.")
        is_row_filter = ".where." in key or key.startswith(("domain.", "guard.box."))
        prefix = ("Narrower: " if is_row_filter else "Loosened: ") if change.is_loosened else ""
        subject = f"`{key}.coverage`" if claim_separator else f"`{key}`"
        if change.key.endswith(".demonstrate"):
            subject += " (the required coverage)"
        approved_value, current_value = (
            "not set" if value == _UNSET else value
            for value in (change.approved_value, change.current_value)
        )
        sentence = f"{prefix}{subject} was {approved_value}, and is {current_value}"
        outputs_by_sentence.setdefault(sentence, []).append(output)
    for sentence, outputs in outputs_by_sentence.items():
        yield f"{sentence}, for {format_list(outputs)}." if any(outputs) else f"{sentence}."


def _describe_text_changes(approved: RecordData, current: RecordData) -> Iterator[str]:
    """No check reads these keys, but they state what a reviewer approved."""
    approved_texts = _get_texts(approved)
    for key, text in _get_texts(current).items():
        if key in approved_texts and approved_texts[key] != text:
            old, new = (
                f'"{value}"' if value else "not set" for value in (approved_texts[key], text)
            )
            yield f"`{key}` was {old}, and is {new}."


def _get_texts(data: RecordData) -> dict[str, str | None]:
    input_units = {name: kind.unit for name, kind in data.input_kinds.items()}
    return {
        "use": data.use,
        "labels": data.label_source,
        **{f"inputs.{name}.unit": input_units.get(name) for name in data.inputs},
        **{f"outputs.{name}.unit": output.unit for name, output in data.outputs.items()},
        **{f"splits.{name}.about": table.description for name, table in data.splits.items()},
    }


def _describe_coverage_decreases(approved: RecordData, current: RecordData) -> Iterator[str]:
    """This includes the splits that are only measured, where no case fails."""
    approved_coverages, decreases = get_coverages(approved.cases), []
    for case in current.cases:
        if case.name in approved_coverages and "coverage" in case.figures:
            old, new = round(approved_coverages[case.name], 3), round(case.figures["coverage"], 3)
            if new < old:
                level = case.figures["confidence"]
                suffix = "" if level == current.confidence else f" at confidence {level:g}"
                text = f"{case.output} on {case.split}{suffix} from {old:.3f} to {new:.3f}"
                decreases.append((new - old, text))
    if decreases:
        yield f"Coverage decreased: {format_list((text for _, text in sorted(decreases)), 3)}."


def _describe_width_changes(approved: RecordData, current: RecordData) -> Iterator[str]:
    widenings = {}
    for name, output in current.outputs.items():
        approved_output = approved.outputs.get(name)
        if approved_output and approved_output.transform == output.transform:
            half_width = HalfWidth(output.half_width, output.mean_half_width or 0)
            widening = WidthChange.from_entry(None, approved_output, half_width).widening
            if abs(widening) >= _MIN_REPORTED_WIDENING:
                widenings[name] = widening
    if widenings:
        names = sorted(widenings, key=lambda name: -widenings[name])
        items = format_list(f"{name} {widenings[name]:+.1%}" for name in names)
        yield f"The interval widths changed: {items}."
