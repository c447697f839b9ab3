"""Finds the approved record that a spec is compared with, even if the spec was renamed."""

from contextlib import suppress
from copy import replace
from os.path import normpath
from pathlib import Path
from typing import Protocol

from pytest_conformal.errors import InputError
from pytest_conformal.io.files import get_relative_path
from pytest_conformal.records.schema import History, RecordData
from pytest_conformal.spec.loading import SpecFile
from pytest_conformal.spec.requirements import diff_requirements, extract_requirements
from pytest_conformal.spec.schema import Spec


class HistorySource(Protocol):
    """A `RecordStore`, or the copy of its histories that an xdist worker receives."""

    @property
    def approved_spec_paths(self) -> dict[str, str]: ...

    def read_history(self, spec_name: str, /) -> History: ...


def resolve_history(
    source: SpecFile, history_source: HistorySource, root_directory: Path
) -> History:
    """Return the spec's history, following a rename if its name has no approved record.

    The spec inherits the approval of the same file, or of a deleted file with equal requirements.
    """
    history = history_source.read_history(source.spec.name)
    if history.approved:
        return history
    spec_path = get_relative_path(source.path, root_directory)
    for name, approved_path in history_source.approved_spec_paths.items():
        is_same_file = approved_path == spec_path
        # The approved session may have had another root, so search the spec's directory too.
        candidates = (root_directory / approved_path, source.directory / Path(approved_path).name)
        if not is_same_file and any(path.exists() for path in candidates):
            continue
        with suppress(InputError):
            inherited = history_source.read_history(name)
            if inherited.approved and (
                is_same_file or _is_equivalent(source.spec, inherited.approved)
            ):
                previous_records = inherited.previous_records + history.previous_records
                return replace(inherited, previous_records=previous_records)
    return history


def _is_equivalent(spec: Spec, approved: RecordData) -> bool:
    """Whether `spec` has the model, tables and requirements of `approved`."""
    model_file = spec.model.onnx or spec.model.estimator_file
    is_same_file = not model_file or normpath(model_file) in map(normpath, approved.model.files)
    is_same_hash = spec.model.sha256 in (None, approved.model_sha256)
    return (
        is_same_file
        and is_same_hash
        and not diff_requirements(approved.requirements, extract_requirements(spec))
    )
