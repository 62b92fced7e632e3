"""The placement policy against a made-up model whose costs are round numbers."""

import asyncio
import dataclasses
from bisect import bisect_right
from itertools import accumulate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from app.config.model import ModelSettings
from app.core.devices import Device, bytes_by_device, merge_memory
from app.core.errors import ModelLoadError
from app.core.loading import MemoryUse
from app.core.probing import ModelTraits
from app.pool.placement.fit import DoesNotFitError, Fit
from app.pool.placement.growth import grow
from app.pool.placement.layout import estimate_from_cpu, usable_gpus
from app.pool.placement.reasons import shortfalls
from app.pool.placement.sizing import Sizing

MB = 10**6
# Ten layers of 100 MB. Each but the last also takes 1 KB a token: 295 MB in all at 32768 tokens,
# 74 MB at 8192. Every device in use takes 50 MB of compute buffers, and the host 100 MB more.
TRAITS = ModelTraits(
    architecture="llama",
    parameters=10**9,
    quantization="Q8_0",
    trained_context=131072,
    layer_bytes=(100 * MB,) * 10,
)


def layer_devices(options):
    """As llama.cpp assigns them."""
    count = 10 if options.gpu_layers < 0 else options.gpu_layers
    bounds = list(accumulate(options.tensor_split or [1]))
    places = (bisect_right(bounds, layer * bounds[-1] / count) for layer in range(count))
    return ["CPU"] * (10 - count) + [options.devices[place] for place in places]


async def measure(options):
    uses = [MemoryUse("CPU", "weights", 100 * MB)]
    uses += [MemoryUse(device, "compute", 50 * MB) for device in ("CPU", *options.devices)]
    devices = layer_devices(options)
    uses += [MemoryUse(device, "weights", 100 * MB) for device in devices]
    uses += [MemoryUse(device, "kv_cache", 1000 * options.cache_tokens) for device in devices[:-1]]
    return merge_memory(uses)


def fit_for(room, traits=TRAITS, **chosen):
    room = {device: size * MB for device, size in {"CPU": 10_000, **room}.items()}
    model = ModelSettings(source="model", **chosen)
    devices = [gpu(name) for name in room if name != "CPU"]
    return Fit(Sizing(traits, model, cores=4), usable_gpus(devices, model), room, measure)


async def planned(fit):
    candidate = await fit.best()
    return candidate if shortfalls(fit, candidate) else await grow(fit, candidate)


def gpu(name, kind="gpu", pci_id=None):
    return Device(0, name, "", kind, "CUDA", 0, 0, pci_id)


def summary(candidate):
    """Layers by device, and the cache's size."""
    devices = layer_devices(candidate.options)
    return {device: devices.count(device) for device in devices}, candidate.options.cache_tokens


