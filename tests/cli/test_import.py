import ast
import json
import os
import shlex
import tomllib
from importlib.util import find_spec
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from app.cli.main import app
from app.config.keys import named_keys
from app.config.load import load_settings
from app.core.errors import ConfigError
from tests.e2e.server import launch
from tests.fakes.tiny_models import write_tiny_model

PYTHON = "python -m llama_cpp.server"
LONG_KEY = "sk-8f3a61c2d94b47e0"


class Imported:
    """The output of `corral import`, which must load from any folder."""

    def __init__(self, *words):
        result = CliRunner().invoke(app, ["import", *map(str, words)], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        self.text = result.stdout
        self.path = Path("elsewhere", "corral.toml").absolute()
        self.path.parent.mkdir(exist_ok=True)
        self.path.write_text(self.text)
        self.settings = load_settings(self.path, environ={})
        self.table = tomllib.loads(self.text)
        self.name, self.model = next(iter(self.settings.models.items()))
        lines = (line for line in self.text.splitlines() if line.startswith("#"))
        self.comments = " ".join(line.lstrip("# ") for line in lines)


def imported(command):
    return Imported("--", *shlex.split(command))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """An empty working folder, and none of the variables that either server reads."""
    monkeypatch.chdir(tmp_path)
    kept = {"PATH", "HOME", "PYTHONPATH", "PYTEST_CURRENT_TEST", "XDG_STATE_HOME"}
    for name in os.environ.keys() - kept:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    return tmp_path


def test_a_usual_command_line(folder):
    result = imported(
        "./llama-server -m m/qwen.gguf -a qwen,gpt-4o -c 32768 -ngl 99 -fa on -ctk q8_0 --jinja "
        "--temp 0.6 --top_k 20 --host 0.0.0.0 --port 8080 --api-key one,two --n-cpu-moe 12"
    )
    assert result.table == {
        "pool": {"accept_any_name": True},
        "server": {"host": "0.0.0.0", "port": 8080, "api_keys": ["one", "two"]},
        "models": {
            "qwen": {
                "source": f"{folder}/m/qwen.gguf",
                "aliases": ["gpt-4o"],
                "preload": True,
                "context": 32768,
                "flash_attention": True,
                "cache_type_k": "q8_0",
                "defaults": {
                    "temperature": 0.6,
                    "top_k": 20,
                    "top_p": 0.95,
                    "min_p": 0.05,
                    "samplers": [
                        *("penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p"),
                        *("xtc", "temperature"),
                    ],
                },
            }
        },
    }
    for said in ("-ngl 99", "gpu_layers = 99", "--jinja", "--n-cpu-moe 12", "There is no"):
        assert said in result.comments
    assert [path.name for path in folder.iterdir()] == ["elsewhere"]


@pytest.mark.parametrize(
    ("flags", "key", "value"),
    [
        ("-c 16384 -np 4", "context", 4096),
        ("-c 16384 -np 4", "cache_tokens", 16384),
        ("-c 16384 -np 4 -kvu", "context", 16384),
        ("-c 16384 --kv-unified-per-slot 2048", "context", 2048),
        ("-c 0", "context", None),
        ("-c 1024 --ctx-size=2048", "context", 2048),
        ("-ngl 0", "devices", ()),
        ("-dev CUDA0,CUDA1", "devices", ("CUDA0", "CUDA1")),
        ("-dev none", "devices", ()),
        ("-fa -t 2", "flash_attention", True),
        ("-fa auto", "flash_attention", None),
        ("-nkvo", "offload_kv", False),
        ("--no-mmap", "mmap", False),
        ("-lm mlock", "mmap", False),
        ("-lm mmap+mlock", "mlock", True),
        ("-lm dio", "mmap", False),
        ("-cmoe --moe-cache-mib 4096", "moe_cache_size", 2**32),
        ("--moe-cache-mib 512 --moe-cache-cpu-share 0.5", "moe_cache_cpu_share", 0.5),
        ("--moe-cache-cpu-share 0.5", "moe_cache_cpu_share", None),
        ("--spec-type ngram-mod,draft-mtp", "mtp_head", True),
        ("--spec-type ngram-mod", "mtp_head", None),
        ("--rope-scale 4", "rope_freq_scale", 0.25),
        ("--no-mmproj", "projector", ""),
        ("--reranking", "pooling", "rank"),
        ("-hfd a/b:Q8_0", "draft_source", "a/b:Q8_0"),
        ("--chat-template chatml", "chat_template", None),
        ("--chat-template-file t --chat-template '{{ x }}'", "chat_template", "{{ x }}"),
        ("-n 99", "defaults.max_tokens", 99),
        ("-n 99 -n -1", "defaults.max_tokens", None),
        ("-s -1", "defaults.seed", None),
        (r"-r '\nÉ:' -r -end", "defaults.stop", ("\nÉ:", "-end")),
        ("--dry-sequence-breaker none", "defaults.dry_sequence_breakers", ()),
        ("--samplers 'Top-K;temp;nucleus'", "defaults.samplers", ("top_k", "temperature", "top_p")),
        ("--sampler-seq tam", "defaults.samplers", ("temperature", "min_p")),
        ("--mirostat 2", "defaults.samplers", ("temperature",)),
        ("--embedding", "defaults.temperature", None),
        ("--reasoning-budget 0", "defaults.thinking_budget", 0),
        (
            """-rea off --chat-template-kwargs '{"a": [1]}' --reasoning-effort low""",
            "defaults.chat_template_kwargs",
            {"enable_thinking": False, "a": [1], "reasoning_effort": "low"},
        ),
    ],
)
def test_a_flag_becomes_a_setting(flags, key, value):
    found = imported(f"llama-server -m m.gguf {flags}").model
    for part in key.split("."):
        found = getattr(found, part)
    assert found == value


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("-ctk f8_e4m3", "f8_e4m3"),
        ("--from-the-future 1 2 -t 1", "--from-the-future 1 2: Corral does not know"),
        ("--mlock stray", "stray: This word belongs to no flag"),
        ("--host /run/llama.sock", "/run/llama.sock"),
        ("--samplers 'adaptive_p;top_k'", "does not have the sampler"),
        ("""--chat-template-kwargs '{"a": null}'""", "cannot hold a null"),
        ("--grammar 'a\n[server]\nport = 1\x7f'", r"a\n[server]\nport = 1"),
        ("-md eagle3-m.gguf", "EAGLE-3"),
    ],
)
def test_what_cannot_be_carried_over_is_a_comment(flags, said):
    result = imported(f"llama-server -m m.gguf {flags}")
    assert said in result.comments
    assert (result.settings.server.host, result.settings.server.port) == ("127.0.0.1", 9931)


