"""WordPiece by Hugging Face's own tokenizer, rebuilt from a GGUF's vocabulary.

llama.cpp's drops Hangul vowels and Indic vowel signs, so that different words get the same tokens.
"""

import os
import re
from collections.abc import Callable, Collection, Mapping

import llama_cpp

from app.llama import handles

# A longer word becomes one unknown token.
LONGEST_WORD = 100
# BERT marks the pieces that continue a word; a GGUF marks those that start one.
_CONTINUATION, _START = "##", "▁"
_UNKNOWN = "[UNK]"
# A few pieces that no normalised text can reach stray into most vocabularies.
_STRAY_SHARE = 0.01


class WordPiece:
    """Tokenises text for a BERT model in the way that it was trained on."""

    def __init__(self, model: llama_cpp.llama_model_p, control_tokens: Mapping[str, int]) -> None:
        # Its threads would fight llama.cpp's.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        # Only these models need it, so other workers do not pay for the import.
        from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

        self._control_tokens = control_tokens
        pieces, added = _read_pieces(model, set(control_tokens.values()))
        self._tokenizer = Tokenizer(
            models.WordPiece(pieces, unk_token=_UNKNOWN, max_input_chars_per_word=LONGEST_WORD)
        )
        stripper = normalizers.BertNormalizer(False, False, strip_accents=True, lowercase=False)
        lowercase, strip_accents = _normalisation(model, pieces, stripper.normalize_str)
        self._tokenizer.normalizer = normalizers.BertNormalizer(
            lowercase=lowercase, strip_accents=strip_accents
        )
        self._tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        self._tokenizer.add_tokens(added)

    def encode(self, text: str, control_pattern: re.Pattern[str] | None) -> list[int]:
        """Control tokens are read only where the pattern finds them."""
        tokens: list[int] = []
        start = 0
        for match in control_pattern.finditer(text) if control_pattern else ():
            tokens += self._encode_plain(text[start : match.start()])
            tokens.append(self._control_tokens[match.group()])
            start = match.end()
        return tokens + self._encode_plain(text[start:])

    def _encode_plain(self, text: str) -> list[int]:
        # Unlike `encode`, this lets other threads run.
        [encoding] = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)
        return list(encoding.ids)


def _read_pieces(
    model: llama_cpp.llama_model_p, control_ids: Collection[int]
) -> tuple[dict[str, int], list[str]]:
    """Ids by BERT's spelling, and the tokens that were added to the trained vocabulary."""
    vocabulary = llama_cpp.llama_model_get_vocab(model)
    assert vocabulary
    pieces, added = {}, []
    for token in range(llama_cpp.llama_vocab_n_tokens(vocabulary)):
        if token in control_ids:
            continue
        text = llama_cpp.llama_vocab_get_text(vocabulary, token).decode(errors="replace")
        word = text.removeprefix(_START) or text
        attributes = llama_cpp.llama_vocab_get_attr(vocabulary, token)
        if attributes & llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED:
            pieces[word] = token
            added.append(word)
        elif not attributes & llama_cpp.LLAMA_TOKEN_ATTR_UNUSED:
            pieces[word if word != text else _CONTINUATION + text] = token
    # llama.cpp has no getter for it, and has the same default.
    pieces[_UNKNOWN] = int(handles.metadata(model, "tokenizer.ggml.unknown_token_id") or 100)
    return pieces, added


def _normalisation(
    model: llama_cpp.llama_model_p, pieces: Collection[str], without_accents: Callable[[str], str]
) -> tuple[bool, bool]:
    """Whether to lower the case, and whether to strip accents.

    Older files do not say. A vocabulary holds only what its training text did, so that shows both.
    """

    def is_common(differs: Callable[[str], bool]) -> bool:
        return sum(map(differs, pieces)) > _STRAY_SHARE * len(pieces)

    lowercase = handles.metadata(model, "tokenizer.ggml.normalizer.lowercase")
    strip_accents = handles.metadata(model, "tokenizer.ggml.normalizer.strip_accents") or lowercase
    if lowercase:
        return lowercase == "true", strip_accents == "true"
    is_cased = is_common(lambda piece: piece != piece.lower() and not piece.endswith("]"))
    if strip_accents:
        return not is_cased, strip_accents == "true"
    has_accents = is_common(lambda piece: not piece.isascii() and piece != without_accents(piece))
    return not is_cased, not (is_cased or has_accents)
