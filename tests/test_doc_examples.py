"""Run the code blocks of the manual. A block's id is page#anchor:language."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import jax
import lightgbm
import numpy as np
import pandas as pd
import pytest
import yaml
from fixtures.torax.onnx_jax import load_onnx_function
from fixtures.torax.scenarios import FLUXES, INPUTS

from cli.example_project import INIT_ARGUMENTS, write_example_project
from doc_pages import iter_examples, read_example
from pytest_conformal import certify, cli, load_record
from pytest_conformal.io.extras import require_extra
from support import REPOSITORY, generate_stored_columns, get_rejecting_cases, raises_code

# The file that tests each block that this module does not run.
EXTERNAL_TESTS = {
    "tutorial#1-write-a-spec:console": "tests/cli/test_tutorial.py",
    "tutorial#2-run-the-gate:console": "tests/cli/test_tutorial.py",
    "tutorial#3-approve-the-result:console": "tests/cli/test_tutorial.py",
    "tutorial#4-serve-the-intervals:python": "tests/cli/test_tutorial.py",
    "inputs#tables-at-urls:yaml": "tests/io/test_remote_tables.py",
    "running#a-dask-cluster:sh": "tests/scan/test_executors.py",
    "inputs#python:python": "tests/models/test_real_exports.py",
    "coupled-simulations#2-run-the-solver-once-for-each-draw:python": "tests/test_torax.py",
    "installing#installing:sh": ".ci/installs",
    "serving#install-for-serving-only:sh": ".ci/installs",
}
# These commands take minutes, so the tests only check that their scripts exist.
BENCHMARK_IDS = (
    "speed#complete-sessions:sh",
    "results#verdicts:sh",
)
COMMAND_IDS = (
    "labels#select:sh",
    "monitoring#monitoring-an-approved-model:sh",
    "monitoring#without-labels:sh",
    "serving#one-onnx-file:sh",
)


def write_linear_project(project, rng):
    """Write the model y = 2x and its tables, and return the keys of a spec for them."""
    project.write_file("specs/model.py", "def predict(x): return 2 * x")
    for name in ("train", "cal", "test", "labelled"):
        x = rng.uniform(size=500)
        project.write_table(f"{name}.csv", {"x": x, "y": 2 * x + rng.normal(0, 0.1, 500)})
    return {"model": {"python": "model.py:predict"}, "inputs": ["x"]}


def write_booster_project(project, rng):
    keys = write_linear_project(project, rng)
    table = pd.read_csv(project.root / "specs/train.csv")
    options = {"verbose": -1, "num_threads": 1}
    booster = lightgbm.train(options, lightgbm.Dataset(table[["x"]], table["y"]), 40)
    project.write_file("models/heat.txt", booster.model_to_string())
    return keys


def write_closed_loop_project(project, rng):
    project.write_file(
        "specs/steering.py",
        "def simulate(predict):\n"
        "    y = predict([[0.25], [0.5]])\n"
        "    return {'poloidal_angle': y[0, 0], 'delivered_energy': y.sum()}\n",
    )
    reference = {"poloidal_angle": 0.5, "delivered_energy": 1.5}
    project.write_file("specs/steering-reference.json", json.dumps(reference))
    return write_linear_project(project, rng)


def write_profile_project(project, rng):
    (project.root / "specs").mkdir()
    for name in ("cal", "test"):
        predictions = rng.lognormal(size=(500, 4))
        labels = predictions * rng.lognormal(sigma=0.05, size=(500, 4))
        np.savez(project.root / f"specs/{name}.npz", pressure=labels, pressure_pred=predictions)
    split = {"data": "test.npz", "coverage": "exchangeable"}
    return {"calibration": {"data": "cal.npz"}, "splits": {"test": split}}


def write_molecule_project(project, rng):
    (project.root / "specs").mkdir()
    for name in ("cal", "test"):
        positions = [rng.normal(size=size) for size in rng.integers(3, 8, 600)]
        predictions = [-20 * values for values in positions]
        labels = [values + rng.normal(size=len(values)) for values in predictions]
        table = pd.DataFrame({"positions": positions, "force": labels, "force_pred": predictions})
        table.to_parquet(project.root / f"specs/{name}.parquet")
    split = {"data": "test.parquet", "coverage": "exchangeable"}
    return {"calibration": {"data": "cal.parquet"}, "splits": {"test": split}}


def write_gaussian_predictions(project, rng):
    columns = generate_stored_columns(rng, 1_000, ["Q_e"])
    project.write_table("test.csv", columns | {"Q_e_std": np.ones(1_000)})
    return {}


def write_transport_project(project, rng):
    shutil.copytree(REPOSITORY / "fixtures/transport-iter", project.root / "specs")
    return {}


def write_torax_tables(project, rng):
    shutil.copytree(REPOSITORY / "fixtures/torax", project.root / "specs")
    return {}


def write_torax_flux_project(project, rng):
    write_torax_tables(project, rng)
    spec_text = (REPOSITORY / "specs/torax-flux.yaml").read_text("utf-8")
    return yaml.safe_load(spec_text.replace("../fixtures/torax/", ""))


def write_widened_retrain(project, rng):
    """Approve one model, and write the tables of another that has twice the errors."""
    project.write_valid_tables(outputs=["Q_e"])
    certify(project.write_spec(outputs=["Q_e"]), reports="reports")
    assert cli.main(["approve"]) == 0
    project.write_valid_tables(outputs=["Q_e"], scale=2, seed=1)
    return {"model": {"sha256": "3f2a9c01b7de".ljust(64, "0")}, "outputs": ["Q_e"]}


# For each YAML block: the function that writes its files, and a case that must have this verdict.
SPEC_EXAMPLES = {
    "specs#spec-keys:yaml": (write_transport_project, "coverage[v1-test-Q_e]", "pass"),
    "arrays#profiles-and-fields:yaml": (write_profile_project, "coverage[test-pressure]", "pass"),
    "arrays#meshes-and-molecules:yaml": (write_molecule_project, "coverage[test-force]", "pass"),
    "methods#a-models-own-intervals:yaml": (
        write_gaussian_predictions,
        "coverage[test-Q_e]",
        "pass",
    ),
    "beyond-coverage#searches:yaml": (write_linear_project, "robustness[y]", "pass"),
    "beyond-coverage#closed_loop:yaml": (
        write_closed_loop_project,
        "closed_loop[poloidal_angle]",
        "pass",
    ),
    "coupled-simulations#1-certify-the-surrogate-on-whole-runs:yaml": (
        write_torax_flux_project,
        "coverage[test-Q_e]",
        "pass",
    ),
    "coupled-simulations#3-gate-the-band:yaml": (
        write_torax_tables,
        "coverage[test-stored_energy]",
        "pass",
    ),
    "inputs#lightgbm-and-xgboost:yaml": (write_booster_project, "width[y]", "pass"),
    "labels#one-table:yaml": (write_linear_project, "coverage[calibration-y]", "pass"),
    "retraining#waivers:yaml": (write_widened_retrain, "regression[Q_e]", "waived"),
}


@pytest.fixture(autouse=True)
def change_to_project_directory(project, monkeypatch):
    monkeypatch.chdir(project.root)


@pytest.fixture
def approved_onnx_project(project):
    """The tutorial's project after `approve`, with new rows in labelled.csv and visited.csv."""
    write_example_project(project.root)
    assert cli.main(["init", *INIT_ARGUMENTS, "--ci", "none"]) == 0
    assert certify("specs/model.yaml", reports="reports").verdict == "certified"
    assert cli.main(["approve"]) == 0
    shutil.copy("train.csv", "labelled.csv")
    pd.read_csv("train.csv").drop(columns=["heat", "particles"]).to_csv("visited.csv", index=False)


