"""The placer and the device list with their real child process."""

import asyncio
import shutil
import socket
import sys
import threading

import psutil
import pytest

from app.config.model import ModelSettings
from app.config.settings import PoolSettings
from app.core.devices import BuildInfo, Device, GpuReading, bytes_by_device
from app.core.errors import ModelLoadError
from app.core.fairness import current_tenant
from app.core.loading import MemoryUse, ModelFiles
from app.core.probing import ListDevices, Listing, ModelTraits, Projection
from app.pool.hardware import devices as devices_module
from app.pool.hardware import probe
from app.pool.hardware.devices import Devices
from app.pool.hardware.sensors import Sensor
from app.pool.planning.placer import Placer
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
    assert (first.options.task, first.traits.layers, first.degraded) == ("generate", 7, False)
    monkeypatch.setattr(probe, "module_command", lambda _: NO_CHILD)
    assert await placer.plan(files, MODEL, held={}) == first
    write_tiny_model(files.model, layers=1)
    with pytest.raises(ModelLoadError, match="crashed: out of order"):
        await placer.plan(files, MODEL, held={})


async def test_a_change_to_a_later_part_is_noticed(tmp_path):
    files = ModelFiles(str(write_tiny_model(tmp_path / "model.gguf", tensors_per_part=8)))
    placer = placer_for()
    await placer.plan(files, MODEL, held={})
    last = max(tmp_path.glob("*.gguf"))
    last.write_bytes(last.read_bytes()[:-100])
    with pytest.raises(ModelLoadError, match=f"{last.name} is truncated"):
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
        ("CUDA0", None, {}, {}, 8.5),
        ("CUDA0", None, {"CUDA0": 4}, {}, 8.5),
        ("CUDA0", None, {}, {"CUDA0": 4}, 12.5),
        ("CUDA0", 6, {"CUDA0": 4}, {}, 2),
        ("CUDA0", 6, {}, {"CUDA0": 4}, 6),
        ("CUDA0", 2, {"CUDA0": 4}, {}, 0),
        ("CUDA0", 99, {}, {}, 8.5),
        ("CPU", None, {}, {}, 9.5),
        ("CPU", None, {"CPU": 12}, {}, 3.5),
        ("Vulkan0", None, {"Vulkan0": 4}, {}, 4.5),
        ("Vulkan0", None, {}, {"Vulkan0": 4}, 8.5),
        ("RPC0", None, {"RPC0": 1}, {}, 0),
        ("RPC0.1", None, {"RPC0": 1}, {}, 0),
        ("RPC0", None, {}, {"RPC0": 1}, 8.5),
    ],
)
def test_room(device, budget, held, freed, expected):
    settings = PoolSettings(memory_budget={device: budget * GIB} if budget else {})
    held, freed = ({name: size * GIB for name, size in part.items()} for part in (held, freed))
    assert Placer(ListedDevices(), settings).room(held, freed)[device] == expected * GIB


def test_an_evicted_model_frees_its_runtime_too():
    placer = Placer(ListedDevices(), PoolSettings())
    buffers = [MemoryUse("CUDA0", "weights", 4 * GIB)]
    placer.margins.measure("old", buffers, {"CUDA0": 0}, {"CUDA0": 5 * GIB})
    assert placer.room({}, {"CUDA0": 4 * GIB})["CUDA0"] == 13.5 * GIB


