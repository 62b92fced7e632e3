import base64
import io
import json
from datetime import UTC, datetime

import pytest
from PIL import Image as Pixels

from app.api.ollama.messages import OllamaMessage, OllamaTool, to_messages
from app.core.jobs import Generate
from app.core.prompt import Image, Prompt, Text
from tests.api.wire import CHAT, pending, post, user
from tests.e2e.server import serve_scripted
from tests.fakes.pool import Reply, jobs_of, write_script

STOCK = {"function": {"name": "stock", "parameters": {"properties": {"sku": {"type": "string"}}}}}
DURATIONS = ("total_duration", "load_duration", "prompt_eval_duration", "eval_duration")


def lines(server, path="/api/chat", **body):
    response = server.http.post(path, json={"model": "chat", **body})
    assert response.headers["content-type"] == "application/x-ndjson", response.text
    assert response.text.endswith("}\n")
    return [json.loads(line) for line in response.text.splitlines()]


def whole(server, path="/api/chat", **body):
    return post(server, path, **{"model": "chat", "stream": False, **body})


def text_of(job):
    return "".join(each.text for each in job.prompt.segments if isinstance(each, Text))


def test_a_chat_streams_by_default_and_ends_with_its_totals(scripted):
    *chunks, last = lines(scripted, model="CHAT:latest", messages=user("Hi"))
    assert "".join(chunk["message"]["content"] for chunk in chunks) == "Hello there."
    assert {(chunk["model"], chunk["done"]) for chunk in chunks} == {("CHAT:latest", False)}
    assert (last["done"], last["done_reason"], last["eval_count"]) == (True, "stop", 3)
    assert last["prompt_eval_count"] == len(text_of(scripted.last_job()))
    assert all(type(last[name]) is int and last[name] > 0 for name in DURATIONS)
    assert datetime.fromisoformat(last["created_at"]).tzinfo == UTC


def test_thinking_is_kept_apart(scripted):
    expected = {"role": "assistant", "content": "It is 4.", "thinking": "Let me see."}
    assert whole(scripted, messages=user("Think"), think=True)["message"] == expected
    chunks = lines(scripted, "/api/generate", prompt="Think", think="high")
    assert "".join(chunk.get("thinking", "") for chunk in chunks) == "Let me see."
    assert "".join(chunk["response"] for chunk in chunks) == "It is 4."


def test_tool_calls_arrive_whole_and_a_cut_one_comes_as_text(scripted):
    def calls(chunks):
        return [c["function"] for chunk in chunks for c in chunk["message"].get("tool_calls", [])]

    asked = {"messages": user("Check stock"), "tools": [STOCK]}
    expected = [
        {"index": index, "name": "stock", "arguments": {"sku": sku}}
        for index, sku in enumerate(["A1", "B2"])
    ]
    assert calls(lines(scripted, **asked)) == calls([whole(scripted, **asked)]) == expected
    asked["options"] = {"num_predict": 11}
    for cut in lines(scripted, **asked), [whole(scripted, **asked)]:
        assert (calls(cut), cut[-1]["done_reason"]) == (expected[:1], "length")
        text = "".join(chunk["message"]["content"] for chunk in cut)
        assert text.strip() == '{"name": "stock", "arguments": {"sku":'


def test_results_without_ids_find_their_calls():
    calls = [{"function": {"name": name, "arguments": {}}} for name in "aba"]
    results = [{"role": "TOOL", "tool_name": name} for name in ("b", "a", "")]
    history = [{"role": "assistant", "tool_calls": calls}, *results]
    asked, *answers = to_messages(map(OllamaMessage.model_validate, history))
    first, second, third = (call.id for call in asked.tool_calls)
    assert [answer.tool_call_id for answer in answers] == [second, first, third]
    assert len({first, second, third}) == 3


def test_the_schemas_of_ollamas_clients_become_json_schema():
    properties = {"a": {"type": "string, integer"}, "b": {"type": "", "enum": None}}
    function = {"name": "f", "parameters": {"required": None, "properties": properties}}
    assert OllamaTool(function=function).to_tool().parameters == {
        "properties": {"a": {"type": ["string", "integer"]}, "b": {}}
    }


def test_options_override_the_model_which_overrides_ollamas_defaults(scripted):
    whole(scripted, model="tuned", messages=user("Hi"), options={"top_k": 3, "stop": ["x"]})
    job = scripted.last_job("tuned")
    assert (job.sampling.top_k, job.sampling.temperature, job.sampling.top_p) == (3, 0.25, 0.9)
    assert (job.stopping.max_tokens, job.stopping.strings) == (2, ("x",))


