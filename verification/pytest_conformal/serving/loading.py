"""Open a stored record, and verify that it certifies the caller's model and guard."""

from collections.abc import Collection, Sequence
from os import PathLike
from pathlib import Path

from pytest_conformal.errors import InputError
from pytest_conformal.io.files import format_path
from pytest_conformal.io.hashes import ModelIdentity, StrPath, resolve_model_hash
from pytest_conformal.models.functions import load_function
from pytest_conformal.models.guards import build_guard
from pytest_conformal.records.cases import REJECTING_VERDICTS
from pytest_conformal.records.files import read_record
from pytest_conformal.records.schema import RecordData
from pytest_conformal.serving.predictor_builder import (
    GuardFunction,
)
from pytest_conformal.serving.record import Record


def load_record(
    path: StrPath,
    model: StrPath | Sequence[StrPath],
    *,
    guard: str | None = None,
    uncertified: bool = False,
) -> Record:
    """Load a record, and verify that it certifies `model`.

    Parameters
    ----------
    path : str or path-like
        The record's JSON file.
    model : str, path-like, or a sequence of them
        The model's file, its files, or its SHA-256.
    guard : str, optional
        The certified Python guard, as "guard.py:accepts". The record then applies it to `inputs`.
    uncertified : bool, default False
        Whether to open a record that was rejected only because cases were inconclusive. Its
        coverage is not demonstrated. A record in which a case failed never opens.

    Returns
    -------
    Record

    Raises
    ------
    InputError
        If the record was edited, is not certified, or is for another model or guard.

    Examples
    --------
    >>> record = load_record(
    ...     "reports/approved/transport-iter.json", model="fixtures/transport-iter/model.onnx"
    ... )
    >>> record.outputs
    ('Q_e', 'Q_i', 'Gamma_e')
    """
    _validate_references(model, guard)
    decoded = read_record(Path(path))
    data, location = decoded.data, format_path(Path(path))
    if data.verdict not in ("certified", "no-interval"):
        verdicts = {case.verdict for case in data.cases if case.verdict in REJECTING_VERDICTS}
        is_inconclusive = data.verdict == "rejected" and verdicts == {"inconclusive"}
        if not (is_inconclusive and uncertified):
            hint = (
                " No case failed, so load_record accepts it with uncertified=True."
                if is_inconclusive
                else ""
            )
            raise InputError(
                f"{location} is {data.verdict}, so its intervals are not served.{hint}",
                code="record-not-certified",
            )
    if data.in_memory:
        raise InputError(
            f"{location} was built from an in-memory model or table, which has no file hash to "
            "verify. Certify from files, or use `certificate.record`.",
            code="record-in-memory",
        )
    expected = ModelIdentity(data.model_sha256, data.model.digests, data.model.function)
    if (actual_sha256 := resolve_model_hash(model, expected)) != data.model_sha256:
        raise InputError(
            f"{location} is for the model with hash {data.model_sha256[:12]}, but `model` has the "
            f"hash {actual_sha256[:12]}. Certify this model, or load the record that matches it.",
            code="record-model-mismatch",
        )
    return Record(data, decoded.content, _load_guard(guard, data) if guard else None)


def _validate_references(model: object, guard: object) -> None:
    references = [model] if isinstance(model, str | PathLike) else model
    is_valid = isinstance(references, Collection) and all(
        isinstance(reference, str | PathLike) for reference in references
    )
    if not (is_valid and model):
        raise InputError(
            "`model` must be a path, a non-empty sequence of paths, or a SHA-256, but is "
            f"{model!r:.80}.",
            code="record-invalid-argument",
        )
    if not isinstance(guard, str | None):
        raise InputError(
            f"`guard` must be a string such as 'file.py:function', but is {guard!r:.80}.",
            code="record-invalid-argument",
        )


def _load_guard(reference: str, data: RecordData) -> GuardFunction:
    guard = data.guard
    if guard and guard.python:
        expected = ModelIdentity(guard.sha256, guard.files, guard.python)
        if resolve_model_hash(reference, expected) == guard.sha256:
            return build_guard(load_function(reference, Path.cwd(), trace_files=False), guard.takes)
    hint = "It has no Python guard. Omit `guard`."
    if guard and guard.python:
        hint = f"Pass {guard.python}, with its files unchanged, or certify this guard."
    raise InputError(
        f"{reference} is not the guard that this record was certified with. {hint}",
        code="record-guard-mismatch",
    )
