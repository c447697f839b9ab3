"""Every check has a passing and a rejecting example, and a waiver applies to one case."""

import numpy as np
import pytest

from pytest_conformal.checks.runner import CHECKS
from pytest_conformal.conformal import mapie_quantile
from support import MODEL_SHA256, get_rejecting_cases, raises_code

TEST_SPLIT = {"data": "test.csv", "coverage": "exchangeable"}
CLOSED_LOOP = {"python": "m.py:simulate", "reference": "reference.json"}
VALID_SPEC = {
    "model": {"python": "m.py:predict"},
    "inputs": ["x"],
    "splits": {"test": TEST_SPLIT | {"demonstrate": 0.8, "slices": {"by": "x", "min": 0.75}}},
    "guard": {"box": {"x": [0, 1]}, "min_served": 0.9},
    "domain": {"x": [0, 1]},
    "robustness": {"radius": 1e-3},
    "closed_loop": CLOSED_LOOP | {"tolerances": {"end": 0.5}},
}
NO_INTERVAL_SPEC = {
    "model": {"python": "m.py:predict"},
    "no_interval": "none",
    "calibration": None,
    "splits": None,
}
REJECTING_OVERRIDES = {
    "no_interval": {"model": {"python": "absent.py:predict"}},
    "exact_rank": {},  # the test patches MAPIE's threshold instead
    "width": {"outputs": {"y": {"max_half_width": 0.001}}},
    "coverage": {"splits": {"test": TEST_SPLIT | {"coverage": [0.97, 1]}}},
    "demonstrate": {"splits": {"test": TEST_SPLIT | {"demonstrate": 0.95}}},
    "slices": {"splits": {"test": TEST_SPLIT | {"slices": {"by": "x", "min": 0.99}}}},
    "overlap": {"training": {"data": "test.csv"}},
    "independence": {"calibration": {"data": "sorted.csv"}},
    "toward": {"calibration": {"data": "cal.csv", "toward": "small.csv"}},
    "guard": {"guard": {"box": {"x": [0, 0.5]}, "min_served": 0.9}},
    "bounds": {"outputs": {"y": {"bounds": [0, 0.9]}}},
    "robustness": {"robustness": {"radius": 0.5}},
    "closed_loop": {"closed_loop": CLOSED_LOOP | {"tolerances": {"end": 0.01}}},
    "regression": {"model": {"python": "m.py:predict_with_bias"}},
}


@pytest.fixture
def project(project, rng):
    for filename in ("cal.csv", "test.csv"):
        x = rng.uniform(size=1_000)
        project.write_table(filename, {"x": x, "y": x + 0.01 * rng.normal(size=1_000)})
    project.write_table("sorted.csv", {"x": x, "y": x + np.linspace(0, 0.02, 1_000)})
    project.write_table("small.csv", {"x": x[:5]})
    project.write_file(
        "specs/m.py",
        "def predict(x): return x\n"
        "def predict_with_bias(x): return x + 0.02\n"
        "def simulate(predict): return {'end': predict([0.5])[0]}\n",
    )
    project.write_file("specs/reference.json", '{"end": 0.6}')
    return project


@pytest.mark.parametrize("check_name", [check.__name__.rpartition(".")[2] for check in CHECKS])
def test_check_passes_valid_spec_and_rejects_invalid_spec(project, monkeypatch, check_name):
    spec = NO_INTERVAL_SPEC if check_name == "no_interval" else VALID_SPEC
    if check_name == "toward":
        spec = spec | {"calibration": {"data": "cal.csv", "toward": "test.csv"}}
    project.write_spec(**spec)
    approved_path = project.write_record()

    def get_check_cases():
        cases = project.get_cases(approved=approved_path)
        return [case for name, case in cases.items() if name.split("[")[0] == check_name]

    passing_cases = get_check_cases()
    assert {case.verdict for case in passing_cases} == {"pass"}
    passing_codes = {case.code for case in passing_cases}
    assert all(code.startswith(check_name.replace("_", "-")) for code in passing_codes)

    project.write_spec(**spec | REJECTING_OVERRIDES[check_name])
    if check_name == "exact_rank":
        monkeypatch.setattr(
            mapie_quantile, "compute_mapie_threshold", lambda scores, quantile_level: scores.max()
        )
    expected_verdict = {"no_interval": "error", "toward": "inconclusive"}.get(check_name, "fail")
    rejecting_codes = {case.code for case in get_check_cases() if case.verdict == expected_verdict}
    assert rejecting_codes
    assert rejecting_codes.isdisjoint(passing_codes)


def get_cases_with_waiver(
    project, case_name="coverage[test-y]", model=MODEL_SHA256[:12], data="test.csv"
):
    project.write_valid_tables()
    project.write_spec(
        splits={"test": {"data": data, "coverage": [0.97, 1], "demonstrate": 0.96}},
        waivers=[{"case": case_name, "model": model, "reason": "Accepted for commissioning."}],
    )
    return project.get_cases()


@pytest.mark.parametrize("case_name", ["coverage[test-y]", "specs/m.yaml::coverage[test-y]"])
def test_waiver_applies_only_to_its_case_and_keeps_the_code(project, case_name):
    cases = get_cases_with_waiver(project, case_name)
    case = cases["coverage[test-y]"]
    assert (case.verdict, case.code) == ("waived", "coverage-too-low")
    assert "Accepted for commissioning." in case.message
    assert get_rejecting_cases(cases) == ["demonstrate[test-y]"]


def test_waiver_expires_when_model_hash_changes(project):
    case = get_cases_with_waiver(project, model="cd" * 6)["coverage[test-y]"]
    assert (case.verdict, case.waiver_reason) == ("fail", None)
    assert "cd" * 6 in case.message


def test_error_is_never_waived(project):
    cases = get_cases_with_waiver(project, data="absent.csv")
    assert [case.verdict for case in cases.values()] == ["error"]


def test_waiver_for_unknown_case_raises_with_suggestion(project):
    with raises_code("spec-unknown-waiver-case") as error:
        get_cases_with_waiver(project, "coverage[tst-y]")
    assert "'coverage[test-y]'" in str(error.value)