def test_load_options_are_named_as_skipped(scripted):
    body = {"model": "chat", "prompt": "Hi", "options": {"num_gpu": 1, "num_ctx": 99, "new": 1}}
    assert scripted.http.post("/api/generate", json=body).headers["x-skipped-options"] == "num_gpu"


def test_generate_applies_the_template_unless_it_is_raw_or_fills_a_gap(scripted):
    picture = io.BytesIO()
    Pixels.new("RGB", (2, 2)).save(picture, "PNG")
    images = [base64.b64encode(picture.getvalue()).decode()]
    whole(scripted, "/api/generate", prompt="Hi", system="Be brief.", images=images, format="json")
    job = scripted.last_job()
    assert "system\nBe brief.<|im_end|>" in text_of(job)
    assert job.grammar and any(isinstance(each, Image) for each in job.prompt.segments)

    reply = whole(scripted, "/api/generate", prompt="Hi", raw=True, logprobs=True)
    assert [entry["token"] for entry in reply["logprobs"]] == ["Hello", " there", "."]
    job = scripted.last_job()
    assert (job.prompt, job.stopping.max_tokens) == (Prompt([Text("Hi")]), None)
    whole(scripted, "/api/generate", prompt="Hi", suffix="end")
    assert scripted.last_job().prompt == Prompt([Text("Hi")], suffix="end")


def test_old_turns_are_dropped_only_from_a_context_that_is_as_large_as_was_asked(scripted):
    old = [*user("old " * 1100), {"role": "assistant", "content": "Yes."}]
    asked = {"model": "chat", "messages": [*old, *user("Hi")]}
    whole(scripted, **asked, options={"num_ctx": 4096})
    assert "old" not in text_of(scripted.last_job())
    refused = scripted.http.post("/api/chat", json=asked | {"options": {"num_ctx": 8192}})
    assert (refused.status_code, "'num_ctx'" in refused.json()["error"]) == (400, True)
    assert scripted.http.post("/api/chat", json=asked | {"truncate": False}).status_code == 400
    assert whole(scripted, messages=user("Hi"), options={"num_ctx": 8192})["done"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "field", "options"),
    [("/api/chat", "messages", {}), ("/v1/responses", "input", {"truncation": "auto"})],
)
def test_a_prompt_that_fits_is_never_cut_and_a_cut_is_named(scripted, path, field, options, stream):
    def ask(length):
        turns = [*user("d" * length), {"role": "assistant", "content": "ok"}, *user("Summarise.")]
        body = {"model": "chat", field: turns, "stream": stream, **options}
        reply = scripted.http.post(path, json=body).raise_for_status()
        line = scripted.wait_for_log(f"id={reply.headers['x-request-id']}.*\n")[0]
        is_logged = "truncated=messages" in line
        return len(text_of(scripted.last_job())), reply.headers.get("x-truncated"), is_logged

    most = 4096 - ask(1)[0]
    assert ask(most) == (4095, None, False)
    tokens, *named = ask(most + 1)
    assert (tokens < 100, named) == (True, ["messages", True])


@pytest.mark.parametrize(
    ("path", "body", "status", "phrase"),
    [
        ("chat", {"model": "absent"}, 404, "not found"),
        ("chat", {"model": ""}, 400, "'model'"),
        ("chat", {"keep_alive": "soon"}, 400, "'keep_alive'"),
        ("chat", {"format": "xml"}, 400, "'format'"),
        ("chat", {"options": {"top_p": 7}}, 400, "'options.top_p'"),
        ("chat", {"model": "embed", "messages": user("Hi")}, 400, "is for embeddings"),
        ("generate", {"prompt": "a", "context": [1], "raw": True}, 400, "'context'"),
        ("generate", {"prompt": "a", "template": "{{ .Tools }}"}, 400, "'template'"),
        ("generate", {"prompt": "a", "raw": True, "system": "b"}, 400, "'system'"),
        ("create", {}, 400, "'create'"),
        ("push", {}, 400, "'push'"),
        ("pull", {"model": "someone/llama3"}, 400, "hf.co/OWNER"),
        ("other", {}, 404, "/api/other"),
    ],
)
def test_errors_have_ollamas_shape(scripted, path, body, status, phrase):
    response = scripted.http.post(f"/api/{path}", json={"model": "chat", **body})
    assert (response.status_code, list(response.json())) == (status, ["error"])
    assert phrase in response.json()["error"]


