"""The descriptions of changes since the approved record."""

from copy import replace

import pytest

from pytest_conformal.io.hashes import compute_file_sha256
from report.parsing import render_all_summaries
from report.scenarios import make_splits, run_pipeline
from support import generate_stored_columns


@pytest.fixture
def approved(project):
    project.write_valid_tables(outputs=("y", "z"))
    project.write_spec()
    return run_pipeline(project)


def get_changes(project, approved):
    """Omit the decrease in coverage that any new table can cause."""
    changes = run_pipeline(project, approved=approved).changes
    return [change for change in changes if not change.startswith("Coverage")]


def get_single_change(project, approved, **keys):
    project.write_spec(**keys)
    (change,) = get_changes(project, approved)
    return change


def test_renamed_file_is_not_a_change(project, approved):
    (project.root / "specs/test.csv").rename(project.root / "specs/moved.csv")
    project.write_spec(splits=make_splits(data="moved.csv"))
    assert run_pipeline(project, approved=approved).changes == ()


@pytest.mark.parametrize(
    ("key", "keys"),
    [
        ("use", {"use": "Reworded."}),
        ("labels", {"labels": "Another solver"}),
        ("splits.test.about", {"splits": make_splits(about="Reworded.")}),
        ("outputs.y.unit", {"outputs": {"y": {"unit": "kW"}}}),
        ("inputs.x.unit", {"inputs": {"x": {"unit": "cm"}}}),
    ],
)
def test_changed_description_or_unit_is_reported(project, key, keys):
    project.write_valid_tables()
    base_keys = {"inputs": {"x": {"unit": "m"}}, "outputs": {"y": {"unit": "MW"}}}
    project.write_spec(**base_keys)
    assert f"`{key}`" in get_single_change(project, run_pipeline(project), **base_keys | keys)


def test_coverage_decrease_on_measured_split_has_both_values(project, rng):
    project.write_valid_tables()
    project.write_spec(splits=make_splits() | {"hard": {"data": "h.csv", "coverage": "measured"}})
    certificate, coverages = None, []
    for scale in (1.1, 1.35):
        project.write_table("h.csv", generate_stored_columns(rng, 1_000, scale=scale))
        certificate = run_pipeline(project, approved=certificate)
        coverages.append(certificate.metrics["hard/y/coverage"])
    assert certificate.verdict == "certified"
    assert "y on hard from {:.3f} to {:.3f}".format(*coverages) in certificate.changes[0]


def test_coverage_decrease_is_displayed_among_many_changes(project, rng):
    project.write_valid_tables(row_count=300)
    splits = {f"s{index}": {"data": "h.csv", "coverage": "measured"} for index in range(9)}
    project.write_spec(splits=make_splits() | splits)
    certificate = None
    for scale in (1, 2):
        project.write_table("h.csv", generate_stored_columns(rng, 100, scale=scale))
        certificate = run_pipeline(project, approved=certificate)
    for text in render_all_summaries(certificate):
        assert f"to {certificate.metrics['s0/y/coverage']:.3f}" in text


def test_coverage_decrease_names_its_extra_level(project, rng):
    project.write_valid_tables()
    project.write_spec(confidence=[0.9, 0.68])
    approved = run_pipeline(project)
    project.write_table("test.csv", generate_stored_columns(rng, 1_000, scale=2))
    change = run_pipeline(project, approved=approved).changes[0]
    assert f"0.68 from {approved.metrics['test/y/0.68/coverage']:.3f}" in change


def test_model_change_names_approved_hash(project, approved):
    assert approved.model_sha256[:12] in get_single_change(
        project, approved, model={"sha256": "cd" * 32}
    )


@pytest.mark.parametrize("row_count", [400, 1_000, 2_000])
def test_table_change_has_both_row_counts(project, approved, rng, row_count):
    project.write_table("test.csv", generate_stored_columns(rng, row_count))
    change = get_single_change(project, approved)
    assert all(part in change for part in ("test", f"{row_count:,}", "1,000"))
    assert ("smaller" in change) == (row_count < 1_000)


def test_narrower_selection_is_reported_with_smaller_table(project, approved):
    project.write_spec(splits=make_splits(where={"x": {"max": 0.5}}))
    where_change, table_change = get_changes(project, approved)
    assert "narrower" in where_change.lower()
    assert "smaller" in table_change


def test_removed_split_or_output_is_one_change(project):
    project.write_valid_tables(outputs=("y", "z"))
    project.write_spec(outputs=["y", "z"], splits=make_splits() | {"extra": make_splits()["test"]})
    approved = run_pipeline(project)
    project.write_spec()
    split_change, output_change = run_pipeline(project, approved=approved).changes
    assert all(word in split_change for word in ("Loosened", "extra"))
    assert all(word in output_change for word in ("Loosened", " z "))


def test_guard_change_names_file(project):
    project.write_valid_tables()
    project.write_file("specs/guard.py", "def accepts(x): return x[:, 0] < 2")
    keys = {"inputs": ["x"], "guard": {"python": "guard.py:accepts"}}
    project.write_spec(**keys)
    approved = run_pipeline(project)
    project.write_file("specs/guard.py", "def accepts(x): return x[:, 0] < 3.0")
    assert "guard.py" in get_single_change(project, approved, **keys)


def test_format_1_digest_is_not_a_change(project, approved, rng):
    files = {
        name: compute_file_sha256(project.root / "specs" / name)
        for name in approved.record_data.files
    }
    assert files != approved.record_data.files
    format_1_certificate = replace(
        approved, record_data=replace(approved.record_data, format=1, files=files)
    )
    assert run_pipeline(project, approved=format_1_certificate).changes == ()
    project.write_table("test.csv", generate_stored_columns(rng, 1_000))
    assert "test" in get_single_change(project, format_1_certificate)
