"""VRAM readings where no driver's sensor answers, and the margins that are measured with them."""

from types import SimpleNamespace

import pytest

from app.config.settings import PoolSettings
from app.core.devices import BuildInfo, Device, GpuReading
from app.core.errors import ModelLoadError
from app.core.loading import MemoryUse
from app.core.probing import Listing, Readings
from app.pool.hardware import probe
from app.pool.hardware.devices import Devices
from app.pool.placement.margins import Margins
from app.pool.planning.placer import Placer
from tests.fakes.sysfs import GIB
from tests.pool.harness import running

MIB = 2**20


@pytest.fixture
def vulkan(monkeypatch):
    """What ggml says that a card of 8 GiB has in use; None if the card has gone."""
    state = {"used": GIB}

    async def ask(_, question, expected):
        if expected is Listing:
            card = Device(0, "Vulkan0", "", "gpu", "Vulkan", 8 * GIB, 8 * GIB - state["used"])
            return Listing(BuildInfo("", ("Vulkan",)), [card])
        if state["used"] is None:
            raise ModelLoadError("llama.cpp crashed: device lost")
        return Readings([GpuReading(name, state["used"], 8 * GIB) for name in question.names])

    monkeypatch.setattr(probe.Probe, "ask", ask)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return state


async def test_ggml_feeds_the_gauges_and_the_free_memory(vulkan, tmp_path):
    devices = Devices(PoolSettings(sysfs=tmp_path))
    async with devices.monitored(dict):
        await devices.discover()
        vulkan["used"] = 5 * GIB
        await devices.sample()
        assert devices.readings() == [GpuReading("Vulkan0", 5 * GIB, 8 * GIB)]
        assert (devices.is_live("Vulkan0"), devices.list()[0].free_bytes) == (True, 3 * GIB)
        vulkan["used"] = None
        await devices.sample()
        assert not devices.readings()


async def test_ggml_stands_in_for_a_sensor_that_says_nothing(vulkan, tmp_path, monkeypatch):
    silent = SimpleNamespace(read=lambda name: None)
    monkeypatch.setattr("app.pool.hardware.devices.find_sensors", lambda *_: {"Vulkan0": silent})
    devices = Devices(PoolSettings(sysfs=tmp_path))
    async with devices.monitored(dict):
        await devices.discover()
        assert devices.readings() == [GpuReading("Vulkan0", GIB, 8 * GIB)]


async def test_the_pools_models_stand_in_for_a_driver_that_keeps_no_count(vulkan, tmp_path):
    vulkan["used"] = 0
    devices = Devices(PoolSettings(sysfs=tmp_path))
    async with devices.monitored(lambda: {"Vulkan0": 3 * GIB}):
        await devices.discover()
        assert devices.readings() == [GpuReading("Vulkan0", 3 * GIB, 8 * GIB)]
        assert not devices.is_live("Vulkan0")


@pytest.mark.parametrize("rise", [0, 3 * GIB])
async def test_a_reading_that_a_load_does_not_move_is_no_longer_trusted(vulkan, tmp_path, rise):
    devices = Devices(PoolSettings(sysfs=tmp_path))
    placer = Placer(devices, PoolSettings(sysfs=tmp_path))
    async with devices.monitored(lambda: {"Vulkan0": 3 * GIB}):
        await devices.discover()
        before = await placer.gpu_use()
        vulkan["used"] += rise
        await placer.measure_runtime("a", [MemoryUse("Vulkan0", "weights", 3 * GIB)], before)
        assert devices.readings() == [GpuReading("Vulkan0", 4 * GIB, 8 * GIB)]
        assert devices.is_live("Vulkan0") == bool(rise)


async def test_a_vulkan_build_says_so_if_it_finds_no_gpu(monkeypatch, tmp_path):
    async def ask(*_):
        return Listing(BuildInfo("", ("Vulkan",)), [])

    monkeypatch.setattr(probe.Probe, "ask", ask)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    devices = Devices(PoolSettings(sysfs=tmp_path))
    await devices.discover()
    assert "/dev/dri/renderD" in devices.missing[0]


@pytest.mark.parametrize(
    ("rise", "margin"),
    [(4300, 300 + 512), (4000, 512), (7200, 3200 + 512), (3000, 1536), (9000, 1536)],
    ids=["measured", "no runtime", "a large pool", "another process left", "another process came"],
)
def test_a_margin_is_assumed_until_a_load_measures_it(rise, margin):
    margins = Margins()
    assert margins.of("CUDA0", 24 * GIB) == 1536 * MIB
    buffers = [MemoryUse("CUDA0", "weights", 4000 * MIB), MemoryUse("CPU", "weights", GIB)]
    margins.measure("chat", buffers, {"CUDA0": GIB}, {"CUDA0": GIB + rise * MIB})
    assert margins.of("CUDA0", 24 * GIB) == margin * MIB
    assert margins.of("CUDA1", 24 * GIB) == 1536 * MIB


async def test_a_load_measures_its_runtime(tmp_path):
    models = {"a": {"script": {"memory": {"CUDA0": 1000}}}}
    async with running(tmp_path, models, memory_budget={"CUDA0": 5000}) as h:
        h.placer.gauge = iter([{"CUDA0": 50}, {"CUDA0": 1350}])
        await h.ask("a")
        assert h.metric("model_runtime_memory_bytes", model="a", device="CUDA0") == 300
        assert h.placer.margins.of("CUDA0", 24 * GIB) == 300 + 512 * MIB
