"""The hints of approvals, and of every command but `init`."""

import re
import shutil
from pathlib import Path

import numpy as np

from hints.onnx_models import make_onnx_model
from hints.scenarios import (
    APPROVE,
    PREDICTION,
    STORED,
    Scenario,
    assert_fix_succeeds,
    generate_columns,
    make_calibration,
    make_model,
    make_tables,
    make_test,
    parametrize_fixes,
    run_gate,
    run_recorded_gate,
)
from pytest_conformal import certify

EXPORT = "export reports/approved/m.json --model model.onnx --output served.onnx"
DRIFT, MONITOR = "drift m.yaml new.csv", "monitor m.yaml new.csv"
SELECT = "select m.yaml new.csv --output selected.csv"
SELECT_TEN = f"{SELECT} --count 10"
DERIVED = {
    "./derived.py": "def compute(columns): return 2 * columns['y']",
    "outputs.z.derived": "derived.py:compute",
}
UNCALIBRATED = (
    STORED | make_tables(y_std=1.0) | {"calibration": "none", "outputs.y.score": "normalized"}
)


def make_new_rows(**options):
    return {"./new.csv": generate_columns(2, **options)}


def record_mapping(workspace):
    certify(workspace.spec, reports="reports")


def append_newline(pattern):
    def append(workspace):
        (path,) = Path().glob(pattern)
        path.write_text(path.read_text() + "\n")

    return append


def scale_errors(compute_std, x_range=(0, 1)):
    """Return overrides for x in `x_range`, and errors whose std is a function of x."""

    def generate_inputs(t):
        return np.interp(t.x, (0, 1), x_range)

    def generate_labels(t):
        return 10 + 30 * (x := generate_inputs(t)) + compute_std(x) * t.error

    return {"x": generate_inputs, "y": generate_labels}


def compute_rising_std(x):
    return np.where(x > 0.8, 4.0, 0.5)


def label_suggested_rows(workspace):
    row_count = int(re.search(r"Label about (\d+)", workspace.message)[1])
    workspace.apply_edit(make_calibration(row_count=row_count, **BEYOND))


def plan_with_suggested_rows(workspace):
    row_count = re.search(r"It requires ([\d,]+)", workspace.message)[1].replace(",", "")
    workspace.run_command(f"plan --demonstrate 0.88 --calibration-rows {row_count}")


NEW_ROWS, NOISY = make_new_rows(), scale_errors(lambda x: 3)
BEYOND = scale_errors(lambda x: 1, (1, 2))
RISING, RISING_END = scale_errors(compute_rising_std), scale_errors(compute_rising_std, (0.65, 1))
# `Affine` was removed from ONNX, but ONNX Runtime still has it.
OLD_BODY = "y = Affine<alpha=30.0, beta=10.0>(x)"
CHANGED_MODEL = make_model("10.01 + 30 * x")

