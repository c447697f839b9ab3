"""Resolve the files that a spec's verdict depends on, and hash them for its record."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from pytest_conformal.errors import InputError, format_list
from pytest_conformal.io.files import (
    expand_local_patterns,
    expand_patterns,
    get_relative_path,
    list_member_files,
)
from pytest_conformal.io.hashes import (
    FileVersion,
    ModelIdentity,
    compute_file_sha256,
    compute_model_identity,
    compute_table_digest,
    compute_unordered_hashes,
    get_file_version,
)
from pytest_conformal.io.onnx_files import list_onnx_files
from pytest_conformal.io.remote import RemotePath, TablePath, map_concurrently
from pytest_conformal.io.tables import MemoryTable
from pytest_conformal.models.functions import find_function_source
from pytest_conformal.spec.formatting import format_flow_list
from pytest_conformal.spec.loading import SpecFile
from pytest_conformal.spec.schema import Spec
from pytest_conformal.spec.sections import ClosedLoop, Fallback, GuardSection, ModelSection, Output
from pytest_conformal.spec.tables import Group, Table

# Key paths into the spec, of a table and of a section that names code.
type TableKey = tuple[str, ...]
type SectionKey = tuple[str, ...]
type _CodeSection = ModelSection | GuardSection | Fallback | ClosedLoop | Output

TRAINING: TableKey = ("training",)
CALIBRATION: TableKey = ("calibration",)
TOWARD: TableKey = ("calibration", "toward")
# The arguments of commands, which are not in the spec.
DRIFT: TableKey = ("STATES",)  # of `drift` and `select`
MONITORED: TableKey = ("TABLE",)
MODEL: SectionKey = ("model",)
GUARD: SectionKey = ("guard",)
FALLBACK: SectionKey = ("guard", "fallback")
CLOSED_LOOP: SectionKey = ("closed_loop",)


@dataclass(frozen=True)
class FileManifest:
    """The resolved files of a spec. It can be pickled if the spec's in-memory objects can."""

    source: SpecFile
    directory: Path  # of the spec, with symbolic links resolved
    tables: Mapping[TableKey, Table]
    table_sources: Mapping[TableKey, tuple[TablePath | MemoryTable, ...]]
    code_files: Mapping[SectionKey, tuple[Path, ...]]
    file_versions: Mapping[Path, FileVersion]  # of local files, from before any was read

    @classmethod
    def from_spec(cls, source: SpecFile, table_keys: Collection[TableKey] | None = None) -> Self:
        """`table_keys` restricts the tables, so that the others need not exist."""
        directory = source.directory.resolve()
        code_files = _find_code_files(source, directory)
        tables = {
            key: table
            for key, table in get_tables(source.spec).items()
            if table_keys is None or key in table_keys
        }
        table_sources = {
            key: _find_table_sources(source, key, table, directory) for key, table in tables.items()
        }
        manifest = cls(source, directory, tables, table_sources, code_files, {})
        paths = (path for path in manifest.list_files() if isinstance(path, Path))
        return replace(manifest, file_versions={path: get_file_version(path) for path in paths})

    def with_drift_table(self, pattern: str, directory: Path) -> Self:
        """Return a copy with a `DRIFT` table, which is read with the calibration's settings."""
        calibration = self.source.spec.calibration
        assert calibration is not None
        table = Table.model_construct(
            data=(pattern,), rows=calibration.rows, drop_missing=calibration.drop_missing
        )
        return self.with_table(DRIFT, table, directory)

    def with_table(self, key: TableKey, table: Table, directory: Path) -> Self:
        """Return a copy with a table whose `data` is relative to `directory`."""
        return replace(
            self,
            tables={**self.tables, key: table},
            table_sources={
                **self.table_sources,
                key: tuple(expand_patterns(table.data, directory)),
            },
        )

    def list_files(self) -> list[TablePath]:
        return [*self.list_code_files(), *self._list_data_files()]

    def list_table_paths(self, key: TableKey) -> list[TablePath]:
        """Return the files and directories of a table. An in-memory table has none."""
        return [source for source in self.table_sources[key] if not isinstance(source, MemoryTable)]

    def list_table_files(self, key: TableKey) -> list[TablePath]:
        return [file for path in self.list_table_paths(key) for file in list_member_files(path)]

    def to_relative_path(self, path: TablePath) -> str:
        return get_relative_path(path, self.directory)

    def compute_hashes(self) -> dict[str, str]:
        """Return the digest of every file, by its path relative to the spec."""
        digests: dict[TablePath, str]
        digests = {path: compute_file_sha256(path) for path in self.list_code_files()}
        digests |= {path: compute_table_digest(path) for path in self._list_data_files()}
        return {self.to_relative_path(path): digest for path, digest in digests.items()}

    def raise_if_modified(self) -> None:
        """Ensure that the hashed content is the content that was read, even if it was restored."""
        self.validate_versions(self.file_versions)
        keys_by_path = {
            file: key
            for key in self.tables
            for path in self.list_table_paths(key)
            if isinstance(path, RemotePath)
            for file in list_member_files(path)
        }

        def validate_version(path: RemotePath) -> None:
            with _attach_spec_location(self.source, *keys_by_path[path], "data"):
                path.raise_if_modified()

        map_concurrently(validate_version, keys_by_path)

    def validate_versions(self, file_versions: Mapping[Path, FileVersion]) -> None:
        for path, version in file_versions.items():
            if get_file_version(path) != version:
                raise self.source.make_error(
                    f"{self.to_relative_path(path)} changed during the run. Run the gate again.",
                    code="file-modified",
                )

    def raise_if_unlisted(self, key: SectionKey, read_paths: Sequence[Path]) -> None:
        """Ensure that the hash of section `key` covers every file that its code has read."""
        listed = {path.resolve() for path in self.code_files[key]}
        unlisted = [self.to_relative_path(p) for p in read_paths if p.resolve() not in listed]
        if unlisted:
            files = format_flow_list([*_get_code_sections(self.source.spec)[key].files, *unlisted])
            raise self.source.make_error(
                f"reads {format_list(unlisted)}, which its hash does not cover. "
                f"Add this line: files: {files}",
                *key,
                code="file-unlisted",
            )

    @cached_property
    def model_identity(self) -> ModelIdentity | None:
        """None for an in-memory model. It is lazy because a stale `model.sha256` raises."""
        model, paths = self.source.spec.model, self.code_files[MODEL]
        if MODEL in self.source.objects:
            return None
        if model.sha256 and not paths:
            return ModelIdentity(model.sha256, {}, None)
        actual = compute_model_identity(paths, model.python)
        if model.sha256 and model.sha256 in compute_unordered_hashes(paths):
            return replace(actual, sha256=model.sha256)
        if model.sha256 and model.sha256 != actual.sha256:
            raise self.source.make_error(
                f"is {model.sha256[:12]}, but `files` hash to {actual.sha256[:12]}, so the stored "
                f"predictions are stale. Predict again with this model, then write "
                f"{actual.sha256}.",
                *MODEL,
                "sha256",
                code="model-hash-mismatch",
            )
        return actual

    @cached_property
    def groupings(self) -> list[Group]:
        """The distinct `group` settings of the tables, in order."""
        return list(dict.fromkeys(filter(None, (table.grouping for table in self.tables.values()))))

    def list_code_files(self) -> list[Path]:
        return [path for paths in self.code_files.values() for path in paths]

    def _list_data_files(self) -> list[TablePath]:
        paths = (path for key in self.tables for path in self.list_table_files(key))
        return list(dict.fromkeys(paths))


