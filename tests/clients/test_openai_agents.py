"""The OpenAI Agents SDK on a trained model. It can send traces home, so it runs isolated."""

import pytest

from tests.agents.namespace import answer, call_isolated, output_of
from tests.clients.conftest import BIN, snippet
from tests.clients.test_clients import assert_prints
from tests.e2e.server import serve

pytestmark = pytest.mark.slow


def run_example(task):
    with serve({"chat": task["model"]}) as server:
        code = snippet("OpenAI Agents SDK", server)
        output = output_of([BIN / "python", "-c", code], {"HOME": task["home"]}, task["home"])
        return {"output": output, "log": server.log}


def test_an_agent_calls_a_tool_and_gives_a_typed_answer(tmp_path):
    from tests import real_models

    report = call_isolated(__name__, model=real_models.tool_model().model, home=str(tmp_path))
    # Only the tool knows these. A model that is not shown the schema repeats its call instead.
    weather = "city='Oslo' temperature_c=17 conditions='.*[Cc]loudy.*'"
    apis = ("OpenAIResponsesModel", "OpenAIChatCompletionsModel")
    assert_prints(report["output"], dict.fromkeys(apis, weather))
    for route in ("/v1/responses", "/v1/chat/completions"):
        assert report["log"].count(f"path={route} status=200") == 2


if __name__ == "__main__":
    answer(run_example)
