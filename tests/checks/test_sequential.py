"""`sequential: true`, and the hint that leads to it."""

import pytest

from pytest_conformal import InputError
from pytest_conformal.spec.loading import load_spec
from pytest_conformal.spec.requirements import diff_requirements, extract_requirements
from support import generate_stored_columns


def write_split_spec(project, **split_keys):
    split = {"data": "test.csv", "coverage": "exchangeable"} | split_keys
    return project.write_spec(splits={"test": split})


@pytest.mark.parametrize("group_count", [None, 100])
def test_sequential_bound_is_lower_and_is_served(project, rng, group_count):
    project.write_table("cal.csv", generate_stored_columns(rng, 1_000))
    project.write_table("test.csv", generate_stored_columns(rng, 1_000, group_count=group_count))
    bounds = []
    for is_sequential in (False, True):
        group_keys = {"group": "run"} if group_count else {}
        write_split_spec(project, sequential=is_sequential, demonstrate=0.8, **group_keys)
        certificate = project.certify()
        (case,) = (case for case in certificate.cases if case.check == "demonstrate")
        assert (case.figures["method"] == "anytime-valid bound") == is_sequential
        assert certificate.record.shown == case.figures["lower_bound"]
        bounds.append(case.figures["lower_bound"])
    assert 0.8 < bounds[1] < bounds[0]


@pytest.mark.parametrize("is_sequential", [False, True])
def test_hint_extends_split_only_with_sequential_bound(project, rng, is_sequential):
    project.write_table("cal.csv", generate_stored_columns(rng, 5_000))
    scales = rng.permutation([0.01] * 52 + [100] * 8)
    project.write_table("test.csv", generate_stored_columns(rng, 60, scale=scales))
    write_split_spec(project, sequential=is_sequential)
    case = project.get_cases()["coverage[test-y]"]
    assert ("`sequential: true`" in case.diagnostic.hint) != is_sequential
    retained_count = 60 if case.figures["split_action"] == "extend" else 0
    assert case.figures["labels_needed"] == case.figures["rows_needed"] - retained_count
    assert case.figures["split_action"] == ("extend" if is_sequential else "replace")


def test_only_removing_sequential_loosens_requirements(project):
    default, disabled, enabled = (
        extract_requirements(load_spec(write_split_spec(project, **keys)).spec)
        for keys in ({}, {"sequential": False}, {"sequential": True})
    )
    assert default == disabled
    assert not any("sequential" in key for key in default)
    assert [change.is_loosened for change in diff_requirements(default, enabled)] == [False]
    assert [change.is_loosened for change in diff_requirements(enabled, disabled)] == [True]


def test_sequential_must_be_boolean(project):
    with pytest.raises(InputError, match="sequential"):
        load_spec(write_split_spec(project, sequential=20))
