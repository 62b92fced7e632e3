"""What Corral's own code costs for each step of 32 streams: `make bench-step`.

A GPU's step takes a few milliseconds, so this uses models so small that little else is left.
"""

import asyncio
import os
import tempfile
from pathlib import Path
from time import monotonic, perf_counter
from types import SimpleNamespace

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
from app.engine.runner import SHORTLIST_TOKENS, Shortlists
from app.engine.sampling.batch import BatchSampler
from app.engine.scheduling.scheduler import Scheduler
from app.engine.scheduling.shares import AdapterRotation, ChunkSizer
from tests.e2e.server import serve
from tests.engine.rig import job
from tests.fakes.runner import FakeRunner, FakeVocabulary, shortlists_of
from tests.fakes.tiny_models import write_tiny_model

STREAMS, TOKENS = 32, 400
LARGE, PASS_SECONDS = 150_000, 0.005
# A mid-range card on PCIe 4. CUDA's top-k and a sum are 11 kernels, which read the logits 6 times.
BUS_BYTES_PER_SECOND, CARD_BYTES_PER_SECOND = 24e9, 400e9
KERNELS, READS, KERNEL_SECONDS = 11, 6, 5e-6
# A small copy that the host waits for.
COPY_SECONDS = 15e-6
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
    """A device that computes by itself, and notes how long it waits for work.

    After the model's `PASS_SECONDS` it makes shortlists, if they are wanted, and then copies every
    row to the host, as llama.cpp does either way. It is its own `Shortlister`.
    """

    def __init__(self, streams):
        super().__init__(cells=10**6, slots=streams, batch_tokens=512, outputs=streams)
        self._logits = np.random.default_rng(0).standard_normal((streams, LARGE), np.float32) * 5
        self.shortlister = SimpleNamespace(is_wanted=False, collect=self._read_shortlists)
        self._shortlists = shortlists_of(self._logits, SHORTLIST_TOKENS)
        self.gaps, self.busy, self._done = [], [], None

    def launch(self, entries):
        now = perf_counter()
        self._rows = sum(entry.outputs for entry in entries)
        size = self._logits[: self._rows].nbytes
        seconds = PASS_SECONDS + size / BUS_BYTES_PER_SECOND
        if self.shortlister.is_wanted:
            seconds += KERNELS * KERNEL_SECONDS + READS * size / CARD_BYTES_PER_SECOND
        if self._done:
            self.gaps.append(now - self._done)
            self.busy.append(seconds)
        self._done = now + seconds

    def collect(self):
        spin_until(self._done)
        return self._logits[: self._rows]

    def rewind(self, slot, position):
        pass

    def _read_shortlists(self, rows):
        if not self.shortlister.is_wanted:
            return None
        spin_until(perf_counter() + 2 * COPY_SECONDS)
        return Shortlists(*(each[:rows].copy() for each in self._shortlists))


def spin_until(end):
    """CUDA spins while it waits, too."""
    while perf_counter() < end:
        pass


def idle_share(streams, sampling, *, shortlists):
    """The share of the time for which the device has no work, and the seconds of a whole step."""
    runner, vocabulary = TimedRunner(streams), FakeVocabulary()
    # The rows never change, so the text would loop, and drafts would hide the steps.
    scheduler = Scheduler(KVCache(runner), ChunkSizer(1), AdapterRotation(1, monotonic), None)
    sampler = BatchSampler(len(os.sched_getaffinity(0)), runner.shortlister if shortlists else None)
    engine = Generator(runner, scheduler, sampler, Pacing())
    builder = RequestBuilder(vocabulary, None, 4096)
    for index in range(streams):
        spec = job(TOKENS, sampling=Sampling(**sampling), cache_salt=str(index))
        engine.submit(builder.build(index, spec, [1, 2], {}, perf_counter()))
    with Path(os.devnull).open("wb", buffering=0) as socket:
        while engine.is_busy:
            if (step := engine.step()) or engine.events:
                socket.write(encode(Frame(engine.events, engine.occupancy(), step)))
                engine.events.clear()
    total = sum(runner.gaps) + sum(runner.busy)
    return sum(runner.gaps) / total, total / len(runner.gaps)


def main():
    print("Device idle, and a whole step, when the model takes 5 ms\n")
    print("| Streams | Sampling | On the host | With shortlists |\n|---|---|---|---|")
    for streams in (1, STREAMS):
        for name, sampling in SAMPLING.items():
            both = [idle_share(streams, sampling, shortlists=each) for each in (False, True)]
            cells = " | ".join(f"{idle:.1%}, {1000 * step:.2f} ms" for idle, step in both)
            print(f"| {streams} | {name} | {cells} |", flush=True)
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
