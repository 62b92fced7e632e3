"""Types that parse sizes, durations and paths as people type them, and the base of each table."""

import os
import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
)

_NUMBER = r"(\d+(?:\.\d+)?|\.\d+)"
_SIZE = re.compile(rf"{_NUMBER}\s*(?:([kmgt])(i?))?(?:b|bytes?)?")
_DURATION_PART = re.compile(rf"{_NUMBER}\s*([a-z]*)\s*")
_LIKE_GGUF = re.compile(r"\.[guf]{3,5}", re.IGNORECASE)
_UNIT_SECONDS = {
    **dict.fromkeys(["ms", "msec", "millisecond", "milliseconds"], 0.001),
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600),
    **dict.fromkeys(["d", "day", "days"], 86400),
    **dict.fromkeys(["w", "week", "weeks"], 7 * 86400),
}


def alternatives(annotation: Any) -> list[Any]:
    """The types that a field accepts, with its unions and annotations taken apart."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return alternatives(arguments[0])
    if origin in (None, Literal, tuple, dict):
        return [annotation]
    return [kind for argument in arguments for kind in alternatives(argument)]


def _respell(value: Any, annotation: Any) -> Any:
    """Reads a choice in any letter case, and a list that was written as comma-separated text."""
    kinds = alternatives(annotation)
    if isinstance(value, bool) and bool not in kinds:
        raise ValueError("true and false have no meaning here")
    for kind in kinds:
        origin, arguments = get_origin(kind), get_args(kind)
        if origin is Literal and isinstance(value, str):
            spellings = {str(choice): choice for choice in arguments}
            return spellings.get(value.strip().lower().replace("-", "_"), value)
        if origin is tuple and isinstance(value, str):
            value = [item.strip() for item in value.split(",") if item.strip()]
        if origin is tuple and isinstance(value, list):
            return [_respell(item, arguments[0]) for item in value]
    return value


class Section(BaseModel):
    """The base of every table of settings. It is frozen, and refuses unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _read_as_typed(cls, value: Any, info: ValidationInfo) -> Any:
        return _respell(value, cls.model_fields[info.field_name or ""].annotation)


def _parse_size(value: Any) -> Any:
    # ByteSize alone reads as much of the text as it can, so "1,5 GB" would be one byte.
    if not isinstance(value, str):
        return value
    if not (match := _SIZE.fullmatch(value.strip().lower())):
        raise ValueError('expected a size such as "512MB" or "1.5 GiB"')
    number, prefix, binary = match.groups()
    exponent = "kmgt".index(prefix) + 1 if prefix else 0
    return round(float(number) * (1024 if binary else 1000) ** exponent)


def _parse_duration(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    if re.fullmatch(_NUMBER, text):
        return float(text)
    parts = _DURATION_PART.findall(text)
    if not parts or _DURATION_PART.sub("", text) or any(u not in _UNIT_SECONDS for _, u in parts):
        raise ValueError('expected seconds, or a duration such as "90s", "5m" or "1h30m"')
    return sum(float(number) * _UNIT_SECONDS[unit] for number, unit in parts)


def _parse_moment(value: Any) -> datetime:
    """A date means its start, and a time with no zone is in UTC."""
    try:
        moment = datetime.fromisoformat(str(value).strip())
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise ValueError("expected a date such as 2030-06-01, with or without a time") from None


def relative_to_now(direction: int) -> Callable[[Any], Any]:
    """Lets a `Moment` be a duration with a unit: from now if `direction` is 1, or ago if -1."""

    def read(value: Any) -> Any:
        if not isinstance(value, str) or "-" in value:
            return value
        try:
            if value.strip()[-1:].isalpha():
                return datetime.now(UTC) + direction * timedelta(seconds=_parse_duration(value))
        except (ValueError, OverflowError):
            pass
        raise ValueError('expected a date such as 2030-06-01, or a duration such as "7d"')

    return read


def _anchor(path: Path, info: ValidationInfo) -> Path:
    """Make a path absolute, from the folder of the config file if one is being read.

    That folder is passed as pydantic's validation context.
    """
    # Path.expanduser raises for an unknown user; this leaves the name for the error that follows.
    expanded = os.path.expanduser(path)  # noqa: PTH111
    return Path(info.context or "", expanded).absolute()


def _anchor_source(source: str, info: ValidationInfo) -> str:
    if not (source := source.strip()):
        raise ValueError("expected a .gguf file, a folder or owner/repo")
    path = _anchor(Path(source), info)
    # os.path.exists, unlike Path.exists, is false for a name that is too long.
    is_path = source.startswith(("/", ".", "~")) or os.path.exists(path)  # noqa: PTH110
    # m/chat.guff is a mistyped file if there is a folder m, although it could name a repository.
    is_mistyped = _LIKE_GGUF.fullmatch(path.suffix) and os.path.isdir(path.parent)  # noqa: PTH112
    names_a_file = (source.lower().endswith(".gguf") or is_mistyped) and ":" not in source
    return str(path) if is_path or names_a_file else source


Size = Annotated[ByteSize, BeforeValidator(_parse_size)]
Seconds = Annotated[float, Field(ge=0), BeforeValidator(_parse_duration)]
PositiveSeconds = Annotated[float, Field(gt=0), BeforeValidator(_parse_duration)]
Moment = Annotated[datetime, BeforeValidator(_parse_moment)]
UserPath = Annotated[Path, AfterValidator(_anchor)]
# A path, which becomes absolute, or a Hub repository, which stays as it was typed.
Source = Annotated[str, AfterValidator(_anchor_source)]
