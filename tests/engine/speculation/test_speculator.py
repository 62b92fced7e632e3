import weakref
from collections import Counter

import numpy as np
import pytest

from app.core.sampling import Grammar, Sampling, Stopping
from app.engine.runner import BatchEntry
from app.engine.scheduling.shares import ChunkSizer
from app.engine.sequence import Sequence
from app.engine.speculation.drafter import AcceptanceRates, Drafter, DraftResources, Proposal
from app.engine.speculation.ngrams import (
    FIRST_RATES,
    LOOKUP_SIZES,
    HistoryDrafter,
    Match,
    NgramIndex,
)
from app.engine.speculation.speculator import DRAFTERS, DecodeCosts, Speculator
from tests.engine.rig import VOCABULARY, Rig, job
from tests.fakes.runner import END, FakeRunner, logits_after

PASSAGE = list(range(100, 400))


def simulate(cost, continuation, streams=1):
    """Decode `continuation` on a device with this cost curve. Gives the seconds per token."""
    speculator = Speculator(DraftResources(VOCABULARY), rewinds=True)
    sequences = [Sequence(list(PASSAGE), max_length=10_000) for _ in range(streams)]
    done, seconds = 0, 0.0
    while done < len(continuation):
        entries = [BatchEntry(slot, len(PASSAGE), [0], 1) for slot in range(streams)]
        drafts = speculator.draft(sequences, entries, room=128)
        draft = drafts.get(sequences[0], [])
        for entry in entries:
            entry.tokens += draft
        step = cost(streams * (1 + len(draft)))
        speculator.record(entries, step)
        right = 0
        while draft[right : right + 1] == continuation[done + right : done + right + 1] != []:
            right += 1
        for sequence in sequences:
            sequence.tokens += continuation[done : done + right + 1]
        done, seconds = done + right + 1, seconds + step
    return seconds / len(continuation)


def test_a_copy_is_drafted_where_extra_tokens_are_cheap():
    assert simulate(lambda tokens: 1 + 0.05 * tokens, PASSAGE) < 0.2


def test_drafting_stops_where_extra_tokens_cost_more_than_steps():
    assert simulate(lambda tokens: 1 if tokens == 1 else 1.3 * tokens, PASSAGE * 4) < 1.1


def test_drafting_stops_when_guesses_keep_failing():
    noise = np.random.default_rng(0).choice(PASSAGE, 600).tolist()
    assert simulate(lambda tokens: 0.7 + 0.3 * tokens, noise) < 1.03


def test_a_crowded_batch_gets_no_drafts():
    assert simulate(lambda tokens: 1.0, PASSAGE, streams=16) == 1.0


def match_in(tokens):
    return Match(NgramIndex(tokens, LOOKUP_SIZES), AcceptanceRates(list(FIRST_RATES)))


@pytest.mark.parametrize(("change", "resumed"), [([7], 21), ([7, 8, 9], 20), ([], 35)])
def test_a_copy_resumes_after_a_changed_added_or_skipped_part(change, resumed):
    # The token that the copy goes on with occurs later too, where it would mislead.
    tokens = [*PASSAGE[:60], PASSAGE[resumed], 1, 2, 3, *PASSAGE[:3]]
    lookup = match_in(tokens)
    for token in [*PASSAGE[3:20], *change, PASSAGE[resumed]]:
        lookup.update(tokens)
        tokens.append(token)
    lookup.update(tokens)
    assert lookup.guess(tokens, 4) == PASSAGE[resumed + 1 : resumed + 5]


def test_a_guess_is_less_sure_where_similar_passages_part():
    def chances(second_ending):
        tokens = [*PASSAGE[:20], 1, 2, 50, *PASSAGE[10:20], *second_ending, 60, *PASSAGE[:9]]
        proposal = match_in(tokens).propose(Sequence(tokens, 1000), 12, 0, None)
        return proposal.acceptance[-1] / proposal.acceptance[-2]

    assert chances([3, 4]) < 0.6 < chances([1, 2])


@pytest.mark.parametrize("other", [{}, {"tenant": "theirs"}, {"namespace": "salted"}])
def test_earlier_replies_are_drafted_only_for_their_own_key(other):
    drafter = HistoryDrafter(DraftResources(VOCABULARY))
    first, second = Sequence([9, 1, 2, 3], 1000), Sequence([8, 1, 2, 3], 1000, **other)
    drafter.prepare([first, second])
    first.tokens += PASSAGE[:6]
    drafter.finish(first)
    proposal = drafter.propose(second, 20, 0)
    assert (proposal and proposal.draft(20)) == (None if other else PASSAGE[:6])


