import pytest

from app.api.errors import error_response
from app.core import errors
from tests.api.wire import CHAT, refusal, user


@pytest.mark.parametrize(
    ("error", "status", "headers"),
    [
        (errors.ContextOverflowError.of(8, 9), 400, {}),
        (errors.UnauthorizedError("x"), 401, {"www-authenticate": "Bearer"}),
        (errors.ModelNotFoundError("x"), 404, {}),
        (errors.TooLargeError("x"), 413, {}),
        (errors.OverloadedError("x", retry_after=0.2), 429, {"retry-after": "1"}),
        (errors.UnavailableError("x", retry_after=900), 503, {"retry-after": "120"}),
        (errors.SourceError("x"), 500, {"x-should-retry": "false"}),
        (errors.WorkerError("x"), 500, {}),
    ],
)
def test_statuses_and_retry_advice(error, status, headers):
    response = error_response(error, CHAT)
    advice = {name: text for name, text in response.headers.items() if "content" not in name}
    assert (response.status_code, advice) == (status, headers)


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"[]",
        b"null",
        b"{'messages': []}",
        b'{"messages": [',
        b'{"temperature": NaN}',
        b'{"temperature": 1e999}',
        b'{"messages": [{"role": "user", "content": "\\ud8zz"}]}',
    ],
)
def test_a_body_that_is_no_json_object(scripted, content):
    response = scripted.http.post(CHAT, content=content)
    assert response.status_code == 400
    assert "JSON" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("sent", "read"),
    [
        (r"done \ud83d", "done \ufffd"),
        (r"\uDE00 \ud83d\ude00", "\ufffd \U0001f600"),
        (r"\ud83d\ud83d\ude00\ude00", "\ufffd\U0001f600\ufffd"),
        (r"\\ud83d\ude00 \\\ud83d", "\\ud83d\ufffd \\\ufffd"),
    ],
)
def test_half_a_surrogate_pair_becomes_a_replacement_character(scripted, sent, read):
    body = '{"messages": [{"role": "user", "content": "TEXT"}]}'.replace("TEXT", sent)
    assert f"user\n{read}<" in scripted.http.post("/apply-template", content=body).json()["prompt"]


def test_a_load_refuses_a_setting_that_it_would_ignore(scripted):
    assert refusal(scripted, "/admin/models/load", model="chat", context=4096)["param"] == "context"


def test_wrong_routes_and_methods_get_the_envelope(scripted):
    assert refusal(scripted, "/v1/chat", 404)["code"] == "not_found"
    response = scripted.http.get(CHAT)
    assert (response.status_code, response.headers["allow"]) == (405, "POST")
    assert CHAT in response.json()["error"]["message"]


@pytest.mark.parametrize(
    "path", ["/v1/responses/compact", "/responses/compact", "/v1/models/chat/load", "/static/x"]
)
def test_an_unknown_route_is_not_taken_for_a_name_under_another(scripted, path):
    error = refusal(scripted, path, 404)
    assert (error["code"], path in error["message"]) == ("not_found", True)


def test_each_refusal_is_counted_once(scripted):
    def rejected():
        return scripted.metric("corral_requests_rejected_total")

    before = rejected()
    refusal(scripted, CHAT, messages=user("Hi"), top_p=2)
    refusal(scripted, CHAT, messages=user("Hi"), model="embed", stream=True)
    refusal(scripted, CHAT, 404, messages=user("Hi"), model="absent")
    assert rejected() == before + 3
    # This one became a job, and is counted among those.
    refusal(scripted, CHAT, messages=user("x" * 5000))
    assert rejected() == before + 3


@pytest.mark.parametrize(
    "fields",
    [
        {"top_p": 2},
        {"best_of": 2},
        {"messages": [{"content": "Hi"}]},
        {"messages": user("Hi") * 21},
        {"samplers": ["none"] * 20},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_large_body_is_refused_like_a_small_one(scripted, fields):
    body = {"messages": user("Hi"), **fields}
    assert refusal(scripted, CHAT, **body, padding="x" * 100_000) == refusal(scripted, CHAT, **body)
