"""`CORRAL_*` variables as a table with the shape of the TOML file."""

import json
import logging
import re
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any

from app.config.settings import Settings
from app.core.errors import ConfigError

logger = logging.getLogger(__name__)

Location = tuple[str, ...]

_PREFIX = "CORRAL_"
# A key of these sections needs no section name, as in CORRAL_PORT and CORRAL_MAX_MODELS.
_UNPREFIXED = ("server", "pool")
_SECTION = re.compile(rf"({'|'.join(Settings.model_fields)})__?(.+)")


def read_environment(
    environ: Mapping[str, str], model_names: Iterable[str]
) -> tuple[dict[str, Any], dict[Location, str]]:
    """Return the table, and the name of the variable that set each of its values."""
    models = {re.sub(r"\W", "_", name).lower(): name for name in model_names}
    table: dict[str, Any] = {}
    variables: dict[Location, str] = {}
    for variable, text in sorted(environ.items()):
        # Compose passes an unset variable as an empty one.
        if not variable.startswith(_PREFIX) or not text.strip():
            continue
        # Kubernetes sets these, CORRAL_PORT among them, beside a service called corral.
        if variable.startswith("CORRAL_SERVICE_") or text.startswith("tcp://"):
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
    sections = Settings().model_dump()
    for section in _UNPREFIXED:
        if location[0] in sections[section]:
            return (section, *location)
    # An unknown variable is not an error, since clients and compose files share the prefix.
    spellings = {
        typed: key if section in _UNPREFIXED else f"{section}__{key}"
        for section, keys in sections.items()
        for key in keys
        for typed in (key, f"{section}_{key}")
    }
    if close := get_close_matches(name, spellings, n=1, cutoff=0.85):
        meant = _PREFIX + spellings[close[0]].upper()
        logger.warning("%s is ignored. Did you mean %s?", variable, meant)
    return None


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
