"""`load_record(..., uncertified=True)` opens an inconclusive record, and no other rejected one."""

import pytest

from pytest_conformal import load_record
from support import MODEL_SHA256, generate_stored_columns, raises_code


def write_record(project, rng, splits):
    """`splits` has the row count and the error scale of each split."""
    project.write_table("cal.csv", generate_stored_columns(rng, 1_000))
    for name, (row_count, scale) in splits.items():
        project.write_table(f"{name}.csv", generate_stored_columns(rng, row_count, scale=scale))
    project.write_spec(
        splits={name: {"data": f"{name}.csv", "coverage": "conservative"} for name in splits}
    )
    return project.write_record()


def test_inconclusive_record_opens_only_with_uncertified(project, rng):
    path = write_record(project, rng, {"small": (12, 1)})
    with raises_code("record-not-certified"):
        load_record(path, MODEL_SHA256)
    record = load_record(path, MODEL_SHA256, uncertified=True)
    assert record.data["verdict"] == "rejected"
    assert record.shown < 0.8
    assert record.interval("y", 0.0) == pytest.approx((-1.645, 1.645), rel=0.1)
    with raises_code("record-model-mismatch"):
        load_record(path, "cd" * 32, uncertified=True)


def test_record_with_a_failed_case_never_opens(project, rng):
    path = write_record(project, rng, {"small": (12, 1), "shifted": (500, 3)})
    assert {"inconclusive", "fail"} <= {case.verdict for case in project.certify().cases}
    with raises_code("record-not-certified"):
        load_record(path, MODEL_SHA256, uncertified=True)