@pytest.mark.parametrize(("values", "is_sure"), [((1, 1, 1), True), ((1, 2, 3), False)])
def test_a_value_that_varies_between_replies_is_not_expected_again(values, is_sure):
    drafter = HistoryDrafter(DraftResources(VOCABULARY))
    for value in values:
        sequence = Sequence([7, 8, 9], 1000)
        drafter.prepare([sequence])
        sequence.tokens += [*PASSAGE[:30], value, *PASSAGE[30:40]]
        drafter.finish(sequence)
    *_, key, value = drafter.propose(Sequence([7, 8, 9, *PASSAGE[:26]], 1000), 5, 0).acceptance
    assert key > 0.8
    assert value > 0.8 if is_sure else value < 0.2


def test_a_repeated_reply_takes_fewer_passes_the_second_time():
    rig, spec = Rig(drafts=True), job(40, sampling=Sampling(seed=3))
    first = rig.run([5, 6, 7], spec)
    passes = len(rig.runner.batches)
    assert rig.text(rig.run([5, 6, 7], spec)) == rig.text(first)
    assert len(rig.runner.batches) - passes < passes * 0.7


def test_histories_are_bounded_for_each_key_and_in_all():
    drafter = HistoryDrafter(DraftResources(VOCABULARY))
    for tenant in ["busy"] * 30 + list("abcdefghijklmnopqrstuvwxyz") * 2:
        sequence = Sequence([1, 2, 3], 10_000, tenant=tenant)
        drafter.prepare([sequence])
        sequence.tokens += range(3000)
        drafter.finish(sequence)
        sizes = [len(history.tokens) for history in drafter._histories.values()]
        assert max(sizes) <= 16_384 and sum(sizes) <= 65_536


def test_on_a_gpu_all_entries_get_one_of_a_few_widths():
    speculator = Speculator(DraftResources(VOCABULARY), rewinds=True, stable_shapes=True)
    for width in (1, 64):
        speculator.record([BatchEntry(0, 0, [0] * width, width)] * 2, 1 + width / 1000)
    copying = Sequence(PASSAGE + PASSAGE[:30], 10_000, end_ids=frozenset([PASSAGE[40]]))
    sequences, entries = [copying, Sequence([1, 2], 10_000)], [BatchEntry(0, 0, [0], 1)] * 2
    drafts = speculator.draft(sequences, entries, room=126)
    assert [len(drafts[each]) for each in sequences] == [11, 11]
    assert drafts[copying][:10] == PASSAGE[30:40]


def test_lookup_follows_the_longest_match_and_loops():
    tokens = [1, 2, 3, 9, 9, 5, 3, 7, 1, 2, 3]
    lookup = match_in(tokens)
    lookup.update(tokens)
    assert (lookup.length, lookup.guess(tokens, 3)) == (3, [9, 9, 5])
    tokens += [4, 6, 4, 6]
    lookup.update(tokens)
    assert lookup.guess(tokens, 5) == [4, 6, 4, 6, 4]


def test_sampled_output_keeps_the_models_distribution():
    prompt, runs = [0, 1, 2, 3] * 3, 1500
    rig = Rig(FakeRunner(slots=1), drafts=True)
    seen, drafted = Counter(), 0
    for seed in range(runs):
        job_id = rig.run(prompt, job(4, sampling=Sampling(seed=seed)))
        seen[rig.text(job_id)[2]] += 1
        drafted += rig.end(job_id).usage.accepted_draft_tokens

    def odds(tokens):
        weights = np.exp(logits_after(tokens)[:END])
        return weights / weights.sum()

    expected = runs * sum(
        odds(prompt)[a] * odds([*prompt, a])[b] * odds([*prompt, a, b])
        for a in range(END)
        for b in range(END)
    )
    observed = np.array([seen[letter] for letter in "abcdefgh"])
    assert drafted > runs / 4
    # Chi-squared with seven degrees of freedom exceeds this once in a thousand.
    assert ((observed - expected) ** 2 / expected).sum() < 24.3


@pytest.mark.parametrize(
    ("token_seconds", "chunk"), [(0.003, 64), (0.0001, 832), (0.004, 8), (0.1, 8)]
)
def test_chunks_fill_the_time_budget(token_seconds, chunk):
    sizer = ChunkSizer(0.25)
    sizer.record_prefill([BatchEntry(0, 0, [0] * 100, 0)], 100 * token_seconds)
    assert sizer.chunk_tokens(100) == chunk


