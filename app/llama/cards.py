"""Hides from a process the CUDA and ROCm cards that it does not use.

Their pinned memory belongs to the first card in sight, so a load on any card opens that one too,
and aborts if it is full. The cards that remain keep the names that the front knows them by.
"""

import os
from collections.abc import Iterable

from app.core.devices import card_of

# The first variable of each that is set chooses the cards.
_VARIABLES = {
    "CUDA": ("CUDA_VISIBLE_DEVICES",),
    "ROCm": ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
}

# The front's names, by those that ggml gives once the other cards are hidden.
_names: dict[str, str] = {}


def show_only(devices: Iterable[str]) -> None:
    """The runtimes read their variables once, so this must come before llama.cpp starts."""
    cards = sorted(filter(None, map(card_of, devices)))
    # With this variable, ggml's devices are parts of cards.
    if not cards or "GGML_CUDA_DEVICES" in os.environ:
        return
    backend = cards[0][0]
    chosen = next(filter(None, map(os.environ.get, _VARIABLES[backend])), None)
    entries = (chosen.split(",")[index] if chosen else str(index) for _, index in cards)
    os.environ[_VARIABLES[backend][0]] = ",".join(entries)
    _names.update({f"{backend}{at}": f"{backend}{index}" for at, (_, index) in enumerate(cards)})


def renamed(handles: dict[str, int]) -> dict[str, int]:
    """ggml's devices, by the front's names."""
    if _names and any(card_of(name) and name not in _names for name in handles):
        # Hiding had no effect, so ggml's names are the front's.
        return handles
    return {_names.get(name, name): handle for name, handle in handles.items()}
