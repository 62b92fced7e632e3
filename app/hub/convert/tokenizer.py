"""tokenizer.json to llama.cpp's vocabulary.

llama.cpp does not run a tokenizer's pipeline: it has built-in ones, chosen by name. A pipeline that
differs from the built-in one gives wrong ids with no error, so only exact matches are accepted.
"""

from collections.abc import Callable

import gguf

from app.core.loading import ModelFiles
from app.hub.configs import GENERATION, read_defaults
from app.hub.convert.checkpoint import (
    Checkpoint,
    Json,
    NeedsUpstreamError,
    UnverifiedError,
    require,
)

_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# By llama.cpp's name: the splitting steps, and whether a whole known word skips the merges.
_PIPELINES: dict[str, tuple[list[Json], bool]] = {
    "gpt-2": ([_BYTES], False),
    "smollm": ([{"type": "Digits", "individual_digits": True}, _BYTES], False),
    "llama-bpe": (
        [
            {
                "type": "Split",
                "pattern": {"Regex": _LLAMA3_WORDS},
                "behavior": "Isolated",
                "invert": False,
            },
            _BYTES | {"use_regex": False},
        ],
        True,
    ),
}


class BytePairs:
    """A byte-level BPE vocabulary whose pipeline llama.cpp has built in."""

    def __init__(self, checkpoint: Checkpoint, size: int) -> None:
        self._checkpoint = checkpoint
        if not (checkpoint.folder / "tokenizer.json").exists():
            raise NeedsUpstreamError("a tokenizer in another format than tokenizer.json")
        tokenizer = checkpoint.read("tokenizer.json")
        self._pipeline = _pipeline_name(tokenizer)
        self._tokens = _Tokens(tokenizer, size, spell=str)
        self._ids = range(size)

    def describe(self, writer: gguf.GGUFWriter) -> None:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(self._pipeline)
        self._tokens.describe(writer)
        special = gguf.SpecialVocab(self._checkpoint.folder, load_merges=True)
        # Without this key, llama.cpp would use its default for the pipeline, and not this
        # tokenizer's.
        special.add_special_token.setdefault("bos", False)
        special.add_to_gguf(writer, quiet=True)

        # A mistake in the file stops no conversion. Loading the model warns of it.
        config = str(self._checkpoint.folder / GENERATION)
        ends = read_defaults(ModelFiles("", configs=(config,))).end_ids
        eos = special.special_token_ids.get("eos")
        others = [end for end in ends if end != eos] if all(e in self._ids for e in ends) else []
        for add, end in zip(
            (writer.add_eot_token_id, writer.add_eom_token_id), others, strict=False
        ):
            add(end)


class WordPieces:
    """BERT's WordPiece vocabulary, spelled as llama.cpp expects."""

    def __init__(self, checkpoint: Checkpoint, size: int) -> None:
        self._checkpoint = checkpoint
        tokenizer = checkpoint.read("tokenizer.json")
        self._normalizer = tokenizer.get("normalizer") or {}
        steps = (tokenizer["model"], self._normalizer, tokenizer.get("pre_tokenizer") or {})
        model, *others = (step.get("type") for step in steps)
        # Older files leave the model's type out.
        if model not in ("WordPiece", None) or others != ["BertNormalizer", "BertPreTokenizer"]:
            raise UnverifiedError("a tokenizer other than BERT's WordPiece")
        require(tokenizer["model"], "continuing_subword_prefix", ["##"])
        require(self._normalizer, "clean_text", [True])
        require(self._normalizer, "handle_chinese_chars", [True])
        # BERT marks the pieces that continue a word; llama.cpp marks those that start one.
        self._tokens = _Tokens(
            tokenizer, size, spell=lambda piece: piece[2:] if piece[:2] == "##" else f"▁{piece}"
        )

    def describe(self, writer: gguf.GGUFWriter) -> None:
        writer.add_tokenizer_model("bert")
        self._tokens.describe(writer)
        lowercase, strip_accents = self._normalizer["lowercase"], self._normalizer["strip_accents"]
        writer.add_bool("tokenizer.ggml.normalizer.lowercase", lowercase)
        writer.add_bool(
            "tokenizer.ggml.normalizer.strip_accents",
            lowercase if strip_accents is None else strip_accents,
        )
        gguf.SpecialVocab(self._checkpoint.folder).add_to_gguf(writer, quiet=True)


class _Tokens:
    """One token for each row of the embedding table, which may be padded past the vocabulary."""

    def __init__(self, tokenizer: Json, size: int, spell: Callable[[str], str]) -> None:
        by_id = {
            index: (spell(text), gguf.TokenType.NORMAL)
            for text, index in tokenizer["model"]["vocab"].items()
        }
        for added in tokenizer.get("added_tokens", []):
            kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
            by_id[added["id"]] = (added["content"], kind)
        if max(by_id) >= size:
            raise UnverifiedError(f"a tokenizer with more tokens than the model's {size}")
        self._tokens = [by_id.get(i, (f"[PAD{i}]", gguf.TokenType.UNUSED)) for i in range(size)]

    def describe(self, writer: gguf.GGUFWriter) -> None:
        writer.add_token_list([text for text, _ in self._tokens])
        writer.add_token_types([kind for _, kind in self._tokens])


def _pipeline_name(tokenizer: Json) -> str:
    model, splitter = tokenizer["model"], tokenizer.get("pre_tokenizer") or {}
    steps = [_essentials(step) for step in splitter.get("pretokenizers", [splitter])]
    extras = ("byte_fallback", "dropout", "continuing_subword_prefix", "end_of_word_suffix")
    plain = not tokenizer.get("normalizer") and not any(model.get(key) for key in extras)
    for name, pipeline in _PIPELINES.items():
        if plain and "merges" in model and pipeline == (steps, model.get("ignore_merges", False)):
            return name
    raise NeedsUpstreamError(
        "a tokenizer other than the byte-level BPE of GPT-2, SmolLM or Llama 3"
    )


def _essentials(step: Json) -> Json:
    if step.get("type") != "ByteLevel":
        return step
    return {key: step.get(key, True) for key in _BYTES}
