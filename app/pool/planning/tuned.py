"""Applies what `corral tune` has measured to a model's placement, where that costs nothing."""

import math
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from app.config.model import ModelSettings
from app.config.settings import PoolSettings
from app.core.devices import HOST
from app.core.errors import ModelLoadError
from app.core.loading import ModelFiles
from app.pool.hardware.devices import Devices
from app.pool.hardware.host import count_cores
from app.pool.planning.placer import Placement, Placer
from app.state.tunings import Changes, Finding, Tuning, Tunings, UnusableTuningError, merged, spell

# `Placer.plan`, with all but the model's settings and `tuned` given.
Plan = Callable[..., Awaitable[Placement]]

# The only keys that tuning may set. With each are the other keys by which a user decides it too.
_TUNABLE: dict[str, tuple[str, ...]] = {
    "threads": (),
    "batch_threads": ("threads",),
    "micro_batch_size": ("batch_size",),
    "flash_attention": ("kv_rows",),
    "kv_rows": (),
    "device_sampling": (),
    "pin_experts": ("mmap", "page_weights"),
    "moe_cache_size": (),
    "moe_cache_cpu_share": (),
}
# Free memory drifts between two plans, and the sizes with it.
_SAME_SIZE = 0.98
_OFFLOADED = "wholly on the GPU"


class CostlyChangeError(Exception):
    """The changes cannot be planned, or would take something from the model. The text says why."""


class TunedPlacer(Placer):
    """Plans a model on its defaults, and then again with its tuned settings, if it has any."""

    def __init__(
        self,
        devices: Devices,
        settings: PoolSettings,
        tunings: Tunings | None,
        workers: Callable[[], Iterable[int]] = tuple,
    ) -> None:
        super().__init__(devices, settings, workers)
        # Why a load failed, by its `Placement.tuning`. That result is not used again.
        self.failed: dict[str, str] = {}
        self._tunings = tunings

    async def plan(self, files: ModelFiles, model: ModelSettings, **how: Any) -> Placement:
        plan: Plan = partial(Placer.plan, self, files, **how)
        default = await plan(model)
        if how.get("shrink") or not (self._tunings and self._tunings.exist_for(files.model)):
            return default
        try:
            wanted = blank_tuning(self._devices, self._settings, files, model, default)
            tuning = self._tunings.find(wanted)
            return await self._apply(tuning, plan, model, default) if tuning else default
        except (UnusableTuningError, OSError) as error:
            warning = f"Its tuning is ignored: {error}. Run `corral tune` again, or with --forget."
            return replace(default, warnings=(*default.warnings, warning))

    async def _apply(
        self, tuning: Tuning, plan: Plan, model: ModelSettings, default: Placement
    ) -> Placement:
        identity = f"{tuning.path} {tuning.measured}"
        if failure := self.failed.get(identity):
            raise UnusableTuningError(f"a load with it failed. {failure.rstrip('.')}")
        require_tunable(tuning)
        used = [each for each in tuning.kept if is_open(model, each.changes)]
        placement, warnings = default, []
        try:
            placement = await plan_changed(plan, model, default, merged(used))
        except CostlyChangeError:
            # Those that still fit are used without the others.
            wanted, used = used, []
            for each in wanted:
                try:
                    placement = await plan_changed(plan, model, default, merged([*used, each]))
                    used.append(each)
                except CostlyChangeError as error:
                    warnings.append(f"The tuned `{spell(each.changes)}` is left out. {error}")
        reasons = dict(placement.reasons)
        if (now := placement.options.context) < (was := default.options.context):
            reasons["context"] += f" Untuned, it would be {was - now} tokens longer."
        return replace(
            placement,
            reasons=reasons | {"tuning": summary(tuning, used)},
            warnings=(*placement.warnings, *warnings),
            degraded=default.degraded,
            tuning=identity if used else None,
        )


