"""Measures the start-up time, memory and CPU time that Corral adds to llama.cpp's."""

import asyncio

from app.bench.figures import RunResult
from app.bench.runs import warm_up
from app.bench.servers import MEGABYTE, ServerProcess, resident_megabytes
from app.bench.texts import Texts
from app.bench.workloads import FOOTPRINT, WORKLOADS

_IDLE_SECONDS = 2.0


async def footprint(server: ServerProcess, texts: Texts) -> RunResult:
    """The server must have only just been started, since its start-up is timed."""
    health = await server.healthy()
    await warm_up(server.client, FOOTPRINT, texts)
    result = await WORKLOADS[FOOTPRINT].run(server.client, texts, 1)
    figures = {"health": health, **result.figures}

    front, *workers = server.processes()
    allocated = (await server.metrics())["corral_model_memory_bytes"] / MEGABYTE
    figures["front_memory"] = resident_megabytes([front])
    figures["worker_memory"] = resident_megabytes(workers) - allocated

    server.http.close()
    await asyncio.sleep(0.2)
    before = _cpu_seconds(server)
    await asyncio.sleep(_IDLE_SECONDS)
    figures["idle_cpu"] = round(100 * (_cpu_seconds(server) - before) / _IDLE_SECONDS, 2)
    return RunResult(result.replies, figures)


def _cpu_seconds(server: ServerProcess) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in server.processes())
