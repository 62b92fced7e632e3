"""Keys, limits and the log, through a real server."""

import json
from contextlib import ExitStack

import pytest

from tests.e2e.server import serve_scripted
from tests.fakes.pool import Reply, jobs_of, write_script

ANN, BOB = "sk-of-ann", "sk-of-bob"


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    replies = [Reply(when="wait", then="wait"), Reply(pieces=["private", " answer"])]
    return write_script(tmp_path_factory.mktemp("access") / "m.json", replies=replies)


@pytest.fixture(scope="module")
def server(script):
    with serve_scripted(
        {"m": script},
        server={"log_format": "json", "log_level": "debug"},
        limits={"requests_per_key": 2, "body_size": "100kB"},
        env={"CORRAL_API_KEYS": json.dumps({"ann": ANN, "bob": BOB})},
        key=ANN,
    ) as server:
        yield server


def complete(server, key, **body):
    headers = {"authorization": f"Bearer {key}"}
    return server.http.post("/v1/completions", json={"prompt": "a", **body}, headers=headers)


def logged(server, reply):
    request_id = reply.headers["x-request-id"]
    server.wait_for_log(request_id)
    [line] = [json.loads(line) for line in server.log.splitlines() if request_id in line]
    return line


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_is_one_line_with_its_id_tokens_and_timings(server, stream):
    line = logged(server, complete(server, BOB, prompt="12345", stream=stream))
    expected = {"path": "/v1/completions", "status": 200, "caller": "bob", "model": "m"}
    assert expected.items() <= line.items()
    assert (line["prompt_tokens"], line["finish_reason"]) == (5, "stop")
    assert {"generated_tokens", "queue_ms", "prefill_ms", "decode_ms"} <= line.keys()
    assert line["total_ms"] >= line["first_token_ms"]


def test_the_log_is_all_json_and_holds_no_prompt_reply_or_key(server):
    replies = [
        complete(server, ANN, prompt="private words"),
        complete(server, ANN, temperature="private words"),
        complete(server, ANN, model="private words"),
        complete(server, "sk-of-nobody"),
    ]
    assert [logged(server, reply)["status"] for reply in replies] == [200, 400, 404, 401]
    assert all(json.loads(line)["level"] for line in server.log.splitlines())
    assert "private" not in server.log
    assert "sk-of" not in server.log


def test_keys_do_not_share_a_prefix_cache(server, script):
    for key in (ANN, BOB, ANN):
        complete(server, key).raise_for_status()
    first, second, third = (job.cache_salt for job in jobs_of(script)[-3:])
    assert first == third != second


def test_a_key_at_its_limit_is_refused_and_others_are_not(server):
    waiting = {"prompt": "wait", "max_tokens": 99, "stream": True}
    with ExitStack() as streams:
        for _ in range(2):
            reply = streams.enter_context(
                server.http.stream("POST", "/v1/completions", json=waiting)
            )
            assert reply.status_code == 200
        refused = complete(server, ANN)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert complete(server, BOB).status_code == 200
        assert server.http.get("/v1/models").status_code == 200
    server.wait_until(lambda: complete(server, ANN).is_success, "the key's share to be freed")


def test_a_client_that_is_still_sending_reads_the_refusal(server):
    reply = complete(server, BOB, prompt="a" * 20_000_000)
    assert (reply.status_code, logged(server, reply)["error"]) == (413, "request_too_large")
