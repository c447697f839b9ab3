"""The files format-* were written by released versions. Never regenerate them."""

import json

import numpy as np
import pytest

from comparison import find_differences
from pytest_conformal import load_record
from pytest_conformal.records.codec import unpack_arrays
from pytest_conformal.records.files import get_sidecar_path, read_record, serialize_record
from support import MODEL_SHA256, REPOSITORY

RELEASED_DIRECTORY = REPOSITORY / "tests/records"
APPROVED_PATHS = sorted((REPOSITORY / "reports/approved").glob("*.json"))


def test_format_1_record_serves_its_stored_thresholds():
    path = RELEASED_DIRECTORY / "format-1.json"
    record = load_record(path, MODEL_SHA256)
    assert record.data == json.loads(path.read_bytes())
    bounds = record.interval("y", 1.0, std=0.5, inputs={"x": [0.2, 0.7, 0.95]})
    thresholds = [entry["threshold"] for entry in record.data["outputs"]["y"]["bins"]]
    margins = 0.5 * np.array([*thresholds, np.nan])
    np.testing.assert_allclose(bounds, np.exp([-margins, margins]))


def test_format_2_record_serves_the_released_bounds():
    path = RELEASED_DIRECTORY / "format-2.json"
    record = load_record(path, MODEL_SHA256)
    assert record.data == json.loads(path.read_bytes())
    golden = json.loads(path.with_name("format-2-served.json").read_bytes())
    for name, bounds in record.intervals(golden["predictions"], inputs=golden["inputs"]).items():
        np.testing.assert_allclose(bounds, np.array(golden["ends"][name], dtype=float), rtol=1e-9)


def test_format_3_record_serves_the_released_bounds():
    golden = json.loads((RELEASED_DIRECTORY / "format-3-served.json").read_bytes())
    record = load_record(RELEASED_DIRECTORY / "format-3.json", golden["model"])
    for level, expected in golden["bounds"].items():
        for name, bounds in record.intervals(
            golden["predictions"], confidence=float(level)
        ).items():
            np.testing.assert_allclose(bounds, np.array(expected[name], dtype=float), rtol=1e-9)


@pytest.mark.parametrize(
    "path", [RELEASED_DIRECTORY / "format-2.json", *APPROVED_PATHS], ids=lambda path: path.stem
)
def test_stored_record_round_trips(path):
    decoded = read_record(path)
    serialized = serialize_record(decoded.data)
    differences = find_differences(json.loads(serialized.text), decoded.content, 0)
    # A later format may add an empty key, which changes the checksum. Nothing else may differ.
    changes = {tuple(map(repr, values)) for key, *values in differences if key != "/checksum"}
    assert changes <= {("None", "'absent'")}
    sidecar_path = get_sidecar_path(path, decoded.content)
    assert (serialized.arrays is not None) == sidecar_path.exists()
    if serialized.arrays:
        # The keys are digests of dtype, shape and values.
        expected_digests = unpack_arrays(sidecar_path.read_bytes()).keys()
        assert unpack_arrays(serialized.arrays).keys() == expected_digests


def test_joint_format_1_baseline_needs_no_new_approval(project):
    """The first release wrote it from these same rows, but selected other fit rows."""
    split = {"data": "test.csv", "coverage": "exchangeable", "demonstrate": 0.6}
    keys = {"outputs": ["y", "z"], "joint": True, "splits": {"test": split}}
    project.write_spec(**keys)
    for scale, expected_verdict in ((1, "pass"), (3, "fail")):
        project.write_valid_tables(row_count=120, outputs="yz", scale=scale)
        cases = project.get_cases(approved=RELEASED_DIRECTORY / "format-1-joint.json")
        assert {cases[f"regression[{name}]"].verdict for name in "yz"} == {expected_verdict}


@pytest.mark.parametrize("filename", ["format-1.json", "format-1-joint.json"])
def test_format_1_migration_derives_mean_half_widths(filename):
    """The median alone would hide wider intervals on fewer than half of the rows."""
    for output in load_record(RELEASED_DIRECTORY / filename, MODEL_SHA256).parsed.outputs.values():
        if output.score == "absolute":
            half_widths = [entry.half_width for entry in output.bins or [output]]
            assert min(half_widths) <= output.mean_half_width <= max(half_widths)
