"""Stale stored predictions, in a table whose rows have changed."""

import msgspec
import numpy as np
import pytest

from pytest_conformal.api import Pipeline
from pytest_conformal.records.schema import History, RecordHeader
from pytest_conformal.spec.loading import load_spec_from_mapping
from support import generate_stored_columns

ROW_COUNT = 2_000


def run_pipeline(calibration, previous=None):
    """The model's hash and the test table are new if `previous` is passed."""
    test = generate_stored_columns(np.random.default_rng(2 if previous else 1), 200)
    spec = {
        "model": {"sha256": ("cd" if previous else "ab") * 32},
        "outputs": ["y"],
        "calibration": {"data": calibration},
        "splits": {"test": {"data": test, "coverage": "conservative"}},
    }
    texts = [previous.serialized_record.text] if previous else []
    headers = tuple(msgspec.json.decode(text, type=RecordHeader) for text in texts)
    return Pipeline(load_spec_from_mapping(spec), History(None, headers), "m").run()


def is_stale(previous_table, table):
    cases = run_pipeline(table, run_pipeline(previous_table)).cases
    return "model-stale-predictions" in {case.code for case in cases}


def select_rows(table, rows):
    return {name: values[rows] for name, values in table.items()}


def generate_table(row_count=ROW_COUNT):
    return generate_stored_columns(np.random.default_rng(7), row_count)


@pytest.mark.parametrize("row_count", [ROW_COUNT, 300_000])
@pytest.mark.parametrize("rows", [slice(1, None), slice(None, None, -2)], ids=str)
def test_removed_or_added_rows_do_not_hide_stale_predictions(rows, row_count):
    table = generate_table(row_count)
    subset = select_rows(table, rows)
    assert is_stale(table, subset)
    assert is_stale(subset, table)
    assert not is_stale(table, subset | {"y_pred": subset["y_pred"] + 0.01})


def test_stale_predictions_are_detected_among_repeated_labels():
    table = generate_table()
    table |= {name: np.maximum(table[name], 0) for name in ("y", "y_pred")}
    assert is_stale(table, select_rows(table, np.arange(ROW_COUNT) != table["y"].argmin()))


def test_one_changed_prediction_on_the_same_rows_is_not_stale():
    table = generate_table()
    assert not is_stale(table, table | {"y_pred": table["y_pred"] + (np.arange(ROW_COUNT) == 0)})


def test_models_that_agree_only_on_a_constant_are_not_stale():
    table = generate_table()
    table["y_pred"] = 1.0 * (np.arange(ROW_COUNT) < 3)
    assert not is_stale(table, select_rows(table | {"y_pred": 2 * table["y_pred"]}, slice(1, None)))
