"""A `[models.NAME]` table. A load option left unset is chosen to fit the machine."""

from typing import TYPE_CHECKING, Any, Literal, get_args

from msgspec import structs
from pydantic import Field, PositiveInt, create_model

from app.config.sampling import SamplingDefaults
from app.config.tool_format import ToolFormatSetting
from app.config.types import Seconds, Section, Size, Source, UserPath
from app.core.loading import LlamaOptions, SplitMode

# No worker is told these, so they can change while a model stays loaded.
_FRONT_KEYS = {
    "aliases", "preload", "pinned", "idle_timeout", "chat_template", "chat_template_file",
    "tool_format", "defaults", "native_token_ids", "prompts", "work_ahead",
}  # fmt: skip


class AdapterSettings(Section):
    """A `[models.NAME.adapters.ADAPTER]` table, which names one LoRA adapter."""

    path: UserPath
    scale: float = 1.0
    # A fixed adapter always applies. A request selects any other as the model `NAME:ADAPTER`.
    fixed: bool = False


class _CorralSettings(Section):
    """The keys that Corral interprets itself: in the pool, in chat, in the engine, in placement."""

    source: Source
    # Empty text turns off a projector that was found beside the model.
    projector: Source | Literal[""] | None = None
    aliases: tuple[str, ...] = ()
    preload: bool = False
    pinned: bool = False
    idle_timeout: Seconds | None = None

    chat_template: str | None = None
    chat_template_file: UserPath | None = None
    tool_format: ToolFormatSetting | None = None
    defaults: SamplingDefaults = SamplingDefaults()
    # Prefill a chat's next prompt while its user reads.
    work_ahead: bool = True
    # Embedding requests may send this model's own token ids.
    native_token_ids: bool = False
    # Prefixes for embedding inputs, by name. They replace any that come with the model.
    prompts: dict[str, str] | None = None
    adapters: dict[str, AdapterSettings] = {}

    speculation: bool = True
    draft_source: Source | None = None
    # Unset, an MTP head takes only spare room.
    mtp_head: bool | None = None
    prefill_budget: Seconds | None = None
    adapter_slice: Seconds = 2.0
    max_idle_prefixes: int | None = Field(default=None, ge=0)
    checkpoint_memory: Size | None = None

    context: int | None = Field(default=None, ge=8)
    cache_tokens: int | None = Field(default=None, ge=8)
    max_sequences: int | None = Field(default=None, ge=1, le=256)
    batch_size: PositiveInt | None = None
    micro_batch_size: PositiveInt | None = None
    threads: PositiveInt | None = None
    batch_threads: PositiveInt | None = None
    devices: tuple[str, ...] | None = None
    require_gpu: bool = False
    gpu_layers: int | None = Field(default=None, ge=-1)
    main_gpu: int | None = Field(default=None, ge=0)
    split_mode: SplitMode | None = None
    tensor_split: tuple[float, ...] | None = None
    cpu_moe_layers: int | None = Field(default=None, ge=-1)
    moe_cache_size: Size | Literal["max"] | None = None
    moe_cache_cpu_share: float | None = Field(default=None, ge=0, le=1)
    pin_experts: bool | None = None
    offload_projector: bool | None = None


def _config_key(option: structs.FieldInfo) -> tuple[Any, Any]:
    """The option as a pydantic field. Pydantic cannot read msgspec's bounds, so they are copied."""
    kinds = (option.type, *get_args(option.type))
    metas = [meta for kind in kinds for meta in getattr(kind, "__metadata__", ())]
    bounds = {name: getattr(meta, name) for meta in metas for name in ("gt", "ge", "lt", "le")}
    return option.type, Field(option.default, **bounds)


# Type checkers cannot see generated fields, so they are shown the struct that declares them.
if TYPE_CHECKING:
    _LlamaSettings = LlamaOptions
else:
    _keys = {option.name: _config_key(option) for option in structs.fields(LlamaOptions)}
    _LlamaSettings = create_model("_LlamaSettings", __base__=Section, **_keys)


class ModelSettings(_LlamaSettings, _CorralSettings):  # type: ignore[misc, metaclass]
    """One model's configuration: Corral's own keys, and a key for each of `LlamaOptions`."""

    def sources(self) -> list[str]:
        """Its own source, and those of any projector and draft model that it names."""
        return list(filter(None, (self.source, self.projector, self.draft_source)))

    def loads_like(self, other: "ModelSettings") -> bool:
        """Whether a worker that was loaded with one of the two can serve the other."""
        return self.model_dump(exclude=_FRONT_KEYS) == other.model_dump(exclude=_FRONT_KEYS)
