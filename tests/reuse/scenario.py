"""Draws a model and the sizes and settings that it is served with."""

from dataclasses import dataclass
from functools import cache, partial
from random import Random

from msgspec.structs import replace

from app.config.model import ModelSettings
from app.core.loading import Adapter, EngineOptions, LoadSpec, ModelFiles, SpillStore
from app.core.probing import ModelTraits
from app.pool.placement.sizing import Sizing
from tests.fakes.assistant_models import write_assistant, write_gemma4
from tests.fakes.head_models import write_head_model
from tests.fakes.tiny_models import poison, write_lora, write_projector, write_tiny_model
from tests.reuse.traffic import POISON

_tiny = partial(write_tiny_model, context=8192)
MODELS = {
    "attention": _tiny,
    "experts": partial(_tiny, kind="moe"),
    "cached_experts": partial(_tiny, kind="moe"),
    "window_128": partial(_tiny, kind="sliding_window", window=128),
    "window_1024": partial(_tiny, kind="sliding_window", window=1024),
    "recurrent": partial(_tiny, kind="recurrent"),
    "hybrid": partial(_tiny, kind="hybrid"),
    "hybrid_window": partial(_tiny, kind="hybrid_window", window=128, layers=4),
    "head": partial(write_head_model, architecture="glm4moe"),
    "hybrid_head": partial(write_head_model, architecture="qwen35"),
    "sparse_head": partial(write_head_model, architecture="qwen4exp"),
    "window_assistant": write_gemma4,
}
# Each has the longest context that it is drawn with. The first two are the planner's defaults.
SIZES = {
    "gpu": (3072, {}),
    "cpu": (2048, {}),
    "host_experts": (3072, {"micro_batch_size": 2048}),
    # These reach in a few hundred tokens what the defaults reach in thousands.
    "small": (768, {"batch_size": 256, "micro_batch_size": 64}),
    "shortlisted": (768, {"batch_size": 256, "micro_batch_size": 64, "device_sampling": True}),
}
_ADAPTABLE = {"attention": "plain", "window_128": "sliding_window", "hybrid": "hybrid"}
# Rounding would now and then change these models' choice of experts or cells, and so a whole row.
_EXACT = ("experts", "cached_experts", "sparse_head")
_EXPERT_BYTES = 3 * 128 * 64 * 4
_TRAITS = ModelTraits(
    architecture="", parameters=0, quantization="", trained_context=8192, layer_bytes=()
)


@dataclass(frozen=True)
class Scenario:
    """All that one run depends on. `search` draws the model and the sizes from the seed too."""

    model: str
    sizes: str
    seed: int

    def __str__(self):
        return f"{self.model}-{self.sizes}-{self.seed}"

    @classmethod
    def parse(cls, text):
        model, sizes, seed = text.split("-")
        return cls(model, sizes, int(seed))

    @property
    def is_poisoned(self):
        return self.seed % 4 == 0

    def spec(self, models, spill, device=None):
        """`models` is a folder that scenarios share, and `spill` is this one's own."""
        random = Random(f"{self} settings")
        options = self._options(random)
        if device:
            options = replace(options, devices=(device,), gpu_layers=-1)
        sees = self.model in ("attention", "window_128", "hybrid") and random.random() < 0.4
        projector = _write(models / "projector.gguf", write_projector) if sees else None
        adapters = ()
        if self.model in _ADAPTABLE and random.random() < 0.25:
            path = models / f"{self.model}.lora"
            adapters = (Adapter("x", _write(path, write_lora, _ADAPTABLE[self.model])),)
        draft = random.choice([None, None, None, "attention", "window_128"])
        has_side_file = options.head == "side_file"
        head = _write(models / "assistant.gguf", write_assistant) if has_side_file else None
        return LoadSpec(
            files=ModelFiles(self._model(models, self.model), projector, head),
            options=options,
            engine=EngineOptions(
                max_idle_prefixes=random.choice([None, None, None, 1]),
                checkpoint_memory=random.choice([2**30, 2**30, 2**17, 0]),
            ),
            adapters=adapters,
            draft_model=draft and self._model(models, draft),
            spill=SpillStore(str(spill), 2**28),
        )

    def _options(self, random):
        context, batches = SIZES[self.sizes]
        if self.model == "window_1024":
            context = max(context, 2048)
        is_exact = self.model in _EXACT or random.random() < 0.4
        cache_type = "f32" if is_exact else "f16"
        settings = ModelSettings(
            source="any.gguf",
            context=context,
            cache_tokens=context * random.choice([1, 1, 2, 4]),
            max_sequences=random.choice([2, 4, 4, 4, 8, 32]),
            flash_attention=not is_exact and random.random() < 0.8,
            cache_type_k=cache_type,
            cache_type_v=cache_type,
            full_sliding_window=random.random() < 0.2,
            **batches,
        )
        options = Sizing(_TRAITS, settings, cores=1).sizes_to_try(gpu=self.sizes != "cpu")[0]
        if self.model.endswith("head"):
            snapshots = random.choice([0, 1, 3, 3]) * (self.model != "head")
            options = replace(options, head="model_file", state_snapshots=snapshots)
        if self.model == "window_assistant":
            options = replace(options, head="side_file")
        if self.model == "cached_experts":
            # It holds 4 to 7 of the 8 experts. llama.cpp adds a slot, and two for the CPU's share.
            share = random.choice([0, 0.5, 1])
            size = (random.randint(4, 7) + 1 + 2 * bool(share)) * _EXPERT_BYTES
            options = replace(
                options, cpu_moe_layers=-1, moe_cache_size=size, moe_cache_cpu_share=share
            )
        return options

    def _model(self, folder, name):
        if self.is_poisoned:
            return _write(folder / f"{name}-poisoned.gguf", _poisoned, name)
        return _write(folder / f"{name}.gguf", MODELS[name])


def _poisoned(path, name):
    return poison(MODELS[name](path), POISON)


@cache
def _write(path, write, *arguments):
    return str(write(path, *arguments))
