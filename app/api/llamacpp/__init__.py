"""The routes that only llama-server and llama-cpp-python's server have."""
