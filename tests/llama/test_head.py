"""MTP heads on real llama.cpp: the output never changes, and the head follows every slot."""

import random
from collections import Counter
from contextlib import ExitStack
from functools import cache

import pytest

from app.core.sampling import Grammar, Sampling, Stopping
from app.engine.kv.checkpoints import Checkpoints
from app.engine.runner import BatchEntry
from app.engine.speculation.mtp import MtpDrafter
from app.engine.speculation.ngrams import PromptLookupDrafter
from tests.engine.rig import job
from tests.fakes.assistant_models import write_assistant, write_gemma4
from tests.fakes.head_models import ARCHITECTURES, write_head_model
from tests.fakes.rpc import RpcServer
from tests.llama.expert_cache import counting_experts
from tests.llama.heads import head_rig, plain_rig

# An attention model, one with windows and an assistant, and hybrids with backups or snapshots.
SETUPS = [
    ("glm4moe", 0), ("gemma4", 0), ("qwen35", 0), ("qwen35", 1), ("qwen35", 3), ("qwen4exp", 3),
    ("qwen35moe", 3),
]  # fmt: skip
each_setup = pytest.mark.parametrize(("architecture", "snapshots"), SETUPS)
RECORDS = Grammar(r'start: ("name = " /[a-z]{3,9}/ ", age = " /[0-9]{2}/ ";\n")+', "grammar")


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("heads")

    @cache
    def write(architecture, holds=("model", "head")):
        path = folder / f"{architecture}-{'-'.join(holds)}.gguf"
        if architecture == "gemma4":
            write_assistant(path.with_name(f"mtp-{path.name}"))
            return write_gemma4(path)
        return write_head_model(path, architecture, holds=holds)

    return write


def prompt(length, seed=0):
    return random.Random(seed).choices(range(32, 127), k=length)


def replies(rig, *requests):
    """Runs them together. Gives each one's tokens, and their log-probabilities."""
    ids = [rig.submit(list(tokens), spec) for tokens, spec in requests]
    rig.drain()
    chosen = [[each.chosen for each in rig.logprobs(job_id)] for job_id in ids]
    tokens = [[each.id for each in reply] for reply in chosen]
    return tokens, [each.logprob for reply in chosen for each in reply]


def assert_same_output(scenario, path, snapshots, drafters=(MtpDrafter.create,), **options):
    """Gives the rig that drafted, and its head."""
    with plain_rig(path, **options) as rig:
        expected = scenario(rig)
    with head_rig(path, state_snapshots=snapshots, drafters=drafters, **options) as (rig, head):
        assert rig.runner.capacity.snapshots == snapshots
        tokens, logprobs = scenario(rig)
    assert tokens == expected[0]
    assert logprobs == pytest.approx(expected[1], abs=0.01)
    counts = [rig.end(job_id).drafts.get("mtp", (0, 0)) for job_id in rig.events]
    drafted, accepted = map(sum, zip(*counts, strict=True))
    assert 0 < accepted < drafted
    return rig, head


def crowd(rig):
    """Replies of every kind that end at different times."""
    sampled = Sampling(seed=1, temperature=0.7)
    return replies(
        rig,
        (prompt(70, 1), job(90, logprobs=0)),
        (prompt(9, 2), job(37, logprobs=0, sampling=sampled)),
        (prompt(40, 3), job(60, logprobs=0)),
        (prompt(300, 4), job(75, logprobs=0, sampling=sampled)),
    )


@pytest.mark.parametrize(
    ("architecture", "snapshots"), [*SETUPS, ("qwen3next", 0), ("qwen4exp", 0)]
)
def test_a_batch_has_the_same_output(file, architecture, snapshots):
    _, head = assert_same_output(crowd, file(architecture), snapshots)
    assert max(head.batch_sizes) > 1


