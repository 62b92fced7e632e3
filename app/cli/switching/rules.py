"""The options of the other servers, and what each one becomes in Corral."""

import re
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any, Literal

Server = Literal["llama_server", "python_server"]

FLAG = re.compile(r"--?[A-Za-z][\w.-]*(=.*)?", re.DOTALL)
_OFF = ("0", "off", "false", "disabled")


@dataclass(frozen=True, slots=True)
class Rule:
    """One entry of a server's TOML file."""

    # Its spellings, which may be patterns. The code knows it by the first.
    names: Sequence[str]
    # The setting that it becomes. One outside [server], [pool] and [hub] is the model's.
    key: str = ""
    # Why it is not carried over. With a `key`, the setting is written but commented out.
    why: str = ""
    # How the setting differs, for the end of its line.
    remark: str = ""
    # Corral's spellings of its values, and the values that mean "not set".
    values: dict[str, Any] = field(default_factory=dict)
    unset: Sequence[object] = ()
    # It is on or off, and takes no value on a command line.
    switch: bool = False
    # The flags that it is short for.
    means: str = ""
    # What to do, for someone who gave it to `corral serve`.
    hint: str = ""


UNKNOWN = Rule([""], why="Corral does not know this option.")


@dataclass(frozen=True, slots=True)
class Option:
    """An option that was given. `origin` is its name as it was written."""

    rule: Rule
    origin: str
    # True for a flag with no value.
    value: Any = True

    def __str__(self) -> str:
        is_bare = isinstance(self.value, bool) and self.origin.startswith("-")
        return self.origin if is_bare else f"{self.origin} {self.value}".rstrip()


class Options(list[Option]):
    """Options from the weakest to the strongest. The code takes out those that it deals with."""

    def take_all(self, *names: str) -> list[Option]:
        taken = [option for option in self if option.rule.names[0] in names]
        self[:] = [option for option in self if option.rule.names[0] not in names]
        return taken

    def take(self, *names: str) -> Option | None:
        return next(reversed(self.take_all(*names)), None)


@cache
def rules(server: Server) -> list[Rule]:
    table = tomllib.loads(Path(__file__).with_name(f"{server}.toml").read_text(encoding="utf-8"))
    return [Rule(names.split(), **fields) for names, fields in table.items()]


def find(server: Server, name: str) -> tuple[Rule, bool]:
    """The rule for a flag or a bare name, and whether the name negates it."""
    name = name.lstrip("-")
    name = name.replace("_", "-") if server == "llama_server" else name.replace("-", "_")
    for spelling in (name, name.removeprefix("no-")):
        exact = (rule for rule in rules(server) if spelling in rule.names)
        alike = (r for r in rules(server) if any(fnmatchcase(spelling, n) for n in r.names))
        if rule := next(exact, None) or next(alike, None):
            return rule, spelling != name
    return UNKNOWN, False


def read_option(server: Server, name: str, value: Any, origin: str) -> list[Option]:
    rule, is_negated = find(server, name)
    is_on = (str(value).lower() in _OFF) == is_negated
    if rule.means and is_on:
        return [replace(each, origin=origin) for each in read_flags(server, rule.means.split())]
    if rule.means:
        return [Option(replace(UNKNOWN, why="It is turned off."), origin, value)]
    return [Option(rule, origin, is_on if rule.switch else value)]


def read_flags(server: Server, words: Sequence[str]) -> Iterator[Option]:
    """A flag's values run up to the next flag, so flags of other releases can be read too."""
    rest = list(words)
    while rest:
        if not FLAG.fullmatch(word := rest.pop(0)):
            yield Option(replace(UNKNOWN, why="This word belongs to no flag."), word, "")
            continue
        flag, *values = word.split("=", 1)
        rule, _ = find(server, flag)
        # A key or a stop string may begin with a dash. Older releases take no value after -fa.
        needs_value = rule.key and not (rule.switch or rule.values or values)
        if needs_value and rest and find(server, rest[0])[0] is UNKNOWN:
            values.append(rest.pop(0))
        most = 0 if rule.switch or rule.means else len(words) if rule.why else 1
        while rest and len(values) < most and not FLAG.fullmatch(rest[0]):
            values.append(rest.pop(0))
        yield from read_option(server, flag, " ".join(values) if values else True, flag)


def whose_flags(words: Sequence[str]) -> Server:
    """llama-cpp-python's server is the one that writes its flags with underscores."""
    flags = [word.partition("=")[0] for word in words if FLAG.fullmatch(word)]
    own = (flag for flag in flags if "_" in flag and find("python_server", flag)[0] is not UNKNOWN)
    return "python_server" if any(own) and all(f[1] == "-" for f in flags) else "llama_server"
