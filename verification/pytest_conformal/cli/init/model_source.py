"""The model that `--model` or `--stored` refers to, and its declared inputs and outputs."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from pytest_conformal.arrays import InputArrays
from pytest_conformal.errors import InputError
from pytest_conformal.io.hashes import compute_model_identity
from pytest_conformal.io.onnx_files import list_onnx_files
from pytest_conformal.models.boosters import detect_file_library, load_booster
from pytest_conformal.models.conversion import build_argument
from pytest_conformal.models.fitted_features import get_feature_names
from pytest_conformal.models.functions import load_function
from pytest_conformal.models.onnx_model import (
    ModelSignature,
    load_onnx_predictor,
    read_onnx_signature,
)
from pytest_conformal.models.outputs import OutputLayout
from pytest_conformal.models.predictor import Predictor
from pytest_conformal.models.python_model import (
    build_function_predictor,
    build_loaded_predictor,
    get_result_keys,
    load_joblib,
)

_PICKLE_SUFFIXES = (".joblib", ".pkl", ".pickle")


@dataclass(frozen=True)
class ModelSource:
    kind: str  # its key in the spec's `model` section
    paths: list[Path]
    identifier: str = ""  # the function's name, or the hash of a stored model
    signature: ModelSignature = field(default_factory=lambda: ModelSignature(None, (), None, ()))
    build_predictor: Callable[[list[str], OutputLayout], Predictor] | None = None
    # A function has no signature, so only a call gives the names of its results.
    call_function: Callable[[InputArrays], object] | None = None

    @property
    def is_stored(self) -> bool:
        return self.build_predictor is None

    def get_result_names(self, inputs: InputArrays) -> list[str]:
        if not self.call_function:
            return list(self.signature.output_names)
        return [str(key) for key in get_result_keys(self.call_function(inputs)) or ()]


def load_model_source(reference: str, takes: str | None) -> ModelSource:
    if reference.endswith(".py"):
        raise InputError(
            f"--model is {reference}, which names no function. "
            f"Pass FILE:FUNCTION, as in --model {reference}:predict",
            code="function-invalid-reference",
        )
    file_name, _, function_name = reference.rpartition(":")
    if file_name.endswith(".py"):
        function, input_format = load_function(reference, Path.cwd()), takes or "array"
        return ModelSource(
            "python",
            [Path(file_name)],
            function_name,
            build_predictor=lambda _, layout: build_function_predictor(
                function, layout, input_format
            ),
            call_function=lambda inputs: function(build_argument(inputs, input_format)),
        )
    path = Path(reference)
    is_pickle = any(suffix in _PICKLE_SUFFIXES for suffix in path.suffixes)
    if not is_pickle and not detect_file_library(path):
        signature = read_onnx_signature(path)
        return ModelSource("onnx", [path], "", signature, partial(load_onnx_predictor, path))
    code, model = load_joblib(path) if is_pickle else load_booster(path)
    members = model if isinstance(model, Mapping) else {}
    input_names = tuple(get_feature_names(next(iter(members.values()), model)))
    output_names = tuple(map(str, members))
    return ModelSource(
        "joblib" if is_pickle else "booster",
        [path],
        signature=ModelSignature(len(input_names) or None, input_names, None, output_names),
        build_predictor=lambda _, layout: build_loaded_predictor(code, model, layout, takes),
    )


def identify_stored_model(hash_or_path: str) -> ModelSource:
    if re.fullmatch("[0-9a-fA-F]{64}", hash_or_path):
        return ModelSource("sha256", [], hash_or_path.lower())
    path = Path(hash_or_path)
    paths = list_onnx_files(path) if path.suffix == ".onnx" else [path]
    return ModelSource("sha256", paths, compute_model_identity(paths).sha256)
