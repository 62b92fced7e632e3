import re
import tomllib

from app.config.load import load_settings
from app.config.problems import all_keys
from app.config.settings import Limits, Settings
from tests.e2e.server import ROOT

EXAMPLE = ROOT / "config.example.toml"
LINES = EXAMPLE.read_text().splitlines()
NAMED_TABLES = [("models",), ("adapters",), ("key_limits",)]


def uncommented(lines):
    return tomllib.loads("\n".join(re.sub(r"^#(?=\S)", "", line) for line in lines))


def keys_of(table, prefix=()):
    for name, value in table.items():
        key = (*prefix, "NAME" if prefix[-1:] in NAMED_TABLES else name)
        yield key
        if isinstance(value, dict):
            yield from keys_of(value, key)


def test_it_loads_as_it_is():
    settings = load_settings(EXAMPLE, environ={})
    assert list(settings.models) == ["chat", "embed"]


def test_no_key_is_missing_and_every_value_is_valid():
    table = uncommented(LINES)
    assert set(all_keys()) - set(keys_of(table)) == set()
    Settings.model_validate(table)


def test_every_key_is_explained():
    assert [line for line in LINES if re.match(r"#\w+ = ", line) and "  # " not in line] == []


def test_the_defaults_that_it_states_are_the_real_ones():
    stated = uncommented(line for line in LINES if "# e.g." not in line)
    stated["models"]["chat"]["adapters"]["sql"]["path"] = "a.gguf"
    bare = tomllib.loads(EXAMPLE.read_text())
    bare["server"]["key_limits"] = {"alice": {}}
    bare["models"]["chat"]["adapters"] = {"sql": {"path": "a.gguf"}}
    assert (
        Settings.model_validate(stated).model_dump() == Settings.model_validate(bare).model_dump()
    )


def test_it_states_every_limit_and_its_default():
    stated = uncommented(line for line in LINES if "# e.g." not in line)["limits"]
    assert stated.keys() == Limits.model_fields.keys()
    assert Limits(**stated) == Limits()
