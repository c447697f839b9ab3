"""Golden test: each reference spec reproduces the numbers of its approved record."""

import json

import pytest

from comparison import find_differences
from pytest_conformal import certify
from support import REPOSITORY

APPROVED_PATHS = sorted((REPOSITORY / "reports/approved").glob("*.json"))
COUNT_KEYS = ("covered", "total", "lower_bound", "band", "rank", "threshold")
OUTPUT_KEYS = ("rank", "threshold", "half_width", "mean_half_width", "shown", "bins")


def select_numbers(record):
    cases = [case for case in record["cases"] if case["check"] != "regression"]
    return {
        "verdict": record["verdict"],
        "outputs": {n: {k: o[k] for k in OUTPUT_KEYS} for n, o in record["outputs"].items()},
        "cases": {
            case["id"].partition("::")[2]: [case["verdict"], *map(case["figures"].get, COUNT_KEYS)]
            for case in cases
        },
    }


@pytest.mark.parametrize("path", APPROVED_PATHS, ids=lambda path: path.stem)
def test_reference_spec_reproduces_approved_numbers(path):
    certificate = certify(REPOSITORY / "specs" / f"{path.stem}.yaml")
    actual = select_numbers(json.loads(certificate.serialized_record.text))
    expected = select_numbers(json.loads(path.read_bytes()))
    # The networks run in float32, whose rounding depends on the processor.
    assert list(find_differences(actual, expected, 1e-3)) == []
