"""A vocabulary for each template, as a GGUF with no weights that the real llama.cpp loads."""

import json
import re
import struct
import tempfile
import weakref
from functools import cache, lru_cache
from pathlib import Path

import gguf
import llama_cpp
from gguf import GGUFValueType as _Type
from huggingface_hub import hf_hub_download

from app.bench.random_vocabulary import byte_symbols
from app.llama import library
from app.llama.vocabulary import LlamaVocabulary
from tests.llama_source import SOURCE

# The tokens with which models end a turn. A template's is the first here that it spells.
END_TOKENS = (
    "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>",
    "<|im_end|>", "<|ifm|im_end|>", "<end_of_turn>", "<turn|>", "<|END_OF_TURN_TOKEN|>", "[e~[",
    "<\uff5cend▁of▁sentence\uff5c>", "<|end_of_text|>", "<|end_of_msg|>", "<|role_end|>",
    "<|content_model_end_sampling|>", "<seed:eos>", "<end_of_sentence>", "<SPECIAL_12>", "<sep>",
    "</assistant>", "<|assistant_end|>", "<|end|>", "</s>",
)  # fmt: skip

# What looks like a token in a template. Converters class the second kind as ordinary text.
_CONTROL = re.compile(r'<\uff5c[\w▁:]+\uff5c>|<\|[\w":|]+\|>|\[/?[A-Z_]{4,}\]')
_TAGS = re.compile(
    r"\uff5cDSML\uff5c|\]<\]minimax\[>\[|<\|\w+>|<\w+\|>"
    r"|</?(?:\w+[:|])?(?:think\w*|tool_calls?|tool_sep|arg_key|arg_value)(?::\w+)?>"
)
# Tokens that a template builds from parts or leaves to the model, by a part of its name.
_UNSPELT = {
    "Hy3": "<think:opensource> </think:opensource> <tool_calls:opensource> "
    "</tool_calls:opensource> <tool_call:opensource> </tool_call:opensource> "
    "<tool_sep:opensource> <arg_key:opensource> </arg_key:opensource> <arg_value:opensource> "
    "</arg_value:opensource> <\uff5chy_eos:opensource\uff5c>",
    "LFM2": "<|tool_call_start|> <|tool_call_end|>",
    "gpt-oss": "<|constrain|>",
    "Solar": "<|flush|>",
    "Llama-3": "<|python_tag|> <|eom_id|>",
    "Qwen": "<think> </think> <tool_call> </tool_call>",
    "SmolLM3": "<think> </think> <tool_call> </tool_call>",
}
# Markers that no format uses. Real vocabularies have some, and a grammar must cope with them.
SPARE_MARKERS = ("<spare_1>", "<spare_2>")

# llama.cpp's real vocabularies, by a part of a template's name, with the type of their spare ids.
_REAL = {
    "Qwen3.5": "qwen35", "Qwen": "qwen2", "MiMo": "qwen2", "gemma-4": "gemma-4",
    "Hermes": "llama-bpe", "Llama": "llama-bpe", "functionary": "llama-bpe",
    "command-r": "command-r", "Phi-3": "phi-3",
}  # fmt: skip
_UNUSED = re.compile(r"\[PAD\d+\]|<\|reserved_special_token_\d+\|>|<\|EXTRA_\d+_TOKEN\|>")
# These have a vocabulary and a template on the Hub, with llama.cpp's name for the pre-tokenizer.
HUB_MODELS = {"ibm-granite/granite-4.0-350m": "dbrx", "HuggingFaceTB/SmolLM3-3B": "smaug-bpe"}


def special_tokens(name, source):
    """The control tokens and the tags that a template's model has."""
    text = " ".join([source, *(tokens for part, tokens in _UNSPELT.items() if part in name)])
    ends = [token for token in END_TOKENS if token in text]
    control = list(dict.fromkeys([*ends, *_CONTROL.findall(text)]))
    return control, sorted(set(_TAGS.findall(text)).difference(control))


def real_name(name):
    return next((file for part, file in _REAL.items() if part in name), None)


@lru_cache(maxsize=4)
def real(file, tokens):
    """These files predate their families' newer tokens, so unused ids are renamed to them."""
    path = SOURCE / "models" / f"ggml-vocab-{file}.gguf"
    shipped = _shipped(path)
    known = shipped.control_tokens | shipped.marker_tokens
    missing = [token for token in tokens if token not in known]
    if not missing:
        return shipped
    data = path.read_bytes()
    for unused, token in zip(filter(_UNUSED.fullmatch, known), missing, strict=False):
        data = data.replace(_string(unused), _string(token))
    return _load_bytes(data)


