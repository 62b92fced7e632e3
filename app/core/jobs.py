"""What the front sends to a worker. Each job ends in one `Finished`, `Failed` or `Paused`."""

from msgspec import Struct, structs

from app.core.loading import LoadSpec
from app.core.prompt import Prompt
from app.core.sampling import Grammar, Sampling, Stopping, Thinking

# Tokenising takes about a hundred bytes for each character, and no context limits `Tokenize`.
MOST_TOKENIZED_CHARACTERS = 2**22
# A person who has just been answered may go on within this long. Until then, what they left in
# memory is worth more than what background work has there.
PERSON_PAUSE_SECONDS = 300


class _Owned(Struct, frozen=True, kw_only=True):
    # Tenants share the model's time and room equally, so that one's flood cannot starve another.
    tenant: str = ""
    # It gets only what other jobs leave.
    background: bool = False

    @property
    def line(self) -> str:
        """The queue that it waits in. Nobody waits behind their own background work."""
        return f"{self.tenant} (background)" if self.background else self.tenant


class Generate(_Owned, frozen=True, kw_only=True, tag=True):
    """Yields `Accepted`, `PromptLogprobs` if asked for, then `Delta`s for each choice."""

    prompt: Prompt
    # The prompt's place in a request that has several, for an error to name.
    prompt_index: int | None = None
    n: int = 1
    sampling: Sampling = Sampling()
    stopping: Stopping = Stopping()
    grammar: Grammar | None = None
    thinking: Thinking | None = None
    # Text that the reply is expected to hold. It is only drafted from.
    prediction: str = ""
    # Report each token's log-probability with this many alternatives.
    logprobs: int | None = None
    # Those are of the distribution that the token was drawn from, and not of the raw logits.
    post_sampling: bool = False
    # Put the token ids in each `Delta`.
    with_ids: bool = False
    # Also score the prompt's tokens from this index on.
    score_from: int | None = None
    # Send the prompt's token ids and pieces back in `Accepted`.
    echo: bool = False
    adapter: str | None = None
    # Prefixes are shared only between jobs with equal salts.
    cache_salt: str = ""
    # Labels the job's spilled prefixes, so that they can be removed with their key.
    cache_owner: str = ""
    # Measure the worker's CPU time and memory around this job.
    profile: bool = False
    # From `Paused`. The job goes on from there, and repeats none of its events.
    progress: bytes | None = None
    # This makes it work ahead: the prompt, up to its last boundary, is predicted to follow the one
    # with this `PromptRecord.end`. The worker ends it at once if it would not pay.
    ahead_of: int | None = None


def for_each_prompt(job: Generate, prompts: list[Prompt]) -> list[Generate]:
    """A copy of the job for each of a request's prompts."""
    return [
        structs.replace(job, prompt=prompt, prompt_index=index if len(prompts) > 1 else None)
        for index, prompt in enumerate(prompts)
    ]


class Truncation(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How inputs are cut. By default none is, and one that is too long is refused."""

    # Cut whatever does not fit into the context, or into `tokens` if that is less. None leaves it
    # to the model's defaults.
    to_fit: bool | None = None
    tokens: int | None = None
    keeps_end: bool = False
    # The model's prefix, with which each input starts. A cut from the left spares it.
    prefix: str = ""
    # The rest are for pairs.
    query_tokens: int | None = None
    document_tokens: int | None = None
    # A document that does not fit is scored in up to this many pieces, and the best one counts.
    chunks: int = 1


class Embed(_Owned, frozen=True, kw_only=True, tag=True):
    """Yields `Vectors`. Token ids are embedded as they are."""

    # Bare ids may be another tokenizer's. Those in a `Prompt` are known to be the model's own.
    inputs: list[str | list[int] | Prompt]
    truncation: Truncation = Truncation()


class Rerank(_Owned, frozen=True, kw_only=True, tag=True):
    """Yields `Ranks`."""

    query: str
    documents: list[str]
    truncation: Truncation = Truncation()


class Tokenize(_Owned, frozen=True, tag=True):
    """Yields `Tokenized`. The context limit does not apply."""

    prompt: Prompt
    with_pieces: bool = False


class Detokenize(_Owned, frozen=True, tag=True):
    """Yields `Detokenized`, with control tokens spelt out."""

    ids: list[int]


Job = Generate | Embed | Rerank | Tokenize | Detokenize


class Load(Struct, frozen=True, tag=True):
    """The first command, and the only one until `Loaded`."""

    spec: LoadSpec


class Submit(Struct, frozen=True, tag=True):
    """Starts a job. Its events carry this id."""

    id: int
    job: Job
    # The next command is another job of the same request. If one is refused, none of them runs.
    more: bool = False


class Cancel(Struct, frozen=True, tag=True):
    """Ends a job with `Finished(cancelled=True)`, unless it has ended already."""

    id: int


class Pause(Struct, frozen=True, tag=True):
    """Ends a `Generate` job with `Paused` soon, unless it ends in another way first."""

    id: int
    # Even if the job is still catching up after its last pause.
    at_once: bool = False


class HoldBackground(Struct, frozen=True, tag=True):
    """While this is on, background jobs stand still, because people need the device."""

    is_on: bool


class ShareCpu(Struct, frozen=True, tag=True):
    """Use at most this many threads, because other models are busy too. None lifts the cap."""

    threads: int | None


class Shutdown(Struct, frozen=True, tag=True):
    """Spill the useful prefixes and exit. At end-of-file a worker exits without spilling."""


Command = Load | Submit | Cancel | Pause | HoldBackground | ShareCpu | Shutdown


def namespace_of(job: Generate) -> str:
    """Only jobs with equal namespaces share prefixes."""
    return f"{job.cache_owner}\n{(job.adapter, job.cache_salt)!r}"


def split_namespace(namespace: str) -> tuple[str, str]:
    """The owner, and the rest, which is all that tells stored prefixes apart."""
    owner, _, rest = namespace.rpartition("\n")
    return owner, rest
