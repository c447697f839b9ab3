import pickle
import re

import numpy as np
import pytest
import yaml
from scipy.stats import binomtest

from pytest_conformal import certify
from pytest_conformal.report.summary import get_limitations, get_warnings
from pytest_conformal.scan.slicing import MAX_CLUSTER_COUNT, SliceCounter, Slicing
from pytest_conformal.spec.loading import load_spec
from pytest_conformal.spec.requirements import diff_requirements, extract_requirements
from support import MODEL_SHA256, raises_code

FAILURE_CODE = "coverage-slice-too-low"
ERROR_SCALES = {
    "x": lambda table: np.where(table["x"] > 0.9, 8, 1),
    "predicted y": lambda table: np.where(table["y_pred"] < 10, 8, 1),
    "mode": lambda table: np.where(table["mode"] == "TEM", 8, 1),
    None: lambda table: 1,
}


def build_spec(rng, column=None, row_count=2_000, group_size=None, cell_shape=(), **split_keys):
    """The errors are 8 times larger in a tenth of the rows, which `column` identifies."""

    def generate_table():
        table = {
            "x": rng.uniform(size=row_count),
            "mode": rng.choice(["ITG", "TEM"], row_count, p=[0.9, 0.1]),
            "y_pred": rng.uniform(0, 100, (row_count, *cell_shape)),
        }
        errors = (rng.normal(size=table["y_pred"].shape).T * np.transpose(scale(table))).T
        table["y"] = table["y_pred"] + errors
        if not group_size:
            return {"data": table}
        table["run"] = np.arange(row_count) // group_size
        return {"data": table, "group": {"column": "run", "scope": "table"}}

    scale = ERROR_SCALES[column]
    return {
        "model": {"sha256": MODEL_SHA256},
        "inputs": {"x": {}, "mode": {"type": "category"}},
        "outputs": {"y": {}},
        "calibration": generate_table(),
        "splits": {"test": generate_table() | {"coverage": "exchangeable"} | split_keys},
    }


def get_coverage_case(certificate, target="y"):
    return next(case for case in certificate.cases if case.name == f"coverage[test-{target}]")


def compute_covered_mask(certificate, table):
    lower, upper = certificate.record.interval("y", table["y_pred"])
    return (lower <= table["y"]) & (table["y"] <= upper)


@pytest.mark.parametrize("column", ["x", "predicted y", "mode"])
@pytest.mark.parametrize(
    "options", [{}, {"group_size": 20}, {"cell_shape": (3,)}], ids=["rows", "groups", "arrays"]
)
def test_undercovered_slice_fails_until_first_key_of_hint_is_set(rng, column, options):
    spec = build_spec(rng, column, **options)
    case = get_coverage_case(certify(spec))
    assert (case.verdict, case.code) == ("fail", FAILURE_CODE)
    assert case.figures["worst_slice"]["column"] == column
    key, section = re.search(r"`(.+?)` in `(\w+)", case.diagnostic.hint).groups()
    (spec["outputs"]["y"] if section == "outputs" else spec[section]).update(yaml.safe_load(key))
    assert certify(spec).verdict == "certified"


@pytest.mark.parametrize(
    "claim",
    [
        {"coverage": "conservative"},
        {"coverage": [0.85, 1]},
        {"coverage": "measured", "demonstrate": 0.8},
        {"slices": {"by": "mode", "min": 0.8}},
    ],
)
def test_every_kind_of_claim_tests_default_slices(rng, claim):
    assert get_coverage_case(certify(build_spec(rng, "x", **claim))).code == FAILURE_CODE


def test_joint_claim_is_sliced_by_prediction_without_suggesting_bins(rng):
    spec = build_spec(rng, "predicted y") | {"joint": True}
    case = get_coverage_case(certify(spec), "joint")
    assert (case.code, case.figures["worst_slice"]["column"]) == (FAILURE_CODE, "predicted y")
    assert "`by" not in case.diagnostic.hint


def test_slices_none_certifies_with_warning(rng):
    certificate = certify(build_spec(rng, "x", slices="none"))
    assert certificate.verdict == "certified"
    assert get_coverage_case(certificate).figures["default_slices"] is None
    assert sum("`slices: none`" in warning for warning in get_warnings(certificate)) == 1


