"""llm-comply's tests of the Responses and Anthropic APIs. It connects only to `--base-url`."""

import json
import sys

import pytest

from tests import real_models
from tests.e2e.server import PATIENCE, serve, serve_scripted
from tests.fakes.agent import call, write_agent
from tests.fakes.pool import Reply

pytestmark = pytest.mark.slow

# It wants a request that names no model to be refused. Here the default model answers.
NO_MODEL = {"error-handling": ["HTTP 200 (expected [400, 422])"]}


@pytest.fixture
def comply(run):
    def comply(server, api, model):
        """Gives the tests that passed, and the errors of the others."""
        options = {"base-url": f"{server.url}/v1", "api-key": "none", "timeout": PATIENCE}
        options |= {"format": api, "model": model}
        arguments = [f"--{name}={value}" for name, value in options.items()]
        output = run(sys.executable, "-m", "llm_comply.cli", "--json", *arguments, statuses=(0, 1))
        results = json.loads(output)["results"]
        others = {each["id"]: each["errors"] for each in results if each["status"] != "passed"}
        return len(results) - len(others), others

    return comply


def test_a_trained_model_that_neither_sees_nor_reasons(comply):
    chat = {"source": real_models.chat_model().model, "defaults": {"temperature": 0}}
    with serve({"chat": chat}) as server:
        passed, others = comply(server, "open-responses", "chat")
        assert (passed, set(others)) == (10, {"image-input", "reasoning-summary", *NO_MODEL})
        passed, others = comply(server, "anthropic", "chat")
        assert (passed, set(others)) == (7, {"anth-image-input", "anth-thinking-display"})


def test_a_scripted_model_that_does_both(comply, tmp_path):
    replies = [
        Reply(when="15 * 37", pieces=["<think>", "450 and 105.", "</think>", "555"]),
        Reply(when="weather", pieces=call("get_weather", location="San Francisco")),
        Reply(),
    ]
    # It skips its tests of reasoning unless it knows the model's name.
    names = ["deepseek-r1", "claude-4"]
    model = {"source": write_agent(tmp_path / "model.json", replies=replies), "aliases": names}
    thinker = write_agent(tmp_path / "thinker.json", replies=[Reply(pieces=replies[0].pieces)])
    with serve_scripted({"scripted": model, "thinker": thinker}) as server:
        assert comply(server, "open-responses", names[0]) == (12, NO_MODEL)
        assert comply(server, "anthropic", names[1]) == (9, {})
        # It knows the events of raw reasoning only by the names that Open Responses gives them.
        errors = comply(server, "open-responses", "thinker")[1]["streaming-response"]
        unknown = "unknown SSE event type: response.reasoning_text"
        assert errors == [f"{unknown}.delta", f"{unknown}.done"]
