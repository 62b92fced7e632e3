"""`service_tier` and `priority`, on every kind of route."""

import json

import pytest

HI = [{"role": "user", "content": "Hi"}]
ROUTES = {
    "/v1/chat/completions": {"model": "chat", "messages": HI},
    "/v1/completions": {"model": "chat", "prompt": "Hi"},
    "/v1/responses": {"model": "chat", "input": "Hi"},
    "/v1/messages": {"model": "chat", "messages": HI, "max_tokens": 9},
    "/api/chat": {"model": "chat", "messages": HI, "stream": False},
    "/v1/embeddings": {"model": "embed", "input": "Hi"},
    "/v1/rerank": {"model": "rerank", "query": "Hi", "documents": ["Ho"]},
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("tier", ["flex", "auto", "priority", None])
def test_only_flex_is_background_work_and_the_reply_says_so(scripted, route, tier):
    reply = scripted.http.post(route, json={**ROUTES[route], "service_tier": tier, "priority": 0})
    is_flex = tier == "flex"
    assert scripted.last_job(ROUTES[route]["model"]).background == is_flex
    assert reply.headers.get("x-service-tier") == ("flex" if is_flex else None)
    if route == "/v1/messages":
        assert reply.json()["usage"]["service_tier"] == ("batch" if is_flex else "standard")
    elif route in list(ROUTES)[:3]:
        assert reply.json()["service_tier"] == ("flex" if is_flex else "default")


def test_every_chunk_of_a_stream_has_the_tier(scripted):
    body = {"messages": HI, "service_tier": "flex", "stream": True}
    lines = scripted.http.post("/v1/chat/completions", json=body).text.split("\n\n")[:-2]
    assert {json.loads(line.removeprefix("data: "))["service_tier"] for line in lines} == {"flex"}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("priority", [-1, 5])
def test_a_priority_is_refused_by_name(scripted, route, priority):
    reply = scripted.http.post(route, json={**ROUTES[route], "priority": priority})
    assert reply.status_code == 400
    assert "'priority' is not supported" in reply.text
    assert "flex" in reply.text


def test_background_work_has_its_own_time_and_no_latency(scripted):
    def counts():
        text = scripted.http.get("/metrics").text
        names = (
            'corral_device_seconds_total{model="tuned",tier="flex"}',
            'corral_time_to_first_token_seconds_count{model="tuned"}',
        )
        return [float(text.partition(name)[2].split()[0]) for name in names]

    before = counts()
    body = {"model": "tuned", "messages": HI, "service_tier": "flex"}
    scripted.http.post("/v1/chat/completions", json=body)
    seconds, timed = counts()
    assert seconds > before[0]
    assert timed == before[1]
