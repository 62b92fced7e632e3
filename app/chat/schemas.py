"""Reads and rewrites JSON schemas."""

from collections.abc import Callable, Mapping
from typing import Any

from app.core.requests import JsonSchema, Tool

_DEFINITIONS = frozenset({"$defs", "definitions"})
_ANNOTATIONS = _DEFINITIONS | {
    "title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly",
    "$schema", "$id", "$comment",
}  # fmt: skip
_ALL_TYPES = frozenset({"string", "number", "integer", "boolean", "null", "array", "object"})
_NAMED_SUBSCHEMAS = _DEFINITIONS | {"properties", "patternProperties"}
_SUBSCHEMAS = frozenset({
    "items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf",
})  # fmt: skip
_WHOLE = "whole"


def normalised(schema: JsonSchema) -> JsonSchema:
    """llguidance skips keywords newer than `$schema`, and refuses even `uniqueItems: false`."""

    def clean(node: dict[str, Any]) -> None:
        node.pop("$schema", None)
        if node.get("uniqueItems") is False:
            del node["uniqueItems"]

    return dict(_rewritten(schema, clean))


def standalone(part: Any, whole: JsonSchema) -> JsonSchema:
    """A part of a schema, with whatever its references need from the whole."""
    targets: list[str] = []

    def redirect(node: dict[str, Any]) -> None:
        target = node.get("$ref")
        if isinstance(target, str) and target.partition("/")[0] == "#":
            targets.append(target)
            node["$ref"] = f"#/$defs/{_WHOLE}{target[1:]}"

    own = _rewritten(part if isinstance(part, Mapping) else {"allOf": [part]}, redirect)
    if not targets:
        return dict(own)
    nameless = {key: value for key, value in whole.items() if key != "$id"}
    return {**own, "$defs": {_WHOLE: _rewritten(nameless, redirect)}}


def _rewritten(schema: Any, edit: Callable[[dict[str, Any]], None]) -> Any:
    """A copy with every subschema edited. Data, such as the value of `const`, is left alone."""
    if isinstance(schema, list):
        return [_rewritten(each, edit) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    node = dict(schema)
    for keyword, value in schema.items():
        if keyword in _SUBSCHEMAS:
            node[keyword] = _rewritten(value, edit)
        elif keyword in _NAMED_SUBSCHEMAS and isinstance(value, Mapping):
            node[keyword] = {name: _rewritten(each, edit) for name, each in value.items()}
    edit(node)
    return node


def keywords(schema: JsonSchema) -> set[str]:
    """The keywords that restrict a value."""
    return set(schema) - _ANNOTATIONS


def properties(schema: JsonSchema) -> Mapping[str, Any]:
    found = schema.get("properties")
    return found if isinstance(found, Mapping) else {}


def required(schema: JsonSchema) -> list[Any]:
    found = schema.get("required")
    return found if isinstance(found, list) else []


def free_types(schema: Any) -> frozenset[str]:
    """The types that a schema allows, if it restricts nothing else. Otherwise none."""
    if not isinstance(schema, Mapping):
        return _ALL_TYPES if schema is True else frozenset()
    match {keyword: schema[keyword] for keyword in keywords(schema)}:
        case {"type": str(name), **rest} if not rest:
            return frozenset({name})
        case {"type": list(names), **rest} if not rest:
            return frozenset(map(str, names))
        case {"anyOf": list(branches), **rest} if not rest:
            types = [free_types(branch) for branch in branches]
            return frozenset().union(*types) if all(types) else frozenset()
        case restrictions:
            return frozenset() if restrictions else _ALL_TYPES


def string_choices(schema: Any) -> list[str]:
    """The values of a schema that is just a list of strings. Otherwise none."""
    if not isinstance(schema, Mapping) or keywords(schema) - {"type"} != {"enum"}:
        return []
    values = schema["enum"]
    if schema.get("type", "string") != "string" or not isinstance(values, list):
        return []
    return values if all(isinstance(value, str) for value in values) else []


def is_record(schema: Any) -> bool:
    """Whether any object of valid listed properties, the required ones included, is valid."""
    return (
        isinstance(schema, Mapping)
        and "properties" in schema
        and schema.get("type", "object") == "object"
        and keywords(schema) <= {"type", "properties", "required", "additionalProperties"}
        and all(isinstance(key, str) and key in properties(schema) for key in required(schema))
    )


def is_map(record: JsonSchema) -> bool:
    """Whether an object lists no properties, and is there to hold others."""
    return not properties(record) and record.get("additionalProperties") is not False


def arguments_schema(tool: Tool) -> JsonSchema:
    """A function takes the parameters that it lists and no others, unless it says so."""
    schema = {"type": "object", **(tool.parameters or {"properties": {}})}
    return {"additionalProperties": False, **schema} if is_record(schema) else schema