@pytest.mark.parametrize(
    ("command", "name", "aliases", "source"),
    [
        ("llama-server -m /m/a.b-00001-of-00002.gguf", "a.b", 1, "/m/a.b-00001-of-00002.gguf"),
        ("llama-server -hf o/r:Q8_0", "o/r:Q8_0", 0, "o/r:Q8_0"),
        ("llama-server -hf o/r:Q8_0 -hff f.gguf -a 'x\"y'", 'x"y', 0, "o/r:f.gguf"),
        ("llama-server --gpt-oss-20b-default", *(["ggml-org/gpt-oss-20b-GGUF", 0] * 2)[:3]),
        ("-m /m.gguf", "m", 1, "/m.gguf"),
        ("docker run --name llama-server -m 8g i/llama.cpp:server -m /m.gguf", "m", 1, "/m.gguf"),
        ("--model /m.gguf --model_alias x", "x", 0, "/m.gguf"),
        (f"{PYTHON} --hf_model_repo_id o/r --model '*q8_0.gguf'", "o/r", 1, "o/r:Q8_0"),
    ],
)
def test_names_and_sources(command, name, aliases, source):
    result = imported(command)
    assert (result.name, len(result.model.aliases), result.model.source) == (name, aliases, source)


def test_a_chat_model_that_was_served_for_embeddings_still_embeds(tiny_model):
    assert imported(f"llama-server -m {tiny_model} --embedding").model.pooling == "mean"
    assert (
        imported(f"llama-server -m {tiny_model} --embedding --pooling last").model.pooling == "last"
    )


def test_adapters(folder):
    model = imported("llama-server -m m.gguf --lora a.gguf --lora-scaled b/a.gguf:0.5").model
    adapters = [(each.path, each.scale, each.fixed) for each in model.adapters.values()]
    assert adapters == [(folder / "a.gguf", 1, True), (folder / "b/a.gguf", 0.5, True)]


def test_flags_override_variables_which_override_the_system_config(folder, monkeypatch):
    (folder / "llama.cpp").mkdir()
    (folder / "llama.cpp/config.ini").write_text("[*]\nthreads = 1\ntop-k = 1\ntop-p = 0.1\n")
    monkeypatch.setenv("LLAMA_ARG_TOP_K", "2")
    monkeypatch.setenv("LLAMA_ARG_THREADS", "2")
    monkeypatch.setenv("LLAMA_ARG_RERANKING", "0")
    monkeypatch.setenv("LLAMA_ARG_NO_KV_OFFLOAD", "0")
    result = imported(
        "LLAMA_ARG_MODEL=m.gguf LLAMA_API_KEY=k HIP_VISIBLE_DEVICES=1 llama-server -t 3"
    )
    model = result.model
    assert (model.threads, model.defaults.top_k, model.defaults.top_p) == (3, 2, 0.1)
    assert (model.pooling, model.offload_kv) == (None, False)
    assert list(named_keys(result.settings.server).values()) == ["k"]
    assert "HIP_VISIBLE_DEVICES" in result.comments


