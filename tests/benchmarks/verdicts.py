"""Error rates of the gate's verdicts, on seeded specs with a known ground truth.

PYTHONPATH=tests python -m benchmarks.verdicts [--specs 200] [--only TEXT]
"""

import argparse
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from fractions import Fraction
from unittest.mock import Mock, patch

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.special import ndtr, ndtri

from benchmarks.retrains import measure_regression_rate
from pytest_conformal import certify
from pytest_conformal.records.cases import REJECTING_VERDICTS
from pytest_conformal.stats.sample_size import SampleSize, compute_demonstrable_coverage

CONFIDENCE = Fraction("0.9")
DEFAULT_REQUIRED_COVERAGE = 0.8  # the gate's default at CONFIDENCE
TRIALS_PER_SPEC = 10  # independent outputs, each of which is one trial


@dataclass(frozen=True)
class TableSize:
    row_count: int
    group_count: int | None = None

    def sample_group_ids(self, rng):
        """Draw log-normal group sizes. Without `group_count`, every row is a separate group."""
        if not self.group_count:
            return np.arange(self.row_count)
        sizes = rng.lognormal(-0.125, 0.5, self.group_count) * self.row_count / self.group_count
        return np.repeat(np.arange(self.group_count), np.ceil(sizes).astype(int))


# Each simulate_* function maps (rng, errors) to (labels, predictions).


def simulate_accurate_model(rng, errors):
    """Integer predictions preserve exact ties between rounded errors."""
    predictions = rng.integers(-1_000, 1_000, errors.shape).astype(float)
    return predictions + errors, predictions


def make_weak_model(r_squared, has_integer_labels=False):
    def simulate_weak_model(rng, errors):
        predictions = np.sqrt(r_squared / (1 - r_squared)) * rng.normal(size=errors.shape)
        return np.round(predictions + errors, 0 if has_integer_labels else 15), predictions

    return simulate_weak_model


def simulate_zero_inflated_labels(rng, errors):
    probability = rng.uniform(0, 0.5, errors.shape)
    return (rng.uniform(size=errors.shape) < probability) * (4 + errors), 4 * probability


def simulate_exact_zeros(rng, errors):
    nonzero_mask = rng.uniform(size=errors.shape) < 0.4
    return tuple(nonzero_mask * values for values in simulate_accurate_model(rng, errors))


def simulate_identical_outputs(rng, errors):
    """All outputs share their labels, so predictions differ only by sampling variability."""
    labels = np.broadcast_to(100 * rng.normal(size=(len(errors), 1)), errors.shape)
    return labels, labels - errors


def simulate_uninformative_model(rng, errors):
    return errors, 0.01 * rng.normal(size=errors.shape)


def simulate_swapped_outputs(rng, errors):
    signal = 100 * rng.normal(size=(len(errors), 1)) + 10 * rng.normal(size=errors.shape)
    return signal + errors, signal[:, [1, 0, *range(2, errors.shape[1])]]


def simulate_discrete_inputs(rng, errors):
    x = rng.integers(500, size=errors.shape).astype(float)
    return x + np.sin(x**2), x


