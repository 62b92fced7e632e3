"""Real models, fetched once through Corral's own Hub into its default cache."""

import json
from pathlib import Path

from app.config.settings import HubSettings
from app.hub.store import Hub

# From PyTorch and transformers in float32, on each model's original weights.
REFERENCE = json.loads(Path(__file__).with_name("reference.json").read_text(encoding="utf-8"))
VISION_SOURCE = "HuggingFaceTB/SmolVLM-256M-Instruct"


def chat_model(quantization="Q8_0"):
    return _fetch(f"{REFERENCE['chat']['model']}:{quantization}")


def embedding_model():
    return _fetch(REFERENCE["embedding"]["model"])


def rerank_model():
    return _fetch(REFERENCE["rerank"]["model"])


def vision_model():
    return _fetch(VISION_SOURCE)


def _fetch(source):
    return Hub(HubSettings()).fetch(source)
