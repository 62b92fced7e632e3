"""Serves a model, runs `corral connect`, and starts the agent as that says.

This runs inside a network namespace that has only loopback, because the agents call home.
"""

import json
import shlex
import sys
from pathlib import Path

from tests.agents.namespace import answer, output_of
from tests.e2e.server import CORRAL, serve

_KEY = "a-test-key"


def run(task):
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
        advice = output_of([*CORRAL, "connect", task["agent"], "--url", server.url, "--write"], env)
        start = next(line for line in advice.splitlines() if line.startswith("  "))
        output = "".join(
            output_of(["sh", "-c", f"{start} {shlex.join(arguments)}"], env, folder / "project")
            for arguments in task["runs"]
        )
        return {
            "output": output,
            "log": server.log,
            "requests": server.http.get("/admin/requests").json()["data"],
            "turns": list(map(json.loads, turns.read_text().splitlines())),
        }


if __name__ == "__main__":
    answer(run)