@dataclass(frozen=True)
class Scenario:
    name: str  # also the seed: renaming a scenario changes its rates in results.md
    calibration_size: TableSize
    test_size: TableSize
    correlation: float = 0.0  # of the errors within a group
    output_count: int = 1
    outlier_group_fraction: float = 0.0  # groups whose errors are multiplied by 20
    model: Callable = simulate_accurate_model
    cell_count: int = 0  # 0 for scalar outputs
    is_smooth: bool = False  # whether the errors of adjacent cells are correlated
    min_size: int = 0  # if set, each row keeps between this many cells and all of them
    cover: str | float = "cells"
    tails: str = "symmetric"
    sets_demonstrate: bool = False  # to the coverage that the table sizes can demonstrate
    perturb_test_errors: Callable | None = None
    shared_row_count: int = 0
    is_uncalibrated: bool = False  # `calibration: none`, for a model that states a std of 1
    spec_keys: dict = field(default_factory=dict)
    calibration_keys: dict = field(default_factory=dict)
    split_keys: dict = field(default_factory=dict)

    @property
    def output_names(self):
        return [f"y{index}" for index in range(self.output_count)]

    @property
    def required_coverage(self):
        if not self.sets_demonstrate:
            return DEFAULT_REQUIRED_COVERAGE
        sample_sizes = (
            SampleSize.from_counts(size.row_count, size.group_count, CONFIDENCE)
            for size in (self.calibration_size, self.test_size)
        )
        return compute_demonstrable_coverage(CONFIDENCE, *sample_sizes, self.output_count)

    def make_rng(self):
        return np.random.default_rng(zlib.crc32(self.name.encode()))

    def sample_noise(self, rng, row_count):
        cell_shape = (self.cell_count,) if self.cell_count else ()
        noise = rng.normal(size=(row_count, self.output_count, *cell_shape))
        if not self.is_smooth:
            return noise
        kernel = gaussian_filter1d(np.eye(1, self.cell_count)[0], self.cell_count / 10, mode="wrap")
        spectrum = np.fft.rfft(noise) * np.fft.rfft(kernel / np.linalg.norm(kernel))
        return np.fft.irfft(spectrum, self.cell_count)

    def sample_errors(self, rng, group_ids):
        """Draw errors that are standard normal, except in the outlier groups."""
        group_count = group_ids.max() + 1
        errors = np.sqrt(1 - self.correlation) * self.sample_noise(rng, len(group_ids))
        if self.correlation:
            errors += np.sqrt(self.correlation) * self.sample_noise(rng, group_count)[group_ids]
        errors[(rng.uniform(size=group_count) < self.outlier_group_fraction)[group_ids]] *= 20
        return errors

    def generate_table(self, rng, size, perturb_errors=None):
        """Return a table's section of the spec, with its data in memory."""
        group_ids = size.sample_group_ids(rng)
        errors = self.sample_errors(rng, group_ids)
        if perturb_errors:
            errors = perturb_errors(rng, errors)
        labels, predictions = self.model(rng, errors)
        data = {"x": rng.uniform(size=len(group_ids))}
        for index, name in enumerate(self.output_names):
            data |= {name: labels[:, index].copy(), f"{name}_pred": predictions[:, index].copy()}
            if self.is_uncalibrated:
                data[f"{name}_std"] = np.ones_like(data[name])
        if self.min_size:
            sizes = rng.integers(self.min_size, self.cell_count + 1, len(group_ids))
            padding_mask = np.arange(self.cell_count) >= sizes[:, None]
            for name in data.keys() - {"x"}:
                data[name][padding_mask] = np.nan
        if not size.group_count:
            return {"data": data}
        return {"data": data | {"run": group_ids}, "group": {"column": "run", "scope": "table"}}

    def build_spec(self, calibration, splits):
        output_keys = {"tails": self.tails} | ({"cover": self.cover} if self.cell_count else {})
        output_keys |= {"variable_size": True} if self.min_size else {}
        spec = {
            "model": {"sha256": "ab" * 32},
            "outputs": dict.fromkeys(self.output_names, output_keys),
            "splits": splits,
            "calibration": calibration | self.calibration_keys,
        }
        if self.is_uncalibrated:
            spec["calibration"], output_keys["score"] = "none", "normalized"
        return spec | self.spec_keys

    def run_checks(self, calibration, splits):
        """Certify the tables and return the cases, none of which may be an error."""
        cases = certify(self.build_spec(calibration, splits)).cases
        error_messages = [case.message for case in cases if case.verdict == "error"]
        assert not error_messages, error_messages
        return cases


