"""Measures the speed of the self-test's model. The rates are reported, but have no limit."""

from msgspec import Struct

from app.selftest.server import ServerUnderTest, random_tokens

STREAMS = 16
_PROMPT_TOKENS = 512
_REPLY_TOKENS = 32


class Rates(Struct, frozen=True):
    """Tokens per second of step time."""

    prefill: float
    decode: float
    batched_decode: float


async def measure_rates(server: ServerUnderTest) -> Rates:
    prompts = [random_tokens(f"stream {index}", 12) for index in range(STREAMS)]
    return Rates(
        await _rate(server, [random_tokens("prefill", _PROMPT_TOKENS)], 1),
        await _rate(server, prompts[:1], _REPLY_TOKENS),
        await _rate(server, prompts, _REPLY_TOKENS),
    )


async def _rate(server: ServerUnderTest, prompts: list[list[int]], reply_tokens: int) -> float:
    """Measure the decode rate, or the prefill rate if each reply is a single token."""
    if decoded := len(prompts) * (reply_tokens - 1):
        tokens, seconds = decoded, "corral_decode_seconds_total"
    else:
        tokens, seconds = sum(map(len, prompts)), "corral_prefill_seconds_total"
    before = await server.metrics()
    await server.complete(prompts, reply_tokens, scored=False)
    after = await server.metrics()
    return round(tokens / (after[seconds] - before[seconds]), 1)
