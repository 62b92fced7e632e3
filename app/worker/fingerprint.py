"""The key that ties a spilled prefix to the model, options and llama.cpp that computed it."""

import hashlib
import os
from pathlib import Path

import msgspec

from app.core.loading import LlamaOptions, LoadOptions, LoadSpec
from app.llama.handles import file_parts

_SAMPLES = 256
_SAMPLE_BYTES = 4096
# Every key holds these options, in this order. Changing the list would orphan existing stores.
_IN_EVERY_KEY = (
    "cache_type_k", "cache_type_v", "flash_attention", "full_sliding_window", "attention",
    "rope_scaling", "rope_freq_base", "rope_freq_scale", "yarn_ext_factor", "yarn_attn_factor",
    "yarn_beta_fast", "yarn_beta_slow", "yarn_original_context",
)  # fmt: skip
# These change neither what a KV state holds nor how it is laid out.
_IN_NO_KEY = (
    "mmap", "mlock", "page_weights", "numa", "offload_kv", "offload_ops", "pooling", "kv_rows",
    "device_sampling",
)  # fmt: skip
# A window model's states without this may have been computed with part of the window missing.
_WINDOW_REVISION = 2


def state_key(
    spec: LoadSpec, library_version: str, *, is_extended: bool = False, has_window: bool = False
) -> str:
    """The cache's size is left out, since it follows free memory from one load to the next."""
    files = [*file_parts(spec.files.model), *filter(None, [spec.files.projector])]
    facts = (
        library_version,
        is_extended,
        _option_values(spec.options),
        [_content(path) for path in files],
        [(each.name, each.scale, each.fixed, _content(each.path)) for each in spec.adapters],
        *[_WINDOW_REVISION] * has_window,
    )
    return hashlib.sha256(msgspec.msgpack.encode(facts)).hexdigest()[:32]


def _option_values(options: LoadOptions) -> list[object]:
    """An option in neither list counts only once it is set, so declaring one changes no key."""
    # Stores hold entries from when unset meant true. A state holds only the window either way.
    if options.full_sliding_window is None:
        options = msgspec.structs.replace(options, full_sliding_window=True)
    values: list[object] = [getattr(options, name) for name in _IN_EVERY_KEY]
    for option in msgspec.structs.fields(LlamaOptions):
        value = getattr(options, option.name)
        if option.name not in _IN_EVERY_KEY + _IN_NO_KEY and value != option.default:
            values.append((option.name, value))
    return values


def _content(path: str) -> bytes:
    """A digest of parts of the file, since hashing a whole model takes longer than loading it.

    Evenly spread samples tell models apart; the size and time catch an edit between samples.
    """
    with Path(path).open("rb") as file:
        status = os.fstat(file.fileno())
        digest = hashlib.sha256(f"{status.st_size} {status.st_mtime_ns}".encode())
        for offset in range(0, status.st_size, max(_SAMPLE_BYTES, status.st_size // _SAMPLES)):
            digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
    return digest.digest()
