"""Translates llama-server's flags, variables and presets, as its `common/arg.cpp` reads them."""

import configparser
import csv
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from app.cli.switching.draft import SECTIONS, Draft
from app.cli.switching.rules import UNKNOWN, Option, Options, find, read_flags, read_option
from app.config.files import read_text
from app.config.keys import named_keys
from app.config.settings import ServerSettings
from app.core.errors import ConfigError
from app.hub import selection
from app.hub.sources import folder_models

_DEFAULT_PORT = 9931
_SOURCES = ("model", "hf-repo", "model-url")
# llama.cpp pads a context to a multiple of this.
_CONTEXT_STEP = 256
# By their letters in --sampler-seq, and in llama-server's default order.
_SAMPLERS = {
    "e": "penalties", "d": "dry", "s": "top_n_sigma", "k": "top_k", "y": "typ_p", "p": "top_p",
    "m": "min_p", "x": "xtc", "t": "temperature",
}  # fmt: skip
_SAMPLER_NAMES = {name.replace("_", ""): name for name in _SAMPLERS.values()}
_SAMPLER_NAMES |= {"nucleus": "top_p", "temp": "temperature", "typ": "typ_p"}
# Each default, with the key under `general.sampling` by which a model's file replaces it.
_SAMPLING = {
    "temperature": (0.8, "temp"),
    "top_k": (40, "top_k"),
    "top_p": (0.95, "top_p"),
    "min_p": (0.05, "min_p"),
    "samplers": (list(_SAMPLERS.values()), "sequence"),
}
_ESCAPE = re.compile(r"""\\([nrt'"\\]|x[0-9a-fA-F]{2})""")


def translate(draft: Draft, words: Sequence[str], environ: Mapping[str, str]) -> None:
    options = Options([*_system_config(environ), *_variables(environ)])
    options += read_flags("llama_server", words)
    _server(draft, options)
    if any(option.rule.names[0] in _SOURCES for option in options):
        _model(draft, options)
        draft.set("preload", True, "")
        draft.set("pool.accept_any_name", True, "as llama-server does with one model")
    else:
        _router(draft, options)


def _variables(environ: Mapping[str, str]) -> Iterator[Option]:
    for variable, value in environ.items():
        if name := _name_of(variable):
            # A variable such as LLAMA_ARG_NO_JINJA counts whatever its value.
            value = "1" if find("llama_server", name)[1] else value
            yield from read_option("llama_server", name, value, variable)


def _name_of(variable: str) -> str | None:
    match = re.fullmatch(r"(?:LLAMA_ARG_|LLAMA_(?=API_KEY$)|(?=MTMD_BACKEND_))(\w+)", variable)
    return match[1].lower() if match else None


def _system_config(environ: Mapping[str, str]) -> Iterator[Option]:
    home = environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
    for path in (Path(folder, "llama.cpp", "config.ini") for folder in ("/etc", home)):
        sections = _presets(path) if path.is_file() else {}
        for option in (*sections.get("*", ()), *sections.get("default", ())):
            yield replace(option, origin=f"{option.origin} in {path}")


def _presets(path: Path) -> dict[str, list[Option]]:
    parser = configparser.RawConfigParser(delimiters="=", strict=False, default_section="")
    parser.optionxform = str  # type: ignore[assignment]
    # A comment may start anywhere, and an indented line continues nothing.
    lines = [re.split("[;#]", line)[0].strip() for line in read_text(path).split("\n")]
    try:
        parser.read_file(["[default]", *lines])
    except configparser.ParsingError as error:
        line = error.errors[0][0] - 1
        raise ConfigError(f"{path}: line {line} is neither [NAME] nor KEY = VALUE.") from None
    return {
        section.strip(): [
            option
            for key, value in parser.items(section)
            if key != "version"
            for option in read_option("llama_server", _name_of(key) or key, value, key)
        ]
        for section in parser.sections()
    }


def _server(draft: Draft, options: Options) -> None:
    _keys(draft, options)
    if host := options.take("host"):
        first, *others = str(host.value).split(",")
        if others or first.endswith(".sock"):
            draft.comment(host, "Corral listens on one TCP address. 0.0.0.0 stands for them all.")
        if not first.endswith(".sock"):
            draft.set("server.host", first, host.origin)
    draft.set("server.port", _DEFAULT_PORT, "the default of llama-server; older releases had 8080")
    draft.apply(filter(_is_global, options))
    options[:] = [option for option in options if not _is_global(option)]
    if draft.get("server.cors_origins") is None:
        draft.comment("Browsers", "Other sites' pages are refused, unless in server.cors_origins.")


