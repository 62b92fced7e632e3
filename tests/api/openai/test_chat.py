import base64
import io
import json

import openai
import pytest
from PIL import Image as Picture

from app.api.openai.chat import ChatCompletionBody
from app.core.prompt import Image
from app.core.requests import Message
from tests.api.wire import CHAT, chunks, deltas, post, refusal, user

SKU = {"type": "object", "properties": {"sku": {"type": "string"}}, "required": ["sku"]}
TOOL = {"type": "function", "function": {"name": "stock", "parameters": SKU}}


def create(server, text, model="chat", **options):
    return server.openai.chat.completions.create(model=model, messages=user(text), **options)


def rendered(server, messages, **body):
    return post(server, "/apply-template", messages=messages, **body)["prompt"]


def test_a_whole_reply(scripted):
    reply = create(scripted, "Hi", model="gpt-4o")
    [choice] = reply.choices
    assert (choice.message.content, choice.finish_reason) == ("Hello there.", "stop")
    assert (reply.model, choice.logprobs, choice.message.tool_calls) == ("chat", None, None)
    assert reply.usage.prompt_tokens == len(rendered(scripted, user("Hi")))
    assert reply.usage.total_tokens == reply.usage.prompt_tokens + 3
    assert reply.usage.prompt_tokens_details.cached_tokens == 2


def test_usage_comes_alone_in_the_last_chunk_when_asked_for(scripted):
    *content, last = create(scripted, "Hi", stream=True, stream_options={"include_usage": True})
    assert last.choices == []
    assert last.usage == create(scripted, "Hi").usage
    assert all(chunk.to_dict()["usage"] is None and chunk.choices for chunk in content)
    assert content[-1].choices[0].finish_reason == "stop"
    assert {chunk.id for chunk in content} == {last.id}
    assert last.timings["predicted_n"] == 3


def test_a_stream_has_no_usage_unless_asked(scripted):
    events = chunks(scripted, CHAT, messages=user("Hi"))
    assert all(event["choices"] and "usage" not in event for event in events)
    assert ["timings" in event for event in events] == [False] * 4 + [True]


def test_running_usage(scripted):
    options = {"include_usage": True, "continuous_usage_stats": True}
    events = chunks(scripted, CHAT, messages=user("Hi"), stream_options=options)
    assert [event["usage"]["completion_tokens"] for event in events] == [0, 1, 2, 3, 3, 3]


def test_each_choice_has_its_role_once_and_first_appears_in_order(scripted):
    events = chunks(scripted, CHAT, messages=user("Hi"), n=3)
    assert [event["choices"][0]["index"] for event in events[:3]] == [0, 1, 2]
    for index in range(3):
        assert [delta.get("role") for delta in deltas(events, index)] == ["assistant"] + [None] * 4
    assert [event["choices"][0]["finish_reason"] for event in events].count("stop") == 3


def test_chunks_wait_for_enough_tokens(scripted):
    events = chunks(scripted, CHAT, messages=user("Forever"), max_tokens=7, min_chunk_tokens=3)
    assert [delta.get("content") for delta in deltas(events)] == [
        "",
        "lalala",
        "lalala",
        "la",
        None,
    ]


def test_an_overlong_prompt_is_refused_before_the_stream_opens(scripted):
    with pytest.raises(openai.BadRequestError) as refused:
        create(scripted, "x" * 9000, stream=True)
    assert refused.value.code == "context_length_exceeded"


def test_a_later_failure_is_a_data_event(scripted):
    *content, last = chunks(scripted, CHAT, messages=user("Fail"))
    assert "".join(delta["content"] for delta in deltas(content)) == "Hello there."
    assert last["error"]["code"] == "worker_failed"
    with pytest.raises(openai.APIError, match="The step failed"):
        list(create(scripted, "Fail", stream=True))
    assert refusal(scripted, CHAT, 500, messages=user("Fail"))["type"] == "server_error"


def test_reasoning_is_split_out_under_both_names(scripted):
    reply = create(scripted, "Think")
    message = reply.choices[0].message
    assert message.reasoning_content == message.reasoning == "Let me see."
    assert message.content == "It is 4."
    assert reply.usage.completion_tokens_details.reasoning_tokens == 4
    streamed = deltas(chunks(scripted, CHAT, messages=user("Think")))
    for name in ("reasoning", "reasoning_content"):
        assert "".join(delta.get(name, "") for delta in streamed) == "Let me see."


