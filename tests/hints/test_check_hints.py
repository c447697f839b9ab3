"""The hints of the checks, for a spec that they reject."""

import re

import numpy as np
import pytest
from fixtures.graph import INPUT, GraphBuilder

from hints.scenarios import UNIT_DOMAIN, Scenario, assert_fix_succeeds, parametrize_fixes, run_gate
from support import MODEL_SHA256

FUNCTIONS = """
import itertools
import numpy as np

call_indices = itertools.count()

def accept_all(x): return np.ones(len(x), bool)
def accept_unit_range(x): return (0 <= x[:, 0]) & (x[:, 0] <= 1)
def accept_alternately(x):
    return accept_unit_range(x) & (np.arange(len(x)) % 7 != next(call_indices) % 7)
def predict(x): return 10 + 30 * x[:, 0]
def predict_nan(x): return np.full(len(x), np.nan)
def simulate(predict): return {"total": float(np.sum(predict(np.array([[0.5]]))))}
"""


def predict(x):
    return 10 + 30 * x[:, 0]


def generate_table(seed, row_count=600, noise=1.0, high=1.0, group_count=0, correlation=0.0):
    """`noise` is the std of the errors, or a function that computes it from x."""
    rng = np.random.default_rng(seed)
    x, errors = rng.uniform(0, high, row_count), rng.normal(size=row_count)
    table = {"x": x}
    if group_count:
        group_ids = np.arange(row_count) * group_count // row_count
        group_errors = rng.normal(size=group_count)[group_ids]
        errors = np.sqrt(correlation) * group_errors + np.sqrt(1 - correlation) * errors
        table["origin"] = group_ids + 1_000 * seed
    return table | {"y": 10 + 30 * x + (noise(x) if callable(noise) else noise) * errors}


def make_calibration(keys=(), seed=0, **options):
    return {"calibration": {"data": generate_table(seed, **options)} | dict(keys)}


def make_test(keys=(), seed=1, **options):
    split = {"data": generate_table(seed, **options), "coverage": "exchangeable"}
    return {"splits": {"test": split | dict(keys)}}


def make_tables(keys=(), **options):
    return make_calibration(keys, **options) | make_test(keys, **options)


def make_output(**keys):
    return {"outputs": {"y": keys}}


def make_guard(function, **keys):
    return UNIT_DOMAIN | {"guard": {"python": f"functions.py:{function}"} | keys}


def make_stored(transform_std=lambda std, predictions: std):
    """Tables with stored predictions and a std, whose errors are proportional to the prediction."""
    tables = []
    for seed in (0, 1):
        rng = np.random.default_rng(seed)
        predictions, std = np.exp(rng.uniform(0, 8, 600)), rng.uniform(0.05, 0.2, 600)
        labels = predictions * np.exp(std * rng.normal(size=600))
        tables.append(
            {"y": labels, "y_pred": predictions, "y_std": transform_std(std, predictions)}
        )
    return make_stored_keys(*tables) | make_output(transform="log", score="normalized")


def make_stored_keys(calibration_table, test_table):
    keys = {
        "model": {"sha256": MODEL_SHA256},
        "inputs": None,
        "calibration": {"data": calibration_table},
    }
    return keys | make_test({"data": test_table, "coverage": "conservative"})


def generate_profiles(seed, edge_noise):
    rng = np.random.default_rng(seed)
    predictions, std = rng.normal(0, 20, (400, 40)), np.where(np.arange(40) == 39, edge_noise, 1)
    return {"y": predictions + std * rng.normal(size=(400, 40)), "y_pred": predictions}


GROUPED, BINNED = {"group": "origin"}, {"by": {"column": "x", "edges": [0.5]}}
FALLBACK_GUARD = {"box": {"x": [0, 0.9]}}
SIMULATION = {"python": "functions.py:simulate", "reference": "reference.json", "draws": 2}
CORRELATED = {"group_count": 200, "row_count": 1_000, "correlation": 0.8}
SHIFTED_NOISE = {"row_count": 3_000, "noise": lambda x: np.where(x < 0.5, 1.25, 0.7)}
NARROW_GROUP_TABLE = generate_table(1, 3_000, group_count=100)
NARROW_GROUP_TABLE["x"][:30] = 0.95
NARROW_GROUP_TABLE["y"][:30] = 38.5


def predict_logarithm(x):
    return np.log(predict(x))


def generate_kinds(row_count):
    return generate_table(1, row_count) | {"kind": np.resize(list("abcdefghijklmno"), row_count)}


