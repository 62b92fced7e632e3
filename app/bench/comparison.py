"""Compares Corral with llama-server on the same files and threads, in fresh processes."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

from app.bench.bare_loop import BareLoop
from app.bench.client import Reply
from app.bench.figures import RunResult
from app.bench.footprint import footprint
from app.bench.http import BenchError
from app.bench.runs import Run, in_turn, send, warm_up
from app.bench.servers import ServerProcess, resident_megabytes
from app.bench.workloads import FOOTPRINT, WORKLOADS, Model, Workload, models_of

CORRAL, PEER, TUNED_PEER, BARE_LOOP = SERVERS = (
    "Corral",
    "llama-server",
    "llama-server, best flags",
    "bare loop",
)

# Servers run with their defaults, except in the workloads that test scarce memory.
_CORRAL_SETTINGS = {
    "overfull": {"models.chat.context": "4096", "models.chat.cache_tokens": "4096"},
    "revive": {"pool.max_models": "1"},
}
_PEER_FLAGS = {"overfull": "-c 4096", "embed": "--embeddings"}
_BARE_LOOPS = {
    "shared": partial(BareLoop, together=True, stride=1),
    # About one pass for each field, as if each value were known at once.
    "schema": partial(BareLoop, together=False, stride=12, forced=True),
    "edit": partial(BareLoop, together=False, stride=128),
}
_STEP_SECONDS = ("corral_prefill_seconds_total", "corral_decode_seconds_total")
_OVERHEAD_SECONDS = "corral_step_overhead_seconds_total"


@dataclass(frozen=True)
class Setup:
    """The program, models and hardware that a comparison runs with."""

    peer: Path
    models: Mapping[Model, str]
    threads: int
    # llama-server's best flags and the bare loop apply only to the usual number of requests.
    usual_scale: bool
    # Stop each server before the next starts. Otherwise idle servers keep their models loaded.
    one_at_a_time: bool = False


class Comparison:
    """The `ServerGroup` of `--peer`, which starts Corral and llama-server itself.

    A server starts when it is first needed and stops when the model or the repetition changes.
    Idle servers use no CPU, so they do not disturb the one being measured.
    """

    def __init__(self, setup: Setup, logs: Path) -> None:
        self._setup = setup
        self._logs = logs
        self._servers: dict[tuple[str, ...], ServerProcess] = {}
        # The repetition and the model that the running servers were started for.
        self._round: tuple[int, Model] | None = None
        self._replies: Sequence[Reply] = []

    def order(self, workload: str, repetition: int) -> list[str]:
        if workload in ("revive", FOOTPRINT):
            return [CORRAL]
        if workload == "overfull":
            # This measures an outcome and not a time, so one repetition is enough.
            return [] if repetition else [CORRAL, PEER]
        usual = self._setup.usual_scale
        peers = _peers(WORKLOADS[workload]) if usual else [PEER]
        limit = [BARE_LOOP] if usual and workload in _BARE_LOOPS else []
        return [*in_turn([CORRAL, *peers], repetition), *limit]

    async def measure(self, run: Run) -> RunResult:
        if (current := (run.repetition, models_of(run.workload)[0])) != self._round:
            self._stop_all()
            self._round = current
        if run.server == BARE_LOOP:
            return await self._bare_loop(run)
        if run.workload == FOOTPRINT:
            return await footprint(self._corral(FOOTPRINT), run.texts())
        server = self._corral(run.workload) if run.server == CORRAL else self._peer(run)
        await server.healthy()
        await warm_up(server.client, run.workload, run.texts())
        if run.server == CORRAL:
            result = await _send_watching_steps(server, run)
            self._replies = result.replies
        else:
            result = await send(server.client, run)
        try:
            result.figures["memory"] = resident_megabytes(server.processes())
        except psutil.NoSuchProcess:
            raise BenchError(f"{run.server} died in `{run.workload}`.") from None
        return result

    async def aclose(self) -> None:
        self._stop_all()

    def _stop_all(self) -> None:
        while self._servers:
            self._servers.popitem()[1].close()

    def _free_memory(self) -> None:
        if self._setup.one_at_a_time:
            self._stop_all()

    def _corral(self, workload: str) -> ServerProcess:
        main = models_of(workload)[0]
        key = CORRAL, main, workload if workload in (*_CORRAL_SETTINGS, FOOTPRINT) else ""
        if key not in self._servers:
            setup = self._setup
            threads = {"threads": setup.threads, "batch_threads": setup.threads}
            paths = {
                "embed" if m == "embed" else "chat": setup.models[m] for m in models_of(workload)
            }
            models = {f"models.{name}": {"source": path, **threads} for name, path in paths.items()}
            settings = {**models, **_CORRAL_SETTINGS.get(workload, {})}
            self._free_memory()
            self._servers[key] = ServerProcess.corral(self._log(key), settings)
        return self._servers[key]

    def _peer(self, run: Run) -> ServerProcess:
        workload = WORKLOADS[run.workload]
        tuned = run.server == TUNED_PEER
        flags = workload.best_flags if tuned else _PEER_FLAGS.get(workload.name, "")
        key = PEER, workload.model, flags
        if key not in self._servers:
            setup = self._setup
            model = setup.models[workload.model]
            command = [os.fspath(setup.peer), "-m", model, "-t", str(setup.threads), *flags.split()]
            self._free_memory()
            self._servers[key] = ServerProcess(command, self._log(key), {})
        return self._servers[key]

    def _log(self, key: tuple[str, ...]) -> Path:
        return self._logs / ("-".join(re.findall(r"\w+", " ".join(key))).lower() + ".log")

    async def _bare_loop(self, run: Run) -> RunResult:
        """Time llama.cpp alone on the prompts and reply lengths that Corral has just served."""
        replies = self._replies
        if any(reply.error for reply in replies):
            return RunResult([])
        peer = self._peer(run)
        await peer.healthy()
        job = _BARE_LOOPS[run.workload](
            model=self._setup.models["chat"],
            threads=self._setup.threads,
            prompts=[await _tokenize(peer, reply) for reply in replies],
            reply_tokens=[reply.generated_tokens for reply in replies],
        )
        self._free_memory()
        seconds = await job.seconds()
        rate = sum(job.reply_tokens) / seconds
        return RunResult(replies, {"seconds": seconds, "tokens_per_second": rate})


def _peers(workload: Workload) -> list[str]:
    """llama-server's defaults are left out where only its best flags have a target."""
    if not workload.best_flags:
        return [PEER]
    judged_on_defaults = any(goal.against_defaults for goal in workload.goals)
    return [PEER, TUNED_PEER] if judged_on_defaults else [TUNED_PEER]


async def _send_watching_steps(corral: ServerProcess, run: Run) -> RunResult:
    before = await corral.metrics()
    result = await send(corral.client, run)
    after = await corral.metrics()
    overhead, *phases = (after[name] - before[name] for name in (_OVERHEAD_SECONDS, *_STEP_SECONDS))
    if sum(phases):
        result.figures["outside_llama_cpp"] = 100 * overhead / sum(phases)
    return result


async def _tokenize(peer: ServerProcess, reply: Reply) -> list[int]:
    rendered = await peer.http.json("/apply-template", {"messages": reply.messages})
    body = {"content": rendered["prompt"], "add_special": True}
    tokens: list[int] = (await peer.http.json("/tokenize", body))["tokens"]
    return tokens
