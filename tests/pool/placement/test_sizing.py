import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from app.config.model import ModelSettings
from app.core.errors import ModelLoadError
from app.core.loading import LoadOptions
from app.core.probing import ModelTraits
from app.pool.placement.sizing import Sizing

DECODER = ModelTraits(
    architecture="llama", parameters=1, quantization="F16", trained_context=8192, layer_bytes=(1, 1)
)
LONG = replace(DECODER, trained_context=131072)
BERT = replace(DECODER, trained_context=512, causal=False, pooling="cls", learned_positions=True)
RANKER = replace(BERT, pooling=None, has_rank_head=True)
VISION = replace(DECODER, image_tokens=1024)
RECURRENT = replace(DECODER, state_bytes=2**20)


def sizing(traits, **chosen):
    return Sizing(traits, ModelSettings(source="model", **chosen), cores=6)


@pytest.mark.parametrize(
    ("traits", "chosen", "expected"),
    [
        (DECODER, {}, {"task": "generate", "context": 8192, "cache_tokens": 16384}),
        (DECODER, {}, {"batch_size": 512, "max_sequences": 128, "threads": 6, "batch_threads": 6}),
        (DECODER, {"threads": 2}, {"threads": 2, "batch_threads": 2}),
        (DECODER, {"cache_tokens": 64}, {"context": 64, "batch_size": 64, "max_sequences": 64}),
        (DECODER, {"batch_size": 32}, {"micro_batch_size": 32, "max_outputs": 32}),
        (DECODER, {"micro_batch_size": 1024}, {"batch_size": 1024}),
        (DECODER, {"max_sequences": 256}, {"max_outputs": 256}),
        (DECODER, {"pooling": "last"}, {"task": "embed", "pooling": "last"}),
        (DECODER, {"attention": "non_causal"}, {"task": "embed", "pooling": "mean"}),
        (LONG, {}, {"context": 32768, "cache_tokens": 32768}),
        (LONG, {"context": 100_000}, {"context": 100_000, "cache_tokens": 100_000}),
        (replace(LONG, pooling="last"), {}, {"task": "embed", "context": 8192, "batch_size": 512}),
        (replace(LONG, pooling="mean"), {}, {"context": 8192, "batch_size": 8192}),
        (LONG, {"cache_tokens": 100_000}, {"context": 100_000}),
        (replace(DECODER, window_bytes=2**27), {}, {"max_sequences": 8}),
        (
            replace(DECODER, window_bytes=2**27),
            {"full_sliding_window": True},
            {"max_sequences": 128},
        ),
        (VISION, {}, {"micro_batch_size": 1024, "batch_size": 1024}),
        (RECURRENT, {}, {"max_sequences": 32}),
        (replace(DECODER, state_bytes=2**27), {}, {"max_sequences": 8}),
        (BERT, {}, {"task": "embed", "pooling": "cls", "context": 512, "max_sequences": 64}),
        (BERT, {"batch_size": 2048}, {"cache_tokens": 2048, "micro_batch_size": 2048}),
        (BERT, {"batch_size": 128}, {"context": 128, "max_outputs": 128}),
        (RANKER, {}, {"task": "rerank", "pooling": "rank"}),
        (RANKER, {"pooling": "mean"}, {"task": "embed"}),
    ],
)
def test_defaults(traits, chosen, expected):
    options = sizing(traits, **chosen).sizes_to_try(gpu=False)[0]
    assert {name: getattr(options, name) for name in expected} == expected


def test_a_gpu_takes_larger_batches():
    options = sizing(DECODER).sizes_to_try(gpu=True)[0]
    assert (options.batch_size, options.micro_batch_size) == (2048, 512)


@pytest.mark.parametrize(
    ("traits", "longest"),
    [
        (LONG, 131072),
        (replace(LONG, trained_context=10**7), 2**20),
        (replace(LONG, pooling="last"), 131072),
        (replace(LONG, pooling="last", causal=False), 8192),
        (replace(LONG, pooling="mean"), 8192),
    ],
)
def test_the_longest_context(traits, longest):
    assert sizing(traits).longest_context == longest


def test_recurrent_models_also_give_up_sequences():
    sizes = sizing(RECURRENT).sizes_to_try(gpu=False)
    assert [options.max_sequences for options in sizes] == [32, 16, 8, 4, 4, 4]


