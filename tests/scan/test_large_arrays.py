"""Calibration of array outputs is exact, although it discards low scores and avoids copies."""

import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from pytest_conformal import certify
from pytest_conformal.conformal.order_statistics import select_mapie_cells
from pytest_conformal.io.tables import batch
from pytest_conformal.scan import calibration_scores, sample
from support import MODEL_SHA256


def generate_table(rng, row_count, cell_count, digits=12):
    predicted = rng.normal(scale=30, size=(row_count, cell_count)).round()
    errors = (rng.normal(size=(row_count, cell_count)) * np.linspace(1, 3, cell_count)).round(
        digits
    )
    quantiles = {"y_lower": predicted - 9, "y_upper": predicted + 9}
    return {
        "part": np.arange(row_count) % 3,
        "y": predicted + errors,
        "y_pred": predicted,
    } | quantiles


def certify_tables(calibration, test, output=None, confidence=0.9, **settings):
    return certify(
        {
            "model": {"sha256": MODEL_SHA256},
            "confidence": confidence,
            "outputs": {"y": output or {}},
            "calibration": {"data": calibration, "group": "none", **settings},
            "splits": {"test": {"data": test, "coverage": "conservative"}},
        }
    )


def get_exact_rank_case(certificate):
    return next(case for case in certificate.cases if case.check == "exact_rank")


@pytest.mark.parametrize("batch_size", [1, 7, 1_000])
@pytest.mark.parametrize("percent", [50, 68, 90, 99])
@pytest.mark.parametrize(
    "scenario", ["plain", "ties", "ascending", "descending", "quantile", "filtered"]
)
def test_thresholds_equal_those_of_full_sort(monkeypatch, rng, batch_size, percent, scenario):
    monkeypatch.setattr(batch, "MAX_BATCH_ROW_COUNT", batch_size)
    calibration = generate_table(rng, 300, 30, digits=0 if scenario == "ties" else 12)
    if scenario in ("ascending", "descending"):
        errors = np.sort(abs(calibration["y"] - calibration["y_pred"]), axis=0)
        calibration["y"] = calibration["y_pred"] + errors[:: 1 if scenario == "ascending" else -1]
    expected_scores = abs(calibration["y"] - calibration["y_pred"])
    output, settings = None, {}
    if scenario == "quantile":  # these scores are negative
        expected_scores = np.maximum(
            calibration["y_lower"] - calibration["y"], calibration["y"] - calibration["y_upper"]
        )
        output = {"score": "quantile"}
    if scenario == "filtered":
        expected_scores, settings = (
            expected_scores[calibration["part"] == 1],
            {"where": {"part": [1]}},
        )
    certificate = certify_tables(
        calibration, generate_table(rng, 50, 30), output, percent / 100, **settings
    )
    rank = math.ceil((len(expected_scores) + 1) * percent / 100)
    (thresholds,) = certificate.record_data.outputs["y"].cell_thresholds
    assert thresholds.tolist() == np.sort(expected_scores, axis=0)[rank - 1].tolist()
    case = get_exact_rank_case(certificate)
    assert (case.verdict, case.figures["rows"], case.figures["rank"]) == (
        "pass",
        len(expected_scores),
        rank,
    )


def test_discarding_a_high_score_fails_exact_rank(monkeypatch, rng):
    """The fault is injected into a cell that is not cross-checked with MAPIE."""
    cell = min(set(range(30)) - set(select_mapie_cells(30)))
    original = calibration_scores.partition_columns

    def reverse_one_cell(values, indices):
        by_cell = original(values, indices)
        by_cell[cell] = by_cell[cell, ::-1].copy()
        return by_cell

    monkeypatch.setattr(calibration_scores, "partition_columns", reverse_one_cell)
    monkeypatch.setattr(batch, "MAX_BATCH_ROW_COUNT", 100)  # only a merge discards scores
    certificate = certify_tables(generate_table(rng, 300, 30), generate_table(rng, 50, 30))
    assert get_exact_rank_case(certificate).verdict == "fail"


@pytest.mark.parametrize(
    ("output", "settings"),
    [({"cover": "whole"}, {}), ({"cover": 0.9}, {}), ({}, {"by": "part"})],
    ids=["whole", "fraction", "bins"],
)
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_retained_scores_are_not_copied(output, settings):
    # A new process has no freed memory that could absorb a copy.
    command = [sys.executable, __file__, json.dumps([output, settings])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert float(subprocess.check_output(command, env=environment)) < 1.5


@pytest.mark.parametrize(("scale", "offset"), [(1e-50, 0), (1e50, 0), (1, 1e12)])
def test_rows_equal_only_in_float32_are_not_duplicates(rng, scale, offset):
    def generate_rescaled_table():
        return {
            name: offset + scale * values
            for name, values in generate_table(rng, 300, 3_000).items()
        }

    assert certify_tables(generate_rescaled_table(), generate_rescaled_table()).shown > 0.85


def read_peak_memory():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure_relative_peak_memory(output, settings):
    """Return the growth of resident memory, over the size of the calibration scores.

    tracemalloc would also count pages that are reserved but not yet written.
    """
    sample._MAX_VALUE_COUNT = 1
    rng = np.random.default_rng(0)
    calibration, test = generate_table(rng, 16_000, 1_000), generate_table(rng, 60, 1_000)
    certify_tables(generate_table(rng, 200, 4), generate_table(rng, 200, 4))  # for the imports
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    baseline = read_peak_memory()
    certificate = certify_tables(calibration, test, output, **settings)
    assert get_exact_rank_case(certificate).verdict == "pass"
    return (read_peak_memory() - baseline) / calibration["y"].nbytes


if __name__ == "__main__":
    print(measure_relative_peak_memory(*json.loads(sys.argv[1])))
