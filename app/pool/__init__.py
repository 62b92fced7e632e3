"""Which models are loaded, where, and for whom."""
