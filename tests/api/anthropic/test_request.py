import pytest

from app.api.anthropic.request import MessagesBody
from app.core.errors import InvalidRequestError
from app.core.requests import ImageUrl, Message, NamedTool, OutputFormat, Tool, ToolCall
from tests.fakes.agent import SKU


def convert(**fields):
    return MessagesBody.model_validate({"messages": [user("Hi")], **fields}).to_request()


def user(content):
    return {"role": "user", "content": content}


def text(value):
    return {"type": "text", "text": value, "cache_control": {"type": "ephemeral"}}


def test_a_tool_exchange_becomes_core_messages():
    picture = {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": "QQ=="},
    }
    assistant = [
        {"type": "thinking", "thinking": "Look it up.", "signature": "x"},
        {"type": "redacted_thinking", "data": "x"},
        text("Looking."),
        {"type": "tool_use", "id": "a", "name": "stock", "input": {"sku": "É1"}},
        {"type": "tool_use", "id": "b", "name": "stock", "input": {}},
    ]
    results = [
        text("Well?"),
        {"type": "tool_result", "tool_use_id": "a", "content": [text("7"), picture]},
        {"type": "tool_result", "tool_use_id": "b", "content": "No sku", "is_error": True},
    ]
    request = convert(
        messages=[user("Hi"), {"role": "assistant", "content": assistant}, user(results)]
    )
    calls = (ToolCall("a", "stock", '{"sku": "É1"}'), ToolCall("b", "stock", "{}"))
    assert request.messages == (
        Message("user", ("Hi",)),
        Message("assistant", ("Looking.",), reasoning="Look it up.", tool_calls=calls),
        Message("tool", ("7", ImageUrl("data:image/png;base64,QQ==")), tool_call_id="a"),
        Message("tool", ("Error:", "No sku"), tool_call_id="b"),
        Message("user", ("Well?",)),
    )


def test_neighbouring_turns_of_one_role_are_one_turn():
    request = convert(messages=[user("a"), user([text("b")]), {"role": "system", "content": "c"}])
    assert request.messages == (Message("user", ("a", "b")), Message("system", ("c",)))


def test_documents_and_search_results_are_read_as_text():
    blocks = [
        {"type": "document", "title": "T", "source": {"type": "text", "data": "body"}},
        {"type": "document", "source": {"type": "content", "content": [text("a"), text("b")]}},
        {"type": "search_result", "title": "R", "source": "wiki", "content": [text("found")]},
    ]
    assert convert(messages=[user(blocks)]).messages[0].content == (
        "T\nbody",
        "a\nb",
        "R\nwiki\nfound",
    )


def test_a_found_tool_is_read_as_its_name():
    found = [{"type": "tool_reference", "tool_name": "stock"}]
    result = {"type": "tool_result", "tool_use_id": "a", "content": found}
    assert convert(messages=[user([result])]).messages[0].content == ("stock",)


def test_the_changing_billing_line_stays_out_of_the_prompt():
    system = [text("x-anthropic-billing-header: cch=1f3a;"), text("Be brief."), text("Be kind.")]
    assert convert(system=system).messages[0] == Message("system", ("Be brief.\n\nBe kind.",))


@pytest.mark.parametrize(
    ("sent", "choice", "parallel"),
    [
        (None, "auto", True),
        ({"type": "none"}, "none", True),
        ({"type": "any", "disable_parallel_tool_use": True}, "required", False),
        ({"type": "tool", "name": "stock"}, NamedTool("stock"), True),
    ],
)
def test_tool_choice(sent, choice, parallel):
    request = convert(
        tools=[{"name": "stock", "input_schema": SKU, "strict": True}], tool_choice=sent
    )
    assert request.tools == (Tool("stock", "", SKU, strict=True),)
    assert (request.tool_choice, request.parallel_tool_calls) == (choice, parallel)


@pytest.mark.parametrize(
    ("sent", "expected"),
    [
        (None, (False, None, False, None)),
        ({"type": "enabled", "budget_tokens": 64}, (True, 64, True, "low")),
        ({"type": "adaptive", "display": "omitted"}, (True, None, False, "low")),
        ({"type": "adaptive", "display": "updates"}, (True, None, False, "low")),
    ],
)
def test_thinking(sent, expected):
    r = convert(thinking=sent, output_config={"effort": "low"})
    assert (
        r.enable_thinking,
        r.thinking_budget,
        r.include_reasoning,
        r.reasoning_effort,
    ) == expected


def test_sampling_stopping_and_format():
    schema = {"format": {"type": "json_schema", "schema": SKU}}
    request = convert(
        max_tokens=9, top_k=3, min_p=0.1, stop_sequences=["END", ""], output_config=schema
    )
    assert request.sampling.items() >= {"top_k": 3, "min_p": 0.1}.items()
    assert (request.stopping.max_tokens, request.stopping.strings) == (9, ("END",))
    assert request.output_format == OutputFormat("json_schema", SKU, "output_config.format")


def test_two_constraints_are_refused():
    with pytest.raises(InvalidRequestError, match="'regex' and 'output_format'"):
        convert(regex="a", output_format={"type": "json_schema", "schema": SKU})


def system(content=None, **fields):
    return {"role": "system", "content": content, **fields}


def change(kind, **tool):
    return {"type": f"tool_{kind}", "tool": {"type": "tool_reference", **tool}}


def define(name, **fields):
    definition = {"name": name, "input_schema": SKU, **fields}
    return change("addition", type="tool_definition", definition=definition)


@pytest.mark.parametrize(
    ("changes", "offered"),
    [
        ([change("addition", name="b")], ["a", "b"]),
        ([change("removal", name="a")], ["b"]),
        ([change("removal", name="a"), change("addition", name="a")], ["a", "b"]),
        ([define("c"), define("a", description="!")], ["a!", "b", "c"]),
        ([define("c"), change("removal", name="c")], ["a", "b"]),
        ([change("addition", type="mcp_toolset_reference", server_name="s")], ["a", "b"]),
    ],
)
def test_tools_change_during_a_conversation(changes, offered):
    tools = [{"name": name, "input_schema": SKU, "defer_loading": True} for name in "ab"]
    request = convert(tools=tools, messages=[user("Hi"), system(changes)])
    assert [tool.name + tool.description for tool in request.tools] == offered
    assert request.messages == (Message("user", ("Hi",)),)


@pytest.mark.parametrize("content", [None, [], ""])
def test_a_system_turn_may_only_set_the_effort(content):
    turns = [system(content, output_config={"effort": effort}) for effort in ("max", "low", None)]
    request = convert(
        messages=[user("a"), *turns, user("b")],
        thinking={"type": "adaptive"},
        output_config={"effort": "high"},
    )
    assert (request.messages, request.reasoning_effort) == ((Message("user", ("a", "b")),), "low")


def test_a_system_turn_may_last_only_until_the_next_user_message():
    turns = [user("a"), system("Hurry.", clear_at="next_user_message")]
    assert [m.role for m in convert(messages=turns).messages] == ["user", "system"]
    later = convert(messages=[*turns, {"role": "assistant", "content": "b"}, user("c")])
    assert [m.role for m in later.messages] == ["user", "assistant", "user"]
