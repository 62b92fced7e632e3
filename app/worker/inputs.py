"""Tokenises texts to embed and pairs to rerank, and truncates them as the caller allows."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from app.core.errors import ContextOverflowError, InvalidRequestError
from app.core.jobs import Truncation
from app.core.prompt import Prompt, Text, Tokens
from app.engine.encoder import EncoderInput
from app.worker.prompts import PromptTokenizer


class _Frame(NamedTuple):
    """The tokens round each document."""

    head: list[int]
    tail: list[int]
    # None if it was cut.
    query: str | None

    @property
    def length(self) -> int:
        return len(self.head) + len(self.tail)


class InputTokenizer:
    """Makes an encoder's inputs, with the special tokens that its model expects round them."""

    def __init__(self, prompts: PromptTokenizer) -> None:
        self._prompts = prompts
        self._vocabulary = prompts.vocabulary
        self._context = prompts.context
        self._closing = prompts.closing
        self._pair_template = prompts.pair_template

    def inputs(self, values: list[str | list[int] | Prompt], cut: Truncation) -> list[EncoderInput]:
        inputs = []
        for index, value in enumerate(values):
            with _blaming(name := f"input[{index}]", "'truncate' or 'truncate_prompt_tokens'"):
                inputs.append(self._input(value, cut, name))
        return inputs

    def pairs(self, query: str, documents: list[str], cut: Truncation) -> list[EncoderInput]:
        """The query is cut only on request, or if it would leave no room for a document."""
        limit, length = self._limit(cut), len(query)
        with _blaming("query", "'max_tokens_per_query', 'truncate' or 'truncate_prompt_tokens'"):
            if cut.to_fit or cut.query_tokens:
                query = self._clip(query, cut)
            self._prompts.refuse_if_huge(Prompt([Text(query)], param="query"))
            whole = self._vocabulary.encode(query, parse_control=False)
            kept = _keep(whole, cut.query_tokens, cut)
            frame = self._frame(kept, query if kept == whole and len(query) == length else None)
            if cut.to_fit and frame.length >= limit:
                room = _require_room(limit - self._frame([], None).length, limit, cut)
                frame = self._frame(_keep(kept, room // 2, cut), None)
            if frame.length > limit:
                raise ContextOverflowError.of(limit, frame.length, "query")
        inputs = []
        fields = "'max_tokens_per_doc', 'truncate' or 'truncate_prompt_tokens'"
        for index, document in enumerate(documents):
            with _blaming(name := f"documents[{index}]", fields):
                inputs += self._chunks(frame, document, cut, name)
        return inputs

    def _input(self, value: str | list[int] | Prompt, cut: Truncation, name: str) -> EncoderInput:
        is_clipped = False
        if isinstance(value, str):
            text = self._clip(value, cut) if cut.to_fit else value
            prompt, is_clipped = Prompt([Text(text)], param="input"), len(text) < len(value)
        elif isinstance(value, Prompt):
            prompt = value
        else:
            prompt = Prompt([Tokens(value)], add_special=False, param="input")
        self._prompts.refuse_if_huge(prompt)
        tokens, _ = self._prompts.prompt(prompt)
        if not tokens:
            raise InvalidRequestError("'input' has an empty item; remove it.", param="input")
        if len(tokens) <= (limit := self._limit(cut)):
            return EncoderInput(tokens, truncated=(name,) * is_clipped)
        if not cut.to_fit:
            raise ContextOverflowError.of(limit, len(tokens), "input")
        opening, closing = (
            (self._vocabulary.opening, self._closing) if prompt.add_special else ([], [])
        )
        room = _require_room(limit - len(opening) - len(closing), limit, cut)
        body = tokens[len(opening) : len(tokens) - len(closing)]
        # Its last space belongs to the token after it.
        spared = min(len(self._prompts.text([Text(cut.prefix.rstrip(" "))])), room - 1)
        kept = body[:spared] + _keep(body[spared:], room - spared, cut)
        return EncoderInput(opening + kept + closing, truncated=(name,))

    def _chunks(
        self, frame: _Frame, document: str, cut: Truncation, name: str
    ) -> list[EncoderInput]:
        length = len(document)
        if cut.to_fit:
            document = self._clip(document, cut, cut.chunks)
        else:
            self._prompts.refuse_if_huge(Prompt([Text(document)], param="documents"))
        head, tail, limit = frame.head, frame.tail, self._limit(cut)
        whole = self._vocabulary.encode(document, parse_control=False)
        room = limit - frame.length
        if len(whole) > room and not cut.to_fit:
            raise ContextOverflowError.of(limit, frame.length + len(whole), "documents")
        body = _keep(_keep(whole, cut.document_tokens, cut), room * cut.chunks, cut)
        is_cut = len(document) < length or len(body) < len(whole)
        truncated = ("query",) * (frame.query is None) + (name,) * is_cut
        if self._pair_template and frame.query is not None and not is_cut and len(whole) <= room:
            # Tokens may merge across the template's seams.
            filled = self._prompts.text(
                _fill(self._pair_template, query=frame.query, document=document)
            )
            if len(filled) <= limit:
                return [EncoderInput(filled)]
        return [
            EncoderInput(head + body[at : at + room] + tail, len(head), at > 0, truncated)
            for at in (range(0, len(body), room) if body else [0])
        ]

    def _frame(self, query: list[int], text: str | None) -> _Frame:
        vocabulary = self._vocabulary
        if self._pair_template:
            before, _, after = self._pair_template.partition("{document}")
            head, tail = (self._with_query(part, query, text) for part in (before, after))
            return _Frame(head, tail, text)
        head = vocabulary.opening + query + self._closing
        # WordPiece's closing token is its separator already.
        is_separated = vocabulary.is_wordpiece or not vocabulary.pairs_need_separator
        if not is_separated and vocabulary.separator_id is not None:
            head.append(vocabulary.separator_id)
        return _Frame(head, self._closing, text)

    def _with_query(self, template: str, query: list[int], text: str | None) -> list[int]:
        if text is not None:
            return self._prompts.text(_fill(template, query=text))
        tokens, *rest = (self._prompts.text([Text(part)]) for part in template.split("{query}"))
        return tokens + [token for part in rest for token in query + part]

    def _limit(self, cut: Truncation) -> int:
        return min(cut.tokens or self._context, self._context)

    def _clip(self, text: str, cut: Truncation, chunks: int = 1) -> str:
        """Spares the tokenizer what would be cut anyway."""
        most = max(self._prompts.most_characters // 2, self._context) * chunks
        rest = text.removeprefix(cut.prefix)
        return cut.prefix + (rest[-most:] if cut.keeps_end else rest[:most])


@contextmanager
def _blaming(item: str, fields: str) -> Iterator[None]:
    try:
        yield
    except ContextOverflowError as error:
        advice = (
            f"'{item}' is too large. Shorten it, or have it cut with {fields}. If your client "
            "cannot send those, set `truncate = true` in the model's `defaults`."
        )
        raise ContextOverflowError(f"{error.message} {advice}", param=error.param) from None


def _keep(tokens: list[int], most: int | None, cut: Truncation) -> list[int]:
    if most is None or len(tokens) <= most:
        return tokens
    return tokens[len(tokens) - most :] if cut.keeps_end else tokens[:most]


def _require_room(room: int, limit: int, cut: Truncation) -> int:
    if room > 0:
        return room
    is_asked = limit == cut.tokens
    setting = "'truncate_prompt_tokens'" if is_asked else "its `context`"
    raise InvalidRequestError(
        f"This model frames each input with {limit - room} tokens, so {limit} leave no room for "
        f"text. Raise {setting}.",
        param="truncate_prompt_tokens" if is_asked else "model",
    )


def _fill(template: str, **values: str) -> list[Text]:
    """A template with `{name}` replaced by untrusted text."""
    if not values:
        return [Text(template)]
    name, value = values.popitem()
    filled: list[Text] = []
    for part in template.split(f"{{{name}}}"):
        filled += [*_fill(part, **values), Text(value, trusted=False)]
    return filled[:-1]
