"""The cache of experts, pinning and a required head, on the made-up model of `test_fit.py`."""

import dataclasses

import pytest
from msgspec.structs import replace
from pydantic import ValidationError

from app.core.devices import merge_memory
from app.core.errors import ModelLoadError
from app.core.loading import MemoryUse
from app.pool.placement.experts import alternatives, expert_reasons, fill_cache, pin
from app.pool.placement.fit import DoesNotFitError
from app.pool.placement.layout import estimate_from_cpu
from app.pool.placement.search import fits
from tests.pool.placement.test_fit import EXPERTS, MB, TRAITS, fit_for, measure_experts

# One expert of a layer is 3 MB.
MIXTURE = replace(EXPERTS, experts=30, active_experts=2)


async def measure(options):
    """A head takes 120 MB."""
    uses = [*await measure_experts(options)]
    whole = options.cpu_moe_layers % 10 - bool(options.kept_expert_matrices)
    for gpu in options.devices[:1]:
        uses.append(MemoryUse(gpu, "weights", min(options.moe_cache_size, whole * 90 * MB)))
        uses.append(MemoryUse(gpu, "weights", 120 * MB * bool(options.head)))
    return merge_memory(uses)


async def place(room, head=None, traits=MIXTURE, carve_outs=(), **chosen):
    fit = fit_for(room, traits, **chosen)
    sizing = dataclasses.replace(fit.sizing, head=head)
    fit = dataclasses.replace(fit, sizing=sizing, measure=measure, carve_outs=dict(carve_outs))
    candidate = pin(fit, await fill_cache(fit, await fit.best()))
    assert fits(fit.slack(candidate))
    return fit, candidate


MAX = {"moe_cache_size": "max"}
# Room in MB, settings, MB of experts on the host, MB of cache, the start of the reason.
BUDGETS = {
    "none by default": ({"A": 1000}, {}, 390, 0, "The host's 343.3 MiB have no cache"),
    "turned off": ({"A": 1000}, {"moe_cache_size": 0}, 390, 0, "`moe_cache_size` turns"),
    "experts make room": ({"A": 1000}, {"moe_cache_size": "200MB"}, 600, 200, "`moe_cache_size` k"),
    "all their room": ({"A": 1000}, MAX, 810, 435, "`moe_cache_size` keeps 414.9 MiB of the host"),
    "a set count stays": ({"A": 1000}, MAX | {"cpu_moe_layers": 6}, 540, 165, "`moe_cache_size` k"),
    "what the host can hold": ({"A": 1000, "CPU": 750}, MAX, 540, 165, "`moe_cache_size` keeps"),
    "too little to be of use": ({"A": 640}, MAX, 750, 0, "There is no room for a cache"),
    "a model that fits": ({"A": 1400}, MAX, 0, 0, "No GPU layer has"),
    "a size that is not needed": ({"A": 1400}, {"moe_cache_size": "200MB"}, 0, 0, "No GPU layer"),
    "no GPU": ({}, {"moe_cache_size": "200MB"}, 0, 0, "No GPU layer has"),
}


@pytest.mark.parametrize("case", BUDGETS)
async def test_the_cache_and_the_experts_share_the_card(case):
    room, chosen, moved, cache, reason = BUDGETS[case]
    fit, candidate = await place(room, **chosen)
    options = candidate.options
    assert 90 * options.cpu_moe_layers - 30 * options.kept_expert_matrices == moved
    assert (round(options.moe_cache_size / MB), options.context) == (cache, 32768)
    assert expert_reasons(fit, candidate, ())["experts"].startswith(reason)


async def test_a_required_head_comes_out_of_the_same_room():
    _, plain = await place({"A": 1000}, "model_file")
    assert (plain.options.cpu_moe_layers, plain.options.kept_expert_matrices) == (6, 1)
    _, cached = await place({"A": 1000}, "model_file", **MAX)
    assert (cached.options.head, round(cached.options.moe_cache_size / MB)) == ("model_file", 315)


async def test_a_cache_that_cannot_fit_moves_no_layer():
    with pytest.raises(DoesNotFitError, match="unset `moe_cache_size`"):
        await place({"A": 1000}, moe_cache_size="800MB")


async def test_an_estimate_counts_the_cache():
    _, placed = await place({"A": 1000}, moe_cache_size="200MB", micro_batch_size=512)
    _, on_host = await place({})
    assert estimate_from_cpu(on_host.memory, placed.options, MIXTURE) == placed.memory