def test_a_models_file_limits_the_context_and_replaces_default_sampling():
    write_tiny_model("m.gguf", context=512, describe=lambda writer: writer.add_sampling_temp(0.3))
    model = imported("llama-server -m m.gguf -c 4096").model
    assert (model.context, model.defaults.temperature, model.defaults.top_k) == (512, None, 40)
    write_tiny_model("e.gguf", "bert", context=512)
    assert imported("llama-server -m e.gguf -c 8192 -np 2").table["models"]["e"].keys() == {
        *("source", "aliases", "context", "preload")
    }


@pytest.mark.parametrize(("keys", "stays"), [([LONG_KEY], True), ([LONG_KEY, "short"], False)])
def test_a_key_file_gives_the_same_keys(keys, stays):
    Path("keys").write_text("# Ours\n" + "\n".join(keys))
    server = imported("llama-server -m m.gguf --api-key-file keys").settings.server
    assert list(named_keys(server).values()) == keys
    assert bool(server.api_keys_file) == stays


def test_a_router_with_a_folder_and_presets(folder):
    for name in ("one.gguf", "two/weights.gguf", "two/mmproj.gguf"):
        (path := folder / "all" / name).parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    Path("p.ini").write_text(
        "version = 1\n[*]\nc = 1024 ; all\ntemp = 0.1\n[one]\n  c = 2048\nport = 1\n"
        "no-mmap = true\n[o/r:Q8_0]\n[own]\nm = /own.gguf\nLLAMA_ARG_TOP_K = 3\n"
        "load-on-startup = true\n[lost]\nc = 8\n"
    )
    result = imported(
        "llama-server --models-dir all --models-preset p.ini --temp 0.5 --models-max 2"
    )
    models = result.settings.models
    assert {name: (m.context, m.mmap, m.preload) for name, m in models.items()} == {
        "one": (2048, False, False),
        "two": (1024, True, False),
        "o/r:Q8_0": (1024, True, False),
        "own": (1024, True, True),
    }
    assert {model.defaults.temperature for model in models.values()} == {0.5}
    assert (models["own"].defaults.top_k, result.settings.pool.max_models) == (3, 2)
    assert "[lost]" in result.comments
    assert result.settings.server.port == 9931
    assert list(Imported("p.ini").settings.models) == ["o/r:Q8_0", "own"]


@pytest.mark.parametrize(
    "text",
    [
        "#!/bin/sh\n# Don't run llama-server -m old\nexport LLAMA_ARG_THREADS=2\n"
        "pkill llama-server\n"
        "$HOME/llama-server -m 'a b.gguf' \\\r\n  -r '<|$|>' -a x#y -c 512 2>&1 | tee log # ok\n",
        '[Unit]\nDescription=llama-server\n[Service]\nEnvironment="LLAMA_ARG_THREADS=2"\n'
        "ExecStart=/bin/llama-server -m \"a b.gguf\" -r '<|$|>' -a x#y \\\n -c 512\n",
    ],
)
def test_a_script_or_a_unit(folder, text):
    Path("start").write_text(text)
    result = Imported("start")
    model = result.model
    assert (result.name, model.source) == ("x#y", f"{folder}/a b.gguf")
    assert (model.threads, model.context, model.defaults.stop) == (2, 512, ("<|$|>",))
    assert "no flag" not in result.comments


@pytest.mark.parametrize("write", [json.dumps, yaml.safe_dump])
def test_the_python_servers_config(folder, monkeypatch, write):
    monkeypatch.setenv("PORT", "1234")
    first = {"model": "a.gguf", "model_alias": "gpt-3.5", "n_ctx": 4096, "type_k": 8, "seed": 5}
    second = {"model": "/b.gguf", "clip_model_path": "/p.gguf", "n_gpu_layers": 0, "type_v": None}
    table = {"host": "::", "port": 1, "api_key": "k", "models": [first, second, second]}
    path = folder / "old" / ("c.json" if write is json.dumps else "c.yml")
    path.parent.mkdir()
    path.with_name("a.gguf").touch()
    path.write_text(write(table))
    result = Imported(path)
    settings = result.settings
    assert result.table["server"] == {"host": "::", "port": 1234, "api_key": "k"}
    assert (len(settings.models), settings.pool.default_model) == (3, "gpt-3.5")
    a, b = result.model, settings.models["b"]
    assert (a.source, a.context, a.cache_type_k) == (f"{folder}/old/a.gguf", 4096, "q8_0")
    assert (a.preload, a.defaults.repeat_penalty, a.defaults.seed) == (True, 1.1, None)
    assert (b.preload, b.aliases, b.projector, b.devices) == (False, ("/b.gguf",), "/p.gguf", ())