@each_setup
def test_long_drafts_of_another_drafter_mix_with_the_heads(file, architecture, snapshots):
    def scenario(rig):
        two_letters = Sampling(seed=1, logit_bias={ord("a"): 100, ord("b"): 92}, temperature=3)
        return replies(
            rig,
            (b"abaabaaab" * 4, job(120, logprobs=0, sampling=two_letters)),
            (prompt(20), job(150, logprobs=0)),
        )

    drafters = (PromptLookupDrafter, MtpDrafter.create)
    rig, _ = assert_same_output(scenario, file(architecture), snapshots, drafters)
    usage, drafts = rig.end(0).usage, rig.end(0).drafts
    assert drafts["prompt_lookup"][1]
    totals = tuple(map(sum, zip(*drafts.values(), strict=True)))
    assert totals == (usage.drafted_tokens, usage.accepted_draft_tokens)


@each_setup
def test_a_grammars_forced_tokens_leave_the_output_the_same(file, architecture, snapshots):
    def scenario(rig):
        # Without log-probabilities, forced tokens are appended several at a time.
        ids = [rig.submit(prompt(12, seed), job(90, grammar=RECORDS)) for seed in (1, 2)]
        tokens, logprobs = replies(rig, (prompt(12), job(60, logprobs=0)))
        assert all(rig.text(job_id).startswith("name = ") for job_id in ids)
        return [*map(rig.text, ids), *tokens], logprobs

    assert_same_output(scenario, file(architecture), snapshots)


@each_setup
def test_turns_that_share_a_reply_have_the_same_output(file, architecture, snapshots):
    """A reply that stops inside a draft leaves a rolled-back state, which the next turns share."""
    path = file(architecture)
    with plain_rig(path) as rig:
        (whole,), _ = replies(rig, (prompt(50), job(40, logprobs=0)))

    def scenario(rig):
        tokens, logprobs = [], []
        for end in range(12, 20):
            stopping = Stopping(max_tokens=40, token_ids=(whole[end],))
            salt = {"logprobs": 0, "cache_salt": str(end)}
            rig.run(prompt(50), job(stopping=stopping, **salt))
            history = prompt(50) + whole[: whole.index(whole[end]) + 1]
            turns = replies(rig, *[(history + prompt(3, n), job(6, **salt)) for n in (1, 2)])
            assert rig.end(max(rig.events)).usage.cached_tokens >= 42
            tokens += turns[0]
            logprobs += turns[1]
        return tokens, logprobs

    assert_same_output(scenario, path, snapshots)


@pytest.mark.parametrize("architecture", ["qwen35", "qwen4exp"])
def test_a_branch_resumes_from_a_host_checkpoint_with_the_same_output(file, architecture):
    def scenario(rig):
        rig.cache.checkpoints = Checkpoints(2**24)
        tokens, logprobs = [], []
        for seed, shared in enumerate((600, 596, 400, 596)):
            reply = replies(rig, (prompt(shared) + prompt(3, seed + 1), job(21, logprobs=0)))
            tokens += reply[0]
            logprobs += reply[1]
        assert rig.cache.checkpoints.bytes and rig.end(1).usage.cached_tokens > 500
        return tokens, logprobs

    rig, _ = assert_same_output(scenario, file(architecture), 3)
    assert all(rig.end(job_id).drafts["mtp"][1] for job_id in rig.events)


@each_setup
def test_preempted_replies_have_the_same_output(file, architecture, snapshots):
    def scenario(rig):
        return replies(rig, *[(prompt(10, seed), job(140, logprobs=0)) for seed in range(3)])

    sizes = {"context": 256, "cache_tokens": 256, "batch_size": 64, "micro_batch_size": 64}
    rig, _ = assert_same_output(scenario, file(architecture), snapshots, **sizes)
    assert rig.scheduler.admission.preemptions


