"""Corral and llama-server as child processes on loopback."""

import asyncio
import os
import socket
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from time import perf_counter

import psutil
from prometheus_client.parser import text_string_to_metric_families

from app.bench.client import Client
from app.bench.http import BenchError, Http
from app.core.children import module_command

_START_SECONDS = 300
_STOP_SECONDS = 15
MEGABYTE = 10**6


class Server:
    """Its models answer to the names `chat` and `embed`."""

    def __init__(self, command: Sequence[str], log: Path, settings: dict[str, str]) -> None:
        port = _free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.client = Client(Http(self.url), "chat", "embed")
        self._log = log
        # Whatever is not set here must be a default.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("CORRAL_", "LLAMA_"))}
        self._started = perf_counter()
        with log.open("wb") as output:
            self._child = subprocess.Popen(
                [*command, "--host", "127.0.0.1", "--port", str(port)],
                env=inherited | settings,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        self.process = psutil.Process(self._child.pid)

    @classmethod
    def corral(cls, log: Path, settings: dict[str, str]) -> "Server":
        variables = {f"CORRAL_{key.replace('.', '__').upper()}": v for key, v in settings.items()}
        return cls(module_command("app.cli", "serve"), log, variables)

    async def healthy(self) -> float:
        """Waits for /health, and returns the seconds since the start."""
        deadline = perf_counter() + _START_SECONDS
        while self._child.poll() is None and perf_counter() < deadline:
            with suppress(BenchError):
                await self.client.http.fetch("/health")
                return perf_counter() - self._started
            await asyncio.sleep(0.02)
        tail = "\n".join(self._log.read_text(errors="replace").splitlines()[-10:])
        raise BenchError(f"A server did not start. Its log ends:\n{tail}")

    async def metrics(self, **labels: str) -> dict[str, float]:
        """Each name's series that have these labels, summed."""
        text = (await self.client.http.fetch("/metrics")).decode()
        totals: dict[str, float] = {}
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                if labels.items() <= sample.labels.items():
                    totals[sample.name] = totals.get(sample.name, 0.0) + sample.value
        return totals

    def family(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    def stop(self) -> None:
        self.client.http.close()
        self._child.terminate()
        try:
            self._child.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._child.kill()
            self._child.wait()


def resident_megabytes(processes: Sequence[psutil.Process]) -> float:
    total = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total / MEGABYTE


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
