"""`corral import` and the hints for flags of llama-server and of llama-cpp-python's server."""