# Room in MB, settings, layers by device, cache tokens, degraded.
PLACEMENTS = {
    "no GPU": ({}, {}, {"CPU": 10}, 32768, False),
    "one GPU": ({"A": 1400}, {}, {"A": 10}, 32768, False),
    "one GPU rather than two": ({"A": 1400, "B": 1400}, {}, {"A": 10}, 32768, False),
    "the emptier GPU": ({"A": 1400, "B": 1500}, {}, {"B": 10}, 32768, False),
    "local before remote": ({"A": 1400, "RPC0": 9000}, {}, {"A": 10}, 32768, False),
    "a split": ({"A": 800, "B": 800}, {}, {"A": 5, "B": 5}, 32768, False),
    "an uneven split": ({"A": 1130, "B": 350}, {}, {"A": 8, "B": 2}, 32768, False),
    "a split that needs rebalancing": ({"A": 1260, "B": 240}, {}, {"A": 9, "B": 1}, 32768, False),
    "two of three GPUs": ({"A": 800, "B": 300, "C": 800}, {}, {"A": 5, "C": 5}, 32768, False),
    "a split before a smaller cache": ({"A": 1250, "B": 500}, {}, {"A": 7, "B": 3}, 32768, False),
    "a smaller cache before the CPU": ({"A": 1150}, {}, {"A": 10}, 11008, True),
    "partial offload": ({"A": 600}, {}, {"CPU": 5, "A": 5}, 12288, True),
    "partial over two": ({"A": 400, "B": 400}, {}, {"CPU": 4, "A": 3, "B": 3}, 16640, True),
    "a useful context before the last layer": ({"A": 1100}, {}, {"CPU": 1, "A": 9}, 18688, True),
    "a full GPU": ({"A": 0}, {}, {"CPU": 10}, 32768, True),
    "a GPU too small for a layer": ({"A": 120}, {}, {"CPU": 10}, 32768, True),
    "a tight host": ({"CPU": 1300}, {}, {"CPU": 10}, 16640, True),
    "the last resort": ({"CPU": 1160}, {}, {"CPU": 10}, 1024, True),
    "require_gpu gives up context": ({"A": 1100}, {"require_gpu": True}, {"A": 10}, 5376, True),
    "a set context stays": ({"A": 1150}, {"context": 32768}, {"CPU": 2, "A": 8}, 32768, True),
    "a set cache stays": ({"A": 9000}, {"cache_tokens": 4096}, {"A": 10}, 4096, False),
    "gpu_layers": ({"A": 9000}, {"gpu_layers": 3}, {"CPU": 7, "A": 3}, 32768, False),
    "gpu_layers past the end": ({"A": 1400}, {"gpu_layers": 99}, {"A": 10}, 32768, False),
    "no gpu_layers": ({"A": 9000}, {"gpu_layers": 0}, {"CPU": 10}, 32768, False),
    "no devices": ({"A": 9000}, {"devices": []}, {"CPU": 10}, 32768, False),
    "named devices": ({"A": 9000, "B": 1400}, {"devices": ["B"]}, {"B": 10}, 32768, False),
    "main_gpu": ({"A": 9000, "B": 1400}, {"main_gpu": 1}, {"B": 10}, 32768, False),
    "no split": ({"A": 600, "B": 600}, {"split_mode": "none"}, {"CPU": 5, "A": 5}, 12288, True),
    "set shares": ({"A": 990, "B": 990}, {"tensor_split": [2, 3]}, {"A": 4, "B": 6}, 32768, False),
    "a zero share": ({"A": 990, "B": 1400}, {"tensor_split": [0, 1]}, {"B": 10}, 32768, False),
    "paging": ({"CPU": 500}, {"page_weights": True}, {"CPU": 10}, 32768, True),
    "paging beside a GPU":
        ({"A": 600, "CPU": 300}, {"page_weights": True}, {"CPU": 5, "A": 5}, 12288, True),
    "paging that is not needed": ({}, {"page_weights": True}, {"CPU": 10}, 32768, False),
}  # fmt: skip


@pytest.mark.parametrize("case", PLACEMENTS)
async def test_placement(case):
    room, chosen, layers, cache, degraded = PLACEMENTS[case]
    fit = fit_for(room, **chosen)
    candidate = await fit.best()
    assert summary(candidate) == (layers, cache)
    assert set(candidate.options.devices) == set(layers) - {"CPU"}
    assert bool(shortfalls(fit, candidate)) == degraded


async def test_weights_are_not_paged_for_a_longer_context():
    paged, mapped = (fit_for({"CPU": 1800}, page_weights=each) for each in (True, False))
    contexts = [(await planned(fit)).options.context for fit in (paged, mapped)]
    assert 32768 < contexts[0] == contexts[1] < 131072


async def test_what_was_lost_is_spelt_out():
    fit = fit_for({"A": 600})
    layers, sizes = shortfalls(fit, await planned(fit))
    assert layers.startswith("Only 5 of 10 layers fit on the GPU")
    assert "`context` is 12288 instead of 32768" in sizes
    assert '"q8_0"' in sizes and "set `context`" in sizes


# Room in MB, settings, layers by device, context, cache tokens.
GROWTH = {
    "the context fills the GPU": ({"A": 1600}, {}, {"A": 10}, 60928, 60928),
    "it ends at what was trained": ({"A": 2500}, {}, {"A": 10}, 131072, 131072),
    "a cache takes half of the rest": ({"A": 4600}, {}, {"A": 10}, 131072, 262144),
    "a set context stays": ({"A": 2500}, {"context": 32768}, {"A": 10}, 32768, 65536),
    "a set cache is one context": ({"A": 9000}, {"cache_tokens": 50000}, {"A": 10}, 50000, 50000),
    "half of the host's spare room": ({"CPU": 2000}, {}, {"CPU": 10}, 63488, 63488),
    "a second GPU joins in": ({"A": 1400, "B": 1400}, {}, {"A": 5, "B": 5}, 131072, 131072),
    "but not if one is enough": ({"A": 2300, "B": 2000}, {}, {"A": 10}, 131072, 131072),
    "nor across a network": ({"A": 1400, "RPC0": 9000}, {}, {"A": 10}, 38656, 38656),
    "set layers stay": ({"A": 500}, {"gpu_layers": 3}, {"CPU": 7, "A": 3}, 74752, 74752),
}  # fmt: skip


