"""Speculative decoding: drafters guess tokens, and the speculator picks how many to check."""