def test_every_setting_that_names_a_load_option_is_kept_at_every_size():
    chosen = {
        "context": 600, "cache_tokens": 700, "max_sequences": 9, "batch_size": 300,
        "micro_batch_size": 100, "threads": 3, "batch_threads": 5, "cpu_moe_layers": 2,
        "mmap": False, "mlock": True, "numa": "isolate", "cache_type_k": "q8_0",
        "cache_type_v": "q4_0", "flash_attention": True, "offload_kv": False, "offload_ops": False,
        "full_sliding_window": False, "attention": "causal", "pooling": None,
        "rope_scaling": "yarn", "rope_freq_base": 5.0, "rope_freq_scale": 0.5,
        "yarn_ext_factor": 0.0, "yarn_attn_factor": 1.5, "yarn_beta_fast": 7.0,
        "yarn_beta_slow": 2.0, "yarn_original_context": 128, "page_weights": False,
        "image_max_tokens": 90, "offload_projector": False, "moe_cache_size": 4096,
        "moe_cache_cpu_share": 0.5, "kv_rows": False, "device_sampling": True,
    }  # fmt: skip
    placed_by_the_policy = {"devices", "gpu_layers", "main_gpu", "split_mode", "tensor_split"}
    shared = ModelSettings.model_fields.keys() & set(LoadOptions.__struct_fields__)
    assert chosen.keys() == shared - placed_by_the_policy
    traits = replace(RECURRENT, expert_bytes=(1, 0), has_projector=True)
    for options in sizing(traits, **chosen).sizes_to_try(gpu=True):
        assert {name: getattr(options, name) for name in chosen} == chosen


@pytest.mark.parametrize(
    ("traits", "chosen", "message"),
    [
        (DECODER, {"context": 4096, "cache_tokens": 1024}, r"`context` \(4096\) cannot be more"),
        (DECODER, {"batch_size": 16, "max_sequences": 32}, "`max_sequences`.*`batch_size`"),
        (DECODER, {"batch_size": 16, "micro_batch_size": 32}, "`micro_batch_size`.*`batch_size`"),
        (DECODER, {"pooling": "rank"}, "classification head"),
        (DECODER, {"cpu_moe_layers": -1}, "no experts"),
        (DECODER, {"rope_scaling": "yarn", "yarn_attn_factor": 1.2}, "`yarn_attn_factor`"),
        (VISION, {"micro_batch_size": 512}, "image's 1024 tokens"),
        (BERT, {"context": 1024}, "only 512 positions"),
        (BERT, {"context": 512, "batch_size": 128}, "`context`.*`batch_size`"),
        (BERT, {"batch_size": 1024, "micro_batch_size": 512}, "one number"),
    ],
)
def test_contradictions_are_refused_by_name(traits, chosen, message):
    with pytest.raises(ModelLoadError, match=message):
        sizing(traits, **chosen).sizes_to_try(gpu=False)


def test_warnings():
    assert not sizing(DECODER).warnings()
    assert "trained on 8192" in sizing(DECODER, context=16384).warnings()[0]
    assert not sizing(DECODER, context=16384, rope_freq_scale=0.5).warnings()
    assert "no pooling" in sizing(replace(BERT, pooling=None)).warnings()[0]


SIZE = st.integers(8, 40_000)


@settings(deadline=None, derandomize=True, max_examples=300)
@given(
    st.sampled_from([DECODER, LONG, BERT, VISION, RECURRENT]),
    st.fixed_dictionaries(
        {},
        optional=dict.fromkeys(["context", "cache_tokens", "batch_size", "micro_batch_size"], SIZE)
        | {"max_sequences": st.integers(1, 256)},
    ),
    st.booleans(),
)
def test_sizes_are_honoured_or_refused_and_never_abort_llama_cpp(traits, chosen, gpu):
    try:
        sizes = sizing(traits, **chosen).sizes_to_try(gpu=gpu)
    except ModelLoadError as error:
        assert any(f"`{name}`" in error.message for name in chosen)
        return
    for size in sizes:
        assert {name: getattr(size, name) for name in chosen} == chosen
        assert size.max_sequences <= size.max_outputs <= size.batch_size <= size.cache_tokens
        assert traits.image_tokens <= size.micro_batch_size <= size.batch_size
        assert size.context <= (size.cache_tokens if traits.causal else size.micro_batch_size)
