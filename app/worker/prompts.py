"""Turns a prompt into tokens: its segments into ids, and its boundaries into counts of them."""

from bisect import bisect_right
from collections.abc import Callable
from contextlib import suppress
from itertools import groupby

from msgspec.structs import replace

from app.core.errors import ContextOverflowError, InvalidRequestError
from app.core.prompt import Boundary, Image, Prompt, Text, Tokens
from app.engine.runner import check_ids
from app.llama.vision import ImagePart, Projector
from app.llama.vocabulary import LlamaVocabulary
from app.worker import infill

_ASCII_SPACE = " \t\n\v\f\r"


class PromptTokenizer:
    """Tokenises text and images. Only trusted text can become control tokens."""

    def __init__(
        self,
        vocabulary: LlamaVocabulary,
        context: int,
        *,
        closes: bool,
        projector: Projector | None = None,
        pair_template: str | None = None,
    ) -> None:
        self.vocabulary = vocabulary
        self.context = context
        # A prompt to be continued takes no end token, whatever the vocabulary says.
        self.closing = vocabulary.closing if closes else []
        self._projector = projector
        self.pair_template = pair_template

    def refuse_if_huge(self, prompt: Prompt) -> None:
        """Refuse, without tokenising it, a text that no tokens could fit into the context."""
        characters = count_characters(prompt)
        if characters > self.context and characters > self.most_characters:
            least = -(-characters // self.vocabulary.longest_token)
            raise ContextOverflowError.of(self.context, f"at least {least}", prompt.param)

    def prompt(
        self, prompt: Prompt, on_cut: Callable[[str], None] = lambda _: None
    ) -> tuple[list[int], dict[int, ImagePart]]:
        """The tokens, and the image parts by the index of their first cell.

        Only an editor's prompt is ever cut, and `on_cut` is told each field that was.
        """
        opening = self.vocabulary.opening if prompt.add_special else []
        tokens: list[int] = []
        parts: dict[int, ImagePart] = {}
        for is_text, segments in groupby(prompt.segments, lambda each: isinstance(each, Text)):
            group = list(segments)
            if is_text:
                tokens += self.text([each for each in group if isinstance(each, Text)])
            for segment in group:
                if isinstance(segment, Tokens):
                    check_ids(segment.ids, self.vocabulary.size, prompt.param)
                    tokens += segment.ids
                elif isinstance(segment, Image):
                    self._add_image(segment, tokens, parts)
        if prompt.suffix is not None:
            tokens = infill.lay_out(tokens, prompt, self.vocabulary, self.context, on_cut)
        elif tokens[: len(opening)] == opening:
            opening = []
        if prompt.add_special and self.closing and tokens[-1:] != self.closing[-1:]:
            tokens += self.closing
        return opening + tokens, {len(opening) + at: part for at, part in parts.items()}

    @property
    def most_characters(self) -> int:
        return self.context * self.vocabulary.longest_token

    def text(self, texts: list[Text]) -> list[int]:
        """Tokenise as llama.cpp does, but cut only at the control tokens of trusted text."""
        vocabulary = self.vocabulary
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
        return self.vocabulary.encode(text, parse_control=False)

    def _add_image(self, image: Image, tokens: list[int], parts: dict[int, ImagePart]) -> None:
        if self._projector is None:
            raise InvalidRequestError("This model takes no images.", param="messages")
        if len(tokens) > self.context:
            raise ContextOverflowError.of(self.context, f"at least {len(tokens)}", "messages")
        for part in self._projector.lay_out(image):
            if isinstance(part, ImagePart):
                parts[len(tokens)] = part
            tokens += part.ids if isinstance(part, ImagePart) else part


def count_characters(prompt: Prompt) -> int:
    texts = (each.text for each in prompt.segments if isinstance(each, Text))
    snippets = (len(each.filename) + len(each.text) for each in prompt.snippets or ())
    return sum(map(len, texts)) + len(prompt.suffix or "") + sum(snippets)


def token_boundaries(
    prompt: Prompt, tokens: list[int], vocabulary: LlamaVocabulary
) -> list[Boundary]:
    """The prompt's boundaries, each with the number of tokens that lie wholly before it.

    Nothing is tokenised again. A tokenizer may add or drop spaces, and an image adds tokens, so
    counting starts afresh at each control token.
    Most boundaries follow one directly, and are therefore exact.
    """
    if not prompt.boundaries:
        return []
    texts = [each for each in prompt.segments if isinstance(each, Text)]
    text = "".join(each.text for each in texts)
    landmarks = _control_token_ends(texts, tokens, vocabulary)
    converted, character, token, unmatched = [], 0, 0, 0
    for boundary in prompt.boundaries:
        landmark = landmarks[bisect_right(landmarks, (boundary.offset, len(tokens))) - 1]
        if landmark[0] > character:
            character, token, unmatched = landmark[0], max(token, landmark[1]), 0
        unmatched += len(text[character : boundary.offset].encode())
        character = boundary.offset
        while unmatched and token < len(tokens):
            size = len(vocabulary.piece(tokens[token]))
            if size > unmatched:
                break
            token, unmatched = token + 1, unmatched - size
        converted.append(replace(boundary, offset=token))
    return converted


def _control_token_ends(
    texts: list[Text], tokens: list[int], vocabulary: LlamaVocabulary
) -> list[tuple[int, int]]:
    """The characters and the tokens up to the end of each control token in the text."""
    ends, start = [(0, 0)], 0
    # One that is missing from the tokens ends the search, which would otherwise be quadratic.
    with suppress(ValueError):
        for each in texts:
            for match in vocabulary.control_pattern.finditer(each.text) if each.trusted else ():
                index = tokens.index(vocabulary.control_tokens[match.group()], ends[-1][1])
                ends.append((start + match.end(), index + 1))
            start += len(each.text)
    return ends