def lone_draft(costs, tokens, **fields):
    """What one stream is drafted, once steps of these sizes have been timed."""
    speculator = Speculator(DraftResources(VOCABULARY), rewinds=True)
    for size, seconds in costs.items():
        speculator.record([BatchEntry(0, 0, [0] * size, size)], seconds)
    sequence = Sequence(tokens, **{"max_length": 10_000, **fields})
    return speculator.draft([sequence], [BatchEntry(0, 0, [0], 1)], room=127).get(sequence)


def test_a_draft_stops_short_of_an_end_token():
    costs = {size: 1 + size / 100 for size in (1, 128)}
    draft = lone_draft(costs, PASSAGE + PASSAGE[:30], end_ids=frozenset([PASSAGE[40]]))
    assert draft == PASSAGE[30:40]


def test_a_draft_is_padded_to_a_cheaper_size_within_the_replys_length():
    costs, tokens = {1: 1, 4: 2, 7: 2.5, 8: 2.1}, PASSAGE + PASSAGE[:30]
    ends = frozenset([PASSAGE[36]])
    assert lone_draft(costs, tokens, end_ids=ends) == [*PASSAGE[30:36], PASSAGE[35]]
    assert lone_draft(costs, tokens, end_ids=ends, max_length=len(tokens) + 7) == PASSAGE[30:36]


def test_a_short_sure_proposal_beats_a_long_unlikely_one(monkeypatch):
    class Fixed(Drafter):
        name = "fixed"

        def __init__(self, token, acceptance):
            self._proposal = Proposal(acceptance, lambda count: [token] * count)

        def propose(self, sequence, limit, min_acceptance):
            return self._proposal

    drafters = (lambda _: Fixed(1, [0.15] * 100), lambda _: Fixed(2, [0.9] * 3))
    monkeypatch.setattr("app.engine.speculation.speculator.DRAFTERS", drafters)
    assert lone_draft({1: 1, 4: 2, 128: 40}, [5, 6, 7]) == [2, 2, 2]


def test_a_slow_spell_does_not_make_the_sizes_timed_in_it_look_dear():
    costs, plain = DecodeCosts(), [BatchEntry(0, 0, [0], 1)]
    costs.record(plain, 2.0)
    costs.record([BatchEntry(0, 0, [0] * 8, 8)], 6.0)
    for _ in range(20):
        costs.record(plain, 1.0)
    assert costs.curve(plain).known == pytest.approx({1: 1.0, 8: 3.0}, 0.01)


def test_a_new_drafter_needs_only_to_be_listed(monkeypatch):
    class Oracle(Drafter):
        name = "oracle"

        def propose(self, sequence, limit, min_acceptance):
            def draft(count):
                tokens = list(sequence.tokens)
                for _ in range(count):
                    tokens.append(int(logits_after(tokens)[:END].argmax()))
                return tokens[len(sequence.tokens) :]

            return Proposal([1.0] * limit, draft)

    plain = Rig()
    expected = plain.text(plain.run([1], job(31)))
    drafters = (*DRAFTERS, lambda resources: Oracle())
    monkeypatch.setattr("app.engine.speculation.speculator.DRAFTERS", drafters)
    rig = Rig(drafts=True)
    job_id = rig.run([1], job(31))
    assert rig.text(job_id) == expected
    assert rig.end(job_id).usage.accepted_draft_tokens == rig.end(job_id).usage.drafted_tokens > 20


def test_drafters_keep_nothing_of_a_finished_sequence():
    rig = Rig(drafts=True, draft_runner=FakeRunner())
    job_id = rig.submit([0, 1, 2, 3] * 3, job(30, grammar=Grammar("start: /[a-h]*/", "grammar")))
    rig.step(3)
    sequence = weakref.ref(rig.scheduler.admission.running[0])
    rig.drain()
    assert rig.end(job_id).usage.drafted_tokens
    assert sequence() is None


def test_drafts_keep_to_the_grammar_after_a_context_shift():
    rig = Rig(context=32, drafts=True)
    stopping = Stopping(max_tokens=100, ignore_eos=True, shift_keep=12)
    # The kept prompt suggests a letter that the grammar forbids.
    rig.run([0, 7, 1, 7, 2, 7] * 2, job(stopping=stopping, grammar=Grammar("start: /[a-c]+/", "x")))
    decodes = [tokens for (tokens,) in rig.runner.batches if len(tokens) < 12]
    assert any(len(tokens) > 1 for tokens in decodes[-10:])
    assert not [tokens for tokens in decodes if 7 in tokens]
