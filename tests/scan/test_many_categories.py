"""The functions that process all names of a batch at once equal those that process one name."""

import hashlib
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_conformal import categories
from pytest_conformal.categories import canonicalize, canonicalize_names, get_natural_sort_key
from pytest_conformal.category_arrays import (
    IN_MEMORY_OBJECTS,
    CategoryNames,
    find_missing_objects,
    format_category,
    format_distinct_categories,
)
from pytest_conformal.conformal.binning import MAX_BIN_COUNT
from pytest_conformal.io.tables import Categorical
from pytest_conformal.scan.categories import _find_first_names, _select_first
from pytest_conformal.scan.rows import CategoryEncoder
from support import generate_stored_columns

SPELLINGS = [
    *("7", "7.0", "+7.", "-7.00", "007", "1.50", ".5", "1e+3", "1e3", "1_0", "\u0667", "-0.0"),
    *("2024/01/31", "2024-01-31 10:00:00.50+01:00", "2024-01-31T00:00Z", "2024-13-01"),
    *("1 day", "-1 days +23:00:00", "10:00:00.0", "True", "FALSE", "inf", "-Infinity", "nan"),
    *("", " ", "\u2003", "\n", "\0", "part", "e", "-"),
]
NAME_LISTS = st.lists(st.lists(st.sampled_from(SPELLINGS), max_size=2).map("".join), max_size=12)
SEEDED = settings(derandomize=True, max_examples=200, deadline=None)


@pytest.mark.parametrize("names", [SPELLINGS, ["7.0", "1\n2.0", "True"], []])
def test_each_spelling_is_canonicalized(names):
    assert canonicalize_names(names) == list(map(canonicalize, names))


@SEEDED
@given(NAME_LISTS, st.integers(1, 8))
def test_canonical_names_and_first_names_equal_the_scalar_functions(names, count):
    assert canonicalize_names(names) == list(map(canonicalize, names))
    assert _select_first(names, count) == sorted(names, key=get_natural_sort_key)[:count]


@pytest.mark.parametrize(
    "values", [["a", "", 0, 7], ["a", "", np.nan, 0.0, 7.0], [True, None, b"", np.str_("a"), 1]]
)
def test_names_and_missing_values_equal_format_category(values):
    names = list(map(format_category, values))
    assert format_distinct_categories(values) == names
    assert find_missing_objects(np.array(values, object)).tolist() == [not name for name in names]


def test_first_names_are_distinct_if_two_values_have_one_name():
    values = [None, *range(2_000), *map(str, range(2_000))]
    column = Categorical.from_values(values, np.arange(len(values)), IN_MEMORY_OBJECTS)
    assert _find_first_names(column) == set(map(str, range(MAX_BIN_COUNT + 1)))


def test_digests_are_those_that_records_store():
    expected = hashlib.blake2b(b"7", digest_size=8).digest()
    names = CategoryNames(["7", "a", " 7.0"])
    assert names.compute_digests(np.array([2])).tobytes() == expected
    assert names.compute_digests(np.array([0, 2, 0])).tobytes() == 3 * expected
    assert names.compute_digests(np.array([], int)).size == 0


def test_encoder_numbers_groups_in_row_order_after_pickling():
    encoder = CategoryEncoder()
    assert encoder.encode(Categorical.from_strings(["b", "7.0", "b"])).tolist() == [0, 1, 0]
    encoder = pickle.loads(pickle.dumps(encoder))
    column = Categorical.from_strings(["7", "c", "d", "unused"], np.array([2, 0, 1]))
    assert encoder.encode(column).tolist() == [2, 1, 3]
    assert encoder.names == ["b", "7", "d", "c"]


def test_few_selected_rows_keep_only_their_categories():
    column = Categorical.from_strings(["a", "b", "NA", "c", "d"]).take_rows(np.array([3, 2, 3]))
    assert [column.names[code] for code in column.codes] == ["c", "", "c"]
    assert len(column.names) == len(column.values) == 2
    assert column.to_objects()[0] == "c"


def test_distinct_categories_are_hashed_once_and_not_parsed(project, monkeypatch):
    rng, row_count, calls = np.random.default_rng(0), 20_000, []
    for name in ("cal", "test"):
        parts = {"part": [f"{name}-{index}" for index in range(row_count)]}
        project.write_table(f"{name}.csv", generate_stored_columns(rng, row_count) | parts)
    project.write_spec(inputs={"part": {"type": "category"}, "x": {}})

    def record_calls(module, name):
        function = getattr(module, name)
        monkeypatch.setattr(
            module, name, lambda *args, **keys: calls.append(name) or function(*args, **keys)
        )

    record_calls(hashlib, "blake2b")
    record_calls(categories, "_parse_timestamp")
    assert project.certify().record_data
    assert calls.count("blake2b") <= 2 * row_count + 100
    assert calls.count("_parse_timestamp") < row_count / 2
