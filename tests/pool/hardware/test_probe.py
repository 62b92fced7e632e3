import asyncio
import os
import threading
from contextlib import suppress

import pytest

from app.core.probing import ListDevices
from app.pool.hardware import probe
from tests.e2e.server import PATIENCE


def test_a_child_that_has_died_is_left_for_asyncio_to_reap(monkeypatch, caplog):
    """asyncio's thread is held back until the child, a zombie by then, has been told to stop."""
    stopped, waitpid, stop = threading.Event(), os.waitpid, probe._Child.stop

    def wait_late(pid, options):
        if threading.current_thread() is not threading.main_thread():
            stopped.wait(PATIENCE)
        return waitpid(pid, options)

    def stop_once_dead(child):
        # From Python 3.12 there may be no thread, and the loop may have reaped it.
        with suppress(ChildProcessError):
            os.waitid(os.P_PID, child._process.pid, os.WEXITED | os.WNOWAIT)
        asyncio.get_running_loop().call_soon(stopped.set)
        return stop(child)

    monkeypatch.setattr(os, "waitpid", wait_late)
    monkeypatch.setattr(probe._Child, "stop", stop_once_dead)
    monkeypatch.setattr(probe, "module_command", lambda *_: ["sh", "-c", "echo No library >&2"])
    with pytest.raises(probe.ProbeCrashedError, match="No library"):
        asyncio.run(probe.Probe().ask(ListDevices(), object))

    assert "Unknown child process" not in caplog.text
