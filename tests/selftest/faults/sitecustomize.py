"""On PYTHONPATH, this puts faults into a real server and its workers.

The file that FAULT_FILE names says which one is active, and may change while they run.
"""

import os
import sys
from collections import Counter
from pathlib import Path


def fault():
    return Path(os.environ["FAULT_FILE"]).read_text()


def around(owner, name):
    """The decorated function replaces `owner.name`, and gets the original as its first argument."""
    original = getattr(owner, name)

    def install(replacement):
        setattr(owner, name, lambda *given, **named: replacement(original, *given, **named))

    return install


def break_logits():
    import numpy as np

    from app.llama.runner import LlamaRunner

    @around(LlamaRunner, "__init__")
    def _(original, runner, model, *rest):
        original(runner, model, *rest)
        runner.on_gpu = bool(model.options.devices)

    @around(LlamaRunner, "launch")
    def _(original, runner, entries):
        runner.entries = entries
        original(runner, entries)

    @around(LlamaRunner, "collect")
    def _(original, runner):
        logits, entries, active = original(runner), runner.entries, fault()
        if active == "large batches swap two rows" and len(entries) > 8 and len(logits) > 1:
            logits[[0, 1]] = logits[[1, 0]]
        phase = "prefill" if len(entries[0].tokens) > 1 else "decode"
        if runner.on_gpu and active == f"{phase} is scaled wrongly":
            logits *= 1.25
        if runner.on_gpu and active == f"{phase} gives a NaN":
            logits[:, -1] = np.nan
        if active == "a shared step crashes" and len(entries) > 1:
            os._exit(1)
        return logits


def break_cache():
    import llama_cpp

    from app.engine.kv.cache import KVCache
    from app.llama.runner import LlamaRunner
    from app.worker.spill import DiskStore

    @around(LlamaRunner, "share")
    def _(original, runner, source, target, position):
        original(runner, source, target, position)
        if fault() == "sharing loses a cell":
            llama_cpp.llama_memory_seq_rm(runner._memory, target, 10, 11)

    @around(LlamaRunner, "restore")
    def _(original, runner, slot, state):
        restored = original(runner, slot, state)
        if fault() == "restoring loses a cell":
            llama_cpp.llama_memory_seq_rm(runner._memory, slot, 100, 101)
        return restored

    @around(KVCache, "best_match")
    def _(original, *given):
        return (None, 0) if fault() == "nothing is shared" else original(*given)

    @around(DiskStore, "put")
    def _(original, *given, **named):
        if fault() != "nothing is spilled":
            original(*given, **named)


def break_reuse():
    from dataclasses import replace

    import llama_cpp
    import numpy as np

    from app.llama.loaded_model import LoadedModel
    from app.llama.runner import LlamaRunner
    from app.llama.windows import Windows

    several = "a window takes several micro-batches"

    @around(LoadedModel, "_read_context")
    def _(original, model):
        original(model)
        if fault() == several:
            batch = llama_cpp.llama_n_batch(model.context)
            model.capacity = replace(model.capacity, batch_tokens=batch)

    @around(Windows, "make_room")
    def _(original, windows, cells):
        return original(windows, min(cells, 512) if fault() == several else cells)

    @around(LlamaRunner, "save_partial")
    def _(original, runner, slot):
        state = original(runner, slot)
        if fault() == "a checkpoint is the wrong one":
            # Its last bytes are the recurrent state, which now is that of the first checkpoint.
            first = vars(runner).setdefault("first_checkpoint", bytes(state))
            np.asarray(state)[-(2**17) :] = np.frombuffer(first, np.uint8)[-(2**17) :]
        return state


def break_scheduling():
    from app.engine.scheduling.shares import AdapterRotation

    @around(AdapterRotation, "eligible")
    def _(original, turns, running):
        return running[:1] if fault() == "nothing is batched" else original(turns, running)


def break_loading():
    import llama_cpp

    @around(llama_cpp, "llama_init_from_model")
    def _(original, model, parameters):
        if fault() == "loading crashes":
            sys.exit(f"No kernel image in {Path.home()}/lib")
        if fault() == "the cache is larger than projected":
            parameters.n_ctx += parameters.n_ctx // 4
        return original(model, parameters)


def break_gauge():
    from msgspec.structs import replace

    from app.metrics import families

    last, leaked = Counter(), Counter()

    @around(families, "gpu_gauges")
    def _(original, readings):
        for gpu in readings:
            leaked[gpu.name] += max(0, last[gpu.name] - gpu.used)
            last[gpu.name] = gpu.used
        broken = {
            "there is no gauge": [],
            "the gauge is stuck": [replace(gpu, used=2**30) for gpu in readings],
            "the driver is greedy": [replace(gpu, used=100 * gpu.used) for gpu in readings],
            "memory leaks": [replace(gpu, used=gpu.used + leaked[gpu.name]) for gpu in readings],
        }
        return original(broken.get(fault(), readings))


if "app.worker" in sys.orig_argv:
    break_logits()
    break_cache()
    break_reuse()
    break_scheduling()
    break_loading()
elif "serve" in sys.orig_argv:
    break_gauge()
