"""Compares Corral with llama-server on the same files and threads, in fresh processes."""

import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

from app.bench.bare_loop import BareLoop
from app.bench.beside import JOB_KEY, PERSON_KEY
from app.bench.client import OTHER_MODEL, Reply
from app.bench.figures import RunResult
from app.bench.footprint import footprint
from app.bench.http import BenchError
from app.bench.runs import Run, in_turn, send, warm_up
from app.bench.servers import ServerProcess, resident_megabytes
from app.bench.small_models import AGENT_TEMPLATE
from app.bench.workloads import FOOTPRINT, WORKLOADS, Model, Workload, models_of

CORRAL, PEER, TUNED_PEER, NO_LINGER, BARE_LOOP = SERVERS = (
    "Corral",
    "llama-server",
    "llama-server, best flags",
    "Corral, no linger",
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
    "predicted": partial(BareLoop, together=False, stride=128),
}
_STEP_SECONDS = ("corral_prefill_seconds_total", "corral_decode_seconds_total")
_LOADS = "corral_model_loads_total"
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
        self._folders = ExitStack()
        self._replies: Sequence[Reply] = []

    def order(self, workload: str, repetition: int) -> list[str]:
        if workload in ("revive", "ollama", FOOTPRINT) or WORKLOADS[workload].two_keys:
            return [CORRAL]
        if workload == "swap":
            return in_turn([CORRAL, NO_LINGER], repetition)
        if WORKLOADS[workload].once and repetition:
            return []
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
            return await footprint(self._corral(run), run.texts())
        is_corral = run.server in (CORRAL, NO_LINGER)
        server = self._corral(run) if is_corral else self._peer(run)
        await server.healthy()
        await warm_up(server.client, run.workload, run.texts())
        if is_corral:
            result = await _send_watching_metrics(server, run)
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
        self._folders.close()

    def _free_memory(self) -> None:
        if self._setup.one_at_a_time:
            self._stop_all()

    def _corral(self, run: Run) -> ServerProcess:
        setup, workload, needed = self._setup, WORKLOADS[run.workload], models_of(run.workload)
        paths = {"embed" if model == "embed" else "chat": setup.models[model] for model in needed}
        settings = _CORRAL_SETTINGS.get(run.workload, {})
        if workload.swaps:
            paths[OTHER_MODEL] = paths["chat"]
            settings = settings | {"pool.max_models": "1"}
        if workload.two_keys:
            settings = {"server.api_key": PERSON_KEY, "server.api_keys": JOB_KEY}
        if workload.drops_reasoning:
            settings = {"models.chat.chat_template_file": self._template_file()}
        if run.server == NO_LINGER:
            settings = settings | {"pool.swap_linger": "0"}
        key = run.server, needed[0], run.workload if settings or run.workload == FOOTPRINT else ""
        if key not in self._servers:
            threads = {"threads": setup.threads, "batch_threads": setup.threads}
            models = {f"models.{name}": {"source": path, **threads} for name, path in paths.items()}
            self._free_memory()
            self._servers[key] = ServerProcess.corral(self._log(key), {**models, **settings})
        return self._servers[key]

    def _peer(self, run: Run) -> ServerProcess:
        workload = WORKLOADS[run.workload]
        tuned = run.server == TUNED_PEER
        flags = workload.best_flags if tuned else _PEER_FLAGS.get(workload.name, "")
        if workload.swaps:
            flags += " --models-max 1"
        key = PEER, workload.model, flags, workload.name if workload.drops_reasoning else ""
        if key not in self._servers:
            self._free_memory()
            setup = self._setup
            path = setup.models[workload.model]
            models = ["--models-dir", self._two_names(path)] if workload.swaps else ["-m", path]
            command = [os.fspath(setup.peer), *models, "-t", str(setup.threads), *flags.split()]
            if workload.drops_reasoning:
                command += ["--chat-template-file", self._template_file()]
            self._servers[key] = ServerProcess(command, self._log(key), {})
        return self._servers[key]

    def _two_names(self, model: str) -> str:
        """Return a folder from which llama-server's router serves one file as two models."""
        folder = self._folders.enter_context(tempfile.TemporaryDirectory())
        for name in "chat", OTHER_MODEL:
            Path(folder, f"{name}.gguf").symlink_to(Path(model).absolute())
        return folder

    def _template_file(self) -> str:
        path = self._logs.absolute() / "agent.jinja"
        path.write_text(AGENT_TEMPLATE)
        return os.fspath(path)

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
            prompts=[await peer.client.tokenize(reply.messages) for reply in replies],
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


async def _send_watching_metrics(corral: ServerProcess, run: Run) -> RunResult:
    before = await corral.metrics()
    result = await send(corral.client, run)
    after = await corral.metrics()
    overhead, *phases = (after[name] - before[name] for name in (_OVERHEAD_SECONDS, *_STEP_SECONDS))
    if sum(phases):
        result.figures["outside_llama_cpp"] = 100 * overhead / sum(phases)
    if WORKLOADS[run.workload].swaps:
        result.figures["loads"] = after[_LOADS] - before[_LOADS]
    return result
