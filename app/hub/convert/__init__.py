"""Converts safetensors to GGUF.

Corral's own numpy converter handles the architectures that were checked against PyTorch, and
llama.cpp's converter handles the rest.
"""
