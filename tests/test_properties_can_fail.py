"""Mutation tests: the gate's property tests must fail on an incorrect calibration."""

import math

import numpy as np
import pytest
from verification import test_half_width as properties

from pytest_conformal.conformal import order_statistics

# Each mutation is the name of a function that calibration calls, and its incorrect replacement.
MUTATIONS = {
    "rank minus one": (
        "compute_conformal_rank",
        lambda row_count, confidence: max(1, math.ceil((row_count + 1) * confidence) - 1),
    ),
    "rank plus one": (
        "compute_conformal_rank",
        lambda row_count, confidence: math.ceil((row_count + 1) * confidence) + 1,
    ),
    "no finite-sample correction": (
        "compute_conformal_rank",
        lambda row_count, confidence: math.ceil(row_count * confidence),
    ),
    "interpolated quantile": (
        "select_order_statistics",
        lambda scores, ranks: np.quantile(scores, ranks[0] / len(scores), axis=0),
    ),
}


@pytest.mark.parametrize("mutation", MUTATIONS)
@pytest.mark.parametrize(
    "property_name",
    ["test_half_width_equals_brute_force_order_statistic", "test_half_width_matches_mapie"],
)
def test_property_detects_mutation(monkeypatch, mutation, property_name):
    monkeypatch.setattr(order_statistics, *MUTATIONS[mutation])
    with pytest.raises((AssertionError, ExceptionGroup)):
        getattr(properties, property_name)()


def test_leave_one_out_property_detects_rank_minus_one(monkeypatch):
    monkeypatch.setattr(order_statistics, *MUTATIONS["rank minus one"])
    with pytest.raises(AssertionError):
        properties.test_leave_one_out_coverage_is_rank_over_n_plus_one()


@pytest.mark.parametrize("mutation", MUTATIONS)
def test_exact_rank_check_detects_mutation(monkeypatch, project, mutation):
    project.write_valid_tables(row_count=200)
    project.write_spec()
    monkeypatch.setattr(order_statistics, *MUTATIONS[mutation])
    assert project.get_cases()["exact_rank[y]"].verdict == "fail"
