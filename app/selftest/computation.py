"""Checks that the same tokens get the same logits on any device, in any batch and from a cache."""

from random import Random

from app.bench.random_model import FIRST_WORD
from app.core.devices import HOST
from app.selftest.logits import OTHER_KERNELS, SAME_KERNELS, UNQUANTISED, TopLogprobs, difference
from app.selftest.models import Kind
from app.selftest.report import CheckResult, passed_if
from app.selftest.server import REFERENCE, SHAPE, ServerUnderTest, new_salt, random_tokens

_REPLY_TOKENS = 12
# CUDA and Vulkan have one set of kernels for up to 8 tokens, and another for more.
_BATCHES = (4, 12)
_SHARED_TOKENS, _SHARERS = 32, 16
# Prefixes of fewer than 128 tokens are not spilled.
_SPILLED_TOKENS = 144
# Each probe attends to only a few cells, so it takes many to show that all were restored.
_SPILL_PROBES = 48
_EDITED_REPLY_TOKENS = 24
# Each prompt keeps so many tokens of the one before, and adds so many. They are edits and further
# turns, most of which take several micro-batches.
_EDITS = ((0, 700), (600, 900), (600, 1300), (1900, 40), (1850, 130), (640, 1100), (1700, 280))


async def logits(server: ServerUnderTest) -> CheckResult:
    if server.device == HOST:
        return CheckResult("skipped", "The CPU is the reference, so there is nothing to compare.")
    prompt = random_tokens("logits", 96)
    reference = await server.complete([prompt], _REPLY_TOKENS, echo=True, model=REFERENCE)
    await server.unload(REFERENCE)
    device = await server.complete([prompt], _REPLY_TOKENS, echo=True)
    prefill, decode = (
        difference(reference.rows[part], device.rows[part])
        for part in (slice(len(prompt)), slice(len(prompt), None))
    )
    return passed_if(
        max(prefill, decode) <= OTHER_KERNELS,
        f"They differ from the CPU's by {prefill:.3f} in prefill and {decode:.3f} in decode "
        f"(limit {OTHER_KERNELS}).",
        "A kernel or the driver computes wrongly. Update the driver, or build another backend.",
    )


async def batching(server: ServerUnderTest) -> CheckResult:
    prompts = [random_tokens(f"batch {index}", 10 + index) for index in range(max(_BATCHES))]
    alone = [(await server.complete([prompt], _REPLY_TOKENS)).rows for prompt in prompts]
    before = await server.metrics()
    expected, batched = [], []
    for size in _BATCHES:
        expected += [row for rows in alone[:size] for row in rows]
        batched += (await server.complete(prompts[:size], _REPLY_TOKENS)).rows
    after = await server.metrics()
    sequences, steps = (
        after[name] - before[name]
        for name in ("corral_batch_sequences_sum", "corral_batch_sequences_count")
    )
    if sequences <= steps:
        return CheckResult("failed", "Requests that were sent together never shared a step.")
    distance = difference(expected, batched)
    return passed_if(
        distance <= OTHER_KERNELS,
        f"With {sequences / steps:.1f} sequences a step on average, logits differ from those "
        f"alone by {distance:.3f} (limit {OTHER_KERNELS}).",
        "Requests disturb each other. Set `max_sequences = 1` until that is fixed.",
    )


async def shared_prefix(server: ServerUnderTest) -> CheckResult:
    prefix = random_tokens("shared", _SHARED_TOKENS)
    endings = random_tokens("sharers", _SHARERS)
    own: list[TopLogprobs] = []
    for ending in endings:
        # The prefix is prefilled by itself, as the shared one is, so that the same kernels compute
        # both.
        salt = await _cache(server, prefix)
        own += (await server.complete([[*prefix, ending]], 1, salt=salt)).rows
    shared, cached = await _probe(server, prefix, endings, await _cache(server, prefix))
    if cached < len(prefix):
        return CheckResult(
            "failed", f"Only {cached} of the prefix's {len(prefix)} tokens were shared."
        )
    distance = difference(own, shared)
    return passed_if(
        distance <= SAME_KERNELS,
        f"{len(endings)} requests shared {cached} tokens, and {_changed(distance)}.",
        "Shared KV cells are wrong. Send a fresh 'cache_salt' with each request until that is "
        "fixed.",
    )


