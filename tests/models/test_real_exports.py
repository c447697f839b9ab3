"""Models from the real libraries. Each test is skipped where its library is not installed."""

from pathlib import Path

import numpy as np
import pytest

from models.named_inputs import to_named_inputs
from pytest_conformal.io.onnx_files import list_onnx_files
from pytest_conformal.models.functions import load_function
from pytest_conformal.models.onnx_model import load_onnx_predictor, read_onnx_signature
from pytest_conformal.models.outputs import OutputLayout
from pytest_conformal.models.python_model import build_function_predictor
from support import REPOSITORY, raises_code

X = np.random.default_rng(0).normal(size=(50, 3))
INPUT_NAMES = ["u", "v", "w"]
TWO_OUTPUTS = OutputLayout(("a", "b"))


def predict_matrix(predictor, x=X, names=TWO_OUTPUTS.outputs):
    predictions = predictor.predict(to_named_inputs(x))
    return np.column_stack([predictions[name] for name in names])


def load_adapter(directory, source):
    (directory / "adapter.py").write_text(source)
    return build_function_predictor(load_function("adapter.py:predict", directory), TWO_OUTPUTS)


@pytest.mark.exporters
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["linear", "forest", "network", "tensor per feature"])
def test_scikit_learn_export(tmp_path, kind):
    skl2onnx = pytest.importorskip("skl2onnx")
    import pandas as pd
    from sklearn.compose import ColumnTransformer
    from sklearn.ensemble import RandomForestRegressor
    from sklearn.linear_model import Ridge
    from sklearn.neural_network import MLPRegressor
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    x = X.astype("f4")
    if kind == "tensor per feature":
        x = pd.DataFrame(x, columns=INPUT_NAMES)[INPUT_NAMES[::-1]]
    estimator = {
        "linear": Ridge(),
        "forest": RandomForestRegressor(3, random_state=0),
        "network": MLPRegressor(hidden_layer_sizes=(8,), max_iter=5, random_state=0),
        "tensor per feature": make_pipeline(
            ColumnTransformer([("scale", StandardScaler(), INPUT_NAMES)]), Ridge()
        ),
    }[kind].fit(x, X[:, :2] * [2, 3])
    path = tmp_path / "model.onnx"
    path.write_bytes(skl2onnx.to_onnx(estimator, x[:1], target_opset=17).SerializeToString())
    predicted = predict_matrix(load_onnx_predictor(path, INPUT_NAMES, TWO_OUTPUTS))
    np.testing.assert_allclose(predicted, estimator.predict(x), atol=1e-5)


@pytest.mark.exporters
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.parametrize("example", [(3,), (1, 3), (8, 3)])
def test_pytorch_export(tmp_path, dynamo, example):
    torch = pytest.importorskip("torch")
    pytest.importorskip("onnxscript")
    layers = torch.nn.Linear(3, 512), torch.nn.Tanh(), torch.nn.Linear(512, 2)
    net = torch.nn.Sequential(*layers).eval()
    path = tmp_path / "model.onnx"
    torch.onnx.export(net, (torch.zeros(example),), path, dynamo=dynamo)
    assert set(list_onnx_files(path)) == set(tmp_path.iterdir())
    expected = net(torch.tensor(X).float()).detach()
    np.testing.assert_allclose(
        predict_matrix(load_onnx_predictor(path, INPUT_NAMES, TWO_OUTPUTS)), expected, atol=1e-5
    )


@pytest.mark.exporters
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_pytorch_function(tmp_path, dtype):
    pytest.importorskip("torch")
    body = f"torch.tensor(x, requires_grad=True).to(torch.{dtype})[:, :2]"
    predictor = load_adapter(tmp_path, f"import torch\ndef predict(x): return {body}")
    np.testing.assert_allclose(predict_matrix(predictor), X[:, :2], rtol=1e-2)


@pytest.mark.exporters
def test_pytorch_adapter_from_docs(tmp_path):
    torch = pytest.importorskip("torch")
    net = torch.nn.Linear(3, 2)
    torch.save(net.state_dict(), tmp_path / "weights.pt")
    (tmp_path / "network.py").write_text(
        "import torch\ndef Network(): return torch.nn.Linear(3, 2)"
    )
    page = (REPOSITORY / "docs/inputs.md").read_text("utf-8")
    predictor = load_adapter(tmp_path, page.split("```python\n")[1].split("```")[0])
    expected = X @ net.weight.detach().numpy().T + net.bias.detach().numpy()
    np.testing.assert_allclose(predict_matrix(predictor), expected, atol=1e-5)


@pytest.mark.exporters
@pytest.mark.parametrize(
    ("layer", "code"),
    [("Dropout(0.5)", "model-nondeterministic"), ("BatchNorm1d(2)", "model-batch-dependent")],
)
def test_pytorch_training_mode_raises(tmp_path, layer, code):
    pytest.importorskip("torch")
    body = f"torch.nn.{layer}(torch.tensor(x[:, :2]).float())"
    predictor = load_adapter(
        tmp_path, f"import torch\ntorch.manual_seed(0)\ndef predict(x): return {body}"
    )
    with raises_code(code) as error:
        predictor.predict(to_named_inputs(X))
    error.match(r"model\.eval\(\)")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_jax_function(tmp_path, dtype):
    pytest.importorskip("jax")
    predictor = load_adapter(
        tmp_path, f"import jax\npredict = jax.jit(lambda x: x[:, :2].astype('{dtype}'))"
    )
    np.testing.assert_allclose(predict_matrix(predictor), X[:, :2], rtol=1e-2)


@pytest.mark.exporters
def test_qlknn_onnx_export_matches_jax_model():
    package = pytest.importorskip("fusion_surrogates")
    from fusion_surrogates.qlknn.qlknn_model import QLKNNModel

    directory = Path(package.__file__).parent / "qlknn" / "models"
    path, x = (
        directory / "qlknn_7_11.onnx",
        np.load(directory / "qlknn_7_11_test_data.npz")["inputs"],
    )
    jax_model = QLKNNModel.load_model_from_name("qlknn_7_11_v1")
    assert read_onnx_signature(path).input_count == 10
    names = ("gamma_max", "efiITG", "efeITG")
    predictor = load_onnx_predictor(path, list(to_named_inputs(x)), OutputLayout(names))
    expected = np.column_stack([jax_model.predict(x)[name] for name in names])
    np.testing.assert_allclose(predict_matrix(predictor, x, names), expected, rtol=1e-4, atol=1e-4)
