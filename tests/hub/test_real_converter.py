"""llama.cpp's real converter, in the environment with the extra. Serving is done without it."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests import real_models
from tests.e2e.server import serve
from tests.e2e.test_reference import embed, post, prompt_logprobs
from tests.fakes.checkpoints import write_llama

pytestmark = pytest.mark.slow

MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
TEXTS = [
    "The capital of Colombia is Bogotá, and the capital of Norway is Oslo.",
    "def add(a, b):\n    return a + b",
    "사과와 소금을 샀다. 東京は大きい。",
    "Это ПРОСТОЙ тест. यह एक किताब है।",
]


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


def reference(task, source):
    script = Path(__file__).with_name("transformers_reference.py")
    command = [real_models.CONVERT_PYTHON, "-P", script, task, source, *TEXTS]
    return json.loads(subprocess.check_output(command))


def served(source, cache):
    real_models.convert(source, cache)
    return serve({"model": source}, hub={"cache_dir": cache, "offline": True})


def test_granite_agrees_with_transformers(cache):
    expected = reference("generate", real_models.GRANITE)
    with served(real_models.GRANITE, cache) as server:
        for text, case in zip(TEXTS, expected, strict=True):
            assert post(server, "/tokenize", model="model", prompt=text)["tokens"] == case["ids"]
            error = np.abs(prompt_logprobs(server, "model", text) - case["values"]).mean()
            print(f"mean log-probability error: {error:.3f}")
            assert error < 0.15


def test_multilingual_minilm_agrees_with_transformers(cache):
    expected = reference("embed", MULTILINGUAL)
    with served(MULTILINGUAL, cache) as server:
        for text, vector, case in zip(TEXTS, embed(server, "model", TEXTS), expected, strict=True):
            assert post(server, "/tokenize", model="model", prompt=text)["tokens"] == case["ids"]
            print(f"cosine: {np.dot(vector, case['values']):.6f}")
            assert np.dot(vector, case["values"]) > 0.995


def test_mpnet_is_refused_because_llama_cpp_cannot_run_it(cache):
    with pytest.raises(RuntimeError, match="cannot run its architecture, MPNetForMaskedLM"):
        real_models.convert("sentence-transformers/all-mpnet-base-v2", cache)


def test_a_repositorys_code_is_not_run_where_the_converter_would_trust_it(cache, tmp_path):
    folder = write_llama(tmp_path / "m", architectures=["DreamModel"], model_type="dream")
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    code = {"tokenizer_class": "Custom", "auto_map": {"AutoTokenizer": ["custom.Custom", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(code))
    with pytest.raises(RuntimeError, match="does not know its tokenizer"):
        real_models.convert(str(folder), cache)
    assert not (tmp_path / "ran").exists()
