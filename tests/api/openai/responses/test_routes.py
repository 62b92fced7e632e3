import re

import openai
import pytest

from tests.fakes.agent import CACHED_TOKENS, SKU, named_events, png_base64, serve_agent, write_agent

STOCK = {"type": "function", "name": "stock", "parameters": SKU, "strict": False}
PATCH = {"type": "custom", "name": "patch"}
TEXT_PART = {"type": "output_text", "annotations": [], "logprobs": []}
STORE_BYTES = 200_000


def custom(syntax, definition):
    return PATCH | {"format": {"type": "grammar", "syntax": syntax, "definition": definition}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("responses")
    defaults = {"temperature": 0.25, "top_p": 0.5, "frequency_penalty": 0.75, "max_tokens": 9}
    tuned = {"tuned": {"source": write_agent(folder / "tuned.json"), "defaults": defaults}}
    # A heartbeat would send the status, the headers and the first event before they are known.
    settings = {"api_keys": ["mine", "theirs"], "heartbeat": 120}
    limits = {"stored_responses": STORE_BYTES}
    with serve_agent(folder, tuned, key="mine", server=settings, limits=limits) as server:
        yield server


@pytest.fixture(scope="module")
def beating(tmp_path_factory):
    """A server with quick heartbeats, whose model `slow` loads once `gate` exists."""
    gate = tmp_path_factory.mktemp("beating") / "gate"
    slow = {"slow": write_agent(gate.with_name("slow.json"), load="gate", gate=str(gate))}
    with serve_agent(gate.parent, slow, server={"heartbeat": 0.5}) as server:
        server.gate = gate
        yield server


@pytest.fixture
def responses(server):
    return server.openai.responses


@pytest.fixture(params=["whole", "streamed"])
def ask(request, responses):
    def streamed(**fields):
        with responses.stream(**fields) as stream:
            *_, last = stream
        return last.response

    send = streamed if request.param == "streamed" else responses.create
    return lambda items, **fields: send(**{"model": "agent", "input": items, **fields})


def events_of(server, text, **fields):
    reply = server.http.post("/v1/responses", json={"input": text, "stream": True, **fields})
    return list(named_events(reply.iter_lines()))


def test_text_and_usage(server, ask):
    response = ask("Hi", instructions="Be brief.", metadata={"a": "b"}, temperature=0.5)
    assert (response.output_text, response.status) == ("Hello there.", "completed")
    assert (response.instructions, response.metadata, response.temperature) == (
        "Be brief.",
        {"a": "b"},
        0.5,
    )
    usage, prompt = response.usage, len(server.last_prompt())
    assert (usage.input_tokens, usage.output_tokens, usage.total_tokens) == (prompt, 3, prompt + 3)
    assert usage.input_tokens_details.cached_tokens == CACHED_TOKENS


@pytest.mark.parametrize(
    ("fields", "used"),
    [
        ({}, (1, 1, 0, 0, None)),
        ({"max_output_tokens": -1}, (1, 1, 0, 0, None)),
        ({"model": "tuned"}, (0.25, 0.5, 0, 0.75, 9)),
        (
            {"model": "tuned", "top_p": 1, "extra_body": {"presence_penalty": 2, "max_tokens": 5}},
            (0.25, 1, 2, 0.75, 5),
        ),
    ],
)
def test_a_response_has_the_sampling_that_was_used(ask, fields, used):
    r = ask("Hi", **fields)
    penalties = r.presence_penalty, r.frequency_penalty
    assert (r.temperature, r.top_p, *penalties, r.max_output_tokens) == used


def test_so_has_the_first_event_of_a_stream(server):
    events = events_of(server, "Hi", model="tuned")
    assert {e["response"]["temperature"] for e in events if "response" in e} == {0.25}


def test_a_response_repeats_its_labels_and_names_the_tier_that_it_got(ask):
    labels = {"safety_identifier": "ann", "prompt_cache_key": "k", "max_tool_calls": 2}
    response = ask("Hi", service_tier="priority", **labels).to_dict(warnings=False)
    assert response.items() >= {"service_tier": "default", **labels}.items()


@pytest.mark.parametrize(
    ("fields", "effort"),
    [
        ({}, None),
        ({"reasoning": {"effort": "minimal"}}, "minimal"),
        ({"extra_body": {"reasoning_effort": "high"}}, "high"),
        ({"reasoning": {"effort": "low"}, "extra_body": {"enable_thinking": False}}, "none"),
    ],
)
def test_a_response_has_the_effort_however_it_was_given(ask, fields, effort):
    assert ask("Hi", **fields).reasoning.effort == effort


@pytest.mark.parametrize("strict", [None, True])
def test_a_response_repeats_its_format(responses, strict):
    shape = {"type": "json_schema", "name": "sku", "description": "A code.", "schema": SKU}
    response = responses.create(input="Hi", text={"format": {**shape, "strict": strict}})
    wanted = {"format": {**shape, "strict": bool(strict)}, "verbosity": "medium"}
    assert response.text.to_dict() == wanted


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "stock"},
        {"type": "custom", "name": "patch"},
        {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "stock"}]},
    ],
)
def test_a_response_repeats_its_tool_choice(responses, choice):
    response = responses.create(input="Hi", tools=[STOCK, PATCH], tool_choice=choice)
    assert response.tool_choice.to_dict() == choice


