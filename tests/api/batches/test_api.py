"""Files and batches on one shared server: what is accepted, what comes back, and who sees it."""

import json
import stat

import openai
import pytest

from tests.api.batches.helpers import CHAT, ids, jsonl, line, results, submit, upload, wait
from tests.api.conftest import REPLIES
from tests.e2e.server import serve_scripted
from tests.fakes.pool import jobs_of, write_script

STOCK = {"name": "stock", "parameters": {"type": "object", "properties": {"sku": {}}}}
OTHER = {"authorization": "Bearer other"}
FORM = {"content-type": "multipart/form-data; boundary=b"}
PART = '--b\r\nContent-Disposition: form-data; name="{}"\r\n\r\n{}\r\n'
FILE = PART.format('file"; filename="a', "x")
PURPOSE = PART.format("purpose", "batch")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("batches")
    chat = write_script(folder / "chat", replies=REPLIES, cached_tokens=2)
    models = {"chat": chat, "embed": write_script(folder / "embed", task="embed")}
    table = {"api_keys": {"me": "me", "other": "other"}, "state_dir": folder / "state"}
    limits = {"body_size": "64KiB", "file_size": "1MiB", "stored_responses": "16KiB"}
    with serve_scripted(models, key="me", server=table, limits=limits) as server:
        server.script, server.folder = chat, folder / "state"
        yield server


def steady(value):
    """A reply without what differs between two sendings of one request."""
    if isinstance(value, list):
        return [steady(each) for each in value]
    if isinstance(value, dict):
        varying = ("id", "call_id", "created", "created_at", "completed_at", "service_tier")
        return {name: steady(each) for name, each in value.items() if name not in varying}
    return value


def says(text):
    return [{"role": "user", "content": text}]


@pytest.mark.parametrize(
    ("endpoint", "bodies"),
    [
        (
            CHAT,
            [
                {"messages": says("Think"), "n": 2, "logprobs": True},
                {
                    "messages": says("Check stock"),
                    "tools": [{"type": "function", "function": STOCK}],
                },
                {"messages": says("Line breaks")},
                {"messages": says("Half of \ud83d")},
                {"messages": says("Hi"), "response_format": {"type": "json_object"}},
                {"messages": says("Hi"), "response_format": {"type": "json_schema"}},
                {"messages": says("Hi"), "temperature": "hot"},
                {"messages": says("Hi"), "audio": {}},
                {"messages": says("Hi"), "model": "missing"},
                {"messages": says("Hi"), "model": ["chat"]},
                {"messages": says("Hi"), "model": "embed"},
                {"messages": says("x" * 5000)},
                {"messages": says("x" * 66_000)},
                {"messages": says("Fail")},
                {"messages": json.loads("[" * 150 + "]" * 150)},
                {},
            ],
        ),
        ("/v1/completions", [{"prompt": ["a", "b"], "echo": True}, {"prompt": [[]]}]),
        ("/v1/embeddings", [{"input": ["a", "bb"]}, {"input": "a", "dimensions": 99}]),
        (
            "/v1/responses",
            [
                {"input": "Think", "store": False},
                {"input": "Check stock", "tools": [{"type": "function", **STOCK}], "store": False},
                {"input": "Hi", "tools": [{"type": "web_search"}], "store": False},
                {"input": "Hi", "previous_response_id": "resp_0"},
            ],
        ),
    ],
)
def test_a_line_gets_what_the_same_request_gets(server, endpoint, bodies):
    lines = [{"custom_id": str(n), "url": endpoint, "body": body} for n, body in enumerate(bodies)]
    batch, output, errors = results(server, submit(server, lines, endpoint))

    assert batch.status == "completed"
    assert {each["response"]["status_code"] for each in output} == {200}
    assert 200 not in {each["response"]["status_code"] for each in errors} != set()
    for record in output + errors:
        direct = server.http.post(endpoint, content=json.dumps(bodies[int(record["custom_id"])]))
        response = record["response"]
        assert response["status_code"] == direct.status_code
        assert steady(response["body"]) == steady(direct.json())
        skipped = response.get("headers", {}).get("x-skipped-tools")
        assert skipped == direct.headers.get("x-skipped-tools")


