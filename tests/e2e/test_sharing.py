"""Keys, usage and traces as an admin meets them: a real server and model, and the commands."""

import json
import re
from contextlib import closing

import pytest
from typer.testing import CliRunner

from app.cli.main import app
from tests.e2e.server import serve, wait_until
from tests.fakes.collector import collector

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
TRACEPARENT = {"traceparent": f"00-{TRACE}-{PARENT}-01"}
COUNTS = ("prompt_tokens", "cached_tokens", "completion_tokens")


def corral(server, *arguments, key="root"):
    options = ("--url", server.url, "--api-key", key)
    result = CliRunner().invoke(app, [*arguments, *options], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def totals(server, key):
    report = json.loads(corral(server, "usage", "--json", key=key))
    return [report["totals"][name] for name in COUNTS]


@pytest.mark.unforked
def test_usage_agrees_with_replies_counts_a_hang_up_and_outlives_a_kill(tiny_model, tmp_path):
    options = {
        "key": "root",
        "server": {"admin_key": "root", "state_dir": tmp_path / "state"},
        "pool": {"spill_dir": tmp_path / "spill"},
    }
    with serve({"chat": tiny_model}, **options) as server:
        limits = ("--models", "chat", "--daily-tokens", "100000", "--expires", "90d")
        key = corral(server, "keys", "add", "ann", *limits).strip()
        headers = {"authorization": f"Bearer {key}", **TRACEPARENT}
        body = {"prompt": "Once upon a time " * 8, "ignore_eos": True, "user": "\x1b[2J"}
        replies = [
            server.http.post("/v1/completions", json={**body, "n": n}, headers=headers).json()
            for n in (1, 2)
        ]
        told = [
            (
                u["prompt_tokens"],
                u["prompt_tokens_details"]["cached_tokens"],
                u["completion_tokens"],
            )
            for u in (reply["usage"] for reply in replies)
        ]
        before = [sum(column) for column in zip(*told, strict=True)]
        assert totals(server, key) == before
        assert all(before)
        server.wait_for_log(f"trace_id={TRACE}")

        endless = {**body, "max_tokens": -1, "context_shift": True, "stream": True}
        with closing(server.connect()) as connection:
            connection.request("POST", "/v1/completions", json.dumps(endless), headers)
            with connection.getresponse() as response:
                response.readline()
        server.wait_until(lambda: server.metric("corral_requests_total", outcome="cancelled"))
        after = totals(server, key)
        assert after[0] == before[0] + told[0][0]
        assert after[2] == server.metric("corral_generated_tokens_total") > before[2]
        owners = next((tmp_path / "spill").rglob("owners.json"))
        known = owners.read_text()
        server.process.kill()

    with serve({"chat": tiny_model}, **options) as server:
        assert totals(server, key) == after
        assert owners.read_text() == known
        assert not list(owners.parent.glob("*.revoked")), "A stored key's prefixes were deleted"
        table = corral(server, "usage", "--since", "2w")
        assert re.search(r"ann +chat +'\\x1b\[2J' +3 ", table)
        listed = corral(server, "keys", "list")
        assert re.search(rf"ann +stored +chat +normal +{after[0] + after[2]:,} +100,000 +2", listed)
        corral(server, "keys", "revoke", "ann")
        assert server.http.get("/v1/models", headers=headers).status_code == 401


def test_embeddings_are_charged_though_their_client_left(tiny_server):
    def tokens():
        rows = tiny_server.http.get("/admin/usage").json()["data"]
        return sum(row["prompt_tokens"] for row in rows if row["user"] == "leaver")

    def counted():
        return tiny_server.metric("corral_prompt_tokens_total", model="embed")

    def phases():
        return [each["phase"] for each in tiny_server.http.get("/admin/requests").json()["data"]]

    before = counted()
    body = {"model": "embed", "input": ["a b c d " * 12] * 2048, "user": "leaver"}
    with closing(tiny_server.connect()) as connection:
        connection.request("POST", "/v1/embeddings", json.dumps(body))
        tiny_server.wait_until(lambda: "prefill" in phases() or counted() > before)
    computed = tiny_server.wait_until(lambda: counted() - before)
    assert tokens() == computed


def test_a_request_is_a_span_under_its_callers(tiny_model):
    otlp = pytest.importorskip("opentelemetry.proto.collector.trace.v1.trace_service_pb2")
    from opentelemetry.semconv._incubating.attributes import gen_ai_attributes

    with collector() as (url, bodies):
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "OTEL_SERVICE_NAME": "ours", "NO_PROXY": "*"}
        with serve({"chat": tiny_model}, env=env) as server:
            body = {"messages": [{"role": "user", "content": "xyzzy"}], "max_tokens": 3}
            reply = server.http.post("/v1/chat/completions", json=body, headers=TRACEPARENT).json()
            bad = {"traceparent": "nonsense"}
            server.http.post("/api/chat", json={**body, "model": "xyzzy"}, headers=bad)
            own_trace = server.wait_for_log(r"trace_id=(\w+) method=POST path=/api/chat")[1]
        wait_until(lambda: bodies)

    assert not any(b"xyzzy" in body for body in bodies)
    sent = [otlp.ExportTraceServiceRequest.FromString(b).resource_spans[0] for b in bodies]
    assert values(sent[0].resource)["service.name"] == "ours"
    spans = [span for each in sent for span in each.scope_spans[0].spans]
    (chat,) = (span for span in spans if span.parent_span_id.hex() == PARENT)
    assert (chat.name, chat.trace_id.hex()) == ("chat chat", TRACE)
    told = values(chat)
    assert told["gen_ai.usage.input_tokens"] == reply["usage"]["prompt_tokens"]
    assert told["gen_ai.usage.output_tokens"] == reply["usage"]["completion_tokens"]
    standard = {name for name in vars(gen_ai_attributes).values() if isinstance(name, str)}
    assert {name for name in told if name.startswith("gen_ai.")} <= standard

    phases = [span for span in spans if span.parent_span_id == chat.span_id]
    assert [span.name for span in phases] == ["prepare", "load", "queue", "prefill", "decode"]
    starts = [span.start_time_unix_nano for span in phases]
    ends = [span.end_time_unix_nano for span in phases]
    assert [*starts, chat.end_time_unix_nano] == [chat.start_time_unix_nano, *ends]
    (refused,) = (s for s in spans if s.trace_id.hex() == own_trace and not s.parent_span_id)
    assert values(refused)["error.type"] == "model_not_found"


def values(holder):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in holder.attributes}
