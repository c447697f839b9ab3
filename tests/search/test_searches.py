"""Faults that coverage does not detect, injected into a model with eight inputs."""

import json

import numpy as np
import pytest

from pytest_conformal import certify
from support import get_rejecting_cases

INPUTS = [f"x{i}" for i in range(8)]
DOMAIN = {name: [0, 1] for name in INPUTS}
TEST_SPLIT = {"data": "test.csv", "coverage": "exchangeable"}
GUARD_SOURCE = "def accepts(x): return ((x >= 0) & (x <= 1)).all(axis=1) & (x[:, 0] < 0.8)"


class Estimator:
    def __init__(self, predict):
        self.predict = predict


@pytest.fixture
def get_cases(project, rng):
    """The label is the mean input. All rows have x7 < 0.9, so none is near a fault above that."""
    for name, first_group in (("cal.csv", 0), ("test.csv", 100)):
        x = rng.uniform(size=(1_000, 8)) * [*[1] * 7, 0.9]
        columns = {"y": x.mean(axis=1) + 0.01 * rng.normal(size=1_000)}
        columns["run"] = first_group + np.argsort(np.argsort(x[:, 0])) // 50
        project.write_table(name, dict(zip(INPUTS, x.T.copy(), strict=True)) | columns)

    def certify_model(fault="0", guard_code=GUARD_SOURCE, **keys):
        model = f"import numpy as np\ndef f(x): return x.mean(axis=1) + {fault}"
        project.write_file("specs/m.py", model)
        project.write_file("specs/guard.py", guard_code)
        defaults = {"model": {"python": "m.py:f"}, "inputs": INPUTS, "domain": DOMAIN}
        defaults["calibration"] = {"data": "cal.csv", "group": "none"}
        defaults["splits"] = {"test": TEST_SPLIT | {"group": "none"}}
        project.write_spec(**defaults | {"outputs": {"y": {"bounds": [0, 1.5]}}} | keys)
        return project.get_cases()

    return certify_model


def test_valid_model_passes_without_claiming_proof(get_cases):
    cases = get_cases(robustness={"radius": 0.01}, search={"budget": 5_000})
    assert not get_rejecting_cases(cases)
    for name in ("bounds[y]", "robustness[y]"):
        evaluations = cases[name].figures["evaluations"]
        assert 4_000 < evaluations <= 5_000
        assert cases[name].code == f"{cases[name].check}-pass"
        assert f" {evaluations:,} " in cases[name].message
    figures = cases["bounds[y]"].figures
    assert (figures["lowest"], figures["highest"]) == (0, 1)
    # All eight inputs moving by 0.01 move their mean by 0.01.
    expected_change = 0.01 / cases["width[y]"].figures["half_width"]
    assert cases["robustness[y]"].figures["change"] == pytest.approx(expected_change)
    assert get_cases(robustness={"radius": 0.01}, search={"budget": 5_000}) == cases


@pytest.mark.parametrize(
    "fault",
    [
        "5 * (abs(x - [1, 0, 1, 1, 0, 0, 1, 1]) < 0.03).all(axis=1)",
        "np.where((x[:, 7] == 1) & (x[:, 2] < 0.1), np.nan, 0)",
        "12 * (x[:, 7] - 0.9).clip(0) * np.exp(-20 * ((x[:, :7] - 0.4) ** 2).sum(axis=1))",
    ],
    ids=["spike in a corner", "NaN on a face", "peak that needs refining"],
)
def test_bounds_reports_violating_input(get_cases, fault):
    cases = get_cases(fault)
    assert get_rejecting_cases(cases) == ["bounds[y]"]
    assert cases["bounds[y]"].code == ("bounds-non-finite" if "nan" in fault else "bounds-violated")
    x = np.array([list(cases["bounds[y]"].figures["input"].values())])
    assert not x.mean() + eval(fault)[0] <= 1.5


def test_bounds_ignores_inputs_that_guard_excludes(get_cases):
    assert not get_rejecting_cases(
        get_cases("9 * (x[:, 0] >= 0.8)", guard={"python": "guard.py:accepts"})
    )


def test_bounds_checks_stored_predictions_in_tables(project):
    project.write_valid_tables()
    project.write_spec(outputs={"y": {"bounds": [None, 0]}})
    case = project.get_cases()["bounds[y]"]
    assert case.verdict == "fail"
    assert ".csv:" in case.message


@pytest.mark.parametrize("radius", [0.01, 1e-5])
@pytest.mark.parametrize(
    "region", ["(x[:, 7] > 0.95)", "((x[:, 7] > 0.95) & (x[:, :3] < 0.15).all(axis=1))"]
)
def test_robustness_finds_discontinuity_far_from_all_rows(get_cases, radius, region):
    cases = get_cases(f"0.04 * {region}", robustness={"radius": radius})
    assert get_rejecting_cases(cases) == ["robustness[y]"]
    assert cases["robustness[y]"].code == "robustness-violated"
    x = np.array([list(inputs.values()) for inputs in cases["robustness[y]"].figures["inputs"]])
    assert np.abs(x[0] - x[1]).max() <= radius * (1 + 1e-9)
    assert sorted(eval(region)) == [False, True]