def test_a_batch_adds_up_its_usage_and_keeps_what_it_was_given(server):
    expiry = {"anchor": "created_at", "seconds": 3600}
    lines = [line(1, "Think"), line(2), line(3, model="missing")]
    created = submit(server, lines, metadata={"job": "é"}, output_expires_after=expiry)
    batch, output, _ = results(server, created)

    used = [each["response"]["body"]["usage"] for each in output]
    assert batch.usage.to_dict() == {
        "input_tokens": sum(each["prompt_tokens"] for each in used),
        "input_tokens_details": {"cached_tokens": 4},
        "output_tokens": 9,
        "output_tokens_details": {
            "reasoning_tokens": used[0]["completion_tokens_details"]["reasoning_tokens"]
        },
        "total_tokens": sum(each["total_tokens"] for each in used),
    }
    assert batch.usage.output_tokens_details.reasoning_tokens
    assert (created.status, batch.model, batch.metadata) == ("validating", "chat", {"job": "é"})
    assert batch.created_at <= batch.in_progress_at <= batch.completed_at < batch.expires_at
    assert set(batch.model_extra) == {"paused"}
    file = server.openai.files.retrieve(batch.output_file_id)
    assert (file.purpose, file.expires_at - file.created_at) == ("batch_output", 3600)
    assert file.bytes == len(server.openai.files.content(file.id).content)
    with pytest.raises(openai.BadRequestError, match="already 'completed'"):
        server.openai.batches.cancel(batch.id)


def test_a_bad_line_fails_alone_by_its_number(server):
    bad = {
        "not JSON": "invalid_json_line",
        "[1]": "invalid_json_line",
        '{"body": ' + "[" * 30_000: "invalid_json_line",
        '{"custom_id": "\udcff"}': "invalid_custom_id",
        json.dumps({"body": {}}): "invalid_custom_id",
        json.dumps(line("first")): "duplicate_custom_id",
        json.dumps(line("a") | {"method": "GET"}): "invalid_method",
        json.dumps(line("b") | {"url": "/admin/reload"}): "invalid_url",
        json.dumps(line("c") | {"body": "text"}): "invalid_body",
        json.dumps(line("d", stream=True)): "unsupported_parameter",
        json.dumps(line("e", stream="yes", model=1)): "unsupported_parameter",
        json.dumps(line("f", "x" * 100_000)): "request_too_large",
    }
    text = jsonl([line("first"), "", *bad, line("last")])
    _, output, errors = results(server, submit(server, text.encode(errors="surrogateescape")))

    assert ids(output) == ["first", "last"]
    assert [each["error"]["code"] for each in errors] == list(bad.values())
    for number, each in enumerate(errors, 3):
        assert each["error"]["message"].startswith(f"Line {number}: ")
        assert (each["line"], each["response"]) == (number, None)


@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8-sig", "\r\n"), ("utf-16", "\r\n \r\n"), ("utf-8", "\r"), ("utf-8", "\n\ufeff")],
)
def test_a_file_is_read_as_any_system_saves_it(server, encoding, newline):
    texts = ["zébra 🦓" * 20, "a\u2028b", "mule"]
    lines = [line(text, url="/v1/completions", prompt=text, echo=True) for text in texts]
    data = newline.join(json.dumps(each, ensure_ascii=False) for each in lines).encode(encoding)
    batch, output, _ = results(server, submit(server, data, "/v1/completions"))

    assert ids(output) == texts
    echoes = [each["response"]["body"]["choices"][0]["text"] for each in output]
    assert echoes == [f"{text}Hello there." for text in texts]
    assert server.openai.files.content(batch.input_file_id).content == data


def test_prompts_that_begin_alike_are_sent_together(server):
    def asked(n):
        system = {"role": "system", "content": f"Rules {n % 3}. " * 30}
        return line(n, messages=[system, *says(f"Text {n // 3 % 2}. " * 30 + str(n))])

    results(server, submit(server, [asked(n) for n in range(60)]))

    texts = ["".join(s.text for s in job.prompt.segments) for job in jobs_of(server.script)[-60:]]
    groups = [(text.split("Rules ")[1][0], text.split("Text ")[1][0]) for text in texts]
    # Two threads render prompts, so neighbours can change places.
    for group in set(groups):
        places = [place for place, each in enumerate(groups) if each == group]
        assert places[-2] - places[1] < 16


def test_a_batch_s_responses_are_stored_but_displace_none_of_its_key_s(server):
    own = server.openai.responses.create(input="Mine")
    lines = [line(n, url="/v1/responses", input="Hi") for n in range(30)]
    _, output, _ = results(server, submit(server, lines, "/v1/responses"))

    bodies = [each["response"]["body"] for each in output]
    assert {body["store"] for body in bodies} == {True, False}
    for kept in (own.id, *(body["id"] for body in bodies if body["store"])):
        assert server.openai.responses.retrieve(kept).id == kept


