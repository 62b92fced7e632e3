import pytest

from app.api.openai.responses.request import ResponsesBody
from app.api.openai.responses.tools import ToolRegistry
from app.core.errors import InvalidRequestError
from app.core.requests import ImageUrl, Message, NamedTool, OutputFormat, ToolCall
from tests.fakes.agent import SKU

STOCK = {"type": "function", "name": "stock", "parameters": SKU}
SHOP = {"type": "namespace", "name": "shop", "description": "The shop.", "tools": [STOCK]}


def convert(**fields):
    body = ResponsesBody.model_validate({"input": "Hi", **fields})
    return body.to_request(body.input, ToolRegistry(body.all_tools(body.input)))


def test_the_items_of_one_model_turn_become_one_message():
    picture = {"type": "input_image", "image_url": "data:x", "detail": "auto"}
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Hi"}, picture]},
        {
            "type": "reasoning",
            "summary": [{"type": "summary_text", "text": "Hm."}],
            "content": None,
        },
        {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "output_text", "text": "On it."}],
        },
        {
            "type": "function_call",
            "call_id": "a",
            "name": "stock",
            "namespace": "shop",
            "arguments": "{}",
        },
        {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "+é"},
        {"type": "function_call_output", "call_id": "a", "output": "7"},
        {"type": "custom_tool_call_output", "call_id": "b", "output": [picture]},
        {"role": "developer", "content": "Hurry."},
    ]
    calls = (ToolCall("a", "shop__stock", "{}"), ToolCall("b", "patch", '{"input": "+é"}'))
    assert convert(instructions="Be brief.", input=items).messages == (
        Message("system", ("Be brief.",)),
        Message("user", ("Hi", ImageUrl("data:x"))),
        Message("assistant", ("On it.",), reasoning="Hm.", tool_calls=calls),
        Message("tool", ("7",), tool_call_id="a"),
        Message("tool", (ImageUrl("data:x"),), tool_call_id="b"),
        Message("developer", ("Hurry.",)),
    )


def test_tools_are_gathered_from_namespaces_and_items():
    added = {"type": "additional_tools", "role": "developer", "tools": [SHOP]}
    request = convert(
        tools=[STOCK, {"type": "web_search"}], input=[added, {"role": "user", "content": "Hi"}]
    )
    assert [(t.name, t.description) for t in request.tools] == [
        ("stock", ""),
        ("shop__stock", "The shop."),
    ]


@pytest.mark.parametrize(
    ("syntax", "keyword", "value"),
    [("regex", "pattern", "^(?:a|b)$"), ("lark", "description", "Text in this Lark grammar:\na|b")],
)
def test_a_custom_tools_grammar_reaches_its_schema(syntax, keyword, value):
    grammar = {"type": "grammar", "syntax": syntax, "definition": "a|b"}
    (tool,) = convert(tools=[{"type": "custom", "name": "pick", "format": grammar}]).tools
    assert tool.parameters["properties"] == {"input": {"type": "string", keyword: value}}


@pytest.mark.parametrize(
    ("sent", "offered", "choice"),
    [
        ("required", 2, "required"),
        ({"type": "function", "name": "stock"}, 2, NamedTool("stock")),
        ({"type": "function", "name": "stock", "namespace": "shop"}, 2, NamedTool("shop__stock")),
        ({"type": "allowed_tools", "mode": "required", "tools": [STOCK]}, 1, "required"),
    ],
)
def test_tool_choice(sent, offered, choice):
    request = convert(tools=[STOCK, SHOP], tool_choice=sent)
    assert (len(request.tools), request.tool_choice) == (offered, choice)


def test_flattening_never_hides_a_tool():
    with pytest.raises(InvalidRequestError, match="both called 'shop__stock'"):
        convert(tools=[SHOP, {**STOCK, "name": "shop__stock"}])


@pytest.mark.parametrize(
    ("sent", "schema"),
    [({"type": "json_object"}, {"type": "object"}), ({"type": "json_schema", "schema": SKU}, SKU)],
)
def test_text_format(sent, schema):
    assert convert(text={"format": sent}).output_format == OutputFormat(
        "json_schema", schema, "text.format"
    )


def test_generation_fields():
    request = convert(max_output_tokens=7, top_k=3, ignore_eos=True, reasoning={"effort": "low"})
    assert (request.stopping.max_tokens, request.stopping.ignore_eos) == (7, True)
    assert (request.sampling["top_k"], request.reasoning_effort) == (3, "low")
    assert (request.logprobs, request.continue_final_message) == (None, False)


def test_the_chat_routes_thinking_fields_are_honoured():
    request = convert(thinking_budget=10, enable_thinking=True, reasoning_effort="low")
    assert (request.thinking_budget, request.enable_thinking) == (10, True)
    assert request.reasoning_effort == "low"
    assert convert(thinking_budget=-1).thinking_budget is None
