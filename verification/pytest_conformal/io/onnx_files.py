"""List the files that make up an ONNX model."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pytest_conformal.errors import InputError
from pytest_conformal.io.extras import require_extra
from pytest_conformal.io.files import format_path, read_file_prefix, translate_read_errors


def list_onnx_files(path: Path) -> list[Path]:
    """Return `path`, followed by the files that contain its external weights."""
    if not read_file_prefix(path):
        raise InputError(
            f"{format_path(path)} is empty. Export the model again.", code="file-empty"
        )
    with translate_read_errors(path, "an ONNX model"):
        # Every external tensor has this key, so most models need neither parsing nor the import.
        if b"location" not in path.read_bytes():
            return [path]
        require_extra("onnx", format_path(path), packages=["onnx"])
        import onnx

        model = onnx.load(path, format="protobuf", load_external_data=False)
        weight_paths = [path.parent / name for name in sorted(set(_iter_data_locations(model)))]
    for weight_path in weight_paths:
        if not weight_path.exists():
            raise InputError(
                f"{format_path(path)} stores its weights in {format_path(weight_path)}, which "
                "does not exist. Copy that file together with the model.",
                code="model-missing-weights",
            )
        read_file_prefix(weight_path)
    return [path, *weight_paths]


def _iter_data_locations(message: Any) -> Iterator[str]:
    """Traverse all fields, because attributes, subgraphs and functions also contain tensors."""
    if message.DESCRIPTOR.name == "TensorProto":
        if message.data_location == message.EXTERNAL:
            yield from (entry.value for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from _iter_data_locations(child)
