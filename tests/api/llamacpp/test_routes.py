import json
import math

import pytest

from tests.api.wire import CHAT, COMPLETIONS, post, refusal, user
from tests.e2e.server import serve, serve_scripted
from tests.fakes.pool import jobs_of, write_script
from tests.fakes.tiny_models import write_tiny_model

# What SillyTavern sends on its defaults, less the fields that only other servers know.
TAVERN = {
    "prompt": "Once",
    "max_tokens": 2,
    "n_predict": 2,
    "samplers": ["penalties", "dry", "top_n_sigma", "top_k", "typical_p", "tfs_z", "top_p",
                 "min_p", "xtc", "temperature", "adaptive_p"],
    "adaptive_target": -0.01,
    "adaptive_decay": 0.9,
    "dry_sequence_breakers": '["\\n", ":", "\\"", "*", "!"]',
    "dry_penalty_last_n": 0,
    "mirostat": 0,
    "mirostat_mode": 0,
    "min_keep": 0,
    "top_a": 0,
    "logit_bias": [[5, False]],
    "grammar": "",
    "cache_prompt": True,
}  # fmt: skip
GREEDY = {"temperature": 0, "n_predict": 6, "ignore_eos": True}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    chat = write_tiny_model(folder / "chat.gguf", add_bos=True, context=512)
    embed = {"source": write_tiny_model(folder / "embed.gguf", "bert"), "context": 32}
    models = {
        "chat": {"source": chat, "context": 256, "defaults": {"top_k": 7}},
        "embed": embed,
        "cuts": {**embed, "defaults": {"truncate": True}},
    }
    with serve(models) as server:
        yield server


def stream(server, **body):
    text = server.http.post("/completion", json={**body, "stream": True}).text
    return [json.loads(event.removeprefix("data: ")) for event in text.split("\n\n")[:-1]]


@pytest.mark.parametrize("path", ["/completion", COMPLETIONS, CHAT])
def test_sillytaverns_fields_are_other_names_for_ours(scripted, path):
    post(scripted, path, **TAVERN, messages=user("Hi"))
    job = scripted.last_job()
    assert (job.stopping.max_tokens, job.sampling.logit_bias) == (2, {5: -100})
    assert job.sampling.dry_sequence_breakers == ("\n", ":", '"', "*", "!")
    assert job.sampling.samplers[4:] == ("typ_p", "tfs_z", "top_p", "min_p", "xtc", "temperature")
    body = TAVERN | {"adaptive_target": 0.5, "messages": user("Hi")}
    assert refusal(scripted, path, **body)["param"] == "adaptive_target"


@pytest.mark.parametrize(
    ("fields", "limit", "mirostat"),
    [({"n_predict": -1, "max_tokens": 2}, 2, 0), ({"n_predict": 1, "mirostat_mode": 2}, 1, 2)],
)
def test_another_name_wins_unless_it_asks_for_nothing(scripted, fields, limit, mirostat):
    post(scripted, COMPLETIONS, prompt="Hi", **fields)
    job = scripted.last_job()
    assert (job.stopping.max_tokens, job.sampling.mirostat) == (limit, mirostat)


@pytest.mark.parametrize(
    ("fields", "biases"),
    [
        ({"logit_bias": {"ab": 2, "98": 3}}, {97: 2, 98: 3}),
        ({"logit_bias": [["a", False], [7, 1]]}, {97: -100, 7: 1}),
        ({"logit_bias": {"12": 2}, "logit_bias_type": "tokens"}, {49: 2, 50: 2}),
    ],
)
def test_a_text_biases_each_of_its_tokens(scripted, fields, biases):
    for path in (CHAT, "/completion"):
        post(scripted, path, prompt="Hi", messages=user("Hi"), **fields)
        assert scripted.last_job().sampling.logit_bias == biases