@pytest.mark.parametrize(("architecture", "snapshots"), SETUPS[:-1])
def test_overlapped_and_padded_passes_have_the_same_output(file, architecture, snapshots):
    def scenario(rig):
        rig.cache.checkpoints = Checkpoints(2**24)
        nucleus = Sampling(seed=1, temperature=0.7, top_k=20, top_p=0.9)
        ids = [
            rig.submit(prompt(600), job(50)),
            rig.submit(prompt(9, 2), job(70, sampling=nucleus)),
            rig.submit(prompt(12, 3), job(90, grammar=RECORDS)),
        ]
        gone = rig.submit(prompt(5, 4), job(500))
        while not rig.deltas(ids[0])[2:]:
            rig.step()
        rig.cancel(gone)
        ids.append(rig.submit(prompt(596) + prompt(3, 1), job(30)))
        rig.drain()
        assert rig.end(gone).cancelled and rig.end(ids[-1]).usage.cached_tokens > 500
        return list(map(rig.text, ids)), []

    path = file(architecture)
    with plain_rig(path) as rig:
        expected = scenario(rig)
    with head_rig(path, state_snapshots=snapshots, as_gpu=True) as (rig, _):
        assert scenario(rig) == expected
    assert all(rig.end(job_id).drafts["mtp"][1] for job_id in (0, 1))


def test_padding_does_not_count_against_the_head(file):
    with head_rig(file("glm4moe"), as_gpu=True) as (rig, head):
        drafts = rig.end(rig.run(prompt(9), job(40))).drafts
    assert drafts["mtp"][0] == sum(len(draft) for _, draft in head.drafts)
    assert drafts["padding"][0]


def test_snapshots_spare_a_hybrid_from_computing_tokens_again(file):
    passes = {}
    for snapshots in (0, 3):
        with head_rig(file("qwen35"), state_snapshots=snapshots) as (rig, _):
            launch, batches = rig.runner.launch, []
            rig.runner.launch = lambda e, launch=launch, to=batches: to.append(e) or launch(e)
            usage = rig.end(rig.run(prompt(4), job(100))).usage
        passes[snapshots] = len(batches)
    assert passes[3] == 100 - usage.accepted_draft_tokens < passes[0]


def feed(rig, slot, tokens, start=0):
    rig.runner.launch([BatchEntry(slot, start, tokens[start:], 1)])
    return rig.runner.collect()[0].copy()


def guesses(head, slot, position):
    """Drafts after many tokens, some of which change if anything that the head holds does."""
    return [head.draft([BatchEntry(slot, position, [token], 1)], 3) for token in range(32, 127)]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_head_follows_a_slot_that_is_shared_saved_or_fed_in_pieces(file, architecture):
    tokens = prompt(300)
    with head_rig(file(architecture)) as (rig, head):
        feed(rig, 0, tokens)
        expected = guesses(head, 0, 300)
        for start, end in [(0, 5), (5, 280), (280, 290)]:
            feed(rig, 1, tokens[:end], start)
        assert rig.runner.state_size(1) == len(rig.runner.save(1))
        rig.runner.share(1, 2, 290)
        assert rig.runner.restore(3, rig.runner.save(1))
        for slot in (1, 2, 3):
            feed(rig, slot, tokens, 290)
            assert guesses(head, slot, 300) == expected


def test_a_head_rewinds_a_slot_that_shares_its_state(file):
    tokens = prompt(100)
    with head_rig(file("qwen4exp")) as (rig, head):
        feed(rig, 0, tokens)
        rig.runner.share(0, 1, 100)
        head.rewind(1, 50)
        assert len(head.draft([BatchEntry(1, 50, [65], 1)], 3)[0]) == 3


def test_an_assistant_reads_the_models_cache_and_leaves_it_alone(file):
    tokens = prompt(300)
    with head_rig(file("gemma4")) as (rig, head):
        feed(rig, 0, tokens)
        state, expected = bytes(rig.runner.save(0)), guesses(head, 0, 300)
        assert bytes(rig.runner.save(0)) == state
        rig.runner.share(0, 1, 300)
        assert guesses(head, 1, 300) == expected
        # The same cache without the hidden state, and the same hidden state with another cache.
        assert rig.runner.restore(2, memoryview(state))
        feed(rig, 3, prompt(300, 1))
        head.share(0, 3, 300)
        assert guesses(head, 2, 300) != expected != guesses(head, 3, 300)
        head.share(0, 2, 300)
        assert guesses(head, 2, 300) == expected


