"""End-to-end tests of common model types, from init to a served interval."""

import io
import sys

import joblib
import numpy as np
import onnx.parser
import pandas as pd
import pytest
import yaml
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from cli.example_project import (
    INIT_ARGUMENTS,
    WEIGHTS,
    take_snapshot,
    write_example_project,
    write_tables,
)
from pytest_conformal import load_record
from pytest_conformal.cli import main
from support import MODEL_SHA256, generate_stored_columns, get_rejecting_cases

TABLE_ARGUMENTS = INIT_ARGUMENTS[2:]
INPUT_NAMES = ["density", "mode", "rotation"]


def generate_frame(seed, row_count=600):
    rng = np.random.default_rng(seed)
    density, rotation = rng.normal(size=(2, row_count))
    mode = rng.choice(["H", "L", "I"], row_count)
    heat = 3 * density + rotation + 4 * (mode == "H") + rng.normal(0, 0.3, row_count)
    rotation[rng.random(row_count) < 0.1] = np.nan
    return pd.DataFrame({"heat": heat, "rotation": rotation, "mode": mode, "density": density})


TRAINING, HELD_OUT = generate_frame(0), generate_frame(3, 4_000)


@pytest.fixture
def tables(project):
    generate_frame(1).to_csv(project.root / "cal.csv", index=False)
    generate_frame(2).to_csv(project.root / "test.csv", index=False)


def read_spec(project):
    return yaml.safe_load((project.root / "specs/model.yaml").read_bytes())


def certify_and_load_record(project, model):
    cases = project.get_cases("model")
    assert not {name: cases[name].message for name in get_rejecting_cases(cases)}
    return load_record(project.write_record("model"), model=model)


def assert_nominal_coverage(bounds, labels):
    assert np.mean((bounds[0] <= labels) & (labels <= bounds[1])) == pytest.approx(0.9, abs=0.04)


def build_encoder(*steps, **options):
    return make_column_transformer((OneHotEncoder(), ["mode"]), *steps, **options)


def test_pipeline_with_strings_and_missing_values(project, invoke_cli, tables):
    pipeline = make_pipeline(
        build_encoder(remainder="passthrough"), HistGradientBoostingRegressor()
    )
    joblib.dump(pipeline.fit(TRAINING[INPUT_NAMES], TRAINING.heat), "model.joblib")
    assert (
        "scikit-learn==" in invoke_cli("init", "--model", "model.joblib", *TABLE_ARGUMENTS).stdout
    )
    inputs = {"density": {}, "mode": {"type": "category"}, "rotation": {"missing": "allow"}}
    assert list(read_spec(project)["inputs"].items()) == list(inputs.items())
    record = certify_and_load_record(project, "model.joblib")
    bounds = record.interval("heat", pipeline.predict(HELD_OUT[INPUT_NAMES]), inputs=HELD_OUT)
    assert np.isfinite(bounds).all()
    assert_nominal_coverage(bounds, HELD_OUT.heat)


@pytest.mark.exporters
def test_onnx_pipeline_with_string_input(project, invoke_cli, tables):
    skl2onnx = pytest.importorskip("skl2onnx")
    pipeline = make_pipeline(build_encoder((SimpleImputer(), ["density", "rotation"])), Ridge())
    x = TRAINING[INPUT_NAMES].astype({"density": "f4", "rotation": "f4", "mode": object})
    exported = skl2onnx.to_onnx(pipeline.fit(x, TRAINING.heat), x[:1], target_opset=17)
    (project.root / "model.onnx").write_bytes(exported.SerializeToString())
    assert invoke_cli("init", *INIT_ARGUMENTS).exit_status == 0
    # Imputation leaves the rows without a rotation undercovered, so only the mean can be claimed.
    assert project.get_cases("model")["coverage[test-heat]"].code == "coverage-slice-too-low"
    spec = read_spec(project)
    spec["splits"]["test"]["slices"] = "none"
    project.write_file("specs/model.yaml", yaml.safe_dump(spec, sort_keys=False))
    bounds = certify_and_load_record(project, "model.onnx").interval(
        "heat", pipeline.predict(HELD_OUT[INPUT_NAMES])
    )
    assert_nominal_coverage(bounds, HELD_OUT.heat)


def test_rows_with_unsupported_missing_values_are_dropped(project, invoke_cli, tables):
    complete_rows = TRAINING.dropna()
    pipeline = make_pipeline(build_encoder(remainder="passthrough"), Ridge())
    joblib.dump(pipeline.fit(complete_rows[INPUT_NAMES], complete_rows.heat), "model.joblib")
    result = invoke_cli("init", "--model", "model.joblib", *TABLE_ARGUMENTS)
    assert "missing values in rotation are to be dropped" in result.stdout
    bounds = certify_and_load_record(project, "model.joblib").interval(
        "heat", HELD_OUT.heat, inputs=HELD_OUT
    )
    assert np.array_equal(np.isnan(bounds[0]), HELD_OUT.rotation.isna())


