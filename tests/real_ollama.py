"""The real Ollama, which tests run only in a network namespace that has nothing but loopback."""

import os
import sys

import pytest


def ollama_binary():
    if sys.platform != "linux":
        pytest.skip("Only Linux has network namespaces.")
    binary = os.environ.get("OLLAMA_BINARY")
    assert binary, "OLLAMA_BINARY is not set. `make test-clients` fetches Ollama and sets it."
    return os.path.abspath(binary)  # noqa: PTH100