def test_passing_slices_match_brute_force_counts_and_bound(rng):
    spec = build_spec(rng)
    certificate, test = certify(spec), spec["splits"]["test"]["data"]
    covered_mask = compute_covered_mask(certificate, test)
    slice_masks = [test["mode"] == "ITG", test["mode"] == "TEM"]
    for name in "x", "y_pred":
        indices = np.digitize(test[name], np.sort(spec["calibration"]["data"][name])[200::200])
        slice_masks += [indices == index for index in range(10)]
    tests = [binomtest(covered_mask[m].sum(), m.sum(), alternative="greater") for m in slice_masks]
    figures = get_coverage_case(certificate).figures
    slices = figures["default_slices"]
    assert (slices["tested"], slices["too_low"], slices["required"]) == (22, 0, 0.7)
    # An edge may be anywhere between two calibration values, which can move a few rows.
    expected_bound = min(result.proportion_ci().low for result in tests)
    assert slices["lower_bound"] == pytest.approx(expected_bound, abs=0.004)
    expected_coverage = min(result.statistic for result in tests)
    assert figures["worst_slice"]["coverage"] == pytest.approx(expected_coverage, abs=0.004)
    assert figures["false_alarm"] + slices["false_alarm"] == 0.01
    assert any(figures["worst_slice"]["slice"] in text for text in get_limitations(certificate))


@pytest.mark.parametrize("is_grouped", [False, True])
def test_correlated_misses_count_once(rng, is_grouped):
    """Six independent misses in one slice refute nothing, however many rows or cells they span."""
    options = {"group_size": 20} if is_grouped else {"cell_shape": (20,), "row_count": 100}
    spec = build_spec(rng, coverage=[0.7, 1], **options)
    test = spec["splits"]["test"]["data"]
    unit_ids = test["run"] if is_grouped else np.arange(100)
    test["mode"] = np.where(unit_ids < 6, "TEM", "ITG")
    test["y"][unit_ids < 4] += 50
    figures = get_coverage_case(certify(spec)).figures
    assert figures["worst_slice"]["slice"] == "mode = TEM"
    assert figures["worst_slice"]["coverage"] < 1 / 3
    assert figures["default_slices"]["too_low"] == 0


def test_missing_values_and_unseen_categories_have_separate_slices(rng):
    spec = build_spec(rng, coverage=[0.7, 1])
    spec["inputs"]["x"] = {"missing": "allow"}
    test = spec["splits"]["test"]["data"]
    test["x"][:40], test["mode"][40:80] = np.nan, "KBM"
    for rows, name in (slice(40), "x missing"), (slice(40, 80), "mode = any other category"):
        test["y"][:80] = test["y_pred"][:80] + 0.1
        test["y"][rows] += 50
        case = get_coverage_case(certify(spec))
        assert (case.code, case.figures["worst_slice"]["slice"]) == (FAILURE_CODE, name)
        assert (case.figures["worst_slice"]["total"], case.figures["worst_slice"]["covered"]) == (
            40,
            0,
        )


@pytest.mark.parametrize(
    ("confidence", "split_keys", "expected", "is_loosened"),
    [
        (0.9, {"slices": {"by": "x", "min": 0.8}}, 0.7, False),
        (0.95, {"slices": {"by": "x", "min": 0.9}}, 0.85, False),
        (0.9, {"slices": {"by": "x", "min": 0.5}}, 0.5, True),
        (0.9, {"demonstrate": 0.6}, 0.6, True),
        (0.9, {"slices": "none"}, 0, True),
    ],
)
def test_weaker_claim_lowers_slice_minimum_and_is_loosened(
    project, confidence, split_keys, expected, is_loosened
):
    split = {"data": "test.csv", "coverage": "exchangeable"}
    approved, current = (
        load_spec(project.write_spec(confidence=confidence, splits={"test": split | keys})).spec
        for keys in ({}, split_keys)
    )
    assert current.get_min_slice_coverage("test", "y") == expected
    changes = diff_requirements(extract_requirements(approved), extract_requirements(current))
    assert any(change.is_loosened for change in changes) == is_loosened


def test_unknown_slices_keyword_is_rejected(project):
    split = {"data": "test.csv", "coverage": "exchangeable", "slices": "off"}
    with raises_code("spec-unknown-choice"):
        load_spec(project.write_spec(splits={"test": split}))


def test_zero_predictions_get_one_slice_beside_deciles_of_the_rest():
    values = np.concatenate([-np.arange(1, 51) / 3, np.zeros(900), np.arange(1, 51) / 3])
    slicing = Slicing.from_values("y", values, separate_zeros=True, is_reference=True)
    assert np.bincount(slicing.assign_slices(values)).tolist() == [10] * 5 + [900] + [10] * 5


def test_count_size_is_independent_of_group_count(rng):
    slicing, sizes = Slicing.from_categories("mode", ["a", "b"]), set()
    for group_count in 2 * MAX_CLUSTER_COUNT, 50 * MAX_CLUSTER_COUNT:
        codes, covered_mask = rng.integers(2, size=group_count), rng.uniform(size=group_count) < 0.9
        counts = SliceCounter(slicing, codes, np.arange(group_count)).count_units(covered_mask)
        actual = [entry.counts.covered_count for entry in counts.iter_slices(1)]
        assert actual == [covered_mask[codes == code].sum() for code in (0, 1)]
        sizes.add(len(pickle.dumps(counts)))
    assert len(sizes) == 1