@pytest.mark.parametrize("text", ["Hi", "Break"])
def test_a_stream_counts_its_tokens_once_even_if_it_fails(server, text):
    *earlier, last = (e["response"]["usage"] for e in events_of(server, text) if "response" in e)
    assert {usage["total_tokens"] for usage in earlier} == {0}
    counts = last["input_tokens"], last["output_tokens"]
    assert counts == (len(server.last_prompt()), {"Hi": 3, "Break": 1}[text])


@pytest.mark.parametrize("field", ["summary", "generate_summary"])
def test_reasoning_is_its_own_summary_if_one_is_asked_for(server, ask, field):
    response = ask("Ponder", reasoning={field: "concise"})
    item = response.output[0]
    assert [part.text for part in (*item.summary, *item.content)] == ["Two and two."] * 2
    assert response.reasoning.summary == "concise"
    ask("And?", previous_response_id=response.id)
    assert server.last_prompt().count("Two and two.") == 1


@pytest.mark.parametrize("reasoning", [None, {"summary": "none"}])
def test_reasoning_is_an_item_of_its_own(ask, reasoning):
    response = ask("Ponder", reasoning=reasoning)
    assert (response.output[0].summary, response.reasoning.summary) == ([], None)
    assert (response.output[0].content[0].text, response.output_text) == ("Two and two.", "Four.")
    assert response.usage.output_tokens_details.reasoning_tokens == 4


def test_function_calls_make_a_round_trip(server, ask):
    first = ask("Check both", tools=[STOCK])
    _text, *calls = first.output
    assert [call.arguments for call in calls] == ['{"sku": "A1"}', '{"sku": "B2"}']
    outputs = [
        {"type": "function_call_output", "call_id": c.call_id, "output": "7 left"} for c in calls
    ]
    question = {"role": "user", "content": "Check both"}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]

    prompts = set()
    for items, previous in [
        (outputs, first.id),
        ([question, *(item.to_dict(warnings=False) for item in first.output), *outputs], None),
        ([question, *references, *outputs], None),
    ]:
        assert (
            ask(items, tools=[STOCK], previous_response_id=previous).output_text
            == "There are seven."
        )
        prompts.add(server.last_prompt())
    (prompt,) = prompts
    assert prompt.count("<tool_call>") == 2


