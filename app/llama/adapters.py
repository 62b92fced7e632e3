"""A model's LoRA adapters."""

import ctypes
import os
from collections.abc import Sequence
from typing import Any

import llama_cpp

from app.core.errors import ModelLoadError
from app.core.loading import Adapter
from app.llama import log
from app.llama.loaded_model import LoadedModel


class Adapters:
    """Loads the adapters, and switches the context from one to another."""

    def __init__(self, model: LoadedModel, adapters: Sequence[Adapter]) -> None:
        self._context = model.context
        self._handles = {adapter: _load(model, adapter) for adapter in adapters}
        self._chosen: str | None = None
        if adapters:
            self._apply()

    def use(self, name: str | None) -> None:
        """Apply this adapter and the fixed ones. A change makes llama.cpp plan its graph anew."""
        if name != self._chosen:
            self._chosen = name
            self._apply()

    def _apply(self) -> None:
        active = [each for each in self._handles if each.fixed or each.name == self._chosen]
        array: Any = llama_cpp.llama_adapter_lora_p_ctypes * len(active)
        handles = array(*(self._handles[each] for each in active))
        scales = (ctypes.c_float * len(active))(*(each.scale for each in active))
        llama_cpp.llama_set_adapters_lora(self._context, handles, len(active), scales)


def _load(model: LoadedModel, adapter: Adapter) -> object:
    handle = llama_cpp.llama_adapter_lora_init(model.handle, os.fsencode(adapter.path))
    if not handle:
        raise ModelLoadError(
            f"The adapter {adapter.name} ({adapter.path}) cannot be loaded: {log.last_errors()}"
        )
    return handle
