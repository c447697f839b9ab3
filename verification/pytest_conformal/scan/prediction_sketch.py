"""A bottom-k sketch of a table's stored predictions, which identifies them in any set of rows.

A row's key is the hash of its labels. Two tables that share rows keep many of the same keys.
"""

from dataclasses import dataclass

import numpy as np

from pytest_conformal.arrays import HashArray
from pytest_conformal.records.schema import PredictionSketch
from pytest_conformal.scan.batch import ScoredBatch
from pytest_conformal.scan.hashing import compute_row_hashes
from pytest_conformal.spec.schema import Spec
from pytest_conformal.surrogate.output_mapping import get_component_names

_SKETCH_SIZE = 64
_MAX_KEY_COLUMN_COUNT = 2  # these are hashed for every row
# Different models can agree on a few values, such as zero or a clipping limit.
_MIN_DISTINCT_MATCH_COUNT = 8


@dataclass(frozen=True)
class _Entries:
    keys: HashArray
    totals: HashArray  # (keys, 2): the number of rows, and the sum of their prediction hashes
    label_checksum: int  # of the inverted keys of all rows, since a label of 0 has the key 0


class PredictionSketchAccumulator:
    def __init__(self, spec: Spec) -> None:
        outputs = sorted(spec.model_outputs)
        self._key_columns = outputs[:_MAX_KEY_COLUMN_COUNT]
        self._prediction_columns = [
            column for name in outputs for column in get_component_names(spec, name).values()
        ]

    def summarize_batch(self, batch: ScoredBatch) -> _Entries:
        keys = compute_row_hashes(batch.rows, self._key_columns)
        rows = batch.rows.filter(keys <= _find_lowest_keys(keys)[-1])
        columns = [column for column in self._prediction_columns if column in rows.numbers]
        totals = np.column_stack([np.ones(len(rows), np.uint64), compute_row_hashes(rows, columns)])
        return _sum_by_key(compute_row_hashes(rows, self._key_columns), totals, int((~keys).sum()))

    def merge_states(self, left: _Entries, right: _Entries) -> _Entries:
        return _sum_by_key(
            np.concatenate([left.keys, right.keys]),
            np.concatenate([left.totals, right.totals]),
            (left.label_checksum + right.label_checksum) % 2**64,
        )

    def finalize_state(self, state: _Entries) -> PredictionSketch:
        # The row count is part of the key, since sums over different rows cannot be compared.
        row_counts, prediction_hashes = state.totals.T
        keys = (state.keys ^ state.keys >> np.uint64(24)) + row_counts
        return PredictionSketch(
            label_checksum=f"{state.label_checksum:016x}",
            keys=keys.astype(">u4").tobytes(),
            prediction_hashes=(prediction_hashes >> np.uint64(32)).astype(">u4").tobytes(),
        )


def has_same_predictions(previous: PredictionSketch, current: PredictionSketch) -> bool:
    """Whether two different sets of rows have equal predictions in every sketched row they share.

    On the same rows, the checksum of all predictions is exact, so the sketch is not used.
    """
    previous_hashes, current_hashes = decode_sketch(previous), decode_sketch(current)
    shared_keys = previous_hashes.keys() & current_hashes.keys()
    return (
        previous.label_checksum != current.label_checksum
        and all(previous_hashes[key] == current_hashes[key] for key in shared_keys)
        and len({current_hashes[key] for key in shared_keys}) >= _MIN_DISTINCT_MATCH_COUNT
    )


def decode_sketch(sketch: PredictionSketch) -> dict[int, int]:
    """Return the hash of the predictions for each key."""
    keys, hashes = (np.frombuffer(data, ">u4") for data in (sketch.keys, sketch.prediction_hashes))
    return dict(zip(keys.tolist(), hashes.tolist(), strict=True))


def _find_lowest_keys(keys: HashArray) -> HashArray:
    """Return the lowest distinct keys. The partition avoids a sort, unless it has duplicates."""
    index = min(_SKETCH_SIZE, len(keys)) - 1
    lowest_keys = np.unique(np.partition(keys, index)[: index + 1])
    return lowest_keys if len(lowest_keys) > index else np.unique(keys)[:_SKETCH_SIZE]


def _sum_by_key(keys: HashArray, totals: HashArray, label_checksum: int) -> _Entries:
    unique_keys, indices = np.unique(keys, return_inverse=True)
    sums = np.zeros((len(unique_keys), 2), np.uint64)
    np.add.at(sums, indices, totals)
    return _Entries(unique_keys[:_SKETCH_SIZE], sums[:_SKETCH_SIZE], label_checksum)