def test_a_namespaced_call_gets_its_names_back(ask):
    shop = {"type": "namespace", "name": "shop", "description": "", "tools": [STOCK]}
    (call,) = ask("Ask the shop", tools=[shop]).output
    assert (call.type, call.namespace, call.name) == ("function_call", "shop", "stock")


def test_a_custom_call_carries_plain_text(ask):
    (call,) = ask("Patch it", tools=[PATCH]).output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "patch", '-"a"\n+é')


def test_the_token_limit_makes_it_incomplete(ask):
    response = ask("Go on", max_output_tokens=2)
    assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
    assert (response.incomplete_details.reason, response.output_text) == (
        "max_output_tokens",
        "more more ",
    )


def test_logprobs(ask):
    response = ask("Hi", include=["message.output_text.logprobs"], top_logprobs=1)
    entries = response.output[0].content[0].logprobs
    assert [(e.token, len(e.top_logprobs)) for e in entries] == [
        ("Hello", 1),
        (" there", 1),
        (".", 1),
    ]


def test_input_tokens_agrees_with_a_real_request(server, responses):
    image = {"type": "input_image", "image_url": f"data:image/png;base64,{png_base64()}"}
    fields = {"input": [{"role": "user", "content": [image]}], "tools": [STOCK]}
    used = responses.create(**fields).usage.input_tokens
    assert "[image]" in server.last_prompt()
    assert responses.input_tokens.count(**fields).input_tokens == used


@pytest.mark.parametrize(
    ("summary", "reasoning"),
    [
        (None, ("content_part", "reasoning_text")),
        ("auto", ("reasoning_summary_part", "reasoning_summary_text")),
    ],
)
def test_the_order_of_events(server, summary, reasoning):
    events = events_of(server, "Ponder", reasoning={"summary": summary})
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    kinds = [event["type"].removeprefix("response.") for event in events]
    assert kinds[:2] == ["created", "in_progress"]

    def item(part, text):
        deltas = [f"{text}.delta"] * 2
        return [
            "output_item.added",
            f"{part}.added",
            *deltas,
            f"{text}.done",
            f"{part}.done",
            "output_item.done",
        ]

    expected = ["created", *item(*reasoning), *item("content_part", "output_text"), "completed"]
    assert [kind for kind in kinds if kind != "in_progress"] == expected
    assert "".join(event.get("delta", "") for event in events) == "Two and two.Four."
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]
    assert events[-1]["response"]["timings"]["predicted_n"] == 6


def test_a_long_load_is_filled_with_progress_events(beating):
    with beating.openai.responses.stream(model="slow", input="Hi") as stream:
        kinds = [next(stream).type for _ in range(3)]
        assert kinds == ["response.created", "response.in_progress", "response.in_progress"]
        beating.gate.touch()
        assert stream.get_final_response().output_text == "Hello there."


@pytest.mark.parametrize(
    ("text", "built"),
    [
        ("Stall", {"type": "message", "content": [{**TEXT_PART, "text": "So far"}]}),
        ("Start a patch", {"type": "custom_tool_call", "input": ""}),
    ],
)
def test_progress_in_the_middle_of_an_item_holds_what_was_sent_of_it(beating, text, built):
    body = {"input": text, "stream": True, "tools": [PATCH]}
    with beating.http.stream("POST", "/v1/responses", json=body) as reply:
        events = named_events(reply.iter_lines())
        added = next(e for e in events if e["type"] == "response.output_item.added")
        progress = next(e for e in events if e["type"] == "response.in_progress")
    assert progress["response"]["output"] == [added["item"] | built]


