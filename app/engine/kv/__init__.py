"""The KV cache: which cells each slot holds, and which prefixes can be reused."""
