"""What the benchmark asks of `app.llama.bare_loop`, which runs as a child process."""

from msgspec import Struct


class BareLoop(Struct, frozen=True, kw_only=True):
    model: str
    threads: int
    prompts: list[list[int]]
    reply_tokens: list[int]
    # Prompts share their prefix and decode in one batch; else they run one after another.
    together: bool
    # Reply tokens per pass. More than one stands for drafts that are always right.
    stride: int
    # The tokens of a pass stand for forced text instead, so only the last needs logits.
    forced: bool = False
