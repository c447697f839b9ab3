"""A `derived` output behaves like an output whose labels and predictions the user computed."""

import hashlib
import json
import threading

import numpy as np
import pytest

from pytest_conformal import certify, load_record
from pytest_conformal.cli import main
from pytest_conformal.serving.export.exporter import export_model
from pytest_conformal.spec.loading import load_spec, load_spec_from_mapping
from support import (
    MODEL_SHA256,
    REPOSITORY,
    generate_stored_columns,
    get_rejecting_cases,
    raises_code,
)

TOTAL = "v['a'] + v['x'] * v['b']"
MODEL = "import numpy as np\ndef f(x): return np.column_stack([9 * x[:, 0], 5 - x[:, 0]])"


def write_function(project, expression=TOTAL, preamble=""):
    source = f"import numpy as np\n{preamble}\ndef f(v): return {expression}"
    return f"{project.write_file('specs/derived.py', source)}:f"


def build_spec(rng, outputs, **keys):
    calibration, test = (generate_stored_columns(rng, 1_000, ("a", "b")) for _ in range(2))
    return {
        "model": {"sha256": MODEL_SHA256},
        "inputs": ["x"],
        "outputs": {"a": {}, "b": {}} | outputs,
        "calibration": {"data": calibration},
        "splits": {"test": {"data": test, "coverage": "exchangeable"}},
    } | keys


def get_tables(spec):
    return spec["calibration"]["data"], spec["splits"]["test"]["data"]


def get_case(certificate, name):
    return next(case for case in certificate.cases if case.name == name)


def get_error(spec):
    (error,) = (case for case in certify(spec).cases if case.verdict == "error")
    return error


def write_model_project(project, rng, bounds=(-99, 99), **keys):
    for name in ("cal.csv", "test.csv"):
        x, errors = rng.uniform(size=1_000), rng.normal(0, 0.1, (2, 1_000))
        project.write_table(name, {"x": x, "a": 9 * x + errors[0], "b": 5 - x + errors[1]})
    project.write_file("specs/model.py", MODEL)
    write_function(project)
    outputs = {"a": {}, "b": {}, "total": {"derived": "derived.py:f", "bounds": list(bounds)}}
    project.write_spec(model={"python": "model.py:f"}, inputs=["x"], outputs=outputs, **keys)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"tails": "upper"},
        {"transform": "signed-log"},
        {"by": {"prediction": [0]}},
        {"bounds": [-500, 500]},
    ],
)
def test_cases_equal_those_of_precomputed_columns(project, rng, keys):
    spec = build_spec(rng, {"total": keys | {"derived": write_function(project)}})
    spec["splits"]["test"]["slices"] = {"by": ["total", "total_pred"], "min": 0.01}
    actual = certify(spec)
    for table in get_tables(spec):
        for suffix in ("", "_pred"):
            table[f"total{suffix}"] = table[f"a{suffix}"] + table["x"] * table[f"b{suffix}"]
    spec["outputs"]["total"] = keys
    expected = certify(spec)
    assert actual.verdict == expected.verdict
    for name in ("exact_rank[total]", "coverage[test-total]", "slices[test-total]"):
        assert get_case(actual, name).figures == get_case(expected, name).figures


@pytest.mark.parametrize("is_joint", [False, True])
@pytest.mark.parametrize("score", ["absolute", "learned"])
def test_served_count_equals_gate_count_with_transformed_model(project, rng, score, is_joint):
    total = {"derived": write_function(project), "transform": "log", "score": score}
    outputs = {"a": {"transform": "log"}, "b": {"transform": "log"}, "total": total}
    model = {"sha256": MODEL_SHA256, "returns": "transformed"}
    spec = build_spec(rng, outputs, model=model, joint=is_joint)
    for table in get_tables(spec):
        for name in "ab":
            table[name], table[f"{name}_pred"] = (
                np.exp(table[name] / 20),
                table[f"{name}_pred"] / 20,
            )
    certificate, test = certify(spec), get_tables(spec)[1]
    prediction = np.exp(test["a_pred"]) + test["x"] * np.exp(test["b_pred"])
    lower, upper = certificate.record.interval("total", prediction, inputs=test)
    labels = test["a"] + test["x"] * test["b"]
    covered_count = ((lower <= labels) & (labels <= upper)).sum()
    assert covered_count == get_case(certificate, "coverage[test-total]").figures["covered"] > 850


