"""The report within pytest-html's page, and within a page requested with --html."""

import numpy as np
import pytest

from pytest_conformal.plugin.html import MAX_PASSED_ROWS
from report.parsing import get_text, parse_page, parse_script_data
from report.scenarios import MARKUP_NAME
from support import generate_stored_columns

MANY_TESTS = f"""
import pytest

@pytest.mark.parametrize("index", range({MAX_PASSED_ROWS}))
def test_many(index):
    assert index != {MAX_PASSED_ROWS - 1}
"""
CUSTOM_COLUMN_HOOKS = """
def pytest_html_results_table_header(cells):
    cells.append("<th>Owner</th>")

def pytest_html_results_table_row(cells):
    cells.append("<td>ours</td>")
"""
ATTACHMENT_TEST = """
import pytest_html

def test_attaches(extras):
    extras.append(pytest_html.extras.text("hello"))
"""


@pytest.fixture
def valid_project(project):
    project.write_valid_tables(row_count=300)
    project.write_spec()
    return project


def read_page(project, name="reports/report.html"):
    return (project.root / name).read_text(encoding="utf-8")


def test_report_precedes_one_row_per_case(markup_project):
    page = read_page(markup_project)
    assert page.index('<main id="conformal"') < page.index('id="results-table"')
    assert set(parse_script_data(page)["tests"]) == {
        case["id"] for case in markup_project.read_results()["cases"]
    }


def test_custom_page_has_same_report_and_escaped_ids(markup_project):
    custom_page = read_page(markup_project, "custom.html")
    assert get_text(parse_page(custom_page).find("article")) == get_text(
        parse_page(read_page(markup_project)).find("article")
    )
    tests = parse_script_data(custom_page)["tests"]
    row = "".join(tests[f"specs/m.yaml::width[{MARKUP_NAME}]"][0]["resultsTableRow"])
    assert "width[&lt;img src=x" in row


@pytest.mark.parametrize("plugin", ["html", "metadata"])
def test_page_without_pytest_html_has_only_report(valid_project, plugin):
    process = valid_project.run_pytest("specs", "-p", f"no:{plugin}")
    assert process.returncode == 0, process.stdout
    assert "certified" in get_text(parse_page(read_page(valid_project))).lower()
    assert "results-table-head" not in read_page(valid_project)


def test_xdist_page_escapes_metadata_and_keeps_custom_column(valid_project):
    valid_project.write_file("conftest.py", CUSTOM_COLUMN_HOOKS)
    process = valid_project.run_pytest("specs", "-n1", "--metadata", "branch", MARKUP_NAME)
    assert process.returncode == 0, process.stdout
    assert "Generated html report" not in process.stdout
    data = parse_script_data(read_page(valid_project))
    assert data["environment"]["branch"].startswith("&lt;img")
    assert "certified" in data["title"]
    assert data["tests"]["specs/m.yaml::width[y]"][0]["resultsTableRow"][-1] == "<td>ours</td>"


def test_attachments_are_preserved(valid_project):
    valid_project.write_file("specs/test_attaching.py", ATTACHMENT_TEST)
    assert (
        valid_project.run_pytest("specs", "--html=custom.html", "--self-contained-html").returncode
        == 0
    )
    tests = parse_script_data(read_page(valid_project, "custom.html"))["tests"]
    [extra] = tests["specs/test_attaching.py::test_attaches"][0]["extras"]
    assert extra["content"].endswith("base64,aGVsbG8=")


def test_custom_page_is_unchanged_without_specs(project):
    project.write_file("test_plain.py", "def test_plain(): pass")
    assert project.run_pytest("test_plain.py", "--html=custom.html").returncode == 0
    assert 'id="conformal"' not in read_page(project, "custom.html")


def test_row_limit_keeps_failures(valid_project):
    valid_project.write_file("specs/test_many.py", MANY_TESTS)
    valid_project.run_pytest("specs", "-q")
    page = read_page(valid_project)
    tests = parse_script_data(page)["tests"]
    assert len(tests) == MAX_PASSED_ROWS + 1
    assert f"specs/test_many.py::test_many[{MAX_PASSED_ROWS - 1}]" in tests
    assert f"Only {MAX_PASSED_ROWS:,} of 1,00" in page


def test_collection_error_is_reported(valid_project):
    valid_project.write_file("specs/test_broken.py", "import absent_module")
    valid_project.run_pytest()
    assert "test_broken.py could not be collected" in get_text(
        parse_page(read_page(valid_project)).find("header")
    )
    assert "specs/test_broken.py" in parse_script_data(read_page(valid_project))["tests"]


def test_measured_case_is_not_labelled_passed(valid_project):
    splits = {"test": {"data": "test.csv", "coverage": "measured", "demonstrate": 0.7}}
    valid_project.write_table("more.csv", generate_stored_columns(np.random.default_rng(1), 100))
    valid_project.write_spec(splits=splits | {"more": {"data": "more.csv", "coverage": "measured"}})
    valid_project.run_pytest()
    [row] = parse_script_data(read_page(valid_project))["tests"]["specs/m.yaml::coverage[more-y]"]
    assert row["resultsTableRow"][0].endswith("hidden>Passed</td><td>Measured</td>")
    assert row["result"] == "Passed"  # or its script would drop the row
