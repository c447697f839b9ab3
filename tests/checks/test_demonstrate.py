import numpy as np
import pytest

from support import generate_stored_columns


def get_demonstrate_case(project, rng, required_coverage, row_count, group_count=None, scale=1.0):
    project.write_table("cal.csv", generate_stored_columns(np.random.default_rng(1), 5_000))
    test = generate_stored_columns(rng, row_count, scale=scale, group_count=group_count)
    project.write_table("test.csv", test)
    split = {"data": "test.csv", "coverage": [0, 1], "demonstrate": required_coverage}
    project.write_spec(splits={"test": split | ({"group": "run"} if group_count else {})})
    return project.get_cases()["demonstrate[test-y]"]


def assert_no_sample_size_is_suggested(case):
    sizes = [value for key, value in case.figures.items() if key.endswith("_needed")]
    assert sizes == [None] * 5
    assert "`demonstrate`" in case.diagnostic.hint


@pytest.mark.parametrize(("row_count", "verdict"), [(28, "inconclusive"), (29, "pass")])
def test_lower_bound_of_0_9_requires_29_covered_rows(project, rng, row_count, verdict):
    case = get_demonstrate_case(project, rng, 0.9, row_count, scale=0.01)
    assert (case.verdict, case.code) == (verdict, f"demonstrate-{verdict}")


def test_eight_fully_covered_groups_are_inconclusive_at_any_row_count(project, rng):
    case = get_demonstrate_case(project, rng, 0.8, 8_000, group_count=8, scale=0.01)
    assert case.verdict == "inconclusive"
    assert 0.68 <= case.figures["lower_bound"] < 0.69
    assert f"{case.figures['lower_bound']:.3f}" in case.message
    assert case.figures["method"] == "Gaffke bound"
    assert "per group" in case.message
    assert case.figures["runs_needed"] >= 14
    for group_count, verdict in ((14, "pass"), (13, "inconclusive")):
        case = get_demonstrate_case(project, rng, 0.8, 1_400, group_count, 0.01)
        assert case.verdict == verdict


def test_suggested_row_count_reaches_required_coverage(project, rng):
    case = get_demonstrate_case(project, rng, 0.85, 40, scale=np.repeat([0.01, 1e6], [36, 4]))
    assert case.verdict == "inconclusive"
    row_count = case.figures["rows_needed"]
    verdicts = [get_demonstrate_case(project, rng, 0.85, row_count).verdict for _ in range(20)]
    assert verdicts.count("pass") >= 15


@pytest.mark.parametrize("group_count", [None, 40])
def test_coverage_significantly_below_required_fails(project, rng, group_count):
    case = get_demonstrate_case(project, rng, 0.87, 1_000, group_count, scale=1.5)
    assert (case.verdict, case.code) == ("fail", "demonstrate-below-required")
    assert_no_sample_size_is_suggested(case)


def test_shifted_coverage_slightly_below_required_suggests_no_sample_size(project, rng):
    case = get_demonstrate_case(project, rng, 0.8, 100, scale=np.repeat([0.01, 1e6], [79, 21]))
    assert case.verdict == "inconclusive"
    assert_no_sample_size_is_suggested(case)


@pytest.mark.parametrize(
    ("split_keys", "required_coverage"),
    [({"demonstrate": 0.7}, 0.7), ({"slices": {"by": "x", "min": 0.75}}, 0.75)],
)
@pytest.mark.parametrize(
    ("scale", "verdict", "code"),
    [(1, "pass", "coverage-pass"), (3, "fail", "coverage-below-required")],
)
def test_measured_split_with_required_coverage_is_tested(
    project, rng, split_keys, required_coverage, scale, verdict, code
):
    project.write_valid_tables()
    project.write_table("test.csv", generate_stored_columns(rng, 1_000, scale=scale))
    project.write_spec(splits={"test": {"data": "test.csv", "coverage": "measured"} | split_keys})
    case = project.get_cases()["coverage[test-y]"]
    assert (case.verdict, case.code, case.figures["level"]) == (verdict, code, required_coverage)


def test_demonstrate_skips_output_that_is_individually_measured(project):
    project.write_valid_tables(outputs=("a", "b"))
    split = {"data": "test.csv", "coverage": {"a": "exchangeable", "b": "measured"}}
    project.write_spec(outputs=["a", "b"], splits={"test": split | {"demonstrate": 0.7}})
    cases = project.get_cases()
    assert cases["coverage[test-b]"].verdict == "measured"
    assert cases["coverage[test-b]"].code == "coverage-measured"
    assert [name for name in cases if "demonstrate" in name] == ["demonstrate[test-a]"]
