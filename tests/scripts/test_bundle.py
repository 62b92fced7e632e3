"""The bundle's parts, and in the slow test the whole of it."""

import json
import os
import platform
import subprocess
import sys
import tarfile
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from app.config.load import load_settings
from scripts.bundle import cuda, run
from scripts.bundle.contents import Manifest
from scripts.bundle.pack import leave_out, pack
from scripts.bundle.shell import OutOfTimeError, Shell
from scripts.bundle.source import write_trimmed
from scripts.bundle.steps import STEPS, Step, Steps, offline_gpu_tests
from scripts.toolchain import SetupError
from tests.e2e.server import wait_until
from tests.fakes.sysfs import write_files

HOST_PACKAGES = ["numpy", "pillow", "hf-xet"]


def test_the_source_keeps_only_what_builds_and_packs_to_the_same_bytes(tmp_path):
    kept = ["llama_cpp/llama.py", "vendor/llama.cpp/ggml/src/ggml-cuda/acc.cu"]
    dropped = ["examples/server.py", "vendor/llama.cpp/models/vocab.gguf"]
    write_files(tmp_path / "source", dict.fromkeys(kept + dropped, "text"))
    archive, packed = tmp_path / "source.tar.gz", []
    for _ in range(2):
        write_trimmed(tmp_path / "source", archive)
        packed.append(archive.read_bytes())
    with tarfile.open(archive) as tar:
        assert tar.getnames() == kept
    assert packed[0] == packed[1]


def test_host_packages_are_left_out_however_they_are_spelt(tmp_path):
    wheels = ["hf_xet-1.8-cp38-abi3-any.whl", "pip-26.0-py3-none-any.whl", "rich-15-py3-any.whl"]
    write_files(tmp_path, dict.fromkeys(wheels, ""))
    assert leave_out(tmp_path, ["HF-Xet", "hf_xet"]) == {"hf-xet": "1.8"}
    assert sorted(path.name for path in tmp_path.iterdir()) == wheels[1:]
    with pytest.raises(SetupError, match=r"names pip, which cannot be left out. Choose from rich"):
        leave_out(tmp_path, ["pip"])


@pytest.mark.parametrize("version", ["3.10", "python3.12", "3.12.1"])
def test_an_unusable_python_version_is_named(tmp_path, version):
    with pytest.raises(SetupError, match=f"HOST_PYTHON={version} is not"):
        pack(tmp_path, version, [])


def test_the_wrong_host_is_named():
    python = ".".join(platform.python_version_tuple()[:2])
    with pytest.raises(SetupError, match=f"make bundle HOST_PYTHON={python}"):
        run.check_host(Manifest("3.99", platform.machine(), "", {}, "", ""))
    with pytest.raises(SetupError, match="is for vax"):
        run.check_host(Manifest(python, "vax", "", {}, "", ""))


def test_the_cpu_is_used_only_when_it_is_asked_for(monkeypatch):
    monkeypatch.setattr("scripts.toolchain.detect_backend", lambda: "cpu")
    monkeypatch.delenv("BACKEND", raising=False)
    with pytest.raises(SetupError, match="No GPU was found"):
        run.choose_toolchain()
    monkeypatch.setenv("BACKEND", "cpu")
    assert run.choose_toolchain().backend == "cpu"


def test_a_race_fails_if_a_server_finished_no_run_and_keeps_the_logs(tmp_path):
    runs = [("single", "Corral", []), ("single", "llama-server", [])]
    runs += [("crowd", "Corral", ["It crashed."]), ("crowd", "llama-server", [])]
    rows = [dict(zip(("workload", "server", "errors"), each, strict=True)) for each in runs]
    files = {"results.json": json.dumps({"measurements": rows}), "corral.log": "why"}
    write_files(tmp_path / "race-8b", files)
    installation = SimpleNamespace(folder=tmp_path, bin=tmp_path, peer="peer")
    shell = SimpleNamespace(run=lambda *_, **__: None)
    steps = Steps(installation, shell, tmp_path / "results", None, "8b", 1)
    steps.race("single")
    with pytest.raises(SetupError, match=r"^Corral completed no run of crowd"):
        steps.race("crowd")
    assert (tmp_path / "results/corral.log").read_text() == "why\n"


def test_the_tuning_step_gives_corral_a_model_and_a_config(tmp_path):
    seen = []

    def run_command(program, *arguments, report=None):
        if program.name == "python":
            subprocess.run([sys.executable, *arguments], check=True)
        else:
            settings = load_settings(arguments[-1], environ={})
            model = settings.models[arguments[1]]
            seen.append((Path(model.source).exists(), model.devices, report.name))
            assert settings.server.state_dir.parent == arguments[-1].parent

    installation = SimpleNamespace(bin=tmp_path, backend="cuda")
    Steps(installation, SimpleNamespace(run=run_command), tmp_path, None, "small", 1).tune()
    assert seen == [(True, ("CUDA0",), "tune.txt")]


def test_steps_are_chosen_by_name():
    races = [name for name in STEPS if name.startswith("race-")]
    assert run.choose(["race", "build"]) == ["build", *races]
    with pytest.raises(SetupError, match="no step biuld"):
        run.choose(["biuld"])


def test_a_run_goes_on_from_the_step_that_did_not_finish(tmp_path, monkeypatch):
    ran, broken = [], {"build-server"}

    def record(name):
        ran.append(name)
        if name in broken:
            raise SetupError(name)

    for name, step in STEPS.items():
        monkeypatch.setitem(STEPS, name, Step(lambda _, name=name: record(name), step.needs))

    def work(name, shape="8b", again=False):
        ran.clear()
        shell, installation = Shell(tmp_path / "log", None), SimpleNamespace(folder=tmp_path)
        run.work_through([name], Steps(installation, shell, tmp_path, None, shape, 1), again=again)
        return ran

    with pytest.raises(SetupError):
        work("race-crowd")
    assert ran == ["install", "build", "build-server"]
    broken.clear()
    assert work("race-crowd") == ["build-server", "race-crowd"]
    assert work("race-crowd") == []
    assert work("race-crowd", again=True) == ["race-crowd"]
    assert work("race-crowd", shape="small") == ["race-crowd"]


