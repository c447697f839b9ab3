"""In float32, no back end loses a row that the gate counted, or serves one that NumPy refuses."""

import jax
import jax.numpy as jnp
import ndonnx as ndx
import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_conformal import certify
from pytest_conformal.conformal.binning import Binning
from pytest_conformal.conformal.candidate_bins import list_candidate_bins
from pytest_conformal.conformal.limits import is_within
from pytest_conformal.conformal.method import IntervalMethod
from pytest_conformal.serving.export.exporter import export_model
from support import raises_code

ROW_COUNT = 2_000
FLOOR = 0.3  # of the predictions and the labels, in units of the magnitude
BACK_ENDS = ["jax", pytest.param("torch", marks=pytest.mark.exporters)]


def certify_tables(tables, calibration_keys=(), **keys):
    split = {"data": tables[1], "coverage": [0.7, 1], "slices": "none"}
    spec = {
        "conformal": 1,
        "model": {"sha256": "a" * 64},
        "outputs": ["y"],
        "calibration": {"data": tables[0], **dict(calibration_keys)},
        "splits": {"test": split},
    }
    return certify(spec | keys).record


def serve_in_float32(back_end, record, predictions, inputs):
    """Round the floats, keep the integers, and return the bounds in float64."""

    def serve(predictions, inputs):
        return record.interval("y", predictions, inputs=inputs or None)

    if back_end == "jax":
        return np.array(jax.jit(serve)(predictions, inputs), float)
    torch = pytest.importorskip("torch")
    arguments = jax.tree.map(
        lambda values: torch.asarray(values.astype("f4") if values.dtype == float else values),
        (predictions, inputs),
    )
    return np.array([bound.numpy() for bound in serve(*arguments)], float)


def assert_contains(actual, expected):
    """Each served interval contains NumPy's, which therefore is not NaN."""
    accepted_mask = ~np.isnan(actual[0])
    assert (actual[0] <= expected[0])[accepted_mask].all()
    assert (actual[1] >= expected[1])[accepted_mask].all()


def count_covered(bounds, labels):
    return int(((bounds[0] <= labels) & (labels <= bounds[1])).sum())


def generate_edge_table(rng, magnitude):
    """A third of `t` is on an edge or one float64 step from it, and some of `x` at the floor."""
    edges = magnitude * np.array([0.4, 0.7])
    on_edge = rng.choice([*edges, *np.nextafter(edges, 0), *np.nextafter(edges, np.inf)], ROW_COUNT)
    t = np.where(rng.random(ROW_COUNT) < 1 / 3, on_edge, magnitude * rng.uniform(0, 1.1, ROW_COUNT))
    x = magnitude * np.maximum(rng.uniform(0, 1, ROW_COUNT), FLOOR)
    std = np.array([0.1, 0.01, 0.05])[np.digitize(t, edges)] * np.where(x > x.min(), 0.3, 1)
    y = np.maximum(x + magnitude * std * rng.normal(size=ROW_COUNT), x.min())
    return {"x": x, "t": t, "y": y}


