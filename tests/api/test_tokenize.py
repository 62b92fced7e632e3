import pytest

from tests.api.wire import CHAT, post, refusal, user


def test_vllms_names(scripted):
    reply = post(scripted, "/tokenize", prompt="Hi", return_token_strs=True)
    assert reply == {
        "tokens": [72, 105],
        "count": 2,
        "max_model_len": 4096,
        "token_strs": ["H", "i"],
    }
    assert post(scripted, "/detokenize", tokens=[72, 105]) == {"prompt": "Hi", "content": "Hi"}


def test_llama_servers_names(scripted):
    tokens = post(scripted, "/tokenize", content="aé", with_pieces=True)["tokens"]
    assert tokens[:2] == [{"id": 97, "piece": "a"}, {"id": 195, "piece": [195]}]


@pytest.mark.parametrize(
    ("body", "add_special", "trusted"),
    [
        ({"prompt": "a"}, True, True),
        ({"prompt": "a", "add_special_tokens": False}, False, True),
        ({"content": "a"}, False, True),
        ({"content": "a", "add_special": True, "parse_special": False}, True, False),
    ],
)
def test_each_dialect_keeps_its_defaults(scripted, body, add_special, trusted):
    post(scripted, "/tokenize", **body)
    prompt = scripted.last_job().prompt
    assert (prompt.add_special, prompt.segments[0].trusted) == (add_special, trusted)


def test_messages_count_as_they_do_in_a_chat(scripted):
    usage = post(scripted, CHAT, messages=user("Hi"))["usage"]
    assert post(scripted, "/tokenize", messages=user("Hi"))["count"] == usage["prompt_tokens"]


@pytest.mark.parametrize("body", [{}, {"prompt": "a", "content": "a"}])
def test_exactly_one_input(scripted, body):
    assert "exactly one" in refusal(scripted, "/tokenize", **body)["message"]


def test_tokenizer_info_shows_the_template_in_use(scripted):
    default = scripted.http.get("/tokenizer_info").json()
    assert (default["eos_token"], default["bos_token"]) == ("<|im_end|>", None)
    assert "<|im_start|>" in default["chat_template"]
    assert "greeting" in scripted.http.get("/tokenizer_info?model=tuned").json()["chat_template"]


@pytest.mark.parametrize(
    ("name", "value"), [("add_special_tokens", True), ("parse_special", False)]
)
def test_an_option_for_texts_is_refused_beside_messages(scripted, name, value):
    assert refusal(scripted, "/tokenize", messages=user("hi"), **{name: value})["param"] == name
    assert post(scripted, "/tokenize", messages=user("hi"), **{name: not value})["count"]


STOCK = {"name": "stock", "input_schema": {"properties": {"sku": {"type": "string"}}}}
PATCH = {"type": "custom", "name": "patch"}
CALL = {"type": "tool_use", "id": "c", "name": "stock", "input": {}}
RESULT = {"type": "tool_result", "tool_use_id": "c", "content": "7 left"}
TURNS = [
    *user("Hi"),
    {"role": "assistant", "content": [CALL]},
    {"role": "user", "content": [RESULT]},
]


@pytest.mark.parametrize(
    ("path", "body", "shown"),
    [
        ("/v1/messages", {"system": "Be brief.", "messages": user("Hi")}, "Be brief."),
        ("/v1/messages", {"messages": TURNS}, "7 left"),
        ("/v1/messages", {"messages": user("Hi"), "tools": [STOCK]}, "sku"),
        ("/v1/responses", {"instructions": "Be brief.", "input": "Hi"}, "Be brief."),
        ("/v1/responses", {"input": user("Hi"), "tools": [PATCH]}, "patch"),
        # This one is large enough to be validated in a thread.
        ("/v1/responses", {"input": "Hi", "metadata": {"a": "b" * 40_000}}, "Hi"),
    ],
)  # fmt: skip
def test_each_apis_body_shows_the_prompt_that_it_would_get(scripted, path, body, shown):
    post(scripted, path, **body)
    sent = "".join(segment.text for segment in scripted.last_job().prompt.segments)
    assert shown in sent
    assert post(scripted, "/apply-template", **body) == {"prompt": sent}
    tokens = post(scripted, "/tokenize", **body, return_token_strs=True)
    assert "".join(tokens["token_strs"]) == sent


def test_a_stored_response_is_part_of_the_prompt(scripted):
    first = post(scripted, "/v1/responses", input="Earlier")
    reply = post(scripted, "/apply-template", input="Later", previous_response_id=first["id"])
    assert "Earlier" in reply["prompt"]


@pytest.mark.parametrize(
    ("query", "headers", "turns"),
    [("", {}, 2), ("?dialect=anthropic", {}, 1), ("", {"anthropic-version": "2023-06-01"}, 1)],
)
def test_a_body_that_fits_two_apis_is_a_chat_unless_told(scripted, query, headers, turns):
    # Only Anthropic's API joins neighbouring turns.
    body = {"messages": user("a") + user("b")}
    reply = scripted.http.post(f"/apply-template{query}", json=body, headers=headers)
    assert reply.json()["prompt"].count("user\n") == turns


@pytest.mark.parametrize("path", ["/apply-template", "/tokenize"])
@pytest.mark.parametrize(
    ("query", "body", "param"),
    [
        ("", {"system": "a", "messages": user("b"), "functions": [{"name": "c"}]}, "system"),
        ("", {"system": 5, "messages": user("b")}, "system"),
        ("", {"input": [{"role": "nobody"}]}, "input[0].role"),
        ("", {"input": user("a") * 21}, "input"),
        ("?dialect=gemini", {"messages": user("b")}, "dialect"),
    ],
)  # fmt: skip
def test_a_refusal_names_the_field_in_the_bodys_own_api(scripted, path, query, body, param):
    assert refusal(scripted, path + query, **body)["param"] == param
