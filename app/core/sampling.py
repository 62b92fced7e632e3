"""How tokens are chosen, and when choosing ends."""

from typing import Literal, get_args

from msgspec import Struct, field

SamplerName = Literal[
    "penalties", "dry", "top_n_sigma", "top_k", "tfs_z", "typ_p", "top_p", "min_p", "xtc",
    "temperature",
]  # fmt: skip

# llama.cpp's order, except that temperature comes before the cuts, as in OpenAI's API and vLLM.
DEFAULT_SAMPLERS: tuple[SamplerName, ...] = (
    "penalties", "dry", "temperature", *get_args(SamplerName)[2:-1],
)  # fmt: skip


class Sampling(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The defaults leave the model's distribution untouched."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    tfs_z: float = 1.0
    top_n_sigma: float = 0.0
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    # These two count the reply's tokens only, as OpenAI defines them.
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    # This one looks at the last `repeat_last_n` tokens, prompt included; -1 means all of them.
    repeat_penalty: float = 1.0
    repeat_last_n: int = 64
    penalize_nl: bool = True
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_penalty_last_n: int = -1
    dry_sequence_breakers: tuple[str, ...] = ("\n", ":", '"', "*")
    # Mirostat 1 or 2 makes the final choice among whatever the other samplers leave.
    mirostat: int = 0
    mirostat_tau: float = 5.0
    mirostat_eta: float = 0.1
    samplers: tuple[SamplerName, ...] = DEFAULT_SAMPLERS
    seed: int | None = None
    # A bias of -100 or less bans the token.
    logit_bias: dict[int, float] = field(default_factory=dict)


class Stopping(Struct, frozen=True, kw_only=True, omit_defaults=True):
    # None runs to the end of the context. A larger value is cut there too, with reason `context`.
    max_tokens: int | None = None
    min_tokens: int = 0
    strings: tuple[str, ...] = ()
    token_ids: tuple[int, ...] = ()
    # End tokens are never sampled.
    ignore_eos: bool = False
    # Wall-clock seconds from the job's arrival at the worker.
    max_seconds: float | None = None
    # When set, a full context drops its older half after this many tokens (-1: the whole prompt).
    shift_keep: int | None = None


class Grammar(Struct, frozen=True):
    """An llguidance grammar for the whole reply, reasoning and free text included."""

    source: str
    # The request field to name if it does not compile.
    param: str
    # Schema keywords that it does not enforce, which a response header names.
    relaxed: tuple[str, ...] = ()


class ThinkingBudget(Struct, frozen=True):
    """After `tokens` tokens of reasoning, `close` is written for the model."""

    open: str
    close: str
    # The prompt already ends inside the reasoning.
    is_open: bool
    tokens: int
    # Texts with which the model ends its reasoning itself, besides `close`.
    ends: tuple[str, ...] = ()