@pytest.mark.parametrize("back_end", [*BACK_ENDS, "onnx"])
@pytest.mark.parametrize(
    ("exponent", "transform"),
    [
        (-30, "identity"),
        (-30, "log"),
        (-9, "signed-log"),
        (0, "identity"),
        (9, "identity"),
        (30, "signed-log"),
    ],
)
def test_rows_on_edges_stay_covered(tmp_path, back_end, exponent, transform):
    rng, magnitude = np.random.default_rng(0), 10.0**exponent
    tables = [generate_edge_table(rng, magnitude) for _ in range(2)]
    floor, model = magnitude * FLOOR, {"sha256": "a" * 64}
    if back_end == "onnx":
        x = ndx.argument(shape=("rows",), dtype=ndx.float32)
        model_path = tmp_path / "model.onnx"
        onnx.save(ndx.build({"x": x}, {"y": ndx.abs(x)}), model_path)
        model = {"onnx": str(model_path)}
        edge = float(np.nextafter(float(np.float32(floor)), np.inf))
    else:
        tables = [table | {"y_pred": table["x"]} for table in tables]
        edge = float(np.nextafter(floor, np.inf))
    output = {"transform": transform, "bounds": [floor, None], "by": {"prediction": [edge]}}
    record = certify_tables(
        tables,
        {"by": {"column": "t", "edges": [magnitude * 0.4, magnitude * 0.7]}},
        model=model,
        inputs=["x"],
        outputs={"y": output},
        guard={"box": {"t": [None, magnitude]}},
    )
    table = tables[1]
    inputs = {"x": table["x"], "t": table["t"]}
    if back_end == "onnx":
        session = onnxruntime.InferenceSession(export_model(record, "", model_path))
        predictions, *bounds = session.run(None, inputs | {"x": table["x"].astype(np.float32)})
        actual = np.array(bounds, float)
    else:
        predictions = table["y_pred"]
        actual = serve_in_float32(back_end, record, predictions, inputs)
    expected = np.array(record.interval("y", predictions, inputs=inputs))
    assert np.array_equal(np.isnan(actual), np.isnan(expected))
    assert_contains(actual, expected)
    metrics = next(case for case in record.data["cases"] if case["check"] == "coverage")["figures"]
    assert count_covered(actual, table["y"]) >= round(metrics["coverage"] * metrics["rows"])
    width_ratios = (actual[1] - actual[0]) / (expected[1] - expected[0])
    assert np.nanquantile(width_ratios, 0.25) < 1.01


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("transform", ["log", "signed-log"])
def test_computed_prediction_on_an_edge_includes_its_float64_bin(back_end, transform):
    library = pytest.importorskip("torch") if back_end == "torch" else jnp
    transformed = IntervalMethod(transform).to_transformed(np.geomspace(1e-30, 1e30, 61) * 0.3)
    edges = IntervalMethod(transform).to_physical(transformed)
    binning = Binning(
        "prediction", tuple(np.where(np.arange(61) % 2, edges, np.nextafter(edges, np.inf)))
    )
    method = IntervalMethod(transform, returns="transformed", prediction_binning=binning)
    rounded = library.asarray(transformed[:, None].astype(np.float32))
    candidates = np.array(
        [
            np.asarray(indices)
            for indices in method.list_candidate_prediction_bins({"prediction": rounded})
        ]
    )
    assert (candidates.min(axis=0) == np.arange(61)).all()
    assert (candidates.max(axis=0) == np.arange(61) + 1).all()


NUMBERS = st.builds(
    lambda mantissa, exponent: mantissa * 10.0**exponent,
    st.floats(-10, 10).filter(lambda mantissa: abs(mantissa) >= 1),
    st.integers(-30, 29),
)


@settings(max_examples=40, deadline=None)
@given(NUMBERS, st.lists(st.integers(-20, 20), min_size=3, max_size=3, unique=True))
def test_candidates_include_the_float64_bin(center, steps):
    edges = tuple(sorted(center * (1 + 2e-8 * step) for step in steps))
    values = np.concatenate([edges, center * (1 + 1e-8 * np.arange(-50, 50))])
    binning = Binning("t", edges)
    candidates = np.array(list_candidate_bins(binning, jnp.asarray(values)))
    assert (candidates == binning.assign_bins(values)).any(axis=0).all()
    rounded = values.astype(np.float32)
    accepted_mask = np.array(is_within(jnp.asarray(values), (edges[0], edges[-1])))
    assert is_within(rounded.astype(float), (edges[0], edges[-1]))[accepted_mask].all()


