"""The fields that all of Ollama's model requests share: `model`, `options` and `keep_alive`."""

import math
from typing import Annotated, Any

from pydantic import (
    AliasChoices,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from app.api.bodies import Body, OrText, Strings, token_limit
from app.config.sampling import SamplingFields
from app.config.types import Seconds
from app.core.caller import Caller, Caveat
from app.core.sampling import Stopping

# Ollama reloads a model for these. Here a model is loaded once for all of its clients.
_LOAD_OPTIONS = frozenset({
    "num_batch", "num_gpu", "main_gpu", "num_thread", "use_mmap", "use_mlock", "numa", "low_vram",
    "f16_kv", "vocab_only", "logits_all", "embedding_only", "draft_num_predict",
})  # fmt: skip
_parse_seconds = TypeAdapter(Seconds).validate_python


def _read_duration(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    try:
        seconds = _parse_seconds(value.removeprefix("-"))
    except ValidationError:
        raise ValueError('expected seconds, or a duration such as "5m" or "1h30m"') from None
    return -seconds if value.startswith("-") else seconds


class Options(Body, SamplingFields):
    """Sampling and stopping. Options that belong to a model's load are skipped, with a warning."""

    model_config = ConfigDict(extra="allow")

    penalize_nl: bool | None = Field(
        default=None, validation_alias=AliasChoices("penalize_newline", "penalize_nl")
    )
    num_predict: int = Field(default=-1, description="The most tokens to generate, if positive.")
    stop: str | Strings = []
    num_ctx: int = Field(default=0, description="The context that the client needs.")
    num_keep: int = Field(default=4, ge=-1, lt=2**31, description="Tokens that `shift` keeps.")

    def stopping(self, *, shift: bool) -> Stopping:
        strings = [self.stop] if isinstance(self.stop, str) else self.stop
        return Stopping(
            max_tokens=token_limit(self.num_predict or None),
            strings=tuple(filter(None, strings)),
            shift_keep=self.num_keep if shift else None,
        )


class NamedModel(Body):
    """A model, by name."""

    model: str = Field(min_length=1, max_length=512)

    @model_validator(mode="before")
    @classmethod
    def _read_older_name(cls, data: Any) -> Any:
        """Ollama's own client sends both `model` and `name`, and leaves either one empty."""
        is_older = isinstance(data, dict) and not data.get("model") and data.get("name")
        return {**data, "model": data["name"]} if is_older else data


class ModelFields(NamedModel):
    """The base of each body that runs a model."""

    options: Options = Options()
    keep_alive: Annotated[float, BeforeValidator(_read_duration), OrText()] | None = Field(
        None, description="How long the model stays loaded once it is idle. Negative is forever."
    )

    def warn_of_skipped(self, caller: Caller) -> None:
        skipped = set(_LOAD_OPTIONS.intersection(self.options.model_extra or ()))
        if self.keep_alive is not None and not caller.is_admin:
            skipped.add("keep_alive")
        caller.caveats.add(Caveat.SKIPPED_OPTIONS, skipped)

    def idle_seconds(self, caller: Caller) -> float | None:
        """It holds for all of the model's clients, so only an admin's is taken."""
        seconds = self.keep_alive if caller.is_admin else None
        return math.inf if seconds is not None and seconds < 0 else seconds