def _is_global(option: Option) -> bool:
    return option.rule.key.partition(".")[0] in SECTIONS


def _keys(draft: Draft, options: Options) -> None:
    given = options.take_all("api-key")
    keys = [key for option in given for key in _row(option)]
    listed: list[str] = []
    for option in options.take_all("api-key-file"):
        path = draft.path(_text(option))
        lines = read_text(path).split("\n") if path.exists() else []
        own = {line.strip(): None for line in lines if line.strip() and line[0] != "#"}
        # Corral reads a key file more strictly. A missing one stops the server, as it should.
        is_usable = not path.exists()
        with suppress(ConfigError):
            is_usable = [*named_keys(ServerSettings(api_keys_file=path)).values()] == [*own]
        if is_usable and not draft.get("server.api_keys_file"):
            draft.set("server.api_keys_file", str(path), option.origin)
            listed += own
        else:
            draft.comment(option, "Corral cannot use this file as it is, so its keys are below.")
            keys += own
    if keys:
        draft.set("server.api_keys", keys, given[-1].origin if given else "--api-key-file")
    if len({*keys, *listed}) > 1:
        draft.comment("Keys", "Of several, none may load or pull models. Set server.admin_key.")


def _router(draft: Draft, options: Options) -> None:
    """The command line overrides a model's preset, which overrides the preset [*]."""
    folder, file = options.take("models-dir"), options.take("models-preset")
    found = _folder(draft.path(_text(folder))) if folder else {}
    presets = _presets(draft.path(_text(file))) if file else {}
    shared = presets.pop("*", [])
    for name in {**found, **{name: own for name, own in presets.items() if own or "/" in name}}:
        own = Options([*shared, *presets.get(name, ()), *options])
        if not any(option.rule.names[0] in _SOURCES for option in own):
            if name not in found and "/" not in name:
                draft.comment(f"[{name}]", "This preset names no model, so it is left out.")
                continue
            kind, source = ("model", found[name]) if name in found else ("hf-repo", name)
            own += read_option("llama_server", kind, source, "")
        for position, option in enumerate(own):
            if _is_global(option):
                why = "A preset cannot set this for the whole server."
                own[position] = Option(replace(UNKNOWN, why=why), option.origin, "")
        _model(draft, own, name)
    if file and not draft.models:
        raise ConfigError(f"No preset in {file.value} has `model` or `hf-repo`, in lower case.")
    if not draft.models:
        raise ConfigError(
            "This names no model. Add -m FILE, -hf REPOSITORY, --models-dir or --models-preset. "
            "To serve what llama-server has downloaded: corral serve ~/.cache/huggingface/hub"
        )


def _folder(path: Path) -> dict[str, str]:
    """A model that has a folder to itself goes by the folder's name."""
    models = folder_models(path)
    tops = {name: Path(file).relative_to(path).parts for name, file in models.items()}
    folders = [parts[0] for parts in tops.values() if parts[1:]]
    return {
        parts[0] if folders.count(parts[0]) == 1 else name: models[name]
        for name, parts in tops.items()
    }


def _model(draft: Draft, options: Options, name: str = "") -> None:
    _source(draft, options, name)
    embedding = options.take("embedding")
    for part in (_companions, _load_options, _chat, _sampler_lists):
        part(draft, options)
    sizes = Options(options.take_all("ctx-size", "parallel", "kv-unified", "kv-unified-per-slot"))
    draft.apply(options)
    if embedding and embedding.value and draft.header and draft.generates:
        draft.set("pooling", "mean", f"{embedding}, on a model that has no pooling of its own")
    elif embedding and embedding.value:
        draft.comment(embedding, embedding.rule.why)
    generates = draft.generates and not (embedding and embedding.value)
    _sizes(draft, sizes, generates)
    if generates:
        _sampling_defaults(draft)


