"""Drafts on real memory of each kind, forced on whether or not they would pay."""

import pytest

from app.core.loading import LoadOptions
from app.core.sampling import Sampling
from app.engine.speculation.draft_model import ModelDrafter
from app.llama import library
from app.llama.loaded_model import LoadedModel
from app.llama.runner import LlamaRunner
from tests.engine.rig import Rig, job
from tests.fakes.tiny_models import write_tiny_model

PROMPT = [*b"abaabaaab" * 4]
OPTIONS = LoadOptions(max_sequences=8)


class Stub:
    """All that a draft model reads of a sequence."""

    def __init__(self, tokens):
        self.namespace, self.tokens = "", tokens


@pytest.fixture
def load(tmp_path):
    library.start()
    models = []

    def load(kind, options=OPTIONS):
        path = write_tiny_model(tmp_path / f"{len(models)}.gguf", kind)
        models.append(LoadedModel(str(path), options))
        return LlamaRunner(models[-1]), models[-1].vocabulary

    yield load
    for model in models:
        model.close()


def assert_agrees_with_one_reading(rig, job_id):
    reply = [each.chosen for each in rig.logprobs(job_id)]
    scoring = job(0, logprobs=0, score_from=len(PROMPT), cache_salt="apart")
    scores = rig.logprobs(rig.run(PROMPT + [each.id for each in reply], scoring))
    assert [each.logprob for each in reply] == pytest.approx(
        [each.chosen.logprob for each in scores], abs=0.1
    )


@pytest.mark.parametrize("kind", ["plain", "sliding_window", "recurrent", "hybrid"])
def test_accepted_and_rejected_drafts_leave_the_memory_right(load, kind):
    rig = Rig(*load(kind), drafts=True)
    # With two letters to choose from, the prompt predicts the reply often but not always.
    sampling = Sampling(seed=1, logit_bias={ord("a"): 100, ord("b"): 96}, temperature=3)
    ids = [rig.submit(PROMPT, job(count, sampling=sampling, logprobs=0)) for count in (150, 40)]
    rig.drain()
    for job_id in ids:
        usage = rig.end(job_id).usage
        assert 0 < usage.accepted_draft_tokens < usage.drafted_tokens
        assert_agrees_with_one_reading(rig, job_id)


def test_a_draft_model_equal_to_the_model_is_nearly_always_right(load):
    rig = Rig(*load("plain"), drafts=True, draft_runner=load("plain")[0])
    job_id = rig.run(PROMPT, job(100, logprobs=0))
    assert rig.end(job_id).usage.accepted_draft_tokens > 60
    assert_agrees_with_one_reading(rig, job_id)


def test_a_sliding_window_draft_model_never_has_to_start_again(load):
    options = LoadOptions(max_sequences=4, micro_batch_size=32, max_outputs=32)
    runner, vocabulary = load("sliding_window", options.for_draft())
    launch, starts = runner.launch, []
    runner.launch = lambda entries: starts.append(entries[0].position) or launch(entries)
    draft, sequence = ModelDrafter(runner, vocabulary.size), Stub(list(PROMPT))
    for step in range(300):
        guesses = draft.draft(sequence, 6)
        sequence.tokens += [*guesses[: step % 3], step % 200]
    assert starts.count(0) == 1
