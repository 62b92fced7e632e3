"""`corral import`: prints a config that does what another server's set-up did."""

import os
import re
from pathlib import Path
from typing import Annotated

import typer

from app.cli.switching.rules import FLAG, whose_flags
from app.cli.switching.scripts import ASSIGNMENT, find_command, find_program
from app.core.errors import ConfigError

# The variables that choose GPUs and tune their libraries. Corral's llama.cpp reads them too.
_NATIVE = re.compile(r"(CUDA|HIP|ROCR|HSA|GGML|HF)_\w+|LD_LIBRARY_PATH")
_OTHER_FILE = re.compile(r"source|\.|--env-file(=.*)?|EnvironmentFile=.*")


def import_setup(
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE | -- COMMAND ...",
            help="The whole command of llama-server or llama_cpp.server, a script that holds it, "
            "or a config in JSON, YAML or INI.",
        ),
    ],
) -> None:
    """Print a config for what llama-server or llama-cpp-python's server ran. It writes no file."""
    from app.cli.switching import llama_server, python_server
    from app.cli.switching.draft import Draft

    folder = None
    if len(words) == 1 and not find_program(words):
        path = Path(words[0])
        # The command may have been given in quotes, as one word.
        is_command = " -" in words[0] and not os.path.exists(path)  # noqa: PTH110
        folder = None if is_command else path.parent
        words = find_command(words[0], "The command") if is_command else _read(path)
    if re.search("[\ud800-\udfff]", "".join(words)):
        raise ConfigError("The command holds text that is not UTF-8.")
    first_flag = next((n for n, word in enumerate(words) if FLAG.fullmatch(word)), len(words))
    server, start = find_program(words) or (whose_flags(words), first_flag)
    own = {match[1]: match[2] for word in words[:start] if (match := ASSIGNMENT.fullmatch(word))}

    is_python = server == "python_server"
    draft = Draft("llama-cpp-python's server" if is_python else "llama-server", folder)
    for name in filter(_NATIVE.fullmatch, own):
        draft.comment(name, "Set this variable for `corral serve` too.")
    if any(map(_OTHER_FILE.fullmatch, words[:start])):
        draft.comment("Variables", "Those in another file were not read. API keys may be there.")
    if {"docker", "podman"} & {Path(word).name for word in words[:start]}:
        draft.comment("Container", "The paths, the host and the port below are those inside it.")
    translate = python_server.translate if is_python else llama_server.translate
    translate(draft, words[start:], {**os.environ, **own})
    typer.echo(draft.render().encode(), nl=False)


def _read(path: Path) -> list[str]:
    """The command that a file stands for."""
    from app.config.files import read_text

    text = read_text(path)
    suffix = path.suffix.lower()
    if suffix in (".json", ".yaml", ".yml") or text.lstrip().startswith("{"):
        return ["llama_cpp.server", f"--config_file={path.absolute()}"]
    if suffix == ".ini":
        return ["llama-server", f"--models-preset={path.absolute()}"]
    return find_command(text, str(path))
