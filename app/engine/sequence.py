"""One line of generation, as the scheduler sees it."""

from dataclasses import dataclass, field

from app.engine.runner import UNPOSITIONED, Media
from app.engine.speculation.grammar import Forecast
from app.engine.speculation.prompt_lookup import PromptLookup

NO_SLOT = -1


@dataclass(slots=True, weakref_slot=True, eq=False)
class Sequence:
    """Its tokens, and a count already computed.

    The gap between the two is all the work there is, whether it comes from a prompt, a sampled
    token, a grammar's forced tokens or a preemption.
    """

    tokens: list[int]
    # It never grows beyond this many tokens.
    max_length: int
    # Only sequences in one namespace share cells.
    namespace: str = ""
    adapter: str | None = None
    tenant: str = ""
    # Image parts, by the index of their first cell.
    media: dict[int, Media] = field(default_factory=dict)
    # The next token of the prompt to be scored, if any is left.
    unscored: int | None = None

    slot: int = NO_SLOT
    computed: int = 0
    # Up to here tokens are read in chunks, as a prompt; after it they are decoded.
    read_until: int = 0
    # Prompts are read in the order of this value.
    deadline: int = 0
    # While set, this sequence waits for the leader to read the first `fork_at` tokens.
    leader: "Sequence | None" = None
    fork_at: int = 0
    # Lengths at which to keep the state of a memory that cannot be rewound.
    checkpoints: set[int] = field(default_factory=set)
    lookup: PromptLookup = field(default_factory=PromptLookup)
    # Tokens that would end it, so that a draft stops short of them.
    end_ids: frozenset[int] = frozenset()
    # Set under a grammar.
    forecast: Forecast | None = None

    @property
    def position(self) -> int:
        """The position of the first token that is not computed."""
        if not self.media:
            return self.computed
        read = (media for start, media in self.media.items() if start < self.computed)
        return self.computed - sum(media.ids.count(UNPOSITIONED) for media in read)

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
