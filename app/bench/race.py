"""Runs workloads on servers in turn."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from time import perf_counter
from typing import NamedTuple, Protocol

from app.bench.client import Client, listed_models
from app.bench.figures import summarize
from app.bench.http import BenchError, Http
from app.bench.results import Measurement, Results
from app.bench.texts import Texts
from app.bench.workloads import WORKLOADS, Trial


class Heat(NamedTuple):
    """One workload on one server, once."""

    workload: str
    server: str
    repetition: int
    seed: int
    scale: int

    def texts(self) -> Texts:
        return Texts(f"{self.seed} {self.workload} {self.repetition}")

    def measurement(self, trial: Trial) -> Measurement:
        return Measurement(
            workload=self.workload,
            server=self.server,
            repetition=self.repetition,
            seed=self.seed,
            figures=trial.figures,
            prompt_tokens=sum(reply.prompt_tokens for reply in trial.replies),
            generated_tokens=sum(reply.generated_tokens for reply in trial.replies),
            errors=[reply.error for reply in trial.replies if reply.error],
        )


class Lineup(Protocol):
    """The servers of a race."""

    def entrants(self, workload: str, repetition: int) -> list[str]:
        """Who runs a workload, in order."""

    async def run(self, heat: Heat) -> Trial: ...

    async def close(self) -> None: ...


@dataclass(frozen=True)
class Race:
    workloads: Sequence[str]
    repetitions: int
    seed: int
    scale: int = 1
    time_limit: float | None = None

    def heats(self, lineup: Lineup) -> Iterator[Heat]:
        for repetition in range(self.repetitions):
            for workload in self.workloads:
                for server in lineup.entrants(workload, repetition):
                    yield Heat(workload, server, repetition, self.seed, self.scale)

    async def run(self, lineup: Lineup, results: Results, starting: Callable[[Heat], None]) -> None:
        """Adds to `results` as it goes, so that a race that is cut short keeps what it has."""
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(self.time_limit):
                    for heat in self.heats(lineup):
                        starting(heat)
                        results.measurements.append(heat.measurement(await lineup.run(heat)))
        finally:
            await lineup.close()


def in_turn(servers: Sequence[str], repetition: int) -> list[str]:
    first = repetition % len(servers)
    return [*servers[first:], *servers[:first]]


async def warm_up(client: Client, workload: str) -> None:
    """Loads the model and touches its weights, with text that no workload sends."""
    if WORKLOADS[workload].task == "embed":
        reply = await client.embed("Hello.")
    else:
        reply = await client.chat([{"role": "user", "content": "Count to ten."}], 4)
    if reply.error:
        raise BenchError(f"{client.http.url} cannot run `{workload}`. {reply.error}")


async def send(client: Client, heat: Heat) -> Trial:
    started = perf_counter()
    try:
        trial = await WORKLOADS[heat.workload].run(client, heat.texts(), heat.scale)
        seconds = perf_counter() - started
    finally:
        # A server may drop idle connections just as the next workload reuses them.
        client.http.close()
    return Trial(trial.replies, summarize(trial.replies, seconds) | trial.figures)


class RunningServers:
    """Servers that someone else started."""

    def __init__(
        self, urls: Sequence[str], model: str | None, embedder: str | None, api_key: str | None
    ) -> None:
        self._clients = {
            url: Client(Http(url, api_key), model or "", embedder or "") for url in urls
        }

    def entrants(self, workload: str, repetition: int) -> list[str]:
        return in_turn(list(self._clients), repetition)

    async def run(self, heat: Heat) -> Trial:
        client = self._clients[heat.server]
        if not client.model:
            models = await listed_models(client.http)
            chat_models = [m["id"] for m in models if m.get("task") in (None, "generate")]
            if not chat_models:
                raise BenchError(f"{heat.server} lists no chat model. Name one with --model.")
            client.model = chat_models[0]
        await warm_up(client, heat.workload)
        return await send(client, heat)

    async def close(self) -> None:
        for client in self._clients.values():
            client.http.close()
