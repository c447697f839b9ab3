"""The verdict benchmark with a small spec count: it detects a broken method but measures none."""

import pytest
from scipy.stats import binom

from benchmarks import verdicts
from benchmarks.retrains import measure_regression_rate

SPEC_COUNT = 12


def compute_max_observed_rate(true_rate, trial_count):
    """Return the observed rate that is exceeded with probability at most 0.001."""
    return binom.isf(1e-3, trial_count, true_rate) / trial_count


def parametrize_scenarios(scenarios):
    return pytest.mark.parametrize("scenario", scenarios, ids=lambda scenario: scenario.name)


@parametrize_scenarios(verdicts.UNDERCOVERED_SCENARIOS)
def test_false_certification_rate_is_bounded_at_required_coverage(scenario):
    rates = verdicts.measure_certification_rates(scenario, scenario.required_coverage, 1)
    trial_count = len(rates) * verdicts.TRIALS_PER_SPEC
    assert sum(rates.values()) / len(rates) <= compute_max_observed_rate(0.05, trial_count)


def test_false_certification_rate_is_bounded_at_extra_level():
    rate = verdicts.measure_level_certification_rate(verdicts.EXTRA_LEVEL_SCENARIO, 0, 4)
    assert rate <= compute_max_observed_rate(0.05, 4 * verdicts.TRIALS_PER_SPEC)


def test_certification_rate_is_high_above_required_coverage():
    scenario = verdicts.Scenario("rows", verdicts.ROWS_1000, verdicts.ROWS_1000)
    assert min(verdicts.measure_certification_rates(scenario, 0.9, 2).values()) >= 0.9


@parametrize_scenarios(verdicts.SINGLE_TABLE_SCENARIOS)
def test_single_table_bound_is_rarely_too_high(scenario):
    certified_rate, _, wrong_bound_rate = verdicts.measure_single_table_rates(scenario, SPEC_COUNT)
    assert certified_rate >= 0.5
    assert wrong_bound_rate <= compute_max_observed_rate(0.05, SPEC_COUNT)


@parametrize_scenarios(verdicts.VALID_SCENARIOS)
def test_failure_rate_is_bounded_for_valid_specs(scenario):
    failure_rate, _ = verdicts.measure_verdict_rates(scenario, SPEC_COUNT)
    assert failure_rate <= compute_max_observed_rate(0.01, SPEC_COUNT)


@parametrize_scenarios(verdicts.FAULTY_SCENARIOS)
def test_pass_rate_is_bounded_for_faulty_specs(scenario):
    pass_rate = 1 - sum(verdicts.measure_verdict_rates(scenario, SPEC_COUNT))
    assert pass_rate <= compute_max_observed_rate(0.05, SPEC_COUNT)


@parametrize_scenarios(verdicts.RETRAIN_SCENARIOS)
def test_regression_rate_is_bounded_for_equal_models(scenario):
    failure_rate = measure_regression_rate(scenario, 1, SPEC_COUNT)
    assert failure_rate <= compute_max_observed_rate(0.02, SPEC_COUNT)


def test_regression_rate_is_high_for_wider_intervals():
    scenario = verdicts.Scenario("retrain", verdicts.ROWS_1000, verdicts.ROWS_100)
    pass_rate = 1 - measure_regression_rate(scenario, 1.3, SPEC_COUNT)
    assert pass_rate <= compute_max_observed_rate(0.1, SPEC_COUNT)
