"""What a worker is told to load, and what it reports once it has."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct, structs

from app.core.defaults import ModelDefaults
from app.core.prompt import PromptRecord

Task = Literal["generate", "embed", "rerank"]
CacheType = Literal["f32", "f16", "bf16", "q8_0", "q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1"]
SplitMode = Literal["none", "layer", "row", "tensor"]
Numa = Literal["disabled", "distribute", "isolate", "numactl"]
RopeScaling = Literal["none", "linear", "yarn", "longrope"]
Attention = Literal["causal", "non_causal"]
Pooling = Literal["mean", "cls", "last", "rank"]
HeadSource = Literal["model_file", "side_file"]
# The first three are llama.cpp's buffers. The last is what a GPU's runtime takes beside them.
MemoryKind = Literal["weights", "kv_cache", "compute", "runtime"]
PositiveFloat = Annotated[float, Meta(gt=0)]
PositiveInt = Annotated[int, Meta(gt=0)]
# A head's compute buffer grows with its batch, and it has only one layer to run.
_HEAD_BATCH = 256


class ModelFiles(Struct, frozen=True):
    """The local paths of a model, and of the files that come with it."""

    # The first part, if the model is split.
    model: str
    projector: str | None = None
    # A side file with its MTP head.
    head: str | None = None
    # JSON files with its defaults.
    configs: tuple[str, ...] = ()
    # Only in Ollama's store: the manifest that names these files, and adapters that always apply.
    manifest: str | None = None
    adapters: tuple[str, ...] = ()


class Adapter(Struct, frozen=True):
    """A LoRA adapter to load with the model."""

    name: str
    path: str
    scale: float = 1.0
    # A fixed adapter applies to every request; any other only to those that name it.
    fixed: bool = False


class LlamaOptions(Struct, frozen=True, kw_only=True):
    """The load options that go from a model's configuration to llama.cpp unchanged.

    To add one, declare it here and map it in `app/llama/params.py`. Its config key, its validation,
    its place on the wire and its part in the spill store's key all follow from the declaration.
    None leaves a value to the model's file or to llama.cpp.
    """

    mmap: bool = True
    mlock: bool = False
    # Weights on the host stay in the file's mapping, so the kernel can drop and reread them.
    page_weights: bool = False
    numa: Numa = "disabled"
    cache_type_k: CacheType = "f16"
    cache_type_v: CacheType = "f16"
    flash_attention: bool | None = None
    # Flash attention reads each sequence's own cells, on backends that can.
    kv_rows: bool | None = None
    # The device shortlists each row's likeliest tokens. None leaves it to a timing at warm-up.
    device_sampling: bool | None = None
    offload_kv: bool = True
    offload_ops: bool = True
    # Unless this is true, a sliding-window layer caches only its window.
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
    # A larger image is scaled down to this.
    image_max_tokens: PositiveInt | None = None


class LoadOptions(LlamaOptions, frozen=True, kw_only=True):
    """Everything that llama.cpp is told: `LlamaOptions`, plus what placement has decided."""

    task: Task = "generate"
    context: int = 2048
    cache_tokens: int = 2048
    # Running requests, idle prefixes and checkpoints each take one.
    max_sequences: int = 128
    batch_size: int = 512
    micro_batch_size: int = 512
    # Rows of logits in one call; never fewer than `max_sequences`.
    max_outputs: int = 128
    threads: int = 1
    batch_threads: int = 1
    # Devices by ggml's name, and the RPC servers to register before looking them up.
    devices: tuple[str, ...] = ()
    rpc_servers: tuple[str, ...] = ()
    gpu_layers: int = -1
    main_gpu: int = 0
    split_mode: SplitMode = "layer"
    tensor_split: tuple[float, ...] | None = None
    # The experts of this many leading layers stay on the CPU; -1 means of all.
    cpu_moe_layers: int = 0
    # Of the last such layer's three expert matrices, this many stay on the GPU after all.
    kept_expert_matrices: int = 0
    # Bytes on the GPUs for the most used of those experts, and the CPU's share of the misses.
    moe_cache_size: int = 0
    moe_cache_cpu_share: float = 0.0
    offload_projector: bool = True
    # Where the multi-token-prediction head is loaded from, if it is loaded.
    head: HeadSource | None = None
    # The context runs the head, and not the model's own layers.
    runs_head: bool = False
    # Further copies of each sequence's recurrent state. Each lets it take back one drafted token.
    state_snapshots: int = 0

    @property
    def projector_device(self) -> str | None:
        """The GPU that a projector runs on, if any."""
        on_gpu = self.devices and self.gpu_layers != 0 and self.offload_projector
        return self.devices[self.main_gpu] if on_gpu else None

    def for_draft(self) -> "LoadOptions":
        """A draft model has no checkpoints, so it needs a full cache to undo rejected tokens."""
        return structs.replace(
            self,
            task="generate",
            full_sliding_window=True,
            moe_cache_size=0,
            head=None,
            state_snapshots=0,
            device_sampling=False,
        )

    def for_head(self) -> "LoadOptions":
        """The head has as many cells and sequences as the model, and a row of logits for each."""
        batch = max(min(self.micro_batch_size, _HEAD_BATCH), self.max_sequences)
        options = self.for_draft()
        if self.head == "side_file" and self.split_mode == "layer":
            # An assistant reads the cache of the model's last layers, which are on the last GPU.
            last = self.devices[-1:]
            options = structs.replace(options, devices=last, main_gpu=0, tensor_split=None)
        return structs.replace(
            options,
            head="model_file",
            runs_head=True,
            batch_size=batch,
            micro_batch_size=batch,
            max_outputs=self.max_sequences,
        )


class EngineOptions(Struct, frozen=True, kw_only=True):
    """How the engine schedules requests. Each field is copied from the setting of its name."""

    speculation: bool = True
    # Seconds that prefill may add between two tokens of a running stream.
    prefill_budget: float | None = None
    # Seconds that one adapter may keep the model while requests for another wait.
    adapter_slice: float = 2.0
    # None keeps as many as fit, or few on a backend where they slow everyone down.
    max_idle_prefixes: int | None = None
    # Bytes of host memory for checkpoints. None chooses from the memory that is free.
    checkpoint_memory: int | None = None


class SpillStore(Struct, frozen=True):
    """A folder, shared by the pool's workers, for prefixes that no longer fit in memory."""

    directory: str
    max_bytes: int

    def revocation(self, owner: str) -> Path:
        """The mark of a revoked key, whose prefixes a worker may still hold and must not save."""
        return Path(self.directory, f"{owner}.revoked")


