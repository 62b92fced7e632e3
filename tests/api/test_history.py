"""What cannot be read is refused while it is new, and never fails a later turn."""

import base64

import pytest

from app.core.prompt import Text
from tests.api.wire import CHAT
from tests.e2e.server import serve_scripted
from tests.fakes.agent import TEMPLATE, png_base64, write_agent
from tests.fakes.pool import jobs_of

NOTE = "cannot be shown to you"
# It shows only what users and assistants wrote, and the length of anything else.
FORGETFUL = (
    "{% for m in messages %}{{ m.content if '<tool_response>' not in m.content "
    "else m.content | length }}{% endfor %}"
)


def encode(data):
    return base64.b64encode(data).decode()


class Chat:
    path, field, text_type = CHAT, "messages", "text"

    def say(self, role, *parts):
        wrapped = [{"type": self.text_type, "text": p} if isinstance(p, str) else p for p in parts]
        return {"role": role, "content": wrapped}

    def image(self, data):
        return self.link(f"data:image/png;base64,{data}")

    def link(self, url):
        return {"type": "image_url", "image_url": {"url": url}}

    def file(self, media_type, data):
        return {"type": "file", "file": {"file_data": f"data:{media_type};base64,{encode(data)}"}}

    def upload(self):
        return {"type": "file", "file": {"file_id": "f"}}

    def result(self, *parts):
        call = {"id": "a", "function": {"name": "read", "arguments": "{}"}}
        asked = {"role": "assistant", "tool_calls": [call]}
        return [asked, {**self.say("tool", *parts), "tool_call_id": "a"}]

    def foreign(self):
        blocks = [{"type": "redacted_thinking", "data": "secret"}, "Found."]
        return [
            {**self.say("assistant", *blocks), "audio": {"id": "a"}}
        ], "audio, redacted_thinking"


class Responses(Chat):
    path, field, text_type = "/v1/responses", "input", "input_text"

    def link(self, url):
        return {"type": "input_image", "image_url": url}

    def file(self, media_type, data):
        return {"type": "input_file", **super().file(media_type, data)["file"]}

    def upload(self):
        return {"type": "input_file", "file_id": "f"}

    def result(self, *parts):
        output = self.say("tool", *parts)["content"]
        return [
            {"type": "function_call", "call_id": "a", "name": "read", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": output},
        ]

    def foreign(self):
        items = [
            {"type": "reasoning", "summary": [], "encrypted_content": "secret"},
            {"type": "web_search_call", "id": "ws_1", "action": {"query": "secret"}},
            self.say("assistant", "Found."),
        ]
        return items, "encrypted_content, web_search_call"


class Anthropic(Chat):
    path = "/v1/messages"

    def image(self, data):
        source = {"type": "base64", "media_type": "image/png", "data": data}
        return {"type": "image", "source": source}

    def link(self, url):
        return {"type": "image", "source": {"type": "url", "url": url}}

    def file(self, media_type, data):
        source = {"type": "base64", "media_type": media_type, "data": encode(data)}
        return {"type": "document", "source": source}

    def upload(self):
        return {"type": "document", "source": {"type": "file", "file_id": "f"}}

    def result(self, *parts):
        content = self.say("user", *parts)["content"]
        return [
            self.say("assistant", {"type": "tool_use", "id": "a", "name": "read", "input": {}}),
            self.say("user", {"type": "tool_result", "tool_use_id": "a", "content": content}),
        ]

    def foreign(self):
        blocks = [
            {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"q": "secret"}},
            {"type": "web_search_tool_result", "tool_use_id": "s", "content": []},
        ]
        return [self.say("assistant", *blocks, "Found.")], "server_tool_use, web_search_tool_result"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("history")
    models = {
        "sees": write_agent(folder / "sees"),
        "blind": write_agent(folder / "blind", vision=False),
        "forgets": write_agent(folder / "forgets", chat_template=FORGETFUL),
        "hinted": write_agent(folder / "hinted", chat_template="{{ verbosity }}" + TEMPLATE),
    }
    with serve_scripted(models, limits={"images": 3}) as server:
        server.prompt = lambda model="sees": "".join(
            segment.text if isinstance(segment, Text) else "[image]"
            for segment in jobs_of(models[model])[-1].prompt.segments
        )
        yield server


@pytest.fixture(params=[Chat(), Responses(), Anthropic()], ids=lambda each: type(each).__name__)
def dialect(request, server):
    # The server's own address, which `image_hosts` does not allow.
    request.param.site = server.url
    return request.param


@pytest.fixture
def send(server, dialect):
    def send(*messages, model="sees", status=200, **fields):
        reply = server.http.post(
            dialect.path, json={"model": model, dialect.field: messages, **fields}
        )
        assert reply.status_code == status, reply.text
        return reply

    return send


# Each is a model, the part that it cannot read, and the header's name for that.
UNREADABLE = {
    "no projector": ("blind", lambda d: d.image(png_base64()), "image"),
    "damaged": ("sees", lambda d: d.image(png_base64()[:60]), "image"),
    "not base64": ("sees", lambda d: d.image("@"), "image"),
    "host not allowed": ("sees", lambda d: d.link(f"{d.site}/a.png"), "image"),
    "pdf": ("sees", lambda d: d.file("application/pdf", b"%PDF-1.4"), "pdf"),
    "binary": ("sees", lambda d: d.file("application/zip", b"PK\0\0"), "file"),
    "file id": ("sees", lambda d: d.upload(), "file"),
    "audio": ("sees", lambda d: {"type": "input_audio", "input_audio": {}}, "input_audio"),
}


