import numpy as np
import pytest
from scipy.signal import lfilter

from pytest_conformal.checks import independence
from support import generate_stored_columns, get_rejecting_cases

COVERAGE_CASE = "coverage[test-y]"
UNDECLARED_GROUP_CODE = "table-undeclared-group"


def write_spec(project, **table_keys):
    split = {"data": "test.csv", "coverage": "exchangeable"}
    project.write_spec(
        calibration={"data": "cal.csv"} | table_keys, splits={"test": split | table_keys}
    )


def test_column_named_like_group_ids_must_be_declared(project):
    project.write_valid_tables(2_000, group_count=100)
    write_spec(project)
    error = project.get_error()
    assert error.code == UNDECLARED_GROUP_CODE
    assert "`group: run`" in error.message
    assert "`group: none`" in error.message
    for group in ("run", "none"):
        write_spec(project, group=group)
        assert not get_rejecting_cases(project.get_cases())


def test_group_column_of_another_table_must_be_declared(project, rng):
    for filename, first_group in (("cal.csv", 0), ("test.csv", 100)):
        table = generate_stored_columns(rng, 500, group_count=50, first_group=first_group)
        table["campaign"] = table.pop("run")
        project.write_table(filename, table)
    project.write_spec(calibration={"data": "cal.csv", "group": "campaign"})
    error = project.get_error()
    assert error.code == UNDECLARED_GROUP_CODE
    assert "`group: campaign`" in error.message


def test_duplicate_rows_do_not_satisfy_pac_guarantee(project, rng):
    project.write_valid_tables()
    table = generate_stored_columns(rng, 20)
    project.write_table("cal.csv", {name: np.tile(values, 4) for name, values in table.items()})
    project.write_spec(calibration={"data": "cal.csv", "guarantee": {"probability": 0.95}})
    error = project.get_error()
    assert error.code == "calibration-duplicates"
    assert " 4 times" in error.message


@pytest.mark.parametrize(("split_count", "expected_alpha"), [(1, 1e-4), (49, 2e-5)])
def test_significance_level_is_shared_among_many_tables(
    project, monkeypatch, split_count, expected_alpha
):
    alphas, run_test = [], independence.run_serial_correlation_test
    monkeypatch.setattr(
        independence,
        "run_serial_correlation_test",
        lambda scores, alpha: alphas.append(alpha) or run_test(scores, alpha),
    )
    project.write_valid_tables(200)
    split = {"data": "test.csv", "coverage": "exchangeable"}
    project.write_spec(splits={f"s{index}": dict(split) for index in range(split_count)})
    project.certify()
    assert alphas == pytest.approx([expected_alpha] * (split_count + 1))


def test_autocorrelated_residuals_fail_unless_group_is_set(project, rng):
    project.write_valid_tables()
    table = generate_stored_columns(rng, 1_000)
    errors = lfilter([np.sqrt(1 - 0.9**2)], [1, -0.9], rng.normal(size=1_000))
    project.write_table("test.csv", table | {"y": table["y_pred"] + errors})
    write_spec(project)
    cases = project.get_cases()
    assert cases["independence"].verdict == "pass"
    case = cases["independence[test]"]
    assert (case.verdict, case.code) == ("fail", "independence-autocorrelated")
    assert "`group: COLUMN`" in case.message
    write_spec(project, group="none")
    assert "independence[test]" not in project.get_cases()


@pytest.mark.parametrize("filename", ["cal.csv", "test.csv"])
@pytest.mark.parametrize("table_keys", [{}, {"group": "none"}])
def test_duplicated_table_is_counted_once(project, rng, filename, table_keys):
    project.write_valid_tables()
    write_spec(project, **table_keys)
    table, figures = generate_stored_columns(rng, 99), []
    for row_indices in (np.arange(99), rng.permutation(40 * 99) % 99):
        project.write_table(filename, {name: values[row_indices] for name, values in table.items()})
        figures.append(project.get_cases()[COVERAGE_CASE].figures)
    assert figures[1]["lower_bound"] == pytest.approx(figures[0]["lower_bound"])
    assert figures[1]["band"] == pytest.approx(figures[0]["band"])


def test_groups_duplicated_under_new_ids_are_counted_once(project, rng):
    project.write_valid_tables(group_count=50)
    write_spec(project, group="run")
    table = generate_stored_columns(rng, 200, group_count=5, first_group=100)
    project.write_table("test.csv", table)
    expected_bound = project.get_cases()[COVERAGE_CASE].figures["lower_bound"]
    table = {name: np.tile(values, 20) for name, values in table.items()}
    project.write_table("test.csv", table | {"run": 100 + np.arange(4_000) // 40})
    case = project.get_cases()[COVERAGE_CASE]
    assert case.verdict == "inconclusive"
    assert case.figures["lower_bound"] == pytest.approx(expected_bound)


def test_duplicates_are_detected_in_table_larger_than_sample(project, rng):
    project.write_valid_tables()
    table, row_indices = generate_stored_columns(rng, 250_000), rng.permutation(500_000) % 250_000
    table["y"] = table["y"].round()
    columns = {name: values[row_indices] for name, values in table.items()}
    np.savez(project.root / "specs/test.npz", **columns)
    project.write_spec(inputs=["x"], splits={"test": {"data": "test.npz", "coverage": [0.5, 1]}})
    assert project.get_cases()["independence[test]"].figures["copies"] == 2


@pytest.mark.parametrize("grid_size", [None, 40, 700])
def test_exact_zeros_and_grid_points_are_not_duplicates(project, rng, grid_size):
    for filename in ("cal.csv", "test.csv"):
        x = (
            rng.integers(grid_size, size=2_000) / grid_size
            if grid_size
            else rng.uniform(size=2_000)
        )
        x = np.maximum(x - 0.4, 0)
        project.write_table(filename, {"x": x, "y": x + 0.1 * x * np.sin(999 * x), "y_pred": x})
    # The error is a function of x, so that rows repeat. Some values of x are thus never covered.
    split = {"data": "test.csv", "coverage": "exchangeable", "slices": "none"}
    project.write_spec(inputs=["x"], splits={"test": split})
    cases = project.get_cases()
    assert not get_rejecting_cases(cases)
    assert cases["independence[test]"].figures["copies"] == 1


def test_group_column_is_detected_below_tabular_preamble(project, rng):
    project.write_valid_tables()
    project.write_spec()
    path = project.write_table("test.csv", generate_stored_columns(rng, 300, group_count=10))
    preamble = "kind,a,b,c,d,e\nlimits,1,2,3,4,5\n"
    path.write_text(preamble + path.read_text())
    error = project.get_error()
    assert error.code == UNDECLARED_GROUP_CODE
    assert "'run'" in error.message
