"""Loads a spec from a file or a mapping, and attaches a file and line to each error."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from pytest_conformal.errors import InputError
from pytest_conformal.io.urls import is_url, validate_url
from pytest_conformal.spec.consistency import validate_consistency
from pytest_conformal.spec.document import Document, KeyPath, make_located_error
from pytest_conformal.spec.inheritance import iter_file_references, merge_documents, read_with_bases
from pytest_conformal.spec.schema import Spec
from pytest_conformal.spec.values import SpecValueError, describe_value

# The placeholder for an in-memory object. It is valid both as a path and as a function reference.
IN_MEMORY = "memory:object"
_EXPECTED_BY_ERROR_TYPE = {
    "dict_type": "a mapping",
    "tuple_type": "a list",
    "bool_type": "true or false",
    "bool_parsing": "true or false",
}
_MODEL_KEYS_BY_SUFFIX = {
    ".onnx": "onnx",
    ".joblib": "joblib",
    **dict.fromkeys((".txt", ".json", ".ubj"), "booster"),
}


@dataclass(frozen=True)
class SpecFile:
    """A spec with its source documents. A spec from a mapping has a document without lines."""

    spec: Spec
    documents: list[Document]  # the spec's document, then its bases
    objects: dict[KeyPath, object] = field(default_factory=dict)  # in-memory objects by section

    @property
    def path(self) -> Path:
        return self.documents[0].path

    @property
    def directory(self) -> Path:
        return self.path.parent

    @property
    def sha256(self) -> str:
        """The hash of the file and its bases, independent of git's line-ending conversion."""
        contents = (document.content.replace(b"\r\n", b"\n") for document in self.documents)
        return hashlib.sha256(b"\0".join(contents)).hexdigest()

    def get_line(self, key: KeyPath) -> int:
        return self.documents[0].get_line(key)

    def make_error(self, problem: str, *key: str | int, code: str) -> InputError:
        """Return an error whose message is `file:line: dotted.key: problem`."""
        return _make_key_error(self.documents, key, problem, code)


def load_spec(path: Path) -> SpecFile:
    documents = read_with_bases(path.absolute())
    return SpecFile(_build_spec(documents), documents)


def load_spec_from_mapping(keys: Mapping[str, object]) -> SpecFile:
    """The model and the tables may be objects. Paths are relative to the working directory."""
    objects: dict[KeyPath, object] = {}
    data = _to_document_data({"conformal": 1, **keys}, (), objects)
    documents = [Document(Path.cwd() / "model", json.dumps(data).encode(), data, {})]
    if base := keys.get("extends"):
        documents += read_with_bases(Path(str(base)).absolute())
    return SpecFile(_build_spec(documents), documents, objects)


def _build_spec(documents: list[Document]) -> Spec:
    keys = merge_documents(documents)
    _validate_urls(documents, keys)
    if isinstance(keys, dict):
        keys = {"name": documents[0].path.stem} | keys
    try:
        spec = Spec.model_validate(keys)
        validate_consistency(spec)
    except ValidationError as error:
        raise _make_key_error(documents, *_translate_error(error.errors()[0])) from None
    except SpecValueError as error:
        raise _make_key_error(documents, error.key, str(error), error.code) from None
    return spec


def _validate_urls(documents: list[Document], keys: object) -> None:
    """This precedes the schema's validation, whose errors quote the invalid value."""
    for key, reference in iter_file_references(keys):
        if is_url(reference):
            try:
                validate_url(reference)
            except InputError as error:
                raise _make_key_error(documents, key, str(error), error.code) from None


def _translate_error(details: ErrorDetails) -> tuple[KeyPath, str, str]:
    """Return the key, the message and the code of a pydantic error."""
    key, error_type = details["loc"], details["type"]
    if isinstance(cause := details.get("ctx", {}).get("error"), SpecValueError):
        return (*key, *cause.key), str(cause), cause.code
    if error_type == "missing":
        return key, "is missing. Add it.", "spec-missing-key"
    if error_type == "too_short":
        return key, "is empty. Add at least one entry.", "spec-empty-value"
    if error_type in ("greater_than_equal", "less_than_equal"):
        return key, f"{details['msg']}; got {details['input']}.", "spec-out-of-range"
    if expected := _EXPECTED_BY_ERROR_TYPE.get(error_type):
        actual = describe_value(details["input"])
        return key, f"expected {expected}; got {actual}.", "spec-wrong-type"
    return key, str(cause or f"{details['msg']}."), "spec-wrong-type"


def _make_key_error(documents: list[Document], key: KeyPath, problem: str, code: str) -> InputError:
    """Locate the error in the first document with the longest prefix of `key`."""
    dotted_key = ".".join(part for part in key if isinstance(part, str))
    message = f"{dotted_key or 'the spec'}: {problem}"
    document = max(documents, key=lambda document: document.get_prefix_length(key))
    if not document.lines:
        return InputError(message, code=code)
    return make_located_error(document.path, document.get_line(key), message, code=code)


def _to_document_data(value: object, key: KeyPath, objects: dict[KeyPath, object]) -> object:
    """Convert `value` to dicts, lists and strings, and move models and tables to `objects`."""
    if key == ("model",) and not isinstance(value, Mapping):
        return _to_model_section(value, objects)
    if key == ("model", "python") and not isinstance(value, str):
        objects[("model",)] = value
        return IN_MEMORY
    if _is_table_key((*key, "data")) and not (isinstance(value, Mapping) or _is_path_list(value)):
        value = {"data": value}  # a bare data frame would be iterated as a list of column names
    if _is_table_key(key) and not _is_path_list(value):
        objects[key[:-1]] = value
        return IN_MEMORY
    if isinstance(value, Mapping):
        return {
            str(name): _to_document_data(item, (*key, str(name)), objects)
            for name, item in value.items()
        }
    is_scalar = isinstance(value, str) or getattr(value, "ndim", None) == 0
    if isinstance(value, Iterable) and not is_scalar:
        return [_to_document_data(item, (*key, index), objects) for index, item in enumerate(value)]
    return None if value is None else str(value)


def _to_model_section(model: object, objects: dict[KeyPath, object]) -> object:
    if not isinstance(model, str | os.PathLike):
        objects[("model",)] = model
        return {"python": IN_MEMORY}
    path = str(model)
    return {_MODEL_KEYS_BY_SUFFIX.get(Path(path).suffix, "python"): path}


def _is_table_key(key: KeyPath) -> bool:
    if key[:1] == ("splits",):
        return key[2:] == ("data",)
    return key in (("training", "data"), ("calibration", "data"), ("calibration", "toward", "data"))


def _is_path_list(value: object) -> bool:
    """A single path counts as a list of one, and None as an empty list."""
    items = value if isinstance(value, list | tuple) else [value]
    return value is None or all(isinstance(item, str | os.PathLike) for item in items)
