import shutil
from itertools import pairwise

import gguf
import pytest

from app.bench.random_model import FIRST_WORD, SHAPES, write_random_model
from app.bench.texts import Texts
from app.core.errors import ConfigError
from tests.e2e.server import serve

SMALL = SHAPES["small"]


def test_the_seed_decides_the_weights(tmp_path):
    first, again, other = (
        write_random_model(tmp_path / "m.gguf", SMALL, seed).read_bytes() for seed in (0, 0, 1)
    )
    assert first == again != other


def test_weights_are_centred_and_keep_their_input_s_scale(tmp_path):
    reader = gguf.GGUFReader(write_random_model(tmp_path / "m.gguf", SMALL))
    matrices = [tensor for tensor in reader.tensors if "ffn_down" in tensor.name]
    assert {tensor.tensor_type.name for tensor in matrices} == {"Q4_K", "Q6_K"}
    for tensor in matrices:
        weights = gguf.dequantize(tensor.data, tensor.tensor_type) * SMALL.feed_forward**0.5
        assert (weights.mean(), weights.std()) == pytest.approx((0, 1), abs=0.05)


def test_a_full_disk_is_named_before_anything_is_written(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=10**9)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(ConfigError, match=r"needs 4,9\d\d MB .* set TMPDIR"):
        write_random_model(tmp_path / "m.gguf", SHAPES["8b"])
    assert not list(tmp_path.iterdir())


def test_it_stands_in_for_a_trained_model_in_a_race(tmp_path):
    """Prompts have their sizes, and replies neither end nor loop, which would favour drafts."""
    table = {"source": write_random_model(tmp_path / "m.gguf", SMALL), "context": 2048}
    with serve({"chat": table | {"cache_tokens": 2048}}) as server:

        def tokens(text):
            return server.http.post("/tokenize", json={"prompt": text}).json()["tokens"]

        assert len(tokens(Texts("size").document(1000))) == pytest.approx(1000, rel=0.15)
        body = {"prompt": Texts("reply").essay_request(), "max_tokens": 128, "temperature": 0}
        reply = tokens(server.http.post("/v1/completions", json=body).json()["choices"][0]["text"])
    assert len(reply) == 128 and min(reply) >= FIRST_WORD
    assert len(set(pairwise(reply))) > 100