def test_lightgbm_quantile_models(project, invoke_cli, tables):
    lightgbm = pytest.importorskip("lightgbm")
    x, new_x = (frame[INPUT_NAMES].astype({"mode": "category"}) for frame in (TRAINING, HELD_OUT))
    models = {
        component: lightgbm.LGBMRegressor(objective="quantile", alpha=alpha, verbose=-1, n_jobs=1)
        for component, alpha in (("lower", 0.05), ("upper", 0.95))
    }
    joblib.dump(
        {component: model.fit(x, TRAINING.heat) for component, model in models.items()},
        "model.joblib",
    )
    assert invoke_cli("init", "--model", "model.joblib", *TABLE_ARGUMENTS).exit_status == 0
    quantiles = {component: model.predict(new_x) for component, model in models.items()}
    bounds = certify_and_load_record(project, "model.joblib").interval("heat", **quantiles)
    assert_nominal_coverage(bounds, HELD_OUT.heat)


@pytest.mark.exporters
@pytest.mark.filterwarnings("ignore")
def test_exported_gaussian_process(project, invoke_cli):
    skl2onnx = pytest.importorskip("skl2onnx")
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, size=(4_000, 2))
    y = np.sin(2 * x[:, 0]) + x[:, 1] + rng.normal(0, 0.1, len(x))
    frame = pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "y": y})
    frame[60:660].to_csv("cal.csv", index=False)
    frame[660:1260].to_csv("test.csv", index=False)
    process = GaussianProcessRegressor(kernels.RBF(), alpha=0.01).fit(x[:60], y[:60])
    mean, std = process.predict(x[1260:], return_std=True)
    options = {GaussianProcessRegressor: {"return_std": True}}
    exported = skl2onnx.to_onnx(process, x[:1], options=options, target_opset=17)
    (project.root / "model.onnx").write_bytes(exported.SerializeToString())
    assert invoke_cli("init", *INIT_ARGUMENTS).exit_status == 0
    assert read_spec(project)["outputs"]["y"].items() >= {
        ("prediction", "GPmean"),
        ("std", "GPcovstd"),
    }
    assert_nominal_coverage(
        certify_and_load_record(project, "model.onnx").interval("y", mean, std=std), y[1260:]
    )


def test_files_read_by_function_are_listed(project, invoke_cli):
    write_tables(project.root)
    np.save(project.root / "weights.npy", WEIGHTS)
    project.write_file("src/net/__init__.py", "import numpy\nW = numpy.load('weights.npy')")
    project.write_file(
        "model.py", "import sys\nsys.path.append('src')\nimport net\nf = lambda x: x @ net.W"
    )
    assert invoke_cli("init", "--model", "model.py:f", *TABLE_ARGUMENTS).exit_status == 0
    assert read_spec(project)["model"]["files"] == ["../src/net/__init__.py", "../weights.npy"]
    certify_and_load_record(project, "model.py:f")


@pytest.mark.parametrize("model", [MODEL_SHA256, "weights.bin"])
def test_stored_predictions_in_one_table(project, invoke_cli, model):
    project.write_file("weights.bin", "weights")
    split_values = np.tile(["Train", "val", "test"], 500)
    project.write_table(
        "../all.csv",
        generate_stored_columns(np.random.default_rng(0), 1_500) | {"part": split_values},
    )
    arguments = "init", "--stored", model, "--data", "all.csv", "--split-column", "part"
    result = invoke_cli(*arguments, "--test", "tset")
    assert result.error_code == "init-unknown-split"
    assert "Train, test, val" in result.stderr
    result = invoke_cli(*arguments, "--test", "val", "--calibration", "val")
    assert result.error_code == "init-duplicate-split"
    assert "'val'" in result.stderr
    assert (
        "calibration rows are those where part is val"
        in invoke_cli(*arguments, "--name", "model").stdout
    )
    assert read_spec(project)["training"]["where"] == {"part": ["Train"]}
    certify_and_load_record(project, model)


def test_required_coverage_depends_only_on_sample_sizes(project, invoke_cli):
    required_coverages = []
    for scale in (1, 100):
        for name, row_count, group_count in (("cal", 190, 4), ("test", 548, 8)):
            rng = np.random.default_rng(row_count)
            columns = generate_stored_columns(
                rng,
                row_count,
                scale=scale if name == "test" else 1,
                group_count=group_count,
                first_group=row_count,
            )
            project.write_table(f"../{name}.csv", columns)
        result = invoke_cli("init", "--stored", MODEL_SHA256, *TABLE_ARGUMENTS, "--name", scale)
        assert "4 calibration runs and 8 test runs" in result.stdout
        spec = yaml.safe_load((project.root / f"specs/{scale}.yaml").read_bytes())
        required_coverages.append(spec["splits"]["test"]["demonstrate"])
        assert bool(get_rejecting_cases(project.get_cases(str(scale)))) == (scale == 100)
    assert 0 < required_coverages[0] == required_coverages[1] < 0.8


