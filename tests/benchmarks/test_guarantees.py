import numpy as np
import pytest

from benchmarks.adaptive import compute_relative_scores, iter_flux_tables, simulate_certifications
from benchmarks.guarantees import simulate_true_coverages

TRIAL_COUNT = 200


@pytest.mark.parametrize(
    "scenario", ["marginal", "normalized", "quantile", "by, hardest bin", "joint, three outputs"]
)
def test_mean_coverage_is_nominal(scenario):
    coverages = simulate_true_coverages(scenario, TRIAL_COUNT)
    tolerance = 3 * coverages.std() / np.sqrt(TRIAL_COUNT)
    assert 0.9 - tolerance <= coverages.mean() <= 0.91 + tolerance


def test_new_run_guarantee_covers_correlated_groups_where_pooling_undercovers():
    pooled_coverage = simulate_true_coverages("pooled runs", TRIAL_COUNT).mean()
    new_run_coverage = simulate_true_coverages("new-run", TRIAL_COUNT).mean()
    assert pooled_coverage < 0.9 < new_run_coverage


def test_pac_guarantee_reaches_nominal_coverage_with_its_probability():
    assert np.mean(simulate_true_coverages("probability 0.95", TRIAL_COUNT) >= 0.9) > 0.92


def test_learned_score_has_nominal_coverage():
    coverage, failure_rate, _ = simulate_certifications(
        "learned", shift=0, is_weighted=False, row_count=300, trial_count=25
    )
    assert coverage == pytest.approx(0.9, abs=0.018)  # three standard errors, at 120 rows per trial
    assert failure_rate < 0.1


def test_learned_score_has_lower_interval_score_than_other_libraries_on_fluxes():
    scores = [compute_relative_scores(*pair) for pair in iter_flux_tables()]
    learned, mapie, crepes = np.mean(scores, axis=0)
    assert learned <= 0.82
    assert learned < min(mapie, crepes)
