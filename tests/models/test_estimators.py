import numpy as np
import pandas as pd
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from models.named_inputs import to_named_inputs
from pytest_conformal.models.outputs import OutputLayout
from pytest_conformal.models.python_model import build_object_predictor
from support import raises_code

pytestmark = pytest.mark.filterwarnings("error")
X = np.random.default_rng(0).normal(size=(30, 2))
Y = X @ [1, 10]
ONE_OUTPUT = OutputLayout(("y",))
FIELD = np.arange(120.0).reshape(10, 3, 4)


@pytest.mark.parametrize(
    "training_features",
    [X, pd.DataFrame(X[:, ::-1], columns=["V", "u"]), pd.DataFrame(X, columns=["c0", "c1"])],
)
def test_estimator_receives_its_training_format(training_features):
    predictor = build_object_predictor(LinearRegression().fit(training_features, Y), ONE_OUTPUT)
    np.testing.assert_allclose(predictor.predict(to_named_inputs(X))["y"], Y)


def test_partially_matching_feature_names_raise():
    estimator = LinearRegression().fit(pd.DataFrame(X, columns=["v", "t"]), Y)
    with raises_code("model-input-names") as error:
        build_object_predictor(estimator, ONE_OUTPUT).predict(to_named_inputs(X))
    error.match("v, t.*u, v")


def test_std_is_requested_from_estimator():
    process = GaussianProcessRegressor(optimizer=None).fit(X[:9], np.c_[Y, -Y][:9])
    mean, std = process.predict(X[9:], return_std=True)
    predictions = build_object_predictor(process, OutputLayout(("a", "b"), ("b_std",))).predict(
        to_named_inputs(X[9:])
    )
    assert predictions.keys() == {"a", "b", "b_std"}
    np.testing.assert_allclose([predictions["b"], predictions["b_std"]], [mean[:, 1], std[:, 1]])


def test_dict_of_estimators_is_matched_by_renamed_outputs():
    estimators = {q: LinearRegression().fit(X, Y + q) for q in (0.05, 0.95)}
    renamed = {"y_lower": "0.05", "y_upper": "0.95"}
    layout = OutputLayout(("y",), tuple(renamed), frozenset({"y"}), renamed=renamed)
    predictions = build_object_predictor(estimators, layout).predict(to_named_inputs(X))
    np.testing.assert_allclose(
        [predictions["y_lower"], predictions["y_upper"]], [Y + 0.05, Y + 0.95]
    )


@pytest.mark.parametrize(
    ("takes", "function"),
    [
        ("array", lambda x: np.where(x[:, 0] == "H", x[:, 1], 0).astype(float)),
        ("dataframe", lambda x: x.n.where(x["mode"] == "H", 0)),
        ("dict", lambda x: np.where(x["mode"] == "H", x["n"], 0)),
    ],
)
def test_function_receives_strings_and_missing_values(takes, function):
    inputs = {"mode": np.array(["H", "L", "H"], object), "n": np.array([1, 2, np.nan])}
    predictions = build_object_predictor(function, ONE_OUTPUT, takes).predict(inputs)
    np.testing.assert_array_equal(predictions["y"], [1, 0, np.nan])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.stack([x, -x], axis=1),
        lambda x: np.hstack([x.reshape(-1, 12), -x.reshape(-1, 12)]),
        lambda x: {"b": -x[:, None], "a": x},
    ],
)
def test_array_outputs_are_split_from_any_result_format(function):
    predictor = build_object_predictor(
        function, OutputLayout(("a", "b"), shapes={"a": (3, 4), "b": (3, 4)})
    )
    for field in (FIELD, FIELD[:1], FIELD[:0]):
        predictions = predictor.predict({"k": field})
        assert np.array_equal([predictions["a"], predictions["b"]], [field, -field])


def test_output_shape_error_reports_both_shapes():
    predictor = build_object_predictor(
        lambda x: x.swapaxes(1, 2), OutputLayout(("y",), shapes={"y": (3, 4)})
    )
    with raises_code("model-output-shape") as error:
        predictor.predict({"k": FIELD})
    error.match(r"\(4, 3\).* y .*\(3, 4\)")


@pytest.mark.filterwarnings("ignore:Found unknown")
@pytest.mark.parametrize(
    "categories", [[1, 2, 3], [1.0, 2.5, 3.0], [True, False], ["01", "2", "x"]]
)
@pytest.mark.parametrize("library", ["sklearn", "lightgbm"])
def test_categories_are_restored_to_their_fitted_types(categories, library):
    frame = pd.DataFrame(
        {"kind": pd.Categorical(categories * 200), "other": ["a", "b"] * 100 * len(categories)}
    )
    estimator = make_pipeline(OneHotEncoder(handle_unknown="ignore"), LinearRegression())
    if library == "lightgbm":
        estimator = pytest.importorskip(library).LGBMRegressor(verbose=-1, n_jobs=1)
    frame = frame.astype("category")
    estimator.fit(frame, frame.kind.cat.codes)
    inputs = {name: np.array([str(value) for value in frame[name]], object) for name in frame}
    np.testing.assert_allclose(
        build_object_predictor(estimator, ONE_OUTPUT).predict(inputs)["y"],
        frame.kind.cat.codes,
        atol=0.01,
    )
