"""Runs one workload on one server, and defines the groups of servers that can be measured."""

from collections.abc import Sequence
from time import perf_counter
from typing import NamedTuple, Protocol

from app.bench.client import Client, first_chat_model
from app.bench.figures import RunResult, summarize
from app.bench.http import BenchError, Http
from app.bench.messages import user
from app.bench.results import Measurement
from app.bench.texts import Texts
from app.bench.workloads import WORKLOADS


class Run(NamedTuple):
    """One repetition of one workload on one server."""

    workload: str
    server: str
    repetition: int
    seed: int
    scale: int

    def texts(self) -> Texts:
        return Texts(f"{self.seed} {self.workload} {self.repetition}")

    def measurement(self, result: RunResult) -> Measurement:
        return Measurement(
            workload=self.workload,
            server=self.server,
            repetition=self.repetition,
            seed=self.seed,
            figures=result.figures,
            prompt_tokens=sum(reply.prompt_tokens for reply in result.replies),
            generated_tokens=sum(reply.generated_tokens for reply in result.replies),
            errors=[reply.error for reply in result.replies if reply.error],
        )


class ServerGroup(Protocol):
    """The servers that a benchmark compares."""

    def order(self, workload: str, repetition: int) -> list[str]:
        """Name the servers that run this repetition of a workload, in order."""

    async def measure(self, run: Run) -> RunResult: ...

    async def aclose(self) -> None: ...


def in_turn(servers: Sequence[str], repetition: int) -> list[str]:
    """Rotate the order in each repetition, so that no server always goes first."""
    first = repetition % len(servers)
    return [*servers[first:], *servers[:first]]


async def warm_up(client: Client, workload: str, texts: Texts) -> None:
    """Load the model and touch its weights. Only a workload that primes has its own text sent."""
    if prime := WORKLOADS[workload].prime:
        reply = await prime(client, texts)
    elif WORKLOADS[workload].model == "embed":
        reply = await client.embed("Hello.")
    else:
        reply = await client.chat([user("Count to ten.")], 4)
    if reply.error:
        raise BenchError(f"{client.http.url} cannot run `{workload}`. {reply.error}")


async def send(client: Client, run: Run) -> RunResult:
    started = perf_counter()
    try:
        result = await WORKLOADS[run.workload].run(client, run.texts(), run.scale)
        seconds = perf_counter() - started
    finally:
        # A server may drop idle connections just as the next workload reuses them.
        client.http.close()
    return RunResult(result.replies, summarize(result.replies, seconds) | result.figures)


class RunningServers:
    """The `ServerGroup` for servers that are already running and are given by URL."""

    def __init__(
        self, urls: Sequence[str], model: str | None, embedder: str | None, api_key: str | None
    ) -> None:
        self._clients = {
            url: Client(Http(url, api_key), model or "", embedder or "") for url in urls
        }

    def order(self, workload: str, repetition: int) -> list[str]:
        return in_turn(list(self._clients), repetition)

    async def measure(self, run: Run) -> RunResult:
        client = self._clients[run.server]
        if not client.model:
            client.model = await first_chat_model(client.http)
        await warm_up(client, run.workload, run.texts())
        return await send(client, run)

    async def aclose(self) -> None:
        for client in self._clients.values():
            client.http.close()
