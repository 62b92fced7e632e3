"""Pure decisions: what a model needs, where it fits, and which models to evict."""
