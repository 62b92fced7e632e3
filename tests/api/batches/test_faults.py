"""Whatever happens to a batch, each of its lines ends exactly once."""

import json
import os
import resource
import signal
import sqlite3
from contextlib import closing

import openai
import psutil
import pytest

from tests.api.batches.helpers import CHAT, answered, ids, line, results, submit, upload, wait
from tests.e2e.server import serve_scripted
from tests.fakes.pool import Reply, jobs_of, write_script

REPLIES = [Reply(when="Wait", then="wait"), Reply(when="Poison", then="crash"), Reply()]
# The first ten end at once, and the others when the gate opens.
HALF_GATED = [line(n, "Hi" if n < 10 else "Wait") for n in range(20)]


class Site:
    """A state folder, and a scripted model whose `Wait` replies end once `gate` exists."""

    def __init__(self, folder):
        self.state, self.gate = folder / "state", folder / "gate"
        self.script = self.model(folder / "chat")

    def model(self, path, **fields):
        return write_script(path, replies=REPLIES, gate=str(self.gate), **fields)

    def serve(self, models=None, server=None, **options):
        table = {"state_dir": self.state, **(server or {})}
        return serve_scripted(models or {"chat": self.script}, server=table, **options)

    def half_done(self, server):
        batch = wait(server, submit(server, HALF_GATED), answered(10))
        server.wait_until(lambda: len(jobs_of(self.script)) == len(HALF_GATED))
        return batch

    def sql(self, statement):
        with closing(sqlite3.connect(self.state / "corral.db", timeout=60)) as db, db:
            db.execute(statement)


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


def open_lines(server):
    return server.metric("corral_requests_running") + server.metric("corral_requests_deferred")


def reload(server, old, new):
    text = server.config_path.read_text()
    assert old in text
    server.config_path.write_text(text.replace(old, new))
    server.http.post("/admin/reload").raise_for_status()


@pytest.mark.unforked
def test_it_survives_kill_9_a_torn_write_and_a_restart(site):
    with site.serve() as server:
        batch = site.half_done(server)
        server.openai.files.delete(batch.input_file_id)
        server.process.kill()
    # As if it had died while it wrote two more results.
    (output,) = site.state.glob("files/*_output.jsonl")
    output.write_bytes(output.read_bytes() + b'{"line": 11}\n{"line": 12, "cust')
    with site.serve() as server:
        server.wait_until(lambda: len(jobs_of(site.script)) == 30)
        assert server.metric("corral_batch_lines_left") == 10
    with site.serve() as server:
        site.gate.touch()
        batch, output, _ = results(server, batch)
        server.wait_until(lambda: not (site.state / "files" / batch.input_file_id).exists())

    assert ids(output) == ids(HALF_GATED)
    assert batch.usage.output_tokens == 20 * 3
    assert len(jobs_of(site.script)) == 10 + 3 * 10


@pytest.mark.slow
def test_it_survives_a_killed_worker_and_a_reload(site):
    with site.serve() as server:
        batch = site.half_done(server)
        os.kill(server.model("chat")["pid"], signal.SIGKILL)
        server.wait_until(lambda: len(jobs_of(site.script)) == 30)
        reload(server, '"batch_threads" = 1', '"batch_threads" = 2')
        site.gate.touch()

        assert ids(results(server, batch)[1]) == ids(HALF_GATED)
        assert server.metric("corral_batch_retries_total") == 10
        assert server.metric("corral_batch_lines_total", outcome="completed") == 20


def test_it_waits_for_a_model_that_a_reload_has_taken_away(site):
    # With this queue, it sends two lines at a time.
    with site.serve(limits={"queue_depth": 8}) as server:
        batch = submit(server, [line(n, "Wait", model="chat") for n in range(5)])
        server.wait_until(lambda: open_lines(server) == 2)
        reload(server, '"chat"', '"renamed"')
        site.gate.touch()
        wait(server, batch, lambda each: each.paused)
        reload(server, '"renamed"', '"chat"')
        _, output, errors = results(server, batch)

    assert (len(output), errors) == (5, [])