def test_array_keeps_mask_and_is_argument_of_later_output(project, rng):
    source = "import numpy as np\ndef add(v): return v['a'] + v['b']\n"
    source += "def peak(v): return np.nanmax(v['total'], axis=1)"
    path = project.write_file("specs/derived.py", source)
    spec = build_spec(
        rng, {"total": {"derived": f"{path}:add"}, "peak": {"derived": f"{path}:peak"}}
    )
    for table in get_tables(spec):
        for name in "ab":
            table[f"{name}_pred"] = rng.normal(0, 20, (1_000, 4))
            table[name] = table[f"{name}_pred"] + rng.normal(size=(1_000, 4)) * [1, 1, 1, np.nan]
    certificate, test = certify(spec), get_tables(spec)[1]
    labels, prediction = test["a"] + test["b"], test["a_pred"] + test["b_pred"]
    for name, values in {
        "total": (labels, prediction),
        "peak": (labels[:, :3].max(axis=1), prediction[:, :3].max(axis=1)),
    }.items():
        lower, upper = certificate.record.interval(name, values[1], inputs=test)
        expected = ((lower <= values[0]) & (values[0] <= upper)).sum()
        assert get_case(certificate, f"coverage[test-{name}]").figures["covered"] == expected


def test_claim_fails_if_only_correlation_of_errors_changes(project, rng):
    spec = build_spec(rng, {"total": {"derived": write_function(project, "v['a'] + v['b']")}})
    test = get_tables(spec)[1]
    test["b"] = test["b_pred"] + test["a"] - test["a_pred"]
    cases = {case.name: case for case in certify(spec).cases}
    assert get_rejecting_cases(cases) == ["coverage[test-total]"]


def test_similar_derived_prediction_is_not_reported_as_swapped(project, rng):
    spec = build_spec(rng, {"total": {"derived": write_function(project, "v['a'] + 3")}})
    for table in get_tables(spec):
        table["a"] += 3
    assert certify(spec).verdict == "certified"


def test_function_runs_on_calling_thread_and_cannot_modify_table(project, rng):
    preamble = f"""import threading
def g(v):
    assert threading.get_ident() == {threading.get_ident()}
    v['a'] += v['b']
    return v['a']"""
    spec = build_spec(rng, {"total": {"derived": write_function(project, "g(v)", preamble)}})
    actual = get_case(certify(spec), "exact_rank[a]").figures
    del spec["outputs"]["total"]
    assert actual == get_case(certify(spec), "exact_rank[a]").figures


@pytest.mark.parametrize(
    ("expression", "code"),
    [
        ("v['a'].sum()", "derived-result-shape"),
        ("np.add.outer(v['a'], v['b'])", "derived-result-shape"),
        ("v['a'] - v['a'].mean()", "model-batch-dependent"),
        ("np.sqrt(v['a'])", "derived-non-finite-result"),
        ("v['c']", "function-raised"),
        ("None", "function-non-numeric-result"),
    ],
)
def test_invalid_function_is_an_error(project, rng, expression, code):
    spec = build_spec(rng, {"total": {"derived": write_function(project, expression)}})
    assert get_error(spec).code == code


def test_missing_label_is_attributed_to_its_column_or_dropped(project, rng):
    spec = build_spec(rng, {"total": {"derived": write_function(project)}})
    spec["calibration"]["data"]["b"][5] = np.nan
    assert get_error(spec).code == "table-missing-value"
    spec["calibration"]["drop_missing"] = True
    assert certify(spec).record.data["calibration"]["dropped"] == 1


@pytest.mark.parametrize(
    ("output_keys", "spec_keys", "key"),
    [
        ({"score": "normalized"}, {}, "score"),
        ({"score": "quantile"}, {}, "score"),
        ({"std": "s"}, {}, "std"),
        ({"prediction": "p"}, {}, "prediction"),
        ({"columns": "t_*"}, {}, "columns"),
        ({"variable_size": True}, {}, "variable_size"),
        ({}, {"inputs": {"x": {"variable_size": True}}}, "variable_size"),
        ({}, {"calibration": "none"}, "calibration: none"),
        ({}, {"prove": "bounds"}, "prove"),
        (
            {},
            {"splits": {"t": {"data": "t.csv", "coverage": [0.8, 1], "where": {"total": 1}}}},
            "where",
        ),
    ],
)
def test_unsupported_key_is_refused(rng, output_keys, spec_keys, key):
    spec = build_spec(rng, {"total": {"derived": "d.py:f"} | output_keys}, **spec_keys)
    with raises_code("spec-conflicting-keys") as error:
        load_spec_from_mapping(spec)
    assert key in str(error.value)
    assert "derived" in str(error.value)


@pytest.mark.parametrize("other_outputs", [{}, {"a": {}}])
def test_derived_output_must_follow_model_outputs(rng, other_outputs):
    spec = build_spec(rng, {}) | {"outputs": {"total": {"derived": "d.py:f"}} | other_outputs}
    with raises_code("spec-derived-order"):
        load_spec_from_mapping(spec)


