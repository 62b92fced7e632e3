import pytest

from tests.fakes.agent import TEMPLATE, serve_agent

CLOSED = "<think></think>"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("defaults")
    model = {"source": folder / "agent.json", "chat_template": "[{{ mood }}]" + TEMPLATE}
    variables = {"enable_thinking": False, "mood": "calm"}
    others = {
        "off": {**model, "defaults": {"chat_template_kwargs": variables}},
        "none": {**model, "defaults": {"thinking_budget": 0}},
        "brief": {**model, "defaults": {"thinking_budget": 9}},
    }
    with serve_agent(folder, others) as server:
        yield server


def chat(server, model, **fields):
    body = {"model": model, "messages": [{"role": "user", "content": "Hi"}], **fields}
    server.http.post("/v1/chat/completions", json=body).raise_for_status()
    return server.last_prompt()


@pytest.mark.parametrize("model", ["off", "none"])
@pytest.mark.parametrize(
    "on",
    [
        {"enable_thinking": True},
        {"reasoning_effort": "high"},
        {"thinking_budget": 5},
        {"chat_template_kwargs": {"thinking": True}},
    ],
)
def test_reasoning_is_off_until_a_request_asks_for_it(server, model, on):
    assert chat(server, model).endswith(CLOSED)
    assert not chat(server, model, **on).endswith(CLOSED)


def test_a_requests_variables_override_the_models(server):
    assert chat(server, "off").startswith("[calm]")
    prompt = chat(server, "off", chat_template_kwargs={"mood": "wild"})
    assert (prompt[:6], prompt.endswith(CLOSED)) == ("[wild]", True)


@pytest.mark.parametrize(
    ("fields", "budget"),
    [
        ({}, 9),
        ({"enable_thinking": True}, 9),
        ({"thinking_budget": 20}, 20),
        ({"reasoning_effort": "low"}, 1024),
    ],
)
def test_the_default_budget(server, fields, budget):
    chat(server, "brief", **fields)
    assert server.last_job().thinking.budget == budget
