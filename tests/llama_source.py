"""llama.cpp's source tree at the pinned version, with its chat templates and vocabularies."""

import sys
from importlib.metadata import version
from pathlib import Path

from scripts.native import PACKAGE, Native
from scripts.toolchain import Toolchain

# Downloaded once, into the build cache.
SOURCE = Native(Path(sys.executable), version(PACKAGE), Toolchain.for_backend("cpu")).source()

# Speech models, and those that take one fixed kind of request instead of a conversation.
_NOT_FOR_CHAT = ("-tts", "translategemma", "-ASR", "firefunction")
TEMPLATES = {
    path.stem: path.read_text(encoding="utf-8")
    for path in sorted((SOURCE / "models" / "templates").glob("*.jinja"))
    if not any(part in path.stem for part in _NOT_FOR_CHAT)
}
