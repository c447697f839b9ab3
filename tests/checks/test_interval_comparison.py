"""The comparison of bins, cells and interval scores, also after a change of settings."""

from copy import replace

import numpy as np
import pytest
from msgspec import UNSET
from scipy.stats import norm

from pytest_conformal.api import Pipeline
from pytest_conformal.records.schema import History
from pytest_conformal.spec.loading import load_spec_from_mapping
from support import MODEL_SHA256

BINS = {"by": {"column": "x", "edges": [0.05, 0.5]}}
parametrize_format = pytest.mark.parametrize("is_legacy", [False, True])


def generate_table(seed, scale=1.0, row_count=1_000, shape=()):
    """`scale` is the errors' standard deviation, or a function from x to it."""
    rng = np.random.default_rng(seed)
    x, predictions = rng.uniform(size=row_count), rng.uniform(200, 900, (row_count, *shape))
    errors = rng.normal(size=predictions.shape) * (scale(x) if callable(scale) else scale)
    return {"x": x, "y": predictions + errors, "y_pred": predictions, "y_std": 1 + 0 * errors}


def run_pipeline(table, approved=None, calibration_keys=(), **keys):
    test = generate_table(99, row_count=100, shape=table["y"].shape[1:])
    spec = {
        "model": {"sha256": MODEL_SHA256},
        "outputs": ["y"],
        "calibration": {"data": table, **dict(calibration_keys)},
        "splits": {"test": {"data": test, "coverage": "conservative"}},
    }
    return Pipeline(load_spec_from_mapping(spec | keys), History(approved), "m").run()


def build_baseline(table, is_legacy=False, **keys):
    record = run_pipeline(table, **keys).record_data
    if is_legacy:
        return replace(record, format=2, outputs={"y": replace(record.outputs["y"], summary=UNSET)})
    return record


def compare_table(approved, table, **keys):
    cases = run_pipeline(table, approved, **keys).cases
    return next(case for case in cases if case.name == "regression[y]")


def get_failures(case):
    return {(failure["statistic"], failure["bin"]) for failure in case.figures["failures"]}


def test_summary_matches_closed_form_for_normal_errors():
    row_count, quantile = 40_000, norm.isf(0.05)
    summary = build_baseline(generate_table(0, row_count=row_count)).outputs["y"].summary
    overshoot_moments = [
        2 * norm.expect(lambda z, power=power: (z - quantile) ** power, lb=quantile)
        for power in (1, 2)
    ]
    score_std = 20 * np.sqrt(overshoot_moments[1] - overshoot_moments[0] ** 2)
    assert summary.interval_scores == pytest.approx(
        [2 * quantile + 20 * overshoot_moments[0]], 0.02
    )
    assert 0.9 < summary.interval_score_errors[0] * 200 / score_std < 1.3
    assert summary.half_width_errors * 200 == pytest.approx([0.3 / 2 / norm.pdf(quantile)], rel=0.2)


