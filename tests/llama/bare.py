"""A model loaded in this process with nothing but `app.llama.params` in between."""

import os
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import llama_cpp
import numpy as np

from app.llama import library, log, memory
from app.llama.params import context_params, model_params


@dataclass
class Bare:
    model: Any
    context: Any
    log: str
    options: Any

    def memory(self):
        return memory.breakdown(self.context, self.options)

    def bytes(self, kind, device="CPU"):
        uses = self.memory()
        return sum(use.bytes for use in uses if (use.device, use.kind) == (device, kind))

    def decode(self, count=48):
        tokens = (llama_cpp.llama_token * count)(*(40 + i * 7 % 80 for i in range(count)))
        assert (
            llama_cpp.llama_decode(self.context, llama_cpp.llama_batch_get_one(tokens, count)) == 0
        )

    def logits(self):
        self.decode()
        return np.array(llama_cpp.llama_get_logits_ith(self.context, -1)[:256])


@contextmanager
def load_bare(path, options):
    library.start(options.rpc_servers)
    lines = []

    @llama_cpp.llama_log_callback
    def listen(level, text, _):
        lines.append(text.decode(errors="replace"))
        log._record(level, text, None)

    llama_cpp.llama_log_set(listen, None)
    params = model_params(options)
    model = llama_cpp.llama_model_load_from_file(os.fsencode(path), params)
    context = model and llama_cpp.llama_init_from_model(model, context_params(options))
    log.capture()
    try:
        assert context, "".join(lines)
        yield Bare(model, context, "".join(lines), options)
    finally:
        llama_cpp.llama_free(context)
        llama_cpp.llama_model_free(model)
