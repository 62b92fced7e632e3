"""Builds and runs images with buildah, which needs no daemon, overlay mounts or cgroups."""

import json
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

from scripts.native import cache_dir
from tests.deploy.base_image import write_base
from tests.deploy.tools import find, instructions, run
from tests.e2e.server import ROOT

# Apart from the user's own images, where the stand-in would pass for Debian's.
STORE = cache_dir() / "images"
OPTIONS = ("--storage-driver", "vfs", "--root", STORE / "root", "--runroot", STORE / "run")


def buildah(*arguments):
    return run("buildah", *OPTIONS, *arguments).strip()


def build(dockerfile, tag):
    """Builds a Dockerfile that starts from Debian. Layers are kept, and the compile with them."""
    assert os.geteuid() == 0, "debootstrap and buildah's chroot need root."
    version = dict(line.split("=") for line in instructions(dockerfile, "ARG"))["DEBIAN_VERSION"]
    _ensure_base(version)
    command = [find("buildah"), *OPTIONS, "build", "--isolation", "chroot", "--pull-never"]
    # The OCI format has no health check.
    command += ["--layers", "--format", "docker", "--file", dockerfile, "--tag", tag, ROOT]
    subprocess.run(command, stdin=subprocess.DEVNULL, check=True)


def _ensure_base(version):
    name = f"localhost/debian:{version}-slim"
    if name not in buildah("images", "--format", "{{.Name}}:{{.Tag}}").split():
        with container("scratch") as base:
            write_base(base.root, version)
            buildah("config", "--env", "PATH=/usr/sbin:/usr/bin:/sbin:/bin", base.name)
            buildah("commit", "--format", "docker", base.name, name)


class Container:
    """A copy of an image's files. It shares this machine's network and process table."""

    def __init__(self, name):
        self.name = name
        self.root = Path(buildah("mount", name))
        self.config = json.loads(buildah("inspect", name))["Docker"]["config"]

    def command(self, words, environment=None, volumes=()):
        """The command that runs `words` inside, as the image's user and with its variables."""
        options = ["--isolation", "chroot", "--cap-drop", "all"]
        options += [f"--env={name}={value}" for name, value in (environment or {}).items()]
        options += [f"--volume={volume}" for volume in volumes]
        return [find("buildah"), *OPTIONS, "run", *options, self.name, "--", *words]


@contextmanager
def container(image):
    name = buildah("from", "--pull-never", "--format", "docker", image)
    try:
        yield Container(name)
    finally:
        buildah("rm", name)
