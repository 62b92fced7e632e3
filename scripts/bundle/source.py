"""Trims the bindings' source distribution to the files that build them and llama-server."""

import gzip
import tarfile
from fnmatch import fnmatch
from pathlib import Path

LLAMA_CPP = "vendor/llama.cpp"
_BINDINGS = ("CMakeLists.txt", "LICENSE.md", "README.md", "pyproject.toml", "llama_cpp/*")
# llama-server needs the templates of its web page even when it is built without the page.
_LLAMA_CPP = (
    "CMakeLists.txt", "LICENSE", "licenses/*", "cmake/*", "scripts/*.cmake", "ggml/*", "include/*",
    "src/*", "vendor/*", "common/*", "tools/*", "ui/apps/chat/CMakeLists.txt", "ui/apps/chat/ui.*",
)  # fmt: skip
_KEPT = (*_BINDINGS, *(f"{LLAMA_CPP}/{pattern}" for pattern in _LLAMA_CPP))


def write_trimmed(source: Path, archive: Path) -> None:
    """The same source gives the same bytes, so their digest can name a build tree."""
    names = sorted(str(path.relative_to(source)) for path in source.rglob("*") if path.is_file())
    with (
        gzip.GzipFile(archive, "wb", mtime=0) as compressed,
        tarfile.open(fileobj=compressed, mode="w") as tar,
    ):
        for name in names:
            if any(fnmatch(name, pattern) for pattern in _KEPT):
                tar.add(source / name, name, filter=_anonymous)


def _anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member
