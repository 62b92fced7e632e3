"""Tools as real libraries describe them. Each comes with a value that the library itself takes."""

import json

import pytest

from app.chat.formats.tools import FORMATS
from app.core.requests import Tool
from tests.chat.support import SPECIAL, Model, schema
from tests.clients.conftest import HERE

pytestmark = pytest.mark.slow

# The keywords that no grammar can hold. Nothing else may be relaxed.
RELAXED = {
    "pydantic": {"f.tags.uniqueItems"},
    "MCP for Python": {"f.tags.uniqueItems"},
    "zod": {"f.wait.pattern"},
    "zod 3": set(),
    "MCP for Node": {"f.wait.pattern"},
}


@pytest.fixture(scope="module")
def described(run):
    python = run("python", HERE / "schemas.py")
    return json.loads(python) | json.loads(run("node", "schemas.js", cwd=HERE / "node"))


@pytest.mark.parametrize("library", RELAXED)
@pytest.mark.parametrize("syntax", ["hermes", "qwen-xml", "gemma"])
def test_a_library_s_tool_can_be_called_and_is_still_checked(described, library, syntax):
    parameters, value = described[library]
    form = FORMATS[syntax]
    model = Model(markers=SPECIAL.findall("".join(form.literals())), tool_format=syntax)
    grammar = model.prepare(tools=(Tool("f", parameters=parameters),)).grammar
    assert set(grammar.relaxed) == RELAXED[library]
    assert model.allows(grammar, form.write([("f", dict(reversed(value.items())))]))
    assert not model.allows(grammar, form.write([("f", value | {"count": "many"})]))
    assert not model.allows(grammar, form.write([("f", {})]))


@pytest.mark.parametrize("library", RELAXED)
def test_a_library_s_schema_can_shape_a_reply(described, library):
    parameters, value = described[library]
    model = Model()
    grammar = model.prepare(output_format=schema(parameters, strict=False)).grammar
    assert model.allows(grammar, json.dumps(value))
    assert not model.allows(grammar, json.dumps(value | {"count": "many"}))