@pytest.mark.parametrize("case", GROWTH)
async def test_growth(case):
    room, chosen, layers, context, cache = GROWTH[case]
    candidate = await planned(fit_for(room, **chosen))
    assert (candidate.options.context, summary(candidate)) == (context, (layers, cache))


async def test_a_context_takes_few_projections():
    asked = []

    async def counting(options):
        asked.append(options)
        return await measure(options)

    await planned(dataclasses.replace(fit_for({"A": 1600}), measure=counting))
    assert len(asked) == 4


# Each layer but the last is 90 MB of experts and 10 MB of attention.
EXPERTS = replace(TRAITS, expert_bytes=(90 * MB,) * 9 + (0,))


async def measure_experts(options):
    """A micro-batch of 2048 takes 30 MB more."""
    uses = [*await measure(options)]
    uses += [
        MemoryUse(gpu, "compute", 30 * MB * (options.micro_batch_size > 512))
        for gpu in options.devices
    ]
    moved = 9 if options.cpu_moe_layers < 0 else options.cpu_moe_layers
    for layer, device in enumerate(layer_devices(options)[:moved]):
        size = (90 - 30 * options.kept_expert_matrices * (layer == moved - 1)) * MB
        uses += [MemoryUse(device, "weights", -size), MemoryUse("CPU", "weights", size)]
    return merge_memory(uses)


# Room in MB, settings, layers on GPUs, MB of experts on the CPU, context, micro-batch.
MIXTURES = {
    "everything fits": ({"A": 1400}, {}, 10, 0, 32768, 512),
    "experts go before context": ({"A": 1300}, {}, 10, 90, 32768, 2048),
    "one matrix at a time": ({"A": 1000}, {}, 10, 390, 32768, 2048),
    "over two GPUs": ({"A": 500, "B": 550}, {}, 10, 510, 32768, 2048),
    "then the long micro-batch": ({"A": 540}, {}, 10, 810, 32768, 512),
    "then context": ({"A": 420}, {}, 10, 810, 16640, 2048),
    "then layers": ({"A": 230}, {}, 5, 810, 9984, 512),
    "a set micro-batch": ({"A": 1000}, {"micro_batch_size": 512}, 10, 360, 32768, 512),
    "a set context": ({"A": 1300}, {"context": 65536}, 10, 390, 65536, 2048),
    "set experts": ({"A": 1300}, {"cpu_moe_layers": 3}, 10, 270, 32768, 2048),
    "no experts may move": ({"A": 1300}, {"cpu_moe_layers": 0}, 10, 0, 27648, 512),
    "require_gpu": ({"A": 1300}, {"require_gpu": True}, 10, 0, 27648, 512),
    "a host too small for them": ({"A": 1300, "CPU": 160}, {}, 10, 0, 27648, 512),
}  # fmt: skip


@pytest.mark.parametrize("case", MIXTURES)
async def test_a_mixture_of_experts(case):
    room, chosen, *expected = MIXTURES[case]
    fit = fit_for(room, EXPERTS, **chosen)
    options = (await dataclasses.replace(fit, measure=measure_experts).best()).options
    layers = sum(device != "CPU" for device in layer_devices(options))
    moved = 90 * (options.cpu_moe_layers % 10) - 30 * options.kept_expert_matrices
    assert [layers, moved, options.context, options.micro_batch_size] == expected


@pytest.mark.parametrize(
    ("host", "carve_out", "cache", "borrowed"),
    [
        (1500, 0, 32768, 1345),
        (1300, 0, 11008, 1149),
        (200, 1400, 32768, 0),
        (600, 1000, 32768, 345),
    ],
)
async def test_an_integrated_gpu_takes_the_hosts_memory(host, carve_out, cache, borrowed):
    fit = dataclasses.replace(fit_for({"A": 9000, "CPU": host}), carve_outs={"A": carve_out * MB})
    candidate = await fit.best()
    assert summary(candidate) == ({"A": 10}, cache)
    assert round(fit.borrowed(candidate) / MB) == borrowed


