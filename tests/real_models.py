"""Real models, fetched once through Corral's own Hub into its default cache."""

import json
import os
import subprocess
from pathlib import Path

from app.config.settings import HubSettings
from app.hub.store import Hub

# From PyTorch and transformers in float32, on each model's original weights.
REFERENCE = json.loads(Path(__file__).with_name("reference.json").read_text(encoding="utf-8"))
VISION_SOURCE = "HuggingFaceTB/SmolVLM-256M-Instruct"
GRANITE = "ibm-granite/granite-4.0-350m"
GRANITE_MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B:Q4_0"
# The environment with the `convert` extra, which the Makefile creates.
CONVERT_PYTHON = Path(os.environ.get("CONVERT_VENV", ".venv-convert")).absolute() / "bin/python"


def chat_model(quantization="Q8_0"):
    return _fetch(f"{REFERENCE['chat']['model']}:{quantization}")


def embedding_model():
    return _fetch(REFERENCE["embedding"]["model"])


def rerank_model():
    return _fetch(REFERENCE["rerank"]["model"])


def vision_model():
    return _fetch(VISION_SOURCE)


def tool_model():
    return _fetch_with_extra(GRANITE)


def experts_model():
    return _fetch_with_extra(GRANITE_MOE)


def reasoning_model():
    return _fetch_with_extra(SMOLLM3)


def convert(source, cache):
    """Pulls a model that needs llama.cpp's converter."""
    variables = {"CORRAL_HUB_CACHE_DIR": str(cache), "PYTHONPATH": str(Path(__file__).parents[1])}
    command = [CONVERT_PYTHON, "-m", "app.cli", "pull", source]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(result.stderr)


def _fetch_with_extra(source):
    hub = Hub(HubSettings())
    if not hub.is_local(source):
        convert(source, hub.cache.folder)
    return hub.fetch(source)


def _fetch(source):
    return Hub(HubSettings()).fetch(source)
