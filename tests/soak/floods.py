"""One key floods a server, while the soak times another key's first token and `/health`.

The flood sends each request again as it ends, and each probe opens a new connection. At the end,
the server gets SIGTERM in the middle of a flood.
"""

import json
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from http.client import HTTPConnection
from pathlib import Path

import psutil

from tests.e2e.server import ROOT, serve, wait_until
from tests.fakes.tiny_models import write_tiny_model
from tests.soak.flooder import CHAT, CONTEXT, FLOODS, LOUD, MODEL
from tests.soak.traffic import require

QUIET = "quiet-key"
# The aim is about a second. The margin is for a machine that is busy with something else.
LONGEST_WAIT = 3.0
MOST_MEGABYTES = 1000
_PATIENCE = 30
_PROBE_PAUSE = 0.1
_DRAIN_TIMEOUT = 2
# A schema takes the request through the front's threads and the worker's preprocessor.
_QUIET_CHAT = {
    "model": MODEL,
    "messages": [{"role": "user", "content": "Hello"}],
    "max_tokens": 1,
    "response_format": {"type": "json_object"},
}


@dataclass
class Figures:
    """The worst that one kind of flood did, over all of its runs."""

    runs: int = 0
    first_token: float = 0.0
    health: float = 0.0
    front_megabytes: float = 0.0
    worker_megabytes: float = 0.0
    outcomes: Counter = field(default_factory=Counter)


@contextmanager
def flooded_server(folder):
    """A server of its own, since the other one's checks need flat memory and exact counters."""
    source = str(write_tiny_model(Path(folder, "flooded.gguf"), context=CONTEXT))
    model = {"source": source, "preload": True, "context": CONTEXT, "cache_tokens": CONTEXT}
    settings = {"api_keys": {"loud": LOUD, "quiet": QUIET}, "drain_timeout": _DRAIN_TIMEOUT}
    settings |= {"admin_key": QUIET, "state_dir": Path(folder, "flooded-state")}
    pool = {"spill_dir": str(Path(folder, "flooded-spill"))}
    with serve({MODEL: model}, key=QUIET, server=settings, pool=pool) as server:
        yield server


class Floods:
    def __init__(self, server):
        self.server = server
        self.figures = {name: Figures() for name in FLOODS}
        self.exit_seconds = None
        self._port = int(server.url.rpartition(":")[2])
        self._front = psutil.Process(server.process.pid)
        self._worker = psutil.Process(server.model(MODEL)["pid"])
        self._first_token()
        self.idle_megabytes = self._megabytes()

    def run(self, name, seconds):
        """The probes go on until the server has cleared up after the flood."""
        figures, is_over = self.figures[name], False
        figures.runs += 1

        def worst(probe, figure):
            while not is_over:
                started = time.monotonic()
                try:
                    probe()
                finally:
                    waited = time.monotonic() - started
                    setattr(figures, figure, max(getattr(figures, figure), waited))
                time.sleep(_PROBE_PAUSE)

        def has_ended():
            front, worker = self._megabytes()
            figures.front_megabytes = max(figures.front_megabytes, front)
            figures.worker_megabytes = max(figures.worker_megabytes, worker)
            return flooder.poll() is not None

        with self._flooder(name, seconds) as flooder, ThreadPoolExecutor() as threads:
            probes = [
                threads.submit(worst, self._first_token, "first_token"),
                threads.submit(worst, self._health, "health"),
            ]
            try:
                wait_until(has_ended, "the flood to end", seconds + _PATIENCE)
                figures.outcomes.update(json.loads(flooder.stdout.read()))
                wait_until(self._is_quiet, "the flood's jobs to end", _PATIENCE)
            finally:
                is_over = True
            for probe in probes:
                probe.result()

    def stop_under_flood(self):
        """Send SIGTERM while the server holds as many prompts as it will take."""
        with self._flooder("batches", _PATIENCE):
            wait_until(lambda: self._waiting() > 10_000, "the flood to build up", _PATIENCE)
            started = time.monotonic()
            self.server.process.terminate()
            status = self.server.process.wait(2 * _PATIENCE)
            self.exit_seconds = time.monotonic() - started
        require(status == 0, f"the flooded server exited with status {status}")

    def problems(self):
        for name, figures in self.figures.items():
            expected = set(map(str, FLOODS[name].statuses))
            for outcome in figures.outcomes.keys() - expected:
                yield f"flood of {name}: {figures.outcomes[outcome]} x {outcome}"
            if (wait := max(figures.first_token, figures.health)) > LONGEST_WAIT:
                yield f"flood of {name}: the quiet key or /health waited {wait:.1f} s"
            if (size := figures.front_megabytes + figures.worker_megabytes) > MOST_MEGABYTES:
                yield f"flood of {name}: the server grew to {size:.0f} MB"
        if (self.exit_seconds or 0) > _DRAIN_TIMEOUT + 2 * LONGEST_WAIT:
            yield f"the flooded server took {self.exit_seconds:.0f} s to exit"
        if "Traceback" in self.server.log:
            yield "the flooded server logged a traceback"

    def table(self):
        yield (
            "| One key's flood | Runs | Its replies | Worst first token of the quiet key "
            "| Worst `/health` | Peak memory of front, worker |"
        )
        yield "|---|---|---|---|---|---|"
        yield "| None | | | | | {:.0f} MB, {:.0f} MB |".format(*self.idle_megabytes)
        for name, each in self.figures.items():
            replies = "; ".join(f"{n:,} of {what}" for what, n in sorted(each.outcomes.items()))
            yield (
                f"| {FLOODS[name].label} | {each.runs} | {replies} | {each.first_token:.2f} s "
                f"| {each.health:.2f} s "
                f"| {each.front_megabytes:.0f} MB, {each.worker_megabytes:.0f} MB |"
            )

    @contextmanager
    def _flooder(self, name, seconds):
        command = [sys.executable, "-m", "tests.soak.flooder", str(self._port), name, str(seconds)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=ROOT) as process:
            try:
                process.stdout.readline()
                yield process
            finally:
                process.kill()

    def _first_token(self):
        self._ask("POST", CHAT, json.dumps(_QUIET_CHAT), {"authorization": f"Bearer {QUIET}"})

    def _health(self):
        self._ask("GET", "/health", None, {})

    def _ask(self, method, path, body, headers):
        with closing(HTTPConnection("127.0.0.1", self._port, timeout=_PATIENCE)) as connection:
            connection.request(method, path, body, headers)
            reply = connection.getresponse()
            require(reply.status == 200, f"{path} got {reply.status}: {reply.read()[:200]}")
            reply.read()

    def _waiting(self):
        return self.server.model(MODEL)["waiting"]

    def _is_quiet(self):
        status = self.server.model(MODEL)
        # The quiet key may have one request open.
        return status["running"] + status["waiting"] <= 1

    def _megabytes(self):
        return [each.memory_info().rss / 1e6 for each in (self._front, self._worker)]
