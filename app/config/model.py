"""A `[models.NAME]` table. A load option left unset is chosen to fit the machine."""

from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from app.config.sampling import SamplingDefaults
from app.config.types import Seconds, Section, Source, UserPath
from app.core.loading import Attention, CacheType, Numa, Pooling, RopeScaling, SplitMode


class AdapterSettings(Section):
    path: UserPath
    scale: float = 1.0
    # Otherwise a request chooses it by asking for the model `NAME:ADAPTER`.
    fixed: bool = False


class ModelSettings(Section):
    source: Source
    # Empty text turns off a projector that was found beside the model.
    projector: Source | Literal[""] | None = None
    aliases: tuple[str, ...] = ()
    preload: bool = False
    pinned: bool = False
    idle_timeout: Seconds | None = None

    chat_template: str | None = None
    chat_template_file: UserPath | None = None
    tool_format: str | None = None
    defaults: SamplingDefaults = SamplingDefaults()
    # Embedding requests may send this model's own token ids.
    native_token_ids: bool = False
    adapters: dict[str, AdapterSettings] = {}

    speculation: bool = True
    draft_source: Source | None = None
    prefill_budget: Seconds | None = None
    adapter_slice: Seconds = 2.0
    max_idle_prefixes: int | None = Field(default=None, ge=0)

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
    mmap: bool = True
    mlock: bool = False
    page_weights: bool = False
    numa: Numa = "disabled"
    cache_type_k: CacheType = "f16"
    cache_type_v: CacheType = "f16"
    flash_attention: bool | None = None
    offload_kv: bool = True
    offload_ops: bool = True
    full_sliding_window: bool | None = None
    attention: Attention | None = None
    pooling: Pooling | None = None
    rope_scaling: RopeScaling | None = None
    rope_freq_base: PositiveFloat | None = None
    rope_freq_scale: PositiveFloat | None = None
    yarn_ext_factor: float | None = None
    yarn_attn_factor: float | None = None
    yarn_beta_fast: float | None = None
    yarn_beta_slow: float | None = None
    yarn_original_context: PositiveInt | None = None
