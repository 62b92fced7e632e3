"""The CPU and Vulkan images, built from their Dockerfiles and run as compose would run them.

The containers share the machine's network and have no init process, so the published port and
`init: true` are not tested.
"""

import os
import re
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.deploy.buildah import build, container
from tests.deploy.tools import DOCKER, HOURS, free_port, read_yaml, run
from tests.e2e.server import PATIENCE, ROOT, Server, wait_until
from tests.fakes.collector import collector

pytestmark = pytest.mark.slow

KEY = "sk-image"
# ggml ignores a software device unless it is named, and these two features make it crawl.
LAVAPIPE = {"GGML_VK_VISIBLE_DEVICES": 0, "GGML_VK_DISABLE_F16": 1, "GGML_VK_DISABLE_COOPMAT": 1}
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
IMPORT_EVERYTHING = """
import importlib, pkgutil, app
for module in pkgutil.walk_packages(app.__path__, "app."):
    if not module.name.startswith("app.cluster.") and not module.name.endswith("__main__"):
        print(importlib.import_module(module.name).__name__)
"""
PRINT_FEATURES = """
import llama_cpp
from app.llama import library
library.start()
print(llama_cpp.llama_print_system_info())
"""


class Service:
    """Compose's `corral` service, with a folder for its named volume."""

    def __init__(self, backend, folder):
        self.backend = backend
        self.data = folder / "data"
        self._log_path = folder / "server.log"
        self._spec = read_yaml("compose.yaml")["services"]["corral"]
        self._variables = {}
        if backend == "Vulkan":
            overlay = read_yaml("compose.vulkan.yaml")["services"]["corral"]
            self._spec |= {"image": overlay["image"], "build": overlay["build"]}
            self._variables = LAVAPIPE
        self.image = self._spec["image"]
        self.dockerfile = ROOT / self._spec["build"]["dockerfile"]

    @contextmanager
    def up(self, **variables):
        """Starts a new container, and yields its server once the health check passes."""
        environment = self._environment() | variables
        with container(self.image) as box, ExitStack() as stack:
            words = box.config["Entrypoint"] + self._spec.get("command", box.config["Cmd"])
            _, *check = box.config["Healthcheck"]["Test"]

            def is_healthy():
                probe = subprocess.run(box.command(check, environment), capture_output=True)
                return probe.returncode == 0

            if not self.data.exists():
                # As in Docker, a new volume takes the owner and contents of the image's folder.
                run("cp", "--archive", box.root / "data", self.data)
            assert not is_healthy()
            with self._log_path.open("w") as log:
                command = box.command(words, environment, self._volumes())
                process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, stdout=log, stderr=log
                )
            stack.callback(self._end, process)
            server = Server(process, self._log_path, KEY, stack)
            wait_until(lambda: "Ready." in server.log or process.poll() is not None, timeout=HOURS)
            assert is_healthy()
            yield server

    def _environment(self):
        network = re.compile(r"HF_(ENDPOINT|HUB_DISABLE_XET|HUB_\w+_TIMEOUT)")
        return {
            **{name: text for name, text in os.environ.items() if network.fullmatch(name)},
            **{
                name: text
                for name, text in self._spec["environment"].items()
                if text and "$" not in text
            },
            **self._variables,
            "CORRAL_API_KEY": KEY,
            # These stand in for the published port, since the network is this machine's own.
            "CORRAL_HOST": "127.0.0.1",
            "CORRAL_PORT": free_port(),
            # llama.cpp's threads spin, and crawl when they share cores.
            **{
                f"CORRAL_MODELS__{model}__{setting}": 1
                for model in ("CHAT", "EMBED")
                for setting in ("THREADS", "BATCH_THREADS")
            },
        }

    def _volumes(self):
        mounts = (volume.partition(":") for volume in self._spec["volumes"])
        return [
            f"{self.data if source == 'data' else DOCKER / source}:{target}"
            for source, _, target in mounts
        ]

    def _end(self, process):
        if process.poll() is None:
            # Its workers die with it.
            for front in inside(process)[:1]:
                front.kill()
            process.wait(PATIENCE)
        print(self._log_path.read_text(errors="replace")[-8000:])


