import asyncio
import hashlib
import signal

import pytest

from app.config.load import DEFAULT_SOURCES, load_settings
from tests.e2e.server import serve_scripted
from tests.fakes.hub import mock_hub
from tests.fakes.pool import jobs_of, write_script
from tests.pool.harness import until


@pytest.fixture
def model(tmp_path):
    return {"source": write_script(tmp_path / "m.json")}


async def test_models_and_limits_change_and_unchanged_workers_stay(live, model):
    loaded = model | {"preload": True}
    await live.start(models={"same": loaded, "tuned": loaded, "old": model})
    pids = [live.state.pool.status(name).pid for name in ("same", "tuned")]
    tuned = loaded | {"aliases": ["t"], "defaults": {"top_k": 3}}
    reply = await live.reload(
        models={"same": loaded, "tuned": tuned, "new": loaded},
        limits={"batch_inputs": 1, "body_size": 200},
        server={"port": 9},
    )
    assert reply.json() == {
        "models": {"added": ["new"], "changed": ["tuned"], "removed": ["old"]},
        "keys": {"added": [], "changed": [], "removed": []},
        "settings": ["limits.body_size", "limits.batch_inputs"],
        "needs_restart": ["server.port"],
    }
    assert live.metric("config_needs_restart", setting="server.port") == 1
    assert (await live.complete("t")).json()["model"] == "tuned"
    assert jobs_of(model["source"])[-1].sampling.top_k == 3
    assert [live.state.pool.status(name).pid for name in ("same", "tuned")] == pids
    assert (await live.complete("old")).status_code == 404
    assert "limits.batch_inputs" in (await live.complete("same", prompt=["a", "b"])).text
    assert (await live.complete("same", prompt="a" * 200)).status_code == 413
    await until(lambda: live.state.pool.status("new").state == "ready")
    assert (await live.reload()).json()["needs_restart"] == ["server.port"]


@pytest.mark.parametrize(
    ("text", "code", "cause"),
    [
        ("", "empty_config", "corral.toml is empty"),
        ("# All of it\n", "empty_config", "corral.toml is empty"),
        ("server.api_key = 'k'", "empty_config", "names no model"),
        ("[models.b\n", "invalid_config", "not valid TOML"),
        ("server.api_key = 'j'\nmodels.b.source = 'typo.gguf'", "invalid_config", "typo.gguf"),
        (
            "server.api_keys_file = 'no'\nmodels.b.source = 'm.json'",
            "invalid_config",
            "no: No such",
        ),
        ("models.a = {source = 'm.json', tool_format = 'hermez'}", "invalid_config", "hermes, qw"),
        ("models.a = {source = 'm.json', chat_template = '{% if %}'}", "invalid_config", "line 1"),
        ("models.b.source = 'm.json'", "no_keys_left", "without API keys"),
        ("server.admin_key = 'k'\nmodels.b.source = 'm.json'", "no_keys_left", "without API keys"),
    ],
)
async def test_a_bad_file_changes_nothing(live, model, caplog, text, code, cause):
    await live.start(models={"a": model}, server={"api_key": "k"})
    live.path.write_text(text)
    reply = await live.reload("k")
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, code)
    assert cause in reply.text
    assert cause in caplog.text
    assert live.metric("config_reloads_total", outcome=code) == 1
    assert live.metric("config_last_reload_successful") == 0
    assert live.state.pool.names() == ["a"]
    assert [(await live.complete("b", key)).status_code for key in ("k", None)] == [404, 401]


async def test_a_key_file_is_reread_and_no_key_inherits_anothers_responses(live, model, tmp_path):
    keys = tmp_path / "keys.txt"
    ka, kb, kc = (f"sk-{letter * 12}" for letter in "abc")
    keys.write_text(f"{ka}\n{kb}\n")
    await live.start(models={"a": model}, server={"api_keys_file": keys, "admin_key": "root"})
    ids = {k: (await live.post("/v1/responses", k, input="hi")).json()["id"] for k in (ka, kb)}
    keys.write_text(f"{kc}\n{kb}\n")
    assert (await live.reload("root")).is_success

    async def status(key, owner):
        headers = {"x-api-key": key}
        return (await live.http.get(f"/v1/responses/{ids[owner]}", headers=headers)).status_code

    assert [await status(ka, ka), await status(kc, ka)] == [401, 404]
    assert await status(kb, kb) == 200
    assert live.metric("key_prompt_tokens_total", key="key-3") == 0


