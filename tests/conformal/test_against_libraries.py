"""Compare thresholds and served bounds with the regressors of MAPIE and crepes."""

from fractions import Fraction

import numpy as np
import pytest
from crepes import ConformalRegressor
from mapie.conformity_scores import ResidualNormalisedScore
from mapie.regression import ConformalizedQuantileRegressor, SplitConformalRegressor
from sklearn.base import BaseEstimator, RegressorMixin

from pytest_conformal import load_record
from pytest_conformal.checks.exact_rank import find_discrepancy
from pytest_conformal.conformal.mapie_quantile import compute_mapie_threshold
from pytest_conformal.conformal.order_statistics import CoverageGuarantee, calibrate_bin
from support import MODEL_SHA256

PREDICTION_COLUMNS = ["y_pred", "y_std", "y_lower", "y_upper"]


class ColumnRegressor(RegressorMixin, BaseEstimator):
    """A fitted estimator that returns one of its input columns."""

    def __init__(self, column_name):
        self.column_name = column_name
        self.fitted_ = True

    def fit(self, *_):
        return self

    def predict(self, inputs):
        return inputs[:, PREDICTION_COLUMNS.index(self.column_name)]


def generate_table(rng, row_count, quantile_z_score=1.0):
    x = rng.uniform(size=row_count)
    std, prediction = 0.1 + x, rng.normal(scale=20, size=row_count)
    return {
        "x": x,
        "y": prediction + std * rng.normal(size=row_count),
        "y_pred": prediction,
        "y_std": std,
        "y_lower": prediction - quantile_z_score * std,
        "y_upper": prediction + quantile_z_score * std,
    }


def stack_predictions(table):
    return np.column_stack([table[name] for name in PREDICTION_COLUMNS])


def certify_tables(project, rng, quantile_z_score=1.0, **spec_keys):
    """Return the loaded record, the calibration table and the test table."""
    calibration = generate_table(rng, 1_500, quantile_z_score)
    test = generate_table(rng, 1_000, quantile_z_score)
    project.write_table("cal.csv", calibration)
    project.write_table("test.csv", test)
    project.write_spec(**spec_keys)
    return load_record(project.write_record(), MODEL_SHA256), calibration, test


def compute_mapie_bounds(regressor, calibration, test, **options):
    regressor.conformalize(stack_predictions(calibration), calibration["y"])
    return regressor.predict_interval(stack_predictions(test), **options)[1][:, :, 0].T


def test_absolute_score_matches_mapie(project, rng):
    record, calibration, test = certify_tables(project, rng)
    regressor = SplitConformalRegressor(ColumnRegressor("y_pred"), prefit=True)
    expected = compute_mapie_bounds(regressor, calibration, test)
    np.testing.assert_allclose(record.interval("y", test["y_pred"]), expected, atol=1e-12)


def test_normalized_score_matches_mapie(project, rng):
    record, calibration, test = certify_tables(project, rng, outputs={"y": {"score": "normalized"}})
    score = ResidualNormalisedScore(residual_estimator=ColumnRegressor("y_std"), prefit=True)
    regressor = SplitConformalRegressor(
        ColumnRegressor("y_pred"), conformity_score=score, prefit=True
    )
    expected = compute_mapie_bounds(regressor, calibration, test)
    actual = record.interval("y", test["y_pred"], std=test["y_std"])
    np.testing.assert_allclose(actual, expected, atol=1e-12)


@pytest.mark.parametrize(("quantile_z_score", "threshold_sign"), [(1.0, 1), (2.0, -1)])
def test_quantile_score_matches_mapie(project, rng, quantile_z_score, threshold_sign):
    record, calibration, test = certify_tables(
        project, rng, quantile_z_score, outputs={"y": {"score": "quantile"}}
    )
    estimators = [ColumnRegressor(name) for name in ("y_lower", "y_upper", "y_pred")]
    regressor = ConformalizedQuantileRegressor(estimators, prefit=True)
    expected = compute_mapie_bounds(regressor, calibration, test, symmetric_correction=True)
    actual = record.interval("y", lower=test["y_lower"], upper=test["y_upper"])
    assert np.sign(record.data["outputs"]["y"]["threshold"]) == threshold_sign
    np.testing.assert_allclose(actual, expected, atol=1e-12)


def test_mondrian_bins_match_crepes(project, rng):
    edges = [0.3, 0.7]
    settings = {"data": "cal.csv", "by": {"column": "x", "edges": edges}}
    record, calibration, test = certify_tables(project, rng, calibration=settings)
    regressor = ConformalRegressor().fit(
        calibration["y"] - calibration["y_pred"], bins=np.digitize(calibration["x"], edges)
    )
    expected = regressor.predict_int(
        test["y_pred"], bins=np.digitize(test["x"], edges), confidence=0.9
    )
    actual = record.interval("y", test["y_pred"], inputs={"x": test["x"]})
    np.testing.assert_allclose(actual, expected.T, atol=1e-12)


def test_small_std_is_not_clipped(project, rng):
    for file_name in ("cal.csv", "test.csv"):
        table = generate_table(rng, 1_000)
        project.write_table(file_name, table | {"y_std": table["y_std"] * 1e-10})
    project.write_spec(outputs={"y": {"score": "normalized"}})
    case = project.get_cases()["coverage[test-y]"]
    assert case.figures["coverage"] == pytest.approx(0.9, abs=0.04)


@pytest.mark.parametrize(
    ("confidence", "row_count", "rank"), [("0.56", 24, 14), ("0.82", 149, 123)]
)
def test_exact_threshold_is_used_where_mapie_is_one_rank_higher(confidence, row_count, rank):
    guarantee = CoverageGuarantee(Fraction(confidence))
    calibration = calibrate_bin(np.arange(1.0, row_count + 1)[:, None], None, guarantee)
    assert (calibration.values[0], calibration.mapie_thresholds[0]) == (rank, rank + 1)
    assert find_discrepancy(calibration, guarantee) is None


def test_min_calibration_size_matches_mapie_at_every_confidence():
    for percent in range(1, 100):
        guarantee = CoverageGuarantee(Fraction(percent, 100))
        row_count = -(-percent // (100 - percent))
        calibration = calibrate_bin(np.arange(float(row_count))[:, None], None, guarantee)
        assert find_discrepancy(calibration, guarantee) is None


def test_mapie_threshold_rejects_nan():
    with pytest.raises(ValueError, match="1 non-finite"):
        compute_mapie_threshold(np.append(np.arange(30.0), np.nan), 0.9)


@pytest.mark.parametrize(
    ("dtype", "offset"), [("float32", 1e3), ("float64", 1e12), ("uint16", 1e3)]
)
def test_threshold_is_exact_for_dtypes_that_mapie_mishandles(project, rng, dtype, offset):
    (project.root / "specs").mkdir()
    for name in ("test", "cal"):
        predictions = (offset + rng.normal(scale=100, size=999)).astype(dtype)
        labels = (predictions + rng.normal(scale=9, size=999)).astype(dtype)
        np.savez(project.root / f"specs/{name}.npz", y=labels[:, None], y_pred=predictions)
    splits = {"test": {"data": "test.npz", "coverage": "exchangeable"}}
    project.write_spec(calibration={"data": "cal.npz"}, splits=splits)
    case = project.get_cases()["exact_rank[y]"]
    assert case.verdict == "pass"
    assert case.figures["mapie"] == np.sort(np.abs(labels.astype(float) - predictions))[899]
