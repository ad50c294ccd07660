"""The editor schema, workflow/schemas/config.schema.json. Run this file to regenerate it."""

import json

import jsonschema
import pytest

from latentmc.pipeline.config import WorkflowConfig
from support import ROOT, SHIPPED_SETTINGS

SCHEMA_PATH = ROOT / "workflow" / "schemas" / "config.schema.json"


def relax_schema(schema):
    """Allow strings for numbers (YAML parses 1e6 as a string) and scalars for arrays."""
    if not isinstance(schema, dict):
        return [relax_schema(item) for item in schema] if isinstance(schema, list) else schema
    schema = {key: relax_schema(value) for key, value in schema.items() if key != "default"}
    if schema.get("type") in ("number", "integer"):
        return schema | {"type": ["number", "string"]}
    if schema.get("type") == "array":
        return {"anyOf": [schema, schema["items"]]}
    return schema


def generate_schema():
    schema = WorkflowConfig.model_json_schema()
    definitions = schema["$defs"]
    definitions["Study"]["properties"]["extends"] = {"type": "string"}
    del (
        definitions["Study"]["required"],
        definitions["StudyGrid"]["required"],
        definitions["FitSettings"],
    )
    definitions["DrawBudget"] = {"anyOf": [definitions["DrawBudget"], {"type": "number"}]}
    for name, axes_field in (("StudyGrid", "varied"), ("CellSelector", "axes")):
        del definitions[name]["properties"][axes_field]
        definitions[name]["patternProperties"] = {r"^(truth|model|generate)\.": {}}
    definitions["StudyGrid"]["properties"]["models"] = {
        "type": "array",
        "items": {"type": "string"},
    }
    definitions["FitEntry"] = {"type": "object", "required": ["data"]}
    return relax_schema(schema)


def test_schema_is_up_to_date_and_validates_shipped_config():
    assert json.loads(SCHEMA_PATH.read_text()) == generate_schema()
    jsonschema.validate(SHIPPED_SETTINGS, generate_schema())
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"studies": {"mine": {"replicats": 3}}}, generate_schema())


if __name__ == "__main__":
    SCHEMA_PATH.write_text(json.dumps(generate_schema(), indent=1, ensure_ascii=False) + "\n")
