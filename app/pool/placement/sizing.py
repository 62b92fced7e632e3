"""Works out a model's task, its default sizes, and the smaller and larger sizes to try."""

from dataclasses import dataclass
from typing import Protocol

from msgspec.structs import replace

from app.config.model import ModelSettings
from app.core.devices import format_size
from app.core.errors import ModelLoadError
from app.core.loading import HeadSource, LlamaOptions, LoadOptions, Task
from app.core.probing import ModelTraits

# A model with less is degraded, as coding agents open with 10,000 to 25,000 tokens.
_DEFAULT_CONTEXT = 32768
# Even a projection keeps a record for every cell, and some models claim ten million.
_LONGEST_CONTEXT = 2**20
_DEFAULT_ENCODER_CONTEXT = 8192
_DEFAULT_CACHE = 16384
_SMALLEST_CONTEXT = 512
_GPU_BATCH = 2048
_MICRO_BATCH = 512
_SEQUENCES = 128
_ENCODER_SEQUENCES = 64
# For models that pay for every sequence up front: with a state, or with a window of its own.
_COSTLY_SEQUENCES = 32
_FEWEST_SEQUENCES = 4
_FEWEST_OUTPUTS = 64
# The bytes that such a model's sequences may take before its context has grown.
_HOST_SEQUENCE_ALLOWANCE = 2**30
_GPU_SEQUENCE_ALLOWANCE = 2**26
_CONTEXTS_CACHED = (8, 4, 2)
# Some projectors' own limits are four times this or more, and such an image would fill a card.
_IMAGE_TOKENS = 4096
# One for each token of an MTP head's longest draft.
_MOST_SNAPSHOTS = 3
# Every sequence gets them, so for many sequences they would take more memory than they are worth.
_SNAPSHOT_ALLOWANCE = 2**31


class TaskTraits(Protocol):
    """What a model's file says of its task."""

    @property
    def causal(self) -> bool: ...
    @property
    def pooling(self) -> str | None: ...
    @property
    def has_rank_head(self) -> bool: ...


def task_of(traits: TaskTraits, model: ModelSettings) -> Task:
    """What the model does. The settings override what its file says."""
    if model.pooling:
        return "rerank" if model.pooling == "rank" else "embed"
    if traits.has_rank_head or traits.pooling == "rank":
        return "rerank"
    causal = model.attention == "causal" if model.attention else traits.causal
    return "generate" if causal and not traits.pooling else "embed"


