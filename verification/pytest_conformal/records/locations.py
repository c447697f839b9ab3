"""The spec path of a record. Every pytest session imports this, so it must not import NumPy."""

import json
from contextlib import suppress
from pathlib import Path


def read_spec_path(record_path: Path) -> str | None:
    """Return the prefix of its case ids: a path relative to the writing session's root."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        return str(json.loads(record_path.read_bytes())["cases"][0]["id"].partition("::")[0])
    return None


def read_approved_spec_paths(reports_directory: Path) -> dict[str, str]:
    """Return the spec path of every approved record, by spec name."""
    record_paths = sorted(reports_directory.glob("approved/*.json"))
    return {path.stem: spec_path for path in record_paths if (spec_path := read_spec_path(path))}
