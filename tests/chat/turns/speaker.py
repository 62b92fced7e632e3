"""A model that means to write one text, run through the real grammar and sampler."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate

import numpy as np

from app.core.jobs import Generate
from app.core.sampling import Sampling
from app.engine.request import RequestBuilder
from tests.chat.turns.author import common_start

_CONTEXT = 100_000


@dataclass
class Spoken:
    # What the worker sends, each with the number of tokens so far.
    deltas: list
    stop: str
    # The tokens that were written, without the end token.
    pieces: list


class BarredError(AssertionError):
    """The reply holds something that the model did not mean to write."""


def speak(vocabulary, prepared, request, text, *, thought="", temperature=0):
    """Has the model write `text` and end. If a budget cuts `thought` short, it goes on after it."""
    job = Generate(
        prompt=prepared.prompt,
        sampling=Sampling(temperature=temperature, seed=0),
        stopping=request.stopping,
        grammar=prepared.grammar,
        thinking=prepared.thinking,
    )
    [completion] = RequestBuilder(vocabulary, None, _CONTEXT).build(0, job, [0], {}, 0).completions
    script = _Script(vocabulary, text, thought if request.thinking_budget else "")
    output, tokens, deltas = completion.output, completion.sequence.tokens, []
    logits = np.empty((1, vocabulary.size), np.float32)
    completion.begin()
    while True:
        pieces = [vocabulary.piece(t) for t in tokens[1:] if t not in vocabulary.end_ids]
        wanted = script.next_token(b"".join(pieces))
        if output.stop:
            break
        logits.fill(0)
        logits[0, wanted] = 100
        at = len(tokens)
        completion.advance(logits, 0, None)
        if tokens[at] != wanted:
            raise BarredError(f"{vocabulary.piece(wanted)} is barred after {b''.join(pieces)}")
        if not output.stop:
            deltas.append((output.take_delta(0, 0, 0), output.generated))
    # A complete grammar ends the reply without the line break that some templates put last.
    left, ends = script.left_after(b"".join(pieces)), map(vocabulary.piece, job.stopping.end_ids)
    if output.stop != "stop_string" and left.strip() not in (b"", *ends):
        raise BarredError(f"The reply was ended after {b''.join(pieces)}")
    deltas.append((output.take_delta(0, 0, 0), output.generated))
    return Spoken(deltas, output.stop, pieces)


class _Script:
    def __init__(self, vocabulary, text, thought):
        self._vocabulary, self._text = vocabulary, text.encode()
        self._after_thought = text.partition(thought)[2].encode() if thought else None
        tokens = vocabulary.encode_fragment(text)
        starts = accumulate((len(vocabulary.piece(token)) for token in tokens), initial=0)
        # The tokenizer's own choice, by the number of bytes that are left to write.
        self._canonical = {len(self._text) - at: t for at, t in zip(starts, tokens, strict=False)}

    def next_token(self, written):
        left = self.left_after(written)
        if not left:
            return max(self._vocabulary.end_ids)
        # Forced tokens may end where the tokenizer would not.
        return self._canonical.get(len(left)) or next(
            token
            for size in range(min(len(left), 32), 0, -1)
            if (token := _ids(self._vocabulary).get(left[:size])) is not None
        )

    def left_after(self, written):
        if self._text.startswith(written):
            return self._text[len(written) :]
        same = len(common_start(self._text, written))
        rest = self._after_thought
        if rest is not None and same <= len(self._text) - len(rest.lstrip()):
            # The budget's closing tag may have other whitespace, and may start like the thought.
            for cut in range(same, max(same - 4, -1), -1):
                if (left := _after(rest, written[cut:])) is not None:
                    return left
        raise BarredError(
            f"After {written[:same]}, {written[same:]} took the place of {self._text[same:]}"
        )


def _after(text, start):
    """What follows `start` in `text`, whatever whitespace either has in that part."""
    for byte in b"".join(start.split()):
        text = text.lstrip()
        if not text or text[0] != byte:
            return None
        text = text[1:]
    space = start[len(start.rstrip()) :]
    differs = space.endswith(b"\n") and not text.startswith(space)
    return text.lstrip(b"\n") if differs else text.removeprefix(space)


@lru_cache(maxsize=2)
def _ids(vocabulary):
    return {vocabulary.piece(token): token for token in range(vocabulary.size)}
