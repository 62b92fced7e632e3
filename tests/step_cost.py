"""What Corral's own code costs for each step of 32 streams: `make bench-step`.

A GPU's step takes a few milliseconds, so this uses models so small that little else is left.
"""

import asyncio
import os
import tempfile
from pathlib import Path
from time import monotonic, perf_counter

import httpx2
import numpy as np
import psutil

from app.core.events import Frame
from app.core.framing import encode
from app.core.sampling import Sampling
from app.engine.generator import Generator
from app.engine.kv.cache import KVCache
from app.engine.pacing import Pacing
from app.engine.request import RequestBuilder
from app.engine.sampling.batch import BatchSampler
from app.engine.scheduling.adapters import AdapterRotation
from app.engine.scheduling.chunks import ChunkSizer
from app.engine.scheduling.scheduler import Scheduler
from tests.e2e.server import serve
from tests.engine.rig import job
from tests.fakes.runner import FakeRunner, FakeVocabulary
from tests.fakes.tiny_models import write_tiny_model

STREAMS, TOKENS = 32, 400
LARGE, PASS_SECONDS = 150_000, 0.005
SAMPLING = {
    "greedy": {"temperature": 0},
    "temperature 1": {},
    "top-k 40, top-p 0.9": {"temperature": 0.7, "top_k": 40, "top_p": 0.9},
}


async def stream_all(url, sampling):
    async def stream(client, index):
        body = {"messages": [{"role": "user", "content": f"{index}"}], "max_tokens": TOKENS}
        body |= {"stream": True, "ignore_eos": True, **sampling}
        (await client.post(f"{url}/v1/chat/completions", json=body)).raise_for_status()

    async with httpx2.AsyncClient(timeout=600, trust_env=False) as client:
        await asyncio.gather(*(stream(client, index) for index in range(STREAMS)))


def measure(server, sampling):
    """Milliseconds for each step: the worker's time outside llama.cpp, and the front's CPU."""
    front = psutil.Process(server.process.pid)

    def totals():
        return server.metric("corral_step_overhead_seconds_total"), sum(front.cpu_times()[:2])

    before = totals()
    asyncio.run(stream_all(server.url, sampling))
    return [1000 * (new - old) / TOKENS for old, new in zip(before, totals(), strict=True)]


class TimedRunner(FakeRunner):
    """A device that computes by itself for `PASS_SECONDS`, and notes how long it waits for work."""

    def __init__(self, streams):
        super().__init__(cells=10**6, slots=streams, batch_tokens=512, outputs=streams)
        self._logits = np.random.default_rng(0).standard_normal((streams, LARGE), np.float32) * 5
        self.gaps, self._done = [], None

    def launch(self, entries):
        now = perf_counter()
        if self._done:
            self.gaps.append(now - self._done)
        self._done, self._rows = now + PASS_SECONDS, sum(entry.outputs for entry in entries)

    def collect(self):
        # CUDA spins while it waits, too.
        while perf_counter() < self._done:
            pass
        return self._logits[: self._rows]

    def rewind(self, slot, position):
        pass


def idle_share(streams, sampling):
    """The share of the time for which the device has no pass, with frames sent as a worker does."""
    runner, vocabulary = TimedRunner(streams), FakeVocabulary()
    # The rows never change, so the text would loop, and drafts would hide the steps.
    scheduler = Scheduler(KVCache(runner), ChunkSizer(1), AdapterRotation(1, monotonic), None)
    engine = Generator(runner, scheduler, BatchSampler(len(os.sched_getaffinity(0))), Pacing())
    builder = RequestBuilder(vocabulary, None, 4096)
    for index in range(streams):
        spec = job(TOKENS, sampling=Sampling(**sampling), cache_salt=str(index))
        engine.submit(builder.build(index, spec, [1, 2], {}, perf_counter()))
    with Path(os.devnull).open("wb", buffering=0) as socket:
        while engine.is_busy:
            if (step := engine.step()) or engine.events:
                socket.write(encode(Frame(engine.events, engine.occupancy(), step)))
                engine.events.clear()
    return sum(runner.gaps) / (sum(runner.gaps) + PASS_SECONDS * len(runner.gaps))


def main():
    print("| Streams | Sampling | Device idle, with passes of 5 ms |\n|---|---|---|")
    for streams in (1, STREAMS):
        for name, sampling in SAMPLING.items():
            print(f"| {streams} | {name} | {idle_share(streams, sampling):.1%} |", flush=True)
    print()
    print("| Vocabulary | Sampling | Worker, outside llama.cpp | Front |\n|---|---|---|---|")
    for size in (288, LARGE):
        with tempfile.TemporaryDirectory() as folder:
            path = write_tiny_model(Path(folder, "model.gguf"), vocab_size=size)
            with serve({"chat": {"source": str(path), "speculation": True}}) as server:
                measure(server, SAMPLING["greedy"] | {"max_tokens": 8})
                for name, sampling in SAMPLING.items():
                    worker, front = measure(server, sampling)
                    print(f"| {size:,} | {name} | {worker:.2f} ms | {front:.2f} ms |", flush=True)


if __name__ == "__main__":
    main()
