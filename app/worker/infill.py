"""Lays out an editor's prompt: snippets of other files, then the code round the cursor.

The layout is the repository-level one of Qwen2.5-Coder (arXiv:2409.12186). Whatever must be cut is
cut at places that typing does not move, so that each keystroke finds its prefix in the KV cache.
"""

from collections.abc import Callable

from app.core.errors import InvalidRequestError
from app.core.prompt import Prompt, Snippet
from app.llama.vocabulary import LlamaVocabulary

# The most tokens round the cursor. The suffix is prefilled at each keystroke, so it gets a quarter.
_LOCAL_TOKENS = 2048
# A long prefix loses its start in this many steps, rather than a token for each one typed.
_PREFIX_STEPS = 4


def lay_out(
    before: list[int],
    prompt: Prompt,
    vocabulary: LlamaVocabulary,
    context: int,
    on_cut: Callable[[str], None],
) -> list[int]:
    """`before` is the prompt's own text. Only one that comes with snippets is cut to fit."""
    if vocabulary.infill_ids is None:
        raise InvalidRequestError(
            "'suffix' needs a model with fill-in-the-middle tokens, and this one has none.",
            param="suffix",
        )
    prefix_id, suffix_id, middle_id = vocabulary.infill_ids
    after = vocabulary.encode(prompt.suffix or "", parse_control=False)
    if prompt.snippets is None:
        return [prefix_id, *before, suffix_id, *after, middle_id]
    # The tokens that are nearest to the cursor are kept.
    room = min(_LOCAL_TOKENS, context // 2)
    most_before = room * 3 // 4
    if (excess := len(before) - most_before) > 0:
        step = max(most_before // _PREFIX_STEPS, 1)
        before = before[-(-excess // step) * step :]
        on_cut("input_prefix")
    if len(after) > room - most_before:
        after = after[: room - most_before]
        on_cut("input_suffix")
    # An eighth of the context is left for the reply.
    extra = _snippet_tokens(prompt.snippets, vocabulary, context - room - context // 8, on_cut)
    return [*extra, prefix_id, *before, suffix_id, *after, middle_id]


def _snippet_tokens(
    snippets: list[Snippet], vocabulary: LlamaVocabulary, room: int, on_cut: Callable[[str], None]
) -> list[int]:
    """The newest snippets that fit into `room`."""

    def encode(text: str) -> list[int]:
        return vocabulary.encode(text, parse_control=False)

    repository, separator = vocabulary.repository_id, vocabulary.file_separator_id
    opening = [] if repository is None else [repository, *encode("myproject\n")]
    closing = [] if separator is None else [separator, *encode("filename\n")]
    room -= len(opening) + len(closing)
    kept: list[list[int]] = []
    for snippet in reversed(snippets):
        if separator is None:
            heading = encode("\n\n--- snippet ---\n\n")
        else:
            heading = [separator, *encode(f"{snippet.filename}\n")]
        tokens = heading + encode(snippet.text)
        room -= len(tokens)
        if room < 0:
            on_cut("input_extra")
            break
        kept.append(tokens)
    return [*opening, *(token for tokens in reversed(kept) for token in tokens), *closing]