def normalize_numbers(text):
    return re.sub(r"\b[\da-f]{12}\b|\d", "0", text)


def test_every_example_has_a_test():
    ids_in_this_module = re.findall(r'read_example\("(.*?)"\)', Path(__file__).read_text("utf-8"))
    tested_ids = {*ids_in_this_module, *SPEC_EXAMPLES, *COMMAND_IDS, *BENCHMARK_IDS}
    assert {example.id for example in iter_examples()} == tested_ids | EXTERNAL_TESTS.keys()
    assert all((REPOSITORY / path).exists() for path in EXTERNAL_TESTS.values())


def test_readme_example_prints_documented_output(capsys):
    exec(read_example("README#pytest-conformal:python"), {})
    expected = read_example("README#pytest-conformal:text")
    assert normalize_numbers(capsys.readouterr().out) == normalize_numbers(expected)


def test_readme_commands_are_those_of_the_tutorial():
    transcripts = [example.code for example in iter_examples() if example.id.endswith(":console")]
    tutorial_commands = re.findall(r"^\$ (.*)", "".join(transcripts), re.M)
    assert read_example("README#pytest-conformal:sh").splitlines() == tutorial_commands[:2]


def test_serving_example_runs_on_approved_record(monkeypatch, capsys):
    monkeypatch.chdir(REPOSITORY)
    exec(read_example("serving#serving:python"), {})
    assert capsys.readouterr().out.endswith("(1000, 2)\n")


@pytest.mark.parametrize("example_id", SPEC_EXAMPLES)
def test_spec_example_is_certified(project, rng, example_id):
    write_project, case_name, expected_verdict = SPEC_EXAMPLES[example_id]
    keys = write_project(project, rng) | yaml.safe_load(read_example(example_id))
    certificate = certify(project.write_spec(**keys), reports="reports")
    cases = {case.name: case for case in certificate.cases}
    assert get_rejecting_cases(cases) == []
    assert cases[case_name].verdict == expected_verdict


