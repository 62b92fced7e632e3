"""A config file in the making. It takes only settings that load, and comments for the rest."""

import json
import re
import textwrap
import tomllib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import reduce
from os.path import exists
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from app.cli.switching.rules import Option
from app.cli.toml_text import toml_header, toml_pair
from app.config.load import load_settings
from app.config.problems import describe
from app.config.settings import Settings
from app.core.errors import ConfigError, SourceError
from app.hub.gguf_header import GgufHeader, read_header
from app.hub.sources import parse_hub

Location = tuple[str, ...]

SECTIONS = ("server", "pool", "hub")
_SECRETS = ("api_key", "api_keys", "token")
# Without one of these the server would be open, or would have nothing to serve.
_ESSENTIAL = (*_SECRETS, "api_keys_file", "tls_certificate", "tls_key", "source")
_PATHS = (
    "source", "draft_source", "projector", "chat_template_file", "path", "api_keys_file",
    "tls_certificate", "tls_key",
)  # fmt: skip
_LONGEST_QUOTE = 80


class Draft:
    """Keys outside `SECTIONS` go to the model that was added last."""

    def __init__(self, server: str, folder: Path | None) -> None:
        """Relative paths start at the working folder, or at `folder` if they exist only there."""
        self.server = server
        self.folder = folder
        self.models: list[str] = []
        # The header of the latest model, if its file is here.
        self.header: GgufHeader | None = None
        self._values: dict[Location, Any] = {}
        self._lines: dict[Location, dict[str, str]] = defaultdict(dict)
        self._comments: list[tuple[str | None, str]] = []

    @property
    def generates(self) -> bool:
        """Whether the latest model writes text, as far as is known."""
        header = self.header
        is_encoder = header and (header.pooling or header.has_rank_head or not header.causal)
        return not is_encoder and not self.get("pooling")

    def add_model(self, names: Iterable[str], source: str, origin: str) -> None:
        """The first name that is free names the table, and the others are its aliases."""
        taken = [*self.models]
        taken += (a for m in self.models for a in self._values.get(("models", m, "aliases"), ()))
        wanted = list(dict.fromkeys(filter(None, names)))
        free = [name for name in wanted if name not in taken]
        name, *aliases = free or [f"{wanted[0]}-{len(self.models) + 1}"]
        self.models.append(name)
        self.set("source", source, origin)
        if aliases:
            self.set("aliases", aliases, "")
        if clashes := [each for each in wanted if each in taken]:
            self.comment(", ".join(clashes), "An earlier model has this name.")
        self.header = None
        with suppress(SourceError):
            self.header = read_header(self.get("source"))

    def get(self, key: str) -> Any:
        return self._values.get(self._locate(key))

    def set(self, key: str, value: Any, origin: object, *, why_not: str = "") -> None:
        """`why_not` comments the line out. A value that Corral would refuse becomes a comment."""
        location = self._locate(key)
        table, name = location[:-1], location[-1]
        if name in _PATHS and value and isinstance(value, str):
            value = self._resolve(value, origin)
        try:
            value = _validated(location, value)
        except ConfigError as error:
            if name in _ESSENTIAL:
                raise ConfigError(f"Cannot carry over {origin}. {error.message}") from None
            self.comment(origin, f"Corral cannot use this value. {error.message}")
            return
        line = toml_pair(name, value)
        if why_not:
            self._lines[table][f"#{name}"] = f"{_comment(f'{origin}: {why_not}')}\n#{line}"
        else:
            self._values[location] = value
            self._lines[table][name] = f"{line}  # {_printable(origin)}" if origin else line

    def comment(self, subject: object, text: str) -> None:
        quoted = str(subject)
        quoted = quoted if len(quoted) <= _LONGEST_QUOTE else f"{quoted[:_LONGEST_QUOTE]}..."
        self._comments.append((self.models[-1] if self.models else None, f"{quoted}: {text}"))

    def apply(self, options: Iterable[Option]) -> None:
        """Deal with each option as its rule says. Of several for one setting, the last counts."""
        for option in {each.rule.key or str(each): each for each in options}.values():
            rule, value = option.rule, option.value
            if not rule.key:
                self.comment(option, rule.why or "It has no effect here.")
            elif value == "" or _plain(value) in rule.unset:
                self.comment(option, "This leaves the choice to the server, as Corral does.")
            elif rule.key == "gpu_layers" and _plain(value) == 0:
                self.set("devices", [], f"{option}, which is the CPU alone")
            else:
                value = rule.values.get(str(value).lower(), value)
                origin = f"{option.origin}; {rule.remark}" if rule.remark else option.origin
                self.set(rule.key, value, option if rule.why else origin, why_not=rule.why)

    def fill_sampling(self, defaults: Mapping[str, Any]) -> None:
        """Write out the old server's defaults, since in Corral a sampler that is not set is off."""
        for name, value in defaults.items():
            if self.generates and self.get(f"defaults.{name}") is None:
                self.set(f"defaults.{name}", value, f"the default of {self.server}")

    def path(self, text: str) -> Path:
        typed = Path(text)
        # Expanding fails for a name like ~draft.gguf, which is not a home folder.
        with suppress(RuntimeError):
            typed = typed.expanduser()
        places = [typed, self.folder / typed] if self.folder else [typed]
        return next(filter(exists, places), typed).absolute()

    def render(self) -> str:
        text = "\n".join(self._render()) + "\n"
        # Settings that are right alone may still contradict each other.
        load_settings(flags=tomllib.loads(text), environ={})
        return text

    def _render(self) -> Iterator[str]:
        yield f"# Imported from {self.server}. Run it with: corral serve --config FILE"
        # What goes for every model is said once, at the top.
        shared = dict.fromkeys(
            text
            for owner, text in self._comments
            if owner is None or all((model, text) in self._comments for model in self.models)
        )
        if shared:
            yield "#"
            yield from map(_comment, shared)
        owners = [*((name,) for name in SECTIONS), *(("models", name) for name in self.models)]
        for owner in owners:
            for table in sorted(each for each in self._lines if each[: len(owner)] == owner):
                yield f"\n{toml_header(table)}"
                yield from self._lines[table].values()
                own = (text for model, text in self._comments if table == ("models", model))
                yield from (_comment(text) for text in dict.fromkeys(own) if text not in shared)

    def _locate(self, key: str) -> Location:
        parts = tuple(key.split("."))
        return parts if parts[0] in SECTIONS else ("models", self.models[-1], *parts)

    def _resolve(self, text: str, origin: object) -> str:
        """Make a path absolute, so that the config can be saved anywhere."""
        if text.startswith(("hf://", "https://")) and parse_hub(text):
            return text.removeprefix("hf://")
        if re.match(r"\w+://", text):
            self.comment(
                origin, "Corral cannot fetch this address. Download it, and name the file."
            )
            return text
        if not exists(path := self.path(text)):  # noqa: PTH110
            self.comment(origin, f"There is no {path} on this machine. Correct the path below.")
        return str(path)


