import numpy as np
import pytest

from support import REPOSITORY, generate_stored_columns, get_rejecting_cases, raises_code

COVERAGE_CASE = "coverage[test-y]"


def generate_exact_coverage(rng, row_count, covered_count, outputs=("y",)):
    """Exactly `covered_count` errors are at most 1, the half-width of such a calibration table."""
    columns = generate_stored_columns(rng, row_count, outputs)
    for name in outputs:
        errors = rng.uniform(size=row_count) + (np.arange(row_count) >= covered_count)
        errors[1:] = rng.permutation(errors[1:])
        columns[name] = columns[f"{name}_pred"] + errors
        columns[name][0], columns[f"{name}_pred"][0] = (
            (1.0, 0.0) if covered_count > 0.9 * row_count else (0, 0)
        )
    return columns


def write_spec(project, group_counts=(None, None), claim="exchangeable", **calibration_keys):
    calibration, test = (
        {"data": filename} | ({"group": "run"} if group_count else {})
        for filename, group_count in zip(("cal.csv", "test.csv"), group_counts, strict=True)
    )
    project.write_spec(
        calibration=calibration | calibration_keys, splits={"test": test | {"coverage": claim}}
    )


def get_coverage_case(
    project, rng, calibration_size, test_size, correlation=0.0, scale=1.0, claim="exchangeable"
):
    """Each size is (row_count, group_count)."""
    for filename, (row_count, group_count), first_group, table_scale in (
        ("cal.csv", calibration_size, 0, 1),
        ("test.csv", test_size, 999, scale),
    ):
        table_correlation = correlation if group_count else 0.0
        columns = generate_stored_columns(
            rng, row_count, ("y",), table_scale, group_count, table_correlation, first_group
        )
        project.write_table(filename, columns)
    write_spec(project, (calibration_size[1], test_size[1]), claim)
    return project.get_cases()[COVERAGE_CASE]


def test_bonferroni_correction_over_12_cases_accepts_0_887(project, rng):
    outputs = ["y", *"abcdefghijk"]
    project.write_table("cal.csv", generate_exact_coverage(rng, 10_000, 9_001, outputs))
    project.write_table("test.csv", generate_exact_coverage(rng, 10_000, 8_870, outputs))
    project.write_spec(outputs=outputs)
    cases = project.get_cases()
    assert not get_rejecting_cases(cases)
    case = cases[COVERAGE_CASE]
    assert case.code == "coverage-pass"
    assert case.figures["band"] == pytest.approx([0.885, 0.914], abs=6e-4)
    assert all(value in case.message for value in ("0.887", "0.006", "0.893 to 0.907"))
    project.write_spec()
    assert get_rejecting_cases(project.get_cases()) == [COVERAGE_CASE]


@pytest.mark.parametrize(
    ("covered_count", "verdict", "code"),
    [
        (849, "fail", "coverage-too-low"),
        (850, "pass", "coverage-pass"),
        (880, "pass", "coverage-pass"),
        (881, "fail", "coverage-too-high"),
    ],
)
def test_fixed_band_is_a_closed_interval(project, rng, covered_count, verdict, code):
    project.write_table("cal.csv", generate_exact_coverage(rng, 1_000, 901))
    project.write_table("test.csv", generate_exact_coverage(rng, 1_000, covered_count))
    write_spec(project, claim=[0.85, 0.88])
    case = project.get_cases()[COVERAGE_CASE]
    assert (case.verdict, case.code) == (verdict, code)


@pytest.mark.parametrize("group_counts", [(None, None), (50, 50), (None, 50), (50, None)])
@pytest.mark.parametrize("step", [0.5, 2.0, 20.0])
def test_overcoverage_from_tied_scores_passes(project, rng, group_counts, step):
    for filename, group_count, first_group in zip(
        ("cal.csv", "test.csv"), group_counts, (0, 99), strict=True
    ):
        table = generate_stored_columns(
            rng, 4_000, group_count=group_count, first_group=first_group
        )
        table["y_pred"] = table["y_pred"].round()
        table["y"] = table["y_pred"] + step * np.round(rng.normal(size=4_000) / step)
        project.write_table(filename, table)
    write_spec(project, group_counts)
    case = project.get_cases()[COVERAGE_CASE]
    assert case.verdict == "pass"
    assert case.figures["coverage"] > 0.905


@pytest.mark.parametrize(
    ("group_counts", "method"),
    [
        ((None, None), "on independent rows"),
        ((80, 80), "permutation"),
        ((200, 1_000), "one row per"),
        ((None, 400), "one row per"),
        ((400, None), "one row per"),
    ],
)
def test_each_method_is_reported_and_rejects_on_both_sides(project, rng, group_counts, method):
    sizes = [(4_000, group_count) for group_count in group_counts]
    valid_case = get_coverage_case(project, rng, *sizes, 0.2)
    assert valid_case.verdict == "pass"
    assert method in valid_case.figures["method"]
    for scale, code in ((2, "coverage-too-low"), (0.5, "coverage-too-high")):
        case = get_coverage_case(project, rng, *sizes, 0.2, scale)
        assert (case.verdict, case.code) == ("fail", code)
        ratio = case.figures["width_ratio"]
        assert ratio == pytest.approx(1 / scale, rel=0.15)
        assert f"{max(ratio, 1 / ratio):.2f}" in case.message
        assert ("narrow" if scale > 1 else "wide") in case.message
    assert get_coverage_case(project, rng, *sizes, 0.2, 0.5, "conservative").verdict == "pass"


