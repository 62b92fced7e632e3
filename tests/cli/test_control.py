import pytest
from typer.testing import CliRunner

from app.cli.main import app
from app.core.errors import CorralError
from tests.e2e.server import serve_scripted
from tests.fakes.agent import write_agent

ADMIN = {"CORRAL_ADMIN_KEY": "root", "CORRAL_API_KEY": "ann-key"}
ANN = {"CORRAL_ADMIN_KEY": None, "CORRAL_API_KEY": "ann-key"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    source = write_agent(tmp_path_factory.mktemp("control") / "agent.json")
    keys = {"api_keys": {"ann": "ann-key", "bob": "bob-key"}, "admin_key": "root"}
    keys["key_limits"] = {"bob": {"models": ["one"]}}
    models = {"one": {"source": source, "aliases": ["first"]}, "two": source}
    with serve_scripted(models, key="root", server=keys) as server:
        yield server


@pytest.fixture
def corral(server):
    def corral(command, variables, text=None):
        env = {"CORRAL_URL": server.url, **variables}
        result = CliRunner().invoke(app, command, text, env, catch_exceptions=False)
        return [line.split() for line in result.stdout.splitlines()]

    return corral


def test_load_and_unload(server, corral):
    rows = corral("load first two", ADMIN)
    assert [row[:2] for row in rows[1:]] == [["one", "ready"], ["two", "ready"]]
    assert [row[:2] for row in corral("unload two", ADMIN)[1:]] == [["two", "unloaded"]]
    assert (server.model("one")["state"], server.model("two")["state"]) == ("ready", "unloaded")
    with pytest.raises(CorralError, match="'three' does not exist"):
        corral("load three", ADMIN)


@pytest.mark.parametrize("command", ["load one", "unload one", "reload"])
def test_a_users_key_changes_nothing(corral, command):
    with pytest.raises(CorralError, match="admin key"):
        corral(command, ANN)


def test_reload_says_what_changed_and_what_must_wait(server, corral):
    text = server.config_path.read_text()
    server.config_path.write_text("not TOML")
    with pytest.raises(CorralError, match="not valid TOML"):
        corral("reload", ADMIN)
    server.config_path.write_text(text.replace('"first"', '"first", "1"') + "hub.offline = true\n")
    lines = [" ".join(row) for row in corral("reload", ADMIN)]
    assert lines == ["Reloaded.", "Changed: one", "Restart the server to apply: hub.offline"]


def test_a_users_key_sees_the_models_and_only_its_own_requests(server, corral):
    corral("chat one", {"CORRAL_API_KEY": "bob-key", "CORRAL_ADMIN_KEY": "root"}, "Hi")
    corral("chat one", {"CORRAL_API_KEY": None, "CORRAL_ADMIN_KEY": "root"}, "Hi")
    body = {"model": "one", "messages": [{"role": "user", "content": "Hi"}]}
    for _ in range(25):
        server.http.post(
            "/v1/chat/completions", json=body, headers={"authorization": "Bearer ann-key"}
        )

    assert [row[1] for row in corral("ps --requests", ANN)[1:]] == ["ann"] * 25
    assert {row[1] for row in corral("ps --requests", ADMIN)[1:]} == {"ann", "bob", "admin"}
    own, whole = corral("ps", ANN), corral("ps", ADMIN)
    assert own == [[*row[:6], row[-1]] for row in whole[:3]]
    assert [row[-1] for row in own] == ["TASK", "generate", "generate"]
    assert "MEMORY" in whole[0]
    assert [row[0] for row in corral("ps --api-key bob-key", ANN)[1:]] == ["one"]
    with pytest.raises(CorralError, match="valid key"):
        corral("ps --api-key wrong", ANN)