async def test_prefixes_follow_a_key_but_never_its_place_or_name(live, model):
    async def salts(api_keys, *keys):
        await live.start(models={"a": model}, server={"api_keys": api_keys})
        for key in keys:
            await live.complete("a", key)
        return [job.cache_salt for job in jobs_of(model["source"])[-len(keys) :]]

    first, second = await salts(["ka", "kb"], "ka", "kb")
    assert await salts(["kb"], "kb") == [second] != [first]
    assert await salts({"ann": "ka"}, "ka") == [first]
    assert await salts({"ann": "kb"}, "kb") == [second]
    # Existing spill stores hold this very salt.
    assert first == f"64:{hashlib.sha256(b'ka').hexdigest()}"


def test_an_empty_file_at_the_start_is_warned_of(tmp_path, caplog):
    (path := tmp_path / "corral.toml").touch()
    load_settings(path, environ={})
    load_settings(path, environ={"CORRAL_API_KEY": "k"})
    keyless, keyed = caplog.messages
    assert all(part in keyless for part in (str(path), *DEFAULT_SOURCES, "no API key is set"))
    assert "no API key" not in keyed


async def test_it_is_not_ready_while_no_model_can_serve(live, tmp_path):
    broken = {"source": write_script(tmp_path / "m.json", load="fail"), "preload": True}
    await live.start(models={"a": broken}, server={"api_key": "k"})
    reply = await live.http.get("/ready", headers={"x-api-key": "k"})
    assert (reply.status_code, reply.json()["status"]) == (503, "failed")
    assert "The script says no" in reply.json()["cause"]
    anonymous = await live.http.get("/ready")
    assert anonymous.status_code == 503
    assert "script" not in anonymous.text
    write_script(tmp_path / "m.json")
    for _ in range(1200):
        if (reply := await live.http.get("/ready")).is_success:
            break
        await asyncio.sleep(0.1)
    assert reply.json() == {"status": "ok"}


async def test_it_is_ready_while_any_model_might_serve(live, model, tmp_path):
    broken = {"source": write_script(tmp_path / "b.json", load="fail"), "preload": True}
    await live.start(models={"a": broken, "b": model})
    assert (await live.http.get("/ready")).is_success


def test_sighup_reloads(model):
    with serve_scripted({"first": model}) as server:
        text = server.config_path.read_text()
        for new, line in (("", "changed nothing"), (text.replace("first", "next"), "Reloaded")):
            server.config_path.write_text(new)
            server.process.send_signal(signal.SIGHUP)
            server.wait_for_log(line)
        assert server.model("next")["state"] == "unloaded"


async def test_the_status_says_what_the_last_reload_left_undone(live, model):
    async def status():
        return (await live.http.get("/admin/reload")).json()

    models = {"a": model}
    await live.start(models=models)
    assert await status() == {"error": None, "needs_restart": []}
    await live.reload(models=models, server={"port": 1})
    refusal = await live.reload(models=models, limits={"nonsense": 1})
    message = refusal.json()["error"]["message"]
    assert await status() == {"error": message, "needs_restart": ["server.port"]}
    await live.reload(models=models)
    assert await status() == {"error": None, "needs_restart": []}


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("m/chat.guff", "There is no file or folder at"),
        ("m/chat", "not found on the Hub or on disk"),
        ("o/r:Q4_1", "Did you mean Q4_0"),
        ("m/page.gguf", "is not a script"),
        ("m", "holds several models"),
        ("empty", "holds no GGUF model"),
    ],
)
async def test_a_working_model_is_not_given_up_for_a_mistyped_source(
    live, tmp_path, monkeypatch, source, cause
):
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    for folder in ("m", "empty"):
        (tmp_path / folder).mkdir()
    write_script(chat := tmp_path / "m/chat.gguf")
    (tmp_path / "m/page.gguf").write_text("<html>")
    with mock_hub() as remote:
        for name in ("o/r", "m/published"):
            remote.publish(name, {"r-Q4_0.gguf": chat.read_bytes()})
        live.hub["endpoint"] = remote.url
        await live.start(models={"a": {"source": "m/chat.gguf", "preload": True}})
        pid = live.state.pool.status("a").pid
        reply = await live.reload(models={"a": {"source": source, "preload": True}})
        assert (reply.status_code, cause in reply.text) == (400, True), reply.text
        assert (await live.complete("a")).is_success
        assert live.state.pool.status("a").pid == pid
        if source == "m/chat":
            assert (await live.reload(models={"a": {"source": "m/published"}})).is_success
            assert not remote.downloads
