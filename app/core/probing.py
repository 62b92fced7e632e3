"""The messages between the front and the probe, a child that inspects devices and models for it."""

from msgspec import Struct, structs

from app.core.devices import BuildInfo, Device, GpuReading
from app.core.loading import LoadOptions, MemoryUse, ModelFiles


class ModelTraits(Struct, frozen=True, kw_only=True, tag=True):
    """What a model's files say, before any setting is applied."""

    architecture: str
    parameters: int
    quantization: str
    trained_context: int
    # The weights of each layer that can be offloaded. As in llama.cpp, the output is the last.
    layer_bytes: tuple[int, ...]
    # The part of each layer that is experts. It is empty for a dense model.
    expert_bytes: tuple[int, ...] = ()
    # A layer's experts, and how many of them work on each token.
    experts: int = 0
    active_experts: int = 0
    causal: bool = True
    pooling: str | None = None
    has_rank_head: bool = False
    # Positions are looked up in a table, so a longer input would abort the worker.
    learned_positions: bool = False
    # Recurrent state, which is allocated up front for every sequence.
    state_bytes: int = 0
    # Likewise the cache of the sliding-window layers, if it holds only their windows.
    window_bytes: int = 0
    has_projector: bool = False
    # The tokens of an image that must share one micro-batch.
    image_tokens: int = 0
    # The projector's own limit on an image, if the setting of this name can replace it.
    image_max_tokens: int = 0
    # The model's own file holds a multi-token-prediction head that can be run.
    has_head: bool = False
    # Its recurrent state can be rolled back, given `state_snapshots`.
    rolls_back: bool = False
    name: str = ""
    vocabulary_size: int = 0
    has_chat_template: bool = False
    # The header's `general.sampling.*`, as fields of `Sampling` with their values in text.
    sampling: tuple[tuple[str, str], ...] = ()
    # Its projector has no vision encoder, so it is not loaded.
    is_projector_blind: bool = False

    @property
    def layers(self) -> int:
        return len(self.layer_bytes)

    @property
    def has_experts(self) -> bool:
        return bool(self.expert_bytes)

    def usable(self, files: ModelFiles) -> ModelFiles:
        """Those of the inspected files that a worker is to load."""
        return structs.replace(files, projector=None) if self.is_projector_blind else files


class ListDevices(Struct, frozen=True, tag=True):
    """Asks for a `Listing` of the local devices, of those of one RPC server, or of one card.

    Among the local devices, later cards are not opened, and show no memory.
    """

    rpc_servers: tuple[str, ...] = ()
    server: int | None = None
    card: str | None = None


class ReadGpus(Struct, frozen=True, tag=True):
    """Asks for `Readings` of these local GPUs' memory, as ggml reports it."""

    names: tuple[str, ...]


class Inspect(Struct, frozen=True, tag=True):
    """Asks for the `ModelTraits` of these files."""

    files: ModelFiles


class Project(Struct, frozen=True, tag=True):
    """Asks for a `Projection` of what a worker would allocate with these options."""

    files: ModelFiles
    options: LoadOptions
    adapters: tuple[str, ...] = ()
    draft: str | None = None


class SizeProjector(Struct, frozen=True, tag=True):
    """Asks for the projector's part of a `Projection`, which opens no GPU."""

    path: str
    options: LoadOptions


class Ready(Struct, frozen=True, tag=True):
    """Sent unasked, once llama.cpp is imported."""


class Listing(Struct, frozen=True, tag=True):
    """The devices that llama.cpp found, and how it was built."""

    build: BuildInfo
    devices: list[Device]


class Readings(Struct, frozen=True, tag=True):
    """The answer to `ReadGpus`."""

    gpus: list[GpuReading]


class Projection(Struct, frozen=True, tag=True):
    """The memory that a load would take, worked out without allocating it."""

    memory: tuple[MemoryUse, ...]


class Refusal(Struct, frozen=True, tag=True):
    """The answer to any question that failed, with a reason to show to the operator."""

    reason: str


Question = ListDevices | ReadGpus | Inspect | Project | SizeProjector
Answer = Ready | Listing | Readings | ModelTraits | Projection | Refusal
