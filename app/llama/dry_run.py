"""Loads that read a model's header and allocate nothing."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from math import ceil
from pathlib import Path

import llama_cpp
from llama_cpp import mtmd_cpp
from msgspec.structs import replace

from app.core.devices import bytes_by_device, merge_memory
from app.core.errors import ModelLoadError
from app.core.loading import LoadOptions, MemoryUse, ModelFiles
from app.core.probing import ModelTraits, Project
from app.llama import handles, head_files, library, log, memory
from app.llama.head import hidden_state_memory
from app.llama.lanes import lane_options
from app.llama.on_demand import on_demand_credit
from app.llama.params import expert_pattern, model_params
from app.llama.projector_size import image_limits, projector_memory
from app.llama.shortlister import LlamaShortlister
from app.llama.tensors import read_tensors

_POOLING = {"1": "mean", "2": "cls", "3": "last", "4": "rank"}
# The keys under `general.sampling`, and the fields of `Sampling` that they set.
_SAMPLING_KEYS = {
    "sequence": "samplers",
    "temp": "temperature",
    "penalty_last_n": "repeat_last_n",
    "penalty_repeat": "repeat_penalty",
    **{key: key for key in ("top_k", "top_p", "min_p", "xtc_probability", "xtc_threshold")},
    **{key: key for key in ("mirostat", "mirostat_tau", "mirostat_eta")},
}
_OLLAMA_ADVICE = (
    "Ollama stores some models in a layout that only its own engine reads. "
    "Serve a GGUF build of this one: https://huggingface.co/models?library=gguf"
)
_BLOCK = re.compile(r"blk\.(\d+)\.")


def inspect(files: ModelFiles) -> ModelTraits:
    tensors = _tensor_sizes(files.model)
    if head_files.is_only_a_head(tensors):
        raise ModelLoadError(
            f"{files.model} is an MTP head, not a model. Serve the model that it was made for, "
            "with this file beside it under a name that starts with mtp-."
        )
    is_blind = files.projector is not None and _hears_only(files.projector)
    projector = None if is_blind else files.projector
    with _model(files.model, LoadOptions(), _OLLAMA_ADVICE if files.manifest else "") as model:
        architecture = handles.architecture(model)
        bidirectional = handles.metadata(model, f"{architecture}.attention.causal") == "false"
        blocks = handles.block_count(model)
        experts = {name: size for name, size in tensors.items() if re.match(expert_pattern(), name)}
        state_bytes = _sequence_bytes(model, full_windows=True)
        vocabulary = llama_cpp.llama_model_get_vocab(model)
        assert vocabulary
        indivisible, adjustable = image_limits(projector) if projector else (0, 0)
        return ModelTraits(
            architecture=architecture,
            parameters=llama_cpp.llama_model_n_params(model),
            quantization=library.quantization(model),
            trained_context=llama_cpp.llama_model_n_ctx_train(model),
            layer_bytes=_layer_bytes(tensors, blocks),
            expert_bytes=_layer_bytes(experts, blocks) if experts else (),
            experts=_count(model, "expert_count"),
            active_experts=_count(model, "expert_used_count"),
            causal=not (llama_cpp.llama_model_has_encoder(model) or bidirectional),
            pooling=_POOLING.get(handles.metadata(model, f"{architecture}.pooling_type")),
            has_rank_head="cls.weight" in tensors or "cls.output.weight" in tensors,
            learned_positions="position_embd.weight" in tensors,
            state_bytes=state_bytes,
            window_bytes=_sequence_bytes(model, full_windows=False) - state_bytes,
            has_projector=projector is not None,
            image_tokens=indivisible,
            image_max_tokens=adjustable,
            has_head=head_files.has_head(model, tensors),
            rolls_back=architecture in head_files.ROLLS_BACK,
            name=handles.metadata(model, "general.name"),
            vocabulary_size=llama_cpp.llama_vocab_n_tokens(vocabulary),
            has_chat_template=bool(llama_cpp.llama_model_chat_template(model, None)),
            sampling=_sampling(model),
            is_projector_blind=is_blind,
        )


def project(request: Project) -> tuple[MemoryUse, ...]:
    files, options = request.files, request.options
    with _model(files.model, options) as model:
        with _context(model, options) as context:
            uses = memory.breakdown(context, options)
            lanes = lane_options(context, options, request.adapters)
            head = _head_memory(model, context, files, options) if options.head else ()
        uses += on_demand_credit(files.model, handles.architecture(model), options)
        for lane in lanes:
            uses += memory.without_weights(_breakdown(model, lane))
        cached = _expert_cache(model, options, uses) if options.moe_cache_size else ()
    for adapter in request.adapters:
        _tensor_sizes(adapter)
    uses += memory.adapter_memory(request.adapters, uses)
    if files.projector:
        uses += projector_memory(files.projector, options)
    if request.draft:
        if head_files.is_only_a_head(_tensor_sizes(request.draft)):
            raise ModelLoadError(
                f"`draft_source` is {request.draft}, which is an MTP head. Give it a name that "
                "starts with mtp-."
            )
        with _model(request.draft, options.for_draft()) as draft:
            uses += _breakdown(draft, options.for_draft())
    return merge_memory(uses + head + cached)


def expert_cache(
    path: str, options: LoadOptions, uses: Iterable[MemoryUse]
) -> tuple[MemoryUse, ...]:
    """`_expert_cache` for a model that is loaded, and has these `uses`."""
    with _model(path, options) as model:
        return _expert_cache(model, options, uses)


def _expert_cache(
    model: llama_cpp.llama_model_p, options: LoadOptions, uses: Iterable[MemoryUse]
) -> tuple[MemoryUse, ...]:
    """llama.cpp counts a cache of experts as KV cache. These uses move it to the weights."""
    without = _breakdown(model, replace(options, moe_cache_size=0))
    ours, others = (
        bytes_by_device(use for use in each if use.kind == "kv_cache") for each in (uses, without)
    )
    return tuple(
        use
        for device, size in (ours - others).items()
        for use in (MemoryUse(device, "weights", size), MemoryUse(device, "kv_cache", -size))
    )


def _head_memory(
    model: llama_cpp.llama_model_p,
    context: llama_cpp.llama_context_p,
    files: ModelFiles,
    options: LoadOptions,
) -> tuple[MemoryUse, ...]:
    hidden, own = hidden_state_memory(model, options), options.for_head()
    if options.head == "model_file":
        return (hidden, *memory.without_weights(_breakdown(model, own)))
    assert files.head
    tensors = _tensor_sizes(files.head)
    with _model(files.head, own) as head:
        head_files.check_match(model, head, tensors)
        with _context(head, own, context) as drafting:
            return (hidden, *memory.breakdown(drafting, own))


@contextmanager
def _model(path: str, options: LoadOptions, advice: str = "") -> Iterator[llama_cpp.llama_model_p]:
    params = model_params(options)
    params.no_alloc = True
    # llama.cpp aborts if it is asked to map a file that it does not allocate.
    params.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE
    try:
        model = handles.open_model(path, params)
    except ModelLoadError as error:
        if not advice:
            raise
        raise ModelLoadError(f"{error.message.rstrip('.')}. {advice}") from None
    try:
        yield model
    finally:
        llama_cpp.llama_model_free(model)


@contextmanager
def _context(
    model: llama_cpp.llama_model_p,
    options: LoadOptions,
    drafts_for: llama_cpp.llama_context_p | None = None,
) -> Iterator[llama_cpp.llama_context_p]:
    shortlister = LlamaShortlister.of(model, options)
    context = handles.open_context(model, options, shortlister, drafts_for)
    try:
        yield context
    finally:
        llama_cpp.llama_free(context)


def _breakdown(model: llama_cpp.llama_model_p, options: LoadOptions) -> tuple[MemoryUse, ...]:
    with _context(model, options) as context:
        return memory.breakdown(context, options)


def _sequence_bytes(model: llama_cpp.llama_model_p, *, full_windows: bool) -> int:
    """What one more sequence adds to the cache."""
    window = llama_cpp.llama_model_n_swa(model)
    if not (handles.has_recurrent_state(model) or (window > 0 and not full_windows)):
        return 0
    # Windows are padded to 256 cells together, and never outgrow the whole cache.
    added = min(ceil(256 / window), 64) if window > 0 else 1
    options = LoadOptions(
        cache_tokens=(added + 1) * window + 2048, full_sliding_window=full_windows
    )

    def cache_bytes(sequences: int) -> int:
        uses = _breakdown(model, replace(options, max_sequences=sequences))
        return sum(use.bytes for use in uses if use.kind == "kv_cache")

    return (cache_bytes(1 + added) - cache_bytes(1)) // added


def _count(model: llama_cpp.llama_model_p, key: str) -> int:
    """0 if the number differs by layer, since llama.cpp does not show arrays."""
    count = handles.metadata(model, f"{handles.architecture(model)}.{key}")
    return int(count) if count.isdigit() else 0


def _sampling(model: llama_cpp.llama_model_p) -> tuple[tuple[str, str], ...]:
    return tuple(
        (field, value.replace(";", ","))
        for key, field in _SAMPLING_KEYS.items()
        if (value := handles.metadata(model, f"general.sampling.{key}"))
    )


def _hears_only(projector: str) -> bool:
    _tensor_sizes(projector)
    inputs = mtmd_cpp.mtmd_get_cap_from_file(os.fsencode(projector))
    return bool(inputs.inp_audio and not inputs.inp_vision)


def _layer_bytes(tensors: dict[str, int], blocks: int) -> tuple[int, ...]:
    sizes: Counter[int] = Counter()
    for name, size in tensors.items():
        if match := _BLOCK.match(name):
            sizes[int(match[1])] += size
    return (*(sizes[block] for block in range(blocks)), tensors.get("output.weight", 0))


def _tensor_sizes(path: str) -> dict[str, int]:
    """Of every part of a GGUF, each of which is checked to be whole."""
    parts = handles.file_parts(path)
    return {name: size for part in parts for name, size in _part_sizes(Path(part)).items()}


def _part_sizes(path: Path) -> dict[str, int]:
    if not path.is_file():
        raise ModelLoadError(f"{path} does not exist. Check the path, or fetch the file again.")
    tensors = read_tensors(path)
    if tensors is None:
        raise ModelLoadError(
            f"{path} is not a GGUF file, or is truncated or damaged ({log.last_errors()}). "
            "Fetch or convert it again."
        )
    end = max((tensor.end for tensor in tensors), default=0)
    if (length := path.stat().st_size) < end:
        raise ModelLoadError(
            f"{path} is truncated: it has {length:,} of {end:,} bytes. Fetch or copy it again."
        )
    return {tensor.name: tensor.size for tensor in tensors}
