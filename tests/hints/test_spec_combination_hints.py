"""The hints for spec keys that require or exclude each other."""

from hints.onnx_models import make_onnx_model
from hints.scenarios import (
    NO_INTERVAL,
    STORED,
    UNIT_DOMAIN,
    VALID_SPEC,
    Scenario,
    assert_fix_succeeds,
    generate_columns,
    generate_groups,
    make_meshes,
    make_profiles,
    make_tables,
    parametrize_fixes,
)

CONFLICT, DEPENDENCY = "spec-conflicting-keys", "spec-missing-dependency"
GROUPED = make_tables(origin=generate_groups) | {
    "calibration.group": "origin",
    "splits.test.group": "origin",
}
WITH_STD = STORED | make_tables(y_std=1.0)
WITH_QUANTILES = STORED | make_tables(
    y_lower=lambda t: t.y_pred - 1.645, y_upper=lambda t: t.y_pred + 1.645
)
UNCALIBRATED = WITH_STD | {"calibration": "none", "outputs.y.score": "normalized"}
SINGLE_TABLE = {"splits": "none", "training": "none"}
TEST_SPLIT, CALIBRATION = {"splits": VALID_SPEC["splits"]}, {"calibration": {"data": "cal.csv"}}
PREDICTION_BINS, INPUT_BINS = {"prediction": [25]}, {"column": "x", "edges": [0.5]}
TOWARD = {"./target.csv": generate_columns(2), "calibration.toward": "target.csv"}
DERIVED_KEYS = {"derived": "derived.py:compute"}
DERIVED = {
    "./derived.py": "def compute(columns): return 2 * columns['y']",
    "outputs.z": DERIVED_KEYS,
}
PROOF = make_onnx_model() | UNIT_DOMAIN | {"prove": "bounds", "outputs.y.bounds": [0, 50]}
CATEGORIES = (
    STORED | make_tables(kind=lambda t: t.index % 2) | {"inputs.kind": {"type": "category"}}
)