@pytest.mark.parametrize("hide", [{"include_reasoning": False}, {"reasoning": {"exclude": True}}])
@pytest.mark.parametrize("pace", [1, 3, 100])
def test_hidden_reasoning_is_nowhere_in_the_reply(scripted, hide, pace):
    body = {"messages": user("Think"), "logprobs": True, "min_chunk_tokens": pace, **hide}
    [choice] = post(scripted, CHAT, **body)["choices"]
    assert [entry["token"] for entry in choice["logprobs"]["content"]] == ["It is", " 4."]
    assert "Let me" not in json.dumps(choice)


def test_one_token_of_reasoning_is_a_reply(scripted):
    reply = create(scripted, "Think", max_tokens=1)
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("length", 1)


@pytest.mark.parametrize(
    "budget",
    [{"thinking_budget": 5}, {"thinking_token_budget": 5}, {"reasoning": {"max_tokens": 5}}],
)
def test_a_thinking_budget_reaches_the_worker(scripted, budget):
    create(scripted, "Think", extra_body=budget)
    assert scripted.last_job().thinking.budget == 5


def test_parallel_tool_calls_whole_and_streamed(scripted):
    tool = {**TOOL, "function": {**TOOL["function"], "strict": True}}
    request = {"model": "chat", "messages": user("Check stock"), "tools": [tool]}
    with scripted.openai.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion()
    for reply in (streamed, scripted.openai.chat.completions.create(**request)):
        [choice] = reply.choices
        calls = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.role) == ("tool_calls", "assistant")
        assert [json.loads(call.function.arguments)["sku"] for call in calls] == ["A1", "B2"]
        assert [call.function.name for call in calls] == ["stock", "stock"]
        assert calls[0].id != calls[1].id
        assert not choice.message.content


def test_a_call_that_is_cut_short_ends_with_length(scripted):
    reply = create(scripted, "Check stock", tools=[TOOL], max_tokens=3)
    assert reply.choices[0].finish_reason == "length"


def test_tool_choice(scripted):
    reply = create(scripted, "Check stock", tools=[TOOL], tool_choice="none")
    assert (reply.choices[0].message.tool_calls, scripted.last_job().grammar) == (None, None)
    unknown = {"type": "function", "function": {"name": "price"}}
    for body in ({"tools": [TOOL], "tool_choice": unknown}, {"tool_choice": "required"}):
        assert refusal(scripted, CHAT, messages=user("Hi"), **body)["param"] == "tool_choice"


def test_a_reply_can_be_sent_back_as_it_came(scripted):
    asked = user("Check stock")
    answer = post(scripted, CHAT, messages=asked, tools=[TOOL])["choices"][0]["message"]
    result = {"role": "tool", "tool_call_id": answer["tool_calls"][0]["id"], "content": "seven"}
    prompt = rendered(scripted, [*asked, answer, result], tools=[TOOL])
    assert answer["content"] is None
    assert prompt.index("A1") < prompt.index("B2") < prompt.index("seven")


@pytest.mark.parametrize("role", ["system", "developer", "user", "assistant", "tool"])
def test_parts_render_like_a_string(scripted, role):
    def prompt(content):
        return rendered(scripted, [*user("Pick"), {"role": role, "content": content}])

    assert "My pick is" in prompt("My pick is")
    assert prompt([{"type": "text", "text": "My pick is"}]) == prompt("My pick is")


def test_developer_is_system_to_a_template_that_does_not_know_it(scripted):
    prompt = rendered(scripted, [{"role": "developer", "content": "Use capitals."}, *user("Hi")])
    assert prompt.startswith("<|im_start|>system\nUse capitals.")


def test_a_system_message_may_come_late(scripted):
    turns = [("system", "One"), ("user", "Two"), ("system", "Three"), ("user", "Four")]
    prompt = rendered(scripted, [{"role": role, "content": text} for role, text in turns])
    assert all(text in prompt for _, text in turns)


