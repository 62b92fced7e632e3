"""The worker's end of the socket pair."""

import select
import socket
from time import monotonic

from app.core.events import Report
from app.core.framing import FrameDecoder, encode
from app.core.jobs import Command

_READ_BYTES = 2**18
# The longest that taking in commands may delay the next step.
_RECEIVE_SECONDS = 0.05
# A large command comes a socket's buffer at a time. Taking only one between steps would hold up
# every command behind it, so the front gets this long to send the next.
_REFILL_MILLISECONDS = 5


class FrontGoneError(Exception):
    """The front closed its end, or died."""


class Channel:
    """Receives commands from the front and sends reports to it, as MessagePack frames."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._decoder: FrameDecoder[Command] = FrameDecoder(Command)
        self._alarm, self._bell = socket.socketpair()
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)
        self._poll.register(self._alarm, select.POLLIN)

    def receive(self, *, wait: bool) -> list[Command]:
        """The commands that have arrived. With `wait`, first block until data or `wake`."""
        commands: list[Command] = []
        ready = self._poll.poll(None if wait else 0)
        deadline = monotonic() + _RECEIVE_SECONDS
        while ready and monotonic() < deadline:
            for descriptor, _ in ready:
                if descriptor == self._alarm.fileno():
                    self._alarm.recv(_READ_BYTES)
                else:
                    commands += self._decoder.feed(self._read())
            ready = self._poll.poll(_REFILL_MILLISECONDS if self._decoder.is_midway else 0)
        return commands

    def wake(self) -> None:
        """Safe from any thread."""
        self._bell.send(b"!")

    def send(self, report: Report) -> None:
        try:
            self._socket.sendall(encode(report))
        except ConnectionError:
            raise FrontGoneError from None

    def _read(self) -> bytes:
        try:
            data = self._socket.recv(_READ_BYTES)
        except ConnectionError:
            data = b""
        if not data:
            raise FrontGoneError
        return data
