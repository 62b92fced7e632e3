import pytest

from app.config.load import DEFAULT_SOURCES, load_settings
from app.core.errors import ConfigError

SAMPLE = """\
# Café
[server]
port = 9001
[models."qwen2.5-Café"]
source = "owner/repo:q4_k_m"
chat_template = '''a
b'''
"""


@pytest.fixture
def load(tmp_path):
    def load(text="[server]", flags=None, **environ):
        path = tmp_path / "corral.toml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_settings(path, flags, environ)

    return load


def test_with_nothing_set_it_preloads_the_default_models_on_loopback():
    settings = load_settings(environ={})
    assert (settings.server.host, settings.server.port) == ("127.0.0.1", 8000)
    assert [(name, m.source, m.preload) for name, m in settings.models.items()] == [
        (source, source, True) for source in DEFAULT_SOURCES
    ]


def test_flags_beat_variables_which_beat_the_file(load):
    text = "[server]\nport = 1\nhost = 'file'\nheartbeat = 3"
    server = load(text, {"server": {"port": 3}}, CORRAL_PORT="2", CORRAL_HOST="variable").server
    assert (server.port, server.host, server.heartbeat) == (3, "variable", 3)
    assert server.drain_timeout == 30


def test_a_variable_can_name_the_file(tmp_path):
    (tmp_path / "a.toml").write_text(SAMPLE)
    assert load_settings(environ={"CORRAL_CONFIG": str(tmp_path / "a.toml")}).server.port == 9001


@pytest.mark.parametrize("name", ["CORRAL_PORT", "CORRAL_SERVER_PORT", "CORRAL_SERVER__PORT"])
def test_spellings_of_a_variable(load, name):
    assert load(**{name: " 9 "}).server.port == 9


def test_variables_reach_models_lists_and_tables(load):
    settings = load(
        SAMPLE,
        CORRAL_MODELS__QWEN2_5_CAFÉ__DEFAULTS__TOP_K="7",
        CORRAL_MODELS__NEW__SOURCE="a/b",
        CORRAL_MODELS__NEW__TENSOR_SPLIT="3, 1",
        CORRAL_MEMORY_BUDGET='{"CUDA0": "1GB"}',
    )
    assert settings.models["qwen2.5-Café"].defaults.top_k == 7
    assert settings.models["qwen2.5-Café"].source == "owner/repo:q4_k_m"
    assert settings.models["new"].tensor_split == (3, 1)
    assert settings.pool.memory_budget == {"CUDA0": 10**9}


def test_what_compose_and_kubernetes_inject_is_ignored(load, caplog):
    settings = load(
        CORRAL_PORT="tcp://10.0.0.1:8000",
        CORRAL_SERVICE_HOST="10.0.0.1",
        CORRAL_SERVICE_PORT="8000",
        CORRAL_PORT_8000_TCP_PORT="8000",
        CORRAL_API_KEY="",
    )
    assert settings == load()
    assert caplog.messages == []


def test_a_misspelt_variable_gets_a_suggestion(load, caplog):
    load(CORRAL_APIKEYS="secret", CORRAL_CACHE_DIR="a")
    assert caplog.messages == [
        "CORRAL_APIKEYS is ignored. Did you mean CORRAL_API_KEYS?",
        "CORRAL_CACHE_DIR is ignored. Did you mean CORRAL_HUB__CACHE_DIR?",
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_any_editor_may_save_the_file(load, encoding, newline):
    assert load(SAMPLE.replace("\n", newline).encode(encoding)) == load(SAMPLE)


def test_paths_start_at_the_file_or_at_home_but_a_variables_at_the_working_folder(
    load, tmp_path, monkeypatch
):
    for folder in ("mes modèles/a", "elsewhere"):
        (tmp_path / folder).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "elsewhere")
    monkeypatch.setenv("HOME", "/home/me")
    text = """
        hub.cache_dir = "~/cache"
        models.file = { source = "a b.GGUF", adapters.x.path = "x.gguf" }
        models.folder.source = "mes modèles/a"
        models.hub.source = "owner/repo:model.gguf"
        models.home.source = "~/m"
    """
    settings = load(text, CORRAL_POOL__SPILL_DIR="kv")
    assert [model.source for model in settings.models.values()] == [
        f"{tmp_path}/a b.GGUF",
        f"{tmp_path}/mes modèles/a",
        "owner/repo:model.gguf",
        "/home/me/m",
    ]
    assert settings.models["file"].adapters["x"].path == tmp_path / "x.gguf"
    assert str(settings.hub.cache_dir) == "/home/me/cache"
    assert settings.pool.spill_dir == tmp_path / "elsewhere/kv"


