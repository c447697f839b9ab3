import pytest

from report.scenarios import MARKUP_NAME, build_scenarios
from support import REPOSITORY, Project


@pytest.fixture(scope="session")
def scenarios(tmp_path_factory):
    """The certificate of each scenario, by name."""
    return build_scenarios(Project(tmp_path_factory.mktemp("scenarios")))


@pytest.fixture(scope="session")
def reference_project(tmp_path_factory):
    """A project with the report of the reference specs."""
    project = Project(tmp_path_factory.mktemp("reference"))
    reports_option = f"--conformal-reports={project.root / 'reports'}"
    process = project.run_pytest(REPOSITORY / "specs", reports_option)
    assert process.returncode == 0, process.stdout
    return project


@pytest.fixture(scope="session")
def markup_project(tmp_path_factory):
    """A project with the report and the --html page of a rejected spec whose names are markup."""
    project = Project(tmp_path_factory.mktemp("markup"))
    project.write_valid_tables(row_count=300, outputs=(MARKUP_NAME,))
    splits = {"test": {"data": "test.csv", "coverage": [0.99, 1], "about": MARKUP_NAME}}
    splits["other"] = {"data": "test.csv", "coverage": "measured"}
    project.write_spec(outputs=[MARKUP_NAME], splits=splits, use=f"</style>{MARKUP_NAME}")
    project.run_pytest("specs", "--html=custom.html", "--self-contained-html")
    project.run_pytest("specs")
    return project
