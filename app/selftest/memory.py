"""Checks where a model's memory goes, and that the projections and gauges report it truly."""

import asyncio
from collections import Counter
from collections.abc import Sequence

from app.core.devices import HOST, format_size
from app.core.loading import MemoryUse
from app.pool.placement.margins import UNMEASURED_MARGIN
from app.selftest.report import CheckResult, passed_if
from app.selftest.server import ServerUnderTest

_GAUGE = "corral_vram_used_bytes"
# A projection may be off by this share, or by this many bytes of alignment.
_PROJECTION_SHARE, _PROJECTION_BYTES = 0.1, 2**20
# Other programs move the gauge too, so it gets some slack and further tries.
_GAUGE_SHARE, _GAUGE_TRIES = 0.8, 3
# A driver may free an ended process's memory some time later.
_RELEASE_POLLS, _POLL_SECONDS = 10, 0.2


async def load(server: ServerUnderTest) -> CheckResult:
    model = await server.load()
    if server.device == HOST:
        layers = (model.layers or 0) - model.gpu_layers
    else:
        layers = model.gpu_layers if model.devices == (server.device,) else 0
    return passed_if(
        layers == model.layers,
        f"{layers} of {model.layers} layers are on {server.device}.",
        "The other checks would test another device.",
    )


async def projection(server: ServerUnderTest) -> CheckResult:
    model = await server.load()
    projected, measured = _sizes(model.projected_memory), _sizes(model.memory)
    wrong = [
        f"{kind} on {device}: {_both(projected[device, kind], measured[device, kind])}"
        for device, kind in sorted(projected | measured)
        if abs(projected[device, kind] - measured[device, kind])
        > max(_PROJECTION_SHARE * measured[device, kind], _PROJECTION_BYTES)
    ]
    summary = f"{_both(projected.total(), measured.total())}."
    if runtime := _sizes(model.runtime_memory).total():
        summary += f" The GPU's runtime took {format_size(runtime)} more."
    return passed_if(
        bool(measured) and not wrong,
        summary,
        f"Off by more than {_PROJECTION_SHARE:.0%}: {'; '.join(wrong) or 'nothing was measured'}. "
        "Models may not fit as planned, so leave room with pool.memory_budget.",
    )


async def vram_gauge(server: ServerUnderTest) -> CheckResult:
    if server.device == HOST:
        return CheckResult("skipped", "The CPU has no VRAM.")
    if _GAUGE not in await server.metrics(gpu=server.device):
        return CheckResult("failed", f"/metrics has no {_GAUGE} for {server.device}.")
    for _ in range(_GAUGE_TRIES):
        if (result := await _watch_a_load(server)).status == "passed":
            break
    return result


async def _watch_a_load(server: ServerUnderTest) -> CheckResult:
    await server.unload()
    before = await _used(server)
    sizes = _sizes((await server.load()).memory)
    # Compute buffers are left out, since a driver may count only memory that has been written.
    written = sizes[server.device, "weights"] + sizes[server.device, "kv_cache"]
    loaded = await _used(server)
    await server.unload()
    rise, least = loaded - before, _GAUGE_SHARE * written
    for _ in range(_RELEASE_POLLS):
        if (fall := loaded - await _used(server)) >= least:
            break
        await asyncio.sleep(_POLL_SECONDS)
    measured = (
        f"It rose by {format_size(rise)} on load and fell by {format_size(fall)} on unload, "
        f"for {format_size(written)} of weights and KV cache."
    )
    buffers = sum(size for key, size in sizes.items() if key[0] == server.device)
    if rise > buffers + UNMEASURED_MARGIN:
        return CheckResult(
            "failed",
            f"{measured} That is over {format_size(UNMEASURED_MARGIN)} more than all its buffers, "
            "so models may not fit as planned. Stop other programs that use this GPU, or leave "
            "room with pool.memory_budget.",
        )
    if rise == fall == buffers:
        measured += " That is just llama.cpp's buffers, so the driver may keep no count of its own."
    return passed_if(
        min(rise, fall) >= least > 0,
        measured,
        "If other programs use this GPU, stop them and try again.",
    )


async def _used(server: ServerUnderTest) -> int:
    return int((await server.metrics(gpu=server.device)).get(_GAUGE, 0))


def _sizes(uses: Sequence[MemoryUse]) -> Counter[tuple[str, str]]:
    return Counter({(use.device, use.kind): use.bytes for use in uses})


def _both(projected: int, measured: int) -> str:
    return f"{format_size(projected)} projected, {format_size(measured)} allocated"