SCENARIOS = [
    Scenario(CONFLICT, STORED | {"model.takes": "dict"}, {"Remove it": {"model.takes": None}}),
    Scenario(
        CONFLICT,
        WITH_STD | {"outputs.y": {"std": "y_std", "score": "absolute"}},
        {
            "Change `score`": {"outputs.y.score": "normalized"},
            "remove `std`": {"outputs.y.std": None},
        },
    ),
    Scenario(
        CONFLICT,
        {"no_interval": "No labels exist."},
        {
            "remove `no_interval`": {"no_interval": None},
            "Remove `calibration`, `splits`": NO_INTERVAL,
        },
    ),
    Scenario(
        CONFLICT,
        GROUPED | {"calibration.guarantee": {"probability": 0.9}},
        {"`new-run`": {"calibration.guarantee": "new-run"}},
    ),
    Scenario(
        CONFLICT,
        TOWARD | {"calibration.guarantee": {"probability": 0.9}},
        {"`marginal`": {"calibration.guarantee": "marginal"}},
    ),
    Scenario(
        CONFLICT,
        {"joint": True, "splits.test.coverage": {"joint": "exchangeable", "y": "exchangeable"}},
        {
            "[low, high]": {"splits.test.coverage.y": [0.8, 1]},
            "`measured`": {"splits.test.coverage.y": "measured"},
        },
    ),
    Scenario(
        CONFLICT,
        make_profiles() | {"joint": True, "outputs.y.cover": "cells"},
        {"`whole`": {"outputs.y.cover": "whole"}, "a fraction": {"outputs.y.cover": 0.6}},
    ),
    Scenario(
        CONFLICT,
        {"joint": True, "outputs.y.by": PREDICTION_BINS},
        {
            "Replace this `by` with `calibration.by`": {
                "outputs.y.by": None,
                "calibration.by": INPUT_BINS,
            }
        },
    ),
    Scenario(
        CONFLICT,
        SINGLE_TABLE | {"calibration.by": INPUT_BINS},
        {"Remove it": {"calibration.by": None}, "add a test split": TEST_SPLIT},
    ),
    Scenario(CONFLICT, UNCALIBRATED | SINGLE_TABLE, {"Add a test split": TEST_SPLIT}),
    Scenario(CONFLICT, UNCALIBRATED | {"joint": True}, {"Remove `joint`": {"joint": None}}),
    Scenario(
        CONFLICT,
        UNCALIBRATED | {"outputs.y.by": PREDICTION_BINS},
        {"Remove `by`": {"outputs.y.by": None}},
    ),
    Scenario(
        CONFLICT,
        WITH_STD | {"calibration": "none"},
        {"`score: normalized`": {"outputs.y.score": "normalized"}},
    ),
    Scenario(
        CONFLICT,
        WITH_QUANTILES | {"calibration": "none"},
        {"`score: quantile`": {"outputs.y.score": "quantile"}},
    ),
    Scenario(
        CONFLICT,
        WITH_QUANTILES
        | {"calibration": "none", "outputs.y.score": "quantile", "confidence": [0.9, 0.5]},
        {"Keep only their level": {"confidence": 0.9}},
    ),
    Scenario(
        CONFLICT,
        CATEGORIES | {"calibration.by": {"column": "kind", "edges": [0.5]}},
        {
            "`type: category`": {"inputs.kind.type": None},
            "Remove one": {"calibration.by.edges": None},
        },
    ),
    Scenario(
        CONFLICT,
        make_tables(ok=1) | {"guard.column": "ok", "calibration.by": "ok"},
        {"Remove `by`": {"calibration.by": None}},
    ),
    Scenario(
        CONFLICT,
        DERIVED | {"outputs.z.prediction": "z"},
        {"Remove `prediction`": {"outputs.z.prediction": None}},
    ),
    Scenario(
        CONFLICT,
        DERIVED | {"outputs.z.score": "normalized"},
        {
            "`absolute`": {"outputs.z.score": "absolute"},
            "`learned`": {"outputs.z.score": "learned"},
        },
    ),
    Scenario(
        CONFLICT,
        UNCALIBRATED | DERIVED,
        {"Add a calibration table": CALIBRATION, "remove z": {"outputs.z": None}},
    ),
    Scenario(
        CONFLICT,
        PROOF | DERIVED,
        {"Remove `prove`": {"prove": None}, "a second spec": {"outputs.z": None}},
    ),
    Scenario(
        CONFLICT,
        DERIVED | {"splits.test.where.z.min": 30},
        {
            "`slices: {by: z, min: 0.7}`": {
                "splits.test.where": None,
                "splits.test.slices": {"by": "z", "min": 0.7},
            }
        },
    ),
    Scenario(
        CONFLICT,
        make_meshes() | DERIVED,
        {
            "Make z an output of the model": make_meshes(z=lambda t: t.y, z_pred=lambda t: t.y_pred)
            | {"outputs.z": {}}
        },
    ),
    Scenario(CONFLICT, make_meshes() | {"joint": True}, {"Remove one": {"joint": None}}),
    Scenario(
        CONFLICT,
        make_meshes() | {"confidence": [0.9, 0.5]},
        {"Keep one level": {"confidence": 0.9}},
    ),
    Scenario(
        CONFLICT,
        make_meshes() | {"calibration": "none"},
        {"Add a calibration table": {"calibration": {"data": "cal.parquet"}}},
    ),
    Scenario(
        CONFLICT,
        make_meshes() | SINGLE_TABLE,
        {"Add a test split": TEST_SPLIT | {"splits.test.data": "test.parquet"}},
    ),
    Scenario(
        DEPENDENCY,
        make_tables(origin=generate_groups) | {"calibration.guarantee": "new-run"},
        {"`group`": {"calibration.group": "origin", "splits.test.group": "origin"}},
    ),
    Scenario(
        DEPENDENCY,
        make_tables(origin=generate_groups) | {"calibration.coordinates": "x"},
        {"`group`": {"calibration.group": "origin", "splits.test.group": "origin"}},
    ),
    Scenario(
        DEPENDENCY,
        {"splits": "none"},
        {
            "`training: none`": {"training": "none"},
            "the training table": {"training.data": "test.csv"},
        },
    ),
    Scenario(DEPENDENCY, SINGLE_TABLE | {"calibration": None}, {"`calibration`": CALIBRATION}),
    Scenario(DEPENDENCY, {"robustness.radius": 0.001}, {"`domain`": UNIT_DOMAIN}),
    Scenario(
        DEPENDENCY,
        PROOF | {"prove": "robustness", "search": None},
        {"`robustness`": {"robustness.radius": 0.001}},
    ),
    Scenario(DEPENDENCY, PROOF | {"domain": None}, {"`domain`": UNIT_DOMAIN}),
    Scenario(DEPENDENCY, NO_INTERVAL | {"outputs.y.bounds": [0, 50]}, {"`domain`": UNIT_DOMAIN}),
    Scenario(
        DEPENDENCY,
        {"./notes.txt": "1", "outputs.y.files": "notes.txt"},
        {"`model.files`": {"outputs.y.files": None, "model.files": "notes.txt"}},
    ),
    Scenario(
        "spec-derived-order",
        DERIVED | {"outputs": {"z": DERIVED_KEYS, "y": {}}},
        {"list z after": {"outputs": {"y": {}, "z": DERIVED_KEYS}}},
    ),
    Scenario(
        "spec-requires-model",
        STORED | UNIT_DOMAIN,
        {
            "`model.onnx`": make_onnx_model(),
            "Replace `model.sha256`": {"model": VALID_SPEC["model"]},
            "remove `domain`": {"domain": None},
        },
    ),
    Scenario(
        "spec-requires-scalar",
        make_profiles() | {"outputs.y.by": PREDICTION_BINS},
        {"`score: learned`": {"outputs.y": {"score": "learned"}}},
    ),
    Scenario(
        "spec-requires-scalar",
        make_profiles() | SINGLE_TABLE,
        {"Add a test split": TEST_SPLIT | {"splits.test.data": "test.npz"}},
    ),
    Scenario(
        "spec-requires-array",
        STORED | {"outputs.y.cover": "whole"},
        {"Remove `cover`": {"outputs.y.cover": None}, "each array as one row": make_profiles()},
    ),
]


@parametrize_fixes(SCENARIOS)
def test_following_hint_resolves_error(workspace, scenario, hint_part):
    assert_fix_succeeds(workspace, scenario, hint_part)
