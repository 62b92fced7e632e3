"""Sampling fields and their ranges, shared by request bodies and a model's defaults."""

from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from app.config.types import Section
from app.core.sampling import SamplerName


class SamplingFields(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    temperature: float | None = Field(default=None, ge=0, le=100)
    top_k: int | None = Field(default=None, ge=-1, lt=2**31)
    top_p: float | None = Field(default=None, ge=0, le=1)
    min_p: float | None = Field(default=None, ge=0, le=1)
    typical_p: float | None = Field(default=None, ge=0, le=1)
    tfs_z: float | None = Field(default=None, ge=0, le=1)
    top_n_sigma: float | None = Field(default=None, ge=-1, le=100)
    xtc_probability: float | None = Field(default=None, ge=0, le=1)
    xtc_threshold: float | None = Field(default=None, ge=0, le=1)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    repeat_penalty: float | None = Field(
        default=None,
        ge=0.01,
        le=100,
        validation_alias=AliasChoices("repeat_penalty", "repetition_penalty"),
    )
    repeat_last_n: int | None = Field(default=None, ge=-1, lt=2**31)
    penalize_nl: bool | None = None
    dry_multiplier: float | None = Field(default=None, ge=0, le=100)
    dry_base: float | None = Field(default=None, ge=1, le=100)
    dry_allowed_length: int | None = Field(default=None, ge=1, lt=2**31)
    dry_penalty_last_n: int | None = Field(default=None, ge=-1, lt=2**31)
    dry_sequence_breakers: tuple[str, ...] | None = Field(
        default=None, max_length=64, fail_fast=True
    )
    mirostat: Literal[0, 1, 2] | None = None
    mirostat_tau: float | None = Field(default=None, gt=0, le=100)
    mirostat_eta: float | None = Field(default=None, gt=0, le=10)
    samplers: tuple[SamplerName, ...] | None = Field(default=None, max_length=10, fail_fast=True)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**63)

    def chosen_sampling(self) -> dict[str, Any]:
        """The fields that were set, as keyword arguments of `Sampling`."""
        values = ((name, getattr(self, name)) for name in SamplingFields.model_fields)
        chosen = {name: value for name, value in values if value is not None}
        # Clients of llama-server and vLLM send -1 to ask for a random seed.
        return chosen | {"seed": None} if self.seed == -1 else chosen


class SamplingDefaults(SamplingFields, Section):
    max_tokens: int | None = Field(default=None, ge=1)
    continue_final_message: bool = True