def test_lists_go_on_after_a_file_that_was_deleted(server):
    made = [upload(server, b"x", purpose="user_data").id for _ in range(5)]
    files = server.openai.files

    assert [file.id for file in files.list(purpose="user_data", limit=2, order="asc")] == made
    deleted = [files.delete(file.id).id for file in files.list(purpose="user_data", limit=2)]
    assert deleted == made[::-1]
    assert not any((server.folder / "files" / each).exists() for each in made)
    with pytest.raises(openai.NotFoundError):
        files.content(made[0])
    batches = [submit(server, [line(1)]).id for _ in range(3)]
    assert [batch.id for batch in server.openai.batches.list(limit=2)][:3] == batches[::-1]


def test_files_and_batches_are_private(server):
    batch = wait(server, submit(server, [line(1)]))
    http, output = server.http, f"/v1/files/{batch.output_file_id}"
    again = {"input_file_id": batch.input_file_id, "endpoint": CHAT}

    for path in (output, f"{output}/content", f"/v1/batches/{batch.id}"):
        assert [http.get(path, headers=OTHER).status_code, http.get(path).status_code] == [404, 200]
    assert http.delete(output, headers=OTHER).status_code == 404
    assert http.post(f"/v1/batches/{batch.id}/cancel", headers=OTHER).status_code == 404
    assert http.post("/v1/batches", json=again, headers=OTHER).status_code == 404
    for path in ("/v1/files", "/v1/batches"):
        assert http.get(path, headers=OTHER).json()["data"] == []
    modes = {stat.S_IMODE(path.stat().st_mode) for path in (server.folder / "files").glob("file*")}
    modes |= {stat.S_IMODE(path.stat().st_mode) for path in server.folder.glob(f"*/{batch.id}*")}
    assert modes == {0o600}


def test_a_file_s_name_stays_text(server):
    name = '../<b>é";\\.html'
    file = server.openai.files.create(file=(name, b"<script>"), purpose="batch")
    reply = server.http.get(f"/files/{file.id}/content")

    assert reply.content == b"<script>"
    assert reply.headers["content-type"] == "application/octet-stream"
    assert reply.headers["content-disposition"].startswith("attachment; ")
    assert file.filename.startswith("../<b>é")


@pytest.mark.parametrize(
    ("form", "status", "words"),
    [
        (f"{FILE}--b--", 400, "'purpose'"),
        (f"{PURPOSE}--b--", 400, "no file"),
        (f"{PURPOSE}{FILE}", 400, "cut short"),
        (f"{PURPOSE}{FILE}{FILE}--b--", 400, "several files"),
        ("nonsense", 400, "malformed"),
        (f"{PURPOSE}{FILE}{PART.format('expires_after[seconds]', 5)}--b--", 400, "3600"),
        (PART.format("note", "x" * 70_000), 413, "other fields"),
        (PURPOSE + FILE + "x" * 2**20, 413, "limits.file_size"),
        (PURPOSE + FILE + "x" * 2**21, 413, "limits.file_size"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_bad_upload_is_refused_and_leaves_nothing(server, form, status, words):
    before = server.http.get("/v1/files").json()["data"]
    reply = server.http.post("/v1/files", content=form, headers=FORM)

    assert (reply.status_code, words in reply.text) == (status, True), reply.text
    assert not list(server.folder.glob("files/*.part"))
    uploads = server.http.get("/v1/files?purpose=batch").json()["data"]
    assert all(each in before for each in uploads)


@pytest.mark.parametrize(
    ("content", "options", "words"),
    [
        (b"\n \n", {}, "is empty"),
        (b"{}\n" * 50_001, {}, "more than 50,000 requests"),
        (b"\n" * 2**20, {}, "empty ones included"),
        (b"\xff\xfe\x00\xd8a\x00", {}, "not text"),
        (b"{}", {"endpoint": "/v1/moderations"}, "'endpoint'"),
        (b"{}", {"completion_window": "8d"}, "at most 7d"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_batch_that_cannot_run_is_refused_at_once(server, content, options, words):
    with pytest.raises(openai.BadRequestError) as refusal:
        submit(server, content, **options)
    assert words in refusal.value.body["message"]


def test_a_file_may_be_larger_than_a_body_but_must_be_for_a_batch(server):
    file = upload(server, b"x" * 2**20, purpose="vision", expires_after={"seconds": 7200})

    assert (file.bytes, file.expires_at - file.created_at) == (2**20, 7200)
    with pytest.raises(openai.BadRequestError, match="purpose"):
        submit(server, file)
    assert "not a form" in server.http.post("/v1/files", json={}).text
