"""Renders reports and extracts their visible text."""

import json
import re
from html import unescape
from xml.etree import ElementTree

from pytest_conformal.records.results import GateSession
from pytest_conformal.report.markdown import render_markdown
from pytest_conformal.report.page import render_body
from pytest_conformal.report.terminal import render_terminal_lines


def parse_page(html):
    """Parse the `main` element as XML, so that an unescaped bracket raises an error."""
    return ElementTree.fromstring(re.search(r'<main id="conformal".*</main>', html, re.S)[0])


def build_page(*certificates):
    return parse_page(render_body(GateSession(list(certificates))))


def get_text(element):
    return " ".join(" ".join(element.itertext()).split())


def render_first_screen(*certificates):
    """Return the text of the banner and the model cards."""
    page = build_page(*certificates)
    return " ".join(map(get_text, [page.find("header"), *page.findall("article")]))


def render_all_summaries(*certificates):
    """Return the text of the first screen, the Markdown before its details, and the terminal."""
    session = GateSession(list(certificates))
    terminal = " ".join(" ".join(text for text, _ in render_terminal_lines(session)).split())
    markdown = render_markdown(session).partition("<details>")[0].replace("\\", "")
    return [render_first_screen(*certificates), markdown, terminal]


def parse_script_data(html):
    """Return the JSON from which pytest-html's script builds its rows."""
    return json.loads(unescape(re.search(r'data-jsonblob="([^"]*)"', html)[1]))
