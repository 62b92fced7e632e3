"""The worker's main loop: take commands, run a step, send a frame, and sleep when idle."""

from collections.abc import Callable

from msgspec.structs import replace

from app.core.events import Failed, Finished, Frame, Step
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
from app.worker.channel import Channel
from app.worker.preprocessor import Prepared, Preprocessor
from app.worker.resources import ResourceMeter
from app.worker.submission import Submission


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
        self._meter = ResourceMeter()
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
                self._send(None)
            if engine.can_step:
                step = engine.step(self._send_events)
                self._preprocessor.release_backlog(engine.events)
                if step or engine.events or not engine.is_busy:
                    self._send(step)

    def _handle(self, command: Command) -> None:
        match command:
            case Submit(job_id, job, more):
                if isinstance(job, Generate) and job.profile:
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

    def _send_events(self) -> None:
        self._preprocessor.release_backlog(self._engine.events)
        self._send(None)

    def _send(self, step: Step | None) -> None:
        events, occupancy = self._engine.events, self._engine.occupancy()
        if self._preprocessor:
            occupancy = replace(occupancy, waiting=occupancy.waiting + len(self._preprocessor))
        self._meter.sample(events)
        self._channel.send(Frame(events, occupancy, step))
        events.clear()
