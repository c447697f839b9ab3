import numpy as np
import pytest

from pytest_conformal import certify
from support import MODEL_SHA256, get_rejecting_cases

COVERAGE_CASE = "coverage[test-y]"


def get_array_cases(
    rng,
    cover,
    scale=1.0,
    shape=(60,),
    row_count=300,
    group_count=None,
    correlated_cells=False,
    **split_keys,
):
    """With `correlated_cells`, all cells of a row have the same error."""

    def generate_table(scale, first_group):
        predictions = 100 + rng.normal(scale=20, size=(row_count, *shape))
        errors = rng.normal(size=(row_count, *([1] * len(shape) if correlated_cells else shape)))
        columns = {"y": predictions + scale * errors, "y_pred": predictions}
        if not group_count:
            return {"data": columns}
        group_ids = first_group + np.arange(row_count) % group_count
        return {"data": columns | {"run": group_ids}, "group": "run"}

    split = generate_table(scale, 1_000) | {"coverage": "exchangeable"} | split_keys
    spec = {"model": {"sha256": MODEL_SHA256}, "outputs": {"y": {"cover": cover}}}
    certificate = certify(spec | {"calibration": generate_table(1, 0), "splits": {"test": split}})
    return {case.name: case for case in certificate.cases}


def make_scale_with_tripled_region(shape, *region):
    scale = np.ones(shape)
    scale[region] = 3
    return scale


@pytest.mark.parametrize("cover", ["cells", "whole", 0.95])
@pytest.mark.parametrize("group_count", [None, 400])
@pytest.mark.parametrize("correlated_cells", [False, True])
def test_valid_array_is_certified(rng, cover, group_count, correlated_cells):
    cases = get_array_cases(
        rng, cover, row_count=1_200, group_count=group_count, correlated_cells=correlated_cells
    )
    assert not get_rejecting_cases(cases)


@pytest.mark.parametrize("cover", ["cells", 0.9])
@pytest.mark.parametrize("group_count", [None, 150])
@pytest.mark.parametrize("claim", ["exchangeable", "conservative", [0.7, 1]])
def test_undercovered_region_fails_despite_mean_coverage(rng, cover, group_count, claim):
    scale = 0.95 * make_scale_with_tripled_region(60, slice(20, 23))
    case = get_array_cases(rng, cover, scale, group_count=group_count, coverage=claim)[
        COVERAGE_CASE
    ]
    assert case.figures["coverage"] > 0.7
    assert case.verdict == "fail"
    assert "cell 20 to cell 22" in case.message


def test_region_of_2d_array_is_described_by_its_corners(rng):
    scale = make_scale_with_tripled_region((16, 16), slice(4, 8), slice(10, 13))
    case = get_array_cases(rng, "cells", scale, (16, 16))[COVERAGE_CASE]
    assert case.figures["low_cells"] == 12
    assert case.figures["low_region"]["slice"] == "cell 4, 10 to cell 7, 12"


@pytest.mark.parametrize(("scale", "side"), [(1.4, "low"), (0.6, "high")])
@pytest.mark.parametrize("group_count", [None, 300])
def test_mean_cell_coverage_test_is_two_sided(rng, scale, side, group_count):
    cases = get_array_cases(rng, "cells", scale, row_count=600, group_count=group_count)
    assert cases[COVERAGE_CASE].figures["crossed"] == side
    assert cases[COVERAGE_CASE].code == f"coverage-too-{side}"


def test_cell_count_does_not_increase_sample_size(rng):
    case = get_array_cases(rng, "cells", 0.5, (2_000,), 12, coverage=[0.8, 1])[COVERAGE_CASE]
    assert (case.verdict, case.code) == ("inconclusive", "coverage-inconclusive")


def test_independent_large_arrays_are_not_copies(rng):
    case = get_array_cases(rng, "cells", shape=(40_000,), row_count=40)["overlap[test]"]
    assert (case.verdict, case.code) == ("pass", "overlap-pass")