def test_codex_hears_of_an_overflow_in_the_stream(server):
    body = {"input": "x" * 5000, "stream": True}
    assert server.http.post("/v1/responses", json=body).status_code == 400
    reply = server.http.post("/v1/responses", json=body, headers={"originator": "codex_cli_rs"})
    first, *_, last = named_events(reply.iter_lines())
    assert (first["type"], last["type"]) == ("response.created", "response.failed")
    assert last["response"]["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize("definition", ['start: "x" ("ab" | "c")~3', 'start: "x" start? "y"'])
def test_a_lark_grammar_binds_even_a_random_model(tiny_server, definition):
    tool = custom("lark", definition)
    body = {"input": "Hi", "tools": [tool], "tool_choice": {"type": "custom", "name": tool["name"]}}
    reply = tiny_server.http.post("/v1/responses", json={**body, "seed": 1}).json()
    assert re.fullmatch("x(ab|c){3}|x+y+", reply["output"][-1]["input"])


@pytest.mark.parametrize("stream", [False, True])
def test_a_lark_grammar_that_cannot_be_enforced_is_named_in_a_header(server, stream):
    tools = [custom("lark", "start: /(?=a)/") | {"name": "päch"}, custom("lark", 'start: "a"')]
    body = {"input": "Hi", "tools": tools, "stream": stream}
    reply = server.http.post("/v1/responses", json=body)
    assert (reply.status_code, reply.headers["x-unenforced-grammars"]) == (200, "p%C3%A4ch")


def test_a_failure_mid_stream_is_an_error_and_a_failed_response(server, responses):
    *_, error, failed = events_of(server, "Break")
    assert (error["type"], error["code"]) == ("error", "worker_failed")
    assert (failed["type"], failed["response"]["error"]["code"]) == (
        "response.failed",
        "server_error",
    )
    with pytest.raises(openai.APIError, match="The step failed"):
        list(responses.create(input="Break", stream=True))


def test_hosted_tools_are_skipped_with_a_warning(server):
    tools = [{"type": "web_search"}, STOCK, {"type": "code_interpreter", "container": "x"}]
    fields = {"tools": tools, "tool_choice": {"type": "allowed_tools", "tools": tools}}
    reply = server.http.post("/v1/responses", json={"input": "Hi", "stream": True, **fields})
    assert reply.headers["x-skipped-tools"] == "code_interpreter, web_search"
    *_, completed = named_events(reply.iter_lines())
    assert [tool["name"] for tool in completed["response"]["tools"]] == ["stock"]
    assert completed["response"]["tool_choice"]["tools"] == [{"type": "function", "name": "stock"}]


def test_a_chain_outlives_its_start_and_drops_old_instructions(server, responses):
    first = responses.create(input="One", instructions="Old rule.")
    second = responses.create(input="Two", previous_response_id=first.id)
    responses.delete(first.id)
    responses.create(input="Three", previous_response_id=second.id)
    prompt = server.last_prompt()
    assert (
        prompt.index("One")
        < prompt.index("Hello there.")
        < prompt.index("Two")
        < prompt.index("Three")
    )
    assert "Old rule." not in prompt
    assert responses.retrieve(second.id) == second
    with pytest.raises(openai.NotFoundError, match=first.id):
        responses.retrieve(first.id)


def test_another_key_cannot_reach_a_response(server, responses):
    mine = responses.create(input="Hi")
    theirs = server.openai.with_options(api_key="theirs").responses
    for action in (theirs.retrieve, theirs.delete):
        with pytest.raises(openai.NotFoundError):
            action(mine.id)
    with pytest.raises(openai.BadRequestError, match="private to their API key"):
        theirs.create(input="Hi", previous_response_id=mine.id)
    with pytest.raises(openai.BadRequestError, match="not in a stored response"):
        theirs.create(input=[{"id": mine.output[0].id}])
    assert responses.retrieve(mine.id) == mine


def test_an_item_cannot_be_named_twice(responses):
    reference = {"id": responses.create(input="Hi").output[0].id}
    with pytest.raises(openai.BadRequestError, match="named twice"):
        responses.create(input=[reference, reference])


@pytest.mark.parametrize("fields", [{"store": False}, {"metadata": {"big": "x" * STORE_BYTES}}])
def test_a_response_that_is_not_kept_says_so(responses, fields):
    response = responses.create(input="Hi", **fields)
    assert response.store is False
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(response.id)


def user(*parts):
    return [{"role": "user", "content": parts}]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": []}, "input"),
        ({"input": 7}, "input"),
        ({"input": "x" * 5000}, "input"),
        ({"input": [{"type": "web_search_call"}]}, "input"),
        ({"input": [{"type": "mesage", "role": "user", "content": "Hi"}]}, "role"),
        ({"input": [{"type": "function_call_output"}]}, "input[0].call_id"),
        ({"input": user({"type": "input_file", "file_id": "f"})}, "input[0].content[0]"),
        ({"input": user({"type": "input_image", "file_id": "f"})}, "input[0].content[0].image_url"),
        ({"tools": [{"type": "function", "function": {"name": "stock"}}]}, "function"),
        ({"tools": [{"type": "a\r\nb: c"}]}, "tools[0].type"),
        ({"tools": [custom("regex", "(")]}, "tools"),
        ({"tools": [custom("regex", "(?=a)b")]}, "tools"),
        ({"tools": [{"type": []}]}, "tools[0].type"),
        ({"tool_choice": {"type": "function", "name": "absent"}}, "tool_choice"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice.type"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"truncation": "middle"}, "truncation"),
        ({"n": 2}, "n"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"max_output_tokens": -2}, "max_output_tokens"),
    ],
)
def test_refusals_name_the_field(server, fields, param):
    reply = server.http.post("/v1/responses", json={"input": "Hi", **fields})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


