"""Real workers on tiny models of each kind of memory."""

import random
import re

import gguf
import pytest
from msgspec.structs import replace

from app.core.events import Failed, LoadFailed, PromptLogprobs, Tokenized
from app.core.jobs import Cancel, Submit, Tokenize
from app.core.loading import Adapter, EngineOptions
from app.core.prompt import Prompt, Text
from app.core.sampling import Grammar, Sampling, Stopping, Thinking
from tests.fakes.tiny_models import TOKEN_IDS, write_lora, write_tiny_model
from tests.worker.harness import assert_is_the_models_own, generate, worker

SMALL = {"context": 256, "cache_tokens": 256, "max_sequences": 8}


def prose(length, seed):
    return "".join(random.Random(seed).choices("abcdefghij klmnop", k=length))


@pytest.fixture(scope="module")
def plain(tiny_model):
    with worker(tiny_model) as running:
        yield running


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("plain", {}),
        ("sliding_window", {}),
        ("sliding_window", {"full_sliding_window": False}),
        ("recurrent", {}),
        ("hybrid", {}),
    ],
)
def test_sharing_preemption_and_drafts_leave_the_output_right(tmp_path, kind, options):
    path = write_tiny_model(tmp_path / "model.gguf", kind)
    system = prose(60, 0)
    jobs = [generate(system + prose(10, seed), 120, logprobs=0, echo=True) for seed in range(1, 5)]
    with worker(path, SMALL | options) as running:
        crowd = running.run_all(*jobs)
        assert sum(step.preemptions for step in running.steps) > 0
        assert crowd[1].usage.cached_tokens == 60
        first = running.run(generate(prose(100, 5), 30, logprobs=0, echo=True))
        turn = running.run(generate(prose(100, 5)[:-3] + prose(30, 6), 30, logprobs=0, echo=True))
        assert turn.usage.cached_tokens >= 92
        for outcome in [*crowd, first, turn]:
            assert_is_the_models_own(running, outcome)


def test_a_draft_model_leaves_the_output_right(tiny_model):
    with worker(tiny_model, draft_model=str(tiny_model)) as running:
        outcome = running.run(generate(prose(40, 0), 60, logprobs=0, echo=True))
        assert_is_the_models_own(running, outcome)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [({"vocab_size": 2000}, "vocabulary"), ({"kind": "recurrent"}, "attention")],
)
def test_an_unsuitable_draft_model_is_refused(tiny_model, tmp_path, fields, reason):
    draft = write_tiny_model(tmp_path / "draft.gguf", **fields)
    with worker(tiny_model, draft_model=str(draft)) as running:
        assert isinstance(running.loaded, LoadFailed)
        assert reason in running.loaded.reason


def test_each_adapter_changes_the_output_and_keeps_to_its_own_requests(tiny_model, tmp_path, plain):
    one, two = (str(write_lora(tmp_path / f"{seed}.gguf", seed=seed)) for seed in (1, 2))
    adapters = (Adapter("one", one), Adapter("two", two), Adapter("off", one, scale=0))
    jobs = [generate(prose(40, 0), adapter=name) for name in (None, "one", "two", "off")]
    with worker(tiny_model, adapters=adapters, engine=EngineOptions(adapter_slice=0)) as running:
        together = [each.text for each in running.run_all(*jobs)]
        assert together == [running.run(replace(job, cache_salt="alone")).text for job in jobs]
    base, first, second, off = together
    assert len({base, first, second}) == 3
    assert base == off == plain.run(jobs[0]).text
    with worker(tiny_model, adapters=(Adapter("one", one, fixed=True),)) as running:
        assert running.run(jobs[0]).text == first


def test_a_cached_prompt_is_scored_in_full(plain):
    job = generate(prose(300, 7), 0, logprobs=1, score_from=0)
    cold, warm = (plain.run(job).of(PromptLogprobs)[0].logprobs for _ in range(2))
    assert len(cold) == 299
    assert [each.chosen.logprob for each in warm] == pytest.approx(
        [each.chosen.logprob for each in cold], abs=0.01
    )


@pytest.mark.parametrize("logprobs", [None, 0])
def test_a_spent_thinking_budget_closes_the_reasoning(plain, logprobs):
    budget = Thinking(start="reasoning", closes=("</think>",), closing="</think>", budget=5)
    sampling = Sampling(temperature=0, logit_bias={ord("a"): 100})
    job = generate("<think>", 8, thinking=budget, sampling=sampling, logprobs=logprobs)
    assert plain.run(job).text == "aaaaa</think>aa"


def test_a_grammar_outranks_bans_and_may_name_special_tokens(plain):
    grammar = Grammar(f"start: <[{TOKEN_IDS['<tool_call>']}]> /[xy]{{3}}/", "grammar")
    sampling = Sampling(logit_bias={ord("x"): -100, ord("y"): -100})
    text = plain.run(generate("hi", grammar=grammar, sampling=sampling)).text
    assert re.fullmatch("<tool_call>[xy]{3}", text)