def stand_in(name, source, *, has_tags):
    """Qwen's commonest tokens and all its punctuation, which spans a grammar's boundaries."""
    control, tags = special_tokens(name, source)
    words, merges = _common_tokens()
    # The first is EOS, which serves a template that never spells its end token.
    ends = [t for t in control if t in END_TOKENS or "eos" in t]
    control = list(dict.fromkeys([*(ends if "eos_token" not in source else ()), "</s>", *control]))
    control = list(dict.fromkeys([*ends[:1], *control, "<s>"]))
    markers = [*(tags if has_tags else ()), *SPARE_MARKERS]
    return _write([*words, *control, *markers], merges, control, markers, control[0], "qwen2")


@cache
def from_hub(repository):
    """The vocabulary and the template."""

    def read(name):
        return Path(hf_hub_download(repository, name)).read_text(encoding="utf-8")

    tokenizer = json.loads(read("tokenizer.json"))
    added = {each["content"]: each for each in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | {text: each["id"] for text, each in added.items()}
    merges = [m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]]
    control = [text for text, each in added.items() if each["special"] or text.startswith("<|")]
    markers = added.keys() - control
    eos = json.loads(read("tokenizer_config.json"))["eos_token"]
    vocabulary = _write(
        sorted(ids, key=ids.get), merges, control, markers, eos, HUB_MODELS[repository]
    )
    return vocabulary, read("chat_template.jinja")


@cache
def _common_tokens():
    # gguf's reader would take seconds over the whole file.
    data = (SOURCE / "models" / "ggml-vocab-qwen2.gguf").read_bytes()
    at = data.index(key := _string("tokenizer.ggml.merges")) + len(key)
    _, _, count = struct.unpack_from("<IIQ", data, at)
    at, merges = at + 16, []
    for rank in range(count):
        (size,) = struct.unpack_from("<Q", data, at)
        merge, at = data[at + 8 : at + 8 + size].decode(), at + 8 + size
        if rank < 2000 or re.fullmatch(r"[ !-/:-@\[-`{-~ĠĊ]{1,6}", merge):
            merges.append(merge)
    return [*byte_symbols(), *dict.fromkeys(merge.replace(" ", "") for merge in merges)], merges


def _write(tokens, merges, control, markers, eos, pre_tokenizer):
    kinds = dict.fromkeys(control, gguf.TokenType.CONTROL)
    kinds |= dict.fromkeys(markers, gguf.TokenType.USER_DEFINED)
    types = [kinds.get(token, gguf.TokenType.NORMAL) for token in tokens]
    bos = tokens.index("<s>" if "<s>" in kinds else eos)
    # gguf's writer takes several times as long over these lists as llama.cpp takes to load them.
    values = {
        "general.architecture": _text("llama"),
        "tokenizer.ggml.model": _text("gpt2"),
        "tokenizer.ggml.pre": _text(pre_tokenizer),
        "tokenizer.ggml.tokens": _texts(tokens),
        "tokenizer.ggml.merges": _texts(merges),
        "tokenizer.ggml.token_type": struct.pack(
            f"<IIQ{len(types)}i", _Type.ARRAY, _Type.INT32, len(types), *types
        ),
        "tokenizer.ggml.bos_token_id": struct.pack("<II", _Type.UINT32, bos),
        "tokenizer.ggml.eos_token_id": struct.pack("<II", _Type.UINT32, tokens.index(eos)),
    }
    header = struct.pack("<IIQQ", gguf.GGUF_MAGIC, gguf.GGUF_VERSION, 0, len(values))
    return _load_bytes(header + b"".join(_string(key) + value for key, value in values.items()))


def _text(text):
    return struct.pack("<I", _Type.STRING) + _string(text)


def _texts(texts):
    header = struct.pack("<IIQ", _Type.ARRAY, _Type.STRING, len(texts))
    return header + b"".join(map(_string, texts))


def _string(text):
    return struct.pack("<Q", len(text.encode())) + text.encode()


@cache
def _shipped(path):
    return _load(str(path))


def _load_bytes(data):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(data)
        return _load(file.name)


def _load(path):
    library.start()
    params = llama_cpp.llama_model_default_params()
    params.vocab_only = True
    model = llama_cpp.llama_model_load_from_file(path.encode(), params)
    assert model, f"llama.cpp cannot load {path}"
    vocabulary = LlamaVocabulary(model)
    weakref.finalize(vocabulary, llama_cpp.llama_model_free, model)
    return vocabulary