@pytest.mark.parametrize("case", UNREADABLE)
def test_an_unreadable_part_is_refused_when_new_and_a_note_after(server, dialect, send, case):
    model, make, kind = UNREADABLE[case]
    part, say = make(dialect), dialect.say
    send(say("user", "Look.", part), model=model, status=400)
    for history in (
        [say("user", "Look.", part), say("assistant", "Well?"), say("user", "Hi")],
        # The client kept the message that was refused.
        [say("user", "Look.", part), say("user", "Hi")],
        [say("user", "Hi"), *dialect.result("Look.", part)],
    ):
        for stream in (False, True):
            assert send(*history, model=model, stream=stream).headers["x-replaced-parts"] == kind
            assert f"Look.\n[An attachment ({kind})" in server.prompt(model)


def test_a_sound_image_in_the_history_is_still_seen(server, dialect, send):
    good, bad = dialect.image(png_base64()), dialect.image("AAAA")
    assert "x-replaced-parts" not in send(dialect.say("user", "Hi"), *dialect.result(good)).headers
    send(dialect.say("user", "Hi"), *dialect.result(good, bad, "end"))
    assert (
        f"[image][An attachment (image) was left out here, because it {NOTE}.]" in server.prompt()
    )


def test_the_oldest_images_give_way_at_the_limit(server, dialect, send):
    image = dialect.image(png_base64())
    results = [message for n in range(4) for message in dialect.result(f"Shot {n}", image)]
    send(dialect.say("user", "Hi"), *results, dialect.say("user", "New", image))
    seen = [name in server.prompt() for name in ("1[image]", "2[image]", "3[image]", "New[image]")]
    assert (seen, server.prompt().count(NOTE)) == ([False, True, True, True], 2)


def test_an_image_that_the_template_has_no_place_for_is_replaced(server, dialect, send):
    image, say = dialect.image(png_base64()), dialect.say
    history = [say("user", "Old", image), *dialect.result(image), say("assistant", "So.")]
    reply = send(*history, say("user", "New", image), model="forgets")
    assert reply.headers["x-replaced-parts"] == "image"
    assert server.prompt("forgets").count("[image]") == 2


@pytest.mark.parametrize(
    ("media_type", "data", "text"),
    [
        ("text/plain", "Bogotá".encode(), "Bogotá"),
        ("text/plain", b"one \xff byte", "one \ufffd byte"),
        ("text/csv;charset=ISO-8859-1", b"Bogot\xe1", "Bogotá"),
        ("text/plain", "Bogotá".encode("utf-16"), "Bogotá"),
        ("application/octet-stream", b"print(1)", "print(1)"),
        ("image/png", base64.b64decode(png_base64()), "[image]"),
    ],
)
def test_a_file_is_read(server, dialect, send, media_type, data, text):
    reply = send(dialect.say("user", dialect.file(media_type, data)))
    assert f"user\n{text}<|im_end|>" in server.prompt()
    assert "x-replaced-parts" not in reply.headers


def test_a_file_may_be_bare_base64_and_keeps_its_name(server):
    part = {"type": "file", "file": {"file_data": encode(b"a,b"), "filename": "c.csv"}}
    server.http.post(CHAT, json={"model": "sees", "messages": [Chat().say("user", part)]})
    assert "user\nFile: c.csv\na,b<|im_end|>" in server.prompt()


@pytest.mark.parametrize("stream", [False, True])
def test_another_servers_history_is_skipped(server, dialect, send, stream):
    history, names = dialect.foreign()
    reply = send(dialect.say("user", "Look."), *history, dialect.say("user", "Hi"), stream=stream)
    assert reply.headers["x-skipped-history"] == names
    assert "assistant\nFound.<|im_end|>" in server.prompt()
    assert "secret" not in server.prompt()


def test_a_stored_response_keeps_what_was_skipped_or_replaced(server):
    dialect = Responses()
    history, names = dialect.foreign()
    items = [dialect.say("user", "Hi"), *history, *dialect.result(dialect.upload())]
    first = server.http.post(dialect.path, json={"model": "sees", "input": items}).json()
    following = {"model": "sees", "previous_response_id": first["id"]}
    headers = server.http.post(dialect.path, json={**following, "input": "More"}).headers
    assert (headers["x-skipped-history"], headers["x-replaced-parts"]) == (names, "file")
    new = [dialect.say("user", "More", dialect.upload())]
    refused = server.http.post(dialect.path, json={**following, "input": new})
    assert refused.json()["error"]["param"] == "input[0].content[1]"


@pytest.mark.parametrize(
    "part",
    [
        {"type": "thinking", "thinking": "Hm.", "signature": "x"},
        {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]},
        {"type": "reasoning", "text": "Hm."},
    ],
)
def test_a_chats_thinking_part_is_its_reasoning(server, part):
    say = Chat().say
    messages = [say("user", "Look."), say("assistant", part, "Found."), say("user", "Hi")]
    server.http.post(CHAT, json={"model": "sees", "messages": messages})
    assert "<think>Hm.</think>Found." in server.prompt()


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": [Chat().say("user", "Hi")], "verbosity": "low"}),
        (Responses.path, {"input": "Hi", "text": {"verbosity": "high"}}),
    ],
)
def test_verbosity_reaches_the_template(server, path, body):
    assert server.http.post(path, json={"model": "hinted", **body}).status_code == 200
    assert server.prompt("hinted").startswith(body.get("text", body)["verbosity"])
