"""HTML builders. Every plain string is escaped; only an `Html` instance is treated as markup."""

import re
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from itertools import zip_longest

from pytest_conformal.report.formatting import format_verdict


class Html(str):
    """Escaped markup. Any string operation on it returns a plain `str`, which is escaped again."""

    __slots__ = ()


type Content = str | Iterable[Content] | None


def render_tag(element: str, *content: Content, **attributes: object) -> Html:
    """`class_` becomes `class`, and `aria_label` becomes `aria-label`. None omits an attribute."""
    attribute_text = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Html(f"<{element}{attribute_text}>{_flatten_content(content)}</{element}>")


def render_table(header: Sequence[Content], rows: Iterable[Html], css_class: str) -> Html:
    """Borders and padding are attributes, so that the table is readable without CSS."""
    header_row = render_tag("tr", (render_tag("th", cell, scope="col") for cell in header))
    sections = [render_tag("thead", header_row), render_tag("tbody", rows)]
    table = render_tag("table", sections, class_=css_class, border=1, cellpadding=4, cellspacing=0)
    return render_tag("div", table, class_="scroll")


def render_row(*cells: Content, css_class: str | None = None, labels: Sequence[str] = ()) -> Html:
    """On a narrow screen, each of `labels` replaces the header of its cell's column."""
    elements = (
        render_tag("td", cell, data_label=label or None)
        for cell, label in zip_longest(cells, labels)
    )
    return render_tag("tr", elements, class_=css_class)


def render_definitions(definitions: Mapping[str, Content]) -> Html:
    entries = (
        [render_tag("dt", term), render_tag("dd", definition)]
        for term, definition in definitions.items()
    )
    return render_tag("dl", entries)


def render_list(
    items: Iterable[Content],
    max_count: int = 40,
    css_class: str | None = None,
    location: str = "in results.json",
) -> Html:
    if not (entries := list(items)):
        return Html()
    if len(entries) > max_count:
        entries[max_count:] = [f"And {len(entries) - max_count:,} more, {location}."]
    return render_tag("ul", (render_tag("li", entry) for entry in entries), class_=css_class)


def render_collapsible(
    title: Content, *content: Content, is_open: bool = False, anchor: str | None = None
) -> Html:
    """The content is a sibling of `details` and only screen CSS hides it, so it always prints."""
    # A browser opens `details` when a link targets an element inside it.
    target = anchor and render_tag("div", id=anchor, class_="target")
    toggle = render_tag(
        "details", render_tag("summary", title), target, open="" if is_open else None
    )
    return Html(toggle + render_tag("div", content, class_="fold"))


def render_message(message: str) -> Content:
    """Render the spans between backticks as `code` elements."""
    parts = re.split("`([^`]+)`", message)
    return [render_tag("code", part) if index % 2 else part for index, part in enumerate(parts)]


def render_note(*content: Content) -> Html:
    return render_tag("p", render_tag("small", content), class_="note")


def render_subtext(*content: Content) -> Html:
    return render_tag("div", render_tag("small", content))


def render_badge(verdict: str) -> Html:
    return render_tag("b", format_verdict(verdict), class_=f"is-{verdict}")


def make_anchor(name: str) -> str:
    """Return a valid element id. Distinct names have distinct ids."""
    return "spec-" + re.sub("[^A-Za-z0-9-]", lambda match: f"_{ord(match[0]):x}_", name)


def _flatten_content(content: Content) -> str:
    if isinstance(content, str):
        return content if isinstance(content, Html) else escape(content, quote=False)
    return "".join(map(_flatten_content, content)) if content else ""
