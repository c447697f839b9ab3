"""The hints for a readable table whose values cannot be calibrated or tested."""

import numpy as np

from hints.scenarios import (
    PREDICTION,
    STORED,
    Scenario,
    assert_fix_succeeds,
    generate_columns,
    generate_groups,
    generate_points,
    make_calibration,
    make_meshes,
    make_model,
    make_profiles,
    make_tables,
    make_test,
    parametrize_fixes,
    replace_first,
)

DROP_MISSING, WHERE = {"splits.test.drop_missing": True}, "splits.test.where"
GROUPS = {"calibration.group": "run", "splits.test.group": "run"}
LOG = {"outputs.y.transform": "log"}
EXCLUDE_FIRST = {"guard.column": "ok"}
NEGATIVE_LABEL = make_test(y=replace_first("y", -1))


def generate_flags(t):
    return t.index > 0


def generate_kinds(count):
    return lambda t: np.array(["a", "b", "c"])[t.index % count]


def generate_std(zero_count):
    return lambda t: np.where(t.index < zero_count, 0.0, 1.0)


def rename_labels(unit):
    return {"y": None, f"y [{unit}]": lambda t: t.y}


def make_two_files(first_kind, second_kind):
    files = {
        "./a.parquet": generate_columns(1, kind=first_kind),
        "./b.parquet": generate_columns(2, kind=second_kind),
    }
    return files | {
        "splits.test.data": ["a.parquet", "b.parquet"],
        "splits.test.slices": {"by": "kind", "min": 0.7},
    }


ZEROS = {name: lambda t: np.zeros((len(t.x), 3)) for name in ("y", "y_pred")}
ZERO_SPLIT = make_profiles() | {
    "./b.npz": generate_columns(2, **ZEROS),
    "splits.b": {"data": "b.npz", "coverage": "conservative"},
}
QUANTILES = STORED | make_tables(low=lambda t: t.y_pred - 1, high=lambda t: t.y_pred + 1)
DUPLICATED = {name: np.tile(values, 3) for name, values in generate_columns(0).items()}

