"""Builds the JSON schema from which Prefect's UI draws a deployment's form, with a description of every field."""

import re
import tomllib
from functools import cache
from importlib.resources import files
from typing import Any

from pydantic import BaseModel

_FIRST_FIELDS = ("cap_w", "overrides", "settings")
_ATTRIBUTE = re.compile(r"^ {4}(\w+): (.*(?:\n {8}.*)*)", re.MULTILINE)


def build_form_schema(parameters_type: type[BaseModel], settings_type: type[BaseModel] | None = None) -> dict[str, Any]:
    """Return the schema of `parameters_type`, whose field `settings`, if it has one, is a `settings_type`."""
    schema = parameters_type.model_json_schema()
    properties, definitions = schema["properties"], {}
    if settings_type:
        settings = settings_type.model_json_schema(ref_template="#/definitions/{model}")
        definitions = settings.pop("$defs", {}) | {settings_type.__name__: settings}
        properties["settings"] = {"$ref": f"#/definitions/{settings_type.__name__}"}
    for model_name, definition in definitions.items():
        _describe_fields(model_name, definition)
    for position, key in enumerate(sorted(properties, key=lambda key: key not in _FIRST_FIELDS)):
        if members := properties[key].pop("anyOf", None):  # the UI would hide the input behind a selector of None
            properties[key] = members[0] | {"description": properties[key]["description"]}
        properties[key] |= {"title": key, "position": position}
    return {
        "type": "object",
        "title": "Parameters",
        "properties": properties,
        "required": schema.get("required", []),
        "definitions": definitions,
    }


def _describe_fields(model_name: str, definition: dict[str, Any]) -> None:
    """A field's description is in the model's docstring or in setting_descriptions.toml. Its title is its key."""
    summary, _, attributes = definition.get("description", "").partition("Attributes:\n")
    tables = _read_descriptions()
    documented = {key: " ".join(text.split()) for key, text in _ATTRIBUTE.findall(attributes)}
    descriptions = tables["all"] | documented | tables.get(model_name, {})
    definition["description"] = summary.strip()
    for key, field in definition.get("properties", {}).items():
        field |= {"title": key} | ({"description": descriptions[key]} if key in descriptions else {})


@cache
def _read_descriptions() -> dict[str, dict[str, str]]:
    return tomllib.loads((files(__package__) / "templates" / "setting_descriptions.toml").read_text("utf-8"))
