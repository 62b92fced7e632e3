"""The key under which a model's saved prefixes are valid."""

import hashlib
import os
from pathlib import Path

import msgspec

from app.core.loading import LoadSpec
from app.llama.handles import file_parts

_SAMPLES = 256
_SAMPLE_BYTES = 4096
# The options that change what a state holds, or how it is laid out.
_OPTIONS = (
    "cache_type_k", "cache_type_v", "flash_attention", "full_sliding_window", "attention",
    "rope_scaling", "rope_freq_base", "rope_freq_scale", "yarn_ext_factor", "yarn_attn_factor",
    "yarn_beta_fast", "yarn_beta_slow", "yarn_original_context",
)  # fmt: skip


def state_key(spec: LoadSpec, library_version: str, *, is_extended: bool = False) -> str:
    """The cache's size is left out, since it follows free memory from one load to the next."""
    files = [*file_parts(spec.files.model), *filter(None, [spec.files.projector])]
    options = spec.options
    # Stores hold entries from when unset meant true. A state holds only the window either way.
    if options.full_sliding_window is None:
        options = msgspec.structs.replace(options, full_sliding_window=True)
    facts = (
        library_version,
        is_extended,
        [getattr(options, name) for name in _OPTIONS],
        [_content(path) for path in files],
        [(each.name, each.scale, each.fixed, _content(each.path)) for each in spec.adapters],
    )
    return hashlib.sha256(msgspec.msgpack.encode(facts)).hexdigest()[:32]


def _content(path: str) -> bytes:
    """Hashing a whole model would take longer than loading it.

    Evenly spread samples tell models apart; the size and time catch an edit between samples.
    """
    with Path(path).open("rb") as file:
        status = os.fstat(file.fileno())
        digest = hashlib.sha256(f"{status.st_size} {status.st_mtime_ns}".encode())
        for offset in range(0, status.st_size, max(_SAMPLE_BYTES, status.st_size // _SAMPLES)):
            digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
    return digest.digest()
