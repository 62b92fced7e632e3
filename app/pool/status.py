"""Describes a pool entry for the admin API and the metrics."""

import time

from app.core.devices import merge_memory
from app.core.events import Occupancy
from app.core.loading import Task
from app.core.status import ModelStatus, State
from app.hub.facts import ModelFacts
from app.pool.entry import PoolEntry
from app.pool.names import selectable_adapters
from app.pool.placement.sizing import task_of


def known_task(entry: PoolEntry, facts: ModelFacts | None) -> Task | None:
    if entry.info:
        return entry.info.task
    return task_of(facts.header, entry.settings) if facts and facts.is_known else None


def status_of(entry: PoolEntry, facts: ModelFacts | None) -> ModelStatus:
    """What a load has reported wins over the `facts` that were read without one."""
    facts = facts or ModelFacts()
    settings, known, instance = entry.settings, entry.info, entry.instance
    occupancy = instance.worker.occupancy if instance else Occupancy()
    # The worker's last frame cannot know of the jobs sent since.
    jobs = instance.worker.jobs if instance else 0
    background = instance.worker.background_jobs if instance else 0
    running_background = min(occupancy.background, background)
    running_people = min(occupancy.running - occupancy.background, jobs - background)
    state: State = "ready" if entry.state == "draining" else entry.state
    is_prefilling = instance.worker.is_prefilling if instance else False
    now = time.monotonic()
    return ModelStatus(
        id=entry.id,
        state="unloaded" if entry.standing_back else state,
        pid=instance.worker.pid if instance else None,
        progress=entry.progress() if entry.progress else None,
        waits_for="hub" if entry.fetcher.waits_for_hub else entry.waits_for,
        error=entry.failures.message,
        warnings=tuple(instance.placement.warnings) if instance else (),
        aliases=settings.aliases,
        adapters=selectable_adapters(settings),
        pinned=settings.pinned,
        task=known_task(entry, facts),
        architecture=known.architecture if known else facts.header.architecture or None,
        parameters=known.parameters if known else facts.parameters or None,
        quantization=known.quantization if known else facts.header.quantization or None,
        size=facts.size or None,
        vision=known.vision if known else facts.has_projector if facts.size else None,
        layers=known.layers if known else None,
        context=known.context if known else settings.context,
        cache_tokens=known.cache_tokens if known else settings.cache_tokens,
        backend=instance.info.backend if instance else None,
        devices=instance.info.devices if instance else (),
        gpu_layers=instance.info.gpu_layers if instance else 0,
        cpu_moe_layers=instance.placement.options.cpu_moe_layers if instance else 0,
        reasons=dict(instance.placement.reasons) if instance else {},
        degraded=instance.placement.degraded if instance else False,
        memory=merge_memory(instance.info.memory if instance else ()),
        projected_memory=merge_memory(instance.placement.memory if instance else ()),
        runtime_memory=merge_memory(instance.runtime if instance else ()),
        active_cells=occupancy.active_cells if jobs else 0,
        used_cells=occupancy.used_cells,
        running=running_people + running_background,
        waiting=jobs - background - running_people + entry.demand.waiting("person"),
        deferred=background - running_background + entry.demand.waiting("background"),
        is_prefilling=is_prefilling,
        prefill_tokens_per_second=entry.metrics.prefill.rate(now, is_busy=is_prefilling),
        decode_tokens_per_second=entry.metrics.decode.rate(now),
        prefilled_tokens=entry.metrics.prefill.total_tokens,
        prefill_seconds=entry.metrics.prefill.total_seconds,
        generated_tokens=entry.metrics.tokens.generated,
    )
