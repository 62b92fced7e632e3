"""Times a wheel of `make wheel`: `python -m tests.wheel_speed WHEEL`, from the native .venv.

It clones this repository, serves with the wheel and empty caches, and times the first answer.
Then that clone and this environment take turns at decoding.
"""

import argparse
import os
import signal
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from time import monotonic, sleep

import httpx2
import msgspec
import psutil

from app.bench.bare_loop import BareLoop
from tests.deploy.tools import free_port
from tests.e2e.server import ROOT
from tests.real_models import chat_model

QUESTION = {"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 16}
TOKENS = 256


def first_answer(clone, wheel):
    """The seconds from the start of `git clone`, with no compiler to be had."""
    port, started = free_port(), monotonic()
    subprocess.run(["git", "clone", "-q", ROOT.as_uri(), clone], check=True)
    empty = {name: str(clone.with_name(name)) for name in ("XDG_CACHE_HOME", "XDG_STATE_HOME")}
    environment = os.environ | empty | {"CC": "false", "CXX": "false", "PYTHONPATH": ""}
    command = ["make", "serve", f"WHEEL={wheel}", f"ARGS=--port {port}"]
    with subprocess.Popen(command, cwd=clone, env=environment, process_group=0) as server:
        try:
            while server.poll() is None:
                try:
                    url = f"http://127.0.0.1:{port}/v1/chat/completions"
                    httpx2.post(url, json=QUESTION, timeout=600).raise_for_status()
                    return monotonic() - started
                except httpx2.ConnectError:
                    sleep(0.2)
            sys.exit("The server ended before it answered.")
        finally:
            if server.poll() is None:
                os.killpg(server.pid, signal.SIGTERM)


def decode_seconds(python, model, threads):
    job = BareLoop(
        model=str(model),
        threads=threads,
        prompts=[list(range(100, 116))],
        reply_tokens=[TOKENS],
        together=False,
        stride=1,
    )
    command = [python, "-m", "app.bench.bare_loop_child"]
    return float(subprocess.check_output(command, input=msgspec.json.encode(job), cwd=ROOT))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path)
    parser.add_argument("--model", help="a GGUF file; SmolLM2-135M in Q8_0 by default")
    parser.add_argument("--pairs", type=int, default=9)
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    given = parser.parse_args()
    job = given.model or chat_model().model, given.threads
    with tempfile.TemporaryDirectory() as folder:
        clone = Path(folder, "corral")
        seconds = first_answer(clone, given.wheel.resolve())
        ratios = [
            decode_seconds(sys.executable, *job) / decode_seconds(clone / ".venv/bin/python", *job)
            for _ in range(given.pairs)
        ]
    print(f"From the clone to the first answer: {seconds:.0f} s")
    print(
        f"The wheel decodes at {statistics.median(ratios):.2f} times the native build's rate "
        f"({min(ratios):.2f} to {max(ratios):.2f} in {given.pairs} pairs)"
    )


if __name__ == "__main__":
    main()
