import re
import subprocess

import pytest

from app.core.caller import Timeline
from tests.api.wire import CHAT, pending, post, user
from tests.e2e.server import CORRAL, clean_environment, serve_scripted
from tests.fakes.pool import Reply, write_script

PHASES = ("prepare_ms", "load_ms", "queue_ms", "prefill_ms", "decode_ms")


def listed(server):
    requests = server.http.get("/admin/requests").raise_for_status().json()["data"]
    for request in requests:
        assert min(request[phase] for phase in PHASES) >= 0
        assert sum(request[phase] for phase in PHASES) == pytest.approx(request["total_ms"])
    return requests


def newest(server, **wanted):
    def matching():
        return next((each for each in listed(server)[:1] if wanted.items() <= each.items()), None)

    return server.wait_until(matching, f"a request with {wanted}")


def ps(server):
    command = [*CORRAL, "ps", "--requests", "--url", server.url]
    return subprocess.check_output(command, text=True, env=clean_environment()).splitlines()


def test_a_timeline_gives_every_instant_to_one_phase(monkeypatch):
    clock = iter([0, 1, 3, 20, 24, 24])
    monkeypatch.setattr("app.core.caller.perf_counter", lambda: next(clock))
    line = Timeline()
    line.enter("load")
    line.enter("queue")
    line.enter("prefill", at=10)
    line.reassign(2, "queue", "prepare")
    line.enter("decode")
    assert line.seconds() == {"prepare": 3, "load": 2, "queue": 5, "prefill": 10, "decode": 4}
    # What a worker reports can make no phase negative.
    line.enter("queue", at=0)
    line.reassign(99, "load", "prepare")
    assert line.seconds() == {"prepare": 5, "load": 0, "queue": 9, "prefill": 10, "decode": 0}


def test_a_real_request_is_listed_with_its_counts_and_phases_but_no_text(tiny_server):
    later = [{"role": "assistant", "content": "Noted."}, *user("Go on.")]
    body = {"messages": [*user("A secret recipe. " * 60), *later], "max_tokens": 8}
    post(tiny_server, CHAT, **body)
    body["messages"] = [*user("A secret recipe. " * 60 + "Again. " * 60), *later]
    reply = post(tiny_server, CHAT, **body)
    request = newest(tiny_server, outcome="success", model="chat", key="anonymous", path=CHAT)
    timings = reply["timings"]
    assert request["cache_miss"] == timings["cache_miss"]
    assert (request["cache_miss"]["cause"], request["cache_miss"]["message"]) == ("changed", 0)
    assert request["cached_tokens"] == timings["cache_n"] > 1000
    assert (request["prompt_tokens"], request["generated_tokens"]) == (
        reply["usage"]["prompt_tokens"],
        8,
    )
    # The front hears of the first token after the worker has made it.
    assert request["prefill_ms"] >= timings["prompt_ms"] - 0.1 > 0
    assert re.search(r"changed at \d+ in message 0$", ps(tiny_server)[1])
    assert "secret" not in str(listed(tiny_server))
    line = tiny_server.wait_for_log(f"id={request['id']}.*")[0]
    logged = {name: float(value) for name, value in re.findall(r"(\w+_ms)=([\d.]+)", line)}
    assert sum(logged[phase] for phase in PHASES) == pytest.approx(logged["total_ms"])


def test_embedding_is_prefill(tiny_server):
    post(tiny_server, "/v1/embeddings", model="embed", input=["a b c " * 100] * 4)
    request = newest(tiny_server, outcome="success", model="embed")
    assert request["prefill_ms"] > 0 == request["decode_ms"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("requests")
    replies = [
        Reply(when="Queue", pieces=[], then="wait"),
        Reply(when="Stall", then="wait"),
        Reply(when="Fail", then="fail"),
        Reply(),
    ]
    models = {
        "chat": write_script(folder / "chat", replies=replies),
        "slow": write_script(folder / "slow", load="gate", gate=str(folder / "gate")),
    }
    with serve_scripted(models) as server:
        server.gate = folder / "gate"
        yield server


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    ("model", "text", "phase", "tokens"),
    [("slow", "Hi", "load", 0), ("chat", "Queue", "queue", 0), ("chat", "Stall", "decode", 3)],
)
def test_a_wait_is_charged_to_its_phase_while_it_lasts_and_once_cancelled(
    server, model, text, phase, tokens, stream
):
    with pending(server, CHAT, model=model, messages=user(text), stream=stream):
        before = newest(server, outcome="running", phase=phase, generated_tokens=tokens)
    after = newest(server, id=before["id"], outcome="cancelled", generated_tokens=tokens)
    assert [name for name in PHASES if after[name] != before[name]] == [f"{phase}_ms"]
    if phase == "load":
        server.gate.touch()
        for action in ("load", "unload"):
            post(server, f"/admin/models/{action}", model=model)
        server.gate.unlink()


@pytest.mark.parametrize(("stream", "status"), [(True, 200), (False, 500)])
def test_a_failure_keeps_its_counts(server, stream, status):
    server.http.post(CHAT, json={"messages": user("Fail"), "stream": stream})
    newest(server, outcome="error", error="worker_failed", status=status, generated_tokens=3)


def test_ps_prints_the_list(server):
    post(server, CHAT, messages=user("Hi"))
    server.http.post(CHAT, json={"model": "made up", "messages": user("Hi")})
    newest(server, outcome="error", model=None)
    headings, refused, served = (re.split(" {2,}", line) for line in ps(server)[:3])
    assert dict(zip(headings, refused, strict=True))["OUTCOME"] == "error (model_not_found)"
    row = dict(zip(headings, served, strict=True))
    assert (row["MODEL"], row["OUTCOME"], row["REPLY"]) == ("chat", "success", "3")
