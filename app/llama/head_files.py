"""Which multi-token-prediction (MTP) heads can be run, and whether one suits a model."""

from collections.abc import Collection

import llama_cpp

from app.core.errors import ModelLoadError
from app.llama import handles

# Other architectures' files may hold a head too, but llama.cpp has no graph for it, or the head
# needs another kind of cache or a block of its own for each drafted token.
ARCHITECTURES = frozenset({
    "bailingmoe3", "cohere2moe", "deepseek2", "deepseek32", "glm-dsa", "glm4moe", "hy_v3",
    "nemotron_h_moe", "qwen35", "qwen35moe", "qwen3next", "qwen4exp", "xing4_0",
})  # fmt: skip
# Gemma 4's head is an architecture of its own, and is always in a side file.
ASSISTANT = "gemma4-assistant"
_ASSISTANT_TENSOR = "nextn.pre_projection.weight"
# An assistant reads the model's cache, so these must agree.
_CACHE_KEYS = ("key_length", "key_length_swa", "sliding_window")
# These keep only the rows that have logits, whatever llama.cpp is asked for.
CROPPED_STATES = frozenset({"qwen3next"})
# A wrong rollback would change the output, so only those with a tested kind of state are listed.
ROLLS_BACK = frozenset({"qwen35", "qwen35moe", "qwen4exp"})
_TOKEN_STRIDE = 97


def has_head(model: llama_cpp.llama_model_p, tensors: Collection[str]) -> bool:
    """Many files declare a head whose tensors were left out."""
    first = f"blk.{llama_cpp.llama_model_n_layer(model)}.nextn.eh_proj.weight"
    return first in tensors and handles.architecture(model) in ARCHITECTURES


def is_only_a_head(tensors: Collection[str]) -> bool:
    has_layers = any(name.startswith("blk.0.") for name in tensors)
    is_extra_layer = not has_layers and any(".nextn." in name for name in tensors)
    return is_extra_layer or _ASSISTANT_TENSOR in tensors


def check_match(
    model: llama_cpp.llama_model_p, head: llama_cpp.llama_model_p, tensors: Collection[str]
) -> None:
    """Raise unless `head`, a side file with these tensors, can draft for `model`."""
    if (architecture := handles.architecture(head)) not in (*ARCHITECTURES, ASSISTANT):
        raise ModelLoadError(f"Corral cannot run a head of the architecture {architecture}.")
    is_assistant = architecture == ASSISTANT
    ours, theirs = _shape(model, is_assistant), _shape(head, is_assistant)
    for fact, value in theirs.items():
        if value != ours[fact]:
            raise ModelLoadError(f"Its {fact} is {value}, and the model's is {ours[fact]}.")
    if _token_sample(head) != _token_sample(model):
        raise ModelLoadError("Its vocabulary has other tokens than the model's.")
    if not (is_assistant or has_head(head, tensors)):
        raise ModelLoadError("It holds no head's tensors.")


def _shape(model: llama_cpp.llama_model_p, shares_cache: bool) -> dict[str, object]:
    name = handles.architecture(model)
    cache = {key: handles.metadata(model, f"{name}.attention.{key}") for key in _CACHE_KEYS}
    return {
        "architecture": name.removesuffix("-assistant"),
        "width": llama_cpp.llama_model_n_embd_out(model),
        **(cache if shares_cache else {"number of layers": llama_cpp.llama_model_n_layer(model)}),
        "vocabulary size": llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model)),
    }


def _token_sample(model: llama_cpp.llama_model_p) -> list[bytes]:
    vocabulary = llama_cpp.llama_model_get_vocab(model)
    tokens = range(0, llama_cpp.llama_vocab_n_tokens(vocabulary), _TOKEN_STRIDE)
    return [llama_cpp.llama_vocab_get_text(vocabulary, token) for token in tokens]