def test_failure_reports_shifted_input(project, rng):
    project.write_table("cal.csv", generate_stored_columns(rng, 1_000))
    test = generate_stored_columns(rng, 1_000, scale=2) | {"x": rng.uniform(1, 2, 1_000)}
    project.write_table("test.csv", test)
    project.write_spec(inputs=["x"], domain="none")
    case = project.get_cases()[COVERAGE_CASE]
    assert case.figures["width_ratio"] == pytest.approx(0.5, abs=0.05)
    (shift,) = case.figures["shifted_inputs"]
    assert shift["input"] == "x"
    assert shift["split"] == pytest.approx([1.25, 1.5, 1.75], abs=0.05)
    assert f"{shift['split'][0]:.3g} to {shift['split'][2]:.3g}" in case.message


def test_opposite_deviations_in_two_bins_do_not_cancel(project, rng):
    project.write_table("cal.csv", generate_stored_columns(rng, 4_000))
    x = rng.uniform(size=4_000)
    test = generate_stored_columns(rng, 4_000, scale=np.where(x < 0.5, 1.25, 0.7))
    project.write_table("test.csv", test | {"x": x})
    write_spec(project, by={"column": "x", "edges": [0.5]})
    case = project.get_cases()[COVERAGE_CASE]
    assert (case.verdict, case.code) == ("fail", "coverage-bin-outside-region")
    assert "x < 0.5" in case.message


@pytest.mark.parametrize(
    ("calibration_size", "test_size"),
    [
        ((500, None), (4, None)),
        ((10, None), (4, None)),
        ((100, 2), (150, 3)),
        ((500, None), (100, 2)),
        ((50, 1), (6, None)),
    ],
)
def test_suggested_sample_size_resolves_inconclusive_case(
    project, rng, calibration_size, test_size
):
    case = get_coverage_case(project, rng, calibration_size, test_size, 0.3)
    assert (case.verdict, case.code) == ("inconclusive", "coverage-inconclusive")
    suggested_sizes = []
    for prefix, (row_count, group_count) in (("calibration_", calibration_size), ("", test_size)):
        suggestion = case.figures[f"{prefix}{'runs' if group_count else 'rows'}_needed"]
        assert not suggestion or f"{suggestion:,}" in case.diagnostic.hint
        count = suggestion or group_count or row_count
        suggested_sizes.append((50 * count, count) if group_count else (count, None))
    verdicts = [get_coverage_case(project, rng, *suggested_sizes, 0.3).verdict for _ in range(10)]
    assert verdicts.count("pass") >= 7


def test_undercoverage_with_few_calibration_groups_is_inconclusive(project, rng):
    case = get_coverage_case(project, rng, (200, 4), (1_000, None), 0.3, scale=1.7)
    assert (case.verdict, case.code) == ("inconclusive", "coverage-inconclusive")
    assert case.figures["rows_needed"] is None
    assert f"{case.figures['calibration_runs_needed']:,}" in case.diagnostic.hint


@pytest.mark.parametrize(
    ("claim", "row_count", "verdict"),
    [([0.9, 1], 1, "inconclusive"), ([0.9, 1], 14, "pass"), ([0.5, 1], 5, "pass")],
)
def test_fixed_band_also_requires_lower_bound(project, rng, claim, row_count, verdict):
    case = get_coverage_case(project, rng, (500, None), (row_count, None), 0, 0.01, claim)
    assert case.verdict == verdict


@pytest.mark.parametrize("claim", [[0, 1], [0, 0.95]])
def test_fixed_band_from_zero_is_not_a_claim(project, rng, claim):
    with raises_code("spec-nothing-claimed"):
        get_coverage_case(project, rng, (500, None), (9, None), 0, 0.01, claim)


def test_float32_label_at_its_bound_is_covered(project, rng):
    for filename in ("cal.csv", "test.csv"):
        predictions = rng.uniform(-1, 1, 500)
        labels = np.minimum(predictions + 0.1 * rng.normal(size=500), 0.3).astype(np.float32)
        columns = {"y": labels.astype(float), "y_pred": np.minimum(predictions, 0.3)}
        project.write_table(filename, columns)
    project.write_spec(outputs={"y": {"bounds": [None, 0.3]}})
    assert project.certify().verdict == "certified"


def test_four_group_example_is_inconclusive_at_default_required_coverage(project):
    text = (REPOSITORY / "docs/examples/ec-four-runs.yaml").read_text(encoding="utf-8")
    project.write_file("specs/m.yaml", text.replace("../..", REPOSITORY.as_posix()))
    cases = project.get_cases()
    coverage_cases = [case for case in cases.values() if case.check == "coverage"]
    assert get_rejecting_cases(cases) == [case.name for case in coverage_cases]
    assert [case.verdict for case in coverage_cases] == ["inconclusive"] * 6
    assert [case.figures["covered"] for case in coverage_cases] == pytest.approx(
        [427, 471, 394, 439, 422, 491], abs=3
    )
    for case in coverage_cases:
        for key in ("calibration_runs_needed", "runs_needed", "labels_needed"):
            assert f"{case.figures[key]:,}" in case.diagnostic.hint
    assert len({case.diagnostic.hint for case in coverage_cases}) == 1
