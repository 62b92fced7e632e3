import pytest

from tests.api.wire import CHAT, user
from tests.fakes.agent import serve_agent
from tests.fakes.pool import write_script

KEYS = {"api_keys": {"ann": "ann-key", "bob": "bob-key"}, "admin_key": "admin-key"}


def status(server, key=None, **query):
    headers = {"authorization": f"Bearer {key}"} if key else {}
    return server.http.get("/page/status", headers=headers, params=query).raise_for_status().json()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("status")
    others = {"embed": write_script(folder / "embed", task="embed"), "far": "owner/repo"}
    hub = {"offline": True, "cache_dir": folder / "cache"}
    with serve_agent(folder, others, key="admin-key", server=KEYS, hub=hub) as server:
        yield server


def test_a_key_sees_its_rights_and_only_its_own_requests(server):
    body = {"model": "agent", "messages": user("Stall"), "stream": True}
    headers = {"authorization": "Bearer ann-key", "x-request-id": "anns"}
    with server.http.stream("POST", CHAT, json=body, headers=headers):
        ann, bob, admin = (
            status(server, f"{n}-key", follow="anns") for n in ("ann", "bob", "admin")
        )
    assert (ann["key"], ann["may_administer"], admin["may_administer"]) == ("ann", False, True)
    for allowed in (ann, admin):
        assert [request["id"] for request in allowed["requests"]] == ["anns"]
        assert allowed["followed"]["model"] == "agent"
    assert (bob["requests"], bob["followed"]) == ([], None)
    assert bob["models"][0] == {
        "id": "agent",
        "state": "ready",
        "progress": None,
        "waits_for": None,
        "task": "generate",
        "architecture": "scripted",
        "parameters": 1_000_000,
        "quantization": "F16",
        "context": 4096,
    }
    server.wait_until(lambda: not status(server, follow="anns")["followed"])
    assert status(server, "bob-key")["requests"] == []


def test_callers_without_a_key_see_no_requests_if_there_is_an_admin_key(tmp_path):
    with serve_agent(tmp_path, server={"admin_key": "admin-key"}) as server:
        server.http.post(CHAT, json={"messages": user("Hi")}).raise_for_status()
        seen = status(server)
        assert (seen["key"], seen["may_administer"], seen["requests"]) == (None, False, None)
        assert len(status(server, "admin-key")["requests"]) == 1
        for name in ("accounts", "downloads"):
            assert server.http.get(f"/page/{name}").status_code == 403


@pytest.mark.parametrize(
    "route", ["GET status", "GET chat-models", "GET accounts", "GET downloads", "POST markdown"]
)
def test_the_pages_routes_need_a_key(server, route):
    method, name = route.split()
    reply = server.http.request(method, f"/page/{name}", headers={"authorization": "Bearer no"})
    assert reply.status_code == 401


def test_an_embedder_is_no_chat_model_even_before_it_loads(server):
    models = server.http.get("/page/chat-models").json()
    assert {model["id"]: model["is_certain"] for model in models} == {"agent": True, "far": False}
    assert server.model("embed")["state"] == "unloaded"


def test_the_pages_own_requests_are_neither_listed_nor_logged(tmp_path):
    with serve_agent(tmp_path) as server:
        server.http.post("/page/markdown", json={"text": "a"}).raise_for_status()
        assert status(server)["requests"] == []
        server.http.get("/v1/models")
        server.wait_for_log("/v1/models")
        assert "/page/" not in server.log


def test_a_models_status_counts_its_tokens_and_explains_its_placement(tiny_server):
    before = tiny_server.model("chat")
    body = {"model": "chat", "prompt": "counted " * 9, "max_tokens": 8, "ignore_eos": True}
    timings = tiny_server.http.post("/v1/completions", json=body).json()["timings"]
    after = tiny_server.model("chat")
    assert after["generated_tokens"] - before["generated_tokens"] == 8
    assert after["prefilled_tokens"] - before["prefilled_tokens"] == timings["prompt_n"]
    assert after["reasons"].keys() >= {"layers", "context", "cache", "sequences", "batch"}