def test_derived_example_is_certified_and_served(project, rng):
    source = read_example("derived#derived-outputs:python")
    project.write_file("specs/derived.py", source)
    for table_name in ("cal.csv", "test.csv"):
        columns = {"x": rng.uniform(size=500)}
        for name in ("Q_e", "Q_i"):  # the errors have a constant scale after `signed-log`
            transformed = rng.uniform(1, 4, 500)
            columns[f"{name}_pred"] = np.expm1(transformed)
            columns[name] = np.expm1(rng.normal(transformed, 0.1))
        project.write_table(table_name, columns)
    keys = yaml.safe_load(read_example("derived#derived-outputs:yaml"))
    namespace = {
        "record": certify(project.write_spec(inputs=["x"], **keys)).record,
        "inputs": {"x": np.array([0.5])},
        "predictions": {"Q_e": np.array([8.0]), "Q_i": np.array([12.0])},
    }
    exec(source + read_example("derived#serving:python"), namespace)
    assert namespace["lower"][0] < 20 < namespace["upper"][0]


def test_perturb_example_compiles_and_equals_sample():
    """tests/test_torax.py runs the other block under this heading, which needs TORAX."""
    examples = (item for item in iter_examples() if item.id.startswith("coupled-simulations#2-"))
    source = next(examples).code
    model_path = REPOSITORY / "fixtures/torax/model.onnx"
    record = load_record(REPOSITORY / "reports/approved/torax-flux.json", model_path)
    predict_fluxes = load_onnx_function(model_path)
    rows = pd.read_csv(REPOSITORY / "fixtures/torax/flux-test.csv", nrows=20)
    inputs = rows[INPUTS].to_numpy(np.float32, copy=True)
    inputs[0, INPUTS.index("q")] = record.data["tested_ranges"]["q"][1] + 1
    assert record.is_supported(inputs).tolist() == [False] + [True] * 19

    def run_example(inputs, draw):
        namespace = {"record": record, "predict_fluxes": predict_fluxes}
        namespace |= {"inputs": inputs, "draw": draw}
        exec(source, namespace)
        return namespace["fluxes"]

    actual = jax.jit(run_example)(inputs, record.draws(1, len(inputs), seed=0)[0])
    predictions = {name: np.asarray(values) for name, values in predict_fluxes(inputs).items()}
    expected = record.sample(predictions, 1, seed=0, extrapolate=True)
    for name in FLUXES:
        np.testing.assert_allclose(
            actual[name], expected[name][0], rtol=1e-3, atol=1e-4, equal_nan=False
        )


@pytest.mark.usefixtures("approved_onnx_project")
@pytest.mark.parametrize("example_id", COMMAND_IDS)
def test_command_example_succeeds(example_id):
    program, *arguments = shlex.split(read_example(example_id))
    assert program == "pytest-conformal"
    assert cli.main(arguments) == 0
    if "--output" in arguments:
        assert Path(arguments[arguments.index("--output") + 1]).stat().st_size


def test_monitor_example_has_the_keys_of_the_output(project, rng, capsys):
    project.write_valid_tables()
    certify(project.write_spec(), reports="reports")
    assert cli.main(["approve"]) == 0
    table_path = project.write_table("new.csv", generate_stored_columns(rng, 900, scale=3))
    capsys.readouterr()
    assert cli.main(["monitor", "specs/m.yaml", str(table_path), "--json"]) == 1
    actual = json.loads(capsys.readouterr().out)
    expected = json.loads(read_example("monitoring#the-result:json"))
    assert actual.keys() == expected.keys()
    assert actual["outputs"]["y"].keys() == expected["outputs"]["y"].keys()


def test_remote_worker_example_runs_on_a_local_worker(project):
    project.write_valid_tables()
    project.write_spec()
    _, *arguments, transport = shlex.split(read_example("running#several-cores-or-machines:sh"))
    assert transport.startswith("ssh=")
    process = project.run_pytest(*arguments, f"popen//chdir={project.root}")
    assert project.read_results()["verdict"] == "certified", process.stdout


def test_missing_extra_example_is_the_actual_message(monkeypatch):
    for name in ("onnx", "onnxruntime"):
        monkeypatch.setitem(sys.modules, name, None)
    with raises_code("missing-extra") as error:
        require_extra("onnx", "model.onnx")
    assert str(error.value).startswith(read_example("installing#extras:text").strip())


@pytest.mark.parametrize("example_id", BENCHMARK_IDS)
def test_benchmark_example_names_an_existing_script(example_id):
    names = re.findall(r"benchmarks[./](\w+)", read_example(example_id))
    assert names
    assert all((REPOSITORY / f"tests/benchmarks/{name}.py").exists() for name in names)
