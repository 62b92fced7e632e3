"""Translates the flags, variables and config files of llama-cpp-python's server."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from app.cli.switching.draft import Draft
from app.cli.switching.rules import UNKNOWN, Option, Options, find, read_flags, read_option
from app.config.files import read_text
from app.core.errors import ConfigError
from app.hub import selection

# The defaults of its request bodies. They apply whatever a model's file recommends.
_SAMPLING = {
    "temperature": 0.8,
    "top_k": 40,
    "top_p": 0.95,
    "min_p": 0.05,
    "repeat_penalty": 1.1,
    "samplers": ["penalties", "top_k", "typ_p", "top_p", "min_p", "temperature"],
}
# A variable gives way to a flag or a file, except for these.
_OVERRIDES = ("HOST", "PORT")
_STRUCTURED = ("tensor_split", "chat_template_kwargs")


def translate(draft: Draft, words: Sequence[str], environ: Mapping[str, str]) -> None:
    weak, strong = Options(), Options()
    for name, text in environ.items():
        if text and (rule := find("python_server", name.lower())[0]) is not UNKNOWN:
            (strong if name in _OVERRIDES else weak).append(Option(rule, name, text))
    given = Options([*read_flags("python_server", words)])
    models: list[list[Option]] = [[]]
    named = weak.take("config_file")
    if file := given.take("config_file") or named:
        for option in given:
            draft.comment(option.origin, "The server ignored flags beside a config file.")
        path = draft.path(str(file.value))
        draft.folder = path.parent
        given, models = _read_file(path)
    shared = [*weak, *given, *strong]
    draft.apply(option for option in shared if option.rule.key.startswith("server."))
    for model in models:
        own = [option for option in shared if not option.rule.key.startswith("server.")]
        _model(draft, Options([*own, *model]))
    draft.set("pool.accept_any_name", True, "there, an unknown name meant the first model")
    draft.comment("Browsers", "Other sites' pages are refused, unless in server.cors_origins.")


def _read_file(path: Path) -> tuple[Options, list[list[Option]]]:
    """The settings at the top of the file, and those of each model."""
    text = read_text(path)
    is_json = path.suffix.lower() == ".json"
    try:
        table = json.loads(text) if is_json else yaml.safe_load(text)
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path} is not valid JSON: {error}.") from None
    except (yaml.YAMLError, ValueError) as error:
        # The library's own message quotes the line, which may hold a key.
        mark = getattr(error, "problem_mark", None)
        where = f": line {mark.line + 1}, {getattr(error, 'problem', '')}" if mark else ""
        raise ConfigError(f"{path} is not valid YAML{where}.") from None
    models = table.pop("models", [{}]) if isinstance(table, dict) else None
    if not models or not isinstance(models, list) or not all(isinstance(m, dict) for m in models):
        raise ConfigError(
            f"{path} is not a config of llama-cpp-python's server, which has a list of `models`."
        )
    return Options(_options(table)), [_options(model) for model in models]


def _options(table: Mapping[Any, Any]) -> list[Option]:
    return [
        option
        for name, value in table.items()
        if value is not None
        for option in read_option("python_server", str(name), value, str(name))
    ]


def _model(draft: Draft, options: Options) -> None:
    model, alias, repository, projector, adapter = (
        _take_text(options, name)
        for name in ("model", "model_alias", "hf_model_repo_id", "clip_model_path", "lora_path")
    )
    if not model:
        raise ConfigError(f"Model {len(draft.models) + 1} has no `model`, the path of its file.")
    # In a repository, `model` is a pattern for the file's name.
    is_pattern = repository and re.search(r"[*?\[]", model)
    file = selection.quantization(model) if is_pattern else model
    source = f"hf://{repository}:{file}".removesuffix(":") if repository else model
    names = [alias] if alias else [repository or selection.stem(model), model]
    draft.add_model(names, source, "hf_model_repo_id and model" if repository else "model")
    if not file:
        draft.comment(f"model {model}", "Corral takes no pattern. Add :FILE to the source.")
    if len(draft.models) == 1:
        draft.set("preload", True, "")
    else:
        draft.set("pool.default_model", draft.models[0], "the first model")
    if repository and re.search(r"[*?\[]", projector):
        draft.comment(f"clip_model_path {projector}", "Corral finds the repository's projector.")
    elif projector:
        projector = f"hf://{repository}:{projector}" if repository else projector
        draft.set("projector", projector, "clip_model_path")
    if adapter:
        draft.set("adapters.lora.path", adapter, "lora_path")
        draft.set("adapters.lora.fixed", True, "")
    if not any(option.rule.key == "gpu_layers" for option in options):
        draft.comment("n_gpu_layers", "It was 0 by default. Corral uses a GPU if there is one.")
    if not any(option.rule.key == "context" for option in options):
        draft.comment("n_ctx", "It was 2048 by default. Corral gives as much context as fits.")
    draft.apply(map(_decoded, options))
    draft.fill_sampling(_SAMPLING)


def _take_text(options: Options, name: str) -> str:
    option = options.take(name)
    if option and not isinstance(option.value, str):
        raise ConfigError(f"{option.origin} must be text. In a file, put it in quotes.")
    return str(option.value).strip() if option else ""


def _decoded(option: Option) -> Option:
    """A flag has a list as words, and a variable has it as JSON. Both have a table as JSON."""
    if isinstance(option.value, str) and option.rule.names[0] in _STRUCTURED:
        with suppress(ValueError):
            return replace(option, value=json.loads(option.value))
        return replace(option, value=",".join(option.value.split()))
    return option
