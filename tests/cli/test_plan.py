"""Compare the planned sample sizes with simulated power."""

import math
import re
from collections import Counter

import numpy as np
import pytest
from scipy.stats import beta, norm

from support import generate_stored_columns

TRIAL_COUNT = 20_000


def get_planned_size(invoke_cli, *arguments):
    result = invoke_cli("plan", *arguments)
    assert result.exit_status == 0, result.stderr
    return int(re.search(r"([\d,]+) (rows|runs) to test", result.stdout)[1].replace(",", ""))


def simulate_covered_counts(rng, calibration_size, test_size, confidence_percent=90):
    """With uniform scores, the order statistic at the conformal rank is the true coverage."""
    rank = math.ceil((calibration_size + 1) * confidence_percent / 100)
    return rng.binomial(test_size, rng.beta(rank, calibration_size + 1 - rank, 10 * TRIAL_COUNT))


@pytest.mark.parametrize("calibration_size", [None, 3_000])
def test_size_to_detect_is_minimal_for_90_percent_power(invoke_cli, rng, calibration_size):
    options = ["--calibration-rows", calibration_size] if calibration_size else []
    planned_size = get_planned_size(
        invoke_cli, "--detect", "85%", "--false-alarm", "6%", "--cases", 3, *options
    )

    def estimate_power(test_size):
        null_counts = simulate_covered_counts(rng, calibration_size or test_size, test_size)
        critical_count = np.quantile(null_counts, 0.01)
        return np.mean(rng.binomial(test_size, 0.85, TRIAL_COUNT) < critical_count)

    assert 0.88 < estimate_power(planned_size) < 0.93
    assert estimate_power(int(0.8 * planned_size)) < 0.88


@pytest.mark.parametrize("calibration_size", [None, 600])
def test_size_to_demonstrate_is_minimal_for_90_percent_power(invoke_cli, rng, calibration_size):
    options = ["--calibration-rows", calibration_size] if calibration_size else []
    planned_size = get_planned_size(
        invoke_cli, "--demonstrate", 0.92, "--confidence", "95%", *options
    )

    def estimate_power(test_size):
        counts = simulate_covered_counts(rng, calibration_size or test_size, test_size, 95)
        counts = counts[:TRIAL_COUNT]
        return np.mean(beta.ppf(0.05, counts, test_size - counts + 1) >= 0.92)

    assert 0.88 < estimate_power(planned_size) < 0.93
    assert estimate_power(int(0.7 * planned_size)) < 0.88


def count_verdicts(project, rng, check_name, group_count, scale=1.0, required_coverage=None):
    """Run the gate on 30 pairs of tables, with groups of 30 rows and a correlation of 0.5."""
    split = {"data": "test.csv", "coverage": "exchangeable", "group": "run"}
    split |= {"demonstrate": required_coverage} if required_coverage else {}
    project.write_spec(calibration={"data": "cal.csv", "group": "run"}, splits={"test": split})
    options = {"row_count": 30 * group_count, "group_count": group_count, "correlation": 0.5}
    verdict_counts = Counter()
    for _ in range(30):
        project.write_table("cal.csv", generate_stored_columns(rng, **options))
        test_columns = generate_stored_columns(rng, scale=scale, first_group=10_000, **options)
        project.write_table("test.csv", test_columns)
        verdict_counts[project.get_cases()[f"{check_name}[test-y]"].verdict] += 1
    return verdict_counts


def test_default_goal_is_default_required_coverage(invoke_cli):
    default_size = get_planned_size(invoke_cli)
    assert default_size == get_planned_size(invoke_cli, "--demonstrate", 0.8)
    assert get_planned_size(invoke_cli, "--cases", 6) > default_size


@pytest.mark.parametrize(
    ("arguments", "check_name", "options", "expected_verdict"),
    [
        ([], "coverage", {}, "pass"),
        (["--detect", 0.72], "coverage", {"scale": norm.ppf(0.95) / norm.ppf(0.86)}, "fail"),
        (["--demonstrate", 0.75], "demonstrate", {"required_coverage": 0.75}, "pass"),
    ],
)
def test_planned_group_count_has_power_in_gate(
    project, invoke_cli, rng, arguments, check_name, options, expected_verdict
):
    group_count = get_planned_size(
        invoke_cli, *arguments, "--rows-per-run", 30, "--correlation", 0.5
    )
    assert group_count < 60
    assert count_verdicts(project, rng, check_name, group_count, **options)[expected_verdict] >= 24


def test_plan_for_groups_is_marked_approximate(invoke_cli):
    result = invoke_cli("plan", "--rows-per-run", 5, "--correlation", 0)
    assert "This is approximate" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "expected_code", "expected_value"),
    [
        ("--detect 0.9", "plan-coverage-too-high", "--detect is 0.9"),
        ("--demonstrate 95%", "plan-coverage-too-high", "--demonstrate is 0.95"),
        ("--detect 0.89999", "plan-infeasible", "100,000,000 rows"),
        ("--detect 0.85 --calibration-rows 100", "plan-calibration-too-small", "0.85"),
        ("--demonstrate 0.88 --calibration-rows 100", "plan-calibration-too-small", "0.88"),
        ("--calibration-rows 8", "calibration-too-small", "requires 9"),
        ("--calibration-rows 20 --rows-per-run 50 --correlation 0.3", "plan-partial-group", "50"),
        (
            "--detect 0.8 --calibration-rows 200 --rows-per-run 50 --correlation 0.6",
            "plan-calibration-too-small",
            "0.8",
        ),
        ("--rows-per-run 50", "plan-missing-option", "--correlation"),
    ],
)
def test_infeasible_plan_is_an_error(invoke_cli, arguments, expected_code, expected_value):
    result = invoke_cli("plan", *arguments.split())
    assert (result.exit_status, result.error_code) == (1, expected_code)
    assert expected_value in result.stderr
    assert not result.stdout


@pytest.mark.parametrize(
    ("arguments", "allowed_values"),
    [
        ("--detect 85", "0.9 or 90%"),
        ("--confidence high", "a number"),
        ("--cases 0", "integer from 1"),
        ("--correlation 1 --rows-per-run 50", "below 1"),
    ],
)
def test_invalid_option_value_is_a_usage_error(invoke_cli, arguments, allowed_values):
    result = invoke_cli("plan", *arguments.split())
    assert result.exit_status == 2
    assert f"argument {arguments.split()[0]}:" in result.stderr
    assert allowed_values in result.stderr
    assert not result.stdout