def measure_verdict_rates(scenario, spec_count):
    """Return the fractions of specs that fail, and that are inconclusive without failing."""
    rng, spec_counts = scenario.make_rng(), Counter()
    claim = {"coverage": "exchangeable"}
    if scenario.sets_demonstrate:
        claim["demonstrate"] = scenario.required_coverage
    shared_rows = slice(scenario.shared_row_count)
    for _ in range(spec_count):
        calibration = scenario.generate_table(rng, scenario.calibration_size)
        test = scenario.generate_table(rng, scenario.test_size, scenario.perturb_test_errors)
        if scenario.shared_row_count:
            for name, values in test["data"].items():
                values[shared_rows] = calibration["data"][name][shared_rows]
        cases = scenario.run_checks(calibration, {"test": test | claim | scenario.split_keys})
        verdicts = {case.verdict for case in cases}
        if "fail" in verdicts:
            spec_counts["fail"] += 1
        elif "inconclusive" in verdicts:
            spec_counts["inconclusive"] += 1
    return spec_counts["fail"] / spec_count, spec_counts["inconclusive"] / spec_count


def build_claims(required_coverage):
    """Return the split keys of every kind of claim that requires `required_coverage`."""
    is_default = required_coverage == DEFAULT_REQUIRED_COVERAGE
    demonstrate = {} if is_default else {"demonstrate": required_coverage}
    return {
        "exchangeable": {"coverage": "exchangeable"} | demonstrate,
        "conservative": {"coverage": "conservative"} | demonstrate,
        "band": {"coverage": [required_coverage, 1]},
        "demonstrate": {"coverage": "measured", "demonstrate": required_coverage},
        "slices": {"coverage": "measured", "slices": {"by": "x", "min": required_coverage}},
    }


def measure_certification_rates(scenario, true_coverage, spec_count):
    """Return, by kind of claim, the fraction of outputs that no case rejects."""

    def force_true_coverage(rng, errors):
        """Move each error far inside or far outside any half-width, to fix the true coverage."""
        is_simultaneous = scenario.cell_count and scenario.cover != "cells"
        miss_mask = (errors[..., :1] if is_simultaneous else errors) > ndtri(true_coverage)
        return errors * 1e-3 + (-1e3 if scenario.tails == "lower" else 1e3) * miss_mask

    rng, multi_output = scenario.make_rng(), replace(scenario, output_count=TRIALS_PER_SPEC)
    rates = {}
    for kind, claim in build_claims(scenario.required_coverage).items():
        if scenario.min_size and kind == "slices":  # `variable_size` has default slices only
            continue
        rejected_count = 0
        for _ in range(spec_count):
            test = multi_output.generate_table(rng, scenario.test_size, force_true_coverage)
            calibration = multi_output.generate_table(rng, scenario.calibration_size)
            cases = multi_output.run_checks(calibration, {"test": test | claim})
            rejected_outputs = {case.output for case in cases if case.verdict in REJECTING_VERDICTS}
            rejected_count += len(rejected_outputs - {None})
        rates[kind] = 1 - rejected_count / spec_count / TRIALS_PER_SPEC
    return rates


def measure_level_certification_rate(scenario, shortfall, spec_count):
    """Return the fraction of outputs that pass at an extra level of 0.95, whose required coverage
    is 0.9, under a band that the first level satisfies.
    """

    def force_true_coverage(rng, errors):
        return errors * 1e-3 + 1e3 * (errors > ndtri(0.9 - shortfall))

    rng, verdicts = scenario.make_rng(), []
    keys = {"confidence": [0.68, 0.95]}
    scenario = replace(scenario, output_count=TRIALS_PER_SPEC, spec_keys=keys)
    for _ in range(spec_count):
        test = scenario.generate_table(rng, scenario.test_size, force_true_coverage)
        calibration = scenario.generate_table(rng, scenario.calibration_size)
        cases = scenario.run_checks(calibration, {"test": test | {"coverage": [0.5, 1]}})
        verdicts += [case.verdict for case in cases if case.extra_level_metrics]
    return verdicts.count("pass") / len(verdicts)