@pytest.mark.parametrize(
    ("key", "typed", "value"),
    [
        ("pool.spill_size", '"8GB"', 8 * 10**9),
        ("pool.spill_size", '"8 GiB"', 8 * 2**30),
        ("pool.spill_size", '"1.5gi"', 3 * 2**29),
        ("pool.spill_size", '"512M"', 512 * 10**6),
        ("pool.spill_size", '"100"', 100),
        ("pool.idle_timeout", '"5m"', 300),
        ("pool.idle_timeout", '"1h 30 Min"', 5400),
        ("pool.idle_timeout", '"250ms"', 0.25),
        ("pool.idle_timeout", "7", 7),
        ("server.log_format", '" JSON"', "json"),
        ("server.public_metrics", '"Yes"', True),
        ("server.root_path", '"llm/"', "/llm"),
        ("server.cors_origins", '"HTTPS://A.example:443/"', ("https://a.example",)),
    ],
)
def test_values_as_people_type_them(load, key, typed, value):
    section, name = key.split(".")
    assert getattr(getattr(load(f"{key} = {typed}"), section), name) == value


def test_choices_in_any_case(load):
    text = "[models.a]\nsource='a/b'\ncache_type_k='Q8_0'\nattention='Non-Causal'\n"
    model = load(text + "defaults = {samplers = ['Top-K'], mirostat = '2'}").models["a"]
    assert (model.cache_type_k, model.attention) == ("q8_0", "non_causal")
    assert (model.defaults.samplers, model.defaults.mirostat) == (("top_k",), 2)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[server]\nprot = 1", "server.prot: unknown key. Did you mean port?"),
        ("[Server]\nport = 1", "Server: unknown key. Did you mean server?"),
        ("[pool]\nMax-Models = 1", "Did you mean max_models?"),
        ("port = 1", "It belongs in [server]."),
        ("[models.a]\nsorce = 'a/b'", "models.a.sorce: unknown key. Did you mean source?"),
        ("[models.a]\nsource = 'a/b'\ntop_k = 1", "It belongs in [models.NAME.defaults]."),
        ("[models.qwen2.5]\nsource = 'a/b'", 'as in [models."qwen2.5"]'),
        ("[models.a]\ncontext = 64", "models.a.source: this key is required."),
        ("[[models]]\nsource = 'a/b'", "models: expected a table, as in config.example.toml."),
        ("pool.max_models = '8k'", 'pool.max_models = "8k": expected a whole number'),
        ("limits.body_size = -1", "limits.body_size = -1: expected a size"),
        ("server.port = 70000", "server.port = 70000: input should be less than or equal to 65535"),
        ("server.port = true", "server.port = true: true and false have no meaning here."),
        ("pool.spill_size = '1,5 GB'", 'pool.spill_size = "1,5 GB": expected a size'),
        ("pool.idle_timeout = '5 months'", 'pool.idle_timeout = "5 months": expected seconds'),
        ("pool.idle_timeout = '1h30'", "expected seconds"),
        ("pool.idle_timeout = nan", "finite"),
        ("server.cors_origins = ['localhost:3000']", "an origin such as"),
        ("server.cors_origins = ['http://localhost*']", "an origin such as"),
        ("pool.rpc_servers = ['gpu-box']", '"gpu-box" is not HOST:PORT'),
        ("pool.rpc_servers = ['a:1', 'a:1']", '"a:1" is listed twice'),
        ("```toml\n[server]\n```", "Remove the Markdown fences"),
        ("server.tls_key = 'key.pem'", "needs server.tls_certificate"),
        ("pool.default_model = 'caht'\nmodels.chat.source = 'a/b'", "Did you mean chat?"),
        ("models.a.source = 'a/b'\nmodels.b = {source='a/b', aliases=['a']}", "already names a"),
        ("[server]\nhost = \u201cx\u201d", "line 2, column 8). Replace the curly quotes"),
        ("[pool]\nspill_size = 8GB", "Put the value of spill_size in quotes"),
        ('hub.cache_dir = "C:\\Users"', "'single quotes'"),
        ("\n# Café".encode("cp1252"), "line 2 is not UTF-8"),
    ],
)
def test_a_fault_is_one_line_with_the_file_the_key_and_the_cause(load, tmp_path, text, expected):
    with pytest.raises(ConfigError) as raised:
        load(text)
    message = raised.value.message
    assert message.startswith(str(tmp_path / "corral.toml"))
    assert expected in message
    assert "\n" not in message


def test_a_fault_is_blamed_on_the_layer_that_has_it(load):
    with pytest.raises(ConfigError, match=r'^CORRAL_PORT: server.port = "http"'):
        load(SAMPLE, CORRAL_PORT="http")
    with pytest.raises(ConfigError, match=r"^command line: server.port = -1"):
        load(SAMPLE, {"server": {"port": -1}}, CORRAL_PORT="1")


@pytest.mark.parametrize(
    "text",
    [
        "api_keys = ['top secret']",
        "admin_key = 'top secret'",
        "apikey = 'secret'",
        "api_key = secret",
    ],
)
def test_a_fault_never_shows_a_key(load, text):
    with pytest.raises(ConfigError) as raised:
        load(f"[server]\n{text}")
    assert "secret" not in raised.value.message.split("corral.toml")[1]
