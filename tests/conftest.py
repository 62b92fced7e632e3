"""Models and servers that the whole suite shares. A test must leave a shared server as it was."""

import pytest

from tests.e2e.server import serve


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
