"""Measures the start-up time, memory and CPU time that Corral adds to llama.cpp's."""

import asyncio
from time import perf_counter

from app.bench.figures import RunResult, percentile
from app.bench.runs import warm_up
from app.bench.servers import MEGABYTE, ServerProcess, resident_megabytes
from app.bench.texts import Texts
from app.bench.workloads import Goal

GOALS = (
    Goal("health", bound=1.5),
    Goal("front_memory", bound=150),
    Goal("worker_memory", bound=120),
    # This allows one tick of the kernel's 10 ms CPU clock during the idle period.
    Goal("idle_cpu", bound=0.5),
    Goal("scrape", bound=0.02),
)
_IDLE_SECONDS = 2.0


async def footprint(server: ServerProcess, texts: Texts) -> RunResult:
    """The server must have only just been started, since its start-up is timed."""
    figures = {"health": await server.healthy()}
    await warm_up(server.client, "crowd", texts)
    prompts = [[{"role": "user", "content": texts.essay_request()}] for _ in range(8)]
    load = asyncio.gather(*(server.client.chat(prompt, 24) for prompt in prompts))
    scrapes = []
    while not load.done():
        started = perf_counter()
        await server.http.fetch("/metrics")
        scrapes.append(perf_counter() - started)
        await asyncio.wait([load], timeout=0.1)
    figures["scrape"] = percentile(scrapes, 95)

    front, *workers = server.processes()
    allocated = (await server.metrics())["corral_model_memory_bytes"] / MEGABYTE
    figures["front_memory"] = resident_megabytes([front])
    figures["worker_memory"] = resident_megabytes(workers) - allocated

    server.http.close()
    await asyncio.sleep(0.2)
    before = _cpu_seconds(server)
    await asyncio.sleep(_IDLE_SECONDS)
    figures["idle_cpu"] = round(100 * (_cpu_seconds(server) - before) / _IDLE_SECONDS, 2)
    return RunResult(load.result(), figures)


def _cpu_seconds(server: ServerProcess) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in server.processes())
