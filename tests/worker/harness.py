"""A real worker process, spoken to as the front does."""

import itertools
import socket
import subprocess
import sys
from collections import defaultdict
from contextlib import contextmanager
from uuid import uuid4

import pytest

from app.core.events import (
    Accepted,
    Delta,
    Failed,
    Finished,
    Frame,
    Loaded,
    LoadFailed,
    PromptLogprobs,
    Report,
    Scheduled,
)
from app.core.framing import FrameDecoder, encode
from app.core.jobs import Generate, Load, Shutdown, Submit
from app.core.loading import LoadOptions, LoadSpec, ModelFiles
from app.core.prompt import Prompt, Text, Tokens
from app.core.sampling import Sampling, Stopping


def generate(text, max_tokens=12, **fields):
    fields.setdefault("sampling", Sampling(temperature=0))
    fields.setdefault("stopping", Stopping(max_tokens=max_tokens, ignore_eos=True))
    return Generate(prompt=Prompt([Text(text)]), **fields)


def assert_is_the_models_own(running, outcome, *, greedy=True):
    """Check a reply against one uncached reading of the whole text.

    Logits vary a little with a batch's shape, so two greedy runs could part at a near tie.
    """
    prompt, reply = outcome.of(Accepted)[0].ids, outcome.logprobs
    text = Prompt([Tokens(prompt + [each.id for each in reply])], add_special=False)
    job = Generate(
        prompt=text,
        stopping=Stopping(max_tokens=0),
        logprobs=1,
        score_from=len(prompt),
        cache_salt=uuid4().hex,
    )
    scores = running.run(job).of(PromptLogprobs)[0].logprobs
    expected = [each.top[0].logprob if greedy else each.chosen.logprob for each in scores]
    assert [each.logprob for each in reply] == pytest.approx(expected, abs=0.1)


class Outcome(list):
    """A job's events."""

    @property
    def usage(self):
        assert isinstance(self[-1], Finished), self[-1]
        return self[-1].usage

    @property
    def text(self):
        return "".join(piece.text for delta in self.of(Delta) for piece in delta.pieces)

    @property
    def logprobs(self):
        return [each.chosen for delta in self.of(Delta) for each in delta.logprobs]

    def of(self, kind):
        return [event for event in self if isinstance(event, kind)]


class Worker:
    def __init__(self, connection, process):
        self.process = process
        self.loaded = None
        self.ids = itertools.count()
        self.steps = []
        # For each frame that says that a job has been scheduled: its step, and how many run.
        self.schedulings = []
        self.outcomes = defaultdict(Outcome)
        self._socket = connection
        self._decoder = FrameDecoder(Report)

    def send(self, *commands):
        self._socket.sendall(b"".join(map(encode, commands)))

    def submit(self, *jobs):
        ids = [next(self.ids) for _ in jobs]
        self.send(*map(Submit, ids, jobs))
        return ids

    def wait(self, *ids):
        outcomes = [self.outcomes[job_id] for job_id in ids]
        self.read_until(lambda: all(each.of(Finished | Failed) for each in outcomes))
        return outcomes

    def run_all(self, *jobs):
        return self.wait(*self.submit(*jobs))

    def run(self, job):
        return self.run_all(job)[0]

    def shut_down(self):
        self.send(Shutdown())
        assert self.process.wait(60) == 0

    def read_until(self, condition):
        while not condition():
            data = self._socket.recv(2**20)
            assert data, "the worker died"
            for report in self._decoder.feed(data):
                if isinstance(report, Loaded | LoadFailed):
                    self.loaded = report
                elif isinstance(report, Frame):
                    self.steps += [report.step] if report.step else []
                    if any(isinstance(event, Scheduled) for event in report.events):
                        self.schedulings.append((report.step, report.occupancy.running))
                    for event in report.events:
                        self.outcomes[event.job].append(event)


@contextmanager
def worker(path, options=None, projector=None, **spec):
    ours, theirs = socket.socketpair()
    command = [sys.executable, "-P", "-m", "app.worker", str(theirs.fileno())]
    with ours, subprocess.Popen(command, pass_fds=[theirs.fileno()]) as process:
        theirs.close()
        ours.settimeout(120)
        try:
            running = Worker(ours, process)
            options = LoadOptions(**{"max_sequences": 16, **(options or {})})
            running.send(
                Load(LoadSpec(files=ModelFiles(str(path), projector), options=options, **spec))
            )
            running.read_until(lambda: running.loaded)
            yield running
        finally:
            process.kill()