def test_a_completion_is_the_same_streamed_or_not_and_as_openais(tiny):
    whole = post(tiny, "/completion", prompt="Once", return_tokens=True, n_keep=-1, **GREEDY)
    *chunks, last = stream(tiny, prompt="Once", **GREEDY)
    assert "".join(chunk["content"] for chunk in chunks) == whole["content"]
    assert [token for chunk in chunks for token in chunk["tokens"]] == whole["tokens"]
    assert (last["stop"], last["stop_type"], last["tokens_predicted"]) == (True, "limit", 6)
    assert last["prompt"].endswith("Once")
    settings = last["generation_settings"]
    assert (settings["n_predict"], settings["top_k"], settings["min_p"]) == (6, 7, 0.05)
    (choice,) = post(tiny, COMPLETIONS, prompt="Once", logprobs=0, **GREEDY)["choices"]
    assert choice["text"] == whole["content"]
    scored = [
        c["completion_probabilities"] for c in stream(tiny, prompt="Once", n_probs=2, **GREEDY)[:-1]
    ]
    assert [each["id"] for (each,) in scored] == whole["tokens"]
    logprobs = [each["logprob"] for (each,) in scored]
    assert logprobs == pytest.approx(choice["logprobs"]["token_logprobs"], abs=0.01)


def test_every_form_of_a_prompt_is_counted_by_itself(tiny):
    ids = post(tiny, "/extras/tokenize", input="Once more")["tokens"]
    head = post(tiny, "/tokenize", prompt="Once")["tokens"]
    forms = ["Once more", ids, {"prompt_string": "Once more"}, [*head, " more"], "Once"]
    *same, short = post(tiny, "/completion", prompt=forms, **GREEDY)
    assert {(r["prompt"], r["tokens_evaluated"], r["tokens_predicted"]) for r in same} == {
        (same[0]["prompt"], len(ids), 6)
    }
    assert short["tokens_evaluated"] == len(head)
    assert post(tiny, "/extras/tokenize/count", input="Once more") == {"count": len(ids)}
    assert post(tiny, "/extras/detokenize", tokens=ids) == {"text": "Once more"}


def test_cache_prompt_false_reuses_nothing(tiny):
    def cached(**fields):
        return post(tiny, "/completion", prompt="a b " * 20, **GREEDY, **fields)["timings"][
            "cache_n"
        ]

    cached()
    assert cached() > 0 == cached(cache_prompt=False) == cached(cache_prompt=False)


def test_probabilities_after_sampling_are_the_raw_ones_cut_and_heated(tiny):
    body = {"prompt": "Once", "n_predict": 1, "n_probs": 5, "top_k": 3, "top_p": 1, "min_p": 0}
    (raw,) = post(tiny, "/completion", **body)["completion_probabilities"]
    weights = {each["id"]: math.exp(each["logprob"] / 2) for each in raw["top_logprobs"][:3]}
    reply = post(tiny, "/completion", **body, temperature=2, post_sampling_probs=True)
    (left,) = reply["completion_probabilities"]
    expected = {token: weight / sum(weights.values()) for token, weight in weights.items()}
    assert {each["id"]: each["prob"] for each in left["top_probs"]} == pytest.approx(expected, 0.01)
    assert left["prob"] == pytest.approx(expected[left["id"]], 0.01)
    forced = {**body, "n_predict": 4, "grammar": 'root ::= "a b"', "temperature": 0}
    reply = post(tiny, "/completion", **forced, post_sampling_probs=True)
    assert {each["prob"] for each in reply["completion_probabilities"]} == {1}


def test_props_and_meta_give_the_served_context(tiny):
    props = tiny.http.get("/props").json()
    defaults = props["default_generation_settings"]
    assert (defaults["n_ctx"], defaults["params"]["top_k"], props["model_path"]) == (256, 7, "chat")
    assert "<|im_start|>" in props["chat_template"]
    meta = tiny.http.get("/v1/models").json()["data"][0]["meta"]
    size = tiny.http.get("/tokenizer_info").json()["vocab_size"]
    assert (meta["n_ctx"], meta["n_ctx_train"], meta["n_embd"], meta["n_vocab"]) == (
        256,
        512,
        64,
        size,
    )


def test_props_can_be_told_to_load_nothing(scripted):
    query = {"model": "owner/never-used:Q4_0", "autoload": "false"}
    assert scripted.http.get("/props", params=query).json()["error"]["param"] == "autoload"


def test_a_chats_tokens_are_counted_and_its_prompt_shown(tiny):
    reply = post(tiny, CHAT, messages=user("Hi"), max_tokens=1, verbose=True)
    counted = post(tiny, "/chat/completions/input_tokens", messages=user("Hi"))
    assert counted["input_tokens"] == reply["usage"]["prompt_tokens"]
    assert reply["__verbose"] == post(tiny, "/apply-template", messages=user("Hi"))


