from collections import Counter

import numpy as np
import pytest

from pytest_conformal.stats.paired_tests import (
    compare_with_constant,
    evaluate_candidate,
    find_closer_predictions,
)


def count_outcomes(trial_count, generate_data, group_ids=None):
    return Counter(
        compare_with_constant(*generate_data(), group_ids).outcome for _ in range(trial_count)
    )


def test_model_with_low_r_squared_rarely_fails_on_100_rows(rng):
    def generate_data():
        predictions = np.sqrt(0.3) * rng.normal(size=100)
        return predictions + np.sqrt(0.7) * rng.normal(size=100), predictions

    outcome_counts = count_outcomes(500, generate_data)
    assert outcome_counts["fail"] <= 5
    assert outcome_counts["pass"] > 400


@pytest.mark.parametrize("prediction_scale", [0, 0.01, 1])
@pytest.mark.parametrize("is_grouped", [False, True])
def test_uncorrelated_model_rarely_passes(rng, prediction_scale, is_grouped):
    group_ids = np.arange(400) // (50 if is_grouped else 1)

    def generate_data():
        labels, predictions = rng.normal(size=(2, 400))[:, group_ids] + rng.normal(size=(2, 400))
        return labels, prediction_scale * predictions

    assert count_outcomes(400, generate_data, group_ids if is_grouped else None)["pass"] <= 20


def test_screening_finds_swap_among_thousands_of_correlated_outputs(rng):
    true_values = rng.normal(size=128) + 0.2 * rng.normal(size=(3_000, 128))
    predictions = true_values.copy()
    predictions[[7, 2_900]] = true_values[[2_900, 7]]
    labels = true_values + 0.02 * rng.normal(size=true_values.shape)
    candidates = find_closer_predictions(labels, predictions, np.arange(3_000))
    best_candidates = {output: indices[0] for output, indices in enumerate(candidates) if indices}
    assert best_candidates == {7: 2_900, 2_900: 7}


def test_random_bias_on_four_groups_rarely_selects_candidate(rng):
    group_ids, false_positive_count = np.arange(200) // 50, 0
    for _ in range(1_000):
        group_biases = rng.normal(size=(2, 4))[:, group_ids]
        predictions, candidate = group_biases + 0.3 * rng.normal(size=(2, 200))
        error = evaluate_candidate(np.zeros(200), predictions, candidate, group_ids, 1)
        false_positive_count += error is not None
    assert false_positive_count <= 9
