import json
import re

import pytest

from tests.clients.conftest import HERE, MODEL, snippet
from tests.fakes.agent import serve_agent, write_agent

pytestmark = pytest.mark.slow

ANSWER = r".*\bParis\b.*"
# So small a model may pick either; the shape is what is under test.
PARSED = "city='(Paris|Rome)'"
ARGUMENTS = r"\{'city': '(Paris|Rome)'\}"

PRINTS = {
    "OpenAI for Python": {
        "stream": ANSWER,
        "parse": PARSED,
        "tool": PARSED,
        "response": ANSWER,
        "follow-up": PARSED,
    },
    "Anthropic": {"stream": ANSWER, "tool": f"tool_use {ARGUMENTS}", "tokens": "37"},
    "LangChain": {
        "stream": ANSWER,
        "structured": PARSED,
        "tool": ARGUMENTS,
        "embeddings": r"\[384, 384\]",
    },
    "Pydantic AI": {"OpenAIResponsesModel": PARSED, "OpenAIChatModel": PARSED},
    "LiteLLM": {"stream": ANSWER, "overflow": "recognised"},
}


def assert_prints(output, expected):
    for label, pattern in expected.items():
        assert re.search(f"^{label}: {pattern}$", output, re.MULTILINE), output


@pytest.mark.parametrize("client", PRINTS)
def test_python_library(run, real_server, client):
    assert_prints(run("python", "-c", snippet(client, real_server)), PRINTS[client])


@pytest.mark.parametrize("summary", ["none", "auto"])
def test_openai_for_node_survives_heartbeats_inside_an_item(run, tmp_path, summary):
    slow = {"slow": write_agent(tmp_path / "slow.json", step_seconds=0.4)}
    with serve_agent(tmp_path, slow, server={"heartbeat": 0.2}) as server:
        code = f"""
            import OpenAI from "openai";
            const client = new OpenAI({{ baseURL: "{server.url}/v1", apiKey: "none" }});
            const reasoning = {{ summary: "{summary}" }};
            const stream = client.responses.stream({{ model: "slow", input: "Ponder", reasoning }});
            stream.on("response.output_text.delta", (event) => console.log(event.snapshot));
            await stream.finalResponse();
        """
        output = run("node", "--input-type=module", "-e", code, cwd=HERE / "node")
    assert output.splitlines() == ["Four", "Four."]


def test_openai_for_node(run, real_server):
    output = run(
        "node",
        "--input-type=module",
        "-e",
        snippet("OpenAI for Node", real_server),
        cwd=HERE / "node",
    )
    assert_prints(
        output, {"stream": ANSWER, "response": ANSWER, "embedding": "384 numbers, norm 1.000"}
    )


def test_guidellm(run, real_server, original_model, tmp_path):
    run("sh", "-c", snippet("guidellm", real_server).replace(MODEL, original_model), cwd=tmp_path)
    (benchmark,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert not requests["errored"]
    assert [request["output_tokens"] for request in requests["successful"]] == [16] * 6
