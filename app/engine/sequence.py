"""A sequence: one line of generation, as the scheduler sees it."""

from dataclasses import dataclass, field

from app.core.prompt import Boundary
from app.engine.kv.misses import PromptDigest
from app.engine.runner import UNPOSITIONED, Media

NO_SLOT = -1


@dataclass(slots=True, weakref_slot=True, eq=False)
class Sequence:
    """A list of tokens, and the count of them that the model has already computed.

    The gap between the two is all the work there is, whether it comes from a prompt, a sampled
    token, a grammar's forced tokens or a preemption. Tokens are only ever appended.
    """

    tokens: list[int]
    # It never grows beyond this many tokens.
    max_length: int
    # Only sequences in one namespace share cells.
    namespace: str = ""
    adapter: str | None = None
    tenant: str = ""
    background: bool = False
    # Tokens that would end it, so that a draft stops short of them.
    end_ids: frozenset[int] = frozenset()
    # Tokens that its caller expects the reply to hold.
    prediction: list[int] = field(default_factory=list)
    # Image parts, by the index of their first cell.
    media: dict[int, Media] = field(default_factory=dict)
    # The next token of the prompt whose log-probability is wanted, if any is left.
    unscored: int | None = None
    # Where the prompt's messages start, in tokens.
    boundaries: list[Boundary] = field(default_factory=list)
    # Only a request's first sequence has one, since a prompt counts once.
    digest: PromptDigest | None = None
    # For work ahead, the `end_hash` of the prompt that this one is predicted to follow.
    ahead_of: int | None = None

    # The rest is the scheduler's state.
    slot: int = field(default=NO_SLOT, init=False)
    computed: int = field(default=0, init=False)
    # The part of those that came with its slot.
    reused: int = field(default=0, init=False)
    # Tokens up to here are prefilled in chunks, and later ones are decoded.
    prefill_end: int = field(default=0, init=False)
    # Prompts are prefilled in the order of this value.
    prefill_order: int = field(default=0, init=False)
    # While set, this sequence waits for the leader to prefill the first `fork_at` tokens.
    leader: "Sequence | None" = field(default=None, init=False)
    fork_at: int = field(default=0, init=False)
    # Lengths at which to keep the state of a memory that cannot be rewound.
    checkpoints: set[int] = field(default_factory=set, init=False)
    # The drafter of its latest draft, and how many tokens that one gave. The rest is padding.
    drafter: str = field(default="", init=False)
    drafted: int = field(default=0, init=False)

    @property
    def position(self) -> int:
        """The position of the first token that is not computed."""
        if not self.media:
            return self.computed
        done = (media for start, media in self.media.items() if start < self.computed)
        return self.computed - sum(media.ids.count(UNPOSITIONED) for media in done)

    @property
    def reusable(self) -> list[int]:
        """The tokens that may come from the cache: all whose logits are not needed."""
        needed = len(self.tokens) if self.unscored is None else self.unscored
        return self.tokens[: self.boundary(needed - 1)]

    def boundary(self, length: int) -> int:
        """`length`, or the start of the image that it would cut."""
        for start, media in self.media.items():
            if start < length < start + len(media.ids):
                return start
        return length
