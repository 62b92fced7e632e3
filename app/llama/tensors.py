"""Where a GGUF file's tensors lie, from its header alone."""

import os
from typing import NamedTuple

from app.llama import private


class Tensor(NamedTuple):
    """One row of the file's tensor table."""

    name: str
    # From the start of the file.
    start: int
    size: int

    @property
    def end(self) -> int:
        return self.start + self.size


def read_tensors(path: os.PathLike[str] | str | bytes) -> list[Tensor] | None:
    """None if ggml refuses the header; its log has the reason."""
    header = private.gguf_open(os.fsencode(path), private.GgufParams(no_alloc=True))
    if not header:
        return None
    try:
        data = private.gguf_data_offset(header)
        return [
            Tensor(
                private.gguf_tensor_name(header, index).decode(errors="replace"),
                data + private.gguf_tensor_offset(header, index),
                private.gguf_tensor_size(header, index),
            )
            for index in range(private.gguf_tensor_count(header))
        ]
    finally:
        private.gguf_close(header)
