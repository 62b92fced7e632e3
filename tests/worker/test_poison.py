"""A model in which one token gives NaN, on llama.cpp, where masked cells spread it."""

import gguf
import numpy as np
import pytest

from app.bench.random_model import SHAPES, write_random_model
from app.core.events import Failed, Vectors
from app.core.jobs import Embed
from app.core.sampling import Sampling
from tests.engine.rig import job
from tests.fakes.head_models import write_head_model
from tests.fakes.tiny_models import poison, write_tiny_model
from tests.llama.heads import head_rig
from tests.worker.harness import assert_is_the_models_own, generate, worker
from tests.worker.test_lanes import SIZES

POISON = ord("~")
WITHOUT = Sampling(temperature=0, logit_bias={POISON: -100})


@pytest.mark.parametrize("kind", ["plain", "sliding_window", "hybrid"])
def test_only_the_request_with_that_token_fails(tmp_path, kind):
    path = poison(write_tiny_model(tmp_path / "model.gguf", kind), POISON)
    with worker(path, {"flash_attention": False}) as running:
        sound = generate("Once upon", 40, sampling=WITHOUT, tenant="other", cache_salt="other")
        beside, failed = running.run_all(sound, generate("a" * 300 + "~ and more"))
        assert isinstance(failed[-1], Failed) and "not numbers" in failed[-1].message
        after = running.run(sound)
        assert beside.text == after.text and after.usage.generated_tokens == 40
        scored = running.run(generate("Twice", sampling=WITHOUT, logprobs=0, echo=True))
        assert_is_the_models_own(running, scored, greedy=False)


@pytest.mark.parametrize("kind", ["embedder", "bert"])
def test_only_the_input_with_that_token_gets_no_vector(tmp_path, kind):
    path = poison(write_tiny_model(tmp_path / "model.gguf", kind), POISON)
    with worker(path, {"task": "embed", "flash_attention": False, **SIZES}) as running:

        def embed(*inputs):
            vectors = running.run(Embed(inputs=list(inputs))).of(Vectors)[0].vectors
            return [np.frombuffer(each, "<f4") for each in vectors]

        (before,) = embed([40, 41, 42])
        beside, poisoned = embed([40, 41, 42], [50] * 20 + [POISON, 50])
        (after,) = embed([40, 41, 42])
    assert np.isnan(poisoned).all()
    assert np.abs([beside - before, after - before]).max() < 1e-3


def test_a_head_that_computes_a_nan_drafts_again_for_other_requests(tmp_path):
    model = write_head_model(tmp_path / "model.gguf", "glm4moe", holds=("model",), mixing=0.3)
    side = write_head_model(tmp_path / "head.gguf", "glm4moe", holds=("head",), mixing=0.3)
    with head_rig(model, side_file=poison(side, POISON)) as (rig, _):
        first = rig.run([*b"a" * 100, POISON, *b"b" * 100], job(10, sampling=WITHOUT))
        later = rig.run([*b"Once upon"], job(20, sampling=WITHOUT))
    assert rig.end(first).usage.generated_tokens == 10
    assert rig.end(later).usage.accepted_draft_tokens > 5


def test_a_nan_that_quantised_kernels_turn_into_zeros_still_fails_its_request(tmp_path):
    path = write_random_model(tmp_path / "model.gguf", SHAPES["small"])
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path, "r+").tensors}
    # A block of Q4_K starts with its scale.
    tensors["token_embd.weight"].data[POISON, :2] = np.array([np.nan], np.float16).view(np.uint8)
    with worker(path, {}) as running:
        sound = generate("Once upon", 8, sampling=WITHOUT)
        beside, failed = running.run_all(sound, generate("Then ~"))
        assert isinstance(failed[-1], Failed) and "not numbers" in failed[-1].message
        assert beside.usage.generated_tokens == running.run(sound).usage.generated_tokens == 8
