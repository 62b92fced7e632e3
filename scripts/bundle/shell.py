"""Runs commands until a deadline, and keeps a log of what they print."""

import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO

from scripts.toolchain import SetupError

_GRACE_SECONDS = 20


class OutOfTimeError(Exception):
    """The deadline came first. What was stopped can be started again."""


class Shell:
    """Runs commands until a deadline, and copies their output to the terminal and a log."""

    def __init__(self, log: Path, seconds: float | None) -> None:
        self._log = log
        self._deadline = None if seconds is None else time.monotonic() + seconds

    def say(self, message: str) -> None:
        self._record(f"==> {message}\n".encode())

    def run(
        self,
        *command: str | Path,
        environment: Mapping[str, str] | None = None,
        folder: Path | None = None,
        report: Path | None = None,
    ) -> None:
        """`report` gets a copy of the command's standard output."""
        words = [str(word) for word in command]
        left = None if self._deadline is None else self._deadline - time.monotonic()
        if left is not None and left <= 0:
            raise OutOfTimeError
        try:
            child = subprocess.Popen(
                words,
                env=environment,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                # Its own group, so that whatever it starts can be stopped with it.
                process_group=0,
            )
        except FileNotFoundError:
            raise SetupError(f"{words[0]} was not found. Install it and try again.") from None
        with child:
            output = self._follow(child, left)
        if report:
            report.write_bytes(output)
        if child.returncode:
            raise SetupError(f"This command failed; its reason is above: {shlex.join(words)}")

    def _follow(self, child: subprocess.Popen[bytes], seconds: float | None) -> bytes:
        lines: list[bytes] = []
        readers = [
            threading.Thread(target=self._copy, args=pair)
            for pair in ((child.stdout, lines), (child.stderr, []))
        ]
        for reader in readers:
            reader.start()
        try:
            child.wait(seconds)
        except subprocess.TimeoutExpired:
            raise OutOfTimeError from None
        finally:
            _stop(child)
            for reader in readers:
                reader.join()
        return b"".join(lines)

    def _copy(self, stream: IO[bytes], lines: list[bytes]) -> None:
        for line in stream:
            lines.append(line)
            self._record(line)

    def _record(self, line: bytes) -> None:
        with self._log.open("ab") as log:
            log.write(line)
        # A reader that has gone must not stop a compile.
        with suppress(BrokenPipeError):
            os.write(sys.stdout.fileno(), line)


def _stop(child: subprocess.Popen[bytes]) -> None:
    """Interrupt as Ctrl-C does: Ninja then deletes partial objects, and Corral stops servers."""
    with suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            child.wait(_GRACE_SECONDS)
        os.killpg(child.pid, signal.SIGKILL)
