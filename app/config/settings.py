"""The whole configuration, section by section."""

from typing import Literal

from pydantic import Field, PositiveInt, SecretStr

from app.config.model import ModelSettings
from app.config.types import Seconds, Section, Size, UserPath

_MIB = 2**20


class ServerSettings(Section):
    host: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535)
    # A list of keys, or a table of name = key.
    api_keys: tuple[SecretStr, ...] | dict[str, SecretStr] = ()
    api_keys_file: UserPath | None = None
    admin_key: SecretStr | None = None
    public_metrics: bool = False
    share_cache_between_keys: bool = False
    cors_origins: tuple[str, ...] = ()
    allowed_hosts: tuple[str, ...] = ()
    image_hosts: tuple[str, ...] = ()
    root_path: str = ""
    tls_certificate: UserPath | None = None
    tls_key: UserPath | None = None
    # How long a stream may stay silent before its headers, and then heartbeats, are sent.
    heartbeat: Seconds = 15.0
    drain_timeout: Seconds = 30.0
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    log_format: Literal["text", "json"] = "text"


class Limits(Section):
    body_size: Size = Size(64 * _MIB)
    json_depth: PositiveInt = 128
    messages: PositiveInt = 10_000
    tools: PositiveInt = 512
    schema_size: Size = Size(_MIB)
    stop_strings: PositiveInt = 256
    choices: PositiveInt = 128
    batch_inputs: PositiveInt = 2048
    images: PositiveInt = 64
    image_size: Size = Size(20 * _MIB)
    image_pixels: PositiveInt = 50_000_000
    template_time: Seconds = 5.0
    # Requests held for one model, running or not.
    queue_depth: PositiveInt = 2048
    requests_per_key: PositiveInt = 1024
    reader_buffer: Size = Size(16 * _MIB)
    stored_responses: Size = Size(64 * _MIB)


class PoolSettings(Section):
    max_models: PositiveInt | None = None
    default_model: str | None = None
    idle_timeout: Seconds | None = None
    # By device name ("CPU" is host memory): the most that the pool's models may take there.
    memory_budget: dict[str, Size] = {}
    rpc_servers: tuple[str, ...] = ()
    hang_timeout: Seconds = 300.0
    spill_size: Size = Size(4096 * _MIB)
    # Set it to keep spilled prefixes across restarts.
    spill_dir: UserPath | None = None


class HubSettings(Section):
    cache_dir: UserPath | None = None
    token: SecretStr | None = None
    endpoint: str | None = None
    offline: bool = False


class Settings(Section):
    server: ServerSettings = ServerSettings()
    limits: Limits = Limits()
    pool: PoolSettings = PoolSettings()
    hub: HubSettings = HubSettings()
    models: dict[str, ModelSettings] = {}