def blank_tuning(
    devices: Devices,
    pool: PoolSettings,
    files: ModelFiles,
    model: ModelSettings,
    default: Placement,
) -> Tuning:
    """A result with no findings, for the conditions under which the model would run now."""
    options, status = default.options, Path(files.model).stat()
    written = datetime.fromtimestamp(status.st_mtime, UTC).isoformat()
    names = {device.name: device.description for device in devices.list()}
    cores = count_cores(pool.sysfs)
    assert devices.build
    conditions = {
        "the model's file": f"{status.st_size} bytes from {written}",
        "llama.cpp": devices.build.llama_cpp,
        "the CPU": f"{names[HOST]} with {cores.physical} cores and {cores.logical} threads",
        "the GPU": " + ".join(f"{gpu} ({names.get(gpu)})" for gpu in options.devices) or "none",
        "the model": _layout(default),
        "the cache's type": f"{options.cache_type_k} and {options.cache_type_v}",
    }
    return Tuning(source=model.source, path=files.model, conditions=conditions)


def require_tunable(tuning: Tuning) -> None:
    if unknown := merged(tuning.kept).keys() - _TUNABLE.keys():
        raise UnusableTuningError(f"it sets `{min(unknown)}`, which tuning may not change")


def is_open(model: ModelSettings, changes: Changes) -> bool:
    """Whether the user has left all of these keys to Corral."""
    chosen = {key for key in model.model_fields_set if getattr(model, key) is not None}
    return all(chosen.isdisjoint((key, *_TUNABLE[key])) for key in changes)


def computes_on_host(placement: Placement) -> bool:
    return _layout(placement) != _OFFLOADED


def _layout(placement: Placement) -> str:
    """Timings carry over between two placements only if this is the same."""
    if not placement.gpu_layers:
        return "on the CPU"
    if placement.gpu_layers < placement.traits.layers or not placement.options.offload_kv:
        return "partly on the CPU"
    return "with experts on the CPU" if placement.options.cpu_moe_layers else _OFFLOADED


async def plan_changed(
    plan: Plan, model: ModelSettings, default: Placement, changes: Changes
) -> Placement:
    """The placement with these changes, if it is in every other way as good as the default."""
    if not changes:
        return default
    # Left unset, `batch_threads` would follow a change to `threads`.
    table = model.model_dump(exclude_unset=True) | {"batch_threads": default.options.batch_threads}
    try:
        placement = await plan(ModelSettings.model_validate(table | changes), tuned=changes)
    except ValidationError as error:
        raise CostlyChangeError(f"{error.errors()[0]['msg']}.") from None
    except ModelLoadError as error:
        raise CostlyChangeError(error.message) from None
    before, after = default.options, placement.options
    for size in "context", "cache_tokens", "max_sequences":
        if (now := getattr(after, size)) < _SAME_SIZE * (was := getattr(before, size)):
            raise CostlyChangeError(f"It would cut `{size}` from {was} to {now}.")
    if (after.devices, _layout(placement)) != (before.devices, _layout(default)):
        raise CostlyChangeError("It would move weights to another device.")
    if before.head and not after.head:
        raise CostlyChangeError("It would leave no room for the MTP head.")
    if before.projector_device and not after.projector_device:
        raise CostlyChangeError("It would move the projector to the CPU.")
    return placement


def summary(tuning: Tuning, used: list[Finding]) -> str:
    timed = ", ".join(dict.fromkeys(each.choice for each in tuning.findings if each.rounds))
    sentences = [f"Measured on {tuning.measured[:10]}: {timed or 'nothing'}."]
    for each in tuning.kept:
        unused = "" if each in used else ", but is not used"
        sentences.append(f"`{spell(each.changes)}` won by {(each.speedup or 1) - 1:.0%}{unused}.")
    if len(used) > 1:
        speedup = math.prod(each.speedup or 1 for each in used)
        sentences.append(f"Together they make a turn {speedup:.2f} times as fast.")
    if not tuning.kept:
        sentences.append("Nothing beat the defaults.")
    if tuning.untimed:
        sentences.append(f"Run `corral tune` again to time {', '.join(tuning.untimed)}.")
    return " ".join(sentences)