async def test_an_integrated_gpus_cache_grows_only_within_the_hosts_room():
    fit = dataclasses.replace(fit_for({"A": 9000, "CPU": 2500}), carve_outs={"A": 0})
    assert summary(await planned(fit)) == ({"A": 10}, 88576)


async def test_remote_devices_take_the_first_layers():
    candidate = await fit_for({"A": 800, "RPC0": 800}).best()
    assert (candidate.options.devices, candidate.options.main_gpu) == (("RPC0", "A"), 1)


async def test_layers_make_way_for_a_projector_on_the_main_gpu():
    async def with_projector(options):
        main = options.devices[options.main_gpu]
        return merge_memory([*await measure(options), MemoryUse(main, "weights", 5000 * MB)])

    fit = dataclasses.replace(fit_for({"A": 1300, "B": 5200}), measure=with_projector)
    assert summary(await fit.best()) == ({"A": 9, "B": 1}, 32768)


SIGHTED = replace(TRAITS, has_projector=True, image_tokens=1120, image_max_tokens=1120)


async def measure_sighted(options):
    projector = MemoryUse(options.projector_device or "CPU", "weights", 300 * MB)
    return merge_memory([*await measure(options), projector])


@pytest.mark.parametrize(
    ("room", "chosen", "projector", "layers", "cache"),
    [
        (1700, {}, "A", 10, 32768),
        (1450, {}, "A", 10, 11008),
        (1400, {}, None, 10, 32768),
        (1150, {}, None, 10, 11008),
        (600, {}, None, 5, 12288),
        (1400, {"offload_projector": True}, "A", 9, 18688),
        (1400, {"require_gpu": True}, "A", 10, 5376),
        (1700, {"offload_projector": False}, None, 10, 32768),
    ],
)
async def test_the_projector_leaves_before_any_layer(room, chosen, projector, layers, cache):
    fit = dataclasses.replace(fit_for({"A": room}, SIGHTED, **chosen), measure=measure_sighted)
    candidate = await fit.best()
    assert candidate.options.projector_device == projector
    assert (summary(candidate)[0]["A"], candidate.options.cache_tokens) == (layers, cache)
    is_warned = any("`offload_projector" in line for line in shortfalls(fit, candidate))
    assert is_warned == (not projector and not chosen)


@pytest.mark.parametrize(
    ("own", "chosen", "limit", "micro_batch"),
    [(1120, None, None, 1120), (1120, 600, 600, 600), (16384, None, 4096, 4096)],
)
def test_the_limit_on_images_sets_the_micro_batch(own, chosen, limit, micro_batch):
    traits = replace(SIGHTED, image_tokens=own, image_max_tokens=own)
    size = fit_for({}, traits, image_max_tokens=chosen).sizing.sizes_to_try(gpu=True)[0]
    assert (size.image_max_tokens, size.micro_batch_size) == (limit, micro_batch)


@pytest.mark.parametrize("card", ["CUDA0", "ROCm1"])
@pytest.mark.parametrize(
    "chosen",
    [
        {"cache_type_v": "iq4_nl"},
        {"cache_type_k": "iq4_nl", "cache_type_v": "q8_0"},
        {"cache_type_k": "iq4_nl", "flash_attention": True},
    ],
)
async def test_a_cache_that_would_move_attention_to_the_cpu_is_refused(card, chosen):
    with pytest.raises(ModelLoadError, match=f'`{next(iter(chosen))}` is "iq4_nl".* {card} has no'):
        await fit_for({card: 9000}, **chosen).best()
    assert (await fit_for({"Vulkan0": 9000}, **chosen).best()).is_offloaded
    assert await fit_for({card: 9000}, offload_kv=False, **chosen).best()


@pytest.mark.parametrize("mode", ["row", "tensor"])
async def test_splitting_within_layers_uses_every_gpu(mode):
    options = (await fit_for({"A": 9000, "B": 9000}, split_mode=mode).best()).options
    assert (options.split_mode, options.devices) == (mode, ("A", "B"))


