"""Where a GGUF file's tensors lie, from its header alone."""

import os
from typing import NamedTuple

from app.llama import ggml


class Tensor(NamedTuple):
    """One row of the file's tensor table."""

    name: str
    # From the start of the file.
    start: int
    size: int

    @property
    def end(self) -> int:
        return self.start + self.size


def read_tensors(path: os.PathLike[str] | bytes) -> list[Tensor] | None:
    """None if ggml refuses the header; its log has the reason."""
    header = ggml.gguf_open(os.fsencode(path), ggml.GgufParams(no_alloc=True))
    if not header:
        return None
    try:
        data = ggml.gguf_data_offset(header)
        return [
            Tensor(
                ggml.gguf_tensor_name(header, index).decode(errors="replace"),
                data + ggml.gguf_tensor_offset(header, index),
                ggml.gguf_tensor_size(header, index),
            )
            for index in range(ggml.gguf_tensor_count(header))
        ]
    finally:
        ggml.gguf_close(header)
