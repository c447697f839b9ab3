"""An all-or-none change to the files of one directory. The caller holds the store's lock.

New files are staged in a subdirectory, and renaming that subdirectory commits the change. A process
that is killed after the commit leaves it to `apply_committed`, which is idempotent.
"""

import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

_STAGED_NAME, _COMMITTED_NAME = ".staged", ".committed"
_DELETION_SUFFIX = ".delete"  # of an empty file that marks its stem for deletion


def commit_changes(directory: Path, contents: Mapping[str, bytes], deleted: Iterable[str]) -> None:
    """`contents` and `deleted` use file names. After an exception, no file has changed."""
    staged = directory / _STAGED_NAME
    markers = {name + _DELETION_SUFFIX: b"" for name in deleted if name not in contents}
    try:
        staged.mkdir(parents=True)
        for name, content in {**contents, **markers}.items():
            write_new_file(staged / name, content)
        staged.rename(directory / _COMMITTED_NAME)
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def has_committed_changes(directory: Path) -> bool:
    return (directory / _COMMITTED_NAME).is_dir()


def apply_committed(directory: Path) -> None:
    """Complete a committed change, and discard one that was only staged."""
    shutil.rmtree(directory / _STAGED_NAME, ignore_errors=True)
    if not has_committed_changes(directory):
        return
    committed = directory / _COMMITTED_NAME
    for path in sorted(committed.iterdir(), key=_get_apply_order):
        if path.suffix == _DELETION_SUFFIX:
            (directory / path.stem).unlink(missing_ok=True)
            path.unlink()
        else:
            path.replace(directory / path.name)
    committed.rmdir()


def write_new_file(path: Path, content: bytes) -> None:
    with path.open("xb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _get_apply_order(path: Path) -> tuple[int, str]:
    """A sidecar is added before its record and deleted after it, so every record stays readable."""
    suffixes = (".npz", ".json", ".json" + _DELETION_SUFFIX)
    matches = (index for index, suffix in enumerate(suffixes) if path.name.endswith(suffix))
    return next(matches, len(suffixes)), path.name
