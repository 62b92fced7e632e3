import json
import sys
import tomllib

import pytest

from app.cli.main import main
from tests.e2e.server import serve_scripted
from tests.fakes.pool import write_script

KEY = "a-secret"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("connect")
    models = {
        "embed": write_script(folder / "embed", task="embed"),
        "org/big:Q4_0": write_script(folder / "big", context=131_072, vision=True),
        # Its load falls back to half of the context that it asks for.
        "small": {
            "source": write_script(folder / "small", context=16_384, load="out_of_memory"),
            "aliases": ["mini"],
        },
    }
    with serve_scripted(models, key=KEY, server={"api_key": KEY}) as server:
        yield server


@pytest.fixture
def connect(server, tmp_path, monkeypatch, capsys):
    for name in ("CODEX_HOME", "CLAUDE_CONFIG_DIR", "XDG_CONFIG_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))

    def run(*arguments, url=f"{server.url}/v1/"):
        options = ["--url", url, "--api-key", KEY]
        monkeypatch.setattr(sys, "argv", ["corral", "connect", *arguments, *options])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("agent", "parse", "context"),
    [
        ("codex", tomllib.loads, lambda s: s["model_context_window"]),
        ("claude", json.loads, lambda s: int(s["env"]["CLAUDE_CODE_MAX_CONTEXT_TOKENS"])),
        (
            "opencode",
            json.loads,
            lambda s: s["provider"]["corral"]["models"]["org/big:Q4_0"]["limit"]["context"],
        ),
    ],
)
def test_it_prints_the_default_models_settings_and_writes_nothing(
    connect, server, tmp_path, agent, parse, context
):
    code, settings, advice = connect(agent)
    assert (code, context(parse(settings))) == (0, 131_072)
    assert server.url in settings and "/v1/v1" not in settings
    assert "CORRAL_API_KEY" in settings and KEY not in settings + advice
    assert "warning" not in advice
    assert not list(tmp_path.iterdir())


def test_an_address_with_no_scheme_gets_one_in_the_settings(connect, server):
    _, settings, _ = connect("claude", url=server.url.removeprefix("http://"))
    assert json.loads(settings)["env"]["ANTHROPIC_BASE_URL"] == server.url


def test_a_short_context_is_the_real_one_and_comes_with_the_setting_to_raise(connect):
    _, settings, advice = connect("codex", "--model", "mini")
    assert tomllib.loads(settings)["model_context_window"] == 8192
    assert "small has a context of 8,192 tokens" in advice
    assert "`context = 32768`" in advice


@pytest.mark.parametrize(("model", "cause"), [("embed", "is for embeddings"), ("nope", "nope")])
def test_a_model_that_cannot_chat_is_refused(connect, model, cause):
    code, settings, advice = connect("claude", "--model", model)
    assert (code, settings) == (1, "")
    assert cause in advice


OWN_TOML = """\
# Mine.
model = "older"
when = 2026-01-02T03:04:05Z
hooks = [{ run = ["a", "é\\n"], on = true }, { limit = inf }]
[projects."/a b"]
[model_providers.corral]
stream_max_retries = 2
"""


def test_writing_keeps_what_was_there(connect, tmp_path):
    path = tmp_path / ".codex" / "corral.config.toml"
    path.parent.mkdir()
    path.write_text(OWN_TOML)
    ours, own = tomllib.loads(connect("codex")[1]), tomllib.loads(OWN_TOML)
    ours["model_providers"]["corral"]["stream_max_retries"] = 2
    for _ in range(2):
        assert connect("codex", "--write")[:2] == (0, "")
        assert tomllib.loads(path.read_text()) == own | ours
        assert [backup.read_text() for backup in path.parent.glob("*.bak")] == [OWN_TOML]


@pytest.mark.parametrize("text", ["{oops", "[]"])
def test_a_file_that_makes_no_sense_is_left_alone(connect, tmp_path, monkeypatch, text):
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(tmp_path))
    (tmp_path / "corral.json").write_text(text)
    code, _, advice = connect("claude", "--write")
    assert (code, (tmp_path / "corral.json").read_text()) == (1, text)
    assert "move it away" in advice


def test_codexs_catalogue_follows_the_loaded_models(connect, server):
    connect("codex", "--model", "small")
    server.http.post("/admin/models/load", json={"model": "embed"})
    models = {each["slug"]: each for each in server.http.get("/codex/models").json()["models"]}
    assert set(models) == {"org/big:Q4_0", "small", "mini"}
    assert (models["mini"]["context_window"], models["mini"]["input_modalities"]) == (
        8192,
        ["text"],
    )
