"""`corral selftest`, as a user runs it."""

import asyncio
import json
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from app import __version__
from app.config.settings import PoolSettings
from app.core.devices import Device
from app.core.errors import ConfigError
from app.pool.hardware.devices import Devices
from app.selftest.run import CHECKS, choose_device
from tests.e2e.server import CORRAL, PATIENCE, ROOT, clean_environment, wait_until


def start(*arguments, **variables):
    return subprocess.Popen(
        [*CORRAL, "selftest", *arguments],
        env=clean_environment(variables),
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # As a script's background job starts.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_IGN),
    )


def selftest(*arguments, **variables):
    with start(*arguments, **variables) as process:
        output, errors = process.communicate()
    assert output, errors
    return process.returncode, output


def statuses(output):
    return {name: check["status"] for name, check in json.loads(output)["checks"].items()}


def test_the_cpu_passes_and_skips_what_needs_a_gpu(tmp_path):
    status, output = selftest("--device", "cpu", "--json", TMPDIR=tmp_path, OMP_THREAD_LIMIT="1")
    skipped = {"logits": "skipped", "vram_gauge": "skipped"}
    assert (status, statuses(output)) == (0, dict.fromkeys(CHECKS, "passed") | skipped), output
    report = json.loads(output)
    assert report["passed"] and report["system"]["corral"] == __version__
    assert sorted(report["tokens_per_second"]) == ["batched_decode", "decode", "prefill"]
    assert min(report["tokens_per_second"].values()) > 0
    assert not list(tmp_path.iterdir())


@pytest.mark.gpu
def test_a_gpu_passes_every_check():
    devices = Devices(PoolSettings())
    asyncio.run(devices.discover())
    if not any(device.is_gpu for device in devices.list()):
        pytest.skip("Needs a GPU")
    status, output = selftest("--json")
    assert (status, statuses(output)) == (0, dict.fromkeys(CHECKS, "passed")), output


@pytest.mark.slow
def test_one_failed_check_fails_the_command(faulty_environment, fault_file):
    fault_file.write_text("restoring loses a cell")
    status, output = selftest("--device", "CPU", **faulty_environment)
    failed = [line.split()[1] for line in output.splitlines() if line.startswith("failed")]
    assert (status, failed) == (1, ["spill"]), output
    assert "CPU FAILED" in output and "Tokens per second" in output


def test_a_failed_load_is_reported_with_nothing_private(
    faulty_environment, fault_file, rpc_address
):
    fault_file.write_text("loading crashes")
    private = {"CORRAL_RPC_SERVERS": json.dumps([rpc_address]), "CORRAL_API_KEY": "sk-private"}
    status, output = selftest("--device", "RPC0", "--json", **faulty_environment, **private)
    assert (status, statuses(output)) == (1, dict.fromkeys(CHECKS, "skipped") | {"load": "failed"})
    assert "No kernel image in ~/lib" in "".join(json.loads(output)["log"])
    assert not [text for text in (rpc_address, "sk-private", str(Path.home())) if text in output]


@pytest.mark.slow
def test_stopping_it_leaves_nothing_behind(tmp_path):
    with start("--device", "CPU", TMPDIR=tmp_path) as process:
        wait_until(lambda: list(tmp_path.glob("corral-spill-*")), "the server")
        children = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGTERM)
        process.communicate(timeout=PATIENCE)
    assert process.returncode and children
    assert not [child for child in children if child.is_running()]
    assert not list(tmp_path.iterdir())


def device(name, kind):
    return Device(0, name, name, kind, name, 2**30, 2**30)


def test_the_default_device_is_the_first_that_corral_would_use():
    devices = [device("CPU", "cpu"), device("Vulkan0", "igpu"), device("Vulkan1", "gpu")]
    assert [choose_device(devices[:n], None, []) for n in (1, 2, 3)] == [d.name for d in devices]


def test_a_missing_device_is_named_with_the_reason():
    with pytest.raises(ConfigError, match=r"CUDA0 was not found. Choose from CPU. No driver"):
        choose_device([device("CPU", "cpu"), device("BLAS", "accelerator")], "CUDA0", ["No driver"])
