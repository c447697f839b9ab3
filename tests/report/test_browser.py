import subprocess

import pytest

from pytest_conformal.records.results import GateSession
from pytest_conformal.report.page import render_document
from report.chromium import Chromium
from report.firefox import print_with_firefox
from report.parsing import parse_page
from report.scenarios import MARKUP_NAME

pytestmark = pytest.mark.browser
with_and_without_scripts = pytest.mark.parametrize("enable_scripts", [True, False])
PAGE = "reports/report.html"
FIRST_SCREEN_TEXT = """
[...document.querySelectorAll('header, .entry')]
  .filter(e => e.getBoundingClientRect().bottom <= innerHeight).map(e => e.innerText).join(' ')
"""
EXPAND_ALL = "document.querySelectorAll('details').forEach(d => d.open = true)"
IS_PLOT_VISIBLE = "document.querySelector('.panels svg').checkVisibility()"
MAX_CELL_RIGHT = """
Math.max(...[...document.querySelectorAll('.figures td')].map(e => e.getBoundingClientRect().right))
"""
MIN_PLOT_FONT_PIXELS = """
Math.min(...[...document.querySelectorAll('svg')]
  .map(e => e.getAttribute('font-size') * e.getScreenCTM().a))
"""
IS_TABLE_VISIBLE = "document.querySelector('#results-table').checkVisibility()"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    chromium = Chromium(tmp_path_factory.mktemp("profile"))
    yield chromium
    chromium.close()


@pytest.fixture
def scenarios_page(scenarios, tmp_path):
    page = tmp_path / "page.html"
    page.write_text(render_document(GateSession(list(scenarios.values()))), encoding="utf-8")
    return page


def get_first_screen_text(browser):
    return " ".join(browser.evaluate(FIRST_SCREEN_TEXT).split())


@with_and_without_scripts
def test_reference_report_is_short_and_first_screen_lists_every_model(
    browser, reference_project, enable_scripts
):
    page = reference_project.root / PAGE
    browser.open(page, enable_scripts, height=800)
    assert browser.evaluate("document.documentElement.scrollHeight") <= 10 * 800
    assert browser.evaluate("document.querySelectorAll('.panels svg').length") < 150
    text = get_first_screen_text(browser)
    assert text.startswith("✓ Certified")
    headings = parse_page(page.read_text(encoding="utf-8")).findall("article/h3")
    assert all(heading.text.removeprefix("Model ").strip() in text for heading in headings)
    assert not browser.get_events("Runtime.exceptionThrown")
    requests = [
        event["request"]["url"] for event in browser.get_events("Network.requestWillBeSent")
    ]
    assert [url for url in requests if not url.startswith("data:")] == [page.as_uri()]


def test_results_table_is_collapsed_and_labels_measured_case(browser, markup_project):
    browser.open(markup_project.root / PAGE)
    assert not browser.evaluate(IS_TABLE_VISIBLE)
    browser.evaluate("document.querySelector('#pytest-rows summary').click()")
    assert browser.evaluate(IS_TABLE_VISIBLE)
    rows = browser.evaluate("[...document.querySelectorAll('.collapsible')].map(r => r.innerText)")
    (measured_row,) = (row for row in rows if "coverage[other-" in row)
    assert measured_row.split()[0] == "Measured"


@with_and_without_scripts
@pytest.mark.parametrize("page", [PAGE, "custom.html"])
def test_rejection_has_reason_and_names_are_escaped(browser, markup_project, enable_scripts, page):
    browser.open(markup_project.root / page, enable_scripts)
    text = get_first_screen_text(browser)
    assert text.startswith("✗ Rejected")
    assert "Coverage is too low" in text
    assert MARKUP_NAME in text
    assert browser.evaluate("document.querySelectorAll('img[onerror]').length") == 0
    assert browser.evaluate("window.injected") is None


def test_page_is_readable_under_jenkins_content_security_policy(browser, scenarios_page):
    policy = "<meta http-equiv=Content-Security-Policy content=\"default-src 'none'\">"
    page = scenarios_page.read_text(encoding="utf-8")
    scenarios_page.write_text(page.replace("<head>", "<head>" + policy, 1), encoding="utf-8")
    browser.open(scenarios_page)
    assert browser.evaluate("getComputedStyle(document.body).maxWidth") == "none"
    assert get_first_screen_text(browser).startswith("✗ rejected")
    assert browser.evaluate(IS_PLOT_VISIBLE)
    assert (
        browser.evaluate("getComputedStyle(document.querySelector('td')).borderTopWidth") == "1px"
    )


def test_mobile_viewport_has_no_horizontal_overflow(browser, reference_project, scenarios_page):
    for page in (reference_project.root / PAGE, scenarios_page):
        browser.open(page, width=360, height=740)
        browser.evaluate(EXPAND_ALL)
        assert browser.evaluate("document.documentElement.scrollWidth") == 360
        assert browser.evaluate(MAX_CELL_RIGHT) <= 360


def test_spec_link_opens_its_section_at_the_top_of_the_viewport(browser, scenarios_page):
    browser.open(scenarios_page, enable_scripts=False)
    browser.evaluate("document.querySelector('article a[href=\"#spec-valid\"]').click()")
    section = "document.getElementById('spec-valid').parentElement"
    assert browser.evaluate(f"{section}.innerText").startswith("valid:")
    assert 0 <= browser.evaluate(f"{section}.getBoundingClientRect().top") < 100
    assert browser.evaluate(f"{section}.nextSibling.querySelector('svg').checkVisibility()")


def test_printed_plot_text_is_at_least_8_points(browser, scenarios_page):
    browser.open(scenarios_page, width=703)  # A4, within the margins
    browser.call("Emulation.setEmulatedMedia", media="print")
    assert browser.evaluate(MIN_PLOT_FONT_PIXELS) * 72 / 96 >= 8


@pytest.mark.parametrize("engine", ["chromium", "firefox"])
def test_collapsed_sections_are_printed(browser, scenarios, tmp_path, engine):
    page, certificates = tmp_path / "page.html", [scenarios["valid"], scenarios["joint"]]
    page.write_text(render_document(GateSession(certificates)), encoding="utf-8")
    browser.open(page, enable_scripts=False)
    assert not browser.evaluate(IS_PLOT_VISIBLE)
    pdf = browser.print_pdf() if engine == "chromium" else print_with_firefox(page, tmp_path)
    pdf_text = subprocess.check_output(["pdftotext", "-", "-"], input=pdf).decode()
    assert all(
        text in pdf_text for text in ("predicted z", "width[z]", certificates[1].model_sha256[:40])
    )
