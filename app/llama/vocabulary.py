"""A model's tokenizer."""

import ctypes
import re
import threading
from collections.abc import Iterator
from functools import cached_property, lru_cache
from itertools import pairwise

import llama_cpp
import numpy as np
from llguidance import LLTokenizer

from app.core.errors import InvalidRequestError
from app.core.loading import VocabularyInfo
from app.core.text import any_of
from app.llama.added_tokens import AddedTokens
from app.llama.wordpiece import LONGEST_WORD, WordPiece

_CONTROL = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
# llama.cpp demotes some control tokens, such as gpt-oss's <|start|>, so as to print them.
_TURN_MARKUP = re.compile(r"<\|.+\|>")
# Other added tokens, such as Gemma's runs of spaces, are ordinary text.
_MARKER = re.compile(r"<.+>|\[.+\]")
# Several pre-tokenizers use std::regex, which overflows the stack on a very long match. A match
# may mix white space with punctuation, but it ends where white space meets a letter or a digit.
_LONGEST_RUN = 2048
_UP_TO_LAST_WORD_EDGE = re.compile(r".*(?:[^\W_](?=[ \t\r\n])|[ \t\r\n](?=[^\W_]))", re.DOTALL)
_LITERALS_KEPT, _LONGEST_LITERAL_KEPT = 1024, 128
# The signature of `llama_tokenize`.
_INT, _POINTER, _BOOL = ctypes.c_int32, ctypes.c_void_p, ctypes.c_bool
_TOKENIZE = ctypes.CFUNCTYPE(_INT, _POINTER, _POINTER, _INT, _POINTER, _INT, _BOOL, _BOOL)


