"""A stand-in for Debian's slim image, made by debootstrap, so that a build needs no registry.

It also carries this machine's way to its packages, which keeps that out of the Dockerfiles.
`DEBIAN_MIRROR` names the mirror for debootstrap.
"""

import os
import shutil
import ssl
import sys
from pathlib import Path

from tests.deploy.tools import HOURS, run

SUITES = {"12": "bookworm", "13": "trixie"}
# What the slim image leaves out, now and in later installs. It bears on the sizes in the manual.
UNWANTED = ("usr/share/doc", "usr/share/info", "usr/share/locale", "usr/share/man")
APT_SETTINGS = ("http", "https", "Check-Date", "Check-Valid-Until")
# Not those that name files, which the image lacks.
PIP_SETTINGS = ("index-url", "proxy", "trusted-host", "timeout", "default-timeout")


def write_base(root, version):
    """Fills the folder `root` with a Debian release such as 12.11, at its latest point release."""
    suite = SUITES[version.partition(".")[0]]
    mirror = os.environ.get("DEBIAN_MIRROR", "").split()
    run("debootstrap", "--variant=minbase", suite, root, *mirror, timeout=HOURS)
    for folder in (*UNWANTED, "var/cache/apt", "var/lib/apt/lists"):
        shutil.rmtree(root / folder)
        (root / folder).mkdir()
    files = {
        "etc/dpkg/dpkg.cfg.d/slim": "".join(f"path-exclude /{name}/*\n" for name in UNWANTED),
        "etc/apt/apt.conf.d/slim": 'Dir::Cache { pkgcache ""; srcpkgcache ""; };\n'
        'DPkg::Post-Invoke { "rm -f /var/cache/apt/archives/*.deb"; };\n',
        "etc/apt/apt.conf.d/host": _apt_settings(),
        "etc/pip.conf": _pip_settings(),
        # Installing ca-certificates adds these to the image's own.
        "usr/local/share/ca-certificates/host.crt": _certificates(),
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def _apt_settings():
    return run("apt-config", "dump", "--no-empty", *(f"Acquire::{name}" for name in APT_SETTINGS))


def _pip_settings():
    settings = {"cert": "/etc/ssl/certs/ca-certificates.crt"}
    # Variables are listed as ":env:.NAME", first, and outrank the files.
    for line in reversed(run(sys.executable, "-m", "pip", "config", "list").splitlines()):
        key, _, value = line.partition("=")
        if (name := key.rpartition(".")[2]) in PIP_SETTINGS:
            settings[name] = value.strip("'")
    return "[global]\n" + "".join(f"{name} = {value}\n" for name, value in settings.items())


def _certificates():
    return Path(ssl.get_default_verify_paths().cafile).read_text()
