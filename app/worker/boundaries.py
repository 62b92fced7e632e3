"""Converts a prompt's message boundaries from characters to tokens, without tokenising again."""

from bisect import bisect_right
from contextlib import suppress

from msgspec.structs import replace

from app.core.prompt import Boundary, Prompt, Text
from app.llama.vocabulary import LlamaVocabulary


def token_boundaries(
    prompt: Prompt, tokens: list[int], vocabulary: LlamaVocabulary
) -> list[Boundary]:
    """The prompt's boundaries, each with the number of tokens that lie wholly before it.

    A tokenizer may add or drop spaces, and an image adds tokens, so counting starts afresh at each
    control token. Most boundaries follow one directly, and are therefore exact.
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
