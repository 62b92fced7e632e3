"""Templates with calls in a form that llama.cpp ships no template for, or that nobody knows."""

import json
import tomllib
from pathlib import Path

import pytest

from app.config.load import load_settings
from app.config.settings import Settings
from app.core.errors import ConfigError
from app.core.requests import ToolCall
from app.main import create_app
from tests.chat.support import STOCK, Model, parse_at_every_split, say

MANUAL = (Path(__file__).parents[3] / "docs" / "chat.md").read_text()


def template(calls):
    """`calls` writes those of the message `m`."""
    return (
        "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{% if m.tool_calls %}" + calls + "{% endif %}<|im_end|>{% endfor %}"
    )


def each_call(start, argument, end):
    return (
        "{% for c in m.tool_calls %}" + start + "{% for k, v in c.function.arguments.items() %}"
        f"{argument}{{% endfor %}}{end}{{% endfor %}}"
    )


NAME, COMMA = "{{ c.function.name }}", "{{ '' if loop.last else ', ' }}"
ACME = template(each_call(f"<call>{NAME}<args>", "<k>{{ k }}<v>{{ v }}</v>", "</call>"))
LLAMA_4 = template("[" + each_call(NAME + "(", '{{ k }}="{{ v }}"' + COMMA, ")" + COMMA) + "]")
DEEPSEEK = template(
    "<|DSML| calls>\n"
    + each_call(
        f'<|DSML| invoke name="{NAME}">\n',
        '<|DSML| parameter name="{{ k }}" string="true">{{ v }}</|DSML| parameter>\n',
        "</|DSML| invoke>\n",
    )
    + "</|DSML| calls>"
).replace("|DSML|", "\uff5cDSML\uff5c")


def assert_reads_its_own_calls(model):
    calls = tuple(ToolCall(f"c{sku}", "stock", json.dumps({"sku": sku})) for sku in "12")
    history = model.prepare(say("user", "Hi"), say("assistant", tool_calls=calls), tools=(STOCK,))
    assert "You can call" not in history.text
    text = history.text.rpartition("assistant\n")[2].removesuffix("<|im_end|>")
    prepared = model.prepare(tools=(STOCK,))
    assert model.can_write(prepared.grammar, text)
    assert not model.allows(prepared.grammar, text.replace("sku", "colour"))
    reply = parse_at_every_split(prepared, model.pieces(text))
    assert (reply.content, reply.calls) == ("", [(call.name, call.arguments) for call in calls])


@pytest.mark.parametrize(("source", "name"), [(LLAMA_4, "llama4"), (DEEPSEEK, "deepseek-v4.1")])
def test_a_known_format_is_detected(source, name, caplog):
    model = Model(source)
    assert model.chat.template.format_name == name
    assert_reads_its_own_calls(model)
    assert not caplog.records


def test_the_log_shows_an_unknown_form_and_points_to_the_setting(caplog):
    Model(ACME)
    [record] = caplog.records
    assert "`tool_format`" in record.message
    assert "<call>first_tool<args><k>key<v>first_value</v>" in record.message


@pytest.mark.parametrize("markers", [(), ("<call>", "</call>", "<args>", "</v>")])
def test_the_manuals_table_describes_that_form(markers, caplog):
    table = MANUAL.partition("[models.chat.tool_format]")[2].partition("```")[0]
    assert_reads_its_own_calls(Model(ACME, markers=markers, tool_format=tomllib.loads(table)))
    assert not caplog.records


def test_a_table_can_place_an_id_and_the_name_again():
    table = {"open": "<call id={id} ", "middle": "><{name}>", "close": "</call>"}
    model, text = Model(tool_format=table), '<call id=a1 stock><stock>{"sku": "7"}</call>'
    prepared = model.prepare(tools=(STOCK,))
    assert model.can_write(prepared.grammar, text)
    assert parse_at_every_split(prepared, model.pieces(text)).calls == [("stock", '{"sku": "7"}')]


GOOD = 'open = "<call>"\nmiddle = "<args>"\n'


@pytest.mark.parametrize(
    ("table", "named"),
    [
        (GOOD + 'clsoe = "</call>"', "`clsoe` is no field of a format. Use close"),
        ('open = "<call>"', "`middle` is required"),
        (GOOD + "single = 7", "`single`"),
        (GOOD + 'other_closes = "x"', "`other_closes`"),
        (GOOD + 'bare = ["<f>"]', "`bare`"),
        ('open = ""\nmiddle = "("', "`before` or `open`"),
        ('open = "<call {name}>"\nmiddle = ">"', "{name} can stand only in `middle`"),
        (GOOD + 'arguments = "yaml"', '`arguments` must be "json", "pythonic"'),
        (GOOD + 'arguments = "pythonic"', '`close` must start with ")"'),
        (GOOD + 'arguments = {open = "<k>", middle = ">"}', "`arguments.close` is required"),
        (GOOD + 'arguments = {open = "<k>", middle = ">", close = "</k>"}', "`close` must have"),
        (GOOD + 'arguments = {quote = "~", indent = 2}', "`arguments.indent` is no field"),
    ],
)
def test_a_mistake_in_a_table_is_refused_by_name(table, named, tmp_path):
    path = tmp_path / "config.toml"
    path.write_text(f'[models.chat]\nsource = "a/b"\n[models.chat.tool_format]\n{table}\n')
    with pytest.raises(ConfigError) as refusal:
        load_settings(path, environ={})
    assert "models.chat.tool_format" in refusal.value.message
    assert named in refusal.value.message


def test_an_unknown_name_stops_the_server_at_start_up():
    settings = Settings(models={"m": {"source": "m.gguf", "tool_format": "hermez"}})
    with pytest.raises(ConfigError, match=r"models\.m\.tool_format is 'hermez'.* hermes, "):
        create_app(settings)
