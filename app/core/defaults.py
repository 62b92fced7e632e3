"""The settings that a model's publisher ships with it."""

from typing import Any, Literal

from msgspec import Struct


class ModelDefaults(Struct, frozen=True, kw_only=True):
    """What a model's own files ask for. Its configuration, and then a request, override each."""

    # Fields of `Sampling`.
    sampling: dict[str, Any] = {}
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    # `eos_token_id` in generation_config.json.
    end_ids: tuple[int, ...] = ()
    context: int | None = None
    system: str = ""
    # Example turns that open every chat, each as a role and a text.
    messages: tuple[tuple[Literal["system", "user", "assistant"], str], ...] = ()
    # The prefixes that an embedding model was trained with, by name.
    prompts: dict[str, str] = {}
    # Ollama formats its chats with Go code or a Go template, so ChatML would be a wrong guess.
    has_go_template: bool = False
    # A sentence for each setting that could not be kept.
    warnings: tuple[str, ...] = ()
