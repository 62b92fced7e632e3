"""Asks the probe what a model is and what it would allocate, and remembers the answers."""

from collections.abc import Collection, Hashable, Iterable
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from app.config.model import ModelSettings
from app.core.devices import merge_memory, rpc_server_of
from app.core.errors import ModelLoadError
from app.core.loading import LoadOptions, MemoryUse, ModelFiles
from app.core.probing import Inspect, ModelTraits, Project, Projection, Question, SizeProjector
from app.pool.files import with_later_parts
from app.pool.hardware.probe import Probe
from app.pool.placement.fit import Measure
from app.pool.placement.layout import estimate_from_cpu
from app.pool.sources import Sources

T = TypeVar("T")

_ANSWERS_KEPT = 4096


class Projections:
    """A cache of the probe's answers, so that reloading an evicted model rarely starts a child."""

    def __init__(self, rpc_servers: tuple[str, ...]) -> None:
        self._rpc_servers = rpc_servers
        self._answers: dict[Hashable, object] = {}

    async def traits(self, probe: Probe, files: ModelFiles) -> ModelTraits:
        stamp = _stamp([files.model, files.projector])
        return await self._ask(probe, Inspect(files), ModelTraits, stamp)

    def known_traits(self, files: ModelFiles) -> ModelTraits | None:
        answer = self._answers.get((Inspect(files), _stamp([files.model, files.projector])))
        return answer if isinstance(answer, ModelTraits) else None

    def measure(
        self,
        probe: Probe,
        sources: Sources,
        model: ModelSettings,
        traits: ModelTraits,
        busy_servers: Collection[int],
        full_gpus: Collection[str],
    ) -> Measure:
        """A function that projects this model's memory, or estimates it where the probe cannot.

        The probe cannot open `busy_servers`, since an RPC server takes one client at a time.
        `full_gpus` may have no room for the probe's context until their models are evicted.
        """
        files, draft = traits.usable(sources.files), sources.draft
        adapters = (*files.adapters, *(str(each.path) for each in model.adapters.values()))
        paths = [files.model, files.projector, draft, *adapters]
        plain_stamp = _stamp(paths)

        async def measure(options: LoadOptions) -> tuple[MemoryUse, ...]:
            options = replace(options, rpc_servers=self._rpc_servers)
            stamp = _stamp([*paths, files.head]) if options.head == "side_file" else plain_stamp
            question = Project(files, options, adapters, draft)
            blocked = any(rpc_server_of(gpu) in busy_servers for gpu in options.devices)
            if not blocked or (question, stamp) in self._answers:
                try:
                    return (await self._ask(probe, question, Projection, stamp)).memory
                except ModelLoadError:
                    if not any(gpu in full_gpus for gpu in options.devices):
                        raise
            alone = Project(replace(files, projector=None), _on_host(options), adapters, draft)
            on_host = await self._ask(probe, alone, Projection, stamp)
            uses = estimate_from_cpu(on_host.memory, options, traits)
            if files.projector:
                images = SizeProjector(files.projector, options)
                uses += (await self._ask(probe, images, Projection, stamp)).memory
            return merge_memory(uses)

        return measure

    async def _ask(self, probe: Probe, question: Question, expected: type[T], stamp: Hashable) -> T:
        answer = self._answers.pop((question, stamp), None)
        if not isinstance(answer, expected):
            answer = await probe.ask(question, expected)
        self._answers[question, stamp] = answer
        if len(self._answers) > _ANSWERS_KEPT:
            del self._answers[next(iter(self._answers))]
        return answer


def _on_host(options: LoadOptions) -> LoadOptions:
    return replace(
        options,
        devices=(),
        gpu_layers=0,
        main_gpu=0,
        split_mode="layer",
        tensor_split=None,
        cpu_moe_layers=0,
        kept_expert_matrices=0,
        moe_cache_size=0,
    )


def _stamp(paths: Iterable[str | None]) -> Hashable:
    """A value that changes when any of the files is replaced."""
    try:
        stats = [Path(path).stat() for path in with_later_parts(paths)]
    except OSError as error:
        raise ModelLoadError(f"{error.filename} cannot be read: {error.strerror}.") from None
    return tuple((stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in stats)
