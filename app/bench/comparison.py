"""Compares Corral with llama-server on the same files and threads, in fresh processes."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

from app.bench.bare_loop import BareLoop
from app.bench.client import Reply
from app.bench.footprint import footprint
from app.bench.http import BenchError
from app.bench.machine import processor
from app.bench.runs import Run, in_turn, send, warm_up
from app.bench.servers import ServerProcess, resident_megabytes
from app.bench.workloads import FOOTPRINT, WORKLOADS, RunResult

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
    model: str
    embedding_model: str | None
    threads: int
    # llama-server's best flags and the bare loop apply only to the usual number of requests.
    usual_scale: bool
    gpus: tuple[str, ...] = ()
    # Stop each server before the next starts. Otherwise idle servers keep their models loaded.
    one_at_a_time: bool = False

    def describe(self) -> dict[str, str]:
        described = {
            "processor": processor(),
            "GPUs": ", ".join(self.gpus),
            "threads": str(self.threads),
            "model": Path(self.model).name,
            "embedding model": Path(self.embedding_model or "").name,
        }
        return {name: text for name, text in described.items() if text}


class Comparison:
    """The `ServerGroup` of `--peer`, which starts Corral and llama-server itself.

    A server starts when it is first needed and stops when the repetition ends. Idle servers use no
    CPU, so they do not disturb the one being measured.
    """

    def __init__(self, setup: Setup, logs: Path) -> None:
        self._setup = setup
        self._logs = logs
        self._servers: dict[tuple[str, str], ServerProcess] = {}
        self._repetition = 0
        self._replies: Sequence[Reply] = []

    def order(self, workload: str, repetition: int) -> list[str]:
        if workload in ("revive", FOOTPRINT):
            return [CORRAL]
        if workload == "overfull":
            # This measures an outcome and not a time, so one repetition is enough.
            return [] if repetition else [CORRAL, PEER]
        usual = self._setup.usual_scale
        tuned = [TUNED_PEER] if usual and WORKLOADS[workload].best_flags else []
        limit = [BARE_LOOP] if usual and workload in _BARE_LOOPS else []
        return [*in_turn([CORRAL, PEER, *tuned], repetition), *limit]

    async def measure(self, run: Run) -> RunResult:
        if run.repetition != self._repetition:
            await self.aclose()
            self._repetition = run.repetition
        if run.server == BARE_LOOP:
            return await self._bare_loop(run)
        if run.workload == FOOTPRINT:
            return await footprint(self._corral(FOOTPRINT), run.texts())
        server = self._corral(run.workload) if run.server == CORRAL else self._peer(run)
        await server.healthy()
        await warm_up(server.client, run.workload)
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
        key = CORRAL, workload if workload in (*_CORRAL_SETTINGS, FOOTPRINT) else ""
        if key not in self._servers:
            setup = self._setup
            threads = {"threads": setup.threads, "batch_threads": setup.threads}
            paths = {"models.chat": setup.model, "models.embed": setup.embedding_model}
            models = {name: {"source": path, **threads} for name, path in paths.items() if path}
            settings = {**models, **_CORRAL_SETTINGS.get(workload, {})}
            self._free_memory()
            self._servers[key] = ServerProcess.corral(self._log(key), settings)
        return self._servers[key]

    def _peer(self, run: Run) -> ServerProcess:
        workload = WORKLOADS[run.workload]
        tuned = run.server == TUNED_PEER
        flags = workload.best_flags if tuned else _PEER_FLAGS.get(workload.name, "")
        key = PEER, flags
        if key not in self._servers:
            setup = self._setup
            model = setup.embedding_model if workload.task == "embed" else setup.model
            assert model
            command = [os.fspath(setup.peer), "-m", model, "-t", str(setup.threads), *flags.split()]
            self._free_memory()
            self._servers[key] = ServerProcess(command, self._log(key), {})
        return self._servers[key]

    def _log(self, key: tuple[str, str]) -> Path:
        return self._logs / ("-".join(re.findall(r"\w+", " ".join(key))).lower() + ".log")

    async def _bare_loop(self, run: Run) -> RunResult:
        """Time llama.cpp alone on the prompts and reply lengths that Corral has just served."""
        replies = self._replies
        if any(reply.error for reply in replies):
            return RunResult([])
        peer = self._peer(run)
        await peer.healthy()
        job = _BARE_LOOPS[run.workload](
            model=self._setup.model,
            threads=self._setup.threads,
            prompts=[await _tokenize(peer, reply) for reply in replies],
            reply_tokens=[reply.generated_tokens for reply in replies],
        )
        self._free_memory()
        seconds = await job.seconds()
        rate = sum(job.reply_tokens) / seconds
        return RunResult(replies, {"seconds": seconds, "tokens_per_second": rate})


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
