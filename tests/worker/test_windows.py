"""Prefix reuse when the sliding-window layers have a cache the size of their windows."""

import pytest

from app.core.loading import SpillStore
from tests.fakes.tiny_models import write_tiny_model
from tests.worker.harness import assert_is_the_models_own, generate, worker
from tests.worker.test_generation import prose

# Four windows of 16 and a micro-batch of 192 are exactly the 256 cells that llama.cpp allocates.
OPTIONS = {"max_sequences": 4, "micro_batch_size": 192, "context": 4096, "cache_tokens": 4096}


@pytest.fixture
def running(tmp_path):
    path = write_tiny_model(tmp_path / "model.gguf", "sliding_window", context=4096)
    with worker(path, OPTIONS) as running:
        yield running


def test_each_turn_of_a_long_conversation_resumes_from_the_last(running):
    text = prose(1500, 0)
    running.run(generate(text, 300))
    for turn in (1, 2, 3):
        known, text = len(text), text + prose(400, turn)
        outcome = running.run(generate(text, 300, logprobs=0, echo=True))
        assert outcome.usage.cached_tokens >= known - 8
    assert_is_the_models_own(running, outcome)


def test_conversations_share_a_long_system_prompt(running):
    system = prose(1000, 0)
    outcomes = [
        running.run(generate(system + "\n" + str(seed) + prose(600, seed), logprobs=0, echo=True))
        for seed in (1, 2, 3)
    ]
    # The second finds where they part, and leaves a checkpoint there.
    assert outcomes[2].usage.cached_tokens >= 1000
    assert_is_the_models_own(running, outcomes[2])


@pytest.mark.parametrize("kind", ["sliding_window", "hybrid"])
def test_more_agents_than_there_are_slots_for_resume_from_the_disk(tmp_path, kind):
    path = write_tiny_model(tmp_path / "model.gguf", kind, context=4096)
    texts = [str(agent) + prose(500, agent) for agent in range(4)]
    with worker(path, OPTIONS, spill=SpillStore(str(tmp_path), 2**26)) as running:
        for turn in range(3):
            for agent, text in enumerate(texts):
                texts[agent] += prose(200, 10 * turn + agent)
                outcome = running.run(generate(texts[agent], 40, logprobs=0, echo=True))
                assert outcome.usage.cached_tokens >= (len(text) - 8 if turn else 0)
        assert_is_the_models_own(running, outcome)
