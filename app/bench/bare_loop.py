"""The bare loop: the time that llama.cpp alone needs for a workload, which no server can beat.

It runs in a child process, so that the load generator never loads llama.cpp.
"""

import asyncio
import subprocess

import msgspec
from msgspec import Struct

from app.bench.http import BenchError
from app.core.children import kill, model_environment, module_command


class BareLoop(Struct, frozen=True, kw_only=True):
    """The requests to replay, and how to batch them."""

    model: str
    threads: int
    prompts: list[list[int]]
    reply_tokens: list[int]
    # If true, the prompts share their prefix and decode in one batch. Otherwise they take turns.
    together: bool
    # Reply tokens per pass. More than one stands for drafts that are always accepted.
    stride: int
    # If true, the tokens of a pass stand for forced text, so only the last one needs logits.
    forced: bool = False

    async def seconds(self) -> float:
        child = await asyncio.create_subprocess_exec(
            *module_command("app.bench.bare_loop_child"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=model_environment(),
        )
        try:
            output, log = await child.communicate(msgspec.json.encode(self))
        finally:
            kill(child)
            await child.wait()
        if child.returncode:
            raise BenchError(f"The bare loop failed: {log.decode(errors='replace')[-500:]}")
        return float(output)
