"""The choices that are worth timing, and each one's candidates.

A new one needs a function here, a line in `CHOICES`, and its keys in `pool/planning/tuned.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

from app.config.model import ModelSettings
from app.core.devices import card_of
from app.pool.hardware.host import Cores
from app.pool.planning.placer import Placement
from app.pool.planning.tuned import computes_on_host, is_open
from app.state.tunings import Changes
from app.tuning.search import Candidate, Race
from app.tuning.turn import Sizes

# The device samples only in a pass of this many streams.
_DEVICE_STREAMS = 8
# An attention path that wins nearer the start than this may lose at an agent's depth.
_ATTENTION_DEPTH = 1024


@dataclass(frozen=True)
class Situation:
    """The model as it is placed on its defaults, the machine, and the turn that is timed."""

    default: Placement
    cores: Cores
    sizes: Sizes


def _pinning(at: Situation) -> list[Changes]:
    return [cast(Changes, each) for each in at.default.expert_layouts if "pin_experts" in each]


def _expert_cache(at: Situation) -> list[Changes]:
    layouts = at.default.expert_layouts
    return [cast(Changes, each) for each in layouts if "moe_cache_cpu_share" in each]


def _threads(at: Situation) -> list[Changes]:
    """A lone stream is bound by the memory's speed, which a few cores may exhaust."""
    counts = {max(1, at.cores.fast // 2), at.cores.physical}
    return [{"threads": count} for count in sorted(counts) if computes_on_host(at.default)]


def _batch_threads(at: Situation) -> list[Changes]:
    """A batch is bound by arithmetic, to which efficiency cores and SMT may add."""
    fewer = {at.cores.fast // 2} if at.cores.fast >= 16 else set()
    counts = {*fewer, at.cores.physical, at.cores.logical}
    return [{"batch_threads": count} for count in sorted(counts) if computes_on_host(at.default)]


def _micro_batch(at: Situation) -> list[Changes]:
    """A size can be judged only on a prompt that fills both it and the default."""
    options = at.default.options
    sizes = (512, 1024, 2048) if options.devices else (128, 256)
    shown = (n for n in sizes if max(n, options.micro_batch_size) <= at.sizes.prompt_tokens)
    return [{"micro_batch_size": size} for size in shown]


def _attention(at: Situation) -> list[Changes]:
    if at.sizes.depth < _ATTENTION_DEPTH:
        return []
    options = at.default.options
    backends = {card[0] for card in map(card_of, options.devices) if card}
    # llama.cpp needs flash attention for a quantised V.
    plain: list[Changes] = [{"flash_attention": False}]
    paths = plain if options.cache_type_v in ("f32", "f16", "bf16") else []
    if options.flash_attention is not False and backends != {"ROCm"}:
        paths.append({"kv_rows": False})
        if "CUDA" in backends and options.cache_type_k != "f16":
            paths.append({"kv_rows": True})
    return paths


def _sampling(at: Situation) -> list[Changes]:
    if at.sizes.streams < _DEVICE_STREAMS:
        return []
    values = (True, False) if at.default.gpu_layers else (True,)
    return [{"device_sampling": value} for value in values]


# Each with a guess at its gain, which decides only what is timed first.
CHOICES: dict[str, tuple[float, Callable[[Situation], list[Changes]]]] = {
    "the experts' cache": (0.5, _expert_cache),
    "pinned experts": (0.2, _pinning),
    "threads": (0.08, _threads),
    "attention": (0.08, _attention),
    "the micro-batch": (0.05, _micro_batch),
    "batch threads": (0.05, _batch_threads),
    "sampling": (0.04, _sampling),
}


def races(at: Situation, model: ModelSettings) -> list[Race]:
    """A candidate that touches a key which the user has set is left out."""
    return [
        Race(choice, promise, [Candidate(each) for each in propose(at) if is_open(model, each)])
        for choice, (promise, propose) in CHOICES.items()
    ]