@pytest.mark.parametrize(
    ("room", "chosen", "is_pinned", "why"),
    [
        ({"CUDA0": 1000}, {}, True, "are pinned, so that prefill"),
        ({"CUDA0": 1000, "CPU": 1000}, {}, False, "more than half of the free RAM"),
        ({"CUDA0": 1000, "CPU": 1000}, {"pin_experts": True}, True, "`pin_experts` is set"),
        ({"CUDA0": 1000}, {"pin_experts": False}, False, "`pin_experts` is set"),
        ({"CUDA0": 1000}, {"mmap": True}, False, "`mmap` is set"),
        ({"CUDA0": 1000}, {"page_weights": True}, False, "`page_weights` is set"),
        ({"CUDA0": 1000}, {"offload_ops": False}, False, "only prefill on a CUDA card"),
        ({"CUDA0": 1000}, {"carve_outs": {"CUDA0": 0}}, False, "only prefill on a CUDA card"),
        ({"Vulkan0": 1000}, {}, False, "only prefill on a CUDA card"),
        ({"Vulkan0": 1000}, {"mmap": False}, True, "`mmap` is set"),
        ({"CUDA0": 1400}, {}, False, ""),
    ],
)
async def test_pinning(room, chosen, is_pinned, why):
    fit, candidate = await place(room, **chosen)
    assert candidate.options.mmap != is_pinned
    assert why in expert_reasons(fit, candidate, ()).get("pinning", "")


async def test_every_alternative_can_be_planned_on_top_of_the_others():
    fit, candidate = await place({"CUDA0": 1000})
    layouts = alternatives(fit, candidate)
    chosen, seen = {}, {candidate.options}
    for layout in layouts:
        chosen |= layout
        seen.add((await place({"CUDA0": 1000}, **chosen))[1].options)
    assert len(seen) == 1 + len(layouts) == 5
    tuning = expert_reasons(fit, candidate, layouts)["tuning"]
    assert all(word in tuning for word in ("`corral tune`", "cache", "share", "pinning"))


@pytest.mark.parametrize(
    ("room", "chosen", "keys"),
    [
        (1400, {}, set()),
        (1000, {"moe_cache_size": 0, "mmap": False}, set()),
        (1000, {"moe_cache_size": "200MB", "speculation": False, "pin_experts": True},
            {"moe_cache_cpu_share"}),
        (1000, MAX | {"moe_cache_cpu_share": 0}, {"pin_experts"}),
    ],
)  # fmt: skip
async def test_no_alternative_changes_what_is_set(room, chosen, keys):
    layouts = alternatives(*await place({"A": room}, **chosen))
    assert set().union(*layouts) == keys


@pytest.mark.parametrize(
    ("chosen", "message"),
    [
        ({"traits": TRAITS, **MAX}, "`moe_cache_size` is set, but the model has no experts"),
        ({"traits": TRAITS, "pin_experts": True}, "`pin_experts` is set, but the model has no"),
        ({"moe_cache_cpu_share": 0.5}, "needs `moe_cache_size`"),
        ({"moe_cache_size": 4096}, "more than 8.6 MiB, with a unit"),
        ({"moe_cache_size": "10MB", "moe_cache_cpu_share": 0.5}, "more than 14.3 MiB"),
        (MAX | {"split_mode": "tensor"}, "does not work with `split_mode"),
        ({"pin_experts": True, "page_weights": True}, "contradicts `page_weights`"),
        ({"pin_experts": True, "mmap": True}, "contradicts `mmap`"),
        ({"pin_experts": False, "mmap": False}, "contradicts `mmap`"),
    ],
)
async def test_what_cannot_be_honoured_is_refused(chosen, message):
    with pytest.raises(ModelLoadError, match=message):
        await place({"A": 1000}, **chosen)


@pytest.mark.parametrize("chosen", [{"moe_cache_size": "lots"}, {"moe_cache_cpu_share": 50}])
def test_nonsense_is_refused_by_name(chosen):
    with pytest.raises(ValidationError, match=next(iter(chosen))):
        fit_for({}, **chosen)


@pytest.mark.parametrize("pinned", [True, False])
@pytest.mark.parametrize(("tuned", "word"), [(["threads"], "set"), (["pin_experts"], "tuned")])
async def test_the_reason_for_pinning_says_who_chose_it(pinned, tuned, word):
    fit, candidate = await place({"A": 1000}, pin_experts=pinned)
    fit = dataclasses.replace(fit, tuned=tuned)
    assert f"`pin_experts` is {word}" in expert_reasons(fit, candidate, ())["pinning"]
