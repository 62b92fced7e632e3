"""The child process of the bare loop. It reads a `BareLoop` as JSON and prints the seconds.

Nothing is sampled. The cost of a pass depends only on its shape, so tokens of the prompt stand in
for the replies.
"""

import sys
from itertools import takewhile
from time import perf_counter

import msgspec
from msgspec.structs import replace

from app.bench.bare_loop import BareLoop
from app.core.loading import LoadOptions
from app.engine.runner import BatchEntry
from app.llama import library
from app.llama.loaded_model import LoadedModel
from app.llama.runner import LlamaRunner


def _run(runner: LlamaRunner, entries: list[BatchEntry]) -> None:
    """Each entry holds one token, so the list can be cut into full batches anywhere."""
    size = runner.capacity.batch_tokens
    for start in range(0, len(entries), size):
        runner.launch(entries[start : start + size])
        runner.collect()


def _shared_length(prompts: list[list[int]]) -> int:
    # Each prompt must prefill its own last token, to get logits.
    columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
    return len(list(takewhile(lambda column: len(set(column)) == 1, columns)))


def _serve_together(runner: LlamaRunner, job: BareLoop) -> None:
    shared = _shared_length(job.prompts)
    _run(
        runner, [BatchEntry(0, at, [token], 0) for at, token in enumerate(job.prompts[0][:shared])]
    )
    for sequence in range(1, len(job.prompts)):
        runner.share(0, sequence, shared)
    _serve(runner, job, shared)


def _serve_in_turn(runner: LlamaRunner, job: BareLoop) -> None:
    previous: list[int] = []
    for prompt, reply in zip(job.prompts, job.reply_tokens, strict=True):
        shared = _shared_length([previous, prompt])
        cached = shared if runner.can_rewind(0, shared) else 0
        runner.rewind(0, cached)
        _serve(runner, replace(job, prompts=[prompt], reply_tokens=[reply]), cached)
        previous = prompt


def _serve(runner: LlamaRunner, job: BareLoop, cached: int) -> None:
    prefill = [
        BatchEntry(sequence, at, [prompt[at]], at == len(prompt) - 1)
        for sequence, prompt in enumerate(job.prompts)
        for at in range(cached, len(prompt))
    ]
    _run(runner, prefill)
    # The last token of a reply is never fed back.
    for done in range(0, max(job.reply_tokens) - 1, job.stride):
        decode = [
            BatchEntry(sequence, len(prompt) + at, [prompt[at % len(prompt)]], not job.forced)
            for sequence, prompt in enumerate(job.prompts)
            for at in range(done, min(done + job.stride, job.reply_tokens[sequence] - 1))
        ]
        decode[-1].outputs = 1
        _run(runner, decode)


def main() -> None:
    job = msgspec.json.decode(sys.stdin.buffer.read(), type=BareLoop)
    library.start()
    options = LoadOptions(
        cache_tokens=sum(map(len, job.prompts)) + sum(job.reply_tokens),
        max_sequences=len(job.prompts),
        threads=job.threads,
        batch_threads=job.threads,
        devices=tuple(device.name for device in library.devices() if device.type == "gpu"),
    )
    model = LoadedModel(job.model, options)
    runner = LlamaRunner(model)
    warm_up = replace(job, prompts=[job.prompts[0][:16]], reply_tokens=[3], stride=1)
    _serve(runner, warm_up, 0)
    runner.rewind(0, 0)
    started = perf_counter()
    (_serve_together if job.together else _serve_in_turn)(runner, job)
    print(perf_counter() - started)


if __name__ == "__main__":
    main()