def extend_test_table(workspace):
    row_count = int(re.search(r"Use about (\d+) rows", workspace.message)[1])
    workspace.apply_edit({"splits.test.data": generate_kinds(row_count)})


def add_spike(value):
    """Return a model whose fault is outside the tables, which end at x = 1."""
    return lambda x: np.where(x[:, 0] > 1.05, value, predict(x))


SCENARIOS = [
    Scenario(
        "width-wrong-units",
        {"model": predict_logarithm},
        {
            "`transform: log` and `returns: transformed`": {
                "model": {"python": predict_logarithm, "returns": "transformed"}
            }
            | make_output(transform="log")
        },
    ),
    Scenario(
        "width-wrong-units",
        {"model": predict_logarithm} | make_output(transform="log"),
        {
            "Set `returns: transformed`": {
                "model": {"python": predict_logarithm, "returns": "transformed"}
            }
        },
    ),
    Scenario(
        "width-wrong-units",
        {"model": {"python": predict, "returns": "transformed"}} | make_output(transform="log"),
        {"Remove `returns: transformed`": {"model": predict}},
    ),
    Scenario(
        "width-std-wrong-units",
        make_stored(np.multiply),
        {"Divide the std by the prediction": make_stored()},
    ),
    Scenario(
        "width-too-wide",
        make_output(max_half_width=1),
        {"`max_half_width`": make_output(max_half_width=2)},
    ),
    Scenario(
        "width-no-skill",
        {"model": lambda x: 26 - x[:, 0], "domain": "none"} | make_test({"slices": "none"}),
        {"`max_half_width`": make_output(max_half_width=20)},
    ),
    Scenario(
        "width-inconclusive",
        make_tables(noise=100),
        {"`max_half_width`": make_output(max_half_width=200)},
    ),
    Scenario(
        "width-predictions-equal-labels",
        make_tables(noise=0) | {"model": "functions.py:predict"},
        {"label": make_tables()},
    ),
    Scenario("overlap-shared-rows", make_test(seed=0), {"disjoint": make_test()}),
    Scenario(
        "overlap-shared-group",
        make_calibration(GROUPED, group_count=200)
        | make_test(GROUPED | {"data": generate_table(1) | {"origin": np.arange(600) // 3}}),
        {"disjoint": make_test(GROUPED, group_count=200)},
    ),
    Scenario(
        "independence-autocorrelated",
        make_tables(**CORRELATED),
        {"`group: COLUMN`": make_tables(GROUPED, **CORRELATED)},
    ),
    Scenario(
        "toward-insufficient-support",
        make_calibration({"toward": {"data": {"x": generate_table(2)["x"]}}}, high=0.5),
        {"calibrate on those rows": make_calibration(seed=2)},
    ),
    Scenario(
        "coverage-outside-range",
        make_calibration(high=0.6),
        {"`domain: none`": {"domain": "none"}, "spans this split": make_calibration()},
    ),
    Scenario(
        "coverage-bin-outside-region",
        make_calibration(BINNED, row_count=3_000) | make_test(**SHIFTED_NOISE),
        {"Calibrate on data from this split's": make_calibration(BINNED, **SHIFTED_NOISE)},
    ),
    Scenario(
        "coverage-slice-too-low",
        make_tables(row_count=2_000, noise=lambda x: 0.05 + 2 * x**4),
        {"`score: learned`": make_output(score="learned")},
    ),
    Scenario(
        "coverage-cells-too-low",
        make_stored_keys(generate_profiles(0, 1), generate_profiles(1, 2)),
        {"Calibrate on data from this split's": {"calibration": {"data": generate_profiles(0, 2)}}},
    ),
    Scenario(
        "coverage-below-required",
        make_test({"coverage": "measured", "slices": {"by": "x", "min": 0.8}}, noise=2),
        {"Calibrate on data from this split's": make_calibration(noise=2)},
    ),
    Scenario(
        "demonstrate-below-required",
        make_test({"demonstrate": 0.97}),
        {"lower `demonstrate`": make_test({"demonstrate": 0.82})},
    ),
    Scenario(
        "demonstrate-inconclusive",
        make_test({"demonstrate": 0.89}),
        {"lower `demonstrate`": make_test({"demonstrate": 0.82})},
    ),
    Scenario(
        "slices-single-group",
        make_test(GROUPED | {"slices": {"by": "origin", "min": 0.5}}, group_count=9, row_count=900),
        {
            "another column": make_test(
                GROUPED | {"slices": {"by": "x", "min": 0.5}, "demonstrate": 0.6},
                group_count=9,
                row_count=900,
            )
        },
    ),
    Scenario(
        "guard-nondeterministic",
        make_guard("accept_alternately"),
        {"deterministic": make_guard("accept_unit_range")},
    ),
    Scenario(
        "guard-accepts-invalid",
        make_guard("accept_all"),
        {"exclude": make_guard("accept_unit_range")},
    ),
    Scenario(
        "guard-served-too-few",
        {"guard": FALLBACK_GUARD | {"min_served": 0.95}},
        {"decrease `min_served`": {"guard": FALLBACK_GUARD | {"min_served": 0.8}}},
    ),
    Scenario(
        "guard-group-served-too-few",
        make_test(GROUPED | {"data": NARROW_GROUP_TABLE})
        | {"guard": FALLBACK_GUARD | {"min_served": 0.5}},
        {"Widen the guard": {"guard": {"box": {"x": [0, 1]}, "min_served": 0.5}}},
    ),
    Scenario(
        "guard-fallback-non-finite",
        {"guard": FALLBACK_GUARD | {"fallback": {"python": "functions.py:predict_nan"}}},
        {"finite": {"guard": FALLBACK_GUARD | {"fallback": {"python": "functions.py:predict"}}}},
    ),
    Scenario(
        "bounds-violated",
        UNIT_DOMAIN
        | {"model": add_spike(99), "domain": {"x": [0, 1.2]}}
        | make_output(bounds=[0, 50]),
        {"`guard`": {"guard": {"box": {"x": [0, 1]}}}},
    ),
    Scenario(
        "bounds-non-finite",
        UNIT_DOMAIN | {"model": add_spike(np.nan), "domain": {"x": [0, 1.2]}},
        {"`guard`": {"guard": {"box": {"x": [0, 1]}}}},
    ),
    Scenario(
        "bounds-proof-unsupported",
        UNIT_DOMAIN | make_output(bounds=[0, 50]) | {"model": "floor.onnx", "prove": ["bounds"]},
        {"remove `bounds` from `prove`": {"prove": []}},
    ),
    Scenario(
        "bounds-unproved",
        make_guard("accept_unit_range")
        | make_output(bounds=[0, 45])
        | {"model": "linear.onnx", "domain": {"x": [0, 1.2]}, "prove": ["bounds"]},
        {"remove `bounds` from `prove`": {"prove": []}},
    ),
    Scenario(
        "robustness-unproved",
        UNIT_DOMAIN
        | make_test(row_count=1_250)
        | {"model": "linear.onnx", "robustness": {}, "prove": ["robustness"]},
        {"Increase `search.budget`": {"search": {"budget": 5_000}}},
    ),
    Scenario(
        "robustness-violated",
        UNIT_DOMAIN | {"robustness": {"radius": 0.1}},
        {"`max_change`": {"robustness": {"radius": 0.1, "max_change": 3}}},
    ),
    Scenario(
        "robustness-proof-unsupported",
        UNIT_DOMAIN
        | {"model": "floor.onnx", "robustness": {"max_change": 2}, "prove": ["robustness"]},
        {"remove `robustness` from `prove`": {"prove": []}},
    ),
    Scenario(
        "closed-loop-exceeds-tolerance",
        {
            "model": lambda x: predict(x) + 1,
            "closed_loop": SIMULATION | {"tolerances": {"total": 0.5}},
        },
        {"Improve the model": {"model": predict}},
    ),
    Scenario(
        "slices-too-small",
        make_test({"slices": {"by": "kind", "min": 0.6}, "data": generate_kinds(60)}),
        {"Use about": [extend_test_table, run_gate]},
    ),
    Scenario(
        "overlap-duplicate-file",
        {"./a.csv": generate_table(2), "./a-backup.csv": generate_table(2)}
        | make_test({"data": "a*.csv"}),
        {"disjoint": {"./a-backup.csv": None}},
    ),
]


@pytest.fixture(autouse=True)
def write_project_files(workspace):
    workspace.apply_edit({"./functions.py": FUNCTIONS, "./reference.json": '{"total": 25}'})
    workspace.apply_edit({"model": predict} | make_tables())
    for name, operator in {"linear": "Relu", "floor": "Floor"}.items():
        graph = GraphBuilder(1)
        scaled = graph.add_node(operator, graph.add_node("Mul", INPUT, 300.0))
        graph.add_output("y", graph.add_node("Add", graph.add_node("Mul", scaled, 0.1), 10.0), 1)
        graph.save(f"{name}.onnx")


@parametrize_fixes(SCENARIOS)
def test_following_hint_resolves_error(workspace, scenario, hint_part):
    assert_fix_succeeds(workspace, scenario, hint_part)