@pytest.mark.slow
def test_a_line_that_crashes_its_worker_fails_alone(site):
    lines = [line(n, "Poison" if n == 7 else "Hi") for n in range(40)]
    with site.serve() as server:
        _, output, errors = results(server, submit(server, lines))

        assert (len(output), ids(errors)) == (39, ["7"])
        assert errors[0]["response"]["body"]["error"]["code"] == "worker_failed"
        assert server.model("chat")["state"] != "failed"


def test_cancelling_and_expiry_keep_what_is_done(site):
    with site.serve() as server:
        batches = [submit(server, HALF_GATED) for _ in range(5)]
        cancelled, expired, *_, queued = batches
        for batch in batches[:4]:
            wait(server, batch, answered(10))
        assert server.metric("corral_batches_open", state="queued") == 1

        assert server.openai.batches.cancel(queued.id).status == "cancelling"
        assert ids(results(server, queued)[2]) == ids(HALF_GATED)
        server.openai.batches.cancel(cancelled.id)
        site.sql(f"""UPDATE batches SET record = json_set(record, '$.expires_at', 0)
            WHERE id = '{expired.id}'""")
        for created, status in (cancelled, "cancelled"), (expired, "expired"):
            batch, output, errors = results(server, created)
            assert (batch.status, ids(output + errors)) == (status, ids(HALF_GATED))
            assert [each["error"]["code"] for each in errors] == [f"batch_{status}"] * 10
            assert getattr(batch, f"{status}_at")
        server.wait_until(lambda: open_lines(server) == 20)

        site.sql("UPDATE files SET expires_at = 1")
        site.sql("UPDATE batches SET expires_at = 1 WHERE expires_at IS NOT NULL")
        assert server.openai.files.list().data == []
        site.gate.touch()
        kept = {results(server, batch)[0].id for batch in batches[2:4]}
        assert {batch.id for batch in server.openai.batches.list()} == kept
        server.wait_until(lambda: len(list(site.state.glob("files/*"))) == 2)


@pytest.mark.slow
def test_two_servers_never_run_a_batch_twice(site, tmp_path):
    second = site.model(tmp_path / "second")
    with site.serve() as first, site.serve({"other": second}) as other:
        batch = site.half_done(first)
        wait(other, batch, answered(10))
        first.process.kill()
        assert "model 'chat'" in wait(other, batch, lambda now: now.paused).paused["message"]
        assert not jobs_of(second)

        reload(other, '"other" =', '"chat" =')
        other.wait_until(lambda: len(jobs_of(second)) == 10)
        with site.serve() as third:
            wait(third, batch, answered(10))
            third.openai.batches.cancel(batch.id)
            _, output, errors = results(third, batch)

    assert ids(output + errors) == ids(HALF_GATED)
    assert (len(jobs_of(site.script)), len(jobs_of(second))) == (20, 10)


@pytest.mark.skipif(not hasattr(psutil.Process, "rlimit"), reason="It needs Linux's prlimit.")
def test_a_disk_or_a_share_that_is_full_pauses_it(site):
    lines = [line(n, url="/v1/completions", prompt="x" * 3000, echo=True) for n in range(150)]
    with site.serve(limits={"files_size_per_key": "2MB"}) as server:
        server.http.post("/admin/models/load", json={"model": "chat"}).raise_for_status()
        file, front = upload(server, lines), psutil.Process(server.process.pid)
        # A write past this size is cut short and then fails, as on a full disk.
        front.rlimit(resource.RLIMIT_FSIZE, (300_000, resource.RLIM_INFINITY))
        batch = wait(server, submit(server, file, "/v1/completions"), lambda now: now.paused)
        assert "server.state_dir" in batch.paused["message"]
        assert server.metric("corral_batches_open", state="paused") == 1
        with pytest.raises(openai.InternalServerError, match="Make room"):
            upload(server, b"x" * 310_000)

        front.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
        assert ids(results(server, batch)[1]) == ids(lines)
        assert len(jobs_of(site.script)) == len(lines)

        with pytest.raises(openai.APIStatusError, match="files_size_per_key"):
            upload(server, b"x" * 1_000_000)
        ballast = upload(server, b"x" * 700_000)
        lines = [*lines[:40], line("last", url="/v1/completions", prompt="Wait")]
        batch = wait(server, submit(server, lines, "/v1/completions"), lambda now: now.paused)
        assert batch.paused["code"] == "storage_full"
        server.openai.files.delete(ballast.id)
        wait(server, batch, lambda now: not now.paused)
        site.gate.touch()
        assert ids(results(server, batch)[1]) == ids(lines)


