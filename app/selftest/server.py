"""The server under test, seen only through its HTTP API."""

import uuid
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from random import Random

import msgspec

from app.bench.random_model import FIRST_WORD, SHAPES, write_random_model
from app.bench.servers import ServerProcess
from app.config.settings import PoolSettings
from app.core.devices import HOST
from app.core.status import ModelStatus
from app.pool.hardware.host import usable_cores
from app.selftest.logits import ALTERNATIVES, TopLogprobs
from app.selftest.models import ARCHITECTURES, write_model

SHAPE = SHAPES["small"]
# The model on the device, and the same file on the CPU.
MODEL, REFERENCE = "device", "reference"
_CONTEXT = 1024
_LONG_CONTEXT = 2048
# On a model this small, more threads would only wait for each other.
_MAX_THREADS = 4


@dataclass(frozen=True)
class ScoredReply:
    """The log-probabilities of a request, and how much of its prompt was cached."""

    # One row for each scored position, for each prompt in turn.
    rows: list[TopLogprobs]
    cached_tokens: int


class ServerUnderTest:
    """A `corral serve` process with random models on the device, and a copy of each on the CPU."""

    def __init__(self, folder: Path, device: str, pool: PoolSettings) -> None:
        """Start the server. `pool` gives only the settings that make the device visible."""
        self.device = device
        self._log = folder / "server.log"
        common = {
            "source": str(write_random_model(folder / "random.gguf", SHAPE)),
            "context": _CONTEXT,
            "max_sequences": 64,
            "threads": min(usable_cores(), _MAX_THREADS),
            # Drafting depends on timings, so it would make each run's batches different.
            "speculation": False,
        }
        on_gpu = device != HOST
        placed = {"devices": [device] if on_gpu else [], "require_gpu": on_gpu}
        settings = {
            f"models.{MODEL}": {
                **common,
                **placed,
                # Far more than is used, so that it stands out in the VRAM gauge.
                "cache_tokens": 65536 if on_gpu else 16384,
            },
            f"models.{REFERENCE}": {**common, "devices": [], "cache_tokens": _CONTEXT},
            "pool.rpc_servers": pool.rpc_servers,
            "pool.sysfs": str(pool.sysfs),
            "server.log_level": "warning",
            "server.drain_timeout": "1",
        }
        for kind in ARCHITECTURES:
            source = str(write_model(folder / f"{kind}.gguf", kind))
            # The batch sizes are the device's defaults. Four sequences are what a large model of
            # either kind starts with, and they leave its window layers the least room.
            own = common | {"source": source, "context": _LONG_CONTEXT, "max_sequences": 4}
            settings[f"models.{kind}"] = own | placed | {"cache_tokens": 4 * _LONG_CONTEXT}
            settings[f"models.{kind}_{REFERENCE}"] = own | {
                "devices": [],
                "micro_batch_size": _LONG_CONTEXT,
                "full_sliding_window": True,
            }
        self.process = ServerProcess.corral(self._log, settings)

    async def complete(
        self,
        prompts: Sequence[list[int]],
        reply_tokens: int,
        *,
        salt: str | None = None,
        model: str = MODEL,
        echo: bool = False,
        scored: bool = True,
    ) -> ScoredReply:
        """Complete the prompts. Without a `salt`, nothing is taken from the prefix cache.

        A bias forces the same token at every step, so two runs can be compared to their ends.
        Otherwise they would diverge at the first near tie. Log-probabilities do not include the
        bias.
        """
        body = {
            "model": model,
            "prompt": prompts,
            "max_tokens": reply_tokens,
            "temperature": 0,
            "logit_bias": {FIRST_WORD: 100},
            "logprobs": ALTERNATIVES if scored else None,
            "echo": echo,
            "cache_salt": salt or new_salt(),
        }
        reply = await self.process.http.json("/v1/completions", body)
        scores = [choice["logprobs"] for choice in reply["choices"] if scored]
        # An echoed prompt's first token has no scores.
        rows = [row for each in scores for row in each["top_logprobs"][echo:]]
        return ScoredReply(rows, reply["timings"]["cache_n"])

    async def load(self) -> ModelStatus:
        status = await self.process.http.json("/admin/models/load", {"model": MODEL})
        return msgspec.convert(status, ModelStatus)

    async def unload(self, model: str = MODEL) -> None:
        await self.process.http.json("/admin/models/unload", {"model": model})

    async def metrics(self, **labels: str) -> dict[str, float]:
        with closing(self.process.http):
            return await self.process.metrics(**(labels or {"model": MODEL}))

    def log(self) -> list[str]:
        """Return the server's warnings and errors, without the greeting that holds its address."""
        lines = self._log.read_text(errors="replace").splitlines()
        return [line for line in lines if line and self.process.url not in line]


def random_tokens(seed: str, count: int) -> list[int]:
    """Return distinct tokens, which are the same on every machine."""
    return Random(seed).sample(range(FIRST_WORD, SHAPE.vocabulary), count)


def new_salt() -> str:
    return uuid.uuid4().hex
