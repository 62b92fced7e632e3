"""Sampling parameters as validated fields, shared by request bodies and a model's defaults."""

from typing import TYPE_CHECKING, Annotated, Any

from msgspec import structs
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, create_model, field_validator

from app.config.types import Section
from app.core.sampling import Sampling

_OTHER_NAMES = {"repeat_penalty": AliasChoices("repeat_penalty", "repetition_penalty")}


def _optional(field: structs.FieldInfo) -> Any:
    # One error is enough for a list, however many bad items it has.
    options: dict[str, Any] = {"fail_fast": True} if isinstance(field.default, tuple) else {}
    return field.type | None, Field(None, validation_alias=_OTHER_NAMES.get(field.name), **options)


# Token ids differ from model to model, and each dialect spells a bias in its own way.
_FIELDS = {f.name: _optional(f) for f in structs.fields(Sampling) if f.name != "logit_bias"}
if TYPE_CHECKING:
    _Fields = BaseModel
else:
    _Fields = create_model("_Fields", **_FIELDS)


class SamplingFields(_Fields):
    """An optional field for each parameter of `Sampling`, with its range."""

    model_config = ConfigDict(allow_inf_nan=False)

    def chosen_sampling(self) -> dict[str, Any]:
        """The fields that were set, as keyword arguments of `Sampling`."""
        chosen = {name: value for name in _FIELDS if (value := getattr(self, name)) is not None}
        # Clients of llama-server and vLLM send -1 to ask for a random seed.
        return chosen | {"seed": None} if chosen.get("seed") == -1 else chosen


class SamplingDefaults(SamplingFields, Section):
    """A model's `defaults` table, which fills in what a request leaves out."""

    max_tokens: int | None = Field(default=None, ge=1)
    stop: tuple[Annotated[str, Field(min_length=1)], ...] | None = None
    continue_final_message: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    thinking_budget: int | None = Field(default=None, ge=0)
    # For embedders and rerankers.
    truncate: bool = False

    @field_validator("stop", mode="before")
    @classmethod
    def _one_string(cls, value: Any) -> Any:
        """Other lists are split at commas and trimmed, which would change a stop string."""
        return [value] if isinstance(value, str) else value

    def stop_over(self, own: tuple[str, ...]) -> tuple[str, ...]:
        """The default stop strings, given the model's own. An empty list turns those off."""
        return own if self.stop is None else self.stop
