"""The placer and the device list with their real child process."""

import asyncio
import socket
import sys

import psutil
import pytest

from app.config.model import ModelSettings
from app.config.settings import PoolSettings
from app.core.devices import Device, bytes_by_device
from app.core.errors import ModelLoadError
from app.core.loading import ModelFiles
from app.core.probing import ListDevices, Listing
from app.pool import devices as devices_module
from app.pool import probe
from app.pool.devices import Devices
from app.pool.placement import Placer
from tests.fakes.rpc import RpcServer
from tests.fakes.sysfs import GIB, write_amd_card
from tests.fakes.tiny_models import write_tiny_model

MODEL = ModelSettings(source="model", cache_tokens=512)
NO_CHILD = (sys.executable, "-c", "raise SystemExit('out of order')")


@pytest.fixture(autouse=True)
def no_real_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def files(tmp_path):
    return ModelFiles(str(write_tiny_model(tmp_path / "model.gguf", layers=6, width=128)))


def placer_for(**chosen):
    settings = PoolSettings(**chosen)
    return Placer(Devices(settings), settings)


async def test_a_second_plan_needs_no_child_until_the_file_changes(files, monkeypatch):
    placer = placer_for()
    first = await placer.plan(files, MODEL, held={})
    assert (first.facts.task, first.facts.layers, first.degraded) == ("generate", 7, False)
    monkeypatch.setattr(probe, "_COMMAND", NO_CHILD)
    assert await placer.plan(files, MODEL, held={}) == first
    write_tiny_model(files.model, layers=1)
    with pytest.raises(ModelLoadError, match="crashed: out of order"):
        await placer.plan(files, MODEL, held={})


async def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ModelLoadError, match=r"gone\.gguf cannot be read"):
        await placer_for().plan(ModelFiles(str(tmp_path / "gone.gguf")), MODEL, held={})


async def test_a_cancelled_question_leaves_no_child():
    def children():
        return {child.pid for child in psutil.Process().children()}

    before, asked = children(), asyncio.Event()

    async def wait_forever(address):
        async with probe.Probe() as child:
            await child.ask(ListDevices(), Listing)
            asked.set()
            await child.ask(ListDevices((address,), 0), Listing)

    with socket.create_server(("127.0.0.1", 0)) as silent:
        task = asyncio.create_task(wait_forever(f"127.0.0.1:{silent.getsockname()[1]}"))
        await asked.wait()
        assert children() - before
        task.cancel()
        await asyncio.wait([task])
    assert not children() - before


async def test_a_silent_rpc_server_is_left_out(monkeypatch):
    monkeypatch.setattr(devices_module, "_RPC_PATIENCE", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        devices = Devices(PoolSettings(rpc_servers=[f"127.0.0.1:{silent.getsockname()[1]}"]))
        await devices.discover()
    assert [device.name for device in devices.list()] == ["CPU"]
    assert "busy with another client" in devices.warnings[0]


async def test_a_busy_rpc_server_is_estimated_and_a_lost_one_renames_nothing(files):
    with RpcServer() as first, RpcServer() as second:
        placer = placer_for(rpc_servers=[first.address, second.address])
        first.stop()
        measured = await placer.plan(files, MODEL, held={})
        assert measured.options.devices == ("RPC1",)
        assert first.address in measured.warnings[0]

        # Any contact with it would now fail.
        second.stop()
        other = MODEL.model_copy(update={"threads": 99})
        estimated = await placer.plan(files, other, held={}, freed={"RPC1": 1})
        on_gpu = [bytes_by_device(plan.memory)["RPC1"] for plan in (estimated, measured)]
        assert on_gpu[0] == pytest.approx(on_gpu[1], 0.1)


async def test_a_model_needs_the_whole_of_a_server_with_two_devices(files):
    with RpcServer(devices=2) as server:
        placer = placer_for(rpc_servers=[server.address])
        model = MODEL.model_copy(update={"devices": ("RPC0.1",)})
        alone = await placer.plan(files, model, held={})
        beside = await placer.plan(files, model, held={"RPC0": 1})
        instead = await placer.plan(files, model, held={}, freed={"RPC0": 1})
    assert bytes_by_device(alone.memory).keys() == {"CPU", "RPC0.1"}
    assert (beside.options.devices, beside.degraded) == ((), True)
    assert bytes_by_device(instead.memory).keys() == {"CPU", "RPC0", "RPC0.1"}


async def test_a_build_without_the_machines_gpu_says_how_to_rebuild(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "0")
    devices = Devices(PoolSettings(sysfs=write_amd_card(tmp_path), memory_budget={"GPU0": GIB}))
    await devices.discover()
    if set(devices.build.backends) - {"CPU", "RPC"}:
        pytest.skip("This is a GPU build")
    assert "has an AMD GPU" in caplog.text
    assert "make install BACKEND=rocm" in caplog.text
    assert "memory_budget names GPU0, but the devices are CPU" in caplog.text
    assert [reading.name for reading in devices.readings()] == ["amdgpu0"]


class ListedDevices:
    """16 GiB each, 10 of them free. CPU and CUDA0 have live readings."""

    def list(self):
        names = ("CPU", "CUDA0", "Vulkan0", "RPC0", "RPC0.1")
        return [Device(0, name, "", "gpu", "", 16 * GIB, 10 * GIB) for name in names]

    def is_live(self, name):
        return name in ("CPU", "CUDA0")


@pytest.mark.parametrize(
    ("device", "budget", "held", "freed", "expected"),
    [
        ("CUDA0", None, {}, {}, 9),
        ("CUDA0", None, {"CUDA0": 4}, {}, 9),
        ("CUDA0", None, {}, {"CUDA0": 4}, 13),
        ("CUDA0", 6, {"CUDA0": 4}, {}, 2),
        ("CUDA0", 6, {}, {"CUDA0": 4}, 6),
        ("CUDA0", 2, {"CUDA0": 4}, {}, 0),
        ("CUDA0", 99, {}, {}, 9),
        ("CPU", None, {}, {}, 9.5),
        ("CPU", None, {"CPU": 12}, {}, 3.5),
        ("Vulkan0", None, {"Vulkan0": 4}, {}, 5),
        ("Vulkan0", None, {}, {"Vulkan0": 4}, 9),
        ("RPC0", None, {"RPC0": 1}, {}, 0),
        ("RPC0.1", None, {"RPC0": 1}, {}, 0),
        ("RPC0", None, {}, {"RPC0": 1}, 9),
    ],
)
def test_room(device, budget, held, freed, expected):
    settings = PoolSettings(memory_budget={device: budget * GIB} if budget else {})
    held, freed = ({name: size * GIB for name, size in part.items()} for part in (held, freed))
    assert Placer(ListedDevices(), settings).room(held, freed)[device] == expected * GIB
