"""Shutdown, with real signals."""

import json
import signal
from contextlib import ExitStack, closing, contextmanager

import psutil
import pytest

from tests.e2e.server import PATIENCE, serve_scripted
from tests.fakes.pool import Reply, write_script

pytestmark = pytest.mark.unforked
REQUEST = {"prompt": "a", "max_tokens": 99, "stream": True}


@contextmanager
def mid_stream(folder, drain_timeout):
    """A server whose one reply does not end until the file `gate` exists."""
    script = write_script(
        folder / "m.json", replies=[Reply(then="wait")], gate=str(folder / "gate")
    )
    with (
        serve_scripted({"m": script}, server={"drain_timeout": drain_timeout}) as server,
        server.http.stream("POST", "/v1/completions", json=REQUEST) as reply,
    ):
        events = (line.removeprefix("data: ") for line in reply.iter_lines() if line)
        next(events)
        worker = server.model("m")["pid"]
        yield server, events
        assert server.process.wait(PATIENCE) == 0
        assert not psutil.pid_exists(worker)
        assert "Traceback" not in server.log


def test_sigterm_refuses_new_work_and_lets_a_stream_finish(tmp_path):
    with mid_stream(tmp_path, "1h") as (server, events):
        assert server.http.get("/health").headers.get("connection") != "close"
        server.process.send_signal(signal.SIGTERM)
        server.wait_until(lambda: server.http.get("/ready").status_code == 503)
        assert server.http.get("/ready").json() == {"status": "draining"}
        assert server.http.get("/health").status_code == 200
        assert server.metric("corral_requests_running", model="m") == 1
        refused = server.http.post("/v1/completions", json=REQUEST)
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        for reply in refused, server.http.get("/health"):
            assert reply.headers["connection"] == "close"

        (tmp_path / "gate").touch()
        *_, last, done = events
        assert (json.loads(last)["choices"][0]["finish_reason"], done) == ("stop", "[DONE]")


@pytest.mark.parametrize(
    ("drain_timeout", "signals"),
    [("100ms", [signal.SIGTERM]), ("1h", [signal.SIGINT, signal.SIGTERM])],
    ids=["the deadline", "a second signal"],
)
def test_a_stream_that_runs_on_is_ended_with_an_error(tmp_path, drain_timeout, signals):
    with mid_stream(tmp_path, drain_timeout) as (server, events):
        for number in signals:
            server.process.send_signal(number)
        [error] = [json.loads(event)["error"] for event in events if '"error"' in event]
        assert "the server is shutting down" in error["message"]
        assert error["code"] == "unavailable"


def test_requests_with_no_reply_yet_get_503_at_the_deadline(tmp_path):
    with mid_stream(tmp_path, "100ms") as (server, _), ExitStack() as stack:
        body = json.dumps({**REQUEST, "stream": False})
        uploading, generating = (stack.enter_context(closing(server.connect())) for _ in range(2))
        uploading.request("POST", "/v1/completions", body, {"content-length": "9999"})
        generating.request("POST", "/v1/completions", body)
        server.wait_until(lambda: server.metric("corral_requests_running", model="m") == 2)
        server.process.send_signal(signal.SIGTERM)
        for reply in (generating.getresponse(), uploading.getresponse()):
            assert (reply.status, reply.headers["retry-after"]) == (503, "1")


def test_a_stalled_reader_does_not_spoil_the_exit(tmp_path):
    # More than the sockets between the two can hold.
    script = write_script(tmp_path / "m.json", replies=[Reply(pieces=["x" * 2**19] * 40)])
    with (
        serve_scripted(
            {"m": script}, server={"drain_timeout": 0}, limits={"reader_buffer": "1GB"}
        ) as server,
        closing(server.connect()) as stalled,
    ):
        stalled.request("POST", "/v1/completions", json.dumps(REQUEST))
        server.wait_until(lambda: server.metric("corral_generated_tokens_total") >= 40)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(PATIENCE) == 0
        assert "error=unavailable" in server.log
        assert "Traceback" not in server.log


def test_an_idle_connection_is_closed_after_the_configured_time(tmp_path):
    models = {"m": write_script(tmp_path / "m.json")}
    with (
        serve_scripted(models, server={"keep_alive_timeout": "1s"}, wait=False) as server,
        closing(server.connect()) as connection,
    ):
        # Any request would race the timer. tests/cli/test_connection.py has the idleness after one.
        connection.connect()
        assert connection.sock.recv(1) == b""