SCENARIOS = [
    Scenario(
        "table-missing-value",
        make_test(y=replace_first("y", np.nan)),
        {"Fill it in": make_test(), "`drop_missing: true`": DROP_MISSING},
    ),
    Scenario(
        "table-missing-value",
        make_model("10 + 30 * np.nan_to_num(x[:, 0], nan=0.5)")
        | make_tables(x=replace_first("x", np.nan)),
        {
            "`drop_missing: true`": DROP_MISSING | {"calibration.drop_missing": True},
            "`missing: allow`": {"inputs.x.missing": "allow"},
        },
    ),
    Scenario(
        "table-missing-value",
        make_tables(kind=lambda t: np.where(t.index, "a", "")) | {"calibration.by": "kind"},
        {"Fill it in": make_tables(kind="a")},
    ),
    Scenario(
        "table-missing-value",
        make_meshes(y=lambda t: [[], *generate_points(t.y)[1:]]),
        {"`drop_missing: true`": DROP_MISSING | {"calibration.drop_missing": True}},
    ),
    Scenario(
        "table-missing-group",
        make_tables(run=lambda t: np.where(t.index, generate_groups(t), np.nan)) | GROUPS,
        {"every row a group id": make_tables(run=generate_groups)},
    ),
    Scenario(
        "table-undeclared-group",
        make_tables(run=generate_groups),
        {"`group: run`": GROUPS, "`group: none`": dict.fromkeys(GROUPS, "none")},
    ),
    Scenario(
        "table-label-not-positive",
        NEGATIVE_LABEL | LOG,
        {
            "`signed-log`": {"outputs.y.transform": "signed-log"},
            "Change `transform`": {"outputs.y.transform": "identity"},
            "fix the label": make_test(),
        },
    ),
    Scenario(
        "table-unit-mismatch",
        make_tables(**rename_labels("kW")) | {"outputs.y.unit": "MW"},
        {"the file": make_tables(**rename_labels("MW")), "the spec": {"outputs.y.unit": "kW"}},
    ),
    Scenario(
        "table-unit-mismatch",
        make_calibration(**rename_labels("W")) | make_test(**rename_labels("J/s")),
        {"the same notation": make_test(**rename_labels("W"))},
    ),
    Scenario(
        "table-filter-unmatched",
        make_test(role="test") | {f"{WHERE}.role": "testing"},
        {"The table has test.": {f"{WHERE}.role": "test"}},
    ),
    Scenario(
        "table-filter-type",
        make_test(day="2024-01-31") | {f"{WHERE}.day.min": 2024},
        {
            "as a date": {f"{WHERE}.day.min": "2024-01-01"},
            "convert the column": make_test(day=2024),
        },
    ),
    Scenario(
        "table-no-rows-selected", {f"{WHERE}.x.min": 50}, {"`where`": {f"{WHERE}.x.min": 0.5}}
    ),
    Scenario(
        "table-all-rows-excluded",
        {"guard.box.x": [10, 100]},
        {"limits and their units": {"guard.box.x": [0.1, 1]}},
    ),
    Scenario(
        "table-unknown-category",
        make_calibration(kind=generate_kinds(2))
        | make_test(kind=generate_kinds(3))
        | {"calibration.by": "kind"},
        {"Add rows of the new category": make_calibration(kind=generate_kinds(3))},
    ),
    Scenario(
        "table-mixed-column-types",
        make_two_files(1.5, "a"),
        {"one type": make_two_files("1.5", "a")},
    ),
    Scenario(
        "table-too-many-slices",
        make_test(
            row_count=1_100,
            name=lambda t: np.char.add("a", t.index.astype(str)),
            kind=generate_kinds(2),
        )
        | {"splits.test.slices": {"by": "name", "min": 0.7}},
        {"fewer categories": {"splits.test.slices.by": "kind"}},
    ),
    Scenario(
        "table-all-cells-zero",
        ZERO_SPLIT,
        {
            "`measured`": {"splits.b.coverage": "measured"},
            "rows with other values": {"./b.npz": make_profiles()["./test.npz"]},
        },
    ),
    Scenario(
        "guard-invalid-column",
        make_tables(ok="accepted") | EXCLUDE_FIRST,
        {"true/false": make_tables(ok="true"), "1/0": make_tables(ok=1)},
    ),
    Scenario(
        "calibration-too-small", {"confidence": 0.999}, {"Lower `confidence`": {"confidence": 0.9}}
    ),
    Scenario(
        "calibration-too-small", make_calibration(row_count=8), {"add rows": make_calibration()}
    ),
    Scenario(
        "calibration-too-small",
        {"calibration.by": {"column": "x", "edges": [0.01]}},
        {"wider bins": {"calibration.by.edges": [0.5]}},
    ),
    Scenario(
        "calibration-too-many-bins",
        make_calibration(row_count=1_100) | {"calibration.by": "x"},
        {"`edges`": {"calibration.by": {"column": "x", "edges": [0.5]}}},
    ),
    Scenario(
        "calibration-duplicates",
        {"./cal.csv": DUPLICATED, "calibration.guarantee": {"probability": 0.9}},
        {"Remove the duplicates": make_calibration()},
    ),
    Scenario(
        "calibration-infinite-threshold",
        STORED
        | make_tables(y_std=generate_std(16))
        | {"outputs.y.std": "y_std", "confidence": 0.97, "splits.test.demonstrate": 0.85},
        {
            "Make std positive": make_tables(y_std=1.0),
            "`score: learned`": {"outputs.y": {"score": "learned"}},
        },
    ),
    Scenario(
        "model-zero-std",
        STORED | make_tables(y_std=generate_std(30)) | {"outputs.y.std": "y_std"},
        {
            "Make std positive": make_tables(y_std=1.0),
            "`score: learned` without the `std` key": {"outputs.y": {"score": "learned"}},
        },
    ),
    Scenario(
        "model-crossed-quantiles",
        QUANTILES | {"outputs.y": {"lower": "high", "upper": "low"}},
        {"swapped": {"outputs.y": {"lower": "low", "upper": "high"}}},
    ),
    Scenario(
        "model-invalid-prediction",
        STORED | LOG | make_tables(y_pred=replace_first("y_pred", -1), ok=generate_flags),
        {
            "`signed-log`": {"outputs.y.transform": "signed-log"},
            "stored predictions": make_tables(),
            "a `guard`": EXCLUDE_FIRST,
        },
    ),
    Scenario(
        "model-non-finite-prediction",
        make_model(f"np.where(x[:, 0] > 0.9, np.nan, {PREDICTION})"),
        {"Fix the model": make_model(PREDICTION), "a `guard`": {"guard.box.x": [0, 0.9]}},
    ),
]


@parametrize_fixes(SCENARIOS)
def test_following_hint_resolves_error(workspace, scenario, hint_part):
    assert_fix_succeeds(workspace, scenario, hint_part)