@pytest.mark.parametrize("existing_files", [[], [".gitlab-ci.yml"]])
def test_second_model_in_gitlab_project_adds_only_its_spec(project, invoke_cli, existing_files):
    write_example_project(project.root)
    for name in existing_files:
        project.write_file(name, "build: {script: make}")
    invoke_cli("init", *INIT_ARGUMENTS, "--ci", "gitlab")
    before = take_snapshot(project.root)
    invoke_cli("init", *INIT_ARGUMENTS, "--name", "second")
    new_paths = [path for path in take_snapshot(project.root) if path not in before]
    assert new_paths == [project.root / "specs/second.yaml"]


@pytest.mark.parametrize(
    ("ci", "existing_files", "expected"),
    [
        ("none", [], []),
        ("gitlab", [], [".gitlab-ci.yml"]),
        ("gitlab", [".gitlab-ci.yml"], [".gitlab/conformal.yml"]),
    ],
)
def test_ci_option_selects_job_file(project, invoke_cli, ci, existing_files, expected):
    write_example_project(project.root)
    for name in existing_files:
        project.write_file(name, "build: {script: make}")
    before = take_snapshot(project.root)
    result = invoke_cli("init", *INIT_ARGUMENTS, "--ci", ci)
    assert ("include: .gitlab/conformal.yml" in result.stdout) == bool(existing_files)
    new_paths = [path for path in take_snapshot(project.root) if path not in before]
    jobs = [path for path in new_paths if path.suffix == ".yml"]
    assert jobs == [project.root / name for name in expected]
    assert any(path.suffix == ".whl" for path in new_paths) == bool(jobs)
    for job in jobs:
        script = yaml.safe_load(job.read_bytes())["certify-surrogates"]["script"]
        assert script[-1] == "pytest verification/ --junitxml=reports/junit.xml"


def test_unencodable_name_is_escaped(project, monkeypatch):
    write_example_project(project.root)
    write_tables(project.root, outputs=("χ_e", "particles"))
    monkeypatch.chdir(project.root)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="cp1252"))
    assert main(["init", *INIT_ARGUMENTS]) == 0
    assert rb"\u03c7_e" in sys.stdout.buffer.getvalue()


def test_boolean_csv_column_is_numeric(project, invoke_cli):
    for seed, name in enumerate(("cal.csv", "test.csv")):
        frame = generate_frame(seed).dropna()
        frame.assign(mode=frame["mode"] == "H").to_csv(name, index=False)
    project.write_file("model.py", "def f(x): return x @ [1, 4, 3]")
    assert invoke_cli("init", "--model", "model.py:f", *TABLE_ARGUMENTS).exit_status == 0
    assert read_spec(project)["inputs"] == ["rotation", "mode", "density"]
    certify_and_load_record(project, "model.py:f")


def test_dataframe_function_returning_quantiles(project, invoke_cli, tables):
    prediction = "3 * x.density + x.rotation.fillna(0) + 4 * (x['mode'] == 'H')"
    half_width = "(1 + x.rotation.isna())"  # a missing rotation increases the error
    quantiles = f"heat_lower={prediction} - {half_width}, heat_upper={prediction} + {half_width}"
    project.write_file("model.py", f"f = lambda x: dict({quantiles})")
    assert (
        invoke_cli(
            "init", "--model", "model.py:f", "--takes", "dataframe", *TABLE_ARGUMENTS
        ).exit_status
        == 0
    )
    assert read_spec(project)["outputs"]["heat"]["upper"] == "heat_upper"
    certify_and_load_record(project, "model.py:f")


def test_array_input_and_array_output(project, invoke_cli):
    graph = "(float[N,1,H,W] x) => (float[N,1,H,W] y) { y = Neg(x) }"
    header = '<ir_version: 9, opset_import: ["": 17]> model'
    onnx.save(onnx.parser.parse_model(f"{header} {graph}"), "model.onnx")
    rng = np.random.default_rng(0)
    fields = rng.normal(size=(3, 300, 6, 5))
    labels = rng.normal(-fields, 0.1)
    for name, k, p in zip(("cal", "test"), fields, labels, strict=False):
        np.savez(name, k=k, p=p)
    tables = "--calibration", "cal.npz", "--test", "test.npz"
    assert invoke_cli("init", "--model", "model.onnx", *tables, "--outputs", "p").exit_status == 0
    assert_nominal_coverage(
        certify_and_load_record(project, "model.onnx").interval("p", -fields[2]), labels[2]
    )
