"""The vocabulary of a random model: bytes, special tokens and words, or another model's."""

import itertools
import string
from collections.abc import Mapping, Sequence
from pathlib import Path

import gguf

from app.bench.texts import words

CONTROL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def add_bpe(
    writer: gguf.GGUFWriter,
    special: Mapping[str, gguf.TokenType],
    merged: Sequence[str],
    add_bos: bool = False,
) -> list[gguf.TokenType]:
    """Write the vocabulary, and return every token's type.

    Each token in `merged` must be an earlier token followed by one more byte.
    """
    tokens = [*byte_symbols(), *special, *merged]
    types = [special.get(token, gguf.TokenType.NORMAL) for token in tokens]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_token_merges([f"{word[:-1]} {word[-1]}" for word in merged])
    writer.add_bos_token_id(tokens.index("<|endoftext|>"))
    writer.add_eos_token_id(tokens.index("<|im_end|>"))
    writer.add_add_bos_token(add_bos)
    return types


def copy_vocabulary(source: Path, writer: gguf.GGUFWriter) -> list[str]:
    """Write another GGUF's vocabulary and chat template, and return its tokens."""
    fields = gguf.GGUFReader(source).fields
    copied = {
        key: field.contents() for key, field in fields.items() if key.startswith("tokenizer.")
    }
    for key, value in copied.items():
        writer.add_key_value(key, value, *fields[key].types)
    tokens: list[str] = copied[gguf.Keys.Tokenizer.LIST]
    return tokens


def word_tokens(count: int) -> list[str]:
    """Make tokens of a space and ASCII letters, so a reply tokenises back to the same tokens.

    The benchmark's own words come first, which keeps its prompts near their nominal lengths.
    """
    space = byte_symbols()[ord(" ")]
    real = (word[:end] for word in words() for end in range(1, len(word) + 1))
    invented = (
        "".join(letters)
        for length in itertools.count(1)
        for letters in itertools.product(string.ascii_lowercase, repeat=length)
    )
    tokens: dict[str, None] = {}
    for word in itertools.chain(real, invented):
        if len(tokens) == count:
            break
        tokens[space + word] = None
    return list(tokens)


def byte_symbols() -> list[str]:
    """The printable character that byte-level BPE writes for each byte."""
    return [symbol for _, symbol in sorted(gguf.bytes_to_unicode().items())]
