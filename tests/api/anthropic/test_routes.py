from itertools import islice

import anthropic
import pytest

from tests.fakes.agent import CACHED_TOKENS, SKU, named_events, png_base64, serve_agent, write_agent

STOCK = {"name": "stock", "input_schema": SKU}
THINKING = {"type": "enabled", "budget_tokens": 1024}


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return tmp_path_factory.mktemp("messages") / "gate"


@pytest.fixture(scope="module")
def server(gate):
    slow = {"slow": write_agent(gate.with_name("slow.json"), load="gate", gate=str(gate))}
    settings = {"api_keys": ["secret"], "heartbeat": 1}
    with serve_agent(gate.parent, slow, key="secret", server=settings) as server:
        yield server


def body(content, **fields):
    return {
        "model": "agent",
        "max_tokens": 99,
        "messages": [{"role": "user", "content": content}],
        **fields,
    }


@pytest.fixture(params=["whole", "streamed"])
def ask(request, server):
    def streamed(**fields):
        with server.anthropic.messages.stream(**fields) as stream:
            return stream.get_final_message()

    send = streamed if request.param == "streamed" else server.anthropic.messages.create
    return lambda content, **fields: send(**body(content, **fields))


def test_text_and_usage(server, ask):
    message = ask("Hi", system="Be brief.")
    assert [block.text for block in message.content] == ["Hello there."]
    assert (message.model, message.stop_reason) == ("agent", "end_turn")
    usage = message.usage
    assert (usage.cache_read_input_tokens, usage.output_tokens) == (CACHED_TOKENS, 3)
    assert usage.input_tokens + CACHED_TOKENS == len(server.last_prompt())
    assert (usage.service_tier, message.content[0].citations) == ("standard", [])


def test_thinking_comes_before_the_text(server, ask):
    thinking, text = ask("Ponder", thinking=THINKING).content
    assert (thinking.thinking, text.text) == ("Two and two.", "Four.")
    assert thinking.signature
    assert server.last_job().thinking.budget == 1024


def test_tool_calls_make_a_round_trip(server, ask):
    first = ask("Check both", tools=[STOCK])
    text, *calls = first.content
    assert (text.text, first.stop_reason) == ("Looking.", "tool_use")
    assert [(call.name, call.input["sku"]) for call in calls] == [("stock", "A1"), ("stock", "B2")]
    assert calls[0].id != calls[1].id

    results = [{"type": "tool_result", "tool_use_id": c.id, "content": "7 left"} for c in calls]
    history = [
        {"role": "user", "content": "Check both"},
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": results},
    ]
    assert ask("", messages=history, tools=[STOCK]).content[0].text == "There are seven."
    assert '{"name": "stock", "arguments": {"sku": "B2"}}' in server.last_prompt()


def test_a_call_that_is_cut_off_still_has_an_object_as_input(ask):
    message = ask("Check A1", tools=[STOCK], max_tokens=10)
    assert (message.stop_reason, message.content[0].input) == ("max_tokens", {})


def test_a_last_assistant_turn_is_continued(server, ask):
    ask("", messages=[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "I say"}])
    assert server.last_prompt().endswith("I say")


def test_count_tokens_agrees_with_a_real_request(server):
    image = {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": png_base64()},
    }
    fields = body([image, {"type": "text", "text": "Hi"}], tools=[STOCK], system="Be brief.")
    usage = server.anthropic.messages.create(**fields).usage
    assert "[image]" in server.last_prompt()
    del fields["max_tokens"]
    counted = server.anthropic.messages.count_tokens(**fields)
    assert counted.input_tokens == usage.input_tokens + usage.cache_read_input_tokens


def test_the_order_of_events(server):
    reply = server.http.post(
        "/v1/messages?beta=true", json=body("Ponder", thinking=THINKING, stream=True, profile=True)
    )
    events = [event for event in named_events(reply.iter_lines()) if event["type"] != "ping"]
    assert [(e.get("delta", {}).get("type", e["type"]), e.get("index")) for e in events] == [
        ("message_start", None),
        ("content_block_start", 0),
        *[("thinking_delta", 0)] * 2,
        ("signature_delta", 0),
        ("content_block_stop", 0),
        ("content_block_start", 1),
        *[("text_delta", 1)] * 2,
        ("content_block_stop", 1),
        ("message_delta", None),
        ("message_stop", None),
    ]
    assert events[-2]["timings"]["predicted_n"] == events[-2]["profile"]["generated_tokens"] == 6


def test_a_long_load_is_filled_with_pings(server, gate):
    with server.http.stream(
        "POST", "/v1/messages", json=body("Hi", model="slow", stream=True)
    ) as reply:
        events = named_events(reply.iter_lines())
        assert list(islice(events, 2)) == [{"type": "ping"}] * 2
        gate.touch()
        rest = [event["type"] for event in events if event["type"] != "ping"]
    assert (rest[0], rest[-1]) == ("message_start", "message_stop")


def test_hosted_tools_are_skipped_with_a_warning(server):
    search = {"type": "web_search_20250305", "name": "web_search"}
    reply = server.http.post("/v1/messages", json=body("Hi", tools=[search, STOCK]))
    assert reply.headers["x-skipped-tools"] == "web_search_20250305"
    assert "stock" in server.last_prompt()
    assert "web_search" not in server.last_prompt()
    server.wait_for_log("Skipping tools.*web_search_20250305")


def test_a_failure_mid_reply_raises(ask):
    with pytest.raises(anthropic.APIStatusError, match="The step failed") as raised:
        ask("Break")
    assert raised.value.body["error"]["type"] == "api_error"
    assert raised.value.body["request_id"] == raised.value.response.headers["x-request-id"]


PDF = {
    "type": "document",
    "source": {"type": "base64", "media_type": "application/pdf", "data": ""},
}


@pytest.mark.parametrize(
    ("fields", "status", "kind", "words"),
    [
        (body("x" * 5000), 400, "invalid_request_error", "prompt is too long"),
        (body("Hi", model="absent"), 404, "not_found_error", "absent"),
        (body("Hi", messages=[]), 400, "invalid_request_error", "'messages'"),
        (body([PDF]), 400, "invalid_request_error", "'messages[0].content[0].source'"),
        (body([{"type": "text"}]), 400, "invalid_request_error", "'messages[0].content[0].text'"),
        (body("Hi", tools=[{"name": "a"}]), 400, "invalid_request_error", "tools[0].input_schema"),
        (body("Hi", container="c"), 400, "invalid_request_error", "'container' is not supported"),
        (body("Hi", n=2), 400, "invalid_request_error", "'n' is not supported"),
    ],
)
def test_refusals_use_anthropics_envelope(server, fields, status, kind, words):
    reply = server.http.post("/v1/messages", json=fields)
    assert (reply.status_code, reply.json()["type"]) == (status, "error")
    assert reply.json()["error"]["type"] == kind
    assert words in reply.json()["error"]["message"]


def test_a_wrong_key_uses_it_too(server):
    with pytest.raises(anthropic.AuthenticationError) as raised:
        server.anthropic.with_options(api_key="wrong").messages.create(**body("Hi"))
    assert raised.value.body["error"]["type"] == "authentication_error"
    assert raised.value.body["request_id"] == raised.value.response.headers["x-request-id"]
