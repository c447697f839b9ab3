"""Detection of spec files, and the location of the reports directory."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from fnmatch import fnmatch
from pathlib import Path

import pytest

from pytest_conformal.errors import escape_unprintable
from pytest_conformal.io.files import get_relative_path

SPECS_INI_OPTION = "conformal_specs"
WORKER_KEY = "conformal"  # in xdist's `workerinput` and `workeroutput`
SPEC_SUFFIXES = (".yaml", ".yml")
GATE_DIRECTORY, SPECS_DIRECTORY = "verification", "specs"
_MAX_SCANNED_BYTES = 1 << 20
_VERSION_KEY = "conformal"
_TYPO_SIMILARITY = 0.88  # matches `confromal`, but neither `conform` nor `informal`
_CORE_KEYS = {"model", "outputs", "calibration", "splits"}
_BASE_PATH_PATTERN = re.compile(r"""["']?(.+?\.ya?ml)(["'\s,}]|$)""", re.IGNORECASE)
_MAX_EXTENDS_DEPTH = 20  # `extends` may form a cycle


def get_reports_directory(config: pytest.Config) -> Path:
    option = "conformal_reports"
    value = getattr(config.option, option, None) or getattr(config.known_args_namespace, option)
    return config.invocation_params.dir / value if value else config.rootpath / "reports"


def format_node_id(path: Path, config: pytest.Config) -> str:
    return escape_unprintable(get_relative_path(path, config.rootpath))


def resolve_parent(spec_path: Path) -> Path:
    """Resolve directory symlinks only: a symlink to a file is a spec with its own name and base."""
    return spec_path.parent.resolve() / spec_path.name


def is_spec(path: Path, config: pytest.Config) -> bool:
    if path.suffix.lower() not in SPEC_SUFFIXES or is_base_spec(path):
        return False
    return is_in_specs_directory(path, config) or _has_spec_keys(path)


def is_base_spec(path: Path) -> bool:
    return path.name.startswith("_")


def is_in_specs_directory(path: Path, config: pytest.Config) -> bool:
    return any(path.is_relative_to(directory) for directory in config.getini(SPECS_INI_OPTION))


def iter_specs(path: Path, config: pytest.Config) -> Iterator[Path]:
    """Yield `path` if it is a spec, or the specs below it if it is a directory."""
    if is_spec(path, config):
        yield path
    for directory, subdirectories, filenames in os.walk(path):
        is_specs_directory = is_in_specs_directory(Path(directory), config)
        skip_patterns = [".*"] if is_specs_directory else config.getini("norecursedirs")
        subdirectories[:] = [
            name
            for name in subdirectories
            if not any(fnmatch(name, pattern) for pattern in skip_patterns)
        ]
        if "pyvenv.cfg" in filenames:
            subdirectories.clear()
        candidates = (Path(directory, name) for name in filenames if not name.startswith("."))
        yield from (candidate for candidate in candidates if is_spec(candidate, config))


def contains_specs(arguments: Iterable[str], config: pytest.Config) -> bool:
    """Predict whether `arguments` collect a spec, before collection or in another process."""
    paths = [config.invocation_params.dir / argument.partition("::")[0] for argument in arguments]
    # A conftest.py adds the specs to GATE_DIRECTORY only when collection starts.
    if any(path.name == GATE_DIRECTORY for path in paths):
        paths += [*config.getini(SPECS_INI_OPTION), config.rootpath / SPECS_DIRECTORY]
    return any(next(iter_specs(path, config), None) for path in paths)


def _has_spec_keys(path: Path) -> bool:
    """Match approximately, so that a misspelled key is an error and not a spec that never runs."""
    keys: set[str] = set()
    for _ in range(_MAX_EXTENDS_DEPTH):
        entries = _scan_top_level_keys(path)
        keys.update(entries)
        if not (base_match := _BASE_PATH_PATTERN.match(entries.get("extends", ""))):
            break
        path = path.parent / base_match[1]
        # Other tools also use `extends`, so a missing base needs a second indicator of a spec.
        if not os.path.exists(path) and (is_base_spec(path) or keys & _CORE_KEYS):  # noqa: PTH110
            return True
    candidates = (key for key in keys if abs(len(key) - len(_VERSION_KEY)) <= 1)
    has_version_key = bool(get_close_matches(_VERSION_KEY, candidates, 1, _TYPO_SIMILARITY))
    return keys >= _CORE_KEYS or has_version_key


def _scan_top_level_keys(path: Path) -> dict[str, str]:
    """Map each key to the text after it, without a parser: invalid YAML must be collected."""
    try:
        with path.open("rb") as file:
            prefix = file.read(_MAX_SCANNED_BYTES)
    except OSError:
        return {}
    text = prefix.decode(json.detect_encoding(prefix), "ignore")
    lines = [line for line in text.splitlines() if not re.match(r"---|\s*([#%]|$)", line)]
    if not lines:
        return {}
    key_pattern = r"""["']?(\w+)["']?[ \t]*:(?=\s*(.{0,300}))"""
    indent, first_character, _ = lines[0].partition(lines[0].lstrip()[0])
    is_flow_style = first_character == "{"
    pattern = rf"[{{,]\s*{key_pattern}" if is_flow_style else rf"(?m)^{indent}{key_pattern}"
    # Flow style has no indentation to show depth. A numeric value (the version) replaces that test.
    return {
        key.lower(): value
        for key, value in re.findall(pattern, "\n".join(lines))
        if not is_flow_style or value[:1].isdigit() or key == "extends"
    }
