"""How tokens are chosen, and when choosing ends."""

import re
from typing import Annotated, Literal, get_args

from annotated_types import Interval, MaxLen
from msgspec import Struct, field

SamplerName = Literal[
    "penalties", "dry", "top_n_sigma", "top_k", "tfs_z", "typ_p", "top_p", "min_p", "xtc",
    "temperature",
]  # fmt: skip

# llama.cpp's order, except that temperature comes before the cuts, as in OpenAI's API and vLLM.
DEFAULT_SAMPLERS: tuple[SamplerName, ...] = (
    "penalties", "dry", "temperature", *get_args(SamplerName)[2:-1],
)  # fmt: skip


_INT32 = 2**31
_Share = Annotated[float, Interval(ge=0, le=1)]
_Penalty = Annotated[float, Interval(ge=-2, le=2)]
# -1 means all tokens.
_Count = Annotated[int, Interval(ge=-1, lt=_INT32)]


class Sampling(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The sampling parameters. Their defaults leave the model's distribution untouched.

    Each is declared only here: request bodies and a model's `defaults` take their fields and
    ranges from this class. `engine/sampling/stages.py` says what each one does.
    """

    temperature: Annotated[float, Interval(ge=0, le=100)] = 1.0
    top_k: _Count = 0
    top_p: _Share = 1.0
    min_p: _Share = 0.0
    typical_p: _Share = 1.0
    tfs_z: _Share = 1.0
    top_n_sigma: Annotated[float, Interval(ge=-1, le=100)] = 0.0
    xtc_probability: _Share = 0.0
    xtc_threshold: _Share = 0.1
    # These two count the reply's tokens only, as OpenAI defines them.
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    # This one looks at the last `repeat_last_n` tokens, prompt included.
    repeat_penalty: Annotated[float, Interval(ge=0.01, le=100)] = 1.0
    repeat_last_n: _Count = 64
    penalize_nl: bool = True
    dry_multiplier: Annotated[float, Interval(ge=0, le=100)] = 0.0
    dry_base: Annotated[float, Interval(ge=1, le=100)] = 1.75
    dry_allowed_length: Annotated[int, Interval(ge=1, lt=_INT32)] = 2
    dry_penalty_last_n: _Count = -1
    dry_sequence_breakers: Annotated[tuple[str, ...], MaxLen(64)] = ("\n", ":", '"', "*")
    # Mirostat 1 or 2 makes the final choice among whatever the other samplers leave.
    mirostat: Literal[0, 1, 2] = 0
    mirostat_tau: Annotated[float, Interval(gt=0, le=100)] = 5.0
    mirostat_eta: Annotated[float, Interval(gt=0, le=10)] = 0.1
    samplers: Annotated[tuple[SamplerName, ...], MaxLen(len(DEFAULT_SAMPLERS))] = DEFAULT_SAMPLERS
    seed: Annotated[int, Interval(ge=-(2**63), lt=2**63)] | None = None
    # A bias of -100 or less bans the token.
    logit_bias: dict[int, float] = field(default_factory=dict)


class Stopping(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The conditions that end a reply."""

    # None runs to the end of the context. A larger value is cut there too, with reason `context`.
    max_tokens: int | None = None
    min_tokens: int = 0
    strings: tuple[str, ...] = ()
    token_ids: tuple[int, ...] = ()
    # End tokens besides the vocabulary's own, from the model's template and its publisher's files.
    end_ids: frozenset[int] = frozenset()
    # End tokens are never sampled.
    ignore_eos: bool = False
    # Wall-clock seconds from the job's arrival at the worker.
    max_seconds: float | None = None
    # The reply ends at a new line with less indentation than this.
    min_indent: int = 0
    # It also ends with the first line that ends this many seconds after its first token.
    line_seconds: float | None = None
    # When set, a full context drops its older half after this many tokens (-1: the whole prompt).
    shift_keep: int | None = None


# How llguidance says that a grammar needs more fuel, states or items than it may have.
OVER_LIMIT = re.compile(r"fuel exhausted|precomputation failed|[Tt]oo many|too big|max is|u16::MAX")


class Grammar(Struct, frozen=True):
    """An llguidance grammar for the whole reply, reasoning and free text included."""

    source: str
    # The request field to name if it does not compile.
    param: str
    # Schema keywords that it does not enforce, which a response header names.
    relaxed: tuple[str, ...] = ()
    # Tools whose Lark grammars it does not enforce, each with the reason.
    unenforced: tuple[tuple[str, str], ...] = ()


class Thinking(Struct, frozen=True, kw_only=True):
    """How a reply sets its reasoning apart. Stop strings apply only to the rest."""

    # Where the prompt leaves the reply. "between" is before any reasoning, or after it.
    start: Literal["between", "reasoning", "answer"] = "between"
    opens: tuple[str, ...] = ()
    closes: tuple[str, ...] = ()
    # The starts of tool calls, which end reasoning too.
    calls: tuple[str, ...] = ()
    # The headers and tags round an answer, which are no part of it.
    frames: tuple[str, ...] = ()
    # After this many tokens of reasoning, `closing` is written for the model.
    budget: int | None = None
    closing: str = ""
