"""Corral's plans against llama.cpp's own fit, on the same cards and with the same margin."""

import ctypes
import subprocess
from pathlib import Path

import llama_cpp
import pytest
from msgspec.structs import replace

from app.config.model import ModelSettings
from app.core.devices import HOST, bytes_by_device
from app.llama import library
from app.llama.params import context_params, model_params
from app.llama.projector_size import projector_memory
from tests.cards.machine import CARDS, GIB, machine
from tests.cards.shapes import SHAPES, write_shape
from tests.cards.table import cell, published
from tests.llama_source import SOURCE

pytestmark = pytest.mark.slow
# llama-server's defaults.
SERVER = {"max_sequences": 4, "max_outputs": 4, "micro_batch_size": 512}
STEP = 256
LEFT_TO_THE_FIT = {
    "gpu_layers": -1, "main_gpu": 0, "tensor_split": None, "cpu_moe_layers": 0,
    "kept_expert_matrices": 0,
}  # fmt: skip
# Tensors are padded, and a sum of them differs a little with their buffers.
ALIGNMENT = 2**22


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    source, libraries = (
        SOURCE,
        Path(llama_cpp.__file__).with_name("lib"),
    )
    output = tmp_path_factory.mktemp("fit") / "libfit.so"
    headers = [f"-I{source / part}" for part in ("common", "include", "ggml/include", "vendor")]
    # Whatever the entry does not call is dropped, and with it the need for the rest of common/.
    pruned = ["-fvisibility=hidden", "-ffunction-sections", "-fdata-sections", "-Wl,--gc-sections"]
    files = [
        source / "common/fit.cpp",
        source / "common/json.cpp",
        Path(__file__).with_name("fit.cpp"),
    ]
    linked = [f"-L{libraries}", "-lllama", "-lggml", "-lggml-base"]
    command = ["c++", "-std=c++17", "-shared", "-fPIC", *pruned, *headers, *files, *linked]
    subprocess.run([*command, "-o", output], check=True)
    fit = ctypes.CDLL(output).fit
    fit.restype = ctypes.c_int64
    return fit


def their_fit(fit, files, options, margin):
    """The context, and the bytes of weights on the GPUs. A cache of 0 leaves the context to it."""
    library.start(options.rpc_servers)
    devices = tuple(f"RPC{index}" for index in range(len(options.rpc_servers)))
    options = replace(options, devices=devices, **LEFT_TO_THE_FIT)
    if options.task != "generate":
        options = replace(options, max_outputs=options.batch_size)
    margins = (ctypes.c_size_t * llama_cpp.llama_max_devices())(*[margin] * len(devices))
    # As llama-server does.
    projector = projector_memory(files.projector, options) if files.projector else ()
    margins[0] += bytes_by_device(projector)["RPC0"]
    model, cache = model_params(options), context_params(options)
    weights = fit(files.model.encode(), ctypes.byref(model), ctypes.byref(cache), margins)
    assert weights >= 0
    return cache.n_ctx, weights + on_gpus(projector)


def on_gpus(uses):
    return sum(use.bytes for use in uses if use.kind == "weights" and use.device != HOST)


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("card", CARDS)
async def test_no_plan_is_worse(compiled, tmp_path, card, name):
    files = write_shape(tmp_path, name)
    with machine(CARDS[card]) as placer:
        ours = await placer.plan(files, ModelSettings(source="model"), held={})
        assert cell(ours) == published(name, card)
        options, weights = ours.options, on_gpus(ours.memory)
        margin = placer.margins.of("RPC0", CARDS[card][0] * GIB)

        def theirs(**changes):
            return their_fit(compiled, files, replace(options, **changes), margin)

        # Given the same sizes, it puts no more of the weights on the GPUs.
        assert theirs()[1] <= weights + ALIGNMENT
        if options.gpu_layers != -1 or options.cpu_moe_layers:
            assert options.context >= theirs(cache_tokens=0, **SERVER)[0]
        elif options.context < ours.traits.trained_context:
            # It is asked for a longer context, since its own estimate can overrun the margin.
            longer = options.context + STEP
            assert theirs(cache_tokens=longer)[1] < weights - ALIGNMENT
            # With 4 sequences for Corral's 128, it finds room for one step more at most.
            assert theirs(cache_tokens=longer + STEP, **SERVER)[1] < weights - ALIGNMENT
