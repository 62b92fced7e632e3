"""The worker's main loop: take commands, run a step, send a frame, and sleep when idle."""

import select
import socket
from collections.abc import Callable
from time import monotonic

from msgspec.structs import replace

from app.core.events import Failed, Finished, Frame, Report, Step
from app.core.framing import FrameDecoder, encode
from app.core.jobs import (
    Cancel,
    Command,
    Generate,
    HoldBackground,
    Job,
    Pause,
    ShareCpu,
    Shutdown,
    Submit,
)
from app.engine.encoder import EncoderEngine, EncoderRequest
from app.engine.generator import Generator
from app.engine.request import Request
from app.worker.preprocessor import Prepared, Preprocessor, Submission
from app.worker.resources import ResourceMeter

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


class WorkerLoop:
    """Connects the channel to the front with the preprocessor and the engine."""

    def __init__(
        self,
        channel: Channel,
        preprocessor: Preprocessor,
        engine: Generator | EncoderEngine,
        limit_threads: Callable[[int | None], None],
    ) -> None:
        self._channel = channel
        self._preprocessor = preprocessor
        self._engine = engine
        self._limit_threads = limit_threads
        # Made for the first job that asks to be profiled.
        self._meter: ResourceMeter | None = None
        # The jobs of a request whose last `Submit` has yet to arrive.
        self._arriving: dict[int, Job] = {}
        # Jobs to pause once they have been prepared.
        self._to_pause: dict[int, Pause] = {}

    def run(self) -> None:
        """Returns at `Shutdown`."""
        engine = self._engine
        while True:
            for command in self._channel.receive(wait=not engine.can_step):
                if isinstance(command, Shutdown):
                    return
                self._handle(command)
            for prepared in self._preprocessor.finished():
                self._take(prepared)
            self._preprocessor.release_backlog(engine.events)
            # Acceptances and refusals should not wait out a long step.
            if engine.events or not engine.can_step:
                self._send()
            if engine.can_step:
                step = engine.step(self._send)
                if step or engine.events or not engine.is_busy:
                    self._send(step)

    def _handle(self, command: Command) -> None:
        match command:
            case Submit(job_id, job, more):
                if isinstance(job, Generate) and job.profile:
                    self._meter = self._meter or ResourceMeter()
                    self._meter.watch(job_id)
                self._arriving[job_id] = job
                if not more:
                    self._preprocessor.submit(Submission(job.line, self._arriving))
                    self._arriving = {}
            case Cancel(job_id) if self._preprocessor.cancel(job_id):
                self._take(Finished(job_id, cancelled=True))
            case Cancel(job_id):
                self._engine.cancel(job_id)
            case Pause(job_id) if job_id in self._preprocessor:
                self._to_pause[job_id] = command
            case Pause(job_id, at_once) if isinstance(self._engine, Generator):
                self._engine.pause(job_id, at_once=at_once)
            case HoldBackground(is_on):
                self._engine.hold_background(is_on)
            case ShareCpu(threads):
                self._limit_threads(threads)

    def _take(self, prepared: Prepared) -> None:
        engine = self._engine
        if isinstance(prepared, Request):
            assert isinstance(engine, Generator)
            engine.submit(prepared)
            if pause := self._to_pause.pop(prepared.id, None):
                engine.pause(prepared.id, at_once=pause.at_once)
        elif isinstance(prepared, EncoderRequest):
            assert isinstance(engine, EncoderEngine)
            engine.submit(prepared)
        elif isinstance(prepared, Failed | Finished):
            self._to_pause.pop(prepared.job, None)
            engine.events.append(prepared)
        else:
            engine.events += [prepared, Finished(prepared.job)]

    def _send(self, step: Step | None = None) -> None:
        self._preprocessor.release_backlog(self._engine.events)
        events, occupancy = self._engine.events, self._engine.occupancy()
        if self._preprocessor:
            occupancy = replace(occupancy, waiting=occupancy.waiting + len(self._preprocessor))
        if self._meter:
            self._meter.sample(events)
        self._channel.send(Frame(events, occupancy, step))
        events.clear()
