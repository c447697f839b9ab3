"""`pytest-conformal schema`."""

import json
from argparse import Namespace
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from pytest_conformal.spec.schema import Spec

_NULL = {"type": "null"}


def run_command(options: Namespace) -> None:
    schema = Spec.model_json_schema()
    for section in (schema, *schema["$defs"].values()):
        for key in section["properties"].values():
            _remove_null_option(key)
    schema["patternProperties"] = {"^x-": {}}
    override = _to_override_schema(schema)
    override["properties"]["extends"] = {"type": "string", "description": "The spec's base."}
    sections = schema.pop("$defs") | {
        f"{name}Override": definition for name, definition in override.pop("$defs").items()
    }
    choice = {"if": {"required": ["extends"]}, "then": override, "else": schema}
    print(
        json.dumps(
            {"$schema": GenerateJsonSchema.schema_dialect, "$defs": sections} | choice, indent=2
        )
    )


def _remove_null_option(key: dict[str, Any]) -> None:
    """An optional key may be left out, but not left empty."""
    if key.get("default") in (None, "", [], {}):
        key.pop("default", None)
    if "anyOf" in key:
        key["anyOf"] = [option for option in key["anyOf"] if option != _NULL]


def _to_override_schema(schema: Any) -> Any:
    """Over a base, no key is required, and null removes one."""
    if isinstance(schema, list):
        return [_to_override_schema(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    result = {key: _to_override_schema(value) for key, value in schema.items() if key != "required"}
    if "$ref" in result:
        result["$ref"] += "Override"
    if "properties" in result:
        result["properties"] = {
            name: {"anyOf": [definition, _NULL]}
            for name, definition in result["properties"].items()
        }
    if isinstance(result.get("additionalProperties"), dict):
        result["additionalProperties"] = {"anyOf": [result["additionalProperties"], _NULL]}
    return result
