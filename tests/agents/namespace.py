"""Runs a module where only loopback exists, for clients that call home."""

import json
import os
import socket
import subprocess
import sys

from tests.e2e.server import PATIENCE, ROOT

# Its own process namespace ends whatever a client leaves running.
_ISOLATE = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]


def call_isolated(module, **task):
    """Gives what the function that `module` passes to `answer` returns for this task."""
    done = subprocess.run(
        [*_ISOLATE, sys.executable, "-m", module],
        input=json.dumps(task),
        cwd=ROOT,
        env={**os.environ, "PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def answer(run):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "This is not isolated."
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    json.dump(run(json.load(sys.stdin)), sys.stdout)


def output_of(command, env, cwd=None):
    """Runs a client, with no variables but those of `env`."""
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