def _source(draft: Draft, options: Options, name: str) -> None:
    """Without an alias, llama-server calls a model by its repository or its path."""
    path, repository, url = map(options.take, _SOURCES)
    chosen = repository or url or path
    assert chosen
    source = called = _text(chosen)
    if repository:
        file = options.take("hf-file")
        source = f"hf://{source.partition(':')[0]}:{_text(file)}" if file else f"hf://{source}"
    aliases = [alias.strip() for option in options.take_all("alias") for alias in _row(option)]
    short = called if repository else selection.stem(called.partition("?")[0])
    draft.add_model([name, *aliases] if name or aliases else [short, called], source, chosen.origin)
    for unused in (option for option in (path, url) if option and option is not chosen):
        draft.comment(unused, f"{chosen.origin} names the model, and Corral caches it by itself.")


def _companions(draft: Draft, options: Options) -> None:
    if repository := options.take("spec-draft-hf"):
        file = options.take("spec-draft-model")
        name = _text(repository)
        source = f"{name.partition(':')[0]}:{_text(file)}" if file else name
        draft.set("draft_source", f"hf://{source}", repository.origin)
    elif file := options.take("spec-draft-model"):
        if selection.is_drafter(_text(file)) and not selection.is_head(_text(file)):
            draft.comment(file, "Corral cannot run EAGLE-3, DFlash or DSpark drafters.")
        else:
            draft.apply([file])
    if (automatic := options.take("mmproj-auto")) and automatic.value:
        draft.comment(automatic, "Corral uses the projector that comes with a model by default.")
    elif automatic:
        draft.set("projector", "", automatic.origin)

    unapplied = options.take("lora-init-without-apply")
    is_fixed = not (unapplied and unapplied.value)
    if unapplied:
        draft.comment(unapplied, "A request chooses an adapter by naming MODEL:ADAPTER.")
    for option in options.take_all("lora", "lora-scaled"):
        for item in _row(option):
            is_scaled = option.rule.names[0] == "lora-scaled" and ":" in item
            path, scale = item.rsplit(":", 1) if is_scaled else (item, "1")
            table = "adapters." + re.sub(r"[^\w-]", "-", Path(path).stem)
            while draft.get(f"{table}.path"):
                table += "-2"
            draft.set(f"{table}.path", path, option.origin)
            draft.set(f"{table}.scale", scale, option.origin)
            draft.set(f"{table}.fixed", is_fixed, "")


def _load_options(draft: Draft, options: Options) -> None:
    if mode := options.take("load-mode"):
        if mode.value in ("none", "mmap", "dio", "mlock", "mmap+mlock"):
            draft.set("mmap", "mmap" in mode.value, mode)
            draft.set("mlock", "mlock" in mode.value, mode)
        else:
            draft.comment(mode, "Corral maps the weights, or reads them if `mmap` is false.")
    cache, share = options.take("moe-cache-mib"), options.take("moe-cache-cpu-share")
    if cache:
        draft.set("moe_cache_size", f"{int(_number(cache))}MiB", cache.origin)
    if share and _number(cache):
        draft.set("moe_cache_cpu_share", share.value, share.origin)
    elif share:
        draft.comment(share, "It has no effect without --moe-cache-mib.")
    for kinds in options.take_all("spec-type"):
        if "draft-mtp" in _row(kinds):
            draft.set("mtp_head", True, kinds)
        else:
            draft.comment(kinds, "Corral chooses its drafters by timing them.")
    if scale := options.take("rope-scale"):
        draft.set("rope_freq_scale", 1 / (_number(scale) or 1), scale)
    if split := options.take("tensor-split"):
        options.append(replace(split, value=_text(split).replace("/", ",")))