def test_the_python_servers_flags():
    result = imported(
        f"N_CTX=512 {PYTHON} --model m.gguf --use_mmap False --tensor_split 3 1 --numa true "
        """--chat_template_kwargs '{"enable_thinking": false}' --lora_path /l.gguf"""
    )
    model = result.model
    assert (model.context, model.mmap, model.numa) == (512, False, "distribute")
    assert model.defaults.chat_template_kwargs == {"enable_thinking": False}
    assert model.adapters["lora"].fixed
    assert "tensor_split = [3.0, 1.0]" in result.comments


def test_every_setting_in_the_python_servers_source_is_accounted_for():
    source = Path(find_spec("llama_cpp").origin).parent / "server" / "settings.py"
    nodes = ast.walk(ast.parse(source.read_text()))
    names = {node.target.id for node in nodes if isinstance(node, ast.AnnAssign)} - {"models"}
    assert len(names) > 50
    for name in names - {"model_alias", "ssl_keyfile"}:
        text = imported(f"{PYTHON} --model /m.gguf --{name} 16").text
        assert name in text
        assert "does not know" not in text


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("c.json", '{"models": [{"model": "a"},]}', "not valid JSON.*line 1"),
        ("c.yaml", "api_key: secret: x\n", r"not valid YAML: line 1, [a-z ]*\.$"),
        ("c.yaml", "models:\n  a: {cmd: x}\n", "list of `models`"),
        ("c.json", "[]", "list of `models`"),
        ("c.json", '{"models": [{"n_ctx": 8}]}', "Model 1 has no `model`"),
        ("c.yaml", "models: [{model: a, model_alias: 3.10}]", "model_alias must be text"),
        ("c.json", '{"api_key": "two words", "models": [{"model": "a"}]}', "carry over api_key"),
        ("p.ini", "[a]\nmodel /a.gguf\n", "line 2"),
        ("p.ini", "[a]\nModel = /a.gguf\n", "lower case"),
        ("s.sh", "llama-server -m $MODEL", "shell's variables"),
        ("s.sh", "LLAMA_API_KEY=$(cat key)\nllama-server -m a", "shell's variables"),
        ("s.sh", "llama-server -m a &\nllama-server -m b", "2 commands"),
        ("s.sh", "llama-server --port 1", "names no model"),
        ("s.sh", "llama-server -m a -c many", "expected a number"),
        ("s.sh", "llama-server -m a --api-key", "needs a value"),
        ("s.sh", "llama-server -m a --ssl-key-file k", "needs server.tls_certificate"),
    ],
)
def test_a_mistake_is_one_clear_error(name, text, words):
    Path(name).write_text(text)
    with pytest.raises(ConfigError, match=words):
        Imported(name)


def test_the_config_serves_the_old_name_with_the_old_key(tiny_model):
    result = imported(f"llama-server -m {tiny_model} -c 512 -t 1 -n 3 --api-key k --api-prefix /p")
    with launch("--config", result.path, key="k") as server:
        body = {"model": str(tiny_model), "messages": [{"role": "user", "content": "Hi"}]}
        reply = server.http.post("/p/v1/chat/completions", json={**body, "ignore_eos": True})
        assert reply.json()["usage"]["completion_tokens"] == 3
        assert server.model("tiny")["context"] == 512
        assert server.http.get("/v1/models", headers={"authorization": ""}).status_code == 401


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("serve -m m.gguf", "-m: Name the file"),
        ("serve m.gguf -ngl 99", "-ngl: Leave it out"),
        ("serve -c 4096", "-c: Use --context"),
        ("serve -ctk q8_0", "models.NAME.cache_type_k"),
        ("serve -hf o/r", "-hf: Name the repository"),
        ("serve --rerank", "models.NAME.pooling"),
        ("serve --model=m.gguf --n_ctx 8", "(?s)--n_ctx: Use --context.*import -- python -m"),
        ("plan m.gguf -c 4096", "-c: Use --context"),
        ("serve --config old.json", "corral import old.json"),
    ],
)
def test_another_servers_flag_says_what_to_use(command, words, monkeypatch):
    monkeypatch.setattr("app.cli.serve.configure_logging", lambda *_: None)
    Path("old.json").write_text("{}")
    with pytest.raises(ConfigError, match=words):
        CliRunner().invoke(app, command.split(), catch_exceptions=False)


def test_a_mistyped_flag_is_not_blamed_on_another_server():
    result = CliRunner().invoke(app, ["serve", "--log-levl", "info"], catch_exceptions=False)
    assert "--log-level" in result.output
