"""Corral and llama-server as child processes on loopback."""

import asyncio
import json
import os
import socket
import subprocess
from collections import defaultdict
from collections.abc import Mapping, Sequence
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


class ServerProcess:
    """A server in a child process, and a client for its models `chat` and `embed`."""

    def __init__(self, command: Sequence[str], log: Path, settings: dict[str, str]) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self.http = Http(self.url, settings.get("CORRAL_SERVER__API_KEY"))
        self.client = Client(self.http, "chat", "embed")
        self._log = log
        # The user's own variables are dropped, so that every other setting is a default.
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
    def corral(cls, log: Path, settings: Mapping[str, object]) -> "ServerProcess":
        """Start `corral serve`. The settings' keys are dotted, as in `pool.max_models`."""
        variables = {
            f"CORRAL_{key.replace('.', '__').upper()}": v if isinstance(v, str) else json.dumps(v)
            for key, v in settings.items()
        }
        # The user's stored keys would close this server, and its requests are not their usage.
        state = {"CORRAL_STATE_DIR": str(log.parent / "state")}
        return cls(module_command("app.cli", "serve"), log, state | variables)

    async def healthy(self) -> float:
        """Wait until /health answers, and return the seconds since the process started."""
        deadline = perf_counter() + _START_SECONDS
        while self._child.poll() is None and perf_counter() < deadline:
            with suppress(BenchError):
                await self.http.fetch("/health")
                return perf_counter() - self._started
            await asyncio.sleep(0.02)
        tail = "\n".join(self._log.read_text(errors="replace").splitlines()[-10:])
        raise BenchError(f"A server did not start. Its log ends:\n{tail}")

    async def metrics(self, **labels: str) -> dict[str, float]:
        """Scrape /metrics, and sum each metric over its series that have these labels."""
        text = (await self.http.fetch("/metrics")).decode()
        totals: defaultdict[str, float] = defaultdict(float)
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                if labels.items() <= sample.labels.items():
                    totals[sample.name] += sample.value
        return dict(totals)

    def processes(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    def close(self) -> None:
        self.http.close()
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