@pytest.mark.parametrize("architecture", ["glm4moe", "gemma4"])
def test_the_head_follows_a_rewind(file, architecture):
    tokens = prompt(60)
    with head_rig(file(architecture)) as (rig, head):
        feed(rig, 0, tokens)
        feed(rig, 1, tokens[:50])
        rig.runner.launch([BatchEntry(1, 50, tokens[50:] + prompt(40, 1), 50)])
        rig.runner.collect()
        rig.runner.rewind(1, 60)
        assert guesses(head, 1, 60) == guesses(head, 0, 60)


@pytest.mark.parametrize("architecture", ["glm4moe", "qwen35"])
def test_a_state_restores_with_or_without_a_head(file, architecture):
    tokens, path = prompt(101), file(architecture)
    with plain_rig(path) as plain, head_rig(path, state_snapshots=3) as (drafting, head):
        for rig in (plain, drafting):
            feed(rig, 0, tokens[:100])
        assert plain.runner.restore(1, drafting.runner.save(0))
        assert drafting.runner.restore(1, plain.runner.save(0))
        assert drafting.runner.restore(2, drafting.runner.save(0)[:-100])
        expected = feed(plain, 0, tokens, 100)
        for rig, slot in [(plain, 1), (drafting, 1), (drafting, 2)]:
            assert feed(rig, slot, tokens, 100) == pytest.approx(expected, abs=0.01)
        drafts = head.draft([BatchEntry(slot, 101, [65], 1) for slot in (1, 2)], 3)
        assert [len(draft) for draft in drafts] == [3, 3]


def test_the_head_starts_again_after_what_it_did_not_see(file):
    """As after an image, which goes to the model alone."""
    tokens = prompt(90)
    with head_rig(file("glm4moe")) as (rig, head):
        feed(rig, 0, tokens[:40])
        super(type(rig.runner), rig.runner).launch([BatchEntry(0, 40, tokens[40:80], 0)])
        feed(rig, 0, tokens, 80)
        assert len(head.draft([BatchEntry(0, 90, [65], 1)], 3)[0]) == 3


def test_a_full_cache_cuts_a_draft_short(file):
    with head_rig(file("glm4moe"), cache_tokens=256) as (rig, head):
        feed(rig, 0, prompt(254))
        assert len(head.draft([BatchEntry(0, 254, [65], 1)], 3)[0]) == 2


def test_a_side_file_drafts_as_the_same_head_does_in_the_models_file(file):
    drafts = []
    apart = file("qwen35", ("model",)), file("qwen35", ("head",))
    for path, side_file in [(file("qwen35"), None), apart]:
        with head_rig(path, side_file=side_file, state_snapshots=3) as (rig, head):
            rig.run(prompt(30), job(40))
        drafts.append(head.drafts)
    assert drafts[0] == drafts[1] != []


@pytest.mark.parametrize(("architecture", "snapshots"), [("qwen35", 3), ("gemma4", 0)])
def test_an_offloaded_model_has_the_same_output(file, architecture, snapshots):
    with RpcServer() as first, RpcServer() as second:
        options = {"rpc_servers": (first.address, second.address), "devices": ("RPC0", "RPC1")}
        assert_same_output(crowd, file(architecture), snapshots, tensor_split=(1, 1), **options)


def test_a_head_drafts_beside_a_cache_of_experts(file):
    """The cache has room for two experts, and the CPU shares its misses."""
    cache = {
        "cpu_moe_layers": -1,
        "moe_cache_size": 5 * 3 * 64 * 64 * 4,
        "moe_cache_cpu_share": 0.5,
    }
    with plain_rig(file("qwen35moe")) as rig:
        expected, _ = crowd(rig)
    counts = Counter()
    with RpcServer() as server, ExitStack() as after:
        options = {"rpc_servers": (server.address,), "devices": ("RPC0",), **cache}
        with head_rig(file("qwen35moe"), state_snapshots=3, **options) as (rig, head):
            assert crowd(rig)[0] == expected and head.drafts
            after.enter_context(counting_experts(counts))
    assert counts["expert_hits"] and counts["experts_left_to_the_cpu"]