def measure_single_table_rates(scenario, spec_count):
    """Under `splits: none`, return the fractions of specs that are certified, that are certified
    although a true coverage is below the level, and in which a true coverage is below its bound.
    """
    rng, outcomes = scenario.make_rng(), []
    scenario = replace(scenario, spec_keys={"training": "none"})
    for _ in range(spec_count):
        cases = scenario.run_checks(scenario.generate_table(rng, scenario.calibration_size), "none")
        figures = [case.figures for case in cases if case.check == "coverage"]
        true_coverages = 2 * ndtr([entry["half_width"] for entry in figures]) - 1
        is_certified = not any(case.verdict in REJECTING_VERDICTS for case in cases)
        is_undercovered = min(true_coverages) < DEFAULT_REQUIRED_COVERAGE
        is_bound_wrong = any(true_coverages < [entry["lower_bound"] for entry in figures])
        outcomes.append((is_certified, is_certified and is_undercovered, is_bound_wrong))
    return np.mean(outcomes, axis=0)


def inflate_adjacent_cells(rng, errors):
    """Triple the errors in a contiguous 5% of the cells."""
    cell_count = errors.shape[-1]
    start = rng.integers(cell_count - cell_count // 20)
    errors[..., start : start + cell_count // 20] *= 3
    return errors


def shift_central_errors(rng, errors):
    """Move the errors between 0.6 and 1.1 above 1.1, which affects only levels below 0.9."""
    return np.where(
        (abs(errors) > 0.6) & (abs(errors) < 1.1), errors + 0.5 * np.sign(errors), errors
    )


def make_first_output_scaler(factor):
    return lambda rng, errors: errors * [factor, *[1] * (errors.shape[1] - 1)]


def make_noisy_decile_model(factor):
    """Multiply the errors by `factor` where the prediction is in its highest decile."""

    def simulate_noisy_decile(rng, errors):
        predictions = rng.uniform(0, 1_000, errors.shape)
        return predictions + errors * np.where(predictions > 900, factor, 1), predictions

    return simulate_noisy_decile


def build_slice_scenarios(factor):
    keys = {"model": make_noisy_decile_model(factor), "spec_keys": {"inputs": ["x"]}}
    prefix = f"Default slices, a decile × {factor}"
    return [
        Scenario(prefix, ROWS_1000, ROWS_1000, **keys),
        Scenario(f"{prefix}, 50 + 50 runs, r 0.3", GROUPS_50, GROUPS_50, 0.3, **keys),
        Scenario(
            f"{prefix}, smooth cells", ROWS_300, ROWS_300, cell_count=60, is_smooth=True, **keys
        ),
    ]


ROWS_30, ROWS_100, ROWS_300 = TableSize(30), TableSize(100), TableSize(300)
ROWS_1000, ROWS_10000 = TableSize(1_000), TableSize(10_000)
GROUPS_4, GROUPS_8, GROUPS_50 = TableSize(190, 4), TableSize(548, 8), TableSize(1_000, 50)

ARRAY_SCENARIOS = [
    Scenario(
        f"`cover: {cover}`, {kind}",
        ROWS_300,
        ROWS_300,
        cell_count=60,
        is_smooth=is_smooth,
        cover=cover,
    )
    for cover in ("cells", "whole", 0.95)
    for is_smooth, kind in ((False, "independent"), (True, "smooth"))
]
UNCALIBRATED_SCENARIOS = [
    Scenario(f"`calibration: none`, {name}", size, size, is_uncalibrated=True, **options)
    for name, size, options in (
        ("1,000 rows", ROWS_1000, {}),
        ("50 runs, r 0.3", GROUPS_50, {"correlation": 0.3}),
        ("smooth cells", ROWS_300, {"cell_count": 60, "is_smooth": True}),
    )
]
LEVEL_KEYS = {"confidence": [0.9, 0.68, 0.95]}
TAIL_SCENARIOS = [
    Scenario(f"`tails: {tails}`", ROWS_1000, ROWS_1000, tails=tails)
    for tails in ("equal", "upper", "lower")
]
EXTRA_LEVEL_SCENARIO = Scenario("An extra level of 0.95", ROWS_1000, ROWS_1000)
VARIABLE_SIZE_SCENARIOS = [
    replace(scenario, name=f"{scenario.name}, 10 to 110 points", cell_count=110, min_size=10)
    for scenario in ARRAY_SCENARIOS
    if scenario.is_smooth
]
UNDERCOVERED_SCENARIOS = [
    *TAIL_SCENARIOS,
    *UNCALIBRATED_SCENARIOS,
    Scenario("30 + 30 rows", ROWS_30, ROWS_30),
    Scenario("30 + 1,000 rows", ROWS_30, ROWS_1000),
    Scenario("1,000 + 1,000 rows", ROWS_1000, ROWS_1000),
    Scenario("4 runs + 1,000 rows", GROUPS_4, ROWS_1000, 0.3),
    Scenario("4 + 8 runs, r 0.6, stated", GROUPS_4, GROUPS_8, 0.6, sets_demonstrate=True),
    Scenario("50 + 50 runs, r 0.3", GROUPS_50, GROUPS_50, 0.3),
    Scenario("50 + 50 runs, r 1", GROUPS_50, GROUPS_50, 1.0),
    *ARRAY_SCENARIOS,
    *VARIABLE_SIZE_SCENARIOS,
]
SINGLE_TABLE_SCENARIOS = [
    Scenario("One table, 30 rows", ROWS_30, ROWS_30),
    Scenario("One table, 100 rows, 3 outputs", ROWS_100, ROWS_100, output_count=3),
    Scenario("One table, 50 runs, r 0.6", GROUPS_50, GROUPS_50, 0.6),
]
MONDRIAN_KEYS = {"by": {"column": "x", "edges": [0.3, 0.6]}}
SLICE_KEYS = {"slices": {"by": "x", "min": 0.8}}
VALID_SCENARIOS = [
    *UNCALIBRATED_SCENARIOS,
    Scenario("30 + 30 rows", ROWS_30, ROWS_30),
    Scenario("30 + 30 rows, stated", ROWS_30, ROWS_30, sets_demonstrate=True),
    Scenario("10,000 + 10,000 rows, 3 outputs", ROWS_10000, ROWS_10000, output_count=3),
    Scenario("4 + 8 runs, r 0.6, 6 outputs", GROUPS_4, GROUPS_8, 0.6, 6),
    Scenario(
        "4 + 8 runs, r 0.6, 6 outputs, stated", GROUPS_4, GROUPS_8, 0.6, 6, sets_demonstrate=True
    ),
    Scenario("50 + 50 runs, r 0.3", GROUPS_50, GROUPS_50, 0.3),
    Scenario("50 short + 50 long runs, r 0.3", TableSize(250, 50), TableSize(2_500, 50), 0.3),
    Scenario("50 runs + 1,000 rows, bad runs", GROUPS_50, ROWS_1000, outlier_group_fraction=0.1),
    Scenario("1,000 rows + 50 runs, bad runs", ROWS_1000, GROUPS_50, outlier_group_fraction=0.1),
    Scenario("`conservative`", ROWS_1000, ROWS_1000, split_keys={"coverage": "conservative"}),
    Scenario("`[0.85, 1]`", ROWS_1000, ROWS_1000, split_keys={"coverage": [0.85, 1]}),
    Scenario("`slices`, 50 + 50 runs", GROUPS_50, GROUPS_50, 0.3, split_keys=SLICE_KEYS),
    Scenario("`by`", ROWS_1000, ROWS_1000, calibration_keys=MONDRIAN_KEYS),
    Scenario("`joint`, 3 outputs", ROWS_1000, ROWS_1000, output_count=3, spec_keys={"joint": True}),
    Scenario(
        "`new-run`, 50 + 50 runs",
        GROUPS_50,
        GROUPS_50,
        0.3,
        calibration_keys={"guarantee": "new-run"},
    ),
    *TAIL_SCENARIOS,
    Scenario(
        "`tails: equal`, `by`", ROWS_1000, ROWS_1000, tails="equal", calibration_keys=MONDRIAN_KEYS
    ),
    Scenario("`tails: equal`, 50 + 50 runs", GROUPS_50, GROUPS_50, 0.3, tails="equal"),
    Scenario("`tails: equal`, 50 runs + 1,000 rows", GROUPS_50, ROWS_1000, 0.3, tails="equal"),
    Scenario(
        "`tails: equal`, smooth cells",
        ROWS_300,
        ROWS_300,
        cell_count=60,
        is_smooth=True,
        tails="equal",
    ),
    Scenario("Three levels", ROWS_1000, ROWS_1000, spec_keys=LEVEL_KEYS),
    Scenario(
        "Three levels, `tails: equal`", ROWS_1000, ROWS_1000, tails="equal", spec_keys=LEVEL_KEYS
    ),
    Scenario("Exact zeros", ROWS_1000, ROWS_1000, model=simulate_exact_zeros),
    Scenario("A grid of 500 points", ROWS_1000, ROWS_1000, model=simulate_discrete_inputs),
    Scenario("4 shared rows", ROWS_1000, ROWS_1000, shared_row_count=4),
    Scenario(
        "Whole labels, R² 0.45",
        ROWS_1000,
        ROWS_1000,
        model=make_weak_model(0.45, has_integer_labels=True),
    ),
    Scenario("Zero-inflated labels", ROWS_1000, ROWS_1000, model=simulate_zero_inflated_labels),
    Scenario("R² 0.3, 100 + 1,000 rows", ROWS_100, ROWS_1000, model=make_weak_model(0.3)),
    Scenario(
        "10 like outputs, 4 + 8 runs, stated",
        GROUPS_4,
        GROUPS_8,
        correlation=0.6,
        output_count=10,
        model=simulate_identical_outputs,
        sets_demonstrate=True,
    ),
    *ARRAY_SCENARIOS,
    *VARIABLE_SIZE_SCENARIOS,
    Scenario(
        "`cover: cells`, smooth, 50 + 50 runs",
        GROUPS_50,
        GROUPS_50,
        correlation=0.3,
        cell_count=20,
        is_smooth=True,
    ),
    *build_slice_scenarios(1.5),  # that decile's coverage is about 0.75
]
FAULTY_SCENARIOS = [
    *(
        replace(
            scenario,
            name=f"Errors × 1.5, {scenario.name}",
            perturb_test_errors=lambda rng, errors: 1.5 * errors,
        )
        for scenario in UNCALIBRATED_SCENARIOS
    ),
    *build_slice_scenarios(8),
    *(
        replace(
            scenario,
            name=f"Errors × 1.5, {scenario.name}",
            perturb_test_errors=make_first_output_scaler(1.5),
        )
        for scenario in TAIL_SCENARIOS
    ),
    Scenario(
        "Three levels, only 0.68 wrong",
        ROWS_1000,
        ROWS_1000,
        perturb_test_errors=shift_central_errors,
        spec_keys=LEVEL_KEYS,
    ),
    Scenario("No better than a constant", ROWS_1000, ROWS_1000, model=simulate_uninformative_model),
    Scenario(
        "2 of 10 like outputs swapped",
        ROWS_1000,
        ROWS_1000,
        output_count=10,
        model=simulate_swapped_outputs,
    ),
    Scenario(
        "The same, 4 + 8 runs, stated",
        GROUPS_4,
        GROUPS_8,
        correlation=0.3,
        output_count=10,
        model=simulate_swapped_outputs,
        sets_demonstrate=True,
    ),
    Scenario(
        "Errors × 1.3", ROWS_1000, ROWS_1000, perturb_test_errors=make_first_output_scaler(1.3)
    ),
    Scenario(
        "Errors × 2, 50 + 50 runs",
        GROUPS_50,
        GROUPS_50,
        correlation=0.3,
        perturb_test_errors=make_first_output_scaler(2),
    ),
    Scenario(
        "Errors × 2, 50 runs + 1,000 rows",
        GROUPS_50,
        ROWS_1000,
        correlation=0.3,
        perturb_test_errors=make_first_output_scaler(2),
    ),
    *(
        replace(
            scenario,
            name=f"5% of cells × 3, {scenario.name}",
            perturb_test_errors=inflate_adjacent_cells,
        )
        for scenario in ARRAY_SCENARIOS
    ),
    *(
        replace(
            scenario,
            name=f"Errors × 1.3, {scenario.name}",
            perturb_test_errors=make_first_output_scaler(1.3),
        )
        for scenario in VARIABLE_SIZE_SCENARIOS
    ),
]
QUINTILE_KEYS = {"by": {"column": "x", "edges": [0.2, 0.4, 0.6, 0.8]}}
RETRAIN_SCENARIOS = [
    Scenario(f"Retrain, {size.row_count:,} rows{suffix}", size, ROWS_100, **options)
    for rows in (100, 300, 1_000)
    for suffix, size, options in (
        ("", TableSize(rows), {}),
        (", 5 bins", TableSize(rows), {"calibration_keys": QUINTILE_KEYS}),
        (", groups of 10, r 0.3", TableSize(rows, rows // 10), {"correlation": 0.3}),
        (", `cover: cells`", TableSize(rows), {"cell_count": 60}),
        (", `cover: whole`", TableSize(rows), {"cell_count": 60, "cover": "whole"}),
    )
]


def print_header(title, columns):
    print(f"\n| {title} | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")


def print_row(name, rates):
    print(f"| {name} | {' | '.join(f'{rate:.1%}' for rate in rates)} |", flush=True)


def print_certification_table(scenarios, spec_count):
    print_header("Certified", ["At the level", "0.1 below"])
    rates = []  # (scenarios, shortfalls, kinds of claim), of the scenarios that have every kind
    for scenario in scenarios:
        true_coverages = [scenario.required_coverage - shortfall for shortfall in (0, 0.1)]
        rates.append(
            [
                list(measure_certification_rates(scenario, true_coverage, spec_count).values())
                for true_coverage in true_coverages
            ]
        )
        print_row(scenario.name, np.mean(rates[-1], axis=1))
        if scenario.min_size:
            rates.pop()
    if rates:
        kinds = build_claims(DEFAULT_REQUIRED_COVERAGE)
        for kind, mean_rates in zip(kinds, np.mean(rates, axis=0).T, strict=True):
            print_row(f"All these, claim: {kind}", mean_rates)


def print_verdict_table(title, scenarios, spec_count):
    print_header(title, ["Fail", "Inconclusive"])
    for scenario in scenarios:
        print_row(scenario.name, measure_verdict_rates(scenario, spec_count))


def print_retrain_table(scenarios, spec_count):
    print_header("Fail `regression`", ["Equal model", "Errors × 1.3"])
    for scenario in scenarios:
        equal_rate = measure_regression_rate(scenario, 1, spec_count)
        print_row(
            scenario.name, [equal_rate, measure_regression_rate(scenario, 1.3, spec_count // 4)]
        )


# The label plan and the plots change no verdict, and would take most of the time.
@patch("pytest_conformal.coverage.lower_bound.plan_labels", lambda _: Mock(targets=()))
@patch("pytest_conformal.api.build_plots", lambda _: ())
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--specs", type=int, default=200, help="number of specs per scenario")
    parser.add_argument("--only", default="", help="run the scenarios whose name contains this")
    args = parser.parse_args()

    def select_scenarios(scenarios):
        return [scenario for scenario in scenarios if args.only in scenario.name]

    print_certification_table(
        select_scenarios(UNDERCOVERED_SCENARIOS), args.specs // TRIALS_PER_SPEC
    )
    for scenario in select_scenarios([EXTRA_LEVEL_SCENARIO]):
        spec_count = args.specs // 2
        print_row(
            scenario.name,
            [
                measure_level_certification_rate(scenario, shortfall, spec_count)
                for shortfall in (0, 0.1)
            ],
        )
    print_header("`splits: none`", ["Certified", "Certified below the level", "Bound too high"])
    for scenario in select_scenarios(SINGLE_TABLE_SCENARIOS):
        print_row(scenario.name, measure_single_table_rates(scenario, args.specs))
    print_verdict_table("Valid", select_scenarios(VALID_SCENARIOS), args.specs)
    print_verdict_table("Faulty", select_scenarios(FAULTY_SCENARIOS), args.specs // 2)
    print_retrain_table(select_scenarios(RETRAIN_SCENARIOS), args.specs)


if __name__ == "__main__":
    main()
