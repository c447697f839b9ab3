"""The hints for loading a record, and for the arguments of its methods."""

import json
import shutil
from pathlib import Path

import numpy as np
import xarray

from hints.scenarios import (
    APPROVE,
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
    make_test_file,
    parametrize_fixes,
    run_gate,
    run_recorded_gate,
)
from pytest_conformal import certify, load_record

RECORD = "reports/approved/m.json"
X, Y = np.array([0.4, 0.6]), np.array([22.0, 28.0])
PREDICTIONS, INPUTS = {"y": Y}, {"x": X}


def load(path=RECORD, model="model.py:predict", **options):
    return lambda workspace: load_record(path, model, **options)


def load_last(model="model.py:predict", **options):
    """Load the record of the last run, which need not be approved."""
    return lambda workspace: load_record(
        next(Path("reports/records/m").glob("*.json")), model, **options
    )


def call(method_name, *arguments, **options):
    """Return a step that calls a method of the last record, and requires finite results."""

    def call_method(workspace):
        result = getattr(workspace.certificate.record, method_name)(*arguments, **options)
        assert np.isfinite(
            np.hstack(list(result.values()) if isinstance(result, dict) else result)
        ).all()

    return call_method


def call_after(edit, method_name, *arguments, **options):
    return [edit, run_gate, call(method_name, *arguments, **options)]


def edit_record(**changes):
    def write(path):
        path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))

    return {f"./{RECORD}": write}


def back_up_reports(workspace):
    shutil.copytree("reports", "backup")


def restore_reports(workspace):
    shutil.copytree("backup", "reports", dirs_exist_ok=True)


def replace_sidecar(workspace):
    (path,) = Path(RECORD).parent.glob("*.npz")
    np.savez(path, other=np.zeros(1))


def record_mapping(workspace):
    workspace.certificate = certify(workspace.spec, reports="reports")


def load_with_guard(workspace):
    record = load_record(RECORD, "model.py:predict", guard="guard.py:accepts")
    assert np.isfinite(record.interval("y", Y, inputs=INPUTS)).all()


def make_radial_profile(*radii):
    return xarray.DataArray([[22.0, 23.0]], {"radius": list(radii)}, ("row", "radius"))


def make_radial_table(seed):
    columns = make_profiles(cell_count=2)[["./cal.npz", "./test.npz"][seed]]
    return {
        name: (("row", "radius")[: values.ndim], values) for name, values in columns.items()
    } | {"radius": ("radius", [0, 1])}


GUARD = {
    "./guard.py": "def accepts(x): return (0 <= x) & (x <= 1)\ndef other(x): return x > 0",
    "guard.python": "guard.py:accepts",
}
TWO_FILES = {"./notes.txt": "1", "model.files": "notes.txt"}
GROUPED = make_tables(run=generate_groups) | {
    "calibration.group": "run",
    "splits.test.group": "run",
}
COORDINATES = GROUPED | {"calibration.coordinates": "x"}
BINNED = make_tables(kind=lambda t: np.array(["a", "b"])[t.index % 2]) | {"calibration.by": "kind"}
NORMALIZED = STORED | make_tables(y_std=1.0) | {"outputs.y.score": "normalized"}
UNCLAIMED = (
    STORED
    | make_tables(z=lambda t: -t.y, z_pred=lambda t: -t.y_pred)
    | {"outputs": ["y", "z"], "splits.test.coverage": {"y": "exchangeable", "z": "measured"}}
)
TWO_INPUTS = STORED | make_tables(z=lambda t: t.rng.uniform(size=len(t.x))) | {"inputs": ["x", "z"]}
ARRAY_INPUT = (
    STORED | make_tables("npz", z=lambda t: np.ones((len(t.x), 2))) | {"inputs": ["x", "z"]}
)
RADIAL = (
    STORED
    | {"./cal.nc": make_radial_table(0), "calibration.data": "cal.nc"}
    | make_test_file("test.nc", make_radial_table(1))
)
LARGE_RECORD = make_profiles(cell_count=30)
REAPPROVE = [{f"./{RECORD}": None}, *APPROVE]
POINTS = generate_points(Y)

