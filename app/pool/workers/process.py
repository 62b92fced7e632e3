"""A worker's operating-system process, and what it wrote before it ended."""

import asyncio
import logging
import re
import signal
import socket
import subprocess
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from app.core.children import model_environment, module_command

logger = logging.getLogger(__name__)

WORKER_COMMAND = tuple(module_command("app.worker"))
_TAIL_LINES = 4
_LINE_CHARACTERS = 300
_READ_BYTES = 65536
_REAP_SECONDS = 0.002
_PENDING_SIGNALS = re.compile(rb"ShdPnd:\s*(\w+)")


class WorkerProcess:
    """A child process with a socket to it, whose output goes to the log.

    It starts without awaiting, so that no cancellation can leave a process with no owner.
    """

    def __init__(self, model: str, command: Sequence[str]) -> None:
        self._model = model
        self._loop = asyncio.get_running_loop()
        self.socket, theirs = socket.socketpair()
        self._log, log_writer = socket.socketpair()
        with theirs, log_writer:
            try:
                self._process = subprocess.Popen(
                    [*command, str(theirs.fileno())],
                    stdin=subprocess.DEVNULL,
                    stdout=log_writer.fileno(),
                    stderr=log_writer.fileno(),
                    pass_fds=[theirs.fileno()],
                    env=model_environment(),
                    # Ctrl-C is for the front, which drains before it stops the workers.
                    start_new_session=True,
                )
            except OSError:
                self.socket.close()
                self._log.close()
                raise
        self.pid = self._process.pid
        self._status = Path(f"/proc/{self.pid}/status")
        self._tail: deque[tuple[float, str]] = deque(maxlen=_TAIL_LINES)
        self._exited = self._loop.create_task(self._follow())

    def kill(self) -> None:
        self._process.kill()

    async def wait(self, seconds: float) -> bool:
        """Whether the process has ended within that time."""
        done, _ = await asyncio.wait([self._exited], timeout=seconds)
        return bool(done)

    @property
    def is_dying(self) -> bool:
        """A killed process keeps its socket open until it has freed all its memory.

        Linux shows the signal as pending throughout. Elsewhere the closing socket is the only sign.
        """
        try:
            pending = _PENDING_SIGNALS.search(self._status.read_bytes())
        except OSError:
            return False
        return bool(pending and int(pending[1], 16) >> (signal.SIGKILL - 1) & 1)

    @property
    def bytes_read(self) -> int:
        """The bytes that it has read from storage, including those read through a mapping."""
        try:
            return psutil.Process(self.pid).io_counters().read_bytes
        except (psutil.Error, AttributeError, ValueError):  # Not every kernel counts them.
            return 0

    @property
    def was_killed(self) -> bool:
        return self._process.returncode == -signal.SIGKILL

    def ending(self) -> str:
        """How it ended, as the rest of a sentence that begins with its name."""
        code = self._process.returncode
        if code is None:
            return "stopped answering"
        if code >= 0:
            return f"exited with status {code}"
        if self.was_killed:
            return "was killed by SIGKILL, perhaps because the machine ran out of memory"
        with suppress(ValueError):
            return f"was ended by {signal.Signals(-code).name}"
        return f"was ended by signal {-code}"

    def log_since(self, moment: float) -> str:
        return " | ".join(line for written, line in self._tail if written >= moment)

    async def _follow(self) -> None:
        with self._log:
            self._log.setblocking(False)
            partial = b""
            while data := await self._loop.sock_recv(self._log, _READ_BYTES):
                *lines, partial = (partial[-_READ_BYTES:] + data).split(b"\n")
                for line in lines:
                    self._note(line)
            self._note(partial)
        # The log closes as the process exits, so this takes a turn or two.
        delay = _REAP_SECONDS
        while self._process.poll() is None:
            await asyncio.sleep(delay)
            delay = min(delay * 2, 1.0)

    def _note(self, raw: bytes) -> None:
        if line := raw.decode(errors="replace").rstrip():
            logger.warning("%s: %s", self._model, line)
            self._tail.append((time.monotonic(), line.strip()[:_LINE_CHARACTERS]))
