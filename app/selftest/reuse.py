"""Checks that reuse changes no logit, on the models whose memory cannot simply be cut back."""

from random import Random

from app.bench.random_model import FIRST_WORD
from app.selftest.logits import UNQUANTISED, difference
from app.selftest.models import Kind
from app.selftest.result import CheckResult, passed_if
from app.selftest.server import REFERENCE, SHAPE, ServerUnderTest, new_salt

_REPLY_TOKENS = 24
# Each prompt keeps so many tokens of the one before, and adds so many. They are edits and further
# turns, most of which take several micro-batches.
_EDITS = ((0, 700), (600, 900), (600, 1300), (1900, 40), (1850, 130), (640, 1100), (1700, 280))


async def reuse(kind: Kind, server: ServerUnderTest) -> CheckResult:
    random, prompts = Random(kind), [[0]]
    for kept, added in _EDITS:
        fresh = random.choices(range(FIRST_WORD, SHAPE.vocabulary), k=added)
        prompts.append(prompts[-1][:kept] + fresh)
    del prompts[0]
    reference, salt = f"{kind}_{REFERENCE}", new_salt()
    expected = [await server.complete([each], _REPLY_TOKENS, model=reference) for each in prompts]
    await server.unload(reference)
    replies = []
    for index, prompt in enumerate(prompts):
        if index == len(prompts) - 1:
            # The last one resumes from the disk.
            await server.unload(kind)
        replies.append(await server.complete([prompt], _REPLY_TOKENS, model=kind, salt=salt))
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
