"""The settings of a new spec, and their YAML text."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from pytest_conformal.cli.init.model_source import ModelSource
from pytest_conformal.cli.init.tables import TableSelection
from pytest_conformal.conformal.transforms import TRANSFORMS
from pytest_conformal.errors import InputError, suggest_name
from pytest_conformal.io.files import format_path, get_relative_path
from pytest_conformal.io.names import normalize_name
from pytest_conformal.io.urls import is_url
from pytest_conformal.plugin.discovery import SPECS_DIRECTORY
from pytest_conformal.spec.formatting import format_flow_list, format_flow_mapping, format_scalar
from pytest_conformal.spec.loading import load_spec

SPECS_PATH = Path(SPECS_DIRECTORY)
type ColumnSettings = dict[str, dict[str, str]]


def parse_transforms(arguments: Sequence[str], outputs: Sequence[str]) -> dict[str, str]:
    """Return each output's transform. `OUTPUT=KIND` takes precedence over `KIND`."""
    transforms = dict.fromkeys(outputs, "identity")
    for argument in sorted(arguments, key=lambda argument: "=" in argument):
        output, _, kind = argument.rpartition("=")
        if kind not in TRANSFORMS:
            raise InputError(
                f"--transform: '{kind}' is not a transform. {suggest_name(kind, TRANSFORMS)}",
                code="init-unknown-transform",
            )
        if output and output not in outputs:
            raise InputError(
                f"--transform: '{output}' is not an output. {suggest_name(output, outputs)}",
                code="init-unknown-output",
            )
        transforms |= dict.fromkeys([output] if output else outputs, kind)
    return transforms


@dataclass
class SpecDraft:
    name: str
    model: ModelSource
    tables: dict[str, TableSelection]
    takes: str | None
    group: str | None = None
    inputs: ColumnSettings = field(default_factory=dict)
    outputs: ColumnSettings = field(default_factory=dict)
    model_files: list[Path] = field(default_factory=list)
    drop_missing: bool = False
    required_coverage: float | None = None

    @property
    def path(self) -> Path:
        return SPECS_PATH / f"{self.name}.yaml"

    def render_yaml(self) -> str:
        """Raise an InputError if the result is not a valid spec."""
        claim_lines = [
            "coverage: exchangeable  # or conservative, measured, or a band such as [0.85, 1.0]"
        ]
        if self.required_coverage:
            claim_lines.append(
                f"demonstrate: {self.required_coverage:g}  # limited by the sample sizes"
            )
        lines = [
            "conformal: 1",
            f"name: {format_scalar(self.name)}",
            "# use: The intended use of this model, shown at the top of the report.",
            "",
            "# Paths are relative to this file.",
            *_render_block("model", self._render_model()),
            "# Columns, in the model's order. A transform is identity, log or signed-log.",
            *_render_columns("inputs", self.inputs),
            *_render_columns("outputs", self.outputs),
            "",
            "confidence: 0.9",
            "",
            *_render_block("training", self._render_table("training")),
            *_render_block("calibration", self._render_table("calibration")),
            *_render_block(
                "splits", _render_block("test", self._render_table("test") + claim_lines)
            ),
        ]
        text = "".join(f"{line}\n" for line in lines)
        _validate_spec_text(text)
        return text

    def _render_model(self) -> list[str]:
        model = self.model
        path = "" if model.is_stored else _to_spec_relative_path(model.paths[0])
        reference = ":".join(filter(None, [path, model.identifier]))
        lines = [f"{model.kind}: {format_scalar(reference)}"]
        if self.takes:
            lines.append(f"takes: {self.takes}")
        if paths := [_to_spec_relative_path(path) for path in self.model_files]:
            lines.append(f"files: {format_flow_list(paths)}")
        return lines

    def _render_table(self, role: str) -> list[str]:
        if not (table := self.tables.get(role)):
            return []
        paths = [
            pattern if is_url(pattern) else _to_spec_relative_path(Path(pattern))
            for pattern in table.patterns
        ]
        lines = [f"data: {format_flow_list(paths) if len(paths) > 1 else format_scalar(paths[0])}"]
        if table.row_dimensions:
            lines.append(f"rows: {format_flow_list(table.row_dimensions)}")
        if table.split_column:
            values = format_flow_list(table.split_values)
            lines.append(f"where: {{{format_scalar(table.split_column)}: {values}}}")
        # Only the training table can lack the group column at this point.
        if self.group and normalize_name(self.group) in (
            "none",
            *map(normalize_name, table.column_names),
        ):
            lines.append(f"group: {format_scalar(self.group)}")
        if self.drop_missing:
            lines.append("drop_missing: true")
        return lines


def _render_block(key: str, lines: list[str]) -> list[str]:
    return [f"{key}:", *(f"  {line}" for line in lines)] if lines else []


def _render_columns(key: str, columns: ColumnSettings) -> list[str]:
    if columns and not any(columns.values()):
        return [f"{key}: {format_flow_list(list(columns))}"]
    lines = [
        f"{format_scalar(name)}: {format_flow_mapping(settings)}"
        for name, settings in columns.items()
    ]
    return _render_block(key, lines)


def _to_spec_relative_path(path: Path) -> str:
    return get_relative_path(Path(os.path.expanduser(path)), SPECS_PATH.resolve())  # noqa: PTH111


def _validate_spec_text(text: str) -> None:
    with TemporaryDirectory() as directory:
        path = Path(directory, "spec.yaml")
        path.write_bytes(text.encode(errors="replace"))
        try:
            load_spec(path)
        except InputError as error:
            problem = re.sub(rf"^{re.escape(format_path(path))}:\d+: ", "", str(error))
            raise InputError(f"the spec would be invalid: {problem}", code=error.code) from None
