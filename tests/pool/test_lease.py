import asyncio

import psutil
import pytest

from app.core.errors import ContextOverflowError, InvalidRequestError, OverloadedError
from app.core.events import Finished
from app.core.jobs import Cancel, ShareCpu, Submit
from app.core.sampling import Sampling, Stopping
from tests.pool.harness import HELLO, generate, running, until


async def test_each_event_carries_its_jobs_index(tmp_path):
    jobs = [generate("endless", stopping=Stopping(max_tokens=count)) for count in (7, 2, 4)]
    async with running(tmp_path, {"a": {}}) as h, h.lease("a") as lease, lease.run(*jobs) as events:
        ends = {i: e.usage.generated_tokens async for i, e in events if isinstance(e, Finished)}
    assert ends == {0: 7, 1: 2, 2: 4}
    assert lease.load_seconds > 0


async def test_one_job_failing_cancels_the_others(tmp_path):
    async with running(tmp_path, {"a": {"context": 50}}) as h, h.lease("a") as lease:
        with pytest.raises(ContextOverflowError):
            async with lease.run(generate("wait"), generate("x" * 99)) as events:
                _ = [event async for event in events]
        await until(lambda: h.status("a").running + h.status("a").waiting == 0)
        assert len(h.commands("a", Cancel)) == 1
        assert h.metric("requests_total", outcome="invalid") == 1
        assert h.metric("requests_total", outcome="cancelled") == 0


async def test_a_cancelled_request_stops_and_its_tokens_count(tmp_path):
    async with running(tmp_path, {"a": {}}) as h:
        request = await h.occupy("a")
        await until(lambda: h.metric("generated_tokens_total") == 3)
        request.cancel()
        await until(lambda: h.status("a").running == 0)
        assert len(h.commands("a", Cancel)) == 1
        assert h.metric("requests_total", outcome="cancelled") == 1
        assert h.metric("prompt_tokens_total") == len("wait")
        assert h.metric("generated_tokens_total") == 3


@pytest.mark.parametrize("job", [generate("\ud800"), generate(sampling=Sampling(seed=2**70))])
async def test_a_job_that_cannot_be_sent_is_refused_whole(tmp_path, job):
    async with running(tmp_path, {"a": {}}) as h, h.lease("a") as lease:
        with pytest.raises(InvalidRequestError):
            async with lease.run(generate(), job):
                pass
        assert await h.ask("a") == HELLO
        assert len(h.commands("a", Submit)) == 1


async def test_a_full_queue_refuses_only_for_its_own_model(tmp_path):
    async with running(tmp_path, {"a": {}, "b": {}}, queue_depth=2) as h:
        held = [await h.occupy("a"), await h.occupy("a")]
        with pytest.raises(OverloadedError, match=r"limits\.queue_depth"):
            await h.ask("a")
        assert h.metric("requests_rejected_total", model="a", reason="overloaded") == 1
        assert await h.ask("b") == HELLO
        h.open_gate("a")
        await asyncio.gather(*held)
        assert await h.ask("a") == HELLO


async def test_a_stalled_reader_is_cancelled_and_a_steady_one_is_not(tmp_path):
    async with running(tmp_path, {"a": {}}, reader_buffer=2000) as h, h.lease("a") as lease:
        async with lease.run(generate("endless")) as events:
            await until(lambda: h.metric("requests_total", outcome="cancelled") == 1)
            with pytest.raises(OverloadedError, match=r"limits\.reader_buffer"):
                await anext(events)
        assert len(await h.ask("a", "endless", n=50, stopping=Stopping(max_tokens=30))) == 6000


async def test_busy_cpu_models_share_the_cores(tmp_path, monkeypatch):
    monkeypatch.setattr("app.pool.pool.usable_cores", lambda _: 8)
    async with running(tmp_path, {"a": {"threads": 8}, "b": {"threads": 8}}) as h:
        stream = await h.occupy("a")
        await h.ask("b")
        h.open_gate("a")
        await stream
        await h.ask("b")
        for name in "ab":
            await h.ask(name)
            assert h.commands(name, ShareCpu) == [ShareCpu(4), ShareCpu(None)]


async def test_a_workers_environment(tmp_path):
    async with running(tmp_path, {"a": {}}) as h:
        await h.pool.load("a")
        environment = psutil.Process(h.status("a").pid).environ()
    assert environment["OPENBLAS_NUM_THREADS"] == environment["GGML_NO_BACKTRACE"] == "1"
