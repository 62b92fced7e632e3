import asyncio
import errno
import os
import signal
import sys
import threading

import psutil
import pytest

from app.core.errors import ModelLoadError, UnavailableError, WorkerError
from app.core.jobs import Load
from app.core.loading import ModelFiles
from app.hub.messages import DownloadProgress
from app.pool.placement.fit import DoesNotFitError
from tests.pool.harness import HELLO, running, until


async def test_a_crash_fails_only_its_own_requests_and_gives_the_log(tmp_path):
    async with running(tmp_path, {"a": {}, "b": {}}) as h:
        bystander, neighbour = await h.occupy("b"), await h.occupy("a")
        for request in (h.ask("a", "crash"), neighbour):
            with pytest.raises(WorkerError, match=r"SIGABRT.*GGML_ASSERT\(scripted\)"):
                await request
        assert await h.ask("a") == HELLO
        h.open_gate("b")
        assert await bystander == HELLO
        assert h.metric("worker_crashes_total", model="a") == 1
        assert h.metric("requests_total", model="a", outcome="error") == 2


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux shows a pending signal")
async def test_a_request_just_after_a_kill_gets_a_new_worker(tmp_path):
    async with running(tmp_path, {"a": {}}) as h:
        await h.ask("a")
        os.kill(h.status("a").pid, signal.SIGKILL)
        assert await h.ask("a") == HELLO
        assert h.metric("worker_crashes_total") == 1


async def test_a_preloaded_model_comes_back_by_itself(tmp_path):
    async with running(tmp_path, {"a": {"preload": True}}) as h:
        assert not h.pool.ready
        await until(lambda: h.pool.ready)
        pid = h.status("a").pid
        os.kill(pid, signal.SIGKILL)
        await until(lambda: h.status("a").pid not in (None, pid))
        assert h.status("a").error is None


async def test_a_hung_worker_is_killed_and_an_idle_one_is_not(tmp_path):
    async with running(tmp_path, {"a": {}, "idle": {}}) as h:
        for name in ("a", "idle"):
            await h.pool.load(name)
            # Shortened only now, since a loaded machine may take longer than this to start one.
            worker = h.entry(name).instance.worker
            worker._hang_timeout = 0.2
            worker._watchdog.cancel()
            worker._check_silence()
        pid = h.status("a").pid
        with pytest.raises(WorkerError, match=r"hung for 0.2 s \(pool.hang_timeout\)"):
            await h.ask("a", "hang")
        assert not psutil.pid_exists(pid)
        assert h.loaded() == {"idle"}


async def test_a_hung_load_is_killed(tmp_path):
    async with running(tmp_path, {"a": {"script": {"load": "hang"}}}, hang_timeout=0.2) as h:
        with pytest.raises(ModelLoadError, match="hung"):
            await h.ask("a")


async def test_a_silent_load_lives_while_it_reads_from_disk(tmp_path, monkeypatch):
    totals = iter([1, 2, 3, 3])
    monkeypatch.setattr(
        "app.pool.workers.process.WorkerProcess.bytes_read", property(lambda _: next(totals, 3))
    )
    async with running(tmp_path, {"a": {"script": {"load": "hang"}}}, hang_timeout=0.05) as h:
        with pytest.raises(ModelLoadError, match="hung"):
            await h.ask("a")
    assert not list(totals)


async def test_a_crash_loop_is_a_failed_state_until_an_operator_loads(tmp_path, monkeypatch):
    monkeypatch.setattr("app.pool.failures._CRASH_LOOP", 2)
    async with running(tmp_path, {"a": {}}) as h:
        for _ in range(2):
            with pytest.raises(WorkerError):
                await h.ask("a", "crash")
        with pytest.raises(UnavailableError, match=r"keeps crashing.*GGML_ASSERT") as caught:
            await h.ask("a")
        assert caught.value.retry_after > 1
        assert h.status("a").state == "failed"
        assert "GGML_ASSERT" in h.status("a").error
        await h.pool.load("a")
        assert await h.ask("a") == HELLO


async def test_crashes_with_healthy_workers_between_them_are_no_loop(tmp_path, monkeypatch):
    monkeypatch.setattr("app.pool.failures._CRASH_LOOP", 2)
    async with running(tmp_path, {"a": {}, "b": {}}, max_models=1) as h:
        for _ in range(2):
            with pytest.raises(WorkerError):
                await h.ask("a", "crash")
            assert [await h.ask("a"), await h.ask("b")] == [HELLO, HELLO]


