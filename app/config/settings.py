"""The whole configuration, section by section, and how much of it can change while it is in use."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    ByteSize,
    Field,
    PositiveInt,
    SecretStr,
    StringConstraints,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
)

from app.config.model import ModelSettings
from app.config.origins import check_origin
from app.config.types import Moment, PositiveSeconds, Seconds, Section, Size, UserPath

_MIB = 2**20


def _check_key(key: SecretStr) -> SecretStr:
    text = key.get_secret_value().strip()
    if not re.fullmatch(r"[!-~]+", text):
        raise ValueError("a key is printable ASCII, with no spaces")
    return SecretStr(text)


def _check_host(host: str) -> str:
    if not re.fullmatch(r"[\w.*-]+", host := host.strip().lower()):
        raise ValueError('expected a name such as "llm.example.com", with no scheme or port')
    return host


def _check_prefix(prefix: str) -> str:
    if not re.fullmatch(r"[\w.~/-]*", prefix := prefix.strip().strip("/"), re.ASCII):
        raise ValueError('expected a path such as "/llm"')
    return f"/{prefix}" if prefix else ""


def _check_rpc_servers(servers: tuple[str, ...]) -> tuple[str, ...]:
    for server in servers:
        match = re.fullmatch(r"[\w.-]+:(\d{1,5})", server, re.ASCII)
        if not match or not 0 < int(match[1]) < 2**16:
            raise ValueError(f'"{server}" is not HOST:PORT, as in "10.0.0.2:50052"')
        # A server takes one client at a time, so a second connection would hang the load.
        if servers.count(server) > 1:
            raise ValueError(f'"{server}" is listed twice')
    return servers


ApiKey = Annotated[SecretStr, AfterValidator(_check_key)]


class KeyLimits(Section):
    """What one API key may use. By default, that is everything."""

    # Ids or aliases, with `:ADAPTER` to allow an adapter.
    models: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    background: bool = False
    # Prompt and completion tokens in one day, in UTC.
    daily_tokens: PositiveInt | None = None
    expires: Moment | None = None


class ServerSettings(Section):
    """The `[server]` table: where the server listens, who may use it, and how it logs."""

    host: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)] = "127.0.0.1"
    port: int = Field(default=8000, ge=0, le=65535)
    api_key: ApiKey | None = None
    # A list of keys, or a table of name = key.
    api_keys: tuple[ApiKey, ...] | dict[str, ApiKey] = ()
    api_keys_file: UserPath | None = None
    # By the key's name.
    key_limits: dict[str, KeyLimits] = {}
    allow_anonymous: bool = False
    admin_key: ApiKey | None = None
    metrics_key: ApiKey | None = None
    public_metrics: bool = False
    share_cache_between_keys: bool = False
    cors_origins: tuple[Annotated[str, AfterValidator(check_origin)], ...] = ()
    allowed_hosts: tuple[Annotated[str, AfterValidator(_check_host)], ...] = ()
    image_hosts: tuple[str, ...] = ()
    root_path: Annotated[str, AfterValidator(_check_prefix)] = ""
    tls_certificate: UserPath | None = None
    tls_key: UserPath | None = None
    state_dir: UserPath | None = None
    # How long a stream may stay silent before its headers, and then heartbeats, are sent.
    heartbeat: PositiveSeconds = 15.0
    drain_timeout: Seconds = 30.0
    # Longer than proxies keep an idle connection (Google's: 600 s), so none sends as we close it.
    keep_alive_timeout: PositiveSeconds = 620.0
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    log_format: Literal["text", "json"] = "text"

    @field_validator("api_keys", mode="wrap")
    @classmethod
    def _report_once(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError(
                "expected a list of keys or a table of name = key, "
                "each key being printable ASCII in quotes, with no spaces"
            ) from None


class Limits(Section):
    """The `[limits]` table: bounds that keep one request or one key from exhausting the server."""

    body_size: Size = ByteSize(64 * _MIB)
    upload_timeout: PositiveSeconds = 60.0
    json_depth: int = Field(default=128, ge=1, le=200)
    json_values: PositiveInt = 1_000_000
    messages: PositiveInt = 10_000
    tools: PositiveInt = 512
    schema_size: Size = ByteSize(_MIB)
    stop_strings: PositiveInt = 256
    choices: PositiveInt = 128
    batch_inputs: PositiveInt = 2048
    images: PositiveInt = 64
    image_size: Size = ByteSize(20 * _MIB)
    image_pixels: PositiveInt = 50_000_000
    template_time: PositiveSeconds = 5.0
    # Requests held for one model, running or not.
    queue_depth: PositiveInt = 2048
    requests_per_key: PositiveInt = 1024
    sequences_per_key: PositiveInt = 32_768
    body_size_per_key: Size = ByteSize(256 * _MIB)
    reader_buffer: Size = ByteSize(16 * _MIB)
    stored_responses: Size = ByteSize(64 * _MIB)
    file_size: Size = ByteSize(200 * _MIB)
    files_size_per_key: Size = ByteSize(16384 * _MIB)


class PoolSettings(Section):
    """The `[pool]` table: how many models stay loaded, and their memory and disk budgets."""

    max_models: PositiveInt | None = None
    default_model: str | None = None
    accept_any_name: bool = False
    idle_timeout: Seconds | None = None
    # Scales how long a model that is in use may keep another waiting. 0 swaps at once.
    swap_linger: float = Field(default=1.0, ge=0)
    # By device name ("CPU" is host memory): the most that the pool's models may take there.
    memory_budget: dict[str, Size] = {}
    rpc_servers: Annotated[tuple[str, ...], AfterValidator(_check_rpc_servers)] = ()
    # Where AMD GPUs and cgroup limits are read from.
    sysfs: UserPath = Path("/sys")
    hang_timeout: Seconds = 300.0
    # Unless it is set, it is lowered to suit the disk.
    spill_size: Size = ByteSize(32768 * _MIB)
    # Set it to keep spilled prefixes across restarts.
    spill_dir: UserPath | None = None


class HubSettings(Section):
    """The `[hub]` table: where models are downloaded from, and where they are cached."""

    cache_dir: UserPath | None = None
    token: SecretStr | None = None
    endpoint: str | None = None
    offline: bool = False


class Settings(Section):
    """All the settings, in the shape of the TOML file. `create_app` takes one."""

    server: ServerSettings = ServerSettings()
    limits: Limits = Limits()
    pool: PoolSettings = PoolSettings()
    hub: HubSettings = HubSettings()
    models: dict[str, ModelSettings] = {}

    def unaliased(self, name: str) -> str:
        """The id of the model that has this alias, or else the name itself."""
        return next((each for each, own in self.models.items() if name in own.aliases), name)


# Every model and every limit can change too. A key that is not listed needs a restart.
LIVE_KEYS = {
    "server": {
        "api_key", "api_keys", "api_keys_file", "admin_key", "metrics_key", "public_metrics",
        "share_cache_between_keys", "image_hosts", "heartbeat", "key_limits", "allow_anonymous",
    },
    "pool": {"max_models", "default_model", "accept_any_name", "idle_timeout", "swap_linger"},
    "hub": set(),
}  # fmt: skip


def without_restart(running: Settings, wanted: Settings) -> tuple[Settings, list[str]]:
    """As much of `wanted` as a running server can adopt, and the names of the keys it cannot."""
    sections, names = {}, []
    for name, live in LIVE_KEYS.items():
        old, new = getattr(running, name), getattr(wanted, name)
        kept = {key: value for key, value in old if key not in live and value != getattr(new, key)}
        sections[name] = new.model_copy(update=kept)
        names += [f"{name}.{key}" for key in kept]
    return wanted.model_copy(update=sections), names