def _validated(location: Location, value: Any) -> Any:
    """The value with the type that Corral gives it."""
    table: dict[str, Any] = reduce(lambda inner, key: {key: inner}, reversed(location), value)
    # The required keys beside it get a stand-in.
    if location[0] == "models":
        model = table["models"][location[1]]
        model.setdefault("source", "/")
        for adapter in model.get("adapters", {}).values():
            adapter.setdefault("path", "/")
    try:
        dumped = Settings.model_validate(table).model_dump(mode="json")
        if location[-1] not in _SECRETS:
            value = reduce(lambda inner, key: inner[key], location, dumped)
        tomllib.loads(toml_pair("value", value))
    except ValidationError as error:
        raise ConfigError(describe(error.errors()[0])) from None
    except tomllib.TOMLDecodeError:
        raise ConfigError("A config file cannot hold a null.") from None
    return value


def _plain(value: Any) -> Any:
    """A number for text that spells one, so that -1, "-1" and "-1.0" are equal."""
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value


def _comment(text: str) -> str:
    lines = textwrap.wrap(_printable(text), 96, break_long_words=False, break_on_hyphens=False)
    return "# " + "\n#   ".join(lines)


def _printable(text: object) -> str:
    """A line break would end the comment, and make settings of the rest."""
    return "".join(each if each.isprintable() else json.dumps(each)[1:-1] for each in str(text))
