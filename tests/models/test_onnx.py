import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser

from models.named_inputs import to_named_inputs
from pytest_conformal.io.hashes import compute_model_identity
from pytest_conformal.io.onnx_files import list_onnx_files
from pytest_conformal.models.onnx_model import (
    ModelSignature,
    load_onnx_predictor,
    read_onnx_signature,
)
from pytest_conformal.models.outputs import OutputLayout
from support import raises_code

X = np.arange(10_002.0).reshape(-1, 2)
TWO_OUTPUTS = OutputLayout(("a", "b"))
NEGATE = "({0} x) => ({0} y) {{ y = Neg(x) }}"
TENSOR_PER_COLUMN = "(float[N,1] {0}, float[N] {1}) => (float[N,1] {2}, float[N] {3}) {{ {2} = Neg({0}) {3} = Neg({1}) }}"  # noqa: E501
FLATTEN = "(float[N,2] x) => (float[M,1] y) {{ z = {} y = Flatten<axis=2>(z) }}"


def parse_graph(graph):
    return parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> model {graph}')


@pytest.fixture
def save_graph(tmp_path):
    def save(graph):
        onnx.save(parse_graph(graph), tmp_path / "model.onnx")
        return tmp_path / "model.onnx"

    return save


@pytest.mark.parametrize(
    "graph",
    [
        NEGATE.format("float[N,2]"),
        NEGATE.format("double[N,2]"),
        NEGATE.format("int64[N,2]"),
        NEGATE.format("float[N,M]"),
        NEGATE.format("float[N,1,2]"),
        NEGATE.format("float[1,2]"),
        NEGATE.format("float[64,2]"),
        NEGATE.format("float[2]"),
        FLATTEN.format("Neg(x)"),
        TENSOR_PER_COLUMN.format("u", "v", "a", "b"),
        TENSOR_PER_COLUMN.format("V", "u", "b", "A"),
        TENSOR_PER_COLUMN.format("in0", "in1", "out0", "out1"),
    ],
)
def test_tensor_layouts_give_equal_predictions(save_graph, graph):
    predictor = load_onnx_predictor(save_graph(graph), ["u", "v"], TWO_OUTPUTS)
    for x in (X[:1], X[:130], X if "[N" in graph else X[:2], X[:0]):
        predictions = predictor.predict(to_named_inputs(x))
        assert np.array_equal(np.column_stack([predictions["a"], predictions["b"]]), -x)
        assert predictions["a"].dtype == "float64"


def test_outputs_flattened_in_column_order_raise(save_graph):
    predictor = load_onnx_predictor(
        save_graph(FLATTEN.format("Transpose(x)")), ["u", "v"], TWO_OUTPUTS
    )
    predictor.predict(to_named_inputs(X[:1]))
    with raises_code("model-batch-dependent"):
        predictor.predict(to_named_inputs(X[:5]))


def test_extras_are_matched_by_name_and_unused_outputs_are_ignored(save_graph):
    path = save_graph(TENSOR_PER_COLUMN.format("u", "v", "a_std", "mean"))
    predictions = load_onnx_predictor(path, ["u", "v"], OutputLayout(("a",), ("a_std",))).predict(
        to_named_inputs(X[1:2])
    )
    assert predictions == {"a_std": -2, "a": -3}
    assert load_onnx_predictor(path, ["u", "v"], OutputLayout(("mean",))).predict(
        to_named_inputs(X[1:2])
    ) == {"mean": -3}
    with raises_code("model-missing-output") as error:
        load_onnx_predictor(path, ["u", "v"], OutputLayout(("mean",), ("mean_std",)))
    error.match("'mean_std'")


@pytest.mark.parametrize(
    ("graph", "value", "code", "pattern"),
    [
        (NEGATE.format("float[N,3]"), 1, "model-input-shape", "3 input.* 2: u, v"),
        (TENSOR_PER_COLUMN.format("v", "w", "a", "b"), 1, "model-input-names", "v, w.*u, v"),
        (TENSOR_PER_COLUMN.format("u", "v", "b", "c"), 1, "model-missing-output", "'a'"),
        (NEGATE.format("float[N,2]"), 1e39, "model-input-overflow", r"float32.* u = 1e\+39"),
        (NEGATE.format("int64[N,2]"), 0.5, "model-input-overflow", "int64.* u = 0.5"),
        (
            "(float[N,2] x) => (float[N,4] y) { y = Concat<axis=1>(x, x) }",
            1,
            "model-output-shape",
            "4 value",
        ),
        (
            "(float[N,2] x) => (float[N,2] y) { y = RandomUniformLike(x) }",
            1,
            "model-nondeterministic",
            " a ",
        ),
    ],
)
def test_incompatible_model_raises(save_graph, graph, value, code, pattern):
    with raises_code(code) as error:
        load_onnx_predictor(save_graph(graph), ["u", "v"], TWO_OUTPUTS).predict(
            to_named_inputs(np.full((5, 2), value, float))
        )
    error.match(f"model.onnx.*{pattern}")


