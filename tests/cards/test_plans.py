"""Real shapes on real sizes of card. `make test-cards` has every shape on every card."""

import pytest

from app.config.model import ModelSettings
from app.core.devices import bytes_by_device
from app.pool.placement.fit import DoesNotFitError
from app.pool.planning.pool_plan import plan_pool
from app.pool.sources import Sources
from tests.cards.machine import CARDS, GIB, local_machine, machine
from tests.cards.shapes import write_shape
from tests.cards.table import cell, published

EIGHT_B, MIXTURE = "Llama 3.1 8B", "Qwen3 30B-A3B (experts)"


async def plan(folder, name, card, **chosen):
    with machine(CARDS[card]) as placer:
        model = ModelSettings(source="model", **chosen)
        placement = await placer.plan(write_shape(folder, name), model, held={})
    assert chosen or cell(placement) == published(name, card)
    return placement


async def test_a_mixture_keeps_all_attention_and_its_cache_on_the_card(tmp_path):
    placement = await plan(tmp_path, MIXTURE, "12 GB")
    options = placement.options
    assert (placement.gpu_layers, options.context, options.micro_batch_size) == (49, 32768, 2048)
    assert {use.device for use in placement.memory if use.kind == "kv_cache"} == {"RPC0"}
    assert "Experts go to the CPU first" in placement.reasons["layers"]


async def test_a_cache_of_experts_fills_the_card_and_costs_no_context(tmp_path):
    placement = await plan(tmp_path, MIXTURE, "12 GB", moe_cache_size="max")
    options, used = placement.options, bytes_by_device(placement.memory)
    assert (options.cpu_moe_layers, options.context, options.micro_batch_size) == (48, 32768, 2048)
    assert options.moe_cache_size > 5.5 * GIB and used["CPU"] > 16 * GIB
    assert 10.4 < used["RPC0"] / GIB <= 10.5
    assert [use.bytes for use in placement.memory if use.kind == "kv_cache"] == [3 * GIB]


async def test_window_layers_leave_room_for_a_long_context(tmp_path):
    placement = await plan(tmp_path, "Gemma 3 27B (windows)", "24 GB")
    assert placement.options.context >= 65536 and not placement.degraded


async def test_a_model_alone_gets_all_that_it_was_trained_on(tmp_path):
    assert (await plan(tmp_path, EIGHT_B, "24 GB")).options.context == 131072


async def test_a_hybrids_sequences_follow_the_room(tmp_path):
    plans = [await plan(tmp_path, "Qwen3.5 9B (hybrid)", card) for card in ("8 GB", "80 GB")]
    assert [each.options.max_sequences for each in plans] == [4, 128]


@pytest.mark.parametrize(
    ("name", "card"),
    [
        ("Gemma 3 12B (vision)", "16 GB"),
        ("gpt-oss 120B (experts)", "2 x 24 GB"),
        ("Qwen3 Embedding 4B", "8 GB"),
    ],
)
async def test_a_plan_keeps_to_the_margin(tmp_path, name, card):
    used = bytes_by_device((await plan(tmp_path, name, card)).memory)
    for index, size in enumerate(CARDS[card]):
        assert size - 3 < used[f"RPC{index}"] / GIB <= size - 4 / 3


async def test_a_card_that_is_too_small_names_the_setting(tmp_path):
    with pytest.raises(DoesNotFitError, match=r"may take 6\.\d+ GiB on RPC0.* unset `require_gpu`"):
        await plan(tmp_path, MIXTURE, "8 GB", require_gpu=True)


async def pool_of(folder, card, models, max_models=None):
    sources = {
        name: Sources(write_shape(folder, shape), None) for name, (shape, _) in models.items()
    }
    settings = {name: ModelSettings(source="m", **chosen) for name, (_, chosen) in models.items()}
    with local_machine(card) as placer:
        return await plan_pool(placer, settings, sources, max_models)


async def test_two_models_that_fit_together_share_the_card(tmp_path):
    entries = await pool_of(tmp_path, 24, {"a": (EIGHT_B, {}), "b": (EIGHT_B, {})})
    a, b = (entry.placement for entry in entries.values())
    assert all(entry.resident and not entry.placement.degraded for entry in entries.values())
    assert 45_000 < a.options.context == pytest.approx(b.options.context, abs=512)
    assert a.footprint()["GPU0"] + b.footprint()["GPU0"] <= 21.5 * GIB
    assert "room kept for b" in a.reasons["context"]


@pytest.mark.parametrize(
    ("card", "max_models", "reason"), [(16, None, "beside a"), (24, 1, "max_models")]
)
async def test_models_that_cannot_stay_together_each_get_the_card(
    tmp_path, card, max_models, reason
):
    entries = await pool_of(tmp_path, card, {"a": (EIGHT_B, {}), "b": (EIGHT_B, {})}, max_models)
    assert [entry.resident for entry in entries.values()] == [True, False]
    assert reason in entries["b"].reason
    assert min(entry.placement.options.context for entry in entries.values()) > 80_000


async def test_a_pinned_model_leaves_its_spare_room_to_one_that_needs_it(tmp_path):
    entries = await pool_of(tmp_path, 24, {"big": (MIXTURE, {}), "a": (EIGHT_B, {"pinned": True})})
    pinned, big = (entries[name].placement for name in ("a", "big"))
    assert pinned.options.context == 32768 and "pinned" in pinned.reasons["context"]
    assert entries["big"].resident and big.gpu_layers == 49


async def test_a_model_that_is_held_back_still_gets_sequences(tmp_path):
    hybrid = ("Qwen3.5 9B (hybrid)", {"pinned": True})
    entries = await pool_of(tmp_path, 24, {"big": (MIXTURE, {}), "a": hybrid})
    options = entries["a"].placement.options
    assert options.context == 32768 and 16 <= options.max_sequences <= 32


async def test_an_embedder_gets_only_what_a_chat_model_leaves(tmp_path):
    async def context(**chosen):
        models = {"chat": (EIGHT_B, {}), "embed": ("Qwen3 Embedding 4B", chosen)}
        return (await pool_of(tmp_path, 24, models))["chat"].placement.options.context

    assert await context() == await context(context=8192)
