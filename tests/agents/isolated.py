"""Serves a model, runs `corral connect`, and starts the agent as that says.

This runs inside a network namespace that has only loopback, because the agents call home. It
reads its task from standard input and prints a report, both as JSON.
"""

import json
import shlex
import socket
import subprocess
import sys
from pathlib import Path

from tests.e2e.server import CORRAL, PATIENCE, serve

_KEY = "a-test-key"


def run(task):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "This is not isolated."
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    folder = Path(task["folder"])
    turns = folder / "turns.jsonl"
    turns.touch()
    env = {"PATH": task["path"], "HOME": str(folder / "home"), "TMPDIR": str(folder / "tmp")}
    key = _KEY if task["with_key"] else None
    env |= {"CORRAL_API_KEY": key} if key else {}
    with serve(
        {"chat": task["model"]},
        command=(sys.executable, "-m", "tests.agents.server"),
        env={"AGENT_SCRIPT": json.dumps(task["script"]), "AGENT_TURNS": str(turns)},
        key=key,
        server={"api_key": key} if key else {},
    ) as server:
        advice = _output([*CORRAL, "connect", task["agent"], "--url", server.url, "--write"], env)
        start = next(line for line in advice.splitlines() if line.startswith("  "))
        output = "".join(
            _output(["sh", "-c", f"{start} {shlex.join(arguments)}"], env, folder / "project")
            for arguments in task["runs"]
        )
        return {
            "output": output,
            "log": server.log,
            "requests": server.http.get("/admin/requests").json()["data"],
            "turns": list(map(json.loads, turns.read_text().splitlines())),
        }


def _output(command, env, cwd=None):
    done = subprocess.run(
        command,
        env=env,
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=PATIENCE,
    )
    assert done.returncode == 0, done.stdout
    return done.stdout


if __name__ == "__main__":
    json.dump(run(json.load(sys.stdin)), sys.stdout)