def test_single_table_certifies_derived_output(project, rng):
    outputs = {"total": {"derived": write_function(project)}}
    certificate = certify(build_spec(rng, outputs, splits="none", training="none"))
    assert certificate.verdict == "certified"
    assert 0.85 < certificate.record.data["outputs"]["total"]["shown"] < 0.9


def test_files_that_function_reads_are_hashed(project, rng):
    path = project.write_file("specs/weight.txt", "2")
    function = write_function(project, "w * v['a']", f"w = float(open({str(path)!r}).read())")
    spec = build_spec(rng, {"total": {"derived": function}})
    assert get_error(spec).code == "file-unlisted"
    spec["outputs"]["total"]["files"] = [path]
    files = certify(spec).record.data["outputs"]["total"]["derived"]["files"]
    assert files.keys() == {"derived.py", "weight.txt"}
    assert files["weight.txt"] == hashlib.sha256(b"2").hexdigest()


def test_paths_in_base_spec_are_relative_to_it(project):
    total = {"derived": "d.py:f", "files": "w.txt"}
    project.write_spec("base/_m", outputs={"a": {}, "where": total, "t": {"derived": "pkg.d:f"}})
    outputs = load_spec(project.write_file("specs/m.yaml", "extends: base/_m.yaml")).spec.outputs
    assert (outputs["where"].derived, outputs["where"].files) == ("base/d.py:f", ("base/w.txt",))
    assert outputs["t"].derived == "pkg.d:f"


def test_changed_function_fails_only_its_regression_and_stops_monitor(
    project, rng, capsys, monkeypatch
):
    monkeypatch.chdir(project.root)
    table_arguments = "specs/m.yaml", "specs/test.csv"
    write_model_project(project, rng)
    assert project.certify(reports="reports").verdict == "certified"
    assert main(["approve"]) == 0
    assert main(["monitor", *table_arguments]) == 0
    assert main(["drift", *table_arguments]) == 0
    write_function(project, f"3 * ({TOTAL})")
    cases = {case.name: case for case in project.certify(reports="reports").cases}
    assert get_rejecting_cases(cases) == ["regression[total]"]
    capsys.readouterr()
    assert main(["monitor", *table_arguments]) == 1
    assert "derived.py" in capsys.readouterr().err


def test_derived_output_does_not_hide_stale_predictions(project, rng):
    spec = build_spec(rng, {})
    checksum = certify(spec).record.data["calibration"]["predictions_checksum"]
    spec["outputs"]["total"] = {"derived": write_function(project)}
    assert certify(spec).record.data["calibration"]["predictions_checksum"] == checksum


def test_searches_cover_derived_output_and_user_models_omit_it(project, rng):
    project.write_file("specs/loop.py", "def f(predict): return {'count': len(predict([0.5]))}")
    project.write_file("specs/loop.json", json.dumps({"count": 2}))
    write_model_project(
        project,
        rng,
        bounds=[-1, 14],  # 14 x - x^2 is at most 13 in the tables, and 24 in the domain
        domain={"x": [0, 2]},
        robustness={"radius": 0.001},
        search={"budget": 1_000},
        guard={"box": {"x": [0.1, 2]}, "fallback": {"python": "model.py:f"}},
        closed_loop={"python": "loop.py:f", "reference": "loop.json", "tolerances": {"count": 0}},
    )
    cases = project.get_cases()
    assert get_rejecting_cases(cases) == ["bounds[total]"]
    assert cases["bounds[total]"].figures["value"] == pytest.approx(24, rel=0.01)
    errors = cases["guard[test]"].figures["outputs"]["total"]
    assert errors["fallback_error"] == errors["rejected_error"] > 0


@pytest.mark.parametrize("claim", ["exchangeable", "measured"])
def test_export_refuses_claimed_derived_output(project, claim):
    function = f"{REPOSITORY}/fixtures/transport_derived.py:compute_total_heat_flux"
    model_path = REPOSITORY / "fixtures/transport-iter/model.onnx"
    claims = dict.fromkeys(("Q_e", "Q_i", "Gamma_e"), "exchangeable") | {"total": claim}
    splits = dict.fromkeys(("v2-random", "v2-active", "v3-test"))
    splits["v1-test"] = {"coverage": claims, "demonstrate": None, "slices": None}
    project.write_spec(
        extends=str(REPOSITORY / "specs/_iter.yaml"),
        model=None,
        calibration=None,
        outputs={"total": {"derived": function, "transform": "signed-log"}},
        splits=splits,
    )
    record = load_record(project.write_record(), model_path)
    if claim == "measured":
        assert b"Q_e_lower" in (content := export_model(record, "", model_path))
        assert b"total_lower" not in content
        return
    with raises_code("export-derived-output"):
        export_model(record, "", model_path)
