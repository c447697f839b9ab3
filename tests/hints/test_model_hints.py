"""The hints for a model that cannot be loaded or called, or whose hash is wrong."""

import os
import re
import shutil
from pathlib import Path

import joblib
import pandas as pd
from sklearn.linear_model import LinearRegression, LogisticRegression

from hints.onnx_models import LINEAR_BODY, make_onnx_model
from hints.scenarios import (
    APPROVE,
    PREDICTION,
    STORED,
    VALID_SPEC,
    Scenario,
    assert_fix_succeeds,
    generate_columns,
    generate_points,
    make_meshes,
    make_model,
    make_profiles,
    make_tables,
    parametrize_fixes,
    run_gate,
    run_recorded_gate,
)

VALID, FUNCTION = make_model(PREDICTION), "model.python"
TRAINING = pd.DataFrame(generate_columns(2))
REGRESSOR = LinearRegression().fit(TRAINING[["x"]], TRAINING["y"])
TWO_FEATURES = LinearRegression().fit(TRAINING[["x", "y_pred"]], TRAINING["y"])
NORMALIZED = {"outputs.y.score": "normalized"}
TWO_OUTPUTS = make_tables(z=lambda t: -t.y) | {"outputs": ["y", "z"]}
BOTH_PREDICTIONS = f"{PREDICTION}, -({PREDICTION})"
READ_SLOPE = "10 + float(open(__file__.replace('model.py', 'slope.txt')).read()) * x[:, 0]"
# Like native code, `cat` reads the file without Python's audit events.
READ_SLOPE_NATIVELY = (
    "10 + float(__import__('subprocess').check_output(['cat', 'slope.txt'])) * x[:, 0]"
)
MESH_MODEL = make_meshes(x=lambda t: generate_points(t.x)) | {
    "model": VALID_SPEC["model"],
    "inputs.x.variable_size": True,
}
MESH_PREDICTION = "[10 + 30 * points for points in x]"
EXTERNAL_WEIGHTS = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
NEW_HASH = {"model.sha256": "cd" * 32}
NEW_PREDICTIONS = make_tables(y_pred=lambda t: t.y_pred + 0.1 * t.error)


def save_estimator(estimator):
    return {
        "./model.joblib": lambda path: joblib.dump(estimator, path),
        "model": {"joblib": "model.joblib"},
    }


def save_booster(workspace):
    import lightgbm

    dataset = lightgbm.Dataset(TRAINING[["x"]], TRAINING["y"])
    lightgbm.train({"verbose": -1, "num_threads": 1}, dataset, 40).save_model("model.txt")


def predict_while_table_changes(x):
    if not (path := Path("test.csv")).read_text().endswith("\n\n"):
        path.write_text(path.read_text() + "\n")
    return 10 + 30 * x


def copy_suggested_hash(workspace):
    workspace.apply_edit({"model.sha256": re.search(r"[0-9a-f]{64}", workspace.message)[0]})


