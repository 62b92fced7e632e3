"""Starts a server by forking a process that has already imported it, which saves seconds of CPU.

A fork is a process of its own, with real sockets, signals and workers. But all forks share one seed
for `hash`, and end without Python's clean-up. A test that depends on either is marked `unforked`.
"""

import multiprocessing
import os
import subprocess
import sys
from contextlib import chdir

from tests.e2e import recorder

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.e2e.preload", __name__])


class Fork:
    """`python -m MODULE ARGUMENTS`, with its replies recorded and the methods of a `Popen`."""

    # tests/conftest.py sets it for each test.
    is_allowed = False

    def __init__(self, arguments, log_path, cwd, env):
        self.args = arguments
        self._process = _CONTEXT.Process(target=_run, args=(arguments, log_path, env), daemon=True)
        with chdir(cwd):
            self._process.start()
        self.pid = self._process.pid
        self.terminate, self.kill = self._process.terminate, self._process.kill

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)


def _run(arguments, log_path, env):
    with log_path.open("a") as log:
        for stream in sys.stdout, sys.stderr:
            os.dup2(log.fileno(), stream.fileno())
    os.environ.clear()
    os.environ.update(env)
    recorder.run(arguments)
