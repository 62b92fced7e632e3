"""A slot, described for the outside."""

import time

from app.core.devices import merge_memory
from app.core.events import Occupancy
from app.core.loading import MemoryUse
from app.core.status import DeviceMemory, ModelStatus
from app.pool.names import selectable_adapters
from app.pool.slot import Slot


def status_of(slot: Slot) -> ModelStatus:
    settings, known, serving = slot.settings, slot.info, slot.serving
    occupancy = serving.worker.occupancy if serving else Occupancy()
    # The worker's last frame cannot know of the jobs sent since.
    jobs = serving.worker.jobs if serving else 0
    running = min(occupancy.running, jobs)
    now = time.monotonic()
    return ModelStatus(
        id=slot.id,
        state=slot.state,
        pid=serving.worker.pid if serving else None,
        progress=slot.progress() if slot.progress else None,
        error=slot.error,
        warnings=tuple(serving.placement.warnings) if serving else (),
        aliases=settings.aliases,
        adapters=selectable_adapters(settings),
        pinned=settings.pinned,
        task=known.task if known else None,
        architecture=known.architecture if known else None,
        parameters=known.parameters if known else None,
        quantization=known.quantization if known else None,
        vision=known.vision if known else None,
        layers=known.layers if known else None,
        context=known.context if known else settings.context,
        cache_tokens=known.cache_tokens if known else settings.cache_tokens,
        backend=serving.info.backend if serving else None,
        devices=serving.info.devices if serving else (),
        gpu_layers=serving.info.gpu_layers if serving else 0,
        degraded=serving.placement.degraded if serving else False,
        memory=_listed(serving.info.memory if serving else ()),
        projected_memory=_listed(serving.placement.memory if serving else ()),
        runtime_memory=_listed(serving.runtime if serving else ()),
        active_cells=occupancy.active_cells if jobs else 0,
        used_cells=occupancy.used_cells,
        running=running,
        waiting=jobs - running + slot.waiting_requests,
        prefill_tokens_per_second=slot.metrics.prefill.rate(now),
        decode_tokens_per_second=slot.metrics.decode.rate(now),
    )


def _listed(uses: tuple[MemoryUse, ...]) -> tuple[DeviceMemory, ...]:
    merged = merge_memory(uses)
    return tuple(DeviceMemory(device=use.device, kind=use.kind, bytes=use.bytes) for use in merged)