SCENARIOS = [
    Scenario(
        "regression-incomparable",
        [
            STORED
            | make_tables(row_count=1_000)
            | {"confidence": 0.995, "splits.test.demonstrate": 0.9},
            *APPROVE,
            make_tables(row_count=190) | {"confidence": None, "splits.test.demonstrate": None},
            run_recorded_gate,
        ],
        {
            "regression[y]": [
                {"waivers": [{"case": "regression[y]", "model": "ab" * 6, "reason": "Reviewed."}]},
                run_recorded_gate,
            ]
        },
    ),
    Scenario("approval-no-results", "approve", {"Run the gate first": APPROVE}),
    Scenario(
        "approval-no-results",
        [run_recorded_gate, lambda _: shutil.move("reports", "build"), "approve"],
        {"--reports": "approve --reports build"},
    ),
    Scenario(
        "approval-not-certified",
        [make_test(**NOISY), record_mapping, "approve"],
        {"Fix the cases": [make_calibration(**NOISY), *APPROVE]},
    ),
    Scenario("approval-in-memory", [record_mapping, "approve"], {"a spec file": APPROVE}),
    Scenario(
        "approval-files-changed",
        [run_recorded_gate, append_newline("cal.csv"), "approve"],
        {"Run the whole gate again": APPROVE},
    ),
    Scenario(
        "approval-record-changed",
        [run_recorded_gate, append_newline("reports/records/m/*.json"), "approve"],
        {"Run the whole gate again": APPROVE},
    ),
    Scenario(
        "approval-no-record", [*APPROVE, "approve --withdraw M"], {"'m'": "approve --withdraw m"}
    ),
    Scenario(
        "approval-conflicting-options",
        [*APPROVE, "approve --withdraw m --reason Old"],
        {"Omit them": "approve --withdraw m"},
    ),
    Scenario(
        "record-unrecognized-file",
        [
            run_recorded_gate,
            {"./reports/results.json": '{"format": 1, "verdict": 1, "specs": 1, "cases": 1}'},
            "approve",
        ],
        {"Run the gate again": APPROVE},
    ),
    Scenario(
        "file-write-failed",
        [{"./reports": "a file"}, run_recorded_gate],
        {
            "another": lambda workspace: workspace.require_certified(
                certify("m.yaml", reports="build")
            )
        },
    ),
    Scenario(
        "file-write-failed",
        [make_onnx_model(), *APPROVE, f"{EXPORT} --output cal.csv/served.onnx"],
        {"another": EXPORT},
    ),
    Scenario(
        "export-not-onnx",
        [*APPROVE, f"{EXPORT} --model model.py"],
        {"Convert the model": [make_onnx_model(), *APPROVE, EXPORT]},
    ),
    Scenario(
        "export-derived-output",
        [make_onnx_model() | DERIVED, *APPROVE, EXPORT],
        {"a second spec": [{"outputs.z": None}, *APPROVE, EXPORT]},
    ),
    Scenario(
        "export-overwrites-source",
        [make_onnx_model(), *APPROVE, f"{EXPORT} --output model.onnx"],
        {"another path": EXPORT},
    ),
    Scenario(
        "export-trace-failed",
        [make_onnx_model(opset=8, body=OLD_BODY), *APPROVE, EXPORT],
        {"opset 17": [make_onnx_model(opset=17), *APPROVE, EXPORT]},
    ),
    Scenario(
        "drift-no-calibration",
        [UNCALIBRATED | make_new_rows(y_std=1.0), *APPROVE, DRIFT],
        {"`pytest-conformal monitor`": MONITOR},
    ),
    Scenario(
        "drift-insufficient-support",
        [make_new_rows(**BEYOND), DRIFT],
        {"Label about": [label_suggested_rows, make_test(**BEYOND)]},
    ),
    Scenario(
        "drift-coverage-too-low",
        [
            make_tables(row_count=2_000, **RISING) | make_new_rows(row_count=1_000, **RISING_END),
            DRIFT,
        ],
        {
            "`toward`": [
                {"calibration.toward": "new.csv"} | make_test(**RISING_END),
                run_gate,
                DRIFT,
            ]
        },
    ),
    Scenario(
        "monitor-not-approved",
        [NEW_ROWS, MONITOR],
        {"`pytest-conformal approve` first": [*APPROVE, MONITOR]},
    ),
    Scenario(
        "monitor-not-approved",
        [NEW_ROWS, *APPROVE, lambda _: shutil.move("reports", "build"), MONITOR],
        {"--reports": f"{MONITOR} --reports build"},
    ),
    Scenario(
        "monitor-spec-changed",
        [NEW_ROWS, *APPROVE, CHANGED_MODEL, MONITOR],
        {"Restore": [make_model(PREDICTION), MONITOR], "approve again": [*APPROVE, MONITOR]},
    ),
    Scenario(
        "monitor-no-served-rows",
        [make_new_rows(x=lambda t: 100 + t.x), *APPROVE, MONITOR],
        {"Check the units": [NEW_ROWS, MONITOR]},
    ),
    Scenario(
        "monitor-alarm",
        [make_new_rows(**NOISY), *APPROVE, MONITOR],
        {
            "`max_widening`": [
                make_test(**NOISY)
                | {
                    "calibration.data": "new.csv",
                    "max_widening": 3,
                    "./later.csv": generate_columns(3, **NOISY),
                },
                *APPROVE,
                "monitor m.yaml later.csv",
            ]
        },
    ),
    Scenario("select-count-required", [NEW_ROWS, SELECT], {"--count": SELECT_TEN}),
    Scenario(
        "select-count-required",
        [NEW_ROWS | make_calibration(row_count=10) | {"./test.csv": None}, SELECT],
        {"--count": SELECT_TEN},
    ),
    Scenario(
        "select-no-candidates",
        [{"./new.csv": generate_columns(0)}, SELECT_TEN],
        {"other inputs": [NEW_ROWS, SELECT_TEN]},
    ),
    Scenario(
        "select-overwrites-table",
        [NEW_ROWS, f"{SELECT_TEN} --output cal.csv"],
        {"another file": SELECT_TEN},
    ),
    Scenario(
        "select-unsupported-output",
        [NEW_ROWS, f"{SELECT_TEN} --output a.txt"],
        {".csv": SELECT_TEN, ".parquet": f"{SELECT_TEN} --output a.parquet"},
    ),
    Scenario(
        "spec-missing-key",
        [NEW_ROWS | STORED | {"inputs": None}, SELECT_TEN],
        {"the input columns": [{"inputs": ["x"]}, SELECT_TEN]},
    ),
    Scenario(
        "plan-missing-option",
        "plan --rows-per-run 5",
        {"both": "plan --rows-per-run 5 --correlation 0.2", "neither": "plan"},
    ),
    Scenario(
        "plan-partial-group",
        "plan --rows-per-run 50 --correlation 0 --calibration-rows 40 --detect 0.3",
        {
            "at least --rows-per-run": "plan --rows-per-run 50 --correlation 0 "
            "--calibration-rows 50 --detect 0.3"
        },
    ),
    Scenario(
        "plan-coverage-too-high",
        "plan --demonstrate 0.9",
        {
            "Lower it": "plan --demonstrate 0.8",
            "raise --confidence": "plan --demonstrate 0.9 --confidence 0.95",
        },
    ),
    Scenario(
        "plan-calibration-too-small",
        "plan --demonstrate 0.88 --calibration-rows 50",
        {"It requires": plan_with_suggested_rows},
    ),
    Scenario(
        "plan-infeasible",
        "plan --demonstrate 0.899999",
        {"Lower that coverage": "plan --demonstrate 0.85"},
    ),
]


@parametrize_fixes(SCENARIOS)
def test_following_hint_resolves_error(workspace, scenario, hint_part):
    assert_fix_succeeds(workspace, scenario, hint_part)
