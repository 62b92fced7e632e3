"""`CORRAL_*` variables as a table with the shape of the TOML file."""

import json
import logging
import re
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any

from app.config.settings import ServerSettings, Settings
from app.core.errors import ConfigError

logger = logging.getLogger(__name__)

Location = tuple[str, ...]

_PREFIX = "CORRAL_"
_SECTION = re.compile(rf"({'|'.join(Settings.model_fields)})__?(.+)")


def read_environment(
    environ: Mapping[str, str], model_names: Iterable[str]
) -> tuple[dict[str, Any], dict[Location, str]]:
    """The table, and the variable behind each of its values."""
    models = {re.sub(r"\W", "_", name).lower(): name for name in model_names}
    table: dict[str, Any] = {}
    variables: dict[Location, str] = {}
    for variable, text in sorted(environ.items()):
        # Compose passes an unset variable as an empty one, and Kubernetes sets
        # CORRAL_PORT=tcp://... in every pod beside a service called corral.
        if not variable.startswith(_PREFIX) or not text.strip() or text.startswith("tcp://"):
            continue
        if location := _locate(variable, models):
            _insert(table, location, _parse(variable, text.strip()), variable)
            variables[location] = variable
    return table, variables


def _locate(variable: str, models: Mapping[str, str]) -> Location | None:
    name = variable.removeprefix(_PREFIX).lower()
    if match := _SECTION.fullmatch(name):
        section, (first, *rest) = match[1], match[2].split("__")
        return (section, models.get(first, first) if section == "models" else first, *rest)
    location = tuple(name.split("__"))
    if location[0] in ServerSettings.model_fields:
        return ("server", *location)
    # Not an error: the prefix is shared with the clients, the images and Kubernetes.
    if close := get_close_matches(name, _variable_names(), n=1, cutoff=0.78):
        logger.warning("%s is ignored. Did you mean %s%s?", variable, _PREFIX, close[0].upper())
    return None


def _variable_names() -> list[str]:
    sections = Settings().model_dump()
    qualified = [f"{section}__{key}" for section, keys in sections.items() for key in keys]
    return [*sections["server"], *qualified]


def _parse(variable: str, text: str) -> Any:
    if not re.match(r'\[|\{\s*["}]', text):
        return text
    try:
        return json.loads(text)
    except ValueError as error:
        raise ConfigError(f"{variable} starts like JSON but is not: {error}.") from None


def _insert(table: dict[str, Any], location: Location, value: Any, variable: str) -> None:
    for key in location[:-1]:
        table = table.setdefault(key, {})
        if not isinstance(table, dict):
            raise ConfigError(
                f"{variable} sets a part of {key}, which another variable sets whole."
            )
    table[location[-1]] = value