def turns(count):
    roles = ("user", "assistant")
    return [{"role": roles[n % 2], "content": f"Turn {n}.".ljust(200)} for n in range(count)]


def test_truncation_leaves_a_short_input_whole(server, ask):
    assert ask(turns(5)).truncation == "disabled"
    whole = server.last_prompt()
    assert ask(turns(5), truncation="auto").truncation == "auto"
    assert server.last_prompt() == whole


def test_truncation_drops_the_oldest_turns_and_leaves_room_to_reply(server, ask):
    fields = {"truncation": "auto", "instructions": "Be brief.", "max_output_tokens": 1000}
    response = ask(turns(101), **fields)
    prompt = server.last_prompt()
    assert prompt.startswith("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nTurn ")
    assert ("Turn 0." in prompt, "Turn 100." in prompt) == (False, True)
    assert 1000 < response.usage.input_tokens <= 4096 - 1000
    counted = server.http.post("/v1/responses/input_tokens", json={"input": turns(101), **fields})
    assert counted.json()["input_tokens"] == response.usage.input_tokens


def test_truncation_keeps_an_agents_task_and_each_call_with_its_result(server, ask):
    items = [{"role": "user", "content": "The task."}]
    for n in range(40):
        call = {"call_id": str(n), "name": "stock", "arguments": f'{{"sku": "S{n}"}}'}
        items.append({"type": "function_call", **call})
        output = f"Result {n}.".ljust(200)
        items.append({"type": "function_call_output", "call_id": str(n), "output": output})
    ask(items, truncation="auto")
    prompt = server.last_prompt()
    kept = [n for n in range(40) if f"Result {n}." in prompt]
    assert "The task." in prompt
    assert kept == [n for n in range(40) if f'"S{n}"' in prompt] == list(range(kept[0], 40))
    assert 0 < kept[0] < 39


def test_truncation_cannot_save_a_last_message_that_is_too_long(server):
    items = [*turns(4), {"role": "user", "content": "x" * 5000}]
    reply = server.http.post("/v1/responses", json={"input": items, "truncation": "auto"})
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "context_length_exceeded")


def test_a_growing_conversation_is_seldom_cut_in_a_new_place(server):
    openings = set()
    for count in range(61, 81, 2):
        server.http.post("/v1/responses", json={"input": turns(count), "truncation": "auto"})
        openings.add(server.last_prompt()[:40])
    assert 1 < len(openings) <= 3