def test_a_configured_template_gets_the_callers_variables(scripted):
    variables = {"greeting": "Ahoy"}
    assert (
        rendered(scripted, user("Hi"), model="tuned", chat_template_kwargs=variables) == "Ahoy|Hi"
    )


def test_an_image_reaches_the_worker_as_pixels(scripted):
    png = io.BytesIO()
    Picture.new("RGB", (3, 2), "red").save(png, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    create(scripted, [{"type": "image_url", "image_url": {"url": url, "detail": "low"}}])
    [image] = [part for part in scripted.last_job().prompt.segments if isinstance(part, Image)]
    assert (image.width, image.height, image.rgb) == (3, 2, b"\xff\0\0" * 6)


def test_timings_and_profile(scripted):
    assert "profile" not in post(scripted, CHAT, messages=user("Hi"))
    reply = post(scripted, CHAT, messages=user("Hi"), profile=True)
    prompt_tokens = reply["usage"]["prompt_tokens"]
    # The script takes 1 ms for each prompt token and 10 ms for each generated one.
    expected = {"cache_n": 2, "prompt_n": prompt_tokens - 2, "prompt_ms": prompt_tokens}
    expected |= {"predicted_n": 3, "predicted_ms": 30, "predicted_per_token_ms": 15}
    assert expected.items() <= reply["timings"].items()
    expected = {"prompt_characters": prompt_tokens, "output_characters": 12}
    expected |= {"stop_reasons": ["end_token"], "architecture": "scripted", "devices": ["CPU"]}
    assert expected.items() <= reply["profile"].items()
    assert "profile" in chunks(scripted, CHAT, messages=user("Hi"), profile=True)[-1]


def said(server, stream, **body):
    """The reply's content and its reasoning."""
    if stream:
        parts = deltas(chunks(server, CHAT, **body))
    else:
        parts = [post(server, CHAT, **body)["choices"][0]["message"]]
    return tuple("".join(p.get(key, "") for p in parts) for key in ("content", "reasoning_content"))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"reasoning_format": "deepseek"}, ("It is 4.", "Let me see.")),
        ({}, ("<think>Let me see.</think>It is 4.", "")),
        ({"min_chunk_tokens": 3}, ("<think>Let me see.</think>It is 4.", "")),
        ({"max_tokens": 2}, ("<think>Let me", "")),
        ({"max_tokens": 4}, ("<think>Let me see.</think>", "")),
        ({"include_reasoning": False}, ("It is 4.", "")),
        (
            {"reasoning_format": "deepseek-legacy"},
            ("<think>Let me see.</think>It is 4.", "Let me see."),
        ),
    ],
)
def test_reasoning_format_places_the_reasoning(scripted, stream, fields, expected):
    body = {"messages": user("Think"), "reasoning_format": "none", **fields}
    assert said(scripted, stream, **body) == expected


def test_the_older_function_fields_get_one_call_in_the_older_form(scripted):
    older = {"functions": [TOOL["function"]], "function_call": {"name": "stock"}}
    [choice] = create(scripted, "Check stock", **older).choices
    call = choice.message.function_call
    assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)
    assert (call.name, json.loads(call.arguments)) == ("stock", {"sku": "A1"})

    job = scripted.last_job()
    forced = {"type": "function", "function": {"name": "stock"}}
    create(scripted, "Check stock", tools=[TOOL], tool_choice=forced, parallel_tool_calls=False)
    assert (job.prompt, job.grammar) == (scripted.last_job().prompt, scripted.last_job().grammar)

    stream = scripted.openai.chat.completions.stream
    with stream(model="chat", messages=user("Check stock"), **older) as events:
        [streamed] = events.get_final_completion().choices
    assert (streamed.finish_reason, streamed.message.tool_calls) == ("function_call", None)
    assert streamed.message.function_call == call


def test_the_older_calls_and_results_are_paired_in_the_history():
    turn = [
        {"role": "assistant", "function_call": {"name": "stock", "arguments": "{}"}},
        {"role": "function", "name": "stock", "content": "7"},
    ]
    messages = ChatCompletionBody(messages=turn * 2).to_request().messages
    ids = [message.tool_calls[0].id for message in messages[::2]]
    assert len(set(ids)) == 2
    assert messages[1::2] == tuple(Message("tool", ("7",), "stock", tool_call_id=id) for id in ids)