@pytest.mark.parametrize(
    ("room", "chosen", "message"),
    [
        ({"CPU": 1000}, {}, "needs about 1.08 GiB with a cache of 512 tokens.* 953.7 MiB on CPU"),
        ({"CPU": 1000}, {}, "or set `page_weights`"),
        ({"CPU": 100}, {"page_weights": True}, "or use a smaller quantisation"),
        ({"CPU": 1300}, {"context": 32768}, "unset `context`"),
        ({"A": 1000}, {"require_gpu": True}, "unset `require_gpu`"),
        ({"A": 1000}, {"gpu_layers": -1}, "unset `gpu_layers`"),
        ({"A": 300}, {"gpu_layers": 5}, "unset `gpu_layers`"),
        ({"A": 600, "CPU": 300}, {}, "572.2 MiB on A, 286.1 MiB on CPU"),
    ],
)
async def test_a_model_that_does_not_fit(room, chosen, message):
    with pytest.raises(DoesNotFitError, match=message):
        await fit_for(room, **chosen).best()


@pytest.mark.parametrize(
    ("room", "chosen", "message"),
    [
        ({}, {"require_gpu": True}, "`require_gpu` is set, but .*: none"),
        ({"A": 9000}, {"require_gpu": True, "gpu_layers": 3}, "contradicts `gpu_layers`"),
        ({"A": 9000}, {"devices": ["CUDA7"]}, "names CUDA7, but the devices are CPU, A"),
        ({}, {"page_weights": True, "mlock": True}, "contradicts `mlock`"),
        ({}, {"page_weights": True, "mmap": False}, "needs `mmap`"),
        ({"A": 9000}, {"main_gpu": 1}, "`main_gpu` is 1"),
        ({"A": 9000}, {"tensor_split": [1, 1]}, "`tensor_split` has 2 shares"),
        ({"A": 9000}, {"tensor_split": [0]}, "a positive share"),
        ({"A": 9000}, {"tensor_split": [1], "split_mode": "none"}, "contradicts `split_mode"),
    ],
)
async def test_settings_that_no_eviction_could_satisfy(room, chosen, message):
    with pytest.raises(ModelLoadError, match=message) as caught:
        await fit_for(room, **chosen).best()
    assert not isinstance(caught.value, DoesNotFitError)


@pytest.mark.parametrize(
    ("room", "chosen", "expected"),
    [
        ({}, {}, ({"CPU": 10}, 32768)),
        ({"CPU": 500}, {"page_weights": True}, ({"CPU": 10}, 13568)),
        ({"A": 9000}, {}, ({"A": 10}, 32768)),
        ({"A": 1400}, {}, ({"CPU": 1, "A": 9}, 20992)),
        ({"A": 1400}, {"require_gpu": True}, ({"A": 10}, 16384)),
        ({"A": 600}, {}, ({"CPU": 6, "A": 4}, 9728)),
    ],
)
async def test_a_retry_asks_for_less(room, chosen, expected):
    fit = fit_for(room, **chosen)
    assert summary(await fit.smaller_than(await planned(fit))) == expected


@settings(deadline=None, derandomize=True)
@given(st.dictionaries(st.sampled_from(["CPU", "A", "B", "RPC0"]), st.integers(0, 2000)))
def test_a_placement_never_exceeds_the_room(room):
    fit = fit_for(room)
    try:
        candidate = asyncio.run(planned(fit))
    except DoesNotFitError:
        assert fit.room["CPU"] < 1155 * MB
    else:
        used = bytes_by_device(asyncio.run(measure(candidate.options)))
        assert all(size <= fit.room[device] for device, size in used.items())


@pytest.mark.parametrize("room", [{"A": 1400}, {"A": 1130, "B": 350}, {"A": 400, "B": 400}])
async def test_a_layout_is_estimated_from_the_cpus_figures(room):
    placed = await fit_for(room, cache_tokens=32768).best()
    on_host = await fit_for({}, cache_tokens=32768).best()
    assert estimate_from_cpu(on_host.memory, placed.options, TRAITS) == placed.memory


@pytest.mark.parametrize(
    ("devices", "expected"),
    [
        ([gpu("ROCm0", "igpu")], ["ROCm0"]),
        ([gpu("ROCm0", "igpu"), gpu("ROCm1")], ["ROCm1"]),
        ([gpu("ROCm0", "igpu"), gpu("RPC0")], ["ROCm0", "RPC0"]),
        ([gpu("CUDA0", pci_id="0000:01:00.0"), gpu("Vulkan0", pci_id="0000:01:00.0")], ["CUDA0"]),
        ([gpu("BLAS", "accelerator"), gpu("CPU", "cpu")], []),
    ],
)
def test_the_gpus_used_by_default(devices, expected):
    assert usable_gpus(devices, ModelSettings(source="model")) == expected