def generate_stored_tables(rng, generate_column, compute_std):
    tables = []
    for _ in range(2):
        t, predictions = generate_column(), rng.uniform(size=ROW_COUNT)
        labels = predictions + compute_std(t) * rng.normal(size=ROW_COUNT)
        tables.append({"t": t, "y_pred": predictions, "y": labels})
    return tables


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize(
    ("binning", "keys", "is_served_in_float32"),
    [
        ({"column": "t"}, {}, False),
        ({"column": "t", "edges": [20240104, 20240105]}, {}, True),
        (None, {"guard": {"box": {"t": [20240104, 20240104]}}}, False),
        (
            None,
            {"inputs": {"t": {"type": "category"}}, "outputs": {"y": {"score": "learned"}}},
            False,
        ),
    ],
    ids=["categories", "edges", "box", "learned"],
)
def test_large_integers_are_exact_and_their_floats_are_safe(
    rng, back_end, binning, keys, is_served_in_float32
):
    tables = generate_stored_tables(
        rng, lambda: rng.integers(20240103, 20240106, ROW_COUNT), lambda t: 0.1 ** (t - 20240103.0)
    )
    record = certify_tables(tables, {"by": binning} if binning else {}, **keys)
    predictions, t = tables[1]["y_pred"], tables[1]["t"]
    expected = np.array(record.interval("y", predictions, inputs={"t": t}))
    actual = serve_in_float32(back_end, record, predictions, {"t": t})
    np.testing.assert_allclose(actual, expected, atol=2e-3)
    actual = serve_in_float32(back_end, record, predictions, {"t": t.astype(float)})
    assert_contains(actual, expected)
    assert (np.isfinite(actual) == is_served_in_float32).all()


@pytest.mark.parametrize(
    ("generate_values", "compute_std", "calibration_keys", "keys"),
    [
        (
            lambda rng: rng.choice([0.3, 0.1 + 0.2], ROW_COUNT),
            lambda t: np.where(t == 0.3, 0.01, 1),
            {"by": "t"},
            {},
        ),
        (
            lambda rng: 1.7e9 + rng.uniform(0, 1_000, ROW_COUNT),
            lambda t: 0.01 * np.exp((t - 1.7e9) / 300),
            {},
            {"inputs": ["t"], "outputs": {"y": {"score": "learned"}}},
        ),
    ],
    ids=["categories that round to one float32", "learned scale of epoch seconds"],
)
def test_rounded_input_never_narrows_an_interval(
    rng, generate_values, compute_std, calibration_keys, keys
):
    tables = generate_stored_tables(rng, lambda: generate_values(rng), compute_std)
    record = certify_tables(tables, calibration_keys, **keys)
    predictions, inputs = tables[1]["y_pred"], {"t": tables[1]["t"]}
    actual = serve_in_float32("jax", record, predictions, inputs)
    assert np.isfinite(actual).all()
    assert_contains(actual, record.interval("y", predictions, inputs=inputs))


@pytest.mark.parametrize("is_double", [False, True])
def test_subnormal_threshold_and_edge_do_not_vanish(rng, is_double):
    subnormal = 1e-310 if is_double else 1e-40
    predictions = np.arange(ROW_COUNT) % 2.0
    tables = [
        {
            "y_pred": predictions,
            "y": (predictions == 0) * subnormal * rng.normal(size=ROW_COUNT) + predictions,
        }
        for _ in range(2)
    ]
    record = certify_tables(tables, outputs={"y": {"by": {"prediction": [subnormal]}}})
    with jax.enable_x64(is_double):
        actual = np.array(record.interval("y", jnp.asarray(predictions)), float)
    expected = record.interval("y", predictions)
    assert expected[1][0] > subnormal
    assert np.isfinite(actual).all()
    assert_contains(actual, expected)


@pytest.mark.parametrize("score", ["absolute", "learned"])
def test_masked_cell_keeps_gradients_finite(rng, score):
    predictions = rng.uniform(1, 2, (2, 500, 2, 3))
    labels = predictions + rng.normal(0, 0.1, predictions.shape)
    labels[..., 0, 0] = np.nan
    tables = [{"y": y, "y_pred": y_pred} for y, y_pred in zip(labels, predictions, strict=True)]
    record = certify_tables(tables, outputs={"y": {"cover": "whole", "score": score}})
    compute_gradient = jax.jit(jax.grad(lambda field: record.interval("y", field)[1][1, 1]))
    gradient = compute_gradient(predictions[0, 0])
    assert np.isfinite(gradient).all()
    assert gradient[1, 1] == pytest.approx(1, abs=0.2)


def certify_and_export(tmp_path, model, tables, calibration_keys=(), **keys):
    """Return the record and a session of its exported file."""
    onnx.save(model, model_path := tmp_path / "model.onnx")
    record = certify_tables(tables, calibration_keys, model={"onnx": str(model_path)}, **keys)
    return record, onnxruntime.InferenceSession(export_model(record, "", model_path))


def parse_model(graph_text):
    header = '<ir_version: 10, opset_import: ["" : 21, "local" : 1]>'
    return onnx.parser.parse_model(header + graph_text)


