"""A model's status in the pool, as the admin API and the metrics show it."""

from dataclasses import dataclass
from typing import Literal

from app.core.loading import MemoryUse, Task

State = Literal["unloaded", "downloading", "loading", "ready", "failed"]
# The Hub's rate limit, the end of another model's load, or another model's eviction.
Obstacle = Literal["hub", "turn", "room"]


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelStatus:
    """A snapshot of one configured model: its state, placement, memory and load."""

    id: str
    state: State
    pid: int | None
    # From 0 to 1, while downloading or loading.
    progress: float | None
    # What holds up its download or load, if anything does.
    waits_for: Obstacle | None
    # Why the last load failed or the last worker died; cleared by a successful load.
    error: str | None
    warnings: tuple[str, ...]
    aliases: tuple[str, ...]
    # The adapters that a request can choose, as `ID:ADAPTER`.
    adapters: tuple[str, ...]
    pinned: bool

    # Read from its files for a listing, or from the Hub if it has yet to be downloaded.
    task: Task | None
    architecture: str | None
    parameters: int | None
    quantization: str | None
    # The bytes of its weights and its projector.
    size: int | None
    vision: bool | None

    # Known from the first load on.
    layers: int | None
    context: int | None
    cache_tokens: int | None

    # Empty or zero unless the model is ready.
    backend: str | None
    devices: tuple[str, ...]
    gpu_layers: int
    # The layers whose experts are on the CPU, or -1 for all.
    cpu_moe_layers: int
    # A sentence for each choice of its placement, as `corral plan` gives them.
    reasons: dict[str, str]
    # It offloads less, or has a smaller context, than it would with more room.
    degraded: bool
    # llama.cpp's buffers: as allocated, and as the plan projected them.
    memory: tuple[MemoryUse, ...]
    projected_memory: tuple[MemoryUse, ...]
    # What each GPU's gauge rose by beyond those buffers, during the load and the warm-up.
    runtime_memory: tuple[MemoryUse, ...]
    # KV cells held by running requests, and by those and idle prefixes together.
    active_cells: int
    used_cells: int

    running: int
    # Waiting for the model to load, or for room in its cache.
    waiting: int
    # Background requests that wait, which `waiting` leaves out.
    deferred: int
    is_prefilling: bool
    prefill_tokens_per_second: float
    decode_tokens_per_second: float
    # Counted since the model was added to the pool. A pass counts once it has ended.
    prefilled_tokens: int
    prefill_seconds: float
    generated_tokens: int
