"""Outputs and inputs whose size differs from row to row: calibration, counts and verdicts."""

import math
import runpy
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
from scipy.stats import binom

from mesh_tables import COVERS, build_spec, certify_meshes, generate_meshes, get_coverage
from pytest_conformal import InputError, certify
from pytest_conformal.api import Pipeline
from pytest_conformal.checks.point_rank import evaluate_point_rank
from pytest_conformal.cli import main
from pytest_conformal.conformal.order_statistics import BinCalibration, CoverageGuarantee
from pytest_conformal.ragged_arrays import RaggedArray
from pytest_conformal.records.schema import History
from pytest_conformal.spec.loading import load_spec_from_mapping
from pytest_conformal.stats import point_rank
from support import REPOSITORY

CONFIDENCE = Fraction(9, 10)


def find_threshold_by_brute_force(rows):
    for threshold in np.unique(np.concatenate(rows)):
        fractions = (Fraction(int((row <= threshold).sum()), len(row)) for row in rows)
        if sum(fractions) >= CONFIDENCE * (len(rows) + 1):
            return threshold


def list_errors(table):
    return [abs(label - center) for label, center in zip(table["u"], table["u_pred"], strict=True)]


def list_codes(certificate):
    return [case.code for case in certificate.cases if case.verdict not in ("pass", "measured")]


