"""Finds the command that starts a server, in a shell script or a systemd unit. It runs nothing."""

import re
import shlex
from collections.abc import Sequence

from app.cli.switching.rules import FLAG, UNKNOWN, Server, find
from app.core.errors import ConfigError

ASSIGNMENT = re.compile(r"(?:Environment=)?([A-Za-z_]\w*)=(.*)", re.DOTALL)
_PROGRAMS: dict[Server, re.Pattern[str]] = {
    "llama_server": re.compile(r"(^|[/\\=])(llama-server(\.exe)?|llama\.cpp:server[\w.-]*)$"),
    "python_server": re.compile(r"^llama_cpp\.server$"),
}
# A comment starts only where a word does, whereas shlex would start one anywhere.
_QUOTED_OR_COMMENT = re.compile(r"""('[^']*'|"(?:\\.|[^"\\])*")|(?:^|\s)#.*""")
_OPERATORS = "&|<>"
_IN_FRONT = "put `corral import --` in front of the command, and let the shell run that"


def find_program(words: Sequence[str]) -> tuple[Server, int] | None:
    """The server that a command starts, and where its flags begin."""
    for position, word in enumerate(words):
        # A container, a folder or a process to be killed may be named after the program.
        is_named = position and words[position - 1] in ("--name", "cd", "pkill", "killall")
        if not is_named and all(map(FLAG.fullmatch, words[position + 1 : position + 2])):
            for server, program in _PROGRAMS.items():
                if program.search(word) and not word.startswith("Description="):
                    return server, position + 1
    return None


def find_command(text: str, name: str) -> list[str]:
    """The words of the one such command, after those that set variables."""
    variables: list[str] = []
    commands: list[list[str]] = []
    unexpanded: set[str] = set()
    for line in re.sub(r"\\[ \t]*\n", " ", text).split("\n"):
        line = _QUOTED_OR_COMMENT.sub(r"\1", line)
        words = _words(line, name)
        unexpanded.update(w for w in words if re.search("[$`]", w) and f"'{w}'" not in line)
        if found := find_program(words):
            # A redirection or another command may follow.
            ends = (n for n in range(found[1], len(words)) if re.fullmatch("[&|<>]+", words[n]))
            commands.append(words[: next(ends, None)])
        elif words[:1] in (["source"], ["."]) and not line.rstrip("\"' ").endswith("activate"):
            variables.append(words[0])
        else:
            variables += filter(ASSIGNMENT.fullmatch, words)
    if not commands and any(word.startswith("LLAMA_ARG_") for word in variables):
        commands.append(["llama-server"])
    if len(commands) != 1:
        raise ConfigError(
            f"{name} holds {len(commands) or 'no'} commands that start llama-server or "
            f"llama_cpp.server. Name a .json, .yaml or .ini file, or {_IN_FRONT}."
        )
    words = [*variables, *commands[0]]
    _, start = find_program(commands[0]) or ("", 0)
    if unexpanded & {*commands[0][start:], *filter(_sets_option, words)}:
        raise ConfigError(f"{name} uses the shell's variables, so {_IN_FRONT}.")
    return words


def _words(line: str, name: str) -> list[str]:
    # The number of a redirected descriptor is no word.
    lexer = shlex.shlex(re.sub(r"\s[12]>", " >", line), posix=True, punctuation_chars=_OPERATORS)
    lexer.whitespace_split, lexer.commenters = True, ""
    try:
        return list(lexer)
    except ValueError:
        raise ConfigError(
            f"{name} has a quote that ends on another line, so {_IN_FRONT}."
        ) from None


def _sets_option(word: str) -> bool:
    name = match[1] if (match := ASSIGNMENT.fullmatch(word)) else ""
    return name.startswith("LLAMA_A") or find("python_server", name.lower())[0] is not UNKNOWN
