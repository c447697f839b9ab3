"""Networks from the real exporters. Each test is skipped where its library is not installed."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from pytest_conformal.proofs.network import Network

pytestmark = pytest.mark.filterwarnings("ignore")
X = np.random.default_rng(0).normal(size=(20, 3))


def assert_enclosed(path, centers=X, radius=0.01):
    """Assert that the enclosure contains the runtime's values, and is under twice their range."""
    session = onnxruntime.InferenceSession(path)
    name, outputs = session.get_inputs()[0].name, [tensor.name for tensor in session.get_outputs()]
    network = Network(path, {name: np.arange(centers.shape[1])[None]}, outputs)
    enclosure = network.enclose(centers - radius, centers + radius)
    offsets = np.random.default_rng(1).uniform(-3, 3, (200, *centers.shape)).clip(-1, 1)
    inputs = (centers + radius * offsets).reshape(-1, centers.shape[1]).astype("f4")
    results = session.run(outputs, {name: inputs})
    values = np.concatenate([result.reshape(200, len(centers), -1) for result in results], axis=2)
    assert ((enclosure.lower <= values) & (values <= enclosure.upper)).all()
    ranges = np.ptp(values, axis=0)
    assert np.median((enclosure.upper - enclosure.lower)[ranges > 0] / ranges[ranges > 0]) < 2


@pytest.mark.exporters
@pytest.mark.parametrize(("dynamo", "opset"), [(True, 20), (False, 20), (False, 17), (False, 11)])
def test_pytorch_export_is_enclosed(tmp_path, dynamo, opset):
    torch = pytest.importorskip("torch")
    pytest.importorskip("onnxscript")
    nn = torch.nn
    torch.manual_seed(0)

    def build_member(*activations):
        layers = [nn.Flatten(), nn.Linear(3, 8), nn.ReLU(), nn.BatchNorm1d(8), nn.Dropout()]
        for activation in activations:
            layers += [nn.Linear(8, 8), activation]
        return nn.Sequential(*layers, nn.Linear(8, 2))

    class Ensemble(nn.Module):
        def __init__(self):
            super().__init__()
            self.a = build_member(nn.GELU(), nn.SiLU(), nn.Softplus())
            self.b = build_member(nn.GELU("tanh"), nn.LeakyReLU(), nn.ELU())
            self.c = build_member(nn.Tanh(), nn.ReLU6(), nn.Sigmoid())

        def forward(self, x):
            x = x.view(x.size(0), -1)
            y = torch.stack([self.a(x), self.b(x), self.c(x)]).mean(0)
            first, _ = y.chunk(2, dim=1) if dynamo else y.split(1, dim=1)
            return (y.sign() * (y.abs().exp() - 1)).clamp(min=-1), torch.log1p(first**2) + y[:, 1:]

    model = Ensemble()
    model(torch.tensor(X).float())  # updates the running statistics of BatchNorm1d
    dynamic_options = (
        {"dynamic_shapes": ({0: "n"},)} if dynamo else {"dynamic_axes": {"x": {0: "n"}}}
    )
    path, example = tmp_path / "model.onnx", (torch.zeros(2, 3),)
    options = {"dynamo": dynamo, "opset_version": opset, "input_names": ["x"]}
    torch.onnx.export(model.eval(), example, path, **options, **dynamic_options)
    assert_enclosed(path)


@pytest.mark.exporters
@pytest.mark.parametrize("kind", ["relu", "tanh", "logistic", "linear"])
def test_scikit_learn_export_is_enclosed(tmp_path, kind):
    skl2onnx = pytest.importorskip("skl2onnx")
    from sklearn.compose import ColumnTransformer
    from sklearn.linear_model import Ridge
    from sklearn.neural_network import MLPRegressor
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import MinMaxScaler, StandardScaler

    scalers = ColumnTransformer([("a", StandardScaler(), [2, 0]), ("b", MinMaxScaler(), [1])])
    network = MLPRegressor(hidden_layer_sizes=(16, 16), activation=kind, max_iter=5, random_state=0)
    pipeline = make_pipeline(scalers, Ridge() if kind == "linear" else network).fit(X, X[:, :2])
    path = tmp_path / "model.onnx"
    path.write_bytes(
        skl2onnx.to_onnx(pipeline, X.astype("f4"), target_opset=17).SerializeToString()
    )
    assert_enclosed(path)


@pytest.mark.exporters
def test_qlknn_is_enclosed():
    directory = Path(pytest.importorskip("fusion_surrogates").__file__).parent / "qlknn" / "models"
    x = np.load(directory / "qlknn_7_11_test_data.npz")["inputs"]
    assert_enclosed(directory / "qlknn_7_11.onnx", x[:20].astype(float), 0.002 * np.ptp(x, axis=0))
