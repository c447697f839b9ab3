"""Compare the lower confidence bound for groups with the Clopper-Pearson bound."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import beta

from pytest_conformal.stats.gaffke import compute_gaffke_bound

pytestmark = pytest.mark.conformal_gate
COUNTS = st.integers(0, 200) | st.integers(0, 10**7)


@given(COUNTS.filter(bool), COUNTS)
def test_gaffke_bound_on_binary_values_is_clopper_pearson(covered_count, missed_count):
    counts = np.array([missed_count, covered_count], dtype=float)
    actual = compute_gaffke_bound(np.array([0.0, 1.0]), counts, 0.05)
    expected = beta.ppf(0.05, covered_count, missed_count + 1)
    # From 300 values, numerical integration lowers the bound by a fraction of one value's weight.
    tolerance = 0 if counts.sum() < 300 else 0.2 / counts.sum()
    assert expected - tolerance - 1e-9 <= actual <= expected + 1e-9
