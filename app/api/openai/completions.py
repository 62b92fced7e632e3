"""`POST /v1/completions`."""

import codecs
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

from fastapi import Request, Response
from pydantic import Field
from typing_extensions import TypedDict

from app.api.bodies import Inputs, Unsupported, as_batch, example
from app.api.delivery import STREAM_DOCS, respond
from app.api.generation import GenerationFields, TopLogprobs
from app.api.logprobs import spell
from app.api.openai.writer import ChoicesWriter, GeneratedReply
from app.api.routing import CallerDep, ServiceDep, convert, json_router
from app.core.events import TokenLogprob
from app.core.replies import ChoiceEnd, Echo, FinishReason, ReplyEvent, TextDelta
from app.core.requests import CompletionRequest
from app.service.collect import Choice

router = json_router(tags=["OpenAI"])


class CompletionBody(GenerationFields):
    """Raw prompts to continue or to score."""

    model_config = example(prompt="The capital of France is", max_tokens=8)
    unsupported = {
        **GenerationFields.unsupported,
        "tools": Unsupported("Use /v1/chat/completions.", harmless=([],)),
        "top_logprobs": Unsupported("Give the number as 'logprobs'.", harmless=(0,)),
        "add_special_tokens": Unsupported("Send token ids, which get none.", harmless=(True,)),
        "prompt_embeds": Unsupported(),
    }

    prompt: Inputs = Field(description="A text, an array of token ids, or a list of either.")
    suffix: str = Field("", description="The text after the gap, for fill-in-the-middle models.")
    echo: bool = Field(False, description="Repeat the prompt, and score it with `logprobs`.")
    logprobs: TopLogprobs | Literal[False] | None = Field(
        None, description="The number of alternatives to report for each token."
    )

    def to_request(self) -> CompletionRequest:
        return CompletionRequest(
            **self.generation(),
            prompts=as_batch(self.prompt),
            suffix=self.suffix or None,
            echo=self.echo,
            logprobs=None if self.logprobs is False else self.logprobs,
            is_open_ended=self._max_tokens() == -1,
        )


class CompletionLogprobs(TypedDict):
    """Parallel lists, with one entry for each token. An echoed prompt's first has no score."""

    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(TypedDict):
    """One continuation. Choice `i` of prompt `p` has the index `p * n + i`."""

    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: FinishReason | None


class Completion(GeneratedReply):
    """A reply that is not streamed."""

    object: Literal["text_completion"]
    choices: list[CompletionChoice]


@router.post("/v1/completions", response_model=Completion, responses=STREAM_DOCS)
@router.post("/v1/engines/copilot-codex/completions", include_in_schema=False)
async def create_completion(
    body: CompletionBody, request: Request, service: ServiceDep, caller: CallerDep
) -> Response:
    """Continues or scores raw prompts, all in one batch. No chat template is applied."""
    asked = await convert(request, body.to_request)
    events = service.complete(asked, caller)
    writer = CompletionWriter(body, asked, caller.service_tier)
    return await respond(request, events, writer, stream=body.stream)


class CompletionWriter(ChoicesWriter):
    """The `ReplyWriter` of `/v1/completions`."""

    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, body: CompletionBody, asked: CompletionRequest, service_tier: str) -> None:
        super().__init__(body, len(asked.prompts) * asked.n, service_tier)
        self._wants_logprobs = asked.logprobs is not None
        self._logprobs: defaultdict[int, CompletionLogprobsWriter] = defaultdict(
            CompletionLogprobsWriter
        )

    def whole_choice(self, choice: Choice) -> CompletionChoice:
        written = self._choice(choice.end.choice, choice.text, choice.logprobs, choice.echo)
        return {**written, "finish_reason": choice.end.finish_reason}

    def chunk_choice(self, event: ReplyEvent) -> CompletionChoice:
        match event:
            case TextDelta(choice, text, logprobs):
                return self._choice(choice, text, logprobs or (), None)
            case Echo(choice):
                return self._choice(choice, "", (), event)
        assert isinstance(event, ChoiceEnd)
        return {**self.empty_choice(event.choice), "finish_reason": event.finish_reason}

    def empty_choice(self, index: int) -> CompletionChoice:
        return {"index": index, "text": "", "logprobs": None, "finish_reason": None}

    def _choice(
        self, index: int, text: str, scores: Sequence[TokenLogprob], echo: Echo | None
    ) -> CompletionChoice:
        logprobs = self._logprobs[index].describe(scores, echo) if self._wants_logprobs else None
        text = echo.text + text if echo else text
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": None}


class CompletionLogprobsWriter:
    """Describes one choice's tokens in turn, keeping track of their offsets in its text."""

    def __init__(self) -> None:
        self._offset = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def describe(self, entries: Sequence[TokenLogprob], echo: Echo | None) -> CompletionLogprobs:
        pieces = [entry.chosen.piece for entry in entries]
        scores: list[TokenLogprob | None] = list(entries)
        if echo:
            # A BOS, or the space that SentencePiece adds, is in the tokens but not in the text.
            self._offset = len(echo.text) - len(b"".join(echo.pieces).decode(errors="replace"))
            pieces = [*echo.pieces, *pieces]
            scores = [None, *(echo.logprobs or ()), *scores]
        return {
            "tokens": [spell(piece) for piece in pieces],
            "token_logprobs": [score.chosen.logprob if score else None for score in scores],
            "top_logprobs": [_alternatives(score) if score else None for score in scores],
            "text_offset": [self._advance(piece) for piece in pieces],
        }

    def _advance(self, piece: bytes) -> int:
        start = max(self._offset, 0)
        self._offset += len(self._decoder.decode(piece))
        return start


def _alternatives(entry: TokenLogprob) -> dict[str, float]:
    # Harnesses compare the chosen token with the best here, so a token that is spelt like a
    # likelier one must not replace it.
    alternatives: dict[str, float] = {}
    for candidate in (*entry.top, entry.chosen):
        alternatives.setdefault(spell(candidate.piece), candidate.logprob)
    return alternatives
