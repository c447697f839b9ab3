"""The manual is complete, its links resolve, and its API reference is current."""

import doctest
import re

import pytest_conformal
from api_reference import API_PAGE, PUBLIC_OBJECTS, render_api_reference
from doc_pages import PAGES, list_anchors
from pytest_conformal import api
from pytest_conformal.spec.schema import Spec
from support import REPOSITORY


def iter_links(page):
    """Yield the path and anchor of each link within the repository."""
    for target, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", PAGES[page]):
        yield (page.parent / (target or page.name)).resolve(), anchor


def test_api_reference_is_current():
    assert PAGES[API_PAGE] == render_api_reference(), "Run `python tests/api_reference.py`."


def test_api_reference_has_every_exported_name():
    documented_names = {public_object.__name__ for public_object in PUBLIC_OBJECTS}
    assert set(pytest_conformal.__all__) <= documented_names


def test_certify_docstring_example_runs():
    outcome = doctest.testmod(api)
    assert outcome.attempted
    assert not outcome.failed


def test_manual_mentions_every_spec_key():
    schema = Spec.model_json_schema()
    sections = [schema, *schema["$defs"].values()]
    keys = {key for section in sections for key in section.get("properties", ())}
    manual = "".join(text for page, text in PAGES.items() if page.name != "CHANGELOG.md")
    code_spans = " ".join(re.findall(r"```.*?```|`[^`]+`", manual, re.S))
    assert len(keys) > 50
    assert keys - set(re.findall(r"\w+", code_spans)) == set()


def test_readme_links_every_page():
    readme = REPOSITORY / "README.md"
    assert PAGES.keys() - {path for path, _ in iter_links(readme)} == {readme}


def test_every_link_resolves_to_file_and_heading():
    links = [link for page in PAGES for link in iter_links(page)]
    broken_links = [
        (path, anchor)
        for path, anchor in links
        if not path.exists() or (anchor and anchor not in list_anchors(path))
    ]
    assert len(links) > 20
    assert broken_links == []