def inside(process):
    """The processes that buildah started for the image, its entry point first."""
    found = []
    for child in psutil.Process(process.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            # buildah's own processes have the entry point among their arguments.
            if " ".join(child.cmdline()).startswith("/opt/corral/"):
                found.append(child)
    return found


def cached_models(service):
    stats = {path: path.stat() for path in service.data.rglob("*.gguf")}
    return {path: (stat.st_ino, stat.st_mtime_ns) for path, stat in stats.items()}


def chat(server, max_tokens=12, **options):
    return server.openai.chat.completions.create(
        model="chat", messages=QUESTION, temperature=0, max_tokens=max_tokens, **options
    )


@pytest.fixture(scope="module", params=["CPU", "Vulkan"], ids=str.lower)
def service(request, tmp_path_factory):
    service = Service(request.param, tmp_path_factory.mktemp("image"))
    build(service.dockerfile, service.image)
    return service


@pytest.fixture(scope="module")
def idle(service):
    with container(service.image) as box:
        yield box


def test_it_holds_all_of_corral_and_what_that_imports(idle):
    (installed,) = idle.root.glob("opt/corral/lib/python*/site-packages/app")
    sources = run("git", "ls-files", cwd=ROOT / "app").splitlines()

    assert [name for name in sources if not (installed / name).exists()] == []
    assert "app.llama.runner" in run(*idle.command(["python", "-c", IMPORT_EVERYTHING])).split()


def test_it_holds_one_copy_of_each_library(service, idle):
    names = [path.name.partition(".")[0] for path in idle.root.glob("opt/corral/**/libggml*.so*")]

    assert any(name.startswith(f"libggml-{service.backend.lower()}") for name in names)
    assert len(names) == len(set(names))


def test_it_serves_as_its_own_user(service):
    with service.up() as server:
        chunks = list(chat(server, stream=True))
        texts = ["A dog barks.", "The puppy is barking.", "Interest rates rose."]
        reply = server.openai.embeddings.create(model="embed", input=texts, encoding_format="float")
        dog, puppy, rates = np.array([item.embedding for item in reply.data])

        assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        assert dog @ puppy > 0.5 > dog @ rates
        assert server.metric("corral_generated_tokens_total", model="chat") > 0
        assert server.metric("corral_model_info", backend=service.backend) == 2
        assert "<title>Corral" in server.http.get("/").text
        assert {uid for child in inside(server.process) for uid in child.uids()} == {10001}


def test_it_sends_traces(service):
    with (
        collector() as (url, bodies),
        service.up(OTEL_EXPORTER_OTLP_ENDPOINT=url, NO_PROXY="127.0.0.1") as server,
    ):
        chat(server, max_tokens=1)
        wait_until(lambda: any(b"gen_ai.usage.output_tokens" in body for body in bodies))


def test_it_uses_avx_512_exactly_where_the_processor_has_it(idle):
    features = run(*idle.command(["python", "-c", PRINT_FEATURES]))

    assert ("AVX512 = 1" in features) == ("avx512bw" in Path("/proc/cpuinfo").read_text())


def test_a_new_container_serves_from_the_cache_while_the_hub_is_down(service):
    with service.up():
        before = cached_models(service)
    with service.up(HF_ENDPOINT=f"http://127.0.0.1:{free_port()}") as server:
        assert [server.model(name)["state"] for name in ("chat", "embed")] == ["ready", "ready"]
        assert "Paris" in chat(server).choices[0].message.content

    assert len(before) == 2
    assert cached_models(service) == before


def test_sigterm_lets_a_stream_finish_and_leaves_no_process(service):
    with service.up(CORRAL_DRAIN_TIMEOUT=PATIENCE) as server:
        front, *workers = inside(server.process)
        stream = chat(server, stream=True, max_tokens=64, extra_body={"ignore_eos": True})
        next(stream)
        front.terminate()

        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert server.process.wait(PATIENCE) == 0
        assert "/v1/chat/completions" in server.log.partition("Shutting down")[2]
        assert "Traceback" not in server.log
        assert workers and not any(worker.is_running() for worker in workers)
