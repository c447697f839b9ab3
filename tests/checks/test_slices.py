import numpy as np
import pytest

from support import generate_stored_columns, get_rejecting_cases

SLICES_CASE = "slices[test-y]"


def get_sliced_cases(project, rng, slice_columns, scale=1.0, group_count=None):
    row_count = len(next(iter(slice_columns.values())))
    project.write_table("cal.csv", generate_stored_columns(rng, 2_000))
    test = generate_stored_columns(rng, row_count, scale=scale, group_count=group_count)
    project.write_table("test.csv", test | slice_columns)
    split = {"data": "test.csv", "coverage": [0.87, 1]}
    split |= {"slices": {"by": [*slice_columns], "min": 0.8}}
    split |= {"group": "run"} if group_count else {}
    project.write_spec(inputs=["x"], splits={"test": split})
    return project.get_cases()


@pytest.mark.parametrize("group_count", [None, 50])
def test_undercovered_decile_fails_despite_overall_coverage(project, rng, group_count):
    x = rng.uniform(size=5_000)
    cases = get_sliced_cases(project, rng, {"x": x}, np.where(x > 0.9, 1.7, 0.9), group_count)
    assert get_rejecting_cases(cases) == [SLICES_CASE]
    case = cases[SLICES_CASE]
    assert (case.verdict, case.code) == ("fail", "slices-too-low")
    description = case.figures["worst_slice"]["slice"]
    assert float(description.split()[2]) == pytest.approx(0.9, abs=0.02)
    assert description in case.message


def test_significant_category_is_reported_before_lower_rare_category(project, rng):
    regime = np.array(["ITG"] * 1_899 + ["TEM"] * 100 + ["KBM"])
    scale = np.select([regime == "TEM", regime == "KBM"], [3, 1e3], 0.9)
    case = get_sliced_cases(project, rng, {"regime": regime}, scale)[SLICES_CASE]
    assert case.verdict == "fail"
    assert "regime = TEM" in case.message


def test_rare_category_passes_and_is_reported_as_limitation(project, rng):
    regime = np.array(["ITG"] * 1_998 + ["KBM"] * 2)
    case = get_sliced_cases(project, rng, {"regime": regime})[SLICES_CASE]
    assert (case.verdict, case.code) == ("pass", "slices-pass")
    assert case.figures["too_small"] == ("regime = KBM",)
    assert "1 slice" in case.message
    assert "regime = KBM" in case.diagnostic.limitations[0]


def test_suggested_row_count_resolves_undersized_slices(project, rng):
    case = get_sliced_cases(project, rng, {"machine": np.arange(60) % 15})[SLICES_CASE]
    assert (case.verdict, case.code) == ("inconclusive", "slices-too-small")
    columns = {"machine": np.arange(case.figures["rows_needed"]) % 15}
    assert get_sliced_cases(project, rng, columns)[SLICES_CASE].verdict == "pass"


def test_suggested_group_count_resolves_undersized_slices(project, rng):
    case = get_sliced_cases(project, rng, {"x": rng.uniform(size=600)}, group_count=3)[SLICES_CASE]
    assert (case.verdict, case.code) == ("inconclusive", "slices-too-small")
    group_count = case.figures["runs_needed"]
    columns = {"x": rng.uniform(size=200 * group_count)}
    cases = get_sliced_cases(project, rng, columns, group_count=group_count)
    assert cases[SLICES_CASE].verdict == "pass"


def test_slicing_by_group_column_suggests_no_sample_size(project, rng):
    columns = {"run": np.arange(2_000) // 100}
    case = get_sliced_cases(project, rng, columns, group_count=20)[SLICES_CASE]
    assert (case.verdict, case.code) == ("inconclusive", "slices-single-group")
    assert (case.figures["unjudged_column"], case.figures["runs_needed"]) == ("run", None)
