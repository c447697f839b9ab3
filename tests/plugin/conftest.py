import pytest


@pytest.fixture
def gate(project):
    """A project with one spec, specs/m.yaml, that passes every check."""
    project.write_file("pytest.ini", "[pytest]\n")
    project.write_valid_tables(row_count=400)
    project.write_spec()
    return project