def test_rows_that_repeat_within_groups_do_not_reduce_standard_errors():
    table = generate_table(0, row_count=500)
    repeated = {name: np.repeat(values, 10) for name, values in table.items()}
    repeated |= {"x": np.arange(5_000), "run": np.arange(5_000) // 10}
    rows = build_baseline(table).outputs["y"].summary
    groups = build_baseline(repeated, calibration_keys={"group": "run"}).outputs["y"].summary
    assert groups.unit_counts == rows.unit_counts == (500,)
    assert groups.interval_score_errors == pytest.approx(rows.interval_score_errors, rel=0.25)


@parametrize_format
def test_gross_errors_on_few_rows_fail_interval_score(is_legacy):
    approved = build_baseline(generate_table(0, row_count=5_000), is_legacy)
    assert compare_table(approved, generate_table(1, row_count=5_000)).verdict == "pass"
    table = generate_table(1, lambda x: np.where(x < 0.03, 30, 0.95), row_count=5_000)
    assert get_failures(compare_table(approved, table)) == {("interval score", None)}


@parametrize_format
def test_failure_names_the_bin(is_legacy):
    approved = build_baseline(generate_table(0), is_legacy, calibration_keys=BINS)
    table = generate_table(1, lambda x: np.where(x < 0.05, 4, 0.9))
    case = compare_table(approved, table, calibration_keys=BINS)
    assert ("half-width", "x < 0.05") in get_failures(case)
    assert ("half-width", None) not in get_failures(case)
    assert "x < 0.05" in case.message


def test_rare_bin_of_large_table_is_compared():
    keys = {"calibration_keys": {"by": {"column": "x", "edges": [2e-4]}}}
    approved = build_baseline(generate_table(0, row_count=400_000), **keys)
    for factor, verdict in ((1, "pass"), (3, "fail")):
        table = generate_table(1, lambda x, k=factor: np.where(x < 2e-4, k, 1), 400_000)
        assert compare_table(approved, table, **keys).verdict == verdict


@parametrize_format
@pytest.mark.parametrize("cover", ["cells", "whole"])
def test_failure_names_the_cell(cover, is_legacy):
    keys, scale = {"outputs": {"y": {"cover": cover}}}, np.ones((20, 20))
    approved = build_baseline(generate_table(0, scale, 300, scale.shape), is_legacy, **keys)
    assert compare_table(approved, generate_table(1, 1, 300, scale.shape), **keys).verdict == "pass"
    scale[3, 7] = 20
    case = compare_table(approved, generate_table(1, scale, 300, scale.shape), **keys)
    assert {location for _, location in get_failures(case)} == {"cell 3, 7"}
    assert "cell 3, 7" in case.message


def test_array_of_another_shape_is_compared_overall():
    approved = build_baseline(generate_table(0, shape=(4,)))
    assert compare_table(approved, generate_table(1, shape=(6,))).verdict == "pass"
    assert compare_table(approved, generate_table(1, 2, shape=(6,))).verdict == "fail"


def test_insignificant_widening_above_cap_in_small_bin_gives_warning():
    approved = build_baseline(generate_table(0, row_count=400), calibration_keys=BINS)
    table = generate_table(0, lambda x: np.where(x < 0.05, 1.7, 1), 400)
    case = compare_table(approved, table, calibration_keys=BINS)
    assert case.verdict == "pass"
    assert "x < 0.05" in case.diagnostic.warnings[0]


@parametrize_format
@pytest.mark.parametrize("is_reversed", [False, True])
@pytest.mark.parametrize(
    "keys",
    [
        {"confidence": 0.99},
        {"joint": True},
        {"outputs": {"y": {"transform": "log"}}},
        {"outputs": {"y": {"cover": "whole"}}},
        {"calibration_keys": {"guarantee": {"probability": 0.99}}},
    ],
    ids=str,
)
def test_changed_settings_are_compared_like_with_like(keys, is_reversed, is_legacy):
    approved_keys, current_keys = (keys, {}) if is_reversed else ({}, keys)
    approved = build_baseline(generate_table(0, shape=(3,)), is_legacy, **approved_keys)
    case = compare_table(approved, generate_table(0, shape=(3,)), **current_keys)
    assert case.verdict == "pass"
    assert case.figures["widening"] == pytest.approx(0, abs=1e-4)
    assert (
        compare_table(approved, generate_table(1, 2, shape=(3,)), **current_keys).verdict == "fail"
    )


def shift_to_negative_values(table):
    return table | {name: table[name] - 500 for name in ("y", "y_pred")}


@pytest.mark.parametrize(
    ("approved_keys", "current_keys", "table"),
    [
        ({"confidence": 0.99}, {}, generate_table(1, row_count=50)),
        ({"outputs": {"y": {"transform": "log"}}}, {}, shift_to_negative_values(generate_table(1))),
        ({}, {"outputs": {"y": {"transform": "log", "score": "normalized"}}}, generate_table(1)),
    ],
)
def test_incomparable_settings_are_inconclusive_until_waived(approved_keys, current_keys, table):
    approved = build_baseline(generate_table(0), **approved_keys)
    case = compare_table(approved, table, **current_keys)
    assert (case.verdict, case.code) == ("inconclusive", "regression-incomparable")
    waivers = [{"case": "regression[y]", "model": MODEL_SHA256, "reason": "Reviewed."}]
    assert compare_table(approved, table, waivers=waivers, **current_keys).verdict == "waived"
