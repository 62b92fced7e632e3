"""What Corral's own code costs for each step of 32 streams: `make bench-step`.

A GPU's step takes a few milliseconds, so this uses models so small that little else is left.
"""

import asyncio
import tempfile
from pathlib import Path

import httpx2
import psutil

from tests.e2e.server import serve
from tests.fakes.tiny_models import write_tiny_model

STREAMS, TOKENS = 32, 400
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


def main():
    print("| Vocabulary | Sampling | Worker, outside llama.cpp | Front |\n|---|---|---|---|")
    for size in (288, 150_000):
        with tempfile.TemporaryDirectory() as folder:
            path = write_tiny_model(Path(folder, "model.gguf"), vocab_size=size)
            with serve({"chat": {"source": str(path), "speculation": True}}) as server:
                measure(server, SAMPLING["greedy"] | {"max_tokens": 8})
                for name, sampling in SAMPLING.items():
                    worker, front = measure(server, sampling)
                    print(f"| {size:,} | {name} | {worker:.2f} ms | {front:.2f} ms |", flush=True)


if __name__ == "__main__":
    main()
