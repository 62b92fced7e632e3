"""Models and servers that the whole suite shares. A test must leave a shared server as it was."""

import faulthandler
import gc
import os
import signal
import sys
from tempfile import TemporaryDirectory

import pytest
from fastapi import FastAPI

from tests.api.conformance import Judge
from tests.e2e import recorder
from tests.e2e.forked import Fork
from tests.e2e.server import serve
from tests.memos import remember_reply_schemas, remember_templates
from tests.noon import stop_the_clock

# Each covers a test with its fixtures, which may download models or, if it is slow, compile.
TIME_LIMIT = 15 * 60
SLOW_TIME_LIMIT = 4 * 3600
STDERR = pytest.StashKey[int]()
# The long files that would otherwise come last, and leave the other processes idle at the end.
FIRST = ("tests/reuse/", "tests/selftest/", "tests/upgrade/", "tests/worker/test_generation.py")


def pytest_configure(config):
    # A shell's background job ignores SIGINT, and a child inherits that unless it is handled.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # During a test, the descriptor itself is captured.
    config.stash[STDERR] = os.dup(2)
    stop_the_clock()
    remember_reply_schemas()
    remember_templates()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the tests' bytecode, and spares the collector from scanning all that they import."""
    gc.disable()
    try:
        with pytest.MonkeyPatch.context() as patch:
            # Under PYTHONDONTWRITEBYTECODE, each run and each scripted worker would compile anew.
            patch.setattr(sys, "dont_write_bytecode", False)
            return (yield)
    finally:
        gc.collect()
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.nodeid.startswith(FIRST))


def pytest_runtest_setup(item):
    Fork.is_allowed = not any(map(item.get_closest_marker, ("slow", "unforked")))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Fails a test at its time limit, and ends the process if even that does not stop it.

    The alarm repeats, because cleaning up may wait for the same thing that the test did.
    """
    limit = SLOW_TIME_LIMIT if item.get_closest_marker("slow") else TIME_LIMIT
    signal.signal(signal.SIGALRM, lambda *_: pytest.fail(f"The test ran for over {limit} s."))
    signal.setitimer(signal.ITIMER_REAL, limit, limit / 10)
    faulthandler.dump_traceback_later(2 * limit, exit=True, file=item.config.stash[STDERR])
    try:
        return (yield)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        faulthandler.cancel_dump_traceback_later()


@pytest.fixture(scope="session", autouse=True)
def judge(tmp_path_factory):
    """Records the replies of every app, whether it is in this process or is started by `launch`."""
    path = tmp_path_factory.mktemp("replies") / "replies.jsonl"
    path.touch()
    with pytest.MonkeyPatch.context() as patch, path.open("rb") as file:
        patch.setenv(recorder.VARIABLE, str(path))
        patch.setattr(FastAPI, "__call__", recorder.recording_call)
        yield Judge(file)


@pytest.fixture(scope="session", autouse=True)
def state_of_shared_servers(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(autouse=True)
def state_of_this_test():
    """The developer's keys must not reach a test's server, and nor must another test's."""
    with (
        TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("XDG_STATE_HOME", folder)
        yield


@pytest.fixture
def hf_cache(tmp_path, monkeypatch):
    """The place of Hugging Face's own cache, which does not exist yet."""
    monkeypatch.setenv("HF_HUB_CACHE", str(cache := tmp_path / "huggingface" / "hub"))
    return cache


@pytest.fixture(autouse=True)
def replies_follow_their_schemas(judge):
    yield
    if faults := judge.new_faults():
        pytest.fail("\n".join(["A reply broke its API's schema:", *faults]), pytrace=False)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.fakes.tiny_models import write_tiny_model

    return write_tiny_model(tmp_path_factory.mktemp("tiny") / "tiny.gguf")


@pytest.fixture(scope="session")
def tiny_server(tiny_model):
    """Random weights, loaded on first use: `chat` (the default), `embed` and `rerank`."""
    from tests.fakes.tiny_models import write_tiny_model

    models = {
        "chat": tiny_model,
        "embed": write_tiny_model(tiny_model.with_name("embed.gguf"), "bert"),
        "rerank": write_tiny_model(tiny_model.with_name("rerank.gguf"), "reranker"),
    }
    with serve(models) as server:
        yield server


@pytest.fixture(scope="session")
def real_server():
    """Trained weights, loaded on first use: `chat` (the default), `embed` and `rerank`."""
    from tests import real_models

    models = {
        "chat": real_models.chat_model().model,
        "embed": real_models.embedding_model().model,
        "rerank": real_models.rerank_model().model,
    }
    with serve(models) as server:
        yield server
