"""`pytest-conformal export`."""

from argparse import Namespace
from pathlib import Path

from pytest_conformal.errors import InputError, escape_unprintable, format_list
from pytest_conformal.io.extras import require_extra
from pytest_conformal.io.files import format_path
from pytest_conformal.io.hashes import compute_file_sha256
from pytest_conformal.io.onnx_files import list_onnx_files
from pytest_conformal.records.store import RecordStore
from pytest_conformal.serving.loading import load_record


def run_command(options: Namespace) -> None:
    require_extra("export", "this command")
    from pytest_conformal.serving.export.exporter import export_model

    output_path: Path = options.output
    record = load_record(options.record, options.model)._select_level(options.confidence)
    data = record.parsed
    sources = [options.record, *list_onnx_files(options.model)] if data.model.kind == "onnx" else []
    if output_path.exists() and any(map(output_path.samefile, sources)):
        raise InputError(
            f"--output is {format_path(output_path)}, which is the model or its record. "
            "Give another path.",
            code="export-overwrites-source",
        )
    content = export_model(record, compute_file_sha256(options.record), options.model)
    RecordStore(output_path.parent).write_file(output_path.name, content)
    claimed = [name for name, output in data.outputs.items() if output.is_claimed]
    lines = [f"Wrote {format_path(output_path)}, with intervals for {format_list(claimed, 20)}."]
    if unclaimed := [name for name in record.outputs if name not in claimed]:
        lines.append(f"Omitted {format_list(unclaimed, 20)}, for which no coverage is claimed.")
    if data.guard and not data.guard.box:
        lines.append("It takes the guard's result as the input `accepted`.")
    print(*map(escape_unprintable, lines), sep="\n")
