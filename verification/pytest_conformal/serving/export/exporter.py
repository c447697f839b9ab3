"""Builds the exported file, and verifies it against the record before it is written."""

import json
from copy import replace
from pathlib import Path

import onnx
import onnxruntime

from pytest_conformal.errors import InputError
from pytest_conformal.io.files import format_path
from pytest_conformal.models.onnx_model import OnnxRunner
from pytest_conformal.models.outputs import OutputLayout
from pytest_conformal.models.tensor_mapping import TensorMapping
from pytest_conformal.serving.export.sample_rows import generate_sample_columns
from pytest_conformal.serving.export.tracing import trace_graph
from pytest_conformal.serving.export.verification import ExportVerifier
from pytest_conformal.serving.record import Record


def export_model(record: Record, record_sha256: str, model_path: Path) -> bytes:
    """Serialize the model at `model_path` with the intervals of the record's claimed outputs."""
    data = record.parsed
    output_names = [name for name, output in data.outputs.items() if output.is_claimed]
    if data.no_interval:
        raise InputError(
            f"{record.name} has no interval to export: {data.no_interval}",
            code="export-no-interval",
        )
    if data.model.kind != "onnx":
        raise InputError(
            f"{record.name} certifies a model of kind '{data.model.kind}', but export requires an "
            "ONNX model. Convert the model, and certify the result.",
            code="export-not-onnx",
        )
    if derived := [name for name in output_names if data.outputs[name].derived]:
        raise InputError(
            f"`export` cannot be combined with `outputs.{derived[0]}.derived`, which is Python "
            f"code. Make {derived[0]} an output of the ONNX model, or certify it in a second spec.",
            code="export-derived-output",
        )
    columns = generate_sample_columns(record)
    runner = OnnxRunner(model_path, data.inputs, _build_output_layout(record))
    mapping = TensorMapping.from_runner(runner, {name: columns[name] for name in data.inputs})

    def build_export(record: Record) -> tuple[bytes, ExportVerifier]:
        try:
            graph = trace_graph(onnx.load(model_path), mapping, record.predictor, output_names)
            onnx.helper.set_model_props(graph, _build_metadata(record, record_sha256))
            content: bytes = graph.SerializeToString()
            session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        except Exception as error:  # the converters' errors share no base class
            cause = " ".join(str(error).split())[:300]
            raise InputError(
                f"{format_path(model_path)} cannot be combined with its intervals ({cause}). "
                "Export it with opset 17 or later.",
                code="export-trace-failed",
            ) from error
        return content, ExportVerifier(session, record, runner, output_names)

    content, verifier = build_export(record)
    if not verifier.serves_every_output(columns):
        # Random inputs, such as a field of noise, may give no prediction in the tested range.
        _, verifier = build_export(_remove_prediction_ranges(record))
    verifier.verify(columns)
    return content


def _remove_prediction_ranges(record: Record) -> Record:
    outputs = {
        name: replace(output, tested_range=None) for name, output in record.parsed.outputs.items()
    }
    return Record(replace(record.parsed, outputs=outputs), record.data)


def _build_metadata(record: Record, record_sha256: str) -> dict[str, str]:
    return {
        "conformal.record": record.name,
        "conformal.record_sha256": record_sha256,
        "conformal.record_checksum": record.data.get("checksum", ""),
        "conformal.model_sha256": record.model_sha256,
        "conformal.confidence": json.dumps(record.confidence),
        "conformal.shown": json.dumps(record.shown),
        "conformal.inputs": json.dumps(record.parsed.inputs),
    }


def _build_output_layout(record: Record) -> OutputLayout:
    names = [name for name, output in record.parsed.outputs.items() if not output.derived]
    methods = {name: record.predictor.outputs[name].method for name in names}
    return OutputLayout.from_components(
        {name: method.score.required_components for name, method in methods.items()},
        {name: method.grid.shape for name, method in methods.items()},
        {name: output.model_names for name, output in record.parsed.outputs.items()},
    )