class LoadSpec(Struct, frozen=True, kw_only=True):
    """All that a worker needs in order to load one model and serve it."""

    files: ModelFiles
    options: LoadOptions = LoadOptions()
    engine: EngineOptions = EngineOptions()
    adapters: tuple[Adapter, ...] = ()
    # A smaller model with the same vocabulary, loaded with the same options.
    draft_model: str | None = None
    spill: SpillStore | None = None
    # What the model's earlier workers were given, oldest first.
    earlier_prompts: tuple[PromptRecord, ...] = ()


# Not a struct, because pydantic must also describe it, as part of a `ModelStatus`.
@dataclass(frozen=True, slots=True)
class MemoryUse:
    """The bytes that a model takes on one device for one purpose."""

    # ggml's device name; host memory is "CPU".
    device: str
    kind: MemoryKind
    bytes: int


class VocabularyInfo(Struct, frozen=True, kw_only=True):
    """What the front must know of a vocabulary to render prompts, since it has no tokenizer."""

    size: int
    bos: str | None = None
    eos: str | None = None
    pad: str | None = None
    # Text to id. Control tokens are read only from trusted text. Markers, such as <think>, are
    # the vocabulary's other added tokens, and are read anywhere.
    control_tokens: dict[str, int] = {}
    marker_tokens: dict[str, int] = {}
    # The control tokens that end a reply. They never appear in a `Delta`.
    end_tokens: tuple[str, ...] = ()


class ModelInfo(Struct, frozen=True, kw_only=True):
    """What a worker reports about its model once it has loaded it."""

    task: Task
    architecture: str
    parameters: int
    quantization: str
    # As llama.cpp granted them, which may differ from what was asked.
    context: int
    cache_tokens: int
    embedding_size: int
    vocabulary: VocabularyInfo
    chat_template: str | None = None
    # The model's separate template for requests with tools, if it has one.
    tool_template: str | None = None
    vision: bool = False
    layers: int = 0
    gpu_layers: int = 0
    backend: str = "CPU"
    devices: tuple[str, ...] = ("CPU",)
    memory: tuple[MemoryUse, ...] = ()
    # The pool adds these, since most come from files that the worker does not read.
    defaults: ModelDefaults = ModelDefaults()
