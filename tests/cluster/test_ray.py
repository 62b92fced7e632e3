"""Real workers under Ray Serve, on a cluster that has grown to two replicas."""

import ipaddress
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import anthropic
import openai
import psutil
import pytest

from tests.cluster.conftest import CONTEXT, KEY
from tests.e2e.server import PATIENCE, wait_until

pytestmark = pytest.mark.slow

HELLO = [{"role": "user", "content": "Hello"}]


def chat(model, tokens=4, **fields):
    return {"model": model, "messages": HELLO, "max_tokens": tokens, "ignore_eos": True, **fields}


@contextmanager
def endless_stream(cluster, model):
    """Yields the chunks once one has come. The reply is far too long to end meanwhile."""
    url = str(cluster.http.base_url.join("/v1"))
    with (
        openai.OpenAI(base_url=url, api_key=KEY, max_retries=0, timeout=PATIENCE) as client,
        client.chat.completions.create(
            model=model,
            messages=HELLO,
            max_tokens=CONTEXT // 4,
            stream=True,
            extra_body={"ignore_eos": True},
        ) as chunks,
    ):
        next(chunks)
        yield chunks


def running(cluster):
    return sum(cluster.metric("corral_pool_requests_running").values())


@pytest.fixture(scope="module", autouse=True)
def scaled_up_by_load(cluster):
    assert len(cluster.replicas()) == 1
    with ExitStack() as streams:
        for _ in range(3):
            streams.enter_context(endless_stream(cluster, "a"))
        wait_until(lambda: len(cluster.replicas()) == 2, "a second replica")
    wait_until(lambda: running(cluster) == 0, "the streams to be cancelled")


def test_requests_go_to_the_replica_that_holds_the_model(cluster):
    for model in ["a", "b", "alias"] * 8:
        cluster.http.post("/v1/chat/completions", json=chat(model)).raise_for_status()

    (holds_a,), (holds_b,) = cluster.holders("a"), cluster.holders("b")
    assert holds_a != holds_b


def test_a_stream_arrives_whole(cluster):
    body = chat("a", 200, temperature=0, stream=True, stream_options={"include_usage": True})
    reply = cluster.http.post("/v1/chat/completions", json=body)

    assert reply.headers["content-type"].startswith("text/event-stream")
    *events, done = [line[6:] for line in reply.text.split("\n") if line.startswith("data: ")]
    assert done == "[DONE]"
    assert json.loads(events[-1])["usage"]["completion_tokens"] == 200


def test_a_client_that_leaves_frees_its_replica(cluster):
    def cancelled():
        return sum(cluster.metric("corral_requests_total", model="a", outcome="cancelled").values())

    before = cancelled()
    with endless_stream(cluster, "a"):
        assert running(cluster) == 1
    wait_until(lambda: cancelled() == before + 1, "the cancellation")
    assert running(cluster) == 0


def test_the_replica_judges_each_request(cluster):
    def status(**options):
        return cluster.http.post("/v1/chat/completions", **options).status_code

    wrong_key = {"authorization": "Bearer wrong"}
    assert status(json=chat("a"), headers=wrong_key) == 401
    assert status(json=chat("missing")) == 404
    assert status(content=b"{") == 400
    assert status(content=iter([b" " * 2_000_000])) == 413
    assert cluster.http.get("/metrics", headers=wrong_key).status_code == 401


def test_a_reload_reaches_every_replica(cluster):
    cluster.http.post("/admin/reload").raise_for_status()
    reloads = cluster.metric("corral_config_reloads_total", outcome="success")
    assert list(reloads.values()) == [1, 1]


def test_ray_keeps_to_loopback(cluster):
    hosts = set()
    for process in cluster.processes():
        with suppress(psutil.NoSuchProcess):
            for each in process.net_connections():
                hosts.update(end.ip for end in (each.laddr, each.raddr) if end)

    assert hosts
    assert all(ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback for host in hosts)


def kill_holder(cluster, model):
    """Returns the replica's name and its worker."""
    (name,) = cluster.holders(model)
    pid = cluster.http.post("/admin/models/load", json={"model": model}).json()["pid"]
    worker = psutil.Process(pid)
    assert worker.parent() in cluster.processes()
    worker.parent().kill()
    return name, worker


def test_a_lost_replica_fails_its_requests_and_is_replaced(cluster):
    with endless_stream(cluster, "a") as chunks, ThreadPoolExecutor() as threads:
        body = chat("a", CONTEXT // 4)
        unstreamed = threads.submit(cluster.http.post, "/v1/chat/completions", json=body)
        wait_until(lambda: running(cluster) == 2, "both requests to run")
        lost, worker = kill_holder(cluster, "a")
        with pytest.raises(openai.APIError, match="replica that had this request was lost"):
            list(chunks)

    assert unstreamed.result().status_code == 503
    assert "retry-after" in unstreamed.result().headers
    cluster.http.post("/v1/chat/completions", json=chat("a")).raise_for_status()
    wait_until(lambda: len(cluster.replicas() - {lost}) == 2, "a new replica")
    with suppress(psutil.NoSuchProcess):
        assert worker.status() == psutil.STATUS_ZOMBIE


def test_the_anthropic_sdk_sees_a_lost_replica_too(cluster):
    url = str(cluster.http.base_url)
    with anthropic.Anthropic(base_url=url, api_key=KEY, max_retries=0, timeout=PATIENCE) as client:
        events = client.messages.create(
            model="a",
            messages=HELLO,
            max_tokens=CONTEXT // 4,
            stream=True,
            extra_body={"ignore_eos": True},
        )
        next(events)
        kill_holder(cluster, "a")
        with pytest.raises(anthropic.APIError, match="replica that had this request was lost"):
            list(events)