@pytest.mark.parametrize(("load", "cause"), [("fail", "says no"), ("crash", "GGML_ASSERT")])
async def test_a_failed_load_names_its_cause_and_can_be_retried(tmp_path, load, cause):
    async with running(tmp_path, {"a": {"script": {"load": load}}}) as h:
        errors = await asyncio.gather(h.ask("a"), h.ask("a"), return_exceptions=True)
        assert all(isinstance(e, ModelLoadError) and cause in e.message for e in errors)
        assert h.status("a").state == "failed"
        assert h.metric("model_load_failures_total", model="a") == 1
        assert h.metric("requests_rejected_total", model="a", reason="load_failed") == 2
        h.rewrite("a")
        assert await h.ask("a") == HELLO


async def test_a_failed_preload_does_not_keep_the_pool_from_being_ready(tmp_path):
    models = {"a": {"preload": True, "script": {"load": "fail"}}, "b": {"preload": True}}
    async with running(tmp_path, models) as h:
        await until(lambda: h.pool.ready)
        assert [status.state for status in h.pool.statuses()] == ["failed", "ready"]


async def test_a_failed_allocation_is_retried_once_with_less(tmp_path):
    script = {"load": "out_of_memory", "context": 1000}
    models = {"a": {"script": script}, "b": {"script": script, "context": 4000}}
    async with running(tmp_path, models) as h:
        assert await h.ask("a") == HELLO
        assert (h.status("a").context, h.status("a").degraded) == (500, True)
        with pytest.raises(ModelLoadError):
            await h.ask("b")
        assert [load.spec.options.context for load in h.commands("b", Load)] == [4000, 2000]


async def test_a_retry_that_has_no_smaller_plan_reports_the_first_cause(tmp_path):
    script = {"load": "out_of_memory", "context": 4000}
    async with running(tmp_path, {"a": {"script": script}}) as h:
        plan = h.placer.plan

        async def without_a_smaller_plan(*arguments, shrink, **options):
            if shrink:
                raise DoesNotFitError("It does not fit.")
            return await plan(*arguments, shrink=shrink, **options)

        h.placer.plan = without_a_smaller_plan
        with pytest.raises(ModelLoadError, match="The script says no"):
            await h.ask("a")


class SlowHub:
    def __init__(self):
        self.failure = None
        self.finished = False
        self.fetches = 0
        self.stopped = threading.Event()

    def is_local(self, source):
        return "remote" not in source

    def fetch(self, source, *, report, cancelled):
        self.fetches += 1
        if not self.is_local(source):
            report(DownloadProgress(1, 4))
            while not (self.finished or cancelled.wait(0.005)):
                if self.failure:
                    raise self.failure
            self.stopped.set()
        return ModelFiles(source)


async def test_a_download_shows_progress_and_fails_alone(tmp_path):
    hub = SlowHub()
    async with running(tmp_path, {"remote": {}, "b": {}}, hub=hub) as h:
        request = await h.enqueue("remote")
        await until(lambda: h.status("remote").progress == 0.25)
        assert h.status("remote").state == "downloading"
        assert await h.ask("b") == HELLO
        hub.failure = OSError(errno.ENOSPC, "No space left on device")
        with pytest.raises(ModelLoadError, match="No space left"):
            await request
        await h.pool.unload("b")
        assert await h.ask("b") == HELLO
        assert hub.fetches == 2


async def test_a_finished_download_goes_on_to_load(tmp_path):
    hub = SlowHub()
    async with running(tmp_path, {"remote": {"script": {"load": "gate"}}}, hub=hub) as h:
        request = await h.enqueue("remote")
        await until(lambda: h.status("remote").state == "downloading")
        hub.finished = True
        await until(lambda: h.status("remote").state == "loading")
        h.open_gate("remote")
        assert await request == HELLO


async def test_closing_answers_everyone_and_leaves_nothing_running(tmp_path):
    hub = SlowHub()
    async with running(tmp_path, {"remote": {}, "b": {}}, hub=hub) as h:
        waiting, stream = await h.enqueue("remote"), await h.occupy("b")
        pid = h.status("b").pid
    for request in (waiting, stream, h.ask("b")):
        with pytest.raises(UnavailableError, match="shutting down"):
            await request
    assert not psutil.pid_exists(pid)
    await until(hub.stopped.is_set)


async def test_a_crash_in_the_warm_up_is_retried_with_less_and_then_names_the_settings(tmp_path):
    async with running(tmp_path, {"a": {"script": {"load": "crash_warming_up"}}, "b": {}}) as h:
        bystander = await h.occupy("b")
        with pytest.raises(
            ModelLoadError, match=r"warm-up failed.*GGML_ASSERT.*`micro_batch_size`"
        ):
            await h.ask("a")
        assert [load.spec.options.context for load in h.commands("a", Load)] == [4096, 2048]
        h.open_gate("b")
        assert await bystander == HELLO
