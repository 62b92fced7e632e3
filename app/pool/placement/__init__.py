"""Pure decisions: what a model needs, where it fits, and which models to evict.

Nothing here does I/O. `sizing` lists the sizes to try, `fit` finds the best that fits, `packing`
keeps room for other models, `growth` spends what is left, and `reasons` explains the result.
"""
