"""Generate docs/api.md from the NumPy-style docstrings of the public names.

Run: python tests/api_reference.py
"""

import inspect
import re
from annotationlib import Format
from functools import cached_property
from pathlib import Path

from pytest_conformal import Certificate, InputError, Record, certify, load_record
from pytest_conformal.plugin import add_specs

API_PAGE = Path(__file__).parent.parent / "docs/api.md"
PUBLIC_OBJECTS = (certify, Certificate, load_record, Record, InputError, add_specs)
# The other members of Certificate are used only by the plugin and the report.
_CERTIFICATE_PROPERTIES = ("verdict", "shown", "metrics", "record")
_HEADER = """\
# API reference

<!-- Generated from the docstrings by `python tests/api_reference.py`. Do not edit. -->
<!-- fmt:off -->

Import `add_specs` from `pytest_conformal.plugin`, and every other name from `pytest_conformal`.
Paths in the examples are relative to the root of this repository."""


def render_api_reference():
    blocks = [_HEADER]
    for public_object in PUBLIC_OBJECTS:
        blocks += render_object(public_object.__name__, public_object, heading="##")
        for name in list_public_members(public_object):
            member = vars(public_object)[name]
            blocks += render_object(f"{public_object.__name__}.{name}", member, heading="###")
    return "\n\n".join(blocks) + "\n"


def list_public_members(public_object):
    if public_object is Certificate:
        return _CERTIFICATE_PROPERTIES
    return [
        name
        for name, member in vars(public_object).items()
        if not name.startswith("_")
        and (inspect.isfunction(member) or isinstance(member, property | cached_property))
    ]


def render_object(name, public_object, heading):
    """Yield the Markdown blocks for one function, class or property."""
    yield f"{heading} {name}"
    if inspect.isfunction(public_object):
        yield f"`{name}{format_signature(public_object)}`"
    docstring = inspect.getdoc(public_object).replace("``", "`")
    summary, *sections = re.split(r"^(\w[\w ]*)\n-{3,}\n", docstring, flags=re.M)
    yield summary.strip()
    for title, body in zip(sections[::2], map(str.strip, sections[1::2]), strict=True):
        yield f"**{title}**"
        yield f"```pycon\n{body}\n```" if title == "Examples" else format_entries(body)


def format_signature(function):
    """Omit `self`, and the annotations, since the docstring gives each type."""
    signature = inspect.signature(function, annotation_format=Format.STRING)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    return str(inspect.Signature(parameters))


def format_entries(body):
    """Convert `name : type` lines, each with an indented description, to a Markdown list."""
    items = []
    for entry in re.split(r"\n(?=\S)", body):
        first_line, _, description = entry.partition("\n")
        name, _, type_text = first_line.replace("*", r"\*").partition(" : ")
        label = f"`{name}` ({type_text})" if type_text else f"`{name}`"
        items.append(f"- {': '.join(filter(None, [label, ' '.join(description.split())]))}")
    return "\n".join(items)


if __name__ == "__main__":
    API_PAGE.write_text(render_api_reference(), encoding="utf-8")
