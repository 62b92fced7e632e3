"""Safetensors to GGUF: with numpy where that was checked against PyTorch, else with llama.cpp."""