def _sizes(draft: Draft, options: Options, generates: bool) -> None:
    """-c is the whole cache. Slots divide it, unless it is unified, as it is without -np."""
    size, parallel = options.take("ctx-size"), options.take("parallel")
    unified, limit = options.take("kv-unified"), options.take("kv-unified-per-slot")
    cache, slots, most = (max(int(_number(each)), 0) for each in (size, parallel, limit))
    context, origins = cache, [size]
    if slots > 1 and not (unified and unified.value):
        context = -(-(cache // slots) // _CONTEXT_STEP) * _CONTEXT_STEP
        origins.append(parallel)
    if most and not 0 < context <= most:
        context, origins = most, [limit]
    origin = " ".join(map(str, origins))
    metadata = draft.header.metadata if draft.header else {}
    trained = metadata.get(f"{metadata.get('general.architecture')}.context_length", context)
    if trained < context and not draft.get("rope_freq_scale"):
        context, origin = trained, f"{origin}, cut to the model's own length"
    if context:
        draft.set("context", context, origin)
    elif size:
        draft.comment(size, "Corral gives the model as much of its trained context as fits.")
    if generates and cache > context:
        draft.set("cache_tokens", cache, size)
    if parallel:
        draft.comment(parallel, "Corral runs as many requests at once as fit in the cache.")
    if unified:
        draft.comment(unified, "All requests share one cache.")
    if limit and limit not in origins:
        draft.comment(limit, "It does not lower the context.")


def _chat(draft: Draft, options: Options) -> None:
    if template := options.take("chat-template", "chat-template-file"):
        if template.rule.key == "chat_template" and "{" not in _text(template):
            why = "Corral uses the model's own template. `chat_template_file` replaces it."
            draft.comment(template, why)
        else:
            draft.apply([template])
    variables: dict[str, Any] = {}
    given = options.take_all("chat-template-kwargs", "reasoning", "reasoning-effort")
    for option in given:
        match option.rule.names[0], _text(option):
            case "reasoning", "on" | "enabled" | "true" | "1":
                variables["enable_thinking"] = True
            case "reasoning", "off" | "disabled" | "false" | "0":
                variables["enable_thinking"] = False
            case ("reasoning", _) | ("reasoning-effort", "default"):
                draft.comment(option, "This leaves the choice to the template, as Corral does.")
            case "reasoning-effort", level:
                variables["reasoning_effort"] = level
            case _, text:
                try:
                    variables |= json.loads(text)
                except (ValueError, TypeError):
                    raise ConfigError(f"{option.origin} needs a JSON object, in quotes.") from None
    if variables:
        origin = ", ".join(option.origin for option in given)
        draft.set("defaults.chat_template_kwargs", variables, origin)


def _sampler_lists(draft: Draft, options: Options) -> None:
    if order := options.take("samplers", "sampler-seq"):
        text, known = _text(order), _SAMPLERS
        items = list(text)
        if order.rule.names[0] == "samplers":
            items, known = re.sub("[-_ ]", "", text).lower().split(";"), _SAMPLER_NAMES
        names = dict.fromkeys(known[item] for item in items if item in known)
        draft.set("defaults.samplers", list(names), order.origin)
        if others := [item for item in items if item and item not in known]:
            draft.comment(order, f"Corral does not have the sampler {' or '.join(others)}.")
    for name in ("reverse-prompt", "dry-sequence-breaker"):
        texts: list[str] = []
        for option in (given := options.take_all(name)):
            text = _ESCAPE.sub(
                lambda match: match[0].encode().decode("unicode_escape"), _text(option)
            )
            texts = [] if (name, text) == ("dry-sequence-breaker", "none") else [*texts, text]
        if given:
            draft.set(given[-1].rule.key, texts, given[-1].origin)


def _sampling_defaults(draft: Draft) -> None:
    if draft.get("defaults.mirostat"):
        draft.set("defaults.samplers", ["temperature"], "llama-server runs no other with Mirostat")
    if draft.get("defaults.dry_multiplier"):
        draft.fill_sampling({"dry_penalty_last_n": 64})
    own = draft.header.metadata if draft.header else {}
    defaults = _SAMPLING.items()
    draft.fill_sampling({k: v for k, (v, key) in defaults if f"general.sampling.{key}" not in own})
    if not draft.header:
        why = "If the model's file recommends its own, llama-server used that, and not its default."
        draft.comment("Sampling", f"{why} Remove those lines to have the same.")


def _text(option: Option) -> str:
    if not isinstance(option.value, str) or not option.value:
        raise ConfigError(f"{option.origin} needs a value.")
    return option.value


def _number(option: Option | None) -> float:
    if option and not re.fullmatch(r"-?\d{1,12}(\.\d+)?", _text(option).strip()):
        raise ConfigError(f"{option}: expected a number.")
    return float(option.value) if option else 0


def _row(option: Option) -> list[str]:
    """The items of a comma-separated value. Quotes keep a comma inside one."""
    text = _text(option) if option.value else ""
    return [item for row in csv.reader(text.splitlines()) for item in row if item]
