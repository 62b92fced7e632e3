"""The dashboard follows Grafana's own schema, and a broken one does not."""

import json
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from tests.deploy.tools import dashboard, run

pytestmark = pytest.mark.slow

# Where to write a wrong value: in the first panel of a type, or in the dashboard itself.
MISTAKES = [
    (None, "refreshh", "10s"),
    (None, "graphTooltip", 7),
    (None, "templating.list.1.type", "querry"),
    ("row", "collapsed", "no"),
    ("row", "panels", [{"type": "stat", "titel": "Up"}]),
    ("stat", "type", "singlestat"),
    ("stat", "gridPos.w", "4"),
    ("stat", "targets.0.legend", "{{model}}"),
    ("stat", "options.colorMode", "rainbow"),
    ("stat", "options.tooltip", {"mode": "multi"}),
    ("stat", "fieldConfig.defaults.custom", {"fillOpacity": 8}),
    ("stat", "fieldConfig.defaults.mappings", [{"type": "value", "options": {"0": "Down"}}]),
    ("stat", "fieldConfig.defaults.thresholds.steps.1.value", "1"),
    ("bargauge", "options.orientation", "sideways"),
    ("timeseries", "options.legend.placement", "under"),
    ("timeseries", "fieldConfig.defaults.unit", "seconds"),
    ("timeseries", "fieldConfig.defaults.custom.stacking.mode", "stacked"),
    ("timeseries", "fieldConfig.overrides.0.properties.0.value.mode", "constant"),
]


@pytest.fixture(scope="module")
def validator():
    schema = json.loads(run("python", Path(__file__).with_name("grafana_schema.py")))
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema)


def problems(errors):
    """Each error's place and message. A union's errors are those of its members."""
    for error in errors:
        if error.context:
            yield from problems(error.context)
        else:
            yield list(error.absolute_path), error.message


def test_the_dashboard_follows_the_schema(validator):
    assert list(problems(validator.iter_errors(dashboard()))) == []


@pytest.mark.parametrize(("kind", "field", "wrong"), MISTAKES, ids=[each[1] for each in MISTAKES])
def test_a_mistake_is_found_where_it_was_made(validator, kind, field, wrong):
    broken = dashboard()
    kinds = [panel["type"] for panel in broken["panels"]]
    panel = ["panels", kinds.index(kind)] if kind else []
    *path, key = panel + [int(part) if part.isdigit() else part for part in field.split(".")]
    reduce(getitem, path, broken)[key] = wrong

    found = list(problems(validator.iter_errors(broken)))

    # An unknown field is reported at the object that has it.
    assert any(
        place[: len(path) + 1] == [*path, key] or (place == path and repr(key) in message)
        for place, message in found
    ), found