def test_a_stream_that_fails_ends_with_an_error(scripted):
    assert list(lines(scripted, messages=user("Fail"))[-1]) == ["error"]


def test_a_client_that_leaves_cancels_its_reply(scripted):
    with pending(scripted, "/api/generate", model="chat", prompt="Forever"):
        scripted.wait_until(lambda: scripted.model("chat")["running"])
    scripted.wait_until(lambda: not scripted.model("chat")["running"])


def test_embed_truncates_by_default(scripted):
    reply = post(scripted, "/api/embed", model="embed", input=["a", "b"], dimensions=4)
    assert [len(vector) for vector in reply["embeddings"]] == [4, 4]
    assert scripted.last_job("embed").truncation.to_fit
    post(scripted, "/api/embed", model="embed", input="ab", truncate=False)
    job = scripted.last_job("embed")
    assert (job.inputs, job.truncation.to_fit) == (["ab"], False)
    assert post(scripted, "/api/embed", model="embed", input="")["embeddings"] == []
    assert len(post(scripted, "/api/embeddings", model="embed", prompt="a")["embedding"]) == 8


def test_every_listed_name_works_in_both_dialects(scripted):
    names = [model["name"] for model in scripted.http.get("/api/tags").json()["models"]]
    assert {"chat:latest", "gpt-4o:latest", "owner/never-used:Q4_0"} <= set(names)
    assert post(scripted, CHAT, model="gpt-4o:latest", messages=user("Hi"))["model"] == "chat"
    shown = post(scripted, "/api/show", model="", name="hf.co/owner/never-used:q4_0")
    assert shown["parameters"].split() == ["num_ctx", "512"]
    assert scripted.model("owner/never-used:Q4_0")["state"] == "unloaded"


def test_keep_alive_loads_and_unloads_without_hurting_others(tmp_path):
    script = write_script(tmp_path / "chat", replies=[Reply(when="Wait", then="wait"), Reply()])
    models = {"chat": script, "pinned": {"source": script, "pinned": True}}
    with serve_scripted(models) as server:

        def loaded():
            listed = server.http.get("/api/ps").json()["models"]
            ends = {each["name"]: datetime.fromisoformat(each["expires_at"]) for each in listed}
            return {name: (end - datetime.now(UTC)).days for name, end in ends.items()}

        assert whole(server, keep_alive="60h")["done_reason"] == "load"
        whole(server, messages=user("Hi"))
        assert loaded() == {"chat:latest": 2}
        # A short chat is not sent to the worker just to be counted.
        assert [type(job) for job in jobs_of(script)] == [Generate]
        whole(server, keep_alive=-1)
        assert loaded()["chat:latest"] > 10_000

        with pending(server, "/api/generate", model="chat", prompt="Wait"):
            server.wait_until(lambda: server.model("chat")["running"])
            assert whole(server, "/api/generate", keep_alive=0)["done_reason"] == "unload"
            assert server.model("chat")["running"] == 1
        server.wait_until(lambda: not loaded())

        for model in models:
            reply = whole(server, model=model, messages=user("Hi"), keep_alive="0s")
            assert reply["message"]["content"] == "Hello there."
        assert list(loaded()) == ["pinned:latest"]


def test_keys_and_limits_apply(tmp_path):
    keys = {"api_keys": ["u" * 24], "admin_key": "a" * 24}
    models = {"chat": write_script(tmp_path / "chat")}
    with serve_scripted(models, key="u" * 24, server=keys, limits={"body_size": 2048}) as server:

        def status(method, path, key, model="chat"):
            headers = {"authorization": f"Bearer {key * 24}"}
            reply = server.http.request(method, path, json={"model": model}, headers=headers)
            assert isinstance(reply.json().get("error", ""), str)
            return reply.status_code

        assert [status("POST", "/api/chat", key) for key in "xu"] == [401, 200]
        for path in ("/api/pull", "/v1/api/pull"):
            assert [status("POST", path, key) for key in "xua"] == [401, 403, 200]
        assert [status("DELETE", "/api/delete", key) for key in "xua"] == [401, 403, 400]
        assert status("DELETE", "/api/delete", "a", "m" * 4096) == 413
        assert [status("POST", "/api/blobs/x", key, "m" * 4096) for key in "xu"] == [401, 400]
