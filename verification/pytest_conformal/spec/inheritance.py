"""Implements `extends`: a spec's keys override those of its base."""

import posixpath
from collections.abc import Iterator
from pathlib import Path

from pytest_conformal.errors import InputError
from pytest_conformal.io.files import format_path, get_relative_path
from pytest_conformal.io.urls import is_url
from pytest_conformal.spec.document import Document, KeyPath, make_located_error, read_document
from pytest_conformal.spec.values import describe_value

MAX_BASE_COUNT = 20
_FUNCTION_KEYS = ("python", "derived")
_PATH_KEYS = ("onnx", "joblib", "booster", "files", "data", "reference", *_FUNCTION_KEYS)
_REFERENCE_KEYS = (*_PATH_KEYS, "model", "training", "calibration", "toward", "splits")
# The keys below these are user-defined names, so a `data` among them is not a path.
_NAME_MAPPING_KEYS = ("inputs", "domain", "where", "box", "tolerances", "coverage")


def read_with_bases(path: Path) -> list[Document]:
    """Return the document at `path`, followed by its chain of bases."""
    documents = [read_document(path)]
    while isinstance(data := documents[-1].data, dict) and "extends" in data:
        documents.append(_read_base(documents, data["extends"]))
    return documents


def _read_base(documents: list[Document], reference: object) -> Document:
    child = documents[-1]

    def make_error(problem: str, code: str) -> InputError:
        line = child.get_line(("extends",))
        return make_located_error(child.path, line, f"extends: {problem}", code=code)

    if not isinstance(reference, str):
        problem = f"expected the path of one file; got {describe_value(reference)}."
        raise make_error(problem, "spec-wrong-type")
    if is_url(reference):
        raise make_error("must be a local file, not a URL. Download it.", "url-unsupported")
    path = child.path.parent / reference.strip()
    if not path.is_file():
        problem = f"{format_path(path)} does not exist. Paths are relative to this file."
        raise make_error(problem, "spec-base-missing")
    is_cycle = any(path.samefile(document.path) for document in documents)
    if is_cycle or len(documents) > MAX_BASE_COUNT:
        problem = (
            f"{format_path(path)} forms a cycle, or a chain of over {MAX_BASE_COUNT} bases. "
            "Remove this `extends`."
        )
        raise make_error(problem, "spec-base-cycle")
    base = read_document(path)
    if not isinstance(base.data, dict):
        problem = f"{format_path(path)} must contain a mapping; got {describe_value(base.data)}."
        raise make_error(problem, "spec-base-invalid")
    return base


def merge_documents(documents: list[Document]) -> object:
    """Return the keys of the first document, merged over those of its bases."""
    child, *bases = documents
    keys: object = None
    for base in reversed(bases):
        assert isinstance(base.data, dict)
        # `name` must be unique, so it is not inherited.
        inherited = {key: value for key, value in base.data.items() if key != "name"}
        directory = get_relative_path(base.path.parent, child.path.parent)
        keys = _merge_values(keys, _rebase_paths(inherited, directory, ()), ())
    keys = _merge_values(keys, child.data, ())
    if not isinstance(keys, dict):
        return keys
    # Keys that start with `x-` exist only to define YAML anchors.
    return {
        key: value for key, value in keys.items() if key != "extends" and not key.startswith("x-")
    }


def _merge_values(base: object, override: object, key: KeyPath) -> object:
    if key in (("inputs",), ("outputs",)) and isinstance(base, list) and isinstance(override, dict):
        base = {str(name): {} for name in base}
    if not isinstance(base, dict) or not isinstance(override, dict):
        return override
    merged = dict(base)
    for name, value in override.items():
        if value is None and name in base:
            del merged[name]
        else:
            merged[name] = _merge_values(base.get(name), value, (*key, name))
    return merged


def iter_file_references(value: object, key: KeyPath = ()) -> Iterator[tuple[KeyPath, str]]:
    """Yield each path, and each string in place of a section that has one, with its key."""
    if isinstance(value, list):
        for item in value:
            yield from iter_file_references(item, key)
    elif isinstance(value, dict) and not _is_name_mapping(key):
        for name, item in value.items():
            yield from iter_file_references(item, (*key, name))
    elif isinstance(value, str) and key and (key[-1] in _REFERENCE_KEYS or key[:-1] == ("splits",)):
        yield key, value


def _is_name_mapping(key: KeyPath) -> bool:
    is_section_name = key[:-1] in (("splits",), ("outputs",))
    return bool(key) and key[-1] in _NAME_MAPPING_KEYS and not is_section_name


def _rebase_paths(value: object, directory: str, key: KeyPath) -> object:
    """Prefix each relative path with `directory`, the base's directory relative to the spec."""
    if isinstance(value, list):
        return [_rebase_paths(item, directory, key) for item in value]
    if isinstance(value, dict):
        if _is_name_mapping(key):
            return value
        return {name: _rebase_paths(item, directory, (*key, name)) for name, item in value.items()}
    if not isinstance(value, str) or key[-1] not in _PATH_KEYS or directory == ".":
        return value
    is_module = key[-1] in _FUNCTION_KEYS and not value.rpartition(":")[0].strip().endswith(".py")
    is_absolute = value.startswith("~") or is_url(value)
    return value if is_module or is_absolute else posixpath.join(directory, value.strip())
