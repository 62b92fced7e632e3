"""Lays out an editor's prompt: snippets of other files, then the code round the cursor.

The layout is the repository-level one of Qwen2.5-Coder (arXiv:2409.12186). Whatever must be cut is
cut at places that typing does not move, so that each keystroke finds its prefix in the KV cache.
"""

from collections.abc import Sequence

from app.core.prompt import Snippet
from app.llama.vocabulary import LlamaVocabulary

# The most tokens round the cursor. The suffix is prefilled at each keystroke, so it gets a quarter.
_LOCAL_TOKENS = 2048
# A long prefix loses its start in this many steps, rather than a token for each one typed.
_PREFIX_STEPS = 4


def fit_round_cursor(
    before: list[int], after: list[int], context: int
) -> tuple[list[int], list[int]]:
    """Keeps the tokens that are nearest to the cursor."""
    room = _local_room(context)
    most_before = room * 3 // 4
    step = max(most_before // _PREFIX_STEPS, 1)
    excess = max(len(before) - most_before, 0)
    return before[-(-excess // step) * step :], after[: room - most_before]


def snippet_tokens(
    snippets: Sequence[Snippet], vocabulary: LlamaVocabulary, context: int
) -> tuple[list[int], int]:
    """The newest snippets that fit beside the local code and a reply, and how many those are."""

    def encode(text: str) -> list[int]:
        return vocabulary.encode(text, parse_control=False)

    repository, separator = vocabulary.repository_id, vocabulary.file_separator_id
    opening = [] if repository is None else [repository, *encode("myproject\n")]
    closing = [] if separator is None else [separator, *encode("filename\n")]
    room = context - _local_room(context) - context // 8 - len(opening) - len(closing)
    kept: list[list[int]] = []
    for snippet in reversed(snippets):
        if separator is None:
            heading = encode("\n\n--- snippet ---\n\n")
        else:
            heading = [separator, *encode(f"{snippet.filename}\n")]
        tokens = heading + encode(snippet.text)
        room -= len(tokens)
        if room < 0:
            break
        kept.append(tokens)
    return [*opening, *(token for tokens in reversed(kept) for token in tokens), *closing], len(
        kept
    )


def _local_room(context: int) -> int:
    return min(_LOCAL_TOKENS, context // 2)