@pytest.mark.parametrize(
    ("job", "param"),
    [
        (generate(""), "prompt"),
        (generate("a" * 2048), "prompt"),
        (generate("a" * 5_000_000), "prompt"),
        (generate("a", sampling=Sampling(logit_bias={288: 1})), "logit_bias"),
        (generate("a", stopping=Stopping(token_ids=(-1,))), "stop_token_ids"),
        (generate("a", stopping=Stopping(shift_keep=2047)), "n_keep"),
        (generate("a", grammar=Grammar("start: missing", "grammar")), "grammar"),
        (
            generate("a", sampling=Sampling(dry_sequence_breakers=("é" * 21,))),
            "dry_sequence_breakers",
        ),
        (generate("a", adapter="none"), "model"),
        (Tokenize(Prompt([Text("a" * 5_000_000)])), "prompt"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_job_is_refused_by_name_and_the_next_one_runs(plain, job, param):
    (failure,) = plain.run(job)
    assert isinstance(failure, Failed)
    assert (failure.param, failure.kind != "worker") == (param, True)
    assert plain.run(generate("a", 3)).usage.generated_tokens == 3


def test_a_job_cancelled_during_preparation_ends_once(plain):
    job = generate("a", 2000, grammar=Grammar("start: /[a-z]*/", "grammar"))
    job_id = next(plain.ids)
    # In one write, or the reply could end before the cancels come.
    plain.send(Submit(job_id, job), Cancel(job_id), Cancel(job_id))
    (outcome,) = plain.wait(job_id)
    plain.run(replace(job, stopping=Stopping(max_tokens=1)))
    assert outcome[-1].cancelled
    assert len(outcome.of(type(outcome[-1]))) == 1


def test_a_profiled_job_reports_the_workers_resources(plain):
    resources = plain.run(generate("a", 50, profile=True))[-1].resources
    assert resources.cpu_seconds > 0
    assert resources.memory_peak >= max(resources.memory_before, resources.memory_after) > 0


def test_no_long_run_overflows_the_stack_of_a_regex_pre_tokenizer(tmp_path, monkeypatch):
    add = gguf.GGUFWriter.add_tokenizer_pre
    monkeypatch.setattr(gguf.GGUFWriter, "add_tokenizer_pre", lambda self, _: add(self, "tekken"))
    with worker(write_tiny_model(tmp_path / "model.gguf")) as running:
        for unit in ("a", " ", "\n/", "!\x1c"):
            text = "!" + unit * 50_000
            (tokenized,) = running.run(Tokenize(Prompt([Text(text)]))).of(Tokenized)
            assert bytes(tokenized.ids) == text.encode()
        literal = Grammar(f'start: "{"a" * 50_000}"', "grammar")
        assert running.run(generate("a", 5, grammar=literal)).text == "aaaaa"


def test_a_grammar_may_force_part_of_a_character(plain):
    text = plain.run(generate("a", grammar=Grammar("start: /🦩x[éè]/", "grammar"))).text
    assert re.fullmatch("🦩x[éè]", text)


def test_a_spent_thinking_budget_lets_a_character_end(plain):
    budget = Thinking(start="reasoning", closes=("</think>",), closing="</think>", budget=1)
    # The penalty makes the second byte follow the first.
    bias = dict(zip("é".encode(), (100, 70), strict=True))
    sampling = Sampling(temperature=0, logit_bias=bias, repeat_penalty=100)
    assert plain.run(generate("a", 3, thinking=budget, sampling=sampling)).text == "é</think>"


def test_an_embedding_model_refuses_an_adapter_that_it_would_never_apply(tmp_path):
    path = write_tiny_model(tmp_path / "model.gguf", "embedder")
    adapter = Adapter("one", str(write_lora(tmp_path / "lora.gguf")))
    with worker(path, {"task": "embed"}, adapters=(adapter,)) as running:
        assert "fixed = true" in running.loaded.reason


def test_a_vocabulary_that_llguidance_rejects_refuses_only_grammars(tmp_path, monkeypatch):
    add = gguf.GGUFWriter.add_token_list
    monkeypatch.setattr(
        gguf.GGUFWriter,
        "add_token_list",
        lambda self, tokens: add(self, [*tokens[:-1], "x" * 1100]),
    )
    with worker(write_tiny_model(tmp_path / "model.gguf")) as running:
        (refusal,) = running.run(generate("a", grammar=Grammar('start: "b"', "grammar"))).of(Failed)
        assert "cannot be held to a grammar" in str(refusal)
        assert running.run(generate("a", 3)).usage.generated_tokens == 3