class LlamaVocabulary:
    """The engine's `Vocabulary`, which also turns text into tokens and back."""

    def __init__(self, model: llama_cpp.llama_model_p) -> None:
        handle = llama_cpp.llama_model_get_vocab(model)
        assert handle
        self.handle = handle
        self.size = llama_cpp.llama_vocab_n_tokens(handle)
        kind = llama_cpp.llama_vocab_type(handle)
        self.is_wordpiece = kind == llama_cpp.LLAMA_VOCAB_TYPE_WPM
        self._is_bpe = kind == llama_cpp.LLAMA_VOCAB_TYPE_BPE
        self._pieces: dict[int, bytes] = {}
        self._grammar_tokenizer: LLTokenizer | str | None = None
        self._grammar_lock = threading.Lock()
        # A grammar asks for the same few literals at every step.
        self._encode_literal = lru_cache(_LITERALS_KEPT)(self.encode)
        self._grammar_callback = _TOKENIZE(self._tokenize_for_grammar)

        self.control_tokens: dict[str, int] = {}
        self.marker_tokens: dict[str, int] = {}
        self._always_parsed: list[str] = []
        added = self._added_ids = self._find_added_tokens()
        self.special_ids = frozenset([*self.control_tokens.values(), *self.marker_tokens.values()])
        self._wordpiece = WordPiece(model, self.control_tokens) if self.is_wordpiece else None
        self.eos_id = _optional(llama_cpp.llama_vocab_eos(handle))
        self.bos_id = _optional(llama_cpp.llama_vocab_bos(handle))
        self.separator_id = _optional(llama_cpp.llama_vocab_sep(handle))
        self.newline_id = _optional(llama_cpp.llama_vocab_nl(handle))
        ends = added if self.eos_id is None else [*added, self.eos_id]
        self.end_ids = frozenset(t for t in ends if llama_cpp.llama_vocab_is_eog(handle, t))
        count = ctypes.c_int32()
        suppressed = llama_cpp.llama_vocab_get_suppress_tokens(handle, ctypes.byref(count))
        self.suppressed_ids: tuple[int, ...] = tuple(
            suppressed[: count.value] if suppressed else ()
        )

        # What the vocabulary wants before and after a text.
        wrapping = self._tokenize("", add_special=True, parse_special=False)
        has_opening = wrapping[:1] == [self.bos_id] and (
            self.is_wordpiece or llama_cpp.llama_vocab_get_add_bos(handle)
        )
        self.opening, self.closing = wrapping[:has_opening], wrapping[has_opening:]
        self.pairs_need_separator = llama_cpp.llama_vocab_get_add_sep(handle)
        infill = (
            llama_cpp.llama_vocab_fim_pre(handle),
            llama_cpp.llama_vocab_fim_suf(handle),
            llama_cpp.llama_vocab_fim_mid(handle),
        )
        self.infill_ids = infill if min(infill) >= 0 else None
        self.repository_id = _optional(llama_cpp.llama_vocab_fim_rep(handle))
        self.file_separator_id = _optional(llama_cpp.llama_vocab_fim_sep(handle))

    def info(self) -> VocabularyInfo:
        def text(token: int | None) -> str | None:
            return None if token is None else self.piece(token).decode(errors="replace")

        return VocabularyInfo(
            size=self.size,
            bos=text(self.bos_id),
            eos=text(self.eos_id),
            pad=text(_optional(llama_cpp.llama_vocab_pad(self.handle))),
            control_tokens=self.control_tokens,
            marker_tokens=self.marker_tokens,
            end_tokens=tuple(text(token) or "" for token in sorted(self.end_ids)),
        )

    @cached_property
    def longest_token(self) -> int:
        """No token stands for more characters than this."""
        longest = max(len(self._read_piece(token)) for token in range(self.size))
        return max(longest, LONGEST_WORD) if self.is_wordpiece else longest

    def piece(self, token: int) -> bytes:
        try:
            return self._pieces[token]
        except KeyError:
            piece = self._pieces[token] = self._read_piece(token) if token >= 0 else b""
            return piece

    def encode(self, text: str, *, parse_control: bool) -> list[int]:
        if self._wordpiece:
            return self._wordpiece.encode(text, self.control_pattern if parse_control else None)
        cuts = [0, *self._long_run_cuts(text), len(text)]
        if len(text) > _LONGEST_RUN:
            cuts += (self._all_added if parse_control else self._user_defined).cuts(text)
        if not parse_control:
            # llama.cpp would read these whatever it is told, but not across two calls.
            for spelling in self._always_parsed:
                cuts += (match.start() + 1 for match in re.finditer(re.escape(spelling), text))
        tokens: list[int] = []
        for start, end in pairwise(sorted(cuts)):
            tokens += self._tokenize(text[start:end], parse_special=parse_control)
        return tokens

    def encode_fragment(self, text: str) -> list[int]:
        tokens = self.encode(text, parse_control=True)
        if b"".join(map(self.piece, tokens)) == text.encode():
            return tokens
        # SentencePiece puts a space before any text that it is given.
        return self.grammar_tokenizer().tokenize_str(text)

    def decode(self, tokens: list[int]) -> str:
        array = (llama_cpp.llama_token * len(tokens))(*tokens)
        buffer = ctypes.create_string_buffer(sum(len(self.piece(t)) + 1 for t in tokens) + 1)
        length = llama_cpp.llama_detokenize(
            self.handle, array, len(tokens), buffer, len(buffer), False, True
        )
        return buffer.raw[:length].decode(errors="replace")

    def strips_space(self, token: int) -> tuple[bool, bool]:
        """Whether the token swallows the white space before it, and after it."""
        attributes = llama_cpp.llama_vocab_get_attr(self.handle, token)
        return (
            bool(attributes & llama_cpp.LLAMA_TOKEN_ATTR_LSTRIP),
            bool(attributes & llama_cpp.LLAMA_TOKEN_ATTR_RSTRIP),
        )

    @cached_property
    def control_pattern(self) -> re.Pattern[str]:
        return re.compile(any_of(self.control_tokens))

    @cached_property
    def _all_added(self) -> AddedTokens:
        return self._added_tokens(_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED)

    @cached_property
    def _user_defined(self) -> AddedTokens:
        """The added tokens that llama.cpp reads even in plain text."""
        return self._added_tokens(llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED)

    def _added_tokens(self, kinds: int) -> AddedTokens:
        handle = self.handle
        ids = (t for t in self._added_ids if llama_cpp.llama_vocab_get_attr(handle, t) & kinds)
        texts = {t: llama_cpp.llama_vocab_get_text(handle, t).decode(errors="replace") for t in ids}
        return AddedTokens({text: self.strips_space(t)[0] for t, text in texts.items() if text})

    def grammar_tokenizer(self) -> LLTokenizer:
        with self._grammar_lock:
            if self._grammar_tokenizer is None:
                self._grammar_tokenizer = self._build_grammar_tokenizer()
        if isinstance(self._grammar_tokenizer, str):
            raise InvalidRequestError(
                "This model's vocabulary cannot be held to a grammar, which output constraints and "
                f"tools need ({self._grammar_tokenizer}). Leave them out, or use another model.",
                param="model",
            )
        return self._grammar_tokenizer

    def _build_grammar_tokenizer(self) -> LLTokenizer | str:
        """The tokenizer, or why there can be none."""
        # llguidance's own helper would disagree with `special_ids` about what is special.
        pieces = [
            b"\xff" * (token in self.special_ids) + self._read_piece(token)
            for token in range(self.size)
        ]
        try:
            tokenizer: LLTokenizer = LLTokenizer.from_llamacpp(  # type: ignore[attr-defined]
                tokens=pieces,
                vocab_ptr=self.handle,
                tokenize_fptr=ctypes.cast(self._grammar_callback, _POINTER).value,
                eos_token=sorted(self.end_ids),
                slices=None,
            )
        # A Rust panic, as a token of a kilobyte causes, is no `Exception`.
        except BaseException as error:
            return str(error)
        return tokenizer

    def _find_added_tokens(self) -> list[int]:
        attributes_of, handle = llama_cpp.llama_vocab_get_attr, self.handle
        attributes = np.array([attributes_of(handle, token) for token in range(self.size)])
        mask = _CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED
        added: list[int] = np.flatnonzero(attributes & mask).tolist()
        for token in added:
            text = self.piece(token).decode(errors="replace")
            if attributes[token] & _CONTROL and text:
                self.control_tokens[text] = token
            elif _TURN_MARKUP.fullmatch(text):
                self.control_tokens[text] = token
                self._always_parsed.append(text)
            elif _MARKER.fullmatch(text):
                self.marker_tokens[text] = token
        return added

    def _tokenize_for_grammar(
        self, _: int, data: int, length: int, out: int, room: int, __: bool, parse_special: bool
    ) -> int:
        """Stands in for `llama_tokenize`, which a grammar could feed a run of any length."""
        text = ctypes.string_at(data, length).decode(errors="replace")
        encode = self._encode_literal if length <= _LONGEST_LITERAL_KEPT else self.encode
        tokens = np.array(encode(text, parse_control=parse_special), np.int32)
        if len(tokens) > room:
            return -len(tokens)
        ctypes.memmove(out, tokens.ctypes.data, tokens.nbytes)
        return len(tokens)

    def _long_run_cuts(self, text: str) -> Iterator[int]:
        start = 0
        while self._is_bpe and len(text) - start > _LONGEST_RUN:
            if words := _UP_TO_LAST_WORD_EDGE.match(text, start, start + _LONGEST_RUN):
                start = words.end()
            else:
                start = self._outside_control_token(text, start + _LONGEST_RUN)
                yield start

    def _outside_control_token(self, text: str, cut: int) -> int:
        reach = max(map(len, self.control_tokens), default=0)
        for match in self.control_pattern.finditer(text, max(0, cut - reach), cut + reach):
            if match.start() < cut < match.end():
                return match.start()
        return cut

    def _read_piece(self, token: int, room: int = 64) -> bytes:
        buffer = ctypes.create_string_buffer(room)
        length = llama_cpp.llama_token_to_piece(self.handle, token, buffer, room, 0, True)
        return buffer.raw[:length] if length >= 0 else self._read_piece(token, -length)

    def _tokenize(self, text: str, *, parse_special: bool, add_special: bool = False) -> list[int]:
        data = text.encode()
        room = len(data) + 8
        while True:
            tokens = (llama_cpp.llama_token * room)()
            count = llama_cpp.llama_tokenize(
                self.handle, data, len(data), tokens, room, add_special, parse_special
            )
            if count >= 0:
                return tokens[:count]
            room = -count


def _optional(token: int) -> int | None:
    return token if token >= 0 else None
