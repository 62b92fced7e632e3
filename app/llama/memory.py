"""What llama.cpp has allocated, or with `no_alloc` would allocate, on each device.

Both sources are C++ functions that return a `std::map`. Its nodes are read in place and never
freed, which costs a few dozen bytes a call.
"""

import ctypes
import os
from collections.abc import Iterable, Iterator, Sequence
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path

import llama_cpp
from llama_cpp import mtmd_cpp

from app.core.devices import HOST, bytes_by_device, merge_memory
from app.core.loading import LoadOptions, MemoryKind, MemoryUse
from app.llama import ggml, library
from app.llama.params import projector_params

_KINDS: tuple[MemoryKind, ...] = ("weights", "kv_cache", "compute")
_META_DEVICE = 4


class _Map(ctypes.Structure):
    """libstdc++'s layout."""

    _fields_ = [
        ("comparator", c_void_p),
        ("colour", c_int),
        ("root", c_void_p),
        ("leftmost", c_void_p),
        ("rightmost", c_void_p),
        ("count", c_size_t),
    ]


class _Node(ctypes.Structure):
    """The value follows it."""

    _fields_ = [
        ("colour", c_int),
        ("parent", c_void_p),
        ("left", c_void_p),
        ("right", c_void_p),
        ("key", c_void_p),
    ]


class _ProjectorUsage(ctypes.Structure):
    _fields_ = [("bytes_by_device", _Map), ("image_tokens", c_int), ("non_causal", c_bool)]


_breakdown = ggml.bind("_Z26llama_get_memory_breakdownPK13llama_context", _Map, c_void_p)
_projector_usage = ctypes.CFUNCTYPE(_ProjectorUsage, c_char_p, mtmd_cpp.mtmd_context_params)(
    ("_Z21mtmd_get_memory_usagePKc19mtmd_context_params", mtmd_cpp._libmtmd)
)


def breakdown(context: llama_cpp.llama_context_p, devices: Sequence[str]) -> tuple[MemoryUse, ...]:
    """The context's buffers and its model's. `devices` are those that it was loaded on."""
    uses = [
        MemoryUse(owner, kind, size)
        for buffer_type, sizes in _entries(_breakdown(context).root, len(_KINDS))
        for owner in _owners(buffer_type, devices)
        for kind, size in zip(_KINDS, sizes, strict=True)
    ]
    return merge_memory([*uses, MemoryUse(HOST, "compute", _logits_bytes(context))])


def has_repacked_weights(context: llama_cpp.llama_context_p) -> bool:
    """Whether the CPU holds weights in a layout of its own, and so a copy of the file's."""
    entries = _entries(_breakdown(context).root, 1)
    return any(
        weights and not ggml.buffer_type_is_host(kind) and _owners(kind, ()) == [HOST]
        for kind, (weights,) in entries
    )


def without_weights(uses: Iterable[MemoryUse]) -> tuple[MemoryUse, ...]:
    """What a further context adds to a model that is counted already."""
    return tuple(use for use in uses if use.kind != "weights")


def projector_memory(path: str, options: LoadOptions) -> tuple[MemoryUse, ...]:
    """mtmd gives one figure for weights and compute buffers; the file's size tells them apart."""
    usage = _projector_usage(os.fsencode(path), projector_params(options))
    sizes = sorted(_entries(usage.bytes_by_device.root, 1), key=lambda entry: -entry[1][0])
    unplaced = Path(path).stat().st_size
    uses = []
    for handle, (size,) in sizes:
        device = library.device_name(handle) if handle else HOST
        weights = min(size, unplaced)
        unplaced -= weights
        uses += [
            MemoryUse(device, "weights", weights),
            MemoryUse(device, "compute", size - weights),
        ]
    return merge_memory(uses)


def adapter_memory(paths: Iterable[str], model: Iterable[MemoryUse]) -> tuple[MemoryUse, ...]:
    """An adapter's tensors go wherever the weights that they change are."""
    size = sum(Path(path).stat().st_size for path in paths)
    weights = bytes_by_device(use for use in model if use.kind == "weights")
    return merge_memory(
        MemoryUse(device, "weights", size * part // weights.total())
        for device, part in weights.items()
    )


def indivisible_image_tokens(path: str) -> int:
    """The tokens of an image that must share one micro-batch; 0 if images can be split."""
    usage = _projector_usage(os.fsencode(path), projector_params(LoadOptions()))
    return max(usage.image_tokens, 0) if usage.non_causal else 0


def _logits_bytes(context: llama_cpp.llama_context_p) -> int:
    """llama.cpp allocates a row for each sequence, and leaves it out of its own figures."""
    if llama_cpp.llama_pooling_type(context) != llama_cpp.LLAMA_POOLING_TYPE_NONE:
        return 0
    model = llama_cpp.llama_get_model(context)
    vocabulary = llama_cpp.llama_model_get_vocab(model) if model else None
    row = llama_cpp.llama_vocab_n_tokens(vocabulary) if vocabulary else 0
    return int(llama_cpp.llama_n_seq_max(context) * row) * ctypes.sizeof(ctypes.c_float)


def _entries(address: int | None, width: int) -> Iterator[tuple[int, list[int]]]:
    if address:
        node = _Node.from_address(address)
        yield node.key, list((c_size_t * width).from_address(address + ctypes.sizeof(_Node)))
        yield from _entries(node.left, width)
        yield from _entries(node.right, width)


def _owners(buffer_type: int, devices: Sequence[str]) -> Sequence[str]:
    # A GPU's pinned staging buffers are host memory too.
    device = ggml.buffer_type_device(buffer_type)
    if not device or ggml.buffer_type_is_host(buffer_type):
        return [HOST]
    # A tensor split has one device that stands for all, and reports the largest of their parts.
    return devices if ggml.device_type(device) == _META_DEVICE else [library.device_name(device)]