@dataclass(frozen=True)
class Sizing:
    """Proposes load options, with no devices yet. What the operator set is kept in them all."""

    traits: ModelTraits
    model: ModelSettings
    cores: int
    # An MTP head that every size includes. Otherwise one is added afterwards, if there is room.
    head: HeadSource | None = None

    def default(self, *, gpu: bool) -> LoadOptions:
        self._check()
        model, task = self.model, task_of(self.traits, self.model)
        fields = {name: getattr(model, name) for name in LlamaOptions.__struct_fields__}
        fields["image_max_tokens"] = self.image_max_tokens
        fields["mmap"] = model.mmap and not (gpu and model.pin_experts)
        if task != "generate":
            own = "rank" if task == "rerank" else self.traits.pooling or "mean"
            fields["pooling"] = model.pooling or own
        threads = model.threads or self.cores
        options = LoadOptions(
            task=task,
            threads=threads,
            batch_threads=model.batch_threads or threads,
            gpu_layers=0,
            cpu_moe_layers=model.cpu_moe_layers or 0,
            moe_cache_size=self.fixed_expert_cache if gpu else 0,
            moe_cache_cpu_share=model.moe_cache_cpu_share or 0.0,
            offload_projector=model.offload_projector is not False,
            **fields,
        )
        return self._decoder(options, gpu) if task == "generate" else self._encoder(options, gpu)

    def sizes_to_try(self, *, gpu: bool) -> list[LoadOptions]:
        """The default sizes, followed by ever smaller KV caches."""
        options = self.default(gpu=gpu)
        sizes = [options]
        while (options := self._halved(options)) != sizes[-1]:
            sizes.append(options)
        return sizes

    @property
    def longest_context(self) -> int:
        """The context that the model gets when memory is plentiful."""
        default = self.default(gpu=True)
        if self.model.context or self._fixed_cache(default.task) or not self._is_chunked(default):
            return default.context
        return max(min(self.traits.trained_context, _LONGEST_CONTEXT), default.context)

    @property
    def most_sequences(self) -> int:
        """The number of sequences that the model gets when memory is plentiful."""
        default = self.default(gpu=True)
        if self.model.max_sequences or default.task != "generate":
            return default.max_sequences
        return min(_SEQUENCES, default.batch_size)

    @property
    def has_short_windows(self) -> bool:
        return bool(self.traits.window_bytes) and not self.model.full_sliding_window

    @property
    def sequence_bytes(self) -> int:
        """What each sequence takes, whether or not it is in use."""
        return self.traits.state_bytes + self.traits.window_bytes * self.has_short_windows

    @property
    def image_max_tokens(self) -> int | None:
        """The limit on an image, if it is not the projector's own."""
        is_too_large = self.traits.image_max_tokens > _IMAGE_TOKENS
        return self.model.image_max_tokens or (_IMAGE_TOKENS if is_too_large else None)

    @property
    def image_batch(self) -> int:
        """The tokens of an image that must share one micro-batch."""
        return self.traits.image_tokens and (self.image_max_tokens or self.traits.image_tokens)

    @property
    def fixed_expert_cache(self) -> int:
        """The bytes of the cache of experts, if the operator has given a number."""
        size = self.model.moe_cache_size
        return int(size) if isinstance(size, int) else 0

    @property
    def least_expert_cache(self) -> int:
        """llama.cpp needs slots for one token's experts, as many for the CPU's share, and one."""
        traits = self.traits
        slots = traits.active_experts * (2 if self.model.moe_cache_cpu_share else 1) + 1
        return slots * max(traits.expert_bytes) // (traits.experts or slots)

    def most_snapshots(self, options: LoadOptions) -> int:
        """The copies of each sequence's recurrent state that are worth keeping for a head."""
        each = self.traits.state_bytes * options.max_sequences
        return min(_MOST_SNAPSHOTS, _SNAPSHOT_ALLOWANCE // max(each, 1)) * self.traits.rolls_back

    def with_context(self, options: LoadOptions, context: int) -> LoadOptions:
        cache = max(options.cache_tokens, context)
        if self._is_chunked(options):
            return replace(options, context=context, cache_tokens=cache)
        return _within(options, context, cache, cache, cache, options.max_sequences)

    def with_sequences(self, options: LoadOptions, sequences: int) -> LoadOptions:
        sizes = options.context, options.cache_tokens, options.batch_size, options.micro_batch_size
        return _within(options, *sizes, sequences)

    def for_host_experts(self, options: LoadOptions) -> list[LoadOptions]:
        """Each prefill pass copies the host's experts to a GPU, so a long pass is tried first."""
        if self.model.micro_batch_size or options.micro_batch_size == options.batch_size:
            return [options]
        longer = max(options.micro_batch_size, min(options.batch_size, _GPU_BATCH))
        return [replace(options, micro_batch_size=longer), options]

    def enlarged(self, options: LoadOptions) -> list[LoadOptions]:
        """Sizes for a GPU with room to spare, largest first: more cache, or an encoder's batch."""
        if self._fixed_cache(options.task):
            return []
        if options.task != "generate":
            sizes = options.context, options.cache_tokens, _GPU_BATCH, _GPU_BATCH
            longer = _within(options, *sizes, options.max_sequences)
            return [longer] if longer.batch_size > options.batch_size else []
        caches = (count * min(options.context, _DEFAULT_CONTEXT) for count in _CONTEXTS_CACHED)
        return [replace(options, cache_tokens=n) for n in caches if n > options.cache_tokens]

    def warnings(self) -> list[str]:
        traits, model = self.traits, self.model
        warnings = []
        stretched = model.rope_scaling or model.rope_freq_scale or model.rope_freq_base
        if (model.context or 0) > traits.trained_context > 0 and not stretched:
            warnings.append(
                f"`context` is {model.context}, but the model was trained on "
                f"{traits.trained_context} tokens. Expect poor output past that, or set "
                "`rope_scaling` and `rope_freq_scale`."
            )
        if task_of(traits, model) == "embed" and not (model.pooling or traits.pooling):
            warnings.append("The file names no pooling, so the mean is used. Set `pooling`.")
        return warnings

    def _check(self) -> None:
        traits, model = self.traits, self.model
        if task_of(traits, model) == "rerank" and not traits.has_rank_head:
            raise ModelLoadError(
                "Rank pooling needs a classification head, and this file has none. Use a "
                "cross-encoder that was converted with its head, or set another `pooling`."
            )
        if traits.learned_positions and (model.context or 0) > traits.trained_context:
            raise ModelLoadError(
                f"`context` is {model.context}, but the model has only "
                f"{traits.trained_context} positions. Lower it."
            )
        self._check_experts()
        if model.image_max_tokens and not traits.has_projector:
            raise ModelLoadError("`image_max_tokens` is set, but the model takes no images.")
        if model.page_weights and (model.mlock or not model.mmap):
            raise ModelLoadError("`page_weights` needs `mmap`, and contradicts `mlock`.")
        mix = model.yarn_ext_factor
        if model.yarn_attn_factor and (model.rope_scaling == "yarn" if mix is None else mix):
            raise ModelLoadError(
                "llama.cpp works out `yarn_attn_factor` itself, and would ignore this one, unless "
                "`yarn_ext_factor` is 0. Remove it, or set that."
            )
        _require_order(model, "context", "cache_tokens")
        _require_order(model, "micro_batch_size", "batch_size")
        for rows in ("micro_batch_size", "batch_size", "max_sequences"):
            _require_order(model, rows, "cache_tokens")
        _require_order(model, "max_sequences", "batch_size")

    def _check_experts(self) -> None:
        model = self.model
        for name in ("cpu_moe_layers", "moe_cache_size", "pin_experts"):
            if getattr(model, name) and not self.traits.has_experts:
                raise ModelLoadError(f"`{name}` is set, but the model has no experts.")
        if model.moe_cache_cpu_share and not model.moe_cache_size:
            raise ModelLoadError("`moe_cache_cpu_share` needs `moe_cache_size`. Set that too.")
        if model.moe_cache_size and model.split_mode == "tensor":
            raise ModelLoadError('`moe_cache_size` does not work with `split_mode = "tensor"`.')
        if self.fixed_expert_cache and self.fixed_expert_cache < self.least_expert_cache:
            raise ModelLoadError(
                f"`moe_cache_size` must hold one token's experts. Give it more than "
                f'{format_size(self.least_expert_cache)}, with a unit, or "max".'
            )
        if model.pin_experts and model.page_weights:
            raise ModelLoadError("`pin_experts` contradicts `page_weights`. Remove one.")
        if "mmap" in model.model_fields_set and model.pin_experts == model.mmap:
            raise ModelLoadError(
                "`pin_experts` contradicts `mmap`, since weights are either pinned or mapped. "
                "Remove one."
            )

    def _decoder(self, options: LoadOptions, gpu: bool) -> LoadOptions:
        traits, model = self.traits, self.model
        trained = traits.trained_context or _DEFAULT_CONTEXT
        context = model.context or min(trained, model.cache_tokens or _DEFAULT_CONTEXT)
        micro_batch = model.micro_batch_size or max(_MICRO_BATCH, self.image_batch)
        sequences = model.max_sequences or self._default_sequences(gpu)
        batch = model.batch_size or max(_GPU_BATCH if gpu else _MICRO_BATCH, micro_batch)
        cache = model.cache_tokens or max(context, _DEFAULT_CACHE, batch)
        options = _within(options, context, cache, batch, micro_batch, sequences)
        if options.micro_batch_size < self.image_batch:
            raise ModelLoadError(
                f"An image's {self.image_batch} tokens must be read at once. Raise "
                "`micro_batch_size`, `batch_size` and `cache_tokens` to that, or leave them unset."
            )
        if self.head:
            return replace(options, head=self.head, state_snapshots=self.most_snapshots(options))
        return options

    def _encoder(self, options: LoadOptions, gpu: bool) -> LoadOptions:
        """Most inputs are pooled within one micro-batch, so the three sizes are set as one."""
        model = self.model
        chosen = {model.cache_tokens, model.batch_size, model.micro_batch_size} - {None}
        if len(chosen) > 1:
            raise ModelLoadError(
                "`cache_tokens`, `batch_size` and `micro_batch_size` are one number for an "
                "embedding or rerank model. Set one of them."
            )
        _require_order(model, "context", "batch_size")
        _require_order(model, "context", "micro_batch_size")
        _require_order(model, "max_sequences", "micro_batch_size")
        trained = self.traits.trained_context or _DEFAULT_ENCODER_CONTEXT
        fixed = self._fixed_cache(options.task)
        context = model.context or min(trained, fixed or _DEFAULT_ENCODER_CONTEXT)
        cache = fixed or max(context, _GPU_BATCH if gpu else _MICRO_BATCH)
        batch = _MICRO_BATCH if self._is_chunked(options) and not fixed else cache
        sequences = model.max_sequences or _ENCODER_SEQUENCES
        return _within(options, context, cache, batch, batch, sequences)

    def _is_chunked(self, options: LoadOptions) -> bool:
        """Whether an input may span passes. If not, its memory grows with its length squared."""
        causal = self.traits.causal and options.attention != "non_causal"
        return options.task == "generate" or (causal and options.pooling == "last")

    def _fixed_cache(self, task: Task) -> int | None:
        """The size of the cache, if the operator has set it."""
        model = self.model
        if task == "generate":
            return model.cache_tokens
        return model.cache_tokens or model.batch_size or model.micro_batch_size

    def _default_sequences(self, gpu: bool) -> int:
        if not self.sequence_bytes:
            return _SEQUENCES
        on_gpu = gpu and self.model.offload_kv
        allowance = _GPU_SEQUENCE_ALLOWANCE if on_gpu else _HOST_SEQUENCE_ALLOWANCE
        return max(_FEWEST_SEQUENCES, min(allowance // self.sequence_bytes, _COSTLY_SEQUENCES))

    def _halved(self, options: LoadOptions) -> LoadOptions:
        model = self.model
        chosen = (model.context, model.cache_tokens, model.batch_size, model.micro_batch_size)
        least = max(_SMALLEST_CONTEXT, self.image_batch, *(size or 0 for size in chosen))
        cache = min(options.cache_tokens, max(options.cache_tokens // 2, least))
        sequences = options.max_sequences
        if self.sequence_bytes and not model.max_sequences:
            sequences = min(sequences, max(sequences // 2, _FEWEST_SEQUENCES))
        return _within(
            options, options.context, cache, options.batch_size, options.micro_batch_size, sequences
        )


def _within(
    options: LoadOptions, context: int, cache: int, batch: int, micro_batch: int, sequences: int
) -> LoadOptions:
    """The options with these sizes, reduced until llama.cpp accepts them.

    llama.cpp cuts the batch to the cache, and aborts unless sequences <= outputs <= batch.
    """
    batch = min(batch, cache)
    sequences = min(sequences, batch)
    # Rows of logits beyond one for each sequence are for drafts, and take room from the context.
    rows = _FEWEST_OUTPUTS if sequences <= _FEWEST_SEQUENCES else _SEQUENCES
    outputs = max(sequences, rows) if options.task == "generate" else batch
    return replace(
        options,
        context=min(context, cache),
        cache_tokens=cache,
        batch_size=batch,
        micro_batch_size=min(micro_batch, batch),
        max_sequences=sequences,
        max_outputs=min(outputs, batch),
    )


def _require_order(model: ModelSettings, smaller: str, larger: str) -> None:
    low, high = getattr(model, smaller), getattr(model, larger)
    if low and high and low > high:
        raise ModelLoadError(f"`{smaller}` ({low}) cannot be more than `{larger}` ({high}).")