@pytest.mark.parametrize("seed", range(12))
def test_point_threshold_equals_brute_force(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    if seed % 3 == 0:  # the pivots then miss the threshold
        monkeypatch.setattr(point_rank, "_PIVOT_MARGIN", -0.05)
    sizes = rng.integers(1, 12, rng.choice([9, 19, 40]))
    scores = RaggedArray(rng.exponential(size=sizes.sum()).round(rng.choice([0, 1, 9])), sizes)
    expected = find_threshold_by_brute_force(scores.to_rows())
    assert point_rank.compute_point_threshold(scores, CONFIDENCE) == expected


@pytest.mark.parametrize(("threshold", "verdict"), [(33, "fail"), (34, "pass"), (35, "fail")])
def test_exact_rank_accepts_only_the_lowest_sufficient_threshold(threshold, verdict):
    scores = RaggedArray(np.arange(38.0) - 1, np.full(19, 2))
    arrays = np.zeros((19, 1)), slice(None), None, np.array([18]), np.array([threshold])
    calibration = BinCalibration(*arrays, CoverageGuarantee(CONFIDENCE), point_scores=scores)
    assert evaluate_point_rank(calibration, "u").verdict == verdict


@pytest.mark.parametrize("cover", COVERS)
def test_threshold_weights_samples_equally(cover):
    calibration = generate_meshes(1, 60)
    errors = list_errors(calibration)
    if cover == "cells":
        expected = find_threshold_by_brute_force(errors)
    else:
        fraction = Fraction(1 if cover == "whole" else str(cover))
        expected = sorted(np.sort(row)[math.ceil(fraction * len(row)) - 1] for row in errors)[54]
    certificate = certify(build_spec(calibration, generate_meshes(2), cover=cover))
    assert certificate.record_data.outputs["u"].threshold == expected


@pytest.mark.parametrize("cover", COVERS)
def test_results_do_not_depend_on_batches_or_row_order(cover, monkeypatch):
    tables = generate_meshes(1), generate_meshes(2)
    expected = get_coverage(certify(build_spec(*tables, cover=cover)))
    monkeypatch.setattr("pytest_conformal.io.tables.ragged_columns.MAX_BATCH_VALUE_COUNT", 500)
    reversed_tables = ({name: values[::-1] for name, values in table.items()} for table in tables)
    actual = get_coverage(certify(build_spec(*reversed_tables, cover=cover)))
    for name in ("covered_count", "coverage_lower_bound", "tested_coverage", "interval_score"):
        assert getattr(actual, name) == pytest.approx(getattr(expected, name))


def test_points_of_one_sample_are_not_independent_evidence():
    tables = (generate_meshes(seed, 12, sizes=(500, 900)) for seed in (1, 2))
    assert list_codes(certify(build_spec(*tables))) == ["coverage-inconclusive"]


@pytest.mark.parametrize("cover", COVERS)
def test_larger_test_errors_fail(cover):
    certificate = certify(build_spec(generate_meshes(1), generate_meshes(2, noise=2), cover=cover))
    assert list_codes(certificate) == ["coverage-too-low"]


@pytest.mark.parametrize("cover", COVERS)
def test_default_slices_find_missed_large_samples(cover):
    def generate_table(seed):
        table = generate_meshes(seed, 1_000, sizes=(10, 110))
        pairs = zip(table["u"], table["u_pred"], strict=True)
        return table | {"u": [p + (u - p) * (9 if len(u) >= 100 else 1) for u, p in pairs]}

    certificate = certify(build_spec(generate_table(1), generate_table(2), cover=cover))
    assert list_codes(certificate) == ["coverage-slice-too-low"]
    assert get_coverage(certificate).worst_slice.column in ("size of u", "size of x")


def test_learned_scale_follows_a_point_input():
    _, certificate = certify_meshes(score="learned")
    x = np.array([0.05, 0.95])
    lower, upper = certificate.record.interval(
        "u", [x * 0 + 5], inputs={"x": [x], "a": [1.5]}, extrapolate=True
    )
    widths = upper[0] - lower[0]
    assert widths[1] / widths[0] == pytest.approx((0.2 + 0.95) / (0.2 + 0.05), rel=0.25)


def test_learned_scale_covers_whole_samples_of_every_size():
    def generate_table(seed):
        rng = np.random.default_rng(seed)
        centers = [rng.normal(0, 9, size) for size in np.geomspace(3, 1_000, 1_500).astype(int)]
        rows = [centers[index] for index in rng.permutation(len(centers))]
        return {"u": [row + rng.laplace(size=len(row)) for row in rows], "u_pred": rows}

    worst_coverages = {}
    for score in ("absolute", "learned"):
        spec = build_spec(generate_table(1), generate_table(2), cover="whole", score=score)
        del spec["inputs"]
        worst_coverages[score] = get_coverage(certify(spec)).worst_slice.coverage
    assert worst_coverages["absolute"] < 0.7 < 0.78 < worst_coverages["learned"]


@pytest.mark.parametrize("cover", COVERS)
def test_zero_padding_is_not_counted(cover):
    def pad_with_zeros(table):
        return table | {n: [np.pad(r, (0, 80 - len(r))) for r in table[n]] for n in ("u", "u_pred")}

    tables = generate_meshes(1), generate_meshes(2)
    expected, actual = (
        get_coverage(certify(build_spec(*pair, cover=cover) | {"domain": "none"}))
        for pair in (tables, map(pad_with_zeros, tables))
    )
    assert (actual.covered_count, actual.total_count) == (
        expected.covered_count,
        expected.total_count,
    )


@pytest.mark.parametrize(
    ("cover", "guarantee", "score"),
    [
        ("cells", "marginal", "learned"),
        ("whole", "marginal", "absolute"),
        (0.9, "new-run", "absolute"),
    ],
)
def test_groups_are_the_unit_of_evidence(cover, guarantee, score):
    tables = (
        generate_meshes(seed, 600) | {"run": np.arange(600) // 3 + 999 * seed} for seed in (1, 2)
    )
    spec = build_spec(*tables, cover=cover, score=score)
    spec["calibration"] |= {"group": "run", "guarantee": guarantee}
    spec["splits"]["test"]["group"] = "run"
    certificate = certify(spec)
    metrics = get_coverage(certificate)
    assert (certificate.verdict, metrics.group_count) == ("certified", 200)
    assert np.mean(list(metrics.group_coverage.values())) == pytest.approx(
        metrics.coverage, abs=0.02
    )


def test_pac_guarantee_ranks_whole_samples():
    spec = build_spec(generate_meshes(1), generate_meshes(2), cover="whole")
    spec["calibration"]["guarantee"] = {"probability": 0.9}
    assert certify(spec).record_data.outputs["u"].rank == binom.ppf(0.9, 300, 0.9) + 1


@pytest.mark.parametrize("digit_count", [15, 6])
def test_copy_of_the_calibration_table_is_an_overlap(digit_count):
    table = generate_meshes(1)
    copy = {name: [np.round(row, digit_count) for row in rows] for name, rows in table.items()}
    cases = certify(build_spec(table, copy)).cases
    assert "fail" in [case.verdict for case in cases if case.check == "overlap"]


@pytest.mark.parametrize(("noise", "verdict"), [(1, "pass"), (1.3, "fail")])
@pytest.mark.parametrize("cover", COVERS)
def test_regression_detects_wider_intervals(cover, noise, verdict):
    history = History(approved=certify_meshes(cover=cover)[1].record_data)
    spec = build_spec(*(generate_meshes(seed, 500, noise=noise) for seed in (3, 4)), cover=cover)
    source = load_spec_from_mapping(spec | {"model": {"sha256": "cd" * 32}})
    cases = Pipeline(source, history, "spec").run().cases
    assert [c.verdict for c in cases if c.check == "regression" and c.output] == [verdict]


@pytest.mark.parametrize("command", ["select", "monitor", "drift"])
def test_commands_refuse_variable_size(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(REPOSITORY / "docs/examples/rod_meshes.py", run_name="__main__")
    options = ["--output", "selected.parquet"] if command == "select" else []
    assert main([command, "rod.yaml", "test.parquet", *options]) != 0
    assert f"`{command}` does not support `variable_size`" in capsys.readouterr().err


def test_memory_follows_the_number_of_points():
    def generate_table(seed):
        table = generate_meshes(seed, 2_000, sizes=(5, 15))
        large = generate_meshes(seed + 9, 1, sizes=(200_000, 200_001))
        return {name: [*table[name], *large[name]] for name in table}

    spec = build_spec(generate_table(1), generate_table(2))
    certify_meshes()  # so that imports are not measured
    tracemalloc.start()
    metrics = get_coverage(certify(spec))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert metrics.total_count > 200_000
    assert peak_bytes < 50e6  # one padded column would take 3.2e9


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("joint", True),
        ("guard", {"box": {"a": [0, 9]}}),
        ("domain", {"a": [0, 9], "x": [0, 1]}),
        ("splits", "none"),
        ("calibration", "none"),
        ("model", {"onnx": "model.onnx"}),
        ("calibration.by", {"column": "a", "edges": [1.5]}),
        ("calibration.toward", {"data": "states.csv"}),
        ("calibration.guarantee", {"probability": 0.9}),
        ("calibration.where", {"x": {"min": 0}}),
        ("splits.test.slices", {"by": "a", "min": 0.8}),
        ("outputs.u.by", {"prediction": [5]}),
        ("outputs.u.tails", "equal"),
        ("outputs.u.score", "quantile"),
        ("inputs.x.missing", "allow"),
    ],
)
def test_unsupported_combination_names_both_keys(key, value):
    section = spec = build_spec(generate_meshes(1, 20), generate_meshes(2, 20))
    *parents, name = key.split(".")
    for parent in parents:
        section = section[parent]
    section[name] = value
    with pytest.raises(InputError) as caught:
        certify(spec)
    assert caught.value.code == "spec-conflicting-keys"
    assert (f"`{key}: none`" if value == "none" else f"`{key}") in str(caught.value)
    assert "outputs.u.variable_size" in str(caught.value)
