"""Each line of a batch is accounted for once: in a file, in its key's usage and in the log."""

import asyncio
import json
import logging
from contextlib import asynccontextmanager
from operator import attrgetter

import httpx2
import pytest

from app.api.batches.input_file import InputFile
from app.api.batches.results import Results
from app.api.batches.runner import BatchRunner
from app.api.batches.sender import Sender
from app.config.settings import Settings
from app.main import create_app
from tests.api.batches.helpers import CHAT, ENDED, ids, jsonl, line
from tests.e2e.server import PATIENCE
from tests.fakes.pool import Reply, scripted_pool, write_script

REPLIES = [
    Reply(when="Wait", then="wait"),
    Reply(when="Poison", then="crash"),
    Reply(when="Forever", endless=True),
    Reply(),
]


class Client(httpx2.AsyncClient):
    async def read(self, path):
        return (await self.get(path)).raise_for_status().json()

    async def until(self, path, condition, decode=httpx2.Response.json):
        async with asyncio.timeout(PATIENCE):
            while True:
                if condition(value := decode(await self.get(path))):
                    return value
                await asyncio.sleep(0.02)

    async def submit(self, lines):
        """Returns the batch's path."""
        form = {"files": {"file": jsonl(lines).encode()}, "data": {"purpose": "batch"}}
        file = (await self.post("/v1/files", **form)).raise_for_status().json()
        body = {"input_file_id": file["id"], "endpoint": CHAT}
        return f"/v1/batches/{(await self.post('/v1/batches', json=body)).json()['id']}"

    async def results(self, path):
        batch = await self.until(path, lambda batch: batch["status"] in ENDED)

        async def records(file):
            text = (await self.get(f"/v1/files/{file}/content")).text if file else ""
            return sorted(map(json.loads, text.splitlines()), key=lambda each: each["line"])

        return batch, await records(batch["output_file_id"]), await records(batch["error_file_id"])


@pytest.fixture
def serving(tmp_path):
    """A whole app in this process. Its `Wait` replies end once the file `gate` exists."""
    script = write_script(
        tmp_path / "chat", replies=REPLIES, gate=str(tmp_path / "gate"), context=256
    )

    @asynccontextmanager
    async def serving(**limits):
        keys = {"api_keys": {"ann": "ann"}, "key_limits": {"ann": limits}}
        server = {"state_dir": tmp_path / "state", **keys}
        settings = Settings(server=server, models={"chat": {"source": script}})
        app = create_app(settings, make_pool=scripted_pool)
        options = {"base_url": "http://127.0.0.1", "headers": {"x-api-key": "ann"}}
        async with (
            app.router.lifespan_context(app),
            Client(transport=httpx2.ASGITransport(app), **options) as client,
        ):
            yield client

    return serving


def answered(count):
    return lambda batch: batch["request_counts"]["completed"] == count


@pytest.mark.parametrize(("broken", "good"), [((InputFile, "plan"), 0), ((Sender, "_may_pass"), 1)])
async def test_a_bug_leaves_no_line_without_a_result(serving, monkeypatch, broken, good):
    monkeypatch.setattr(*broken, lambda *_: 1 / 0)
    # Lines are sent one at a time, in the order of the file.
    monkeypatch.setattr("app.api.batches.sender._WINDOW", 1)
    monkeypatch.setattr(InputFile, "_measure", lambda *_: (b"", 1))
    lines = [line("good"), "", line("refused", max_tokens="many"), line("last", "Wait")]
    async with serving() as client:
        batch, output, errors = await client.results(await client.submit(lines))

    assert (batch["status"], batch["errors"]["data"][0]["code"]) == ("failed", "internal")
    assert batch["request_counts"] == {"total": 3, "completed": good, "failed": 3 - good}
    assert ids(output + errors) == ["good", "refused", "last"]
    assert [each["line"] for each in output + errors] == [1, 3, 4]
    assert {each["error"]["code"] for each in errors} == {"internal"}


async def test_a_damaged_result_is_computed_again(serving, tmp_path):
    async with serving() as client:
        path = await client.submit([line("first"), line("second", "Wait")])
        await client.until(path, answered(1))
    (file,) = tmp_path.glob("state/files/*_output.jsonl")
    file.write_bytes(b"\0" + file.read_bytes()[1:])
    (tmp_path / "gate").touch()
    async with serving() as client:
        assert ids((await client.results(path))[1]) == ["first", "second"]


async def charged(client):
    rows = (await client.read("/admin/usage"))["data"]
    names = "requests", "prompt_tokens", "completion_tokens"
    return [sum(row[name] for row in rows) for name in names]


def reported(batch):
    usage = batch["usage"]
    return [batch["request_counts"]["completed"], usage["input_tokens"], usage["output_tokens"]]


async def until_generated(client, tokens):
    counted = f'corral_generated_tokens_total{{model="chat"}} {tokens}.0'
    await client.until("/metrics", lambda text: counted in text, lambda reply: reply.text)


async def test_a_line_that_a_restart_repeats_is_charged_once(serving, tmp_path):
    async with serving() as client:
        path = await client.submit([line(0), line(1, "Wait"), line(2, "Wait")])
        batch = await client.until(path, answered(1))
        await until_generated(client, 9)
        # Reading the usage saves it, so this is all that `kill -9` would leave.
        assert await charged(client) == reported(batch)
    (tmp_path / "gate").touch()
    async with serving() as client:
        batch, output, _ = await client.results(path)
        assert len(output) == 3
        assert await charged(client) == reported(batch)


async def until_one_has_ended(client):
    await client.until("/page/status", lambda now: any(row["status"] for row in now["requests"]))


