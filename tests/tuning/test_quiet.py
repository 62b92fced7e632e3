import os
from types import SimpleNamespace

import pytest

from app.core.devices import GpuReading
from app.tuning import quiet
from app.tuning.quiet import BusyError, Quiet

GIB = 2**30


def watch(monkeypatch, readings, share=1.0):
    """The first of `readings` is from before tuning, and the last repeats."""
    monkeypatch.setattr(quiet, "cpu_share", lambda _: share)

    async def sample():
        del readings[: len(readings) > 1]

    other = GpuReading("CUDA1", GIB, 8 * GIB, 1.0)
    devices = SimpleNamespace(sample=sample, readings=lambda: [readings[0], other])
    return Quiet(devices, ["CUDA0"], 4)


def card(utilization, used=1):
    return GpuReading("CUDA0", used * GIB, 8 * GIB, utilization)


@pytest.mark.parametrize(
    ("readings", "share", "message"),
    [
        ([card(0.9)], 1, "CUDA0 is 90% busy"),
        ([card(0.9), card(0), card(0)] * 20, 1, "CUDA0 is 90% busy"),
        ([card(0), card(None, used=5)], 1, "another program has taken 4.00 GiB"),
        ([card(0)], 0.5, "The CPU is busy"),
    ],
)
async def test_a_busy_device_is_refused(monkeypatch, readings, share, message):
    with pytest.raises(BusyError, match=message):
        await watch(monkeypatch, readings, share).require()


async def test_a_desktop_and_the_last_workers_traces_are_no_obstacle(monkeypatch):
    readings = [card(0.1), card(0.9, used=6), card(0.1, used=6), card(0.1)]
    await watch(monkeypatch, readings).require()
    assert readings == [card(0.1)]


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="It needs an affinity mask.")
def test_threads_that_must_share_cores_are_noticed():
    mask = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(mask)})
    try:
        assert 0 < quiet.cpu_share(4) < 0.6
    finally:
        os.sched_setaffinity(0, mask)