@pytest.mark.parametrize(
    "code",
    [
        "def accepts(x): return ~((x < 0) | (x > 1)).any(axis=1)",
        "import numpy as np\ndef accepts(x): return np.isfinite(x).all(axis=1)",
    ],
    ids=["accepts NaN", "accepts any finite input"],
)
def test_guard_that_accepts_invalid_inputs_fails(get_cases, code):
    cases = get_cases(guard_code=code, guard={"python": "guard.py:accepts"})
    assert get_rejecting_cases(cases) == ["guard"]
    assert cases["guard"].code == "guard-accepts-invalid"


def test_min_served_applies_to_split_and_to_each_group(get_cases):
    guard = {"python": "guard.py:accepts", "min_served": 0.7}
    assert not get_rejecting_cases(get_cases(guard=guard))
    cases = get_cases(guard=guard | {"min_served": 0.9})
    assert get_rejecting_cases(cases) == ["guard[test]"]
    assert cases["guard[test]"].code == "guard-served-too-few"
    grouped_splits = {"test": {"data": "test.csv", "group": "run", "coverage": [0.8, 1]}}
    case = get_cases(guard=guard, splits=grouped_splits)["guard[test]"]
    assert (case.verdict, case.code) == ("fail", "guard-group-served-too-few")
    assert case.figures["run_served_share"]["119"] == 0


def test_fallback_is_measured_on_excluded_rows(project, get_cases):
    guard = {"python": "guard.py:accepts", "fallback": {"python": "fallback.py:f"}}
    project.write_file("specs/fallback.py", "def f(x): return x.mean(axis=1) + 0.2")
    cases = get_cases("0.5 * (x[:, 0] >= 0.8)", guard=guard)
    errors = cases["guard[test]"].figures["outputs"]["y"]
    assert errors["served_error"] == pytest.approx(0.008, abs=0.001)
    assert errors["rejected_error"] == pytest.approx(0.5, abs=0.003)
    assert errors["fallback_error"] == pytest.approx(0.2, abs=0.003)
    assert errors["system_coverage"] == cases["coverage[test-y]"].figures["covered"] / 1_000

    project.write_file("specs/fallback.py", "def f(x): return x[:, 0] * float('nan')")
    cases = get_cases(guard=guard)
    assert get_rejecting_cases(cases) == ["guard[test]"]
    assert cases["guard[test]"].code == "guard-fallback-non-finite"


def test_model_may_raise_on_excluded_inputs(get_cases):
    fault = "(1 / 0 if (x[:, 0] >= 0.8).any() else 0)"
    assert not get_rejecting_cases(get_cases(fault, guard={"python": "guard.py:accepts"}))


class TestCategoriesAndMissingValues:
    """The label has a step of 1 between modes, and a further step where x is missing."""

    @pytest.fixture
    def get_cases(self, rng):
        def compute_label(row):
            return np.nan_to_num(row["x"], nan=2.0) + row["z"] + (row["mode"] == "H")

        def generate_table():
            inputs = {"x": rng.random(500), "z": rng.random(500) * 0.9}
            inputs["x"][rng.random(500) < 0.1] = np.nan
            inputs["mode"] = rng.choice(np.array(["L", "H"], dtype=object), 500)
            return inputs | {"y": compute_label(inputs) + 0.1 * rng.normal(size=500)}

        def certify_model(fault=lambda row: 0, **keys):
            def predict(frame):
                inputs = {name: frame[name].to_numpy() for name in frame}
                return compute_label(inputs) + fault(inputs)

            spec = {
                "model": Estimator(predict),
                "inputs": {"x": {"missing": "allow"}, "mode": {"type": "category"}, "z": {}},
                "outputs": {"y": {"bounds": [-1, 5]}},
                "calibration": {"data": generate_table()},
                "splits": {"test": TEST_SPLIT | {"data": generate_table()}},
                "domain": {"x": [0, 1], "z": [0, 1]},
                "robustness": {},
                "search": {"budget": 2_000},
            }
            return {case.name: case for case in certify(spec | keys).cases}

        return certify_model

    def test_step_between_categories_is_not_a_discontinuity(self, get_cases):
        cases = get_cases()
        assert not get_rejecting_cases(cases)
        assert cases["bounds[y]"].figures["highest"] == 4
        for name in ("bounds[y]", "robustness[y]"):
            assert "categories of mode and missing values of x" in cases[name].message
        assert "equal in both points of a pair" in cases["robustness[y]"].message

    def test_fault_in_one_category_with_missing_value_is_found(self, get_cases):
        cases = get_cases(
            lambda row: 9 * (np.isnan(row["x"]) & (row["mode"] == "L") & (row["z"] > 0.95))
        )
        assert get_rejecting_cases(cases) == ["bounds[y]", "robustness[y]"]
        assert "x=nan, mode=L" in cases["bounds[y]"].message
        assert [inputs["mode"] for inputs in cases["robustness[y]"].figures["inputs"]] == ["L", "L"]


