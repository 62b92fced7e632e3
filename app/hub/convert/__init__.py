"""Safetensors to GGUF with numpy, for the model variants that have been checked against PyTorch."""
