"""Corral: a pool of GGUF models behind one OpenAI-compatible endpoint."""

__version__ = "0.1.0"
