"""The real turn, choices and search, on simulated cards."""

import asyncio
import itertools
import math
import statistics

import pytest
from msgspec.structs import replace

from app.config.model import ModelSettings
from app.core.errors import ModelLoadError
from app.core.probing import ModelTraits
from app.pool.planning.placer import Placement
from app.pool.planning.tuned import CostlyChangeError
from app.state.tunings import merged
from app.tuning import turn as turn_module
from app.tuning.choices import Situation, races
from app.tuning.run import default_minutes
from app.tuning.search import Search, Trials
from app.tuning.turn import Sizes, Turn
from tests.tuning.card import CARDS, CORES, DEPTH, Card

TRAITS = ModelTraits(
    architecture="fake", parameters=1, quantization="", trained_context=32768, layer_bytes=(1, 1)
)
NO_ROWS = {"kv_rows": False}


@pytest.fixture(autouse=True)
def no_text(monkeypatch):
    monkeypatch.setattr(turn_module, "_source_code", str)


def placed(costs, changes):
    changes = dict(changes)
    if changes.pop("pin_experts", False):
        changes["mmap"] = False
    if changes.get("moe_cache_size"):
        changes["moe_cache_size"] = 2**32
    options = replace(costs.defaults, **changes)
    return Placement(options, (), TRAITS, expert_layouts=costs.expert_layouts)


def races_of(costs, sizes):
    at = Situation(placed(costs, {}), CORES, sizes)
    return races(at, ModelSettings(source="fake"))


async def tune(card, seconds=300, refused=(), patience=60, earlier=()):
    async def plan(changes):
        if changes in refused:
            raise CostlyChangeError("It would cut `context`.")
        return placed(card.costs, changes).options

    async def quiet():
        card.now += 0.5

    turn = Turn(card.start)
    sizes = await turn.scale(card.costs.defaults, seconds)
    trials = Trials(plan, turn.time, quiet, lambda: seconds - card.now, patience, str)
    search = Search(trials, races_of(card.costs, sizes), earlier)
    await search.run(lambda: None)
    return search.findings


def kept(findings):
    return merged(each for each in findings if each.outcome == "kept")


def finding(findings, changes):
    (found,) = [each for each in findings if each.changes == changes]
    return found


def fastest_turn(costs):
    choices = races_of(costs, Sizes(DEPTH, 1, 2048, 256, 16))
    mixes = itertools.product(
        *([{}, *(each.changes for each in race.candidates)] for race in choices)
    )
    settings = ({key: value for each in mix for key, value in each.items()} for mix in mixes)
    return min(costs.turn(placed(costs, each).options) for each in settings)


async def chosen_turns(costs, noise, seeds):
    """The true time of a turn with what each seed's run kept, in the default number of minutes."""
    seconds, turns = 60 * default_minutes(placed(costs, {})), []
    for seed in range(seeds):
        card = Card(costs, seed, noise)
        turns.append(costs.turn(placed(costs, kept(await tune(card, seconds))).options))
        assert card.now < 1.1 * seconds
    return turns


SEEDS = [10, pytest.param(200, marks=pytest.mark.slow)]


@pytest.mark.parametrize("seeds", SEEDS)
@pytest.mark.parametrize("name", CARDS)
async def test_with_passes_up_to_20_percent_off_it_is_near_the_best_and_never_worse(name, seeds):
    costs = CARDS[name]
    # The deviation of noise that is spread evenly over that range.
    turns, best = await chosen_turns(costs, 0.2 / math.sqrt(3), seeds), fastest_turn(costs)
    assert max(turns) <= costs.turn(costs.defaults)
    # Now and then, time runs out before a modest gain is sure.
    assert sum(turn > 1.05 * best for turn in turns) <= seeds // 50


