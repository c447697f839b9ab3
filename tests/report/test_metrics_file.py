"""The `metrics.json` that every session writes for experiment trackers."""

import json
import posixpath
import re

from hypothesis import example, given
from hypothesis import strategies as st

from pytest_conformal.publishing import invalidate_results
from pytest_conformal.records.results import GateSession
from pytest_conformal.records.store import RecordStore
from pytest_conformal.records.tracker_metrics import format_metric_name, serialize_metrics


def test_file_has_certificate_metrics_and_is_removed_when_a_session_starts(project):
    project.write_valid_tables()
    project.write_spec()
    path = project.root / "reports/metrics.json"
    certificate = project.certify(reports=path.parent)
    expected = {f"m/{key}": value for key, value in certificate.metrics.items()}
    assert json.loads(path.read_bytes()) == expected
    assert expected["m/certified"] == 1
    invalidate_results(RecordStore(path.parent), "Interrupted.")
    assert not path.exists()


def test_error_or_failed_gate_test_is_not_certified(scenarios):
    session = GateSession([scenarios["valid"], scenarios["unreadable"]], {"test_rank": "fail"})
    metrics = json.loads(serialize_metrics(session))
    assert metrics["valid/certified"] == metrics["unreadable/certified"] == 0


@given(st.text("a./ <é\n:", min_size=1))
@example("m/" + "y" * 300)
@example("../m//T(r)/./coverage/")
def test_name_meets_mlflow_rules_and_stays_distinct(name):
    actual = format_metric_name(name)
    assert re.fullmatch(r"[/\w. -]{1,250}", actual)
    assert posixpath.normpath(actual) == actual
    assert not actual.startswith((".", "/"))
    assert format_metric_name(f"{name}<") != format_metric_name(f"{name}>")