SCENARIOS = [
    Scenario(
        "function-not-found",
        {FUNCTION: "model.py:predcit"},
        {"'predict'": {FUNCTION: "model.py:predict"}},
    ),
    Scenario("function-not-found", {"./model.py": "SLOPE = 30"}, {"Define it": VALID}),
    Scenario(
        "function-not-callable",
        {FUNCTION: "model.py:np"},
        {"Name a function": {FUNCTION: "model.py:predict"}},
    ),
    Scenario(
        "function-invalid-reference",
        {FUNCTION: "model.py:predict()"},
        {"adapter.py:predict": {FUNCTION: "model.py:predict"}},
    ),
    Scenario(
        "function-module-not-found",
        {FUNCTION: "absent_module:predict"},
        {"name a file": {FUNCTION: "model.py:predict"}},
    ),
    Scenario("function-raised", make_model("1 / 0"), {"Fix the function": VALID}),
    Scenario(
        "function-raised",
        make_model("10 + np.loadtxt('slope.txt') * x[:, 0]")
        | {
            "./models/slope.txt": "30",
            "./models/model.py": lambda path: shutil.copy("model.py", path),
            "model": {"python": "models/model.py:predict", "files": "models/slope.txt"},
        },
        {
            "Path(__file__).parent": {
                "./models/model.py": make_model(
                    "10 + np.loadtxt(Path(__file__).parent / 'slope.txt') * x[:, 0]"
                )["./model.py"]
                + "from pathlib import Path"
            }
        },
    ),
    Scenario(
        "function-raised",
        make_model("10 + 30 * x['x']"),
        {"`takes: dataframe`": {"model.takes": "dataframe"}},
    ),
    Scenario(
        "function-non-numeric-result",
        make_tables(kind="a") | {"inputs.kind.type": "category"},
        {"`astype(float)`": make_model(f"({PREDICTION}).astype(float)")},
    ),
    Scenario("function-non-numeric-result", make_model("None"), {"real numbers": VALID}),
    Scenario(
        "model-row-count",
        make_model(f"np.array([{PREDICTION}])"),
        {"(rows, outputs)": make_model("10 + 30 * x"), "(rows,)": VALID},
    ),
    Scenario(
        "model-row-count",
        MESH_MODEL | make_model(f"np.concatenate({MESH_PREDICTION})"),
        {"a list": make_model(MESH_PREDICTION)},
    ),
    Scenario(
        "model-output-shape",
        TWO_OUTPUTS | {"outputs": ["y"]} | make_model(f"np.c_[{BOTH_PREDICTIONS}]"),
        {
            "List every output": TWO_OUTPUTS,
            "the names in the spec": make_model(f"dict(zip('yz', [{BOTH_PREDICTIONS}]))"),
        },
    ),
    Scenario(
        "model-output-shape",
        make_profiles() | {"model": VALID_SPEC["model"]},
        {"the shape of its labels": make_model("10 + 30 * x + np.arange(3)")},
    ),
    Scenario(
        "model-tuple-result",
        TWO_OUTPUTS | make_model(BOTH_PREDICTIONS),
        {
            "a dict": make_model(f"dict(zip('yz', [{BOTH_PREDICTIONS}]))"),
            "np.column_stack": make_model(f"np.column_stack([{BOTH_PREDICTIONS}])"),
        },
    ),
    Scenario(
        "model-unnamed-result",
        NORMALIZED | make_model(f"{PREDICTION}, np.ones(len(x))"),
        {"'y_std'": make_model(f"dict(y={PREDICTION}, y_std=np.ones(len(x)))")},
    ),
    Scenario(
        "model-missing-output",
        make_model(f"dict(flux={PREDICTION})"),
        {"`prediction`": {"outputs.y.prediction": "flux"}},
    ),
    Scenario(
        "model-nondeterministic",
        make_model(f"{PREDICTION} + np.random.normal(size=len(x))"),
        {"sampling": VALID},
    ),
    Scenario(
        "model-batch-dependent",
        make_model("25 + 30 * (x - x.mean())"),
        {"stored statistics": make_model("25 + 30 * (x - 0.5)")},
    ),
    Scenario(
        "model-not-callable",
        save_estimator([REGRESSOR]),
        {
            "a fitted estimator": save_estimator(REGRESSOR),
            "a dict of them": save_estimator({"y": REGRESSOR}),
        },
    ),
    Scenario(
        "model-classifier",
        save_estimator(LogisticRegression().fit(TRAINING[["x"]], TRAINING["y"] > 25)),
        {"a regressor": save_estimator(REGRESSOR)},
    ),
    Scenario(
        "model-input-names",
        save_estimator(TWO_FEATURES),
        {"the model's names": {"inputs": ["x", "y_pred"]}},
    ),
    Scenario(
        "model-input-names",
        make_onnx_model("float[N,1] x, float[N,1] y_pred"),
        {"the model's names": {"inputs": ["x", "y_pred"]}},
    ),
    Scenario(
        "model-input-shape",
        make_onnx_model() | {"inputs": ["x", "y_pred"]},
        {"List every input": {"inputs": ["x"]}},
    ),
    Scenario(
        "model-input-type",
        make_onnx_model("float[N,1] x, string[N,1] kind")
        | make_tables(kind=1)
        | {"inputs": ["x", "kind"]},
        {"`kind: {type: category}`": {"inputs.kind": {"type": "category"}}},
    ),
    Scenario(
        "model-input-type",
        make_onnx_model("float[N,1] x, float[N,1] kind")
        | make_tables(kind=1)
        | {"inputs.kind": {"type": "category"}},
        {"Remove its `type`": {"inputs.kind.type": None}},
    ),
    Scenario(
        "model-input-overflow",
        make_onnx_model("float[N,1] x, float[N,1] z")
        | make_tables(z=1e40)
        | {"inputs": ["x", "z"]},
        {
            "Check that column": make_tables(z=1.0),
            "float64": make_onnx_model("float[N,1] x, double[N,1] z"),
        },
    ),
    Scenario(
        "model-unsupported-input",
        make_onnx_model(
            "seq(float[N,1]) items", f"x = ConcatFromSequence<axis=1>(items)\n{LINEAR_BODY}"
        ),
        {"numeric or string tensors": make_onnx_model()},
    ),
    Scenario(
        "model-inference-failed",
        make_onnx_model(body="shape = Constant<value_ints=[1, 1]>()\ny = Reshape(x, shape)"),
        {"rows as its first axis": make_onnx_model()},
    ),
    Scenario(
        "model-load-failed",
        make_onnx_model(ir_version=99),
        {"opset 17 and IR version 9": make_onnx_model(opset=17, ir_version=9)},
    ),
    Scenario(
        "model-load-failed",
        {"./model.txt": "30", "model": {"booster": "model.txt"}},
        {"`save_model`": [save_booster, run_gate]},
    ),
    Scenario(
        "file-empty",
        make_onnx_model() | {"./model.onnx": ""},
        {"Export the model again": make_onnx_model()},
    ),
    Scenario(
        "model-missing-weights",
        [
            make_onnx_model(**EXTERNAL_WEIGHTS),
            lambda _: os.renames("weights.bin", "source/weights.bin"),
            run_gate,
        ],
        {"Copy that file": [lambda _: shutil.copy("source/weights.bin", "."), run_gate]},
    ),
    Scenario(
        "file-ambiguous-pattern",
        make_onnx_model() | {"./old.onnx": "1", "model.onnx": "*.onnx"},
        {"exactly one": {"model.onnx": "model.onnx"}},
    ),
    Scenario(
        "file-unlisted",
        make_model(READ_SLOPE) | {"./slope.txt": "30"},
        {"files: [slope.txt]": {"model.files": ["slope.txt"]}},
    ),
    Scenario(
        "file-modified", {"model": predict_while_table_changes}, {"Run the gate again": run_gate}
    ),
    Scenario(
        "model-hash-mismatch",
        STORED | {"model.files": "model.py"},
        {"then write": [copy_suggested_hash, NEW_PREDICTIONS]},
    ),
    Scenario(
        "model-stale-predictions",
        [STORED, *APPROVE, NEW_HASH, run_recorded_gate],
        {
            "Predict again": [NEW_PREDICTIONS, run_recorded_gate],
            "delete its record": [
                lambda _: shutil.rmtree("reports/records/m"),
                "approve --withdraw m",
                run_recorded_gate,
            ],
        },
    ),
    Scenario(
        "model-unhashed-change",
        [
            make_model(READ_SLOPE_NATIVELY) | {"./slope.txt": "30"},
            run_recorded_gate,
            {"./slope.txt": "30.5"},
            run_recorded_gate,
        ],
        {"Add it to `files`": [{"model.files": "slope.txt"}, run_recorded_gate]},
    ),
]


@parametrize_fixes(SCENARIOS)
def test_following_hint_resolves_error(workspace, scenario, hint_part):
    assert_fix_succeeds(workspace, scenario, hint_part)
