"""The Markdown pages of the manual, and their code blocks."""

import re
from dataclasses import dataclass

from support import REPOSITORY

PAGES = {
    page: page.read_text("utf-8")
    for pattern in ("*.md", "docs/*.md", "tests/benchmarks/*.md")
    for page in sorted(REPOSITORY.glob(pattern))
}
_HEADING_OR_CODE = re.compile(r"^#+ ([^\n]*)|^```(\w*)\n(.*?)^```", re.M | re.S)


@dataclass(frozen=True)
class Example:
    id: str  # page#anchor:language
    code: str


def format_anchor(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def list_anchors(page):
    matches = _HEADING_OR_CODE.findall(PAGES[page])
    return {format_anchor(heading) for heading, _, _ in matches if heading}


def iter_examples():
    """Omit the API reference, whose examples are doctests, and the changelog."""
    for page, text in PAGES.items():
        if page.name in ("api.md", "CHANGELOG.md"):
            continue
        anchor = ""
        for heading, language, code in _HEADING_OR_CODE.findall(text):
            if heading:
                anchor = format_anchor(heading)
            else:
                yield Example(f"{page.stem}#{anchor}:{language}", code)


def read_example(example_id):
    return "".join(example.code for example in iter_examples() if example.id == example_id)
