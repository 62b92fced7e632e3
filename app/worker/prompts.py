"""Prompts, texts and query-document pairs to tokens."""

from itertools import groupby

from app.core.errors import ContextOverflowError, InvalidRequestError
from app.core.prompt import Image, Prompt, Text, Tokens
from app.engine.pooler import Input
from app.engine.vocabulary import check_ids
from app.llama.vision import ImagePart, Projector
from app.llama.vocabulary import LlamaVocabulary

_ASCII_SPACE = " \t\n\v\f\r"


class PromptTokenizer:
    def __init__(
        self,
        vocabulary: LlamaVocabulary,
        context: int,
        *,
        closes: bool,
        projector: Projector | None = None,
        pair_template: str | None = None,
    ) -> None:
        self._vocabulary = vocabulary
        self._context = context
        # A prompt to be continued takes no end token, whatever the vocabulary says.
        self._closing = vocabulary.closing if closes else []
        self._projector = projector
        self._pair_template = pair_template

    def refuse_if_huge(self, prompt: Prompt) -> None:
        """Refuse, without tokenising it, a text that no tokens could fit into the context."""
        characters = count_characters(prompt)
        if characters > self._context and characters > self._most_characters:
            least = -(-characters // self._vocabulary.longest_token)
            raise ContextOverflowError.of(self._context, f"at least {least}", prompt.param)

    def prompt(self, prompt: Prompt) -> tuple[list[int], dict[int, ImagePart]]:
        """The tokens, and the image parts by the index of their first cell."""
        opening = self._vocabulary.opening if prompt.add_special else []
        tokens: list[int] = []
        parts: dict[int, ImagePart] = {}
        for is_text, segments in groupby(prompt.segments, lambda each: isinstance(each, Text)):
            group = list(segments)
            if is_text:
                tokens += self._text([each for each in group if isinstance(each, Text)])
            for segment in group:
                if isinstance(segment, Tokens):
                    check_ids(segment.ids, self._vocabulary.size, prompt.param)
                    tokens += segment.ids
                elif isinstance(segment, Image):
                    self._add_image(segment, tokens, parts)
        if tokens[: len(opening)] == opening and prompt.suffix is None:
            opening = []
        if prompt.suffix is not None:
            tokens = self._infill(tokens, prompt.suffix)
        if prompt.add_special and self._closing and tokens[-1:] != self._closing[-1:]:
            tokens += self._closing
        return opening + tokens, {len(opening) + at: part for at, part in parts.items()}

    def input(self, value: str | list[int], *, truncate: bool) -> Input:
        if isinstance(value, str):
            prompt = Prompt([Text(self._clip(value) if truncate else value)], param="input")
            self.refuse_if_huge(prompt)
        else:
            prompt = Prompt([Tokens(value)], add_special=False, param="input")
        tokens, _ = self.prompt(prompt)
        if not tokens:
            raise InvalidRequestError("'input' has an empty item; remove it.", param="input")
        if len(tokens) > self._context:
            if not truncate:
                raise ContextOverflowError.of(self._context, len(tokens), "input")
            closing = self._closing if prompt.add_special else []
            tokens = tokens[: self._context - len(closing)] + closing
        return Input(tokens)

    def pair(self, query: str, document: str, *, truncate: bool) -> Input:
        """Only the document is ever truncated."""
        document = self._clip(document) if truncate else document
        self.refuse_if_huge(Prompt([Text(query), Text(document)], param="documents"))
        head, tail = self._frame_document(query)
        body = self._vocabulary.encode(document, parse_control=False)
        room = self._context - len(head) - len(tail)
        if len(body) > room and not (truncate and room > 0):
            total = len(head) + len(body) + len(tail)
            raise ContextOverflowError.of(self._context, total, "documents")
        if self._pair_template and len(body) <= room:
            # Tokens may merge across the template's seams.
            whole = self._text(_fill(self._pair_template, query=query, document=document))
            if len(whole) <= self._context:
                return Input(whole)
        return Input(head + body[:room] + tail, second_segment=len(head))

    def _frame_document(self, query: str) -> tuple[list[int], list[int]]:
        vocabulary = self._vocabulary
        if self._pair_template:
            before, _, after = self._pair_template.partition("{document}")
            return self._text(_fill(before, query=query)), self._text(_fill(after, query=query))
        head = vocabulary.opening + vocabulary.encode(query, parse_control=False) + self._closing
        # WordPiece's closing token is its separator already.
        is_separated = vocabulary.is_wordpiece or not vocabulary.pairs_need_separator
        if not is_separated and vocabulary.separator_id is not None:
            head.append(vocabulary.separator_id)
        return head, self._closing

    @property
    def _most_characters(self) -> int:
        return self._context * self._vocabulary.longest_token

    def _clip(self, text: str) -> str:
        return text[: self._most_characters // 2] if len(text) > self._context else text

    def _text(self, texts: list[Text]) -> list[int]:
        """Tokenise as llama.cpp does, but cut only at the control tokens of trusted text."""
        vocabulary = self._vocabulary
        if all(each.trusted for each in texts):
            return vocabulary.encode("".join(each.text for each in texts), parse_control=True)
        tokens: list[int] = []
        run, strip_start = "", False
        for is_trusted, group in groupby(texts, lambda each: each.trusted):
            text, start = "".join(each.text for each in group), 0
            for match in vocabulary.control_pattern.finditer(text) if is_trusted else ():
                token = vocabulary.control_tokens[match.group()]
                strip_end, strip_next = vocabulary.strips_space(token)
                tokens += self._plain(run + text[start : match.start()], strip_start, strip_end)
                tokens.append(token)
                run, strip_start, start = "", strip_next, match.end()
            run += text[start:]
        return tokens + self._plain(run, strip_start, False)

    def _plain(self, text: str, strip_start: bool, strip_end: bool) -> list[int]:
        text = text.lstrip(_ASCII_SPACE) if strip_start else text
        text = text.rstrip(_ASCII_SPACE) if strip_end else text
        return self._vocabulary.encode(text, parse_control=False)

    def _add_image(self, image: Image, tokens: list[int], parts: dict[int, ImagePart]) -> None:
        if self._projector is None:
            raise InvalidRequestError("This model takes no images.", param="messages")
        if len(tokens) > self._context:
            raise ContextOverflowError.of(self._context, f"at least {len(tokens)}", "messages")
        for part in self._projector.lay_out(image):
            if isinstance(part, ImagePart):
                parts[len(tokens)] = part
            tokens += part.ids if isinstance(part, ImagePart) else part

    def _infill(self, before: list[int], suffix: str) -> list[int]:
        if self._vocabulary.infill_ids is None:
            raise InvalidRequestError(
                "'suffix' needs a model with fill-in-the-middle tokens, and this one has none.",
                param="suffix",
            )
        prefix_id, suffix_id, middle_id = self._vocabulary.infill_ids
        after = self._vocabulary.encode(suffix, parse_control=False)
        return [prefix_id, *before, suffix_id, *after, middle_id]


def count_characters(prompt: Prompt) -> int:
    texts = (each.text for each in prompt.segments if isinstance(each, Text))
    return sum(map(len, texts)) + len(prompt.suffix or "")


def _fill(template: str, **values: str) -> list[Text]:
    """A template with `{name}` replaced by untrusted text."""
    if not values:
        return [Text(template)]
    name, value = values.popitem()
    filled: list[Text] = []
    for part in template.split(f"{{{name}}}"):
        filled += [*_fill(part, **values), Text(value, trusted=False)]
    return filled[:-1]