async def test_a_line_is_not_charged_before_its_result_is_saved(serving, monkeypatch):
    monkeypatch.setattr("app.api.batches.run._COMMIT_SECONDS", 10 * PATIENCE)
    async with serving() as client:
        path = await client.submit([line(0), line(1, "Wait")])
        await until_one_has_ended(client)
        # This is all that `kill -9` would leave, and the next server would repeat the line.
        assert await charged(client) == reported(await client.read(path)) == [0, 0, 0]
    async with serving() as client:
        batch = await client.read(path)
        assert batch["request_counts"]["completed"] == 1
        assert await charged(client) == reported(batch)


async def test_a_result_counts_against_the_budget_until_it_is_dropped(serving, monkeypatch):
    monkeypatch.setattr("app.api.batches.run._COMMIT_SECONDS", 10 * PATIENCE)
    may_fail = asyncio.Event()

    async def commit(results, change=None):
        if results.pending_bytes:
            await may_fail.wait()
            raise ZeroDivisionError
        return await real_commit(results, change)

    real_commit = Results.commit
    monkeypatch.setattr(Results, "commit", commit)
    async with serving(daily_tokens=1) as client:
        await client.submit([line(0)])
        await until_one_has_ended(client)
        assert (await client.post(CHAT, json=line(0)["body"])).status_code == 429
        monkeypatch.setattr(BatchRunner, "_adopt", lambda *_: asyncio.sleep(0))
        may_fail.set()
        await client.until(
            "/tokenizer_info", lambda status: status == 200, attrgetter("status_code")
        )
        assert (await client.post(CHAT, json=line(0)["body"])).is_success
        assert (await charged(client))[0] == 1


async def test_a_line_that_a_crash_repeats_is_charged_once(serving, tmp_path):
    async with serving() as client:
        path = await client.submit([line(0, "Wait")])
        await until_generated(client, 3)
        assert (await client.post(CHAT, json=line(0, "Poison", user="x")["body"])).is_server_error
        (tmp_path / "gate").touch()
        batch, *_ = await client.results(path)
        rows = (await client.read("/admin/usage"))["data"]

    (row,) = (row for row in rows if not row["user"])
    assert [row["requests"], row["prompt_tokens"], row["completion_tokens"]] == reported(batch)


async def test_a_running_line_counts_against_its_budget_and_pays_for_outrunning_it(serving):
    async with serving(daily_tokens=100) as client:
        path = await client.submit([line(0, "Forever", n=4, max_tokens=150)])
        batch = await client.until(path, lambda now: now["paused"] or now["status"] in ENDED)
        assert batch["paused"]["code"] == "insufficient_quota"
        assert sum((await charged(client))[1:]) >= 100 + 256
        # The line will be sent again, so it is not listed as a failure.
        rows = (await client.read("/page/status"))["requests"]
        assert [row for row in rows if row["outcome"] == "error"] == []


async def test_lines_are_logged_and_listed_and_the_batchs_own_posts_are_not_listed(
    serving, caplog, tmp_path
):
    caplog.set_level(logging.INFO, "corral.access")
    async with serving() as client:
        path = await client.submit([line(0, "Wait"), line(1, max_tokens="many")])
        await client.until(path, lambda batch: batch["request_counts"]["failed"])
        await until_generated(client, 3)
        rows = (await client.read("/page/status"))["requests"]
        assert sorted(row["outcome"] for row in rows) == ["error", "running"]
        (tmp_path / "gate").touch()
        batch, output, errors = await client.results(path)
        rows = {row["id"]: row for row in (await client.read("/page/status"))["requests"]}

    good, bad = (each["response"]["request_id"] for each in output + errors)
    assert rows.keys() == {good, bad}
    assert [rows[good][name] for name in ("outcome", "model", "generated_tokens")] == [
        "success",
        "chat",
        3,
    ]
    fields = (record.fields for record in caplog.records if record.name == "corral.access")
    logged = [(f["id"], f["status"], f["caller"], f["batch"]) for f in fields if f["path"] == CHAT]
    assert logged == [(bad, 400, "ann", batch["id"]), (good, 200, "ann", batch["id"])]


async def test_a_line_is_a_span(serving, monkeypatch):
    sdk = pytest.importorskip("opentelemetry.sdk.trace")
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    provider, exporter = sdk.TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr("app.main.start_tracing", lambda: provider)
    async with serving() as client:
        batch, (result,), _ = await client.results(await client.submit([line(0)]))
        await client.post("/completion", json={"prompt": "Hi"})

    spans = {span.name: span.attributes for span in exporter.get_finished_spans()}
    assert spans["chat chat"]["corral.request_id"] == result["response"]["request_id"]
    assert spans["chat chat"]["corral.batch"] == batch["id"]
    assert spans["chat chat"]["gen_ai.usage.output_tokens"] == 3
    assert "corral.batch" not in spans["text_completion chat"]


async def test_lines_push_no_other_request_off_the_list(serving, monkeypatch):
    monkeypatch.setattr("app.api.request_list.RECENT_REQUESTS", 2)
    monkeypatch.setattr("app.api.web.status._LISTED_REQUESTS", 1)
    async with serving() as client:
        await client.post(CHAT, json=line(0)["body"], headers={"x-request-id": "ended"})
        path = await client.submit([*map(line, range(3)), line("running", "Wait")])
        await client.until(path, answered(3))
        await until_generated(client, 15)
        body, headers = line(0, "Wait")["body"], {"x-request-id": "running"}
        chat = asyncio.create_task(client.post(CHAT, json=body, headers=headers))
        await until_generated(client, 18)
        rows = (await client.read("/page/status"))["requests"]
        chat.cancel()
        await asyncio.wait([chat])

    assert [row["id"] for row in rows] == ["running", "ended"]