async def spill(server: ServerUnderTest) -> CheckResult:
    """Check the spill store. The worker exits midway, so cached tokens must come from the disk."""
    *prefix, last = random_tokens("spilled", _SPILLED_TOKENS + 1)
    endings = random_tokens("probes", _SPILL_PROBES)
    salt = await _cache(server, [*prefix, last])
    resident, _ = await _probe(server, prefix, endings, salt)
    worker = (await server.load()).pid
    await server.unload()
    if (await server.load()).pid == worker:
        return CheckResult("failed", "The worker outlived an unload, so nothing was restored.")
    restored, cached = await _probe(server, prefix, endings, salt)
    if cached < len(prefix):
        return CheckResult(
            "failed",
            f"Only {cached} of {len(prefix)} tokens came back from the disk. "
            "If the disk is full, set TMPDIR to a folder on another.",
        )
    distance = difference(resident, restored)
    return passed_if(
        distance <= SAME_KERNELS,
        f"A new worker restored {cached} tokens from the disk, and {_changed(distance)}.",
        "Restored KV cells are wrong. Set pool.spill_size = 0 until that is fixed.",
    )


async def reuse(kind: Kind, server: ServerUnderTest) -> CheckResult:
    """Check edits and further turns, on a model whose memory cannot simply be cut back."""
    random, prompts = Random(kind), [[0]]
    for kept, added in _EDITS:
        fresh = random.choices(range(FIRST_WORD, SHAPE.vocabulary), k=added)
        prompts.append(prompts[-1][:kept] + fresh)
    del prompts[0]
    reference, salt = f"{kind}_{REFERENCE}", new_salt()
    expected = [
        await server.complete([each], _EDITED_REPLY_TOKENS, model=reference) for each in prompts
    ]
    await server.unload(reference)
    replies = []
    for index, prompt in enumerate(prompts):
        if index == len(prompts) - 1:
            # The last one resumes from the disk.
            await server.unload(kind)
        replies.append(await server.complete([prompt], _EDITED_REPLY_TOKENS, model=kind, salt=salt))
    await server.unload(kind)
    cached = [reply.cached_tokens for reply in replies]
    if not (any(cached[:-1]) and cached[-1]):
        return CheckResult("failed", f"Too little was reused. The cached tokens were {cached}.")
    distances = [difference(a.rows, b.rows) for a, b in zip(expected, replies, strict=True)]
    return passed_if(
        max(distances) <= UNQUANTISED,
        f"{len(prompts)} prompts reused {sum(cached):,} tokens, and their logits differ from one "
        f"uncached pass on the CPU by {max(distances):.3f} (limit {UNQUANTISED}).",
        "Models of this kind give wrong answers on this device. Update the driver, or build "
        "another backend.",
    )


async def _cache(server: ServerUnderTest, tokens: list[int]) -> str:
    """Put the tokens in the prefix cache, and return the salt that they are under."""
    salt = new_salt()
    await server.complete([tokens], 1, salt=salt)
    return salt


async def _probe(
    server: ServerUnderTest, prefix: list[int], endings: list[int], salt: str
) -> tuple[list[TopLogprobs], int]:
    """Return the logits after each ending, and the fewest tokens that any took from the cache."""
    replies = [await server.complete([[*prefix, ending]], 1, salt=salt) for ending in endings]
    rows = [row for reply in replies for row in reply.rows]
    return rows, min(reply.cached_tokens for reply in replies)


def _changed(distance: float) -> str:
    if not distance:
        return "logits are identical"
    return f"logits differ by {distance:.3g} (limit {SAME_KERNELS})"
