import pytest

from pytest_conformal.spec.loading import load_spec
from pytest_conformal.spec.requirements import diff_requirements, extract_requirements

SPLIT = {"data": "test.csv", "coverage": "exchangeable"}


@pytest.mark.parametrize(
    ("strict", "loose"),
    [
        ({"coverage": [0.9, 1]}, {"coverage": "conservative"}),
        ({"coverage": "conservative"}, {"coverage": [0.8, 1]}),
        ({"coverage": "exchangeable"}, {"coverage": "conservative"}),
        ({"coverage": [0.88, 0.92]}, {"coverage": [0.85, 0.92]}),
        ({"coverage": [0.5, 1]}, {"coverage": "measured"}),
        ({}, {"demonstrate": 0.7}),
        ({"demonstrate": 0.85}, {}),
        ({"coverage": "measured", "demonstrate": 0.5}, {"coverage": "measured"}),
        ({}, {"where": {"x": {"min": 0.1}}}),
        ({"where": {"x": {"min": 0.1}}}, {"where": {"x": {"min": 0.2}}}),
        ({"where": {"x": {"max": 0.9}}}, {"where": {"x": {"max": 0.8}}}),
        ({"where": {"x": ["a", "b"]}}, {"where": {"x": ["a"]}}),
        ({"group": "run"}, {"group": "none"}),
        ({}, {"drop_missing": True}),
        ({"slices": {"by": ["x"], "min": 0.8}}, {"slices": {"by": ["x"], "min": 0.7}}),
    ],
)
def test_change_is_loosened_only_if_more_results_can_pass(project, strict, loose):
    def load_requirements(split_keys):
        path = project.write_spec(splits={"test": SPLIT | split_keys, "other": SPLIT})
        return extract_requirements(load_spec(path).spec)

    strict_requirements, loose_requirements = map(load_requirements, (strict, loose))
    loosening = diff_requirements(strict_requirements, loose_requirements)
    tightening = diff_requirements(loose_requirements, strict_requirements)
    assert any(change.is_loosened for change in loosening)
    assert not any(change.is_loosened for change in tightening)
