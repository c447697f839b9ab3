"""An edited record is never served, and a reformatted record behaves like the original."""

import json

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pytest_conformal import InputError, load_record
from pytest_conformal.records.store import RecordStore
from support import MODEL_SHA256, REPOSITORY, Project, raises_code

RELEASED_DIRECTORY = REPOSITORY / "tests/records"
json_values = (
    st.none()
    | st.booleans()
    | st.integers(-2, 3)
    | st.floats()
    | st.sampled_from(["", "certified", [], {}])
)


@pytest.fixture(scope="module")
def record_path(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("integrity"))
    project.write_valid_tables(row_count=150)
    calibration = {"data": "cal.csv", "by": {"column": "x", "edges": [0.5]}}
    project.write_spec(inputs=["x"], guard={"box": {"x": [0, 2]}}, calibration=calibration)
    return project.write_record()


def iter_key_paths(value, key_path=()):
    yield key_path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(min(len(value), 12)):
            yield from iter_key_paths(value[key], (*key_path, key))


def replace_value(content, key_path, value):
    parent = content = json.loads(json.dumps(content))
    for key in key_path[:-1]:
        parent = parent[key]
    parent[key_path[-1]] = value
    return content


@settings(max_examples=400, suppress_health_check=list(HealthCheck))
@given(st.data(), json_values)
def test_load_rejects_any_single_value_edit(record_path, data, value):
    content = json.loads(record_path.read_bytes())
    key_path = data.draw(st.sampled_from(list(iter_key_paths(content))[1:]))
    edited = replace_value(content, key_path, value)
    (path := record_path.with_name("edited.json")).write_text(json.dumps(edited))
    if json.dumps(edited) != json.dumps(content):
        with pytest.raises(InputError):
            load_record(path, MODEL_SHA256)


def test_checksum_ignores_layout_and_line_endings(record_path):
    text = json.dumps(json.loads(record_path.read_bytes()), indent=4, sort_keys=True)
    (path := record_path.with_name("formatted.json")).write_bytes(
        text.replace("\n", "\r\n").encode()
    )
    expected = load_record(record_path, MODEL_SHA256).interval("y", 1.0, inputs=[0.2])
    assert load_record(path, MODEL_SHA256).interval("y", 1.0, inputs=[0.2]) == expected


@pytest.mark.parametrize("indent", [None, 4])
def test_stale_predictions_are_detected_in_a_reformatted_record(project, indent):
    project.write_valid_tables(row_count=300)
    project.write_spec()
    path = project.write_record()
    path.write_text(json.dumps(json.loads(path.read_bytes()), indent=indent, sort_keys=True))
    project.write_spec(model={"sha256": "cd" * 32})
    (case,) = project.certify(reports=project.root / "reports").cases
    assert case.code == "model-stale-predictions"


@pytest.mark.parametrize("content", [b"", b'{"model_sha256": "ab', b"[]", b"\xff\xfe", b"{}"])
def test_history_skips_an_unreadable_previous_record(project, content):
    project.write_valid_tables(row_count=300)
    project.write_spec()
    project.write_record().with_name("damaged.json").write_bytes(content)
    history = RecordStore(project.root / "reports").read_history("m")
    assert [header.model_sha256 for header in history.previous_records] == [MODEL_SHA256]


def test_downgrading_to_format_1_does_not_bypass_the_checksum(record_path):
    content = json.loads(record_path.read_bytes()) | {"format": 1}
    del content["checksum"]
    (path := record_path.with_name("downgraded.json")).write_text(json.dumps(content))
    with raises_code("record-corrupt"):
        load_record(path, MODEL_SHA256)


@pytest.mark.parametrize(
    ("key_path", "value"),
    [
        (("outputs", "y", "bins", 0, "threshold"), 0.01),
        (("outputs", "y", "bins", 1, "threshold"), -1),
        (("outputs", "y", "half_width"), 9.0),
        (("outputs", "y", "transform"), "identity"),
        (("cases", 2, "verdict"), "fail"),
        (("confidence",), 0.99),
        (("guard", "box", "x", 1), 5.0),
        (("guard",), None),
        (("calibration", "by", "edges", 0), 0.1),
        (("errors", "y"), "none"),
        (("name",), "other"),
    ],
)
def test_load_rejects_an_inconsistent_format_1_record(tmp_path, key_path, value):
    content = json.loads((RELEASED_DIRECTORY / "format-1.json").read_bytes())
    (path := tmp_path / "m.json").write_text(json.dumps(replace_value(content, key_path, value)))
    with raises_code("record-corrupt"):
        load_record(path, MODEL_SHA256)


def test_record_of_a_large_masked_array_is_small(project, rng):
    for name in ("cal.npz", "test.npz"):
        predictions = rng.normal(scale=20, size=(20, 30_000))
        labels = predictions + rng.normal(size=predictions.shape)
        labels[:, 0] = np.nan
        np.savez(project.write_file(f"specs/{name}", ""), y=labels, y_pred=predictions)
    split = {"data": "test.npz", "coverage": "exchangeable", "demonstrate": 0.6}
    project.write_spec(calibration={"data": "cal.npz"}, splits={"test": split})
    path = project.write_record()
    assert path.stat().st_size < 30_000
    lower, _ = load_record(path, MODEL_SHA256).interval("y", np.zeros(30_000))
    assert np.flatnonzero(np.isnan(lower)).tolist() == [0]
