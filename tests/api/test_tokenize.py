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