def get_tables(spec: Spec) -> dict[TableKey, Table]:
    tables: dict[TableKey, Table | None] = {
        TRAINING: spec.training,
        CALIBRATION: None if spec.is_uncalibrated else spec.calibration,
        TOWARD: spec.calibration and spec.calibration.toward,
    }
    tables |= {("splits", name): split for name, split in spec.held_out_splits.items()}
    return {key: table for key, table in tables.items() if table}


def get_reference_key(spec: Spec) -> TableKey:
    """Return the table that gives the array shapes, tested ranges, slice edges and error sample."""
    if spec.is_uncalibrated:
        return "splits", next(filter(spec.has_required_coverage, spec.splits))
    return CALIBRATION


def find_missing_tables(source: SpecFile) -> list[TableKey]:
    """Return the keys of the calibration table and the splits whose files do not exist yet."""
    missing_keys = []
    for key, table in get_tables(source.spec).items():
        try:
            _find_table_sources(source, key, table, source.directory.resolve())
        except InputError as error:
            if key in (TRAINING, TOWARD) or error.code not in ("file-not-found", "file-no-match"):
                raise
            missing_keys.append(key)
    return missing_keys


def _get_code_sections(spec: Spec) -> dict[SectionKey, _CodeSection]:
    sections: dict[SectionKey, _CodeSection | None] = {
        MODEL: spec.model,
        GUARD: spec.guard,
        FALLBACK: spec.guard and spec.guard.fallback,
        CLOSED_LOOP: spec.closed_loop,
        **{("outputs", name): output for name, output in spec.derived_outputs.items()},
    }
    return {key: section for key, section in sections.items() if section}


def _find_code_files(source: SpecFile, directory: Path) -> dict[SectionKey, tuple[Path, ...]]:
    model, closed_loop = source.spec.model, source.spec.closed_loop
    files = {}
    for key, section in _get_code_sections(source.spec).items():
        function = section.derived if isinstance(section, Output) else section.python
        reference = None if key in source.objects else function
        with _attach_spec_location(source, *key):
            paths = _find_files(section.files, directory, reference)
            files[key] = [file for path in paths for file in list_member_files(path)]
    with _attach_spec_location(source, *MODEL):
        if model.onnx:
            files[MODEL] += list_onnx_files(find_single_file(model.onnx, directory))
        if model.estimator_file:
            files[MODEL].append(find_single_file(model.estimator_file, directory))
    if closed_loop:
        with _attach_spec_location(source, *CLOSED_LOOP):
            files[CLOSED_LOOP].append(find_single_file(closed_loop.reference, directory))
    return {key: tuple(paths) for key, paths in files.items()}


def _find_table_sources(
    source: SpecFile, key: TableKey, table: Table, directory: Path
) -> tuple[TablePath | MemoryTable, ...]:
    if key in source.objects:
        return (MemoryTable(key[-1], source.objects[key]),)
    with _attach_spec_location(source, *key, "data"):
        return tuple(expand_patterns(table.data, directory))


def _find_files(
    patterns: Sequence[str], directory: Path, function_reference: str | None = None
) -> list[Path]:
    paths = [find_function_source(function_reference, directory)] if function_reference else []
    paths += expand_local_patterns(patterns, directory)
    return list(dict.fromkeys(paths))


def find_single_file(pattern: str, directory: Path) -> Path:
    paths = _find_files([pattern], directory)
    if len(paths) > 1:
        raise InputError(
            f"'{pattern}' matches {len(paths)} files, but must match exactly one.",
            code="file-ambiguous-pattern",
        )
    return paths[0]


@contextmanager
def _attach_spec_location(source: SpecFile, *key: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise source.make_error(str(error), *key, code=error.code) from None
