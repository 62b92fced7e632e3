"""Combines the defaults in a model's GGUF header with those in the files beside it."""

import re
from typing import Any, TypeVar

from msgspec.structs import replace
from pydantic import ValidationError

from app.config.model import ModelSettings
from app.config.sampling import SamplingDefaults
from app.core.defaults import ModelDefaults
from app.core.loading import ModelFiles
from app.core.probing import ModelTraits
from app.core.sampling import DEFAULT_SAMPLERS
from app.hub.configs import read_defaults

T = TypeVar("T")

# These families state their prefixes only in their model cards, so they are known by name.
_PROMPTS_BY_NAME = {
    r"\be5 (small|base|large)\b(?!.*\binstruct\b)": {
        "query": "query: ",
        "passage": "passage: ",
        "classification": "query: ",
        "clustering": "query: ",
    },
    r"\bnomic embed text\b": {
        task: f"{task}: "
        for task in ("search_query", "search_document", "classification", "clustering")
    },
}
# The built-in default model has these only in its card's example. At temperature 1 it rambles.
_SAMPLING_BY_NAME = {r"^smollm2 360m instruct$": {"temperature": 0.2, "top_p": 0.9}}
_SHORTEST_CONTEXT = 8


def model_defaults(files: ModelFiles, traits: ModelTraits) -> ModelDefaults:
    """A value that Corral cannot use is left out with a warning, since the model runs without."""
    defaults = read_defaults(files)
    sampling: dict[str, Any] = _by_name(_SAMPLING_BY_NAME, traits.name)
    warnings = list(defaults.warnings)
    for name, value in (*traits.sampling, *defaults.sampling.items()):
        try:
            sampling |= SamplingDefaults.model_validate({name: value}).chosen_sampling()
        except ValidationError:
            warnings.append(
                f"The model's default {name} = {value} is ignored: Corral cannot use it."
            )
    if order := sampling.get("samplers"):
        # A sampler that the file's order leaves out must still work when a request asks for it.
        sampling["samplers"] = (
            *(s for s in DEFAULT_SAMPLERS if s not in order),
            *dict.fromkeys(order),
        )
    end_ids = defaults.end_ids
    if not all(0 <= token < traits.vocabulary_size for token in end_ids):
        # The other ids are then likely to stand for ordinary words here.
        warnings.append(
            f"eos_token_id = {list(end_ids)} in generation_config.json is ignored, because this "
            f"model's ids are 0 to {traits.vocabulary_size - 1}. Is the file another model's?"
        )
        end_ids = ()
    prompts = defaults.prompts or _by_name(_PROMPTS_BY_NAME, traits.name)
    return replace(
        defaults, sampling=sampling, end_ids=end_ids, prompts=prompts, warnings=tuple(warnings)
    )


def with_default_context(
    model: ModelSettings, files: ModelFiles, traits: ModelTraits
) -> ModelSettings:
    """Apply Ollama's `num_ctx`, which as there is cut to what the model was trained on."""
    context = None if model.context else read_defaults(files).context
    if not context:
        return model
    context = min(context, traits.trained_context or context, model.cache_tokens or context)
    return model.model_copy(update={"context": max(context, _SHORTEST_CONTEXT)})


def file_warnings(model: ModelSettings, files: ModelFiles, traits: ModelTraits) -> list[str]:
    """What the model's files hold that Corral cannot use."""
    defaults = model_defaults(files, traits)
    warnings = list(defaults.warnings)
    if traits.is_projector_blind:
        warnings.append(
            f"The projector {files.projector} has no vision encoder, and Corral takes no audio. "
            "The model takes only text."
        )
    problem = "" if traits.has_chat_template else template_problem(model, defaults)
    if problem and traits.causal and not traits.pooling:
        warnings.append(problem)
    return warnings


def template_problem(model: ModelSettings, defaults: ModelDefaults) -> str:
    """Why a model whose file has no chat template cannot chat, if it cannot."""
    overridden = model.chat_template or model.chat_template_file
    if overridden or not defaults.has_go_template:
        return ""
    return (
        "This model has only Ollama's Go template, which Corral cannot run, so it can complete "
        "text but cannot chat. Give it a Jinja template with `chat_template_file`, or serve a GGUF "
        "build of it from Hugging Face."
    )


def _by_name(table: dict[str, dict[str, T]], name: str) -> dict[str, T]:
    words = re.sub(r"[\W_]+", " ", name).lower()
    return next((dict(row) for pattern, row in table.items() if re.search(pattern, words)), {})
