import os

import pytest

from tests import real_models
from tests.e2e.server import serve

THREADS = len(os.sched_getaffinity(0))
CONTEXT = 8192
FILES = {"granite": real_models.tool_model, "smollm3": real_models.reasoning_model}


def serve_trained(name, **settings):
    settings |= {"context": CONTEXT, "threads": THREADS, "batch_threads": THREADS}
    return serve({name: {"source": FILES[name]().model, **settings}})


@pytest.fixture(scope="module")
def reasoner():
    with serve_trained("smollm3") as server:
        yield server
