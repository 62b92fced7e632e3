"""The deployment files, and the outside programs that check them."""

import json
import os
import shutil
import socket
import subprocess

import yaml

from tests.e2e.server import PATIENCE, ROOT

HOURS = 2 * 3600
DOCKER = ROOT / "docker"
DOCKERFILES = [
    DOCKER / "Dockerfile",
    ROOT / "Dockerfile.cuda",
    ROOT / "Dockerfile.rocm",
    DOCKER / "Dockerfile.vulkan",
]


def read_yaml(name):
    return yaml.safe_load((DOCKER / name).read_text())


def rules():
    return [
        rule for group in read_yaml("prometheus/alerts.yml")["groups"] for rule in group["rules"]
    ]


def dashboard():
    return json.loads((DOCKER / "grafana/dashboards/corral.json").read_text())


def panels():
    """The panels by title, without the rows that head them."""
    return {panel["title"]: panel for panel in dashboard()["panels"] if panel["type"] != "row"}


def panel_queries():
    return [
        (title, target["expr"]) for title, panel in panels().items() for target in panel["targets"]
    ]


def instructions(dockerfile, keyword):
    """The arguments of each instruction of one kind."""
    lines = dockerfile.read_text().replace("\\\n", " ").splitlines()
    return [line.removeprefix(keyword).strip() for line in lines if line.startswith(f"{keyword} ")]


def image_environment():
    (line,) = instructions(DOCKERFILES[0], "ENV")
    return dict(pair.split("=") for pair in line.split())


def find(program):
    tools = ROOT / os.environ.get("DEPLOY_VENV", ".venv-deploy") / "bin"
    path = shutil.which(program, path=tools) or shutil.which(program)
    assert path, f"{program} is not on PATH. docs/operations.md lists the tools."
    return path


def run(program, *arguments, timeout=PATIENCE, **options):
    command = [find(program), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
    return done.stdout


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
