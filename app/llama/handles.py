"""Opens llama.cpp's models and contexts and asks about them, in real and dry runs alike."""

import ctypes
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

import llama_cpp

from app.core.errors import ModelLoadError, OutOfMemoryError
from app.core.loading import LoadOptions
from app.llama import log
from app.llama.attention import choosing_kv_rows
from app.llama.params import context_params
from app.llama.shortlister import LlamaShortlister

_FIRST_PART = re.compile(r"(.*)-00001-of-(\d{5})\.gguf")


def file_parts(path: str) -> list[str]:
    """Every file of a GGUF, which may be split."""
    match = _FIRST_PART.fullmatch(path)
    if not match:
        return [path]
    stem, count = match.groups()
    return [f"{stem}-{part:05}-of-{count}.gguf" for part in range(1, int(count) + 1)]


def open_model(path: str, params: llama_cpp.llama_model_params) -> llama_cpp.llama_model_p:
    model: llama_cpp.llama_model_p | None
    model = llama_cpp.llama_model_load_from_file(os.fsencode(path), params)
    if not model:
        raise ModelLoadError(f"llama.cpp cannot load {path}: {log.last_errors()}")
    if kind := _unsupported_kind(model):
        name = architecture(model)
        llama_cpp.llama_model_free(model)
        raise ModelLoadError(
            f"{path} is {kind} ({name}), which Corral cannot serve. "
            "Choose a decoder-only or an encoder-only model."
        )
    return model


def open_context(
    model: llama_cpp.llama_model_p,
    options: LoadOptions,
    shortlister: LlamaShortlister | None = None,
    drafts_for: llama_cpp.llama_context_p | None = None,
) -> llama_cpp.llama_context_p:
    """A head may read the cache of the context that it `drafts_for`, which must outlive it."""
    params = context_params(options)
    if drafts_for:
        params.ctx_other = drafts_for
    if shortlister:
        shortlister.attach(params)
    context: llama_cpp.llama_context_p | None
    with choosing_kv_rows(options):
        context = llama_cpp.llama_init_from_model(model, params)
    if not context:
        raise ModelLoadError(
            f"llama.cpp cannot create a context with the model's options: {log.last_errors()}"
        )
    return context


@contextmanager
def allocating() -> Iterator[None]:
    """For a real load. Its dry run has succeeded, so what fails now is an allocation."""
    try:
        yield
    except ModelLoadError as error:
        raise OutOfMemoryError(
            f"{error.message.rstrip('.')}. If memory ran out, lower `context`, `gpu_layers` or "
            "pool.memory_budget."
        ) from None


def metadata(model: llama_cpp.llama_model_p, key: str) -> str:
    """The start of a value, or nothing if the key is absent."""
    value = ctypes.create_string_buffer(256)
    llama_cpp.llama_model_meta_val_str(model, key.encode(), value, len(value))
    return value.value.decode(errors="replace")


def architecture(model: llama_cpp.llama_model_p) -> str:
    return metadata(model, "general.architecture")


def block_count(model: llama_cpp.llama_model_p) -> int:
    """llama.cpp offloads these, and the output as one more layer."""
    return int(llama_cpp.llama_model_n_layer(model) + llama_cpp.llama_model_n_layer_nextn(model))


def has_recurrent_state(model: llama_cpp.llama_model_p) -> bool:
    return bool(llama_cpp.llama_model_is_recurrent(model) or llama_cpp.llama_model_is_hybrid(model))


def _unsupported_kind(model: llama_cpp.llama_model_p) -> str | None:
    if llama_cpp.llama_model_has_encoder(model) and llama_cpp.llama_model_has_decoder(model):
        return "an encoder-decoder"
    return "a diffusion model" if llama_cpp.llama_model_is_diffusion(model) else None
