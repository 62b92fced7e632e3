"""A real `corral serve` process on a free loopback port."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from functools import cached_property
from http.client import HTTPConnection
from pathlib import Path

import httpx2
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.e2e import recorder
from tests.e2e.forked import Fork

ROOT = Path(__file__).parents[2]
# Generous, because it only bounds a failure, and a shared machine can be very slow.
PATIENCE = 180
CORRAL = (sys.executable, "-m", "app.cli")
SCRIPTED_CORRAL = (sys.executable, "-m", "tests.fakes.server")


def wait_until(condition, what="the condition", timeout=PATIENCE):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting for {what}"
        time.sleep(0.05)
    return value


def to_toml(value):
    if isinstance(value, dict):
        pairs = (f"{json.dumps(key)} = {to_toml(item)}" for key, item in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(to_toml, value))}]"
    return json.dumps(value, default=str, ensure_ascii=False)


def clean_environment(extra=None):
    """The developer's own CORRAL_* variables must not reach a test's server."""
    inherited = {name: text for name, text in os.environ.items() if not name.startswith("CORRAL_")}
    return {**inherited, **(extra or {})}


class Server:
    """`http`, `openai` and `anthropic` send `key`, if there is one."""

    def __init__(self, process, log_path, key, clients):
        self.process = process
        self.key = key
        self._log_path = log_path
        self._clients = clients
        self.url = self.wait_for_log(r"Listening on (https?://[^\s\"]+)")[1]

    @property
    def log(self):
        return self._log_path.read_text(errors="replace")

    @cached_property
    def http(self):
        headers = {"authorization": f"Bearer {self.key}"} if self.key else {}
        return self._clients.enter_context(
            httpx2.Client(base_url=self.url, headers=headers, timeout=PATIENCE, trust_env=False)
        )

    @cached_property
    def openai(self):
        from openai import OpenAI

        return self._sdk(OpenAI, f"{self.url}/v1")

    @cached_property
    def anthropic(self):
        from anthropic import Anthropic

        return self._sdk(Anthropic, self.url)

    def _sdk(self, client, base_url):
        options = {"max_retries": 0, "timeout": PATIENCE, "_strict_response_validation": True}
        return self._clients.enter_context(
            client(base_url=base_url, api_key=self.key or "unused", **options)
        )

    def connect(self):
        """A bare connection, for requests that a better client would not send."""
        return HTTPConnection(self.url.partition("://")[2], timeout=PATIENCE)

    def metric(self, name, **labels):
        """The sum of the samples that have these labels. There must be one."""
        text = self.http.get("/metrics").raise_for_status().text
        wanted = "".join(line for line in text.splitlines(True) if line.startswith(name))
        values = [
            sample.value
            for family in text_string_to_metric_families(wanted)
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]
        assert values, f"No sample of {name} has the labels {labels}"
        return sum(values)

    def model(self, name):
        """The model's entry in /admin/models."""
        entries = self.http.get("/admin/models").raise_for_status().json()["data"]
        return next(entry for entry in entries if entry["id"] == name)

    def wait_until(self, condition, what="the condition"):
        def checked():
            alive = self.process.poll() is None
            value = condition()
            assert value or alive, f"The server exited before {what}:\n{self.log}"
            return value

        return wait_until(checked, what)

    def wait_for_log(self, pattern):
        return self.wait_until(lambda: re.search(pattern, self.log), f"a log line like {pattern}")


@contextmanager
def launch(*arguments, command=CORRAL, key=None, env=None):
    """Runs `corral serve ARGUMENTS`, and yields as soon as it listens."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        log_path = Path(folder, "server.log")
        process = _start(command, ["serve", "--port", "0", *map(str, arguments)], log_path, env)
        stack.callback(_stop, process)
        try:
            yield Server(process, log_path, key, stack)
        except Exception:
            print(log_path.read_text(errors="replace")[-8000:], file=sys.stderr)
            raise


def _start(command, arguments, log_path, env):
    place = {"cwd": ROOT, "env": clean_environment(env)}
    with log_path.open("w") as log:
        # A fork is too late for a variable that Python or the linker reads.
        if Fork.is_allowed and command in (CORRAL, SCRIPTED_CORRAL) and not env:
            return Fork([command[-1], *arguments], log_path, **place)
        if recorder.VARIABLE in os.environ:
            python, option, module = command
            command = (python, option, recorder.__name__, module)
        return subprocess.Popen(
            [*command, *arguments], stdin=subprocess.DEVNULL, stdout=log, stderr=log, **place
        )


def _stop(process):
    if process.poll() is not None:
        return
    process.terminate()
    try:
        process.wait(PATIENCE / 3)
    except subprocess.TimeoutExpired:
        for child in psutil.Process(process.pid).children(recursive=True):
            child.kill()
        process.kill()
        process.wait()
        raise


@contextmanager
def serve(models, *, command=CORRAL, key=None, env=None, wait=True, **sections):
    """Serves `{id: source or table}`, with the config's other tables as keyword arguments.

    It yields when preloads are done, unless `wait` is false.
    """
    # One thread each: llama.cpp's threads spin, and crawl when they share cores with other tests.
    # No drafts: they follow timings, so batches would differ between runs, and near ties with them.
    # No work ahead, which starts whenever a test happens to pause.
    tables = {
        name: {
            "threads": 1,
            "batch_threads": 1,
            "speculation": False,
            "work_ahead": False,
            **(model if isinstance(model, dict) else {"source": model}),
        }
        for name, model in models.items()
    }
    server_table = {"drain_timeout": 1, **sections.get("server", {})}
    config = {**sections, "server": server_table, "models": tables}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "corral.toml")
        path.write_text("".join(f"{name} = {to_toml(table)}\n" for name, table in config.items()))
        with launch("--config", path, command=command, key=key, env=env) as server:
            server.config_path = path
            if wait:
                server.wait_until(lambda: server.http.get("/ready").is_success, "/ready")
            yield server


def serve_scripted(models, **options):
    """`serve` on scripted workers. Each source comes from `tests.fakes.pool.write_script`."""
    return serve(models, command=SCRIPTED_CORRAL, **options)
