import json
import os
import re
import resource
import shlex
import shutil
import socket
import ssl
import subprocess
import time
from types import SimpleNamespace

import httpx2
import psutil
import pytest

from app.cli import startup
from app.cli.main import main
from tests.e2e.server import (
    PATIENCE,
    ROOT,
    SCRIPTED_CORRAL,
    clean_environment,
    launch,
    serve_scripted,
)
from tests.fakes.pool import write_script
from tests.fakes.tiny_models import write_tiny_model


@pytest.fixture
def corral(monkeypatch, capsys, tmp_path):
    """Runs the command in this process, in an empty folder, and returns its status and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("app.cli.serve.configure_logging", lambda *_: None)
    for name in os.environ.keys() - clean_environment().keys():
        monkeypatch.delenv(name)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    def corral(*arguments):
        monkeypatch.setattr("sys.argv", ["corral", "serve", *map(str, arguments)])
        with pytest.raises(SystemExit) as raised:
            main()
        return raised.value.code, capsys.readouterr().err

    return corral


@pytest.fixture(scope="module")
def started(tiny_model):
    with launch(
        tiny_model,
        env={
            "CORRAL_MODELS__TINY__SOURCE": "overridden/by-the-flag",
            "CORRAL_MODELS__TINY__THREADS": "1",
            "CORRAL_MODELS__TINY__BATCH_THREADS": "1",
        },
    ) as server:
        server.wait_for_log("curl ")
        yield server


def test_the_printed_curl_line_gets_a_reply(started):
    if not shutil.which("curl"):
        pytest.skip("needs curl")
    command = shlex.split(re.search("curl .*", started.log)[0])
    output = subprocess.run(command, capture_output=True, check=True, timeout=PATIENCE).stdout
    reply = json.loads(output)
    assert (reply["model"], reply["object"]) == ("tiny", "chat.completion")
    assert "WARNING No API key" not in started.log


@pytest.mark.parametrize(
    ("kinds", "path"), [(["bert", "plain"], "chat/completions"), (["bert"] * 2, "embeddings")]
)
def test_the_curl_line_suits_models_that_are_not_loaded(tmp_path, kinds, path):
    for index, kind in enumerate(kinds):
        write_tiny_model(tmp_path / f"{kind}{index}.gguf", kind)
    with launch(tmp_path) as server:
        server.wait_for_log("curl ")
        _, url, _, body = shlex.split(re.search("curl .*", server.log)[0])
        assert server.model("bert0")["state"] == "unloaded"
    assert url == f"{server.url}/v1/{path}"
    assert json.loads(body)["model"].startswith(kinds[-1])


def test_the_front_is_small_and_never_loads_the_engine(started):
    front = psutil.Process(started.process.pid)
    assert front.memory_info().rss < 150e6
    if psutil.LINUX:
        mapped = [area.path for area in front.memory_maps()]
        assert [path for path in mapped if re.search("libllama|libggml|numpy|/PIL/", path)] == []


def test_it_takes_all_the_open_files_that_it_may():
    _, ceiling = before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, ceiling))
    try:
        startup.allow_many_connections()
        assert resource.getrlimit(resource.RLIMIT_NOFILE) == (ceiling, ceiling)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_an_idle_front_never_wakes(started):
    front = psutil.Process(started.process.pid)

    def sleeps_through():
        before = front.num_ctx_switches()
        time.sleep(1.5)
        return front.num_ctx_switches() == before

    started.wait_until(sleeps_through, "the front to fall idle")


def test_sources_and_flags_become_settings(corral, monkeypatch, tmp_path):
    for name in ("one.gguf", "more/a.gguf", "more/b.gguf"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    runs = []
    monkeypatch.setattr(startup, "run", lambda settings, _: not runs.append(settings))
    assert corral("one.gguf", "more", "owner/repo:q4_k_m", "--context", 64, "--port", 7) == (0, "")
    [settings] = runs
    assert settings.server.port == 7
    assert {name: (model.preload, model.context) for name, model in settings.models.items()} == {
        "one": (True, 64),
        "a": (False, 64),
        "b": (False, 64),
        "owner/repo:q4_k_m": (True, 64),
    }


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["absent.gguf"], "There is no file or folder at"),
        (["--config", "absent.toml"], "Cannot read absent.toml: No such file"),
        (["--config", "keys.toml"], "keys.txt: No such file"),
        (["--config", "tls.toml", "--port", 0], "must be a matching pair of PEM files"),
        (["a/m.gguf", "b/m.gguf"], 'would both be called "m"'),
        (["keys.toml"], "Put --config before it"),
        (["--context", 64], "--context needs a SOURCE"),
        (["--port", 99999], "command line: server.port = 99999"),
    ],
)
def test_a_mistake_is_one_line(corral, tmp_path, arguments, expected):
    for folder in "ab":
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "m.gguf").touch()
    (tmp_path / "keys.toml").write_text("server.api_keys_file = 'keys.txt'")
    (tmp_path / "tls.toml").write_text("server.tls_certificate = 'tls.toml'")
    status, errors = corral(*arguments)
    [line] = errors.splitlines()
    assert status == 1
    assert expected in line


def test_a_port_in_use_is_one_line(corral):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        status, errors = corral("--port", port)
    [line] = errors.splitlines()
    assert status == 1
    assert line.startswith(f"error: Cannot listen on 127.0.0.1:{port}: the port is in use.")


def test_it_exits_when_no_model_can_be_found(tmp_path):
    environment = {"HF_HUB_OFFLINE": "1", "CORRAL_HUB__CACHE_DIR": str(tmp_path)}
    result = subprocess.run(
        [*SCRIPTED_CORRAL, "serve", "owner/absent", "--port", "0"],
        env=clean_environment(environment),
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    listening, line = (result.stdout + result.stderr).splitlines()
    assert "Listening on" in listening
    assert result.returncode == 1
    assert "owner/absent is not in the cache" in line


def test_it_is_alive_before_it_is_ready(tmp_path):
    script = write_script(tmp_path / "m.json", load="gate", gate=str(tmp_path / "gate"))
    with serve_scripted({"m": {"source": script, "preload": True}}, wait=False) as server:
        assert server.http.get("/health").json() == {"status": "ok"}
        ready = server.http.get("/ready")
        assert (ready.status_code, ready.json()) == (503, {"status": "starting"})
        (tmp_path / "gate").touch()
        server.wait_until(lambda: server.http.get("/ready").is_success)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_tls(tmp_path):
    subprocess.run(
        shlex.split(
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1 "
            "-subj /CN=test -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
        ),
        cwd=tmp_path,
        check=True,
        capture_output=True,
    )
    tls = {"tls_certificate": tmp_path / "cert.pem", "tls_key": tmp_path / "key.pem"}
    with serve_scripted({"m": write_script(tmp_path / "m.json")}, server=tls, wait=False) as server:
        trust = ssl.create_default_context(cafile=tmp_path / "cert.pem")
        assert server.url.startswith("https://")
        reply = httpx2.get(f"{server.url}/health", verify=trust, trust_env=False, timeout=PATIENCE)
        assert reply.status_code == 200


@pytest.mark.parametrize(
    ("host", "requires_key", "warned"),
    [
        ("0.0.0.0", False, True),
        ("::", False, True),
        ("0.0.0.0", True, False),
        ("::1", False, False),
    ],
)
def test_listening_beyond_loopback_with_no_key_warns(caplog, host, requires_key, warned):
    startup.announce("http", host, 8000, requires_key)
    assert ("No API key is set" in caplog.text) == warned


def test_the_curl_line_suits_the_models_and_never_holds_the_key():
    embedder, chat = SimpleNamespace(id="e", task="embed"), SimpleNamespace(id="it's", task=None)
    assert "/v1/embeddings" in startup.curl_line("http://h", [embedder], False)
    words = shlex.split(startup.curl_line("http://h", [embedder, chat], True))
    assert words[1:4] == [
        "http://h/v1/chat/completions",
        "-H",
        "Authorization: Bearer $CORRAL_API_KEY",
    ]
    assert json.loads(words[-1])["model"] == "it's"
