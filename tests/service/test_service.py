import asyncio
import threading

import pytest

from app.chat.chat_model import ChatModel
from app.config.settings import Settings
from app.core.caller import Caller
from app.core.requests import ChatRequest, CompletionRequest, Message, OutputFormat
from app.hub.store import Hub
from app.metrics.registry import Metrics
from app.service import service as service_module
from app.service.collect import collect
from app.service.service import Service
from app.state.database import Database
from app.state.usage import Ledger
from tests.fakes.pool import jobs_of, scripted_pool, write_script

HELLO = ChatRequest(messages=(Message("user", ("Hi",)),))


@pytest.fixture
async def make_service(tmp_path):
    models = {"chat": {"source": write_script(tmp_path / "chat")}}
    settings = Settings(models=models)
    parts = (settings.pool, settings.models, Hub(settings.hub), None, Metrics(models))
    async with (
        Database(tmp_path / "state") as database,
        Ledger(database) as ledger,
        scripted_pool(*parts, queue_depth=8, reader_buffer=2**20) as pool,
    ):
        yield lambda **server: Service(pool, Settings(models=models, server=server), ledger)


@pytest.mark.parametrize(("shared", "distinct"), [(False, 3), (True, 2)])
async def test_keys_share_prefixes_only_if_the_operator_says_so(
    make_service, tmp_path, shared, distinct
):
    service = make_service(share_cache_between_keys=shared)
    # The last would spell the second, were name and salt simply joined.
    for name, salt in [("ops", ""), ("web", ""), ("we", "b")]:
        request = CompletionRequest(prompts=("Hi",), cache_salt=salt)
        await collect(service.complete(request, Caller(name)))
    jobs = jobs_of(tmp_path / "chat")
    assert len({job.cache_salt for job in jobs}) == distinct
    assert [job.tenant for job in jobs] == ["ops", "web", "we"]


async def test_the_log_record_is_filled_in(make_service):
    caller = Caller()
    reply = await collect(make_service().chat(HELLO, caller))
    record = caller.record
    assert (record.model, record.finish_reason, record.usage) == ("chat", "stop", reply.end.usage)
    assert 0 < record.timeline.seconds()["load"] < record.first_token


@pytest.mark.parametrize("slow_step", ["template", "schema"])
async def test_a_slow_template_or_schema_holds_up_nobody_else(make_service, monkeypatch, slow_step):
    service = make_service()
    entered, others_done = threading.Event(), threading.Event()
    if slow_step == "template":
        owner, name, slow = ChatModel, "prepare", service.chat(HELLO, Caller())
    else:
        schema = OutputFormat("json_schema", {"type": "object"}, "json_schema")
        slow = service.complete(CompletionRequest(prompts=("Hi",), output_format=schema), Caller())
        owner, name = service_module, "output_grammar"
    original = getattr(owner, name)

    def held_back(*arguments):
        entered.set()
        assert others_done.wait(60)
        return original(*arguments)

    monkeypatch.setattr(owner, name, held_back)
    waiting = asyncio.create_task(collect(slow))
    await asyncio.to_thread(entered.wait, 60)
    await collect(service.complete(CompletionRequest(prompts=("Hi",)), Caller()))
    others_done.set()
    assert (await waiting).choices[0].text == "Hello there."
