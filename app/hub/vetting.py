"""Judges a download before it enters the cache, so that a bad update never replaces a model."""

import subprocess

from app.core.children import module_command
from app.core.errors import SourceError
from app.core.framing import FrameDecoder, encode
from app.core.loading import ModelFiles
from app.core.probing import Answer, Inspect, ModelTraits, Refusal
from app.hub.integrity import require_whole, weight_files


def fault(files: ModelFiles, replaced: ModelFiles | None = None) -> str | None:
    """Why the files cannot be loaded, if that is known."""
    try:
        for path in weight_files(files):
            require_whole(path)
    except SourceError as error:
        return error.message
    if not replaced or not (refusal := _refusal(files)):
        return None
    # llama.cpp refuses both if they are side files, or if it cannot start on this machine.
    return None if _refusal(replaced) else refusal


def _refusal(files: ModelFiles) -> str | None:
    command, question = module_command("app.llama.probe"), encode(Inspect(files))
    output = subprocess.run(command, input=question, capture_output=True, check=False).stdout
    match FrameDecoder[Answer](Answer).feed(output):
        case [_, ModelTraits()]:
            return None
        case [_, Refusal(reason=reason)]:
            return reason
    return f"llama.cpp crashed as it read {files.model}."
