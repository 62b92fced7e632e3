"""Prints a JSON Schema for dashboards. Run it where grafana-foundation-sdk is installed.

Grafana generates the SDK's classes from its own schema. Their `from_json` checks no value and drops
unknown fields, so it accepts a broken dashboard. Their annotations hold the schema, so this reads
those instead.
"""

import enum
import json
import typing

from grafana_foundation_sdk.cog.variants import Dataquery
from grafana_foundation_sdk.models import bargauge, dashboard, prometheus, stat, timeseries, units

PANELS = {"bargauge": bargauge, "stat": stat, "timeseries": timeseries}
SCALARS = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
CUSTOM_UNIT = "^(prefix|suffix|si|count|currency|time):"

definitions = {}


def schema_of(annotation):
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation in SCALARS:
        return {"type": SCALARS[annotation]}
    if annotation is object:
        return {}
    if origin is typing.Literal:
        return {"enum": arguments}
    if origin is typing.Union:
        return {"anyOf": [schema_of(each) for each in arguments]}
    if origin is list:
        return {"type": "array", "items": schema_of(arguments[0])}
    if origin is dict:
        return {"type": "object", "additionalProperties": schema_of(arguments[1])}
    if issubclass(annotation, enum.Enum):
        return {"enum": [member.value for member in annotation]}
    return reference(prometheus.Dataquery if annotation is Dataquery else annotation)


def name_of(model):
    return f"{model.__module__.rpartition('.')[2]}.{model.__name__}"


def reference(model):
    """Grafana has a default for a field that is left out, so none is required."""
    name = name_of(model)
    if name not in definitions:
        # It is listed before its fields are, because one of them may lead back to it.
        definitions[name] = {"type": "object", "additionalProperties": False}
        definitions[name]["properties"] = {
            json_key(model, attribute): schema_of(annotation)
            for attribute, annotation in typing.get_type_hints(model).items()
        }
    return {"$ref": f"#/$defs/{name}"}


def json_key(model, attribute):
    """Only `to_json` knows that `min_val` is written as "min"."""
    instance, marker = model(), object()
    setattr(instance, attribute, marker)
    (key,) = [key for key, value in instance.to_json().items() if value is marker]
    return key


def fields(**properties):
    return {"properties": properties}


def panel_schema(plugin):
    """A panel's `options` and `custom` belong to its plugin, which may have no `custom`."""
    custom = reference(plugin.FieldConfig) if hasattr(plugin, "FieldConfig") else {"const": {}}
    config = fields(defaults=fields(custom=custom))
    return reference(dashboard.Panel) | fields(
        options=reference(plugin.Options), fieldConfig=config
    )


def dashboard_schema():
    root = reference(dashboard.Dashboard)
    kinds = {kind: panel_schema(plugin) for kind, plugin in PANELS.items()}
    kinds["row"] = reference(dashboard.RowPanel)
    panel = fields(type={"enum": list(kinds)}) | {
        "required": ["type"],
        "allOf": [{"if": fields(type={"const": kind}), "then": kinds[kind]} for kind in kinds],
    }
    known_units = [value for name, value in vars(units).items() if name[0].isupper()]
    unit = {"type": "string", "anyOf": [{"enum": known_units}, {"pattern": CUSTOM_UNIT}]}

    # The annotations leave these open, and Grafana resolves them when it draws.
    for model in (dashboard.Dashboard, dashboard.RowPanel):
        definitions[name_of(model)]["properties"]["panels"] = {"type": "array", "items": panel}
    definitions[name_of(dashboard.FieldConfig)]["properties"]["unit"] = unit
    definitions[name_of(dashboard.DynamicConfigValue)] |= {
        "if": fields(id={"const": "color"}),
        "then": fields(value=reference(dashboard.FieldColor)),
    }
    return root | {"$defs": definitions}


if __name__ == "__main__":
    print(json.dumps(dashboard_schema()))
