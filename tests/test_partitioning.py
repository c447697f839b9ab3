"""A table gives the same result in any batches, in any chunks."""

import copy
import json
import pickle
from itertools import pairwise, starmap

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from comparison import find_differences
from pytest_conformal import certify
from pytest_conformal.resources import FileManifest
from pytest_conformal.scan import calibration, dependence, tables
from pytest_conformal.scan.accumulators import Reduction
from pytest_conformal.scan.chunks import Chunk
from pytest_conformal.scan.reader import TableReader
from pytest_conformal.spec.loading import load_spec
from pytest_conformal.surrogate import Surrogate
from random_specs import RandomSpec
from support import REPOSITORY


def split_batches_randomly(patch, rng):
    select_batches = Chunk.select_batches

    def select_split_batches(*arguments):
        for batch in select_batches(*arguments):
            cuts = rng.integers(batch.row_count, size=rng.integers(1, 9))
            edges = np.unique([0, batch.row_count, *cuts]).tolist()
            yield from starmap(batch.slice_rows, pairwise(edges))

    patch.setattr(Chunk, "select_batches", select_split_batches)
    list_chunks = TableReader.list_chunks
    patch.setattr(
        TableReader, "list_chunks", lambda reader, _=None: list_chunks(reader, chunk_size)
    )
    chunk_size = int(rng.integers(50, 500))


def verify_merges_are_pure(patch):
    add_states = Reduction.add_states

    def add_states_twice(reduction, states):
        states, previous = pickle.loads(pickle.dumps(states)), copy.copy(reduction)
        previous.states = list(reduction.states)
        add_states(reduction, states)
        # Merging again gives the same result only if the first merge changed no operand.
        merged = pickle.dumps(reduction.states)
        add_states(previous, states)
        assert pickle.dumps(previous.states) == merged

    patch.setattr(Reduction, "add_states", add_states_twice)


def compute_record(spec):
    certificate = certify(spec)
    assert certificate.serialized_record, [case.message for case in certificate.cases]
    record = json.loads(certificate.serialized_record.text)
    return {key: value for key, value in record.items() if key != "checksum"}


@settings(max_examples=8, deadline=None)
@given(spec_seed=st.integers(0, 10_000), partition_seed=st.integers(0, 10_000))
@example(spec_seed=-1, partition_seed=0)
def test_any_partition_and_merge_order_give_same_record(spec_seed, partition_seed):
    generator = RandomSpec(abs(spec_seed))
    if spec_seed < 0:  # ungrouped arrays under `cover: cells`, which discard their low scores
        generator.is_joint = generator.is_grouped = False
        generator.shapes, generator.outputs = {"u": (4,), "v": (2, 3)}, {"u": {}, "v": {}}
    spec = generator.build_spec()
    if spec_seed < 0:
        spec["calibration"] = generator.build_table(0)
    spec["splits"]["test"]["slices"] = {"by": ["a", "c", "prediction"], "min": 0.5}
    spec["training"] = generator.build_table(2_000)
    with pytest.MonkeyPatch.context() as patch:
        # Below the table size, so that the bounded accumulators evict rows.
        patch.setattr(calibration, "_MAX_SAMPLE_SIZE", 300)
        patch.setattr(tables, "_MAX_SPLIT_SAMPLE_SIZE", 300)
        patch.setattr(dependence, "_MAX_DISTINCT_ROW_COUNT", 100)
        expected = compute_record(spec)
        split_batches_randomly(patch, np.random.default_rng(partition_seed))
        verify_merges_are_pure(patch)
        actual = compute_record(spec)
    assert list(find_differences(actual, expected, 1e-9)) == []  # sums of floats are reordered


def test_unpickled_surrogate_loads_its_model_and_guard_again():
    manifest = FileManifest.from_spec(load_spec(REPOSITORY / "specs/ec.yaml"))
    surrogate = Surrogate.from_manifest(manifest, {})
    fractions = np.linspace(0, 1, 50)
    inputs = {n: low + fractions * (high - low) for n, (low, high) in surrogate.spec.domain.items()}
    expected = surrogate.predict(inputs), surrogate.compute_accepted_mask(inputs)
    restored = pickle.loads(pickle.dumps(surrogate))
    actual = restored.predict(inputs), restored.compute_accepted_mask(inputs)
    np.testing.assert_equal(actual, expected)