def test_a_deferred_tool_is_shown_where_a_message_names_it(scripted):
    tools = [{"function": {"name": "find"}}, {"function": {"name": "buy", "defer_loading": True}}]
    tools[1]["function"]["description"] = "Pays."
    call = {"id": "a", "function": {"name": "find"}}
    found = {
        "role": "tool",
        "tool_call_id": "a",
        "content": [{"type": "tool_reference", "name": "buy"}],
    }
    later = [*user("Milk?"), {"role": "assistant", "tool_calls": [call]}, found]
    before, after = (
        post(scripted, "/apply-template", messages=each, tools=tools)["prompt"]
        for each in (later[:1], later)
    )
    assert "Pays." not in before
    assert after.index("Milk?") < after.index("Pays.")


def test_a_turn_cannot_be_both_started_and_continued(scripted):
    both = {"add_generation_prompt": True, "continue_final_message": True}
    assert refusal(scripted, CHAT, messages=user("Hi"), **both)["param"] == "add_generation_prompt"


def test_an_overflow_has_llama_servers_type_on_its_paths(tiny):
    body = {"prompt": [5] * 300}
    error = tiny.http.post("/completion", json=body).json()["error"]
    sizes = error["type"], error["n_prompt_tokens"], error["n_ctx"], error["code"]
    assert sizes == ("exceed_context_size_error", 300, 256, "context_length_exceeded")
    assert refusal(tiny, COMPLETIONS, **body)["type"] == "invalid_request_error"


def test_embeddings_in_llama_servers_forms(tiny):
    (plain,) = post(tiny, "/v1/embeddings", model="embed", input="a b")["data"]
    ids = post(tiny, "/extras/tokenize", model="embed", input="a b")["tokens"]
    parts = {"content": [{"type": "text", "text": "a "}, {"type": "text", "text": "b"}]}
    for path, content in (("/embedding", [ids]), ("/embeddings", ["a b", ids, parts])):
        for index, each in enumerate(post(tiny, path, model="embed", content=content)):
            vector = pytest.approx(plain["embedding"], abs=1e-3)
            assert each == {"index": index, "embedding": [vector]}


@pytest.mark.parametrize("content", [[[]], [[1], []]])
def test_an_empty_list_of_ids_is_refused(tiny, content):
    for path in "/embedding", "/v1/embeddings":
        assert "empty" in refusal(tiny, path, model="embed", content=content)["message"]


def test_a_model_can_truncate_by_default(tiny):
    body = {"input": "a b " * 40}
    assert "`truncate = true`" in refusal(tiny, "/v1/embeddings", model="embed", **body)["message"]
    assert post(tiny, "/v1/embeddings", model="cuts", **body)["usage"]["prompt_tokens"] == 32
    assert post(tiny, "/api/embeddings", model="cuts", prompt=body["input"])["embedding"]
    refusal(tiny, "/v1/embeddings", model="cuts", truncate=False, **body)


def test_a_lone_reranker_truncates_by_default_and_tokenises(tmp_path):
    source = write_script(tmp_path / "rerank", task="rerank")
    with serve_scripted({"rerank": {"source": source, "defaults": {"truncate": True}}}) as server:
        ranked = post(server, "/v1/reranking", query="a", documents=["b", "aa"])["results"]
        assert jobs_of(source)[-1].truncation.to_fit
        assert post(server, "/reranking", query="a", texts=["b", "aa"], return_text=True) == [
            {"index": 1, "score": ranked[0]["relevance_score"], "text": "aa"},
            {"index": 0, "score": 0.5, "text": "b"},
        ]
        assert post(server, "/tokenize", content="a")["tokens"] == [97]


@pytest.mark.parametrize(
    ("method", "path", "advice"),
    [
        ("POST", "/v1/audio/transcriptions", "serves no audio"),
        ("POST", "/audio/translations", "serves no audio"),
        ("POST", "/v1/images/edits", "no images"),
        ("GET", "/slots", "no slots"),
        ("POST", "/slots/0?action=save", "no slots"),
        ("GET", "/lora-adapters", "NAME:ADAPTER"),
        ("POST", "/props", "configuration"),
        ("POST", "/models/load", "/admin/models"),
    ],
)
def test_what_is_not_served_is_named_whatever_the_body(scripted, method, path, advice):
    reply = scripted.http.request(method, path, files={"file": b"RIFF\xff\xfe"})
    assert reply.status_code == 404
    assert advice in reply.json()["error"]["message"]
