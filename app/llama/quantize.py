"""Quantises a GGUF with llama.cpp. A child process, which explains a failure on stderr."""

import argparse
import ctypes
import os
import sys

from llama_cpp import llama_cpp

from app.llama import library, log

# Bounds the rows held at once; llama.cpp's default is 8 GiB.
_BUFFER_BYTES = 2**30


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("source", type=os.fsencode)
    parser.add_argument("target", type=os.fsencode)
    parser.add_argument("quantization")
    parser.add_argument("--keep-embeddings", action="store_true", help="leave them in F16")
    arguments = parser.parse_args()

    library.start()
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{arguments.quantization}")
    params.max_buf_size = _BUFFER_BYTES
    if arguments.keep_embeddings:
        params.token_embedding_type = llama_cpp.GGML_TYPE_F16
    if llama_cpp.llama_model_quantize(arguments.source, arguments.target, ctypes.pointer(params)):
        sys.exit(log.last_errors())


if __name__ == "__main__":
    main()