ABS_MODEL = "g (float[n] x) => (float[n] out) { out = Abs(x) }"


def generate_model_tables(rng, **columns):
    stored = generate_stored_tables(rng, lambda: np.arange(ROW_COUNT) % 2, lambda t: 0.1**t)
    return [{"x": table["y_pred"], "y": table["y"], **columns} for table in stored]


@pytest.mark.parametrize(
    ("spellings", "is_model_input"),
    [(("True", "False"), False), (("2.0", "3.0"), False), (("True", "1.50"), True)],
)
def test_export_serves_categories_as_they_are_spelled(tmp_path, rng, spellings, is_model_input):
    modes = np.resize(np.array(spellings, object), ROW_COUNT)
    model_text, keys = ABS_MODEL, {"inputs": ["x"]}
    if is_model_input:
        model_text = model_text.replace("x) =>", "x, string[n] mode) =>")
        keys = {
            "inputs": {"x": None, "mode": {"type": "category"}},
            "outputs": {"y": {"score": "learned"}},
        }
    tables = generate_model_tables(rng, mode=modes)
    record, session = certify_and_export(
        tmp_path, parse_model(model_text), tables, {"by": "mode"}, **keys
    )
    inputs = {"x": np.float32([0.5, 0.5]), "mode": modes[:2]}
    y, *bounds = session.run(None, inputs)
    assert np.isfinite(bounds).all()
    np.testing.assert_allclose(bounds, record.interval("y", y, inputs=inputs), atol=2e-3)


def test_export_keeps_integer_inputs_exact(tmp_path, rng):
    shots = np.resize([2**40 + 1, 2**40 + 2], ROW_COUNT)
    model = parse_model(ABS_MODEL.replace("x) =>", "x, int64[n] shot) =>"))
    tables = generate_model_tables(rng, shot=shots)
    record, session = certify_and_export(
        tmp_path, model, tables, {"by": "shot"}, inputs=["x", "shot"]
    )
    y, *bounds = session.run(None, {"x": np.float32([0.5] * 3), "shot": 2**40 + np.arange(1, 4)})
    expected = record.interval("y", y[:2], inputs={"x": y[:2], "shot": shots[:2]})
    np.testing.assert_allclose(bounds, np.append(expected, [[np.nan]] * 2, axis=1), atol=1e-5)


def test_export_with_a_local_function_and_an_output_named_like_an_input(tmp_path, rng):
    model = parse_model("""
        g (float[n] y) => (float[n] out) { out = local.Magnitude(y) }
        <domain: "local", opset_import: ["" : 21]> Magnitude (a) => (b) { b = Abs(a) }
    """)
    record, session = certify_and_export(tmp_path, model, generate_model_tables(rng), inputs=["x"])
    assert [output.name for output in session.get_outputs()] == ["y_output", "y_lower", "y_upper"]
    y, *bounds = session.run(None, {"y": np.float32([0.5])})
    np.testing.assert_allclose(bounds, record.interval("y", y), atol=1e-5)


@pytest.mark.parametrize("edge_kind", ["column", "prediction"])
def test_export_detects_the_wrong_bin_on_an_edge(tmp_path, rng, monkeypatch, edge_kind):
    """The errors are near 1e-9, so only a relative tolerance can detect the difference."""
    tables = []
    for x in rng.uniform(0, 1e-7, (2, ROW_COUNT)):
        tables.append(
            {"x": x, "y": x + np.where(x < 5e-8, 1e-10, 1e-9) * rng.normal(size=ROW_COUNT)}
        )
    edge = float(np.float32(5e-8))
    calibration_keys = {"by": {"column": "x", "edges": [edge]}} if edge_kind == "column" else {}
    output = {} if calibration_keys else {"by": {"prediction": [edge]}}
    arguments = tmp_path, parse_model(ABS_MODEL), tables, calibration_keys
    certify_and_export(*arguments, inputs=["x"], outputs={"y": output})
    monkeypatch.setattr(ndx.Array, "__ge__", ndx.Array.__gt__)
    with raises_code("export-mismatch"):
        certify_and_export(*arguments, inputs=["x"], outputs={"y": output})