@pytest.mark.slow
def test_it_takes_no_place_from_its_key_and_waits_for_its_own(site):
    limits = {"requests_per_key": 2, "sequences_per_key": 2, "queue_depth": 8}
    lines = [line(n, "Wait", n=2) for n in range(4)]
    with site.serve(limits=limits) as server:
        batch = submit(server, lines)
        assert wait(server, batch, lambda now: now.paused).paused["code"] == "overloaded"
        server.wait_until(lambda: jobs_of(site.script))
        assert server.http.post(CHAT, json=line(0, n=2)["body"]).status_code == 200
        site.gate.touch()

        assert ids(results(server, batch)[1]) == ids(lines)


@pytest.mark.slow
def test_each_model_is_loaded_once_and_one_that_fails_is_waited_for(site, tmp_path):
    late = site.model(tmp_path / "late", load="fail")
    models = {"z": {"source": site.script, "aliases": ["a"], "preload": True}, "late": late}
    lines = [line(n, model=("z", "late", "a")[n % 3]) for n in range(30)]
    with site.serve(models, pool={"max_models": 1}) as server:
        batch = wait(server, submit(server, lines), lambda now: now.paused)
        assert batch.paused["code"] == "model_load_failed"
        site.model(late)

        assert ids(results(server, batch)[1]) == ids(lines)
        assert server.metric("corral_model_loads_total") == 2
        assert batch.model is None


@pytest.mark.slow
def test_revoking_its_key_ends_it(site):
    keys = {"api_keys": {"me": "me", "guest": "guest"}, "admin_key": "me"}
    with site.serve(server=keys, key="guest") as server:
        batch = site.half_done(server)
        server.http.headers["authorization"] = "Bearer me"
        reload(server, '"guest" = "guest"', '"guest" = "new"')
        server.wait_until(lambda: server.metric("corral_batches_ended_total", status="failed"))
        server.wait_until(lambda: not open_lines(server))

        reload(server, '"guest" = "new"', '"guest" = "guest"')
        server.http.headers["authorization"] = "Bearer guest"
        batch, output, errors = results(server, batch)
        assert (len(output), len(errors), batch.errors.data[0].code) == (10, 10, "invalid_api_key")


@pytest.mark.slow
def test_its_lines_are_its_key_s_usage_and_wait_for_its_budget(site, tmp_path):
    keys = {"api_keys": {"guest": "guest"}, "admin_key": "me"}
    keys["key_limits"] = {"guest": {"daily_tokens": 300, "models": ["chat"]}}
    models = {"hidden": site.model(tmp_path / "hidden"), "chat": site.script}
    lines = [*(line(n, user="ann") for n in range(20)), line("hidden", model="hidden")]
    with site.serve(models, server=keys, key="guest") as server:
        batch = wait(server, submit(server, lines), lambda now: now.paused)
        assert (batch.paused["code"], batch.model) == ("insufficient_quota", "chat")
        assert batch.request_counts.completed < 10
        server.config_path.write_text(server.config_path.read_text().replace("= 300", "= 9000"))
        server.process.send_signal(signal.SIGHUP)
        batch, output, errors = results(server, batch)

        assert (len(output), ids(errors)) == (20, ["hidden"])
        assert {each["response"]["body"]["service_tier"] for each in output} == {"flex"}
        (row,) = server.http.get("/admin/usage").json()["data"]
        assert (row["key"], row["user"], row["requests"]) == ("guest", "ann", 20)
        assert row["prompt_tokens"] + row["completion_tokens"] == batch.usage.total_tokens


@pytest.mark.slow
def test_without_a_state_folder_the_server_serves_and_says_why(site):
    site.state.write_text("A file is in the way.")
    with site.serve() as server:
        assert server.http.post(CHAT, json=line(0)["body"]).status_code == 200
        upload_reply = server.http.post(
            "/v1/files", files={"file": b"x"}, data={"purpose": "batch"}
        )
        for reply in (upload_reply, server.http.get("/v1/batches")):
            assert reply.status_code == 503
            assert "server.state_dir" in json.loads(reply.text)["error"]["message"]