def test_a_failed_command_keeps_its_report_and_its_log(tmp_path):
    log, report = tmp_path / "log", tmp_path / "report"
    with pytest.raises(SetupError, match="This command failed"):
        Shell(log, None).run("sh", "-c", "echo found; echo why >&2; exit 1", report=report)
    assert report.read_text() == "found\n"
    assert sorted(log.read_text().split()) == ["found", "why"]


def test_the_time_limit_stops_all_that_a_command_started(tmp_path, monkeypatch):
    pid, follow = tmp_path / "pid", Shell._follow

    def follow_once_started(*given):
        wait_until(lambda: pid.exists() and pid.read_text(), "the grandchild")
        return follow(*given)

    # No time passes until there is a grandchild to stop.
    monkeypatch.setattr("scripts.bundle.shell.time", SimpleNamespace(monotonic=lambda: 0))
    monkeypatch.setattr(Shell, "_follow", follow_once_started)
    with pytest.raises(OutOfTimeError):
        Shell(tmp_path / "log", 0.1).run(
            "sh", "-c", "sleep 600 & echo $! > pid; wait", folder=tmp_path
        )
    wait_until(lambda: has_ended(int(pid.read_text())), "the grandchild's end")


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_cuda_s_missing_parts_come_from_wheels(tmp_path, monkeypatch):
    names = ["include/cublas_v2.h", "include/nvml.h", "lib/libcublas.so.13", "include/cuda.h"]
    write_files(tmp_path / "site/nvidia/cu13", {name: name for name in names})
    prefix = tmp_path / "spare"
    cuda.link_spare_parts(prefix, [tmp_path / "empty", tmp_path / "site"])
    assert (prefix / "lib/libcublas.so").read_text() == "lib/libcublas.so.13\n"
    assert sorted(path.name for path in prefix.glob("include/*")) == ["cublas_v2.h", "nvml.h"]

    monkeypatch.setenv("LIBRARY_PATH", "/own")
    checked = {}
    toolchain = SimpleNamespace(environment=lambda: checked.update(os.environ) or dict(os.environ))
    variables = cuda.environment(prefix, toolchain)
    assert checked["LIBRARY_PATH"] == f"/own:{prefix}/lib"
    assert variables["LIBRARY_PATH"] == os.environ["LIBRARY_PATH"] == "/own"
    assert variables["CPLUS_INCLUDE_PATH"].endswith(f"{prefix}/include")


def test_gpu_tests_that_would_download_a_model_are_left_out(tmp_path):
    # In parts, or this file would be taken for one of them.
    marked = ".".join(["pytest", "mark", "gpu"])
    files = {"a/test_tiny.py": marked, "test_cpu.py": "", "test_real.py": f"{marked} real_models"}
    write_files(tmp_path / "tests", files)
    assert offline_gpu_tests(tmp_path) == [tmp_path / "tests/a/test_tiny.py"]


def test_the_bundle_s_gpu_tests_use_no_sdk_since_it_holds_none():
    texts = [path.read_text() for path in offline_gpu_tests(Path(__file__).parents[2])]
    assert texts
    assert not [text for text in texts if ".openai." in text or ".anthropic." in text]


@pytest.mark.slow
def test_every_step_runs_with_no_network(tmp_path):
    """The compile goes to the usual build cache, so only the first run is long."""
    version = os.environ.get("HOST_PYTHON") or "3.12"
    bundle, host = tmp_path / "a bundle", tmp_path / "host"
    pack(bundle, version, HOST_PACKAGES)
    assert sum(path.stat().st_size for path in bundle.rglob("*")) < 55 * 10**6
    subprocess.run([f"python{version}", "-m", "venv", host], check=True)

    def run_offline(*arguments):
        inherited = {name: text for name, text in os.environ.items() if name != "PYTHONPATH"}
        isolated = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        done = subprocess.run(
            [*isolated, bundle / "run", "--shape", "small", "--repetitions", "1", *arguments],
            env=inherited | {"PYTHON": str(host / "bin/python"), "BACKEND": "cpu"},
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            text=True,
        )
        print(done.stdout, file=sys.stderr)
        return done.returncode, done.stdout

    status, output = run_offline("install", "--again")
    assert status == 1 and "leaves out numpy" in output
    lock = Path(__file__).parents[2] / "requirements.lock"
    subprocess.run([host / "bin/pip", "install", "-q", "-c", lock, *HOST_PACKAGES], check=True)

    assert run_offline(*STEPS, "--again", "--time-limit", "1")[0] == os.EX_TEMPFAIL
    status, output = run_offline(*STEPS)
    assert (status, output.count(": done in")) == (0, len(STEPS))
    results = bundle / "results"
    assert "CPU passed" in (results / "selftest.txt").read_text()
    assert "skipped" in (results / "gpu-tests.txt").read_text()
    measurements = json.loads((results / "results.json").read_text())["measurements"]
    assert not [each for each in measurements if each["errors"] or not each["generated_tokens"]]
    raced = {(f"race-{each['workload']}", each["server"]) for each in measurements}
    races = run.choose(["race"])
    assert raced >= {(name, server) for name in races for server in ("Corral", "llama-server")}

    status, output = run_offline()
    assert status == 0 and "already done" in output and "starting" not in output
