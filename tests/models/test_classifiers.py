import numpy as np
import onnx
import pytest
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from pytest_conformal.models.onnx_model import load_onnx_predictor
from pytest_conformal.models.outputs import OutputLayout
from pytest_conformal.models.python_model import build_object_predictor
from support import raises_code

X = np.linspace(-1, 1, 40)[:, None]
CLASSES = (X[:, 0] > 0).astype(int)
LAYOUT = OutputLayout(("y",))
WRAPPERS = {
    "estimator": lambda model: model.fit(X, CLASSES),
    "method": lambda model: model.fit(X, CLASSES).predict,
    "pipeline": lambda model: make_pipeline(StandardScaler(), model).fit(X, CLASSES),
    "search": lambda model: GridSearchCV(model, {}, cv=2).fit(X, CLASSES),
    "dict": lambda model: {"y": model.fit(X, CLASSES)},
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_classifier_is_rejected_and_regressor_on_same_labels_is_accepted(wrapper):
    with raises_code("model-classifier"):
        build_object_predictor(WRAPPERS[wrapper](LogisticRegression()), LAYOUT)
    predictor = build_object_predictor(WRAPPERS[wrapper](LinearRegression()), LAYOUT)
    assert predictor.predict({"x": X[:, 0]})["y"].mean() == pytest.approx(0.5)


def test_onnx_classifier_is_rejected(tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 17, "ai.onnx.ml" : 1]>
        classify (float[N, 1] x) => (int64[N] label, float[N, 2] probabilities) {
            label, probabilities = ai.onnx.ml.LinearClassifier
                <coefficients = [-1.0, 1.0], intercepts = [0.0, 0.0], classlabels_ints = [0, 1]> (x)
        }""")
    onnx.save(model, tmp_path / "model.onnx")
    with raises_code("model-classifier"):
        load_onnx_predictor(tmp_path / "model.onnx", ["x"], LAYOUT)