@pytest.mark.parametrize("seeds", SEEDS)
@pytest.mark.parametrize("name", ["cache pays", "cache loses", "trap"])
async def test_with_a_deviation_of_20_percent_it_is_still_never_worse(name, seeds):
    costs = CARDS[name]
    turns = await chosen_turns(costs, 0.2, seeds)
    assert max(turns) <= costs.turn(costs.defaults)
    assert statistics.median(turns) <= 1.05 * fastest_turn(costs)


async def test_short_runs_add_up():
    card, findings = Card(CARDS["cache pays"], noise=0.1), ()
    for _ in range(12):
        card.now, card.saved = 0, {}
        findings = await tune(card, 120, earlier=findings)
    assert kept(findings) == {
        "moe_cache_size": "max",
        "moe_cache_cpu_share": 0.5,
        "pin_experts": True,
    }


def test_the_cards_leave_something_to_find():
    for name in "quantised cache", "cache pays", "cache loses":
        assert CARDS[name].turn(CARDS[name].defaults) > 1.03 * fastest_turn(CARDS[name])


async def test_the_gain_that_is_reported_is_the_true_one():
    costs = CARDS["quantised cache"]
    true = costs.turn(costs.defaults) / costs.turn(placed(costs, NO_ROWS).options)
    found = finding(await tune(Card(costs, noise=0.02)), NO_ROWS)
    assert (found.outcome, found.speedup) == ("kept", pytest.approx(true, 0.1))


@pytest.mark.parametrize(
    ("fault", "reason"), [("memory", "out of memory"), ("crash", "SIGSEGV"), ("logits", "logits")]
)
async def test_a_faster_candidate_that_fails_only_loses(fault, reason):
    card = Card(CARDS["cache pays"], fault=lambda each: each.moe_cache_cpu_share == 0.5 and fault)
    findings = await tune(card, 900)
    failed = finding(findings, {"moe_cache_size": "max", "moe_cache_cpu_share": 0.5})
    assert failed.outcome == "failed" and reason in failed.reason
    assert kept(findings)["moe_cache_cpu_share"] == 0.95


async def test_a_candidate_that_hangs_only_loses(monkeypatch):
    time = Turn.time

    async def hang(turn, options):
        if options.kv_rows is False:
            await asyncio.Event().wait()
        return await time(turn, options)

    monkeypatch.setattr(Turn, "time", hang)
    findings = await tune(Card(CARDS["quantised cache"]), patience=0.01)
    assert finding(findings, NO_ROWS).outcome == "failed"
    assert finding(findings, {"device_sampling": True}).rounds


async def test_a_winner_that_crashes_later_is_given_up():
    def fault(options):
        has_won = any(each.micro_batch_size != 512 for each in card.loads)
        return has_won and options.kv_rows is False and "crash"

    card = Card(CARDS["quantised cache"], fault=fault)
    findings = await tune(card)
    assert finding(findings, NO_ROWS).outcome == "failed"
    assert finding(findings, {"micro_batch_size": 1024}).rounds


async def test_defaults_that_fail_are_an_error():
    card = Card(CARDS["dense"], fault=lambda _: len(card.loads) > 1 and "crash")
    with pytest.raises(ModelLoadError, match=r"fails on its defaults.*SIGSEGV"):
        await tune(card)


async def test_a_costly_candidate_is_never_loaded():
    card = Card(CARDS["quantised cache"])
    assert finding(await tune(card, refused=[NO_ROWS]), NO_ROWS).outcome == "skipped"
    assert not any(each.kv_rows is False for each in card.loads)


async def test_rounds_alternate_and_a_clear_loser_is_loaded_no_more():
    card = Card(CARDS["quantised cache"], noise=0.01)
    await tune(card)
    paths = [(each.flash_attention, each.kv_rows) for each in card.loads[1:7]]
    default, plain, no_rows = (None, None), (False, None), (None, False)
    # Plain attention takes one more load, to prefill conversations of its own.
    assert paths == [default, plain, plain, no_rows, no_rows, default]
