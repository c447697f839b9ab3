"""An interval computed in transformed units covers the same labels in physical units."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_conformal.conformal.method import IntervalMethod
from pytest_conformal.conformal.predictor import OutputInterval, Thresholds
from pytest_conformal.conformal.scores import get_score
from pytest_conformal.conformal.transforms import TRANSFORMS

pytestmark = pytest.mark.conformal_gate

transform_names = st.sampled_from(list(TRANSFORMS))


@given(transform_names, st.floats(1e-100, 1e100), st.booleans())
def test_inverse_transform_restores_value(transform_name, magnitude, is_negative):
    value = np.array([-magnitude if is_negative and transform_name != "log" else magnitude])
    transform = TRANSFORMS[transform_name]
    np.testing.assert_allclose(transform.inverse(transform.forward(value)), value, rtol=1e-12)


@given(
    transform_names,
    st.sampled_from(["absolute", "normalized", "quantile"]),
    st.integers(0, 2**32),
    st.sampled_from([0, 1, 12]),
)
def test_served_bounds_contain_exactly_the_labels_counted_as_covered(
    transform_name, score_name, seed, decimals
):
    rng = np.random.default_rng(seed)
    values = rng.uniform(1, 9, (4, 200, 1)).round(decimals) - 5 * (transform_name != "log")
    labels, lower_quantile, point_prediction, upper_quantile = values
    components = {
        "prediction": point_prediction,
        "std": rng.choice([0.3, 1.0], (200, 1)),
        "lower": lower_quantile,
        "upper": upper_quantile,
    }
    score = get_score(score_name)
    method = IntervalMethod(transform_name, score)
    prediction = method.build_prediction(
        {name: components[name] for name in score.required_components}
    )
    scores = score.compute_scores(prediction, TRANSFORMS[transform_name].forward(labels))[..., 0]
    (threshold,) = rng.choice(scores)  # an observed score, so that some labels are on a bound
    interval = OutputInterval(method, Thresholds.from_matrix(np.array([[threshold]])), threshold)

    lower, upper = interval.compute_bounds(prediction)

    covered_mask = (lower <= labels) & (labels <= upper)
    assert covered_mask[scores <= threshold].all()
    assert not covered_mask[(scores > threshold + 1e-9) & (upper - lower > 1e-9)].any()
