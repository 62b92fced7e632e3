"""Times `llama_decode` alone on the least work that some requests need: a server's speed limit.

Reads a `BareLoop` as JSON and prints seconds. Nothing is sampled: the cost of a pass depends on
its shape, so replies are stood in for by tokens of the prompt.
"""

import sys
from collections.abc import Iterator
from itertools import takewhile
from time import perf_counter
from typing import NamedTuple

import llama_cpp
import msgspec
from msgspec.structs import replace

from app.core.bare_loop import BareLoop
from app.core.loading import LoadOptions
from app.llama import library, log, params

_BATCH = 512


class _Row(NamedTuple):
    token: int
    position: int
    sequence: int
    logits: bool


class _Context:
    def __init__(self, job: BareLoop) -> None:
        library.start()
        options = LoadOptions(
            cache_tokens=sum(map(len, job.prompts)) + sum(job.reply_tokens),
            max_sequences=len(job.prompts),
            threads=job.threads,
            batch_threads=job.threads,
            devices=tuple(device.name for device in library.devices() if device.type == "gpu"),
        )
        self._model_params = params.model_params(options)
        model = llama_cpp.llama_model_load_from_file(job.model.encode(), self._model_params)
        context = model and llama_cpp.llama_init_from_model(model, params.context_params(options))
        if not context:
            sys.exit(log.last_errors())
        self._context = context
        self._batch = llama_cpp.llama_batch_init(_BATCH, 0, 1)
        memory = llama_cpp.llama_get_memory(context)
        assert memory is not None
        self._memory = memory

    def decode(self, rows: list[_Row]) -> None:
        batch = self._batch
        for start in range(0, len(rows), _BATCH):
            chunk = rows[start : start + _BATCH]
            batch.n_tokens = len(chunk)
            for index, row in enumerate(chunk):
                batch.token[index], batch.pos[index] = row.token, row.position
                batch.n_seq_id[index], batch.seq_id[index][0] = 1, row.sequence
                batch.logits[index] = row.logits
            if llama_cpp.llama_decode(self._context, batch):
                sys.exit(f"llama_decode failed: {log.last_errors()}")
        llama_cpp.llama_synchronize(self._context)

    def fork(self, sequence: int) -> None:
        llama_cpp.llama_memory_seq_cp(self._memory, 0, sequence, -1, -1)

    def keep(self, length: int) -> int:
        """Drop all but this much of the first sequence. Gives what the memory could keep."""
        if length and llama_cpp.llama_memory_seq_rm(self._memory, 0, length, -1):
            return length
        llama_cpp.llama_memory_clear(self._memory, False)
        return 0


def _shared_length(prompts: list[list[int]]) -> int:
    # Each prompt reads its own last token, for the logits.
    columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
    return len(list(takewhile(lambda column: len(set(column)) == 1, columns)))


def _serve_together(context: _Context, job: BareLoop) -> None:
    shared = _shared_length(job.prompts)
    context.decode([_Row(token, at, 0, False) for at, token in enumerate(job.prompts[0][:shared])])
    for sequence in range(1, len(job.prompts)):
        context.fork(sequence)
    _serve(context, job, shared)


def _serve_in_turn(context: _Context, job: BareLoop) -> None:
    previous: list[int] = []
    for prompt, reply in zip(job.prompts, job.reply_tokens, strict=True):
        cached = context.keep(_shared_length([previous, prompt]))
        _serve(context, replace(job, prompts=[prompt], reply_tokens=[reply]), cached)
        previous = prompt


def _serve(context: _Context, job: BareLoop, cached: int) -> None:
    context.decode(
        [
            _Row(prompt[at], at, sequence, at == len(prompt) - 1)
            for sequence, prompt in enumerate(job.prompts)
            for at in range(cached, len(prompt))
        ]
    )
    for rows in _reply_passes(job.prompts, job.reply_tokens, job.stride):
        if job.forced:
            rows[:-1] = [row._replace(logits=False) for row in rows[:-1]]
        context.decode(rows)


def _reply_passes(
    prompts: list[list[int]], replies: list[int], stride: int
) -> Iterator[list[_Row]]:
    # A reply's last token is never fed back.
    for done in range(0, max(replies) - 1, stride):
        yield [
            _Row(prompt[offset % len(prompt)], len(prompt) + offset, sequence, True)
            for sequence, (prompt, reply) in enumerate(zip(prompts, replies, strict=True))
            for offset in range(done, min(done + stride, reply - 1))
        ]


def main() -> None:
    job = msgspec.json.decode(sys.stdin.buffer.read(), type=BareLoop)
    context = _Context(job)
    _serve(context, replace(job, prompts=[job.prompts[0][:16]], reply_tokens=[3], stride=1), 0)
    context.keep(0)
    started = perf_counter()
    (_serve_together if job.together else _serve_in_turn)(context, job)
    print(perf_counter() - started)


if __name__ == "__main__":
    main()
