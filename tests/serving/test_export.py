import json
import os
import subprocess
from pathlib import Path

import ndonnx as ndx
import numpy as np
import onnx
import onnxruntime
import pytest

from pytest_conformal import load_record
from pytest_conformal.serving.export import tracing
from pytest_conformal.serving.export.exporter import export_model
from serving.onnx_projects import (
    SpecOptions,
    assert_rounded_outwards,
    build_example,
    certify_model,
    compute_exported_bounds,
    predict,
    run_export,
    write_model,
)
from support import REPOSITORY, get_rejecting_cases, raises_code


@pytest.mark.parametrize(
    "options",
    [
        SpecOptions("normalized", "log", "edges", "python"),
        SpecOptions(guard="domain", cover="whole"),
    ],
)
def test_exported_file_has_the_bounds_and_metadata_of_the_record(project, options):
    record_path, model_path = certify_model(project, options)
    example = build_example(record_path, model_path, options)
    actual_bounds = compute_exported_bounds(record_path, model_path, example)
    assert_rounded_outwards(actual_bounds, example.bounds)
    properties = onnx.load(model_path.with_name("served.onnx")).metadata_props
    metadata = {entry.key: entry.value for entry in properties}
    assert metadata["conformal.model_sha256"] == example.record.model_sha256
    assert metadata["conformal.record_checksum"] == example.record.data["checksum"]
    assert json.loads(metadata["conformal.shown"]) == example.record.shown


def test_export_with_string_inputs_unnamed_outputs_and_an_unclaimed_output(project, rng):
    x = ndx.argument(shape=("n", 1), dtype=ndx.float64)
    mode = ndx.argument(shape=("n", 1), dtype=ndx.utf8)
    outputs = ndx.concat([ndx.where(mode == "H", 9 * x, x), -20 * x], axis=1)
    model_path = project.write_file("specs/m.onnx", "")
    onnx.save(ndx.build({"mode": mode, "x": x}, {"out": outputs}), model_path)
    for name in ("cal.csv", "test.csv"):
        columns = {
            "x": rng.uniform(0, 50, 900),
            "mode": rng.choice(["L", "H"], 900),
            "side": rng.choice(["in", "out"], 900),
        }
        slope, std = np.where(columns["mode"] == "H", 9, 1), 1 + (columns["side"] == "in")
        y = slope * columns["x"] + std * rng.normal(size=900)
        z = -20 * columns["x"] + rng.normal(size=900)
        project.write_table(name, columns | {"y": y, "z": z})
    project.write_spec(
        model={"onnx": "m.onnx"},
        inputs={"x": None, "mode": {"type": "category"}},
        outputs=["y", "z"],
        calibration={"data": "cal.csv", "by": "side"},
        splits={"test": {"data": "test.csv", "coverage": {"y": "exchangeable", "z": "measured"}}},
    )
    record_path, exported_path = project.write_record(), project.root / "served.onnx"
    assert run_export(record_path, model_path, exported_path) == 0
    session = onnxruntime.InferenceSession(exported_path)
    assert [output.name for output in session.get_outputs()] == ["y", "y_lower", "y_upper"]
    feeds = {"x": [[2.0]] * 3, "mode": [["H"], ["L"], ["L"]], "side": ["in", "out", "top"]}
    y, *bounds = session.run(None, {name: np.array(values) for name, values in feeds.items()})
    record = load_record(record_path, model_path)
    expected = record.interval("y", y[:2], inputs={"x": 2.0, "side": ["in", "out"]})
    assert y.tolist() == [18, 2, 2]
    np.testing.assert_allclose(bounds, np.append(expected, [[np.nan]] * 2, axis=1), rtol=1e-12)
    feeds |= {"mode": [["H"], ["I"], ["l"]], "side": ["in"] * 3}
    _, lower, _ = session.run(None, {name: np.array(values) for name, values in feeds.items()})
    assert np.isfinite(lower).tolist() == [True, False, False]


def test_export_writes_nothing_for_a_wrong_model_wrong_trace_or_rejected_record(
    project, capsys, monkeypatch
):
    record_path, model_path = certify_model(project, SpecOptions(guard="box"))
    output_path, model_bytes = project.root / "served.onnx", model_path.read_bytes()
    write_model(other_path := model_path.with_name("other.onnx"), SpecOptions(transform="log"))

    def run_failing_export(*paths):
        assert run_export(*paths) == 1
        assert not output_path.exists()
        return capsys.readouterr().err

    with raises_code("record-model-mismatch") as error:
        load_record(record_path, other_path)
    assert str(error.value) in run_failing_export(record_path, other_path, output_path)

    assert "--output" in run_failing_export(record_path, model_path, model_path)
    assert model_path.read_bytes() == model_bytes

    with monkeypatch.context() as patch:
        patch.setattr(tracing, "apply_nan_mask", lambda values, valid_mask: values)
        with raises_code("export-mismatch") as error:
            export_model(load_record(record_path, model_path), "", model_path)
        assert str(error.value) in run_failing_export(record_path, model_path, output_path)

    spec_path = project.root / "specs/m.yaml"
    spec_path.write_text(spec_path.read_text().replace("- 0.7\n", "- 0.99\n"))
    assert get_rejecting_cases(project.get_cases())
    rejected_path = project.write_record()
    with raises_code("record-not-certified") as error:
        load_record(rejected_path, model_path)
    assert str(error.value) in run_failing_export(rejected_path, model_path, output_path)


@pytest.mark.native
def test_c_example_reads_the_exported_file(tmp_path):
    prefix = Path(os.environ["ONNXRUNTIME_PREFIX"])
    record_path = REPOSITORY / "reports/approved/transport-iter.json"
    model_path = REPOSITORY / "fixtures/transport-iter/model.onnx"
    exported_path, executable = tmp_path / "served.onnx", tmp_path / "serve"
    assert run_export(record_path, model_path, exported_path) == 0
    include_directory = next(prefix.rglob("onnxruntime_c_api.h")).parent
    flags = [
        f"-I{include_directory}",
        f"-L{prefix}/lib",
        f"-Wl,-rpath,{prefix}/lib",
        "-lonnxruntime",
        "-Wall",
        "-Werror",
    ]
    subprocess.run(
        ["cc", REPOSITORY / "docs/examples/serve.c", *flags, "-o", executable], check=True
    )
    actual = [
        float(token) for token in subprocess.check_output([executable, exported_path]).split()
    ]
    inputs = np.float32([[0.6, 2.5, 2.5, 0.8, 1.0, -1.5, 2.0, 1.0]])
    (flux,) = predict(model_path, inputs)["Q_i"]
    expected = np.array([flux, *load_record(record_path, model_path).interval("Q_i", flux)])
    assert actual == pytest.approx(expected, rel=1e-4)
