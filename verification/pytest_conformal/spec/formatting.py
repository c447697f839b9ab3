"""Formats strings as YAML, for generated specs and for hints."""

import json
import re
from collections.abc import Mapping, Sequence

import yaml


def format_scalar(value: str) -> str:
    """Quote `value` unless every YAML parser reads the plain scalar as the same string."""
    is_plain = re.fullmatch(r"(\.\./|[^\W\d])[\w./-]*", value) and yaml.safe_load(value) == value
    return value if is_plain else json.dumps(value, ensure_ascii=False)


def format_flow_list(values: Sequence[str]) -> str:
    return f"[{', '.join(map(format_scalar, values))}]"


def format_flow_mapping(settings: Mapping[str, str]) -> str:
    entries = (f"{key}: {format_scalar(value)}" for key, value in settings.items())
    return "{" + ", ".join(entries) + "}"
