"""A model's hash and its predictions must change together, so both are compared with history."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from functools import partial

import numpy as np

from pytest_conformal.arrays import FloatArray, map_cell_blocks, take_cells, transform_rows
from pytest_conformal.records.schema import History, PredictionFingerprint, TableEntry
from pytest_conformal.scan.batch import LabelledPredictions
from pytest_conformal.scan.prediction_sketch import decode_sketch, has_same_predictions
from pytest_conformal.scan.results import LabelledTable
from pytest_conformal.spec.loading import SpecFile
from pytest_conformal.spec.schema import Spec

_PROJECTION_COUNT = 4
# Hardware differs in rounding, so a change must exceed both of these fractions: of the mean
# absolute error, and of the predictions' root mean square.
_ERROR_TOLERANCE, _MAGNITUDE_TOLERANCE = 1e-2, 1e-5
# The dump of these spec keys is hashed into `basis`. If its text changes, the fingerprints of
# released records are silently no longer compared.
_BASIS_KEYS = {
    "inputs": {"__all__": {"type", "columns"}},
    "outputs": {"__all__": {"transform", "score", "prediction", "std", "lower", "upper"}},
    "model": {"returns", "takes"},
}


def compute_fingerprint(spec: Spec, table: LabelledTable) -> PredictionFingerprint | None:
    """Return None unless the model is Python code, which alone can read an unhashed file."""
    if not (spec.model.python or spec.model.estimator_file):
        return None
    row_hashes = table.sample.row_hashes
    excluded = {"outputs": set(spec.derived_outputs)}  # they can change while the model does not
    settings = spec.model_dump(include=_BASIS_KEYS, exclude=excluded)  # type: ignore[arg-type]
    basis = f"{len(row_hashes)} {row_hashes.sum()} {settings}"
    # Signs come from the row hashes, so that the order of rows does not matter.
    bit_indices = np.arange(64 - _PROJECTION_COUNT, 64, dtype=np.uint64)[:, None]
    signs = 1 - 2.0 * (row_hashes >> bit_indices & 1)
    frequencies = np.sqrt(np.arange(2, 2 + _PROJECTION_COUNT))[:, None]
    projections = {}

    def project_cells(labelled: LabelledPredictions, cells: slice) -> FloatArray:
        values = _combine_model_outputs(take_cells(labelled, cells))
        # Aperiodic weights, so that changes in different cells do not cancel.
        cell_weights = np.cos(frequencies * (cells.start + np.arange(values.shape[1])) ** 2)
        return np.asarray(((signs @ values) * cell_weights).sum(axis=1))

    for name in spec.model_outputs:
        labelled = table.sample.outputs[name]
        block_sums = map_cell_blocks(partial(project_cells, labelled), *labelled.labels.shape)
        sums = np.sum(block_sums, axis=0) / math.sqrt(labelled.labels.size)
        projections[name] = tuple(float(f"{value:.9g}") for value in sums)
    return PredictionFingerprint(
        basis=hashlib.sha256(basis.encode()).hexdigest()[:16], projections=projections
    )


class RecordedTables:
    """The labelled tables of all previous records, indexed so that no search visits them all."""

    def __init__(self, history: History) -> None:
        self._entries = [
            (header.model_sha256, entry)
            for header in history.previous_records
            for entry in (header.calibration, *header.splits.values())
            if entry
        ]
        self._indices_by_key = defaultdict[Hashable, list[int]](list)
        for index, (_, entry) in enumerate(self._entries):
            for key in _iter_search_keys(entry):
                self._indices_by_key[key].append(index)
        self.fingerprinted_sha256s = {
            sha256 for sha256, entry in self._entries if entry.fingerprint
        }

    def find_entries(self, keys: Iterable[Hashable]) -> list[tuple[str, TableEntry]]:
        """Return, in order, each table that has one of `keys`, with its record's model hash."""
        indices = {index for key in keys for index in self._indices_by_key.get(key, ())}
        return [self._entries[index] for index in sorted(indices)]


def validate_predictions_are_fresh(
    source: SpecFile, table: LabelledTable, model_sha256: str, recorded: RecordedTables
) -> None:
    """Raise an InputError if the stored predictions were recorded only for other model hashes."""
    if not (sketch := table.prediction_sketch):
        return
    keys = [table.predictions_checksum, *decode_sketch(sketch).items()]
    recorded_hashes = [
        recorded_sha256
        for recorded_sha256, entry in recorded.find_entries(keys)
        if entry.predictions_checksum == table.predictions_checksum
        or (entry.prediction_sketch and has_same_predictions(entry.prediction_sketch, sketch))
    ]
    if recorded_hashes and model_sha256 not in recorded_hashes:
        problem = (
            f"is new, but the predictions in {table.summary.name} equal those of model "
            f"{recorded_hashes[0][:12]} on the rows that were compared, so they are stale. "
            "Predict again with the new model (or, if the previous hash was a mistake, delete its "
            "record from the reports directory, and withdraw any approval of it)."
        )
        raise source.make_error(problem, "model", "sha256", code="model-stale-predictions")


def validate_predictions_match_hash(
    source: SpecFile, table: LabelledTable, model_sha256: str, recorded: RecordedTables
) -> None:
    """Raise an InputError if `model_sha256` was recorded with other predictions on these rows."""
    if model_sha256 not in recorded.fingerprinted_sha256s:
        return
    if not (current := compute_fingerprint(source.spec, table)):
        return
    for recorded_sha256, entry in recorded.find_entries([current.basis]):
        if recorded_sha256 != model_sha256 or not (previous := entry.fingerprint):
            continue
        for name in source.spec.model_outputs:
            change = _compute_rms(
                np.subtract(current.projections[name], previous.projections[name])
            )
            errors, magnitudes = transform_rows(_summarize_rows, table.sample.outputs[name])
            magnitude = _compute_rms(magnitudes)
            if change > max(_ERROR_TOLERANCE * errors.mean(), _MAGNITUDE_TOLERANCE * magnitude):
                problem = (
                    f"has the hash of a previous record ({model_sha256[:12]}), but its predictions "
                    f"of {name} on the same rows of {table.summary.name} differ by about "
                    f"{change:.2g}. A dependency that is not hashed has changed. Add it to "
                    "`files`: a file that native code opens, or your list of package versions."
                )
                raise source.make_error(problem, "model", code="model-unhashed-change")


def _iter_search_keys(entry: TableEntry) -> Iterator[Hashable]:
    """Only a table that shares one of these with `entry` can be compared with it."""
    yield entry.predictions_checksum
    if entry.prediction_sketch:
        yield from decode_sketch(entry.prediction_sketch).items()
    if entry.fingerprint:
        yield entry.fingerprint.basis


def _combine_model_outputs(labelled: LabelledPredictions) -> FloatArray:
    """Return one array that depends on the point prediction and on the model's std or quantiles."""
    prediction = labelled.prediction
    return np.asarray(prediction.point_prediction + labelled.score.compute_model_scale(prediction))


def _summarize_rows(labelled: LabelledPredictions) -> tuple[FloatArray, FloatArray]:
    """Return each row's mean absolute error, and the root mean square of the model's outputs."""
    errors = np.abs(labelled.labels - labelled.prediction.point_prediction)
    return errors.mean(axis=1), np.sqrt(np.mean(_combine_model_outputs(labelled) ** 2, axis=1))


def _compute_rms(values: FloatArray) -> float:
    return float(np.sqrt(np.mean(values**2)))
