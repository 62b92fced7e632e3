"""The CPU image's own commands, run in a clean folder and not as root, with no container."""

import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import httpx2
import pytest

from tests.deploy.tools import DOCKERFILES, free_port, image_environment, instructions, run
from tests.e2e.server import PATIENCE, ROOT, wait_until

pytestmark = pytest.mark.slow

DOCKERFILE = DOCKERFILES[0]
UID = 10001
AS_USER = {"user": UID, "group": UID, "extra_groups": []} if os.geteuid() == 0 else {}
SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"
HOURS = 2 * 3600


def fill(folder):
    """What the COPY instructions bring in."""
    for line in instructions(DOCKERFILE, "COPY"):
        if "--from" in line:
            continue
        *sources, destination = line.split()
        (folder / destination).mkdir(exist_ok=True)
        for source in map(ROOT.joinpath, sources):
            if source.is_dir():
                shutil.copytree(source, folder / destination, dirs_exist_ok=True)
            else:
                shutil.copy(source, folder / destination)
    # A wheel that docker/compile.sh has already made saves the compile.
    if wheels := os.environ.get("IMAGE_WHEELS"):
        shutil.copytree(wheels, folder / "wheels")


def build(folder):
    index = {name: text for name, text in os.environ.items() if re.match("PIP_|SSL_", name)}
    environment = {**index, "PATH": SYSTEM_PATH, "HOME": str(folder)}
    for line in instructions(DOCKERFILE, "RUN"):
        if "apt-get" in line or ("compile.sh" in line and (folder / "wheels").exists()):
            continue
        within_folder = line.replace(" /", f" {folder}/")
        run("sh", "-c", within_folder, cwd=folder, env=environment, timeout=HOURS, **AS_USER)


@pytest.fixture
def image(tiny_model):
    # Not pytest's folder, which only its owner may enter.
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        fill(folder)
        (folder / "data").mkdir()
        shutil.copy(tiny_model, folder / "data/tiny.gguf")
        for path in [folder, *folder.rglob("*")] if AS_USER else []:
            os.chown(path, UID, UID)
        build(folder)
        # The last stage has no source.
        shutil.rmtree(folder / "app")
        yield folder


def command(keyword):
    (line,) = instructions(DOCKERFILE, keyword)
    return json.loads(line[line.index("[") :])


def test_the_image_installs_serves_and_stops(image):
    port = free_port()
    environment = {
        name: f"{image}{text}".replace("$PATH", SYSTEM_PATH) if text.startswith("/") else text
        for name, text in image_environment().items()
    } | {
        "HOME": str(image / "data"),
        "CORRAL_HOST": "127.0.0.1",
        "CORRAL_PORT": str(port),
        "CORRAL_MODELS__TINY": json.dumps(
            {"source": "tiny.gguf", "threads": 1, "batch_threads": 1}
        ),
    }
    options = {"cwd": image / "data", "env": environment, **AS_USER}

    def healthy():
        return not subprocess.run(command("HEALTHCHECK"), capture_output=True, **options).returncode

    assert not healthy()
    with subprocess.Popen([*command("ENTRYPOINT"), *command("CMD")], **options) as server:
        try:
            wait_until(healthy, "the health check")
            body = {"prompt": "Hello", "max_tokens": 4, "ignore_eos": True}
            url = f"http://127.0.0.1:{port}/v1/completions"
            reply = httpx2.post(url, json=body, timeout=PATIENCE, trust_env=False)
        finally:
            server.terminate()
    assert reply.json()["usage"]["completion_tokens"] == 4
    assert server.returncode == 0
