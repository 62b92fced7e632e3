"""An upgrade keeps the models and the prefixes that an earlier Corral stored."""

import subprocess
import tarfile

import pytest

from tests.e2e.server import CORRAL, ROOT, clean_environment
from tests.fakes.hub import mock_hub
from tests.upgrade import write_spills
from tests.upgrade.write_archive import ARCHIVE, MODELS, complete, serve_from


@pytest.fixture
def stored(tmp_path):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def model_files(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*.gguf")}


def first_logprobs(reply):
    return sorted(reply["choices"][0]["logprobs"]["top_logprobs"][0].values())


def test_its_models_are_listed_as_ready(stored):
    environment = clean_environment({"CORRAL_HUB__CACHE_DIR": str(stored / "cache")})
    listing = subprocess.check_output([*CORRAL, "list"], cwd=ROOT, env=environment, text=True)
    ready = [line.partition(":")[0].strip() for line in listing.splitlines() if " ready " in line]
    assert ready == ["corral/converted", "corral/downloaded"]


def test_its_models_are_served_and_its_prefixes_restored(stored):
    before = model_files(stored)
    with mock_hub() as remote, serve_from(stored, remote.url) as server:
        for name in MODELS:
            restored = complete(server, name)
            usage = restored["usage"]
            cached = usage["prompt_tokens_details"]["cached_tokens"]
            assert cached == usage["prompt_tokens"] - 1, "If llama.cpp changed, see write_archive."
            computed = complete(server, name, cache_salt="other")
            assert computed["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
            assert first_logprobs(restored) == pytest.approx(first_logprobs(computed), abs=0.1)
        assert remote.requests == 0
    assert len(before) == len(MODELS)
    assert model_files(stored) == before


def test_prefixes_of_window_models_are_computed_again_and_others_are_restored(tmp_path):
    """The release that wrote them could compute a prompt with part of its window missing."""
    with tarfile.open(write_spills.ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    assert len(list(tmp_path.rglob("*.kv"))) >= len(write_spills.KINDS)
    for rewritten in (False, True):
        with write_spills.serve_from(tmp_path) as server:
            for kind in write_spills.KINDS:
                restored = complete(server, kind, prompt=write_spills.NEXT_TURN)
                cached = restored["usage"]["prompt_tokens_details"]["cached_tokens"]
                assert bool(cached) == (rewritten or kind != "sliding_window"), kind
                computed = complete(
                    server, kind, prompt=write_spills.NEXT_TURN, cache_salt=str(rewritten)
                )
                assert first_logprobs(restored) == pytest.approx(first_logprobs(computed), abs=0.02)


def test_a_named_keys_prefixes_pass_to_its_secret_and_not_to_its_successor(tmp_path):
    with tarfile.open(write_spills.ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    old, new = write_spills.KEYS["named"], "sk-another-secret"

    def cached(server, key):
        server.http.headers["authorization"] = f"Bearer {key}"
        return complete(server, "plain")["usage"]["prompt_tokens_details"]["cached_tokens"]

    with write_spills.with_keys(tmp_path, old, ann=old) as server:
        assert cached(server, write_spills.KEYS["admin"]) > 100
    with write_spills.with_keys(tmp_path, old, ann=new, renamed=old) as server:
        assert cached(server, new) == 0
        assert cached(server, old) > 100