@pytest.mark.parametrize(
    ("content", "code"),
    [
        (b"", "file-empty"),
        (b"not a model", "model-load-failed"),
        (b"not a location", "file-unreadable"),
        (b"version https://git-lfs.github.com/spec/v1\n", "file-lfs-pointer"),
    ],
)
def test_invalid_model_file_raises(tmp_path, content, code):
    (path := tmp_path / "model.onnx").write_bytes(content)
    with raises_code(code) as error:
        load_onnx_predictor(path, ["u", "v"], TWO_OUTPUTS)
    error.match("model.onnx")


def test_external_weights_are_loaded_and_hashed(tmp_path):
    digests = set()
    for factor in (2, 3):
        model = parse_graph("(float[N,2] x) => (float[N,2] y) { y = MatMul(x, w) }")
        model.graph.initializer.append(numpy_helper.from_array(np.eye(2, dtype="f4") * factor, "w"))
        (directory := tmp_path / str(factor)).mkdir()
        path = directory / "model.onnx"
        onnx.save(model, path, save_as_external_data=True, location="w.data", size_threshold=0)
        assert list_onnx_files(path) == [path, directory / "w.data"]
        assert (
            load_onnx_predictor(path, ["u", "v"], TWO_OUTPUTS).predict(to_named_inputs(X[:1]))["b"]
            == factor
        )
        digests.add(compute_model_identity(list_onnx_files(path)).sha256)
    assert len(digests) == 2
    (directory / "w.data").unlink()
    with raises_code("model-missing-weights") as error:
        list_onnx_files(path)
    error.match(r"w\.data")


def test_signature_reports_counts_and_names(save_graph):
    assert read_onnx_signature(save_graph(NEGATE.format("float[N,3]"))) == ModelSignature(
        3, ("x",), 3, ("y",)
    )
    assert read_onnx_signature(save_graph(NEGATE.format("float[N,M]"))).input_count is None
    assert read_onnx_signature(save_graph(TENSOR_PER_COLUMN.format(*"uvab"))) == ModelSignature(
        2, ("u", "v"), 2, ("a", "b")
    )


FIELD = np.arange(120.0).reshape(10, 3, 4)


@pytest.mark.parametrize("axes", ["N,3,4", "N,1,3,4", "N,H,W,1", "N,C,H,W", "4,3,4", "1,1,H,4"])
def test_array_input_is_reshaped_to_tensor_axes(save_graph, axes):
    layout = OutputLayout(("p",), shapes={"p": (3, 4)})
    predictor = load_onnx_predictor(save_graph(NEGATE.format(f"float[{axes}]")), ["k"], layout)
    assert np.array_equal(predictor.predict({"k": FIELD})["p"], -FIELD)


@pytest.mark.parametrize("axes", ["N,4,3", "N,H,3"])
def test_transposed_array_input_raises(save_graph, axes):
    predictor = load_onnx_predictor(
        save_graph(NEGATE.format(f"float[{axes}]")), ["k"], OutputLayout(("p",))
    )
    with raises_code("model-input-shape") as error:
        predictor.predict({"k": FIELD})
    error.match(r"\(.*3\) .* k \(3, 4\)")


def test_array_and_scalar_inputs_with_renamed_outputs(save_graph):
    graph = "(float[N,3,4] f, float[N] n) => (float[N] m, float[N,3,4] g) { g = Neg(f) m = Neg(n) }"
    layout = OutputLayout(("p", "y"), shapes={"p": (3, 4)}, renamed={"p": "g", "y": "m"})
    predictions = load_onnx_predictor(save_graph(graph), ["k", "s"], layout).predict(
        {"k": FIELD, "s": np.arange(10.0)}
    )
    assert np.array_equal(predictions["p"], -FIELD)
    assert np.array_equal(predictions["y"], -np.arange(10))


def test_string_tensor_requires_categorical_input(save_graph):
    path = save_graph("(string[N,1] x) => (float[N,1] y) { y = Cast<to=1>(x) }")
    predictor = load_onnx_predictor(path, ["u"], OutputLayout(("y",)))
    assert predictor.predict({"u": np.array(["1.5", "2"], object)})["y"].tolist() == [1.5, 2]
    with raises_code("model-input-type") as error:
        predictor.predict({"u": np.ones(2)})
    error.match(r"`u: \{type: category\}`")