SCENARIOS = [
    Scenario("record-invalid-argument", [*APPROVE, load(model=len)], {"a path": load()}),
    Scenario(
        "record-invalid-argument",
        [GUARD, *APPROVE, load(guard=len)],
        {"'file.py:function'": load_with_guard},
    ),
    Scenario(
        "model-invalid-reference",
        [*APPROVE, load(model="predict")],
        {
            "'adapter.py:predict'": load(),
            "a hash of 64 digits": lambda workspace: load_record(
                RECORD, workspace.certificate.model_sha256
            ),
        },
    ),
    Scenario(
        "model-incomplete-files",
        [TWO_FILES, *APPROVE, load(model="model.py")],
        {
            "(model.py, notes.txt)": load(model=["model.py", "notes.txt"]),
            "'model.py:predict'": load(),
        },
    ),
    Scenario(
        "record-model-mismatch",
        [*APPROVE, make_model("10.01 + 30 * x"), load()],
        {"Certify this model": [*APPROVE, load()]},
    ),
    Scenario(
        "record-guard-mismatch",
        [GUARD, *APPROVE, load(guard="guard.py:other")],
        {"guard.py:accepts": load_with_guard},
    ),
    Scenario(
        "record-guard-mismatch",
        [*APPROVE, {"./guard.py": GUARD["./guard.py"]}, load(guard="guard.py:accepts")],
        {"Omit `guard`": load()},
    ),
    Scenario(
        "record-not-certified",
        [{"name": "m", "splits.test.demonstrate": 0.89}, record_mapping, load_last()],
        {"uncertified=True": load_last(uncertified=True)},
    ),
    Scenario(
        "record-in-memory",
        [{"name": "m", "calibration.data": generate_columns(0)}, record_mapping, load_last()],
        {
            "Certify from files": [make_calibration(), *APPROVE, load()],
            "`certificate.record`": call("interval", "y", Y),
        },
    ),
    Scenario(
        "record-unrecognized-file",
        [*APPROVE, load("reports/approved/m.approval")],
        {"Check the path": load()},
    ),
    Scenario(
        "record-corrupt",
        [*APPROVE, back_up_reports, edit_record(confidence=0.99), load()],
        {"Restore it": [restore_reports, load()], "delete it": [*REAPPROVE, load()]},
    ),
    Scenario(
        "record-sidecar-mismatch",
        [LARGE_RECORD, *APPROVE, back_up_reports, replace_sidecar, load(model="ab" * 32)],
        {
            "Restore it": [restore_reports, load(model="ab" * 32)],
            f"delete {RECORD}": [*REAPPROVE, load(model="ab" * 32)],
        },
    ),
    Scenario(
        "record-invalid-baseline",
        [
            *APPROVE,
            lambda _: shutil.copy(RECORD, "reports/approved/b.json"),
            {"name": "b"},
            run_recorded_gate,
        ],
        {"Delete it, run the gate": [{"./reports/approved/b.json": None}, *APPROVE]},
    ),
    Scenario(
        "serving-invalid-output",
        call_after({}, "interval", Y, "y"),
        {"interval('y', predictions)": call("interval", "y", Y)},
    ),
    Scenario(
        "serving-unknown-output",
        call_after({}, "interval", "Y", Y),
        {"'y'": call("interval", "y", Y)},
    ),
    Scenario(
        "serving-unnamed-predictions",
        call_after({}, "intervals", Y),
        {"{'y': values}": call("intervals", PREDICTIONS)},
    ),
    Scenario(
        "serving-unclaimed-output",
        call_after(UNCLAIMED, "interval", "z", -Y),
        {
            "Add a claim": call_after(
                {"splits.test.coverage.z": "exchangeable"}, "interval", "z", -Y
            ),
            "uncertified=True": call("interval", "z", -Y, uncertified=True),
        },
    ),
    Scenario(
        "serving-unknown-confidence",
        call_after({}, "interval", "y", Y, confidence=0.8),
        {
            "Add the level": call_after(
                {"confidence": [0.9, 0.8]}, "interval", "y", Y, confidence=0.8
            )
        },
    ),
    Scenario(
        "serving-missing-component",
        call_after(NORMALIZED, "interval", "y", Y),
        {"std=": call("interval", "y", Y, std=[1, 1])},
    ),
    Scenario(
        "serving-missing-component",
        call_after(NORMALIZED, "intervals", PREDICTIONS),
        {"'y_std'": call("intervals", PREDICTIONS | {"y_std": [1, 1]})},
    ),
    Scenario(
        "serving-invalid-prediction",
        call_after(NORMALIZED, "interval", "y", Y, std=[1, -1]),
        {">= 0": call("interval", "y", Y, std=[1, 0])},
    ),
    Scenario(
        "serving-missing-input",
        call_after(TWO_INPUTS, "interval", "y", Y, inputs=INPUTS),
        {
            "Add it": call("interval", "y", Y, inputs=INPUTS | {"z": X}),
            "extrapolate=True": call("interval", "y", Y, inputs=INPUTS, extrapolate=True),
        },
    ),
    Scenario(
        "serving-missing-input",
        call_after({"guard.box.x": [0, 1]}, "interval", "y", Y),
        {
            "inputs={'x': ...}": call("interval", "y", Y, inputs=INPUTS),
            "accepted=": call("interval", "y", Y, accepted=[True, True]),
        },
    ),
    Scenario(
        "serving-missing-input",
        call_after(BINNED, "interval", "y", Y),
        {
            "inputs={'kind': ..., 'x': ...}": call(
                "interval", "y", Y, inputs=INPUTS | {"kind": ["a", "b"]}
            )
        },
    ),
    Scenario(
        "serving-unknown-category",
        call_after(BINNED, "interval", "y", Y, inputs=INPUTS | {"kind": ["a", "c"]}),
        {
            "calibrate on rows": call_after(
                make_tables(kind="c"), "interval", "y", Y, inputs=INPUTS | {"kind": "c"}
            ),
            "one of a, b": call("interval", "y", Y, inputs=INPUTS | {"kind": ["a", "b"]}),
        },
    ),
    Scenario(
        "serving-missing-guard",
        [GUARD, *APPROVE, call("interval", "y", Y, inputs=INPUTS)],
        {
            "accepted=": call("interval", "y", Y, accepted=[True, True]),
            "guard='guard.py:accepts'": load_with_guard,
        },
    ),
    Scenario(
        "serving-invalid-guard-value",
        call_after(GUARD, "interval", "y", Y, accepted=["ok", "ok"]),
        {
            "yes or no": call("interval", "y", Y, accepted=["yes", "yes"]),
            "1 or 0": call("interval", "y", Y, accepted=[1, 1]),
        },
    ),
    Scenario(
        "serving-unnamed-inputs",
        call_after(ARRAY_INPUT, "interval", "y", Y, inputs=np.ones((2, 3))),
        {"a mapping by name": call("interval", "y", Y, inputs=INPUTS | {"z": np.ones((2, 2))})},
    ),
    Scenario(
        "serving-shape-mismatch",
        call_after({}, "interval", "y", Y[:, None], inputs=INPUTS),
        {"ravel()": call("interval", "y", Y[:, None].ravel(), inputs=INPUTS)},
    ),
    Scenario(
        "serving-shape-mismatch",
        call_after({}, "interval", "y", Y, inputs=X),
        {"the length 1": call("interval", "y", Y, inputs=X[:, None])},
    ),
    Scenario(
        "serving-shape-mismatch",
        call_after(make_meshes(), "interval", "y", [np.ones((2, 2))]),
        {
            "a list of arrays": call("interval", "y", POINTS[:1]),
            "(rows, points)": call("interval", "y", Y[None]),
        },
    ),
    Scenario(
        "serving-grid-mismatch",
        call_after(RADIAL, "interval", "y", make_radial_profile(0, 2)),
        {
            "Regrid it": call("interval", "y", make_radial_profile(0, 2).interp(radius=[0, 1])),
            "remove the coordinates": call(
                "interval", "y", make_radial_profile(0, 2).drop_vars("radius")
            ),
        },
    ),
    Scenario(
        "variable-size-unsupported",
        call_after(make_meshes(), "sample", {"y": POINTS}, 2),
        {"`interval`": call("interval", "y", POINTS[:1])},
    ),
    Scenario(
        "serving-invalid-draw-count",
        call_after({}, "sample", PREDICTIONS, 1e2),
        {"an integer": call("sample", PREDICTIONS, 100)},
    ),
    Scenario(
        "serving-invalid-draw",
        call_after({}, "perturb", PREDICTIONS, 0.5),
        {
            "an integer": call("perturb", PREDICTIONS, 1),
            "shape (2,)": call("perturb", PREDICTIONS, [1, 2]),
        },
    ),
    Scenario(
        "serving-invalid-held",
        call_after(GROUPED, "sample", PREDICTIONS, 2, held="group"),
        {"'run'": call("sample", PREDICTIONS, 2, held="run")},
    ),
    Scenario(
        "serving-missing-groups",
        call_after({}, "sample", PREDICTIONS, 2, held="run"),
        {
            "`calibration.group`": call_after(GROUPED, "sample", PREDICTIONS, 2, held="run"),
            "held=True": call("sample", PREDICTIONS, 2, held=True),
            "held=False": call("sample", PREDICTIONS, 2, held=False),
        },
    ),
    Scenario(
        "serving-missing-coordinates",
        call_after(COORDINATES, "sample", PREDICTIONS, 2, held="run"),
        {
            "coordinates={'x': values}": call(
                "sample", PREDICTIONS, 2, held="run", coordinates=INPUTS
            )
        },
    ),
    Scenario(
        "serving-invalid-coordinates",
        call_after(COORDINATES, "sample", PREDICTIONS, 2, coordinates=INPUTS),
        {"held='run'": call("sample", PREDICTIONS, 2, held="run", coordinates=INPUTS)},
    ),
    Scenario(
        "serving-unknown-coordinate",
        call_after(COORDINATES, "sample", PREDICTIONS, 2, held="run", coordinates={"y_pred": Y}),
        {
            "Correct the name": call("sample", PREDICTIONS, 2, held="run", coordinates=INPUTS),
            "`calibration.coordinates`": call_after(
                {"calibration.coordinates": ["x", "y_pred"]},
                "sample",
                PREDICTIONS,
                2,
                held="run",
                coordinates={"y_pred": Y},
            ),
        },
    ),
]


@parametrize_fixes(SCENARIOS)
def test_following_hint_resolves_error(workspace, scenario, hint_part):
    assert_fix_succeeds(workspace, scenario, hint_part)