@pytest.mark.parametrize("height", [0, 3])
def test_arrays_are_searched_in_every_cell(rng, height):
    def predict(x):
        y = x[:, :, None] * np.linspace(0, 1, 50)
        y[:, 2, 7] += height * (x[:, 1] > 0.95)
        return y

    def generate_table():
        x = rng.random((300, 4)) * 0.9
        return {"x": x, "y": predict(x) + 0.1 * rng.normal(size=(300, 4, 50))}

    spec = {"model": predict, "inputs": ["x"], "outputs": {"y": {"bounds": [-1, 2]}}}
    spec |= {
        "calibration": {"data": generate_table()},
        "splits": {"test": TEST_SPLIT | {"data": generate_table()}},
    }
    cases = {
        case.name: case
        for case in certify(spec | {"domain": {"x": [0, 1]}, "robustness": {}}).cases
    }
    assert get_rejecting_cases(cases) == ["bounds[y]", "robustness[y]"] * bool(height)
    if height:
        assert cases["bounds[y]"].figures["input"]["x"][1] > 0.95


class TestClosedLoop:
    @pytest.fixture
    def get_loop_cases(self, project, get_cases):
        def run_loop(fault="0", body="sum(predict([[0.5] * 8])[0, 0] for _ in range(100))", **keys):
            project.write_file(
                "specs/loop.py", f"def simulate(predict): return {{'total': {body}}}"
            )
            project.write_file("specs/reference.json", json.dumps({"total": 50}))
            settings = {"python": "loop.py:simulate", "reference": "reference.json"}
            return get_cases(fault, closed_loop=settings | {"tolerances": {"total": 0.1}}, **keys)

        return run_loop

    def test_valid_model_passes_and_held_errors_accumulate_faster(self, get_loop_cases):
        cases = get_loop_cases()
        figures = cases["closed_loop[total]"].figures
        assert not get_rejecting_cases(cases)
        # The central 90% of a normal error of 0.01, over 100 steps.
        assert figures["held"]["spread"] == pytest.approx(3.29 * 0.01 * 100, rel=0.4)
        assert figures["fresh"]["spread"] == pytest.approx(3.29 * 0.01 * 10, rel=0.4)
        assert figures["held"]["reference_inside"]

    def test_a_small_bias_accumulates(self, get_loop_cases):
        cases = get_loop_cases("0.003")
        assert get_rejecting_cases(cases) == ["closed_loop[total]"]
        assert cases["closed_loop[total]"].figures["difference"] == pytest.approx(0.3)

    def test_fallback_predicts_excluded_inputs(self, project, get_loop_cases):
        project.write_file("specs/fallback.py", "def f(x): return 0 * x[:, 0] + 50")
        guard = {"python": "guard.py:accepts"}
        body = "predict([[0.9] * 8, [0.5] * 8])[0, 0]"
        error = get_loop_cases(body=body, guard=guard)["closed_loop[total]"]
        assert error.code == "closed-loop-no-fallback"
        assert "x0=0.9" in error.message
        assert not get_rejecting_cases(
            get_loop_cases(body=body, guard=guard | {"fallback": {"python": "fallback.py:f"}})
        )

    @pytest.mark.parametrize(
        ("body", "verdict", "code"),
        [
            ("50", "error", "closed-loop-model-unused"),
            ("predict([[0.5] * 8] * 2)", "error", "closed-loop-shape-mismatch"),
            ("predict([[0.5] * 8])[0, 0] * float('nan')", "fail", "closed-loop-exceeds-tolerance"),
        ],
    )
    def test_invalid_simulation_rejects_spec(self, get_loop_cases, body, verdict, code):
        case = get_loop_cases(body=body)["closed_loop[total]"]
        assert (case.verdict, case.code) == (verdict, code)
        assert verdict == "error" or "nan" in case.message


def test_batch_dependent_guard_fails(get_cases):
    code = "def accepts(x): return (x[:, 0] < 2) & (len(x) > 1)"
    case = get_cases(guard_code=code, guard={"python": "guard.py:accepts"})["guard"]
    assert (case.verdict, case.code) == ("fail", "guard-nondeterministic")


def test_guard_that_raises_on_nan_fails(get_cases):
    code = "def accepts(x): return [int(value) == 0 for value in x[:, 0] / 2]"
    case = get_cases(guard_code=code, guard={"python": "guard.py:accepts"})["guard"]
    assert (case.verdict, case.code) == ("fail", "guard-probe-error")
