"""llama.cpp's own converter, for the models that Corral's does not know. It needs PyTorch."""
