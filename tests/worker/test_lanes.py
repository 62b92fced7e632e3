"""Real encoders that run two passes at once."""

import random

import numpy as np
import pytest

from app.core.events import Ranks, Vectors
from app.core.jobs import Embed, Rerank, ShareCpu
from app.core.loading import LoadOptions, ModelFiles
from app.core.probing import Project
from app.engine.encoder import EncoderInput
from app.llama import dry_run, library
from app.llama.encoder import LlamaEncoder
from app.llama.lanes import lane_options
from app.llama.loaded_model import LoadedModel
from tests.fakes.tiny_models import write_tiny_model
from tests.worker.harness import worker

RANDOM = random.Random(0)
TEXTS = [" ".join(RANDOM.choices("abcdefgh", k=RANDOM.randint(1, 100))) for _ in range(40)]
SIZES = dict.fromkeys(
    ("context", "cache_tokens", "batch_size", "micro_batch_size", "max_outputs"), 256
)
KINDS = {
    "bert": {"task": "embed", **SIZES},
    "reranker": {"task": "rerank", "pooling": "rank", **SIZES},
    "embedder": {"task": "embed", **SIZES},
}


def results(running, kind, texts):
    if kind == "reranker":
        return running.run(Rerank(query="a b", documents=texts)).of(Ranks)[0].logits
    vectors = running.run(Embed(inputs=texts)).of(Vectors)[0].vectors
    return np.frombuffer(b"".join(vectors), "<f4").tolist()


@pytest.mark.parametrize("kind", ["bert", "reranker"])
def test_each_lane_gives_what_the_main_context_gives(tmp_path, kind):
    library.start()
    options = LoadOptions(**KINDS[kind], batch_threads=3)
    model = LoadedModel(str(write_tiny_model(tmp_path / "model.gguf", kind)), options)
    lanes = lane_options(model.context, options, adapters=())
    assert [lane.batch_threads for lane in lanes] == [1, 2]
    encoder, inputs = LlamaEncoder(model), [EncoderInput([5, 6, 7], 2), EncoderInput([8, 9], 1)]
    expected = np.array(encoder.encode(inputs))
    for lane in lanes:
        actual = np.array(encoder.on(model.sibling(lane)).encode(inputs))
        assert actual == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("kind", ["bert", "reranker"])
def test_a_burst_gives_what_each_input_gives_alone(tmp_path, kind):
    path = write_tiny_model(tmp_path / "model.gguf", kind)
    with worker(path, KINDS[kind] | {"batch_threads": 2}) as running:
        alone = [value for text in TEXTS for value in results(running, kind, [text])]
        for threads in (None, 1, 2):
            running.send(ShareCpu(threads))
            assert results(running, kind, TEXTS) == pytest.approx(alone, abs=0.02)


@pytest.mark.parametrize(("kind", "has_lanes"), [("bert", True), ("embedder", False)])
def test_lanes_are_projected_and_reported(tmp_path, kind, has_lanes):
    library.start()
    files = ModelFiles(str(write_tiny_model(tmp_path / "model.gguf", kind)))

    def compute_bytes(uses):
        return sum(use.bytes for use in uses if use.kind == "compute")

    def projected(threads):
        options = LoadOptions(**KINDS[kind], max_sequences=16, batch_threads=threads)
        return compute_bytes(dry_run.project(Project(files, options)))

    assert projected(2) == pytest.approx(projected(1) * (3 if has_lanes else 1), 0.1)
    with worker(files.model, KINDS[kind] | {"batch_threads": 2}) as running:
        assert compute_bytes(running.loaded.info.memory) == pytest.approx(projected(2), 0.1)


def test_last_token_pooling_gives_the_same_vector_over_several_passes(tmp_path):
    path, texts = write_tiny_model(tmp_path / "model.gguf", "embedder"), [*TEXTS[:8], "x" * 128]
    passes = dict.fromkeys(("batch_size", "micro_batch_size", "max_outputs"), 64)
    with worker(path, KINDS["embedder"]) as running:
        expected = results(running, "embedder", texts)
    with worker(path, KINDS["embedder"] | passes) as running:
        assert running.loaded.info.context == 256
        assert results(running, "embedder", texts) == pytest.approx(expected, abs=5e-3)
