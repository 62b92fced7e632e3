import os
import subprocess
import sys

import msgspec
import pytest

from app.core.devices import Device, GpuReading
from app.pool.hardware import sensors
from tests.e2e.server import ROOT
from tests.fakes.nvml import FakeNvml
from tests.fakes.sysfs import GIB, write_amd_card, write_files


@pytest.fixture(autouse=True)
def only_the_fakes(monkeypatch):
    monkeypatch.setattr(sensors, "_nvidia_sensors", list)
    for prefix in ("CUDA", "HIP", "ROCR"):
        monkeypatch.delenv(f"{prefix}_VISIBLE_DEVICES", raising=False)


def listed(name, pci_id, kind="gpu"):
    return Device(0, name, "", kind, name[:-1], 0, 0, pci_id)


def readings(sysfs, *devices):
    return [sensor.read(name) for name, sensor in sensors.find_sensors(devices, sysfs).items()]


def test_no_gpu_gives_no_reading(tmp_path):
    write_files(tmp_path, {"class/drm/card0/device/vendor": "0x8086"})
    assert readings(tmp_path) == []


def test_an_amd_card_is_read_live(tmp_path):
    (sensor,) = sensors.find_sensors([], write_amd_card(tmp_path)).values()
    assert sensor.read("x") == GpuReading("x", 4 * GIB, 16 * GIB, 0.35, 54.0, 120.0)
    write_amd_card(tmp_path, mem_info_vram_used=9 * GIB)
    assert sensor.read("x").used == 9 * GIB
    write_amd_card(tmp_path, mem_info_vram_used="")
    assert sensor.read("x") is None


def test_what_an_amd_card_does_not_report_is_absent(tmp_path):
    write_amd_card(tmp_path, gpu_busy_percent=None, temp1_input=None, power1_average=None)
    assert readings(tmp_path) == [GpuReading("amdgpu0", 4 * GIB, 16 * GIB)]
    write_amd_card(tmp_path, power1_average=None, power1_input=15_500_000)
    assert readings(tmp_path)[0].power == 15.5


@pytest.mark.parametrize(
    ("name", "vram", "used", "total", "carve_out"),
    [("Vulkan0", 16, 5, 48, 16), ("ROCm0", 16, 1, 32, 0), ("ROCm0", 96, 4, 96, 96)],
)
def test_an_integrated_gpu_has_what_its_backend_can_use(
    tmp_path, name, vram, used, total, carve_out
):
    sysfs = write_amd_card(tmp_path, mem_info_vram_total=vram * GIB)
    (sensor,) = sensors.find_sensors([listed(name, "0000:03:00.0", "igpu")], sysfs).values()
    reading = sensor.read(name)
    assert (reading.used, reading.total, sensor.carve_out) == (
        used * GIB,
        total * GIB,
        carve_out * GIB,
    )


@pytest.fixture
def three_cards(tmp_path):
    for card, bus in enumerate(["c1", "03", "83"]):
        write_amd_card(tmp_path, card, f"0000:{bus}:00.0", mem_info_vram_used=int(bus, 16))
    return tmp_path


def test_cards_are_matched_by_pci_id_and_not_by_order(three_cards):
    found = readings(three_cards, listed("ROCm0", "0000:c1:00.0"), listed("ROCm1", "0000:03:00.0"))
    assert {reading.name: reading.used for reading in found} == {"ROCm0": 0xC1, "ROCm1": 0x03}


@pytest.mark.parametrize(
    ("variables", "indices"),
    [
        ({}, [0, 1, 2]),
        ({"HIP": "2,0"}, [2, 0]),
        ({"HIP": ""}, []),
        ({"HIP": "1,-1,2"}, [1]),
        ({"CUDA": "1"}, [1]),
        ({"CUDA": "1", "HIP": "2"}, [2]),
        ({"ROCR": "1,2", "HIP": "1"}, [2]),
        ({"ROCR": "GPU-0000000000000001"}, [2]),
    ],
)
def test_amd_visibility(three_cards, monkeypatch, variables, indices):
    for prefix, value in variables.items():
        monkeypatch.setenv(f"{prefix}_VISIBLE_DEVICES", value)
    assert [r.name for r in readings(three_cards)] == [f"amdgpu{index}" for index in indices]


# In a process of its own, because `pynvml` keeps the first library that it loads.
READ_NVML = """
import pathlib, sys, msgspec
from app.core.devices import Device
from app.pool.hardware.sensors import find_sensors

found = find_sensors(msgspec.json.decode(sys.argv[1], type=list[Device]), pathlib.Path("/nowhere"))
print(msgspec.json.encode([sensor.read(name) for name, sensor in found.items()]).decode())
"""


@pytest.fixture(scope="module")
def nvml(tmp_path_factory):
    fake = FakeNvml(tmp_path_factory.mktemp("nvml"))
    fake.write_gpu(0)
    fake.write_gpu(1, used=GIB, percent=None, celsius=None, milliwatts=None)
    fake.write_gpu(2, total=None)
    return fake


def nvml_readings(nvml, *devices, **variables):
    command = [sys.executable, "-c", READ_NVML, msgspec.json.encode(devices)]
    output = subprocess.check_output(command, cwd=ROOT, env=os.environ | nvml.env | variables)
    return msgspec.json.decode(output, type=list[GpuReading | None])


def test_nvml_gives_what_each_gpu_supports(nvml):
    assert nvml_readings(nvml) == [
        GpuReading("nvidia0", 6 * GIB, 24 * GIB, 0.8, 66, 250.5),
        GpuReading("nvidia1", GIB, 24 * GIB),
        None,
    ]


def test_nvml_is_matched_by_pci_id(nvml):
    found = nvml_readings(nvml, listed("CUDA0", "0000:a2:00.0"), CUDA_VISIBLE_DEVICES="0")
    assert found == [GpuReading("CUDA0", GIB, 24 * GIB)]


@pytest.mark.parametrize(
    ("visible", "names"), [("1", ["nvidia1"]), ("GPU-1bcd,0", ["nvidia1", "nvidia0"]), ("", [])]
)
def test_cuda_visibility(nvml, visible, names):
    assert [r.name for r in nvml_readings(nvml, CUDA_VISIBLE_DEVICES=visible)] == names
