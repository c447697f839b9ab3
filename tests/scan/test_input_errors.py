"""Invalid input gives an error case with a code, a location and the offending value."""

import numpy as np
import pytest

from scan.assertions import assert_error
from support import MODEL_SHA256, generate_stored_columns, get_rejecting_cases


def test_missing_file_is_an_error(project):
    project.write_valid_tables()
    project.write_spec(calibration={"data": "call.csv"})
    assert_error(project, "file-not-found", r"m\.yaml:\d+: .*call\.csv.*'cal\.csv'")


@pytest.mark.parametrize("table", ["cal.csv", "test.csv"])
@pytest.mark.parametrize(
    ("column", "code"), [("y", "table-missing-value"), ("y_pred", "model-non-finite-prediction")]
)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_value_is_an_error(project, rng, table, column, code, value):
    project.write_valid_tables()
    project.write_spec()
    columns = generate_stored_columns(rng, 300)
    columns[column][[10, 200]] = value
    project.write_table(table, columns)
    assert_error(project, code, rf"{table}:12: {column} .*\b2 of 300")


def test_nan_prediction_is_an_error(project):
    project.write_valid_tables()
    project.write_file(
        "specs/m.py", "import numpy as np\ndef f(x): return np.where(x > 0.9, np.nan, x)"
    )
    project.write_spec(model={"python": "m.py:f"}, inputs=["x"])
    assert_error(project, "model-non-finite-prediction", r"prediction y\b")


def test_confidence_of_90_percent_requires_nine_rows(project, rng):
    project.write_valid_tables()
    project.write_spec()
    project.write_table("cal.csv", generate_stored_columns(rng, 8))
    assert_error(project, "calibration-too-small", r"\b9 rows")
    project.write_table("cal.csv", columns := generate_stored_columns(rng, 9))
    figures = project.get_cases()["exact_rank[y]"].figures
    assert (
        figures["threshold"] == figures["mapie"] == np.abs(columns["y"] - columns["y_pred"]).max()
    )


def test_guard_that_accepts_no_rows_is_an_error(project):
    project.write_valid_tables()
    project.write_spec(guard={"box": {"x": [2, 3]}})
    assert_error(project, "table-all-rows-excluded", "1,000 rows")


def test_non_positive_label_with_log_transform_is_an_error(project):
    project.write_valid_tables()
    project.write_spec(outputs={"y": {"transform": "log"}})
    assert_error(project, "table-label-not-positive", r"cal\.csv:\d+: y ")


def test_filter_value_that_matches_no_row_is_an_error(project):
    project.write_valid_tables(group_count=10)
    project.write_spec(
        calibration={"data": "cal.csv", "where": {"run": [1, 2, 70]}, "group": "run"}
    )
    assert_error(project, "table-filter-unmatched", r"\b70\b")


def test_declared_hash_that_differs_from_files_is_an_error(project):
    project.write_valid_tables()
    project.write_file("specs/weights.bin", "retrained")
    project.write_spec(model={"sha256": MODEL_SHA256, "files": ["weights.bin"]})
    assert_error(project, "model-hash-mismatch", MODEL_SHA256[:12])


@pytest.mark.parametrize(
    ("score", "column", "value", "code"),
    [
        ("normalized", "y_std", -1.0, "model-invalid-prediction"),
        ("quantile", "y_lower", np.nan, "model-non-finite-prediction"),
    ],
)
def test_invalid_prediction_component_reports_its_rows(project, rng, score, column, value, code):
    project.write_valid_tables()
    columns = generate_stored_columns(rng, 300)
    columns |= {
        "y_std": np.ones(300),
        "y_lower": columns["y_pred"] - 1,
        "y_upper": columns["y_pred"] + 1,
    }
    columns[column][[3, 7]] = value
    project.write_table("cal.csv", columns)
    project.write_spec(outputs={"y": {"score": score}})
    assert_error(project, code, rf"cal\.csv:5: {column} .*cal\.csv:9")


def test_undersized_bin_is_an_error(project):
    project.write_valid_tables()
    project.write_spec(
        calibration={"data": "cal.csv", "by": {"column": "x", "edges": [0.5, 0.999]}}
    )
    assert_error(project, "calibration-too-small", r"x >= 0\.999.*\b9 rows")


def test_category_absent_from_calibration_is_an_error(project):
    project.write_valid_tables(group_count=4)
    split = {"data": "test.csv", "group": "none", "coverage": "exchangeable"}
    project.write_spec(
        calibration={"data": "cal.csv", "by": "run", "group": "none"}, splits={"t": split}
    )
    assert_error(project, "table-unknown-category", r"test\.csv:2: run .*'1000'")


def test_new_run_guarantee_requires_nine_groups(project):
    project.write_valid_tables(group_count=8)
    project.write_spec(calibration={"data": "cal.csv", "group": "run", "guarantee": "new-run"})
    assert_error(project, "calibration-too-small", r"\b9 (runs|groups)")


def test_file_modified_during_scan_is_an_error(project):
    project.write_valid_tables()
    project.write_file(
        "specs/m.py",
        "import pathlib, time\n"
        "def f(x):\n"
        "    time.sleep(0.2)\n"
        "    pathlib.Path(__file__).with_name('weights').write_text('new')\n"
        "    return x\n",
    )
    project.write_file("specs/weights", "old")
    project.write_spec(model={"python": "m.py:f", "files": ["weights"]}, inputs=["x"])
    assert_error(project, "file-modified", "weights")


def test_unreadable_split_does_not_affect_other_splits(project):
    project.write_valid_tables()
    project.write_file("specs/bad.csv", "y,y_pred\n1,oops\n")
    splits = {n: {"data": f"{n}.csv", "coverage": "exchangeable"} for n in ("test", "bad")}
    project.write_spec(splits=splits)
    cases = project.get_cases()
    assert get_rejecting_cases(cases) == ["overlap[bad]"]
    assert cases["coverage[test-y]"].verdict == "pass"


@pytest.mark.parametrize(
    ("score", "column", "value", "metric_name", "code"),
    [
        ("normalized", "y_std", 0.0, "zero_scale_count", "model-zero-std"),
        ("quantile", "y_lower", 999.0, "crossed_quantile_count", "model-crossed-quantiles"),
    ],
)
def test_degenerate_rows_are_counted_until_threshold_is_invalid(
    project, rng, score, column, value, metric_name, code
):
    def write_tables(degenerate_count):
        for name in ("cal.csv", "test.csv"):
            columns = generate_stored_columns(rng, 1_000)
            columns |= {
                "y_std": np.ones(1_000),
                "y_lower": columns["y_pred"] - 1,
                "y_upper": columns["y_pred"] + 1,
            }
            columns[column][:degenerate_count] = value
            project.write_table(name, columns)
        return columns

    project.write_spec(outputs={"y": {"score": score}})
    columns, certificate = write_tables(7), project.certify()
    ((_, coverage),) = certificate.coverage_cases
    extras = {component: columns[f"y_{component}"] for component in ("std", "lower", "upper")}
    lower, upper = certificate.record.interval("y", columns["y_pred"], **extras)
    assert getattr(coverage, metric_name) == 7
    assert ((lower <= columns["y"]) & (columns["y"] <= upper)).sum() == coverage.covered_count
    write_tables(100)
    assert_error(project, code, "100 of 1,000")