@pytest.mark.parametrize(("held", "freed", "expected"), [(4, 0, 6.5), (0, 4, 10.5)])
def test_mapped_weights_are_neither_free_nor_freed_twice(monkeypatch, held, freed, expected):
    """Of a model's 4 GiB, 3 are mapped, and so among the 10 that the kernel calls available."""
    monkeypatch.setattr("app.pool.planning.placer.mapped_weights", lambda size, _: size * 3 // 4)
    room = Placer(ListedDevices(), PoolSettings()).room({"CPU": held * GIB}, {"CPU": freed * GIB})
    assert room["CPU"] == expected * GIB


@pytest.fixture
def amd_machine(tmp_path, monkeypatch):
    """A placer for one GPU of 16 GiB, with a child that answers for a model of about 8."""

    def build(kind="gpu", total=16 * GIB, crashes=False, backend="ROCm", **card):
        async def ask(_, question, expected):
            if expected is Listing:
                cpu = Device(0, "CPU", "", "cpu", "CPU", 0, 0)
                gpu = Device(1, "ROCm0", "", kind, backend, total, total, "0000:03:00.0")
                return Listing(BuildInfo("", ("ROCm",)), [cpu, gpu])
            if expected is ModelTraits:
                return ModelTraits(
                    architecture="llama", parameters=1, quantization="F16", trained_context=512,
                    layer_bytes=(GIB,) * 8,
                )  # fmt: skip
            (device,) = question.options.devices or ["CPU"]
            if crashes and device != "CPU":
                raise ModelLoadError("llama.cpp crashed: out of memory")
            return Projection(
                (MemoryUse(device, "weights", 8 * GIB), MemoryUse("CPU", "compute", 1))
            )

        monkeypatch.setattr(probe.Probe, "ask", ask)
        monkeypatch.setattr(devices_module, "host_memory", lambda _: (32 * GIB, 32 * GIB))
        return placer_for(sysfs=write_amd_card(tmp_path, **card))

    return build


async def test_a_gpu_too_full_to_be_asked_is_estimated_until_its_model_leaves(amd_machine, files):
    placer = amd_machine(crashes=True, mem_info_vram_used=16 * GIB)
    placement = await placer.plan(files, MODEL, held={}, freed={"ROCm0": 15 * GIB})
    assert placement.footprint()["ROCm0"] == pytest.approx(8 * GIB)
    with pytest.raises(ModelLoadError, match="crashed"):
        await amd_machine(crashes=True).plan(files, MODEL, held={})


async def test_a_gpu_that_was_full_at_start_up_is_used_once_it_empties(amd_machine, files):
    assert (await amd_machine(total=0).plan(files, MODEL, held={})).options.devices == ("ROCm0",)


@pytest.mark.parametrize(
    ("kind", "backend", "held", "on_host"),
    [
        ("gpu", "ROCm", 0, 0),
        ("igpu", "Vulkan", 0, 6),
        ("igpu", "Vulkan", 3, 8),
        ("igpu", "ROCm", 0, 8),
    ],
)
async def test_the_host_is_charged_for_an_integrated_gpu(
    amd_machine, files, kind, backend, held, on_host
):
    small = {"mem_info_vram_total": 2 * GIB, "mem_info_vram_used": 0} if kind == "igpu" else {}
    placement = await amd_machine(kind, backend=backend, **small).plan(
        files, MODEL, held={"ROCm0": held * GIB}
    )
    assert placement.footprint() == {"ROCm0": 8 * GIB, "CPU": on_host * GIB + 1}


async def test_a_stuck_driver_costs_its_readings_and_one_thread(monkeypatch):
    monkeypatch.setattr(devices_module, "_DRIVER_PATIENCE", 0.01)
    answering, calls = threading.Event(), []

    def read(name):
        calls.append(name)
        assert answering.wait(60)
        return GpuReading(name, 1, 2)

    devices = Devices(PoolSettings())
    devices._sensors = {"CUDA0": Sensor("nvidia", 0, "", "", read)}
    for _ in range(3):
        await devices.sample()
    assert not devices.readings() and len(calls) <= 1
    answering.set()
    monkeypatch.setattr(devices_module, "_DRIVER_PATIENCE", 60)
    await devices.sample()
    assert devices.readings() == [GpuReading("CUDA0", 1, 2)]


async def test_one_keys_questions_keep_no_load_and_no_other_key_waiting(files, monkeypatch):
    placer, asked = placer_for(), []
    traits = await placer.traits(files)
    await placer.plan(files, MODEL, held={})
    copies = [ModelFiles(str(shutil.copy(files.model, f"{files.model}.{n}"))) for n in range(21)]

    async def ask(self, question, expected):
        asked.append(question)
        await asyncio.sleep(0)
        return traits

    async def as_key(key, work):
        current_tenant.set(key)
        await work
        return len(asked)

    monkeypatch.setattr(probe.Probe, "ask", ask)
    *_, known, other, load = await asyncio.gather(
        *(as_key("flood", placer.traits(each)) for each in copies[1:]),
        as_key("flood", placer.traits(files)),
        as_key("quiet", placer.traits(copies[0])),
        # A load serves every key that waits for it, whoever started it.
        as_key("flood", placer.plan(files, MODEL, held={})),
    )
    assert len(asked) == len(copies)
    assert (known, other) == (1, 2)
    assert load <= 3


@pytest.mark.parametrize("backend", ["CUDA", "ROCm", "Vulkan"])
def test_a_gpu_build_that_finds_neither_a_gpu_nor_its_sensor_says_so(backend):
    devices = Devices(PoolSettings())
    devices.build = BuildInfo("any", (backend, "RPC", "CPU"))
    [warning] = devices.warnings
    assert warning.startswith(f"This {backend} build found no GPU.")
    devices.build = BuildInfo("any", ("RPC", "CPU"))
    assert devices.warnings == []


async def test_a_plan_does_not_deny_the_gpu_whose_driver_it_warns_of(files):
    devices = Devices(settings := PoolSettings())
    await devices.discover()
    devices.build = BuildInfo("any", ("CUDA", "RPC", "CPU"))
    model = MODEL.model_copy(update={"gpu_layers": 3})
    placement = await Placer(devices, settings).plan(files, model, held={})
    said = " ".join([*placement.warnings, placement.reasons["layers"]]).lower()
    assert "nvidia-smi" in said and "there is no gpu" not in said
