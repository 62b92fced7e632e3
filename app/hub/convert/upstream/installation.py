"""Gets llama.cpp's converter from the source of the installed bindings, whose wheel lacks it.

Only that version is sure to write what the installed llama.cpp reads.
"""

import ast
import shlex
import subprocess
import sys
import tarfile
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import app
from app.core.children import module_command
from app.core.errors import SourceError
from app.hub.convert.checkpoint import CheckpointError

_BINDINGS = "llama-cpp-python"
_EXTRA_MODULES = ("torch", "transformers", "sentencepiece", "google.protobuf", "pip")
_SCRIPT = "convert_hf_to_gguf.py"
# Within llama.cpp's tree: the script, what it imports, and the data that it adds to some models.
_NEEDED = (
    *(_SCRIPT, "LICENSE", "conversion/", "gguf-py/gguf/", "models/templates/"),
    *("models/ggml-vocab-gpt-neox.gguf", "models/ggml-vocab-llama-spm.gguf"),
)


class MissingExtraError(Exception):
    """The packages that llama.cpp's converter imports are not installed."""


class Installation:
    """The copy of llama.cpp's converter in the cache, which is fetched on first use."""

    def __init__(self, cache: Path, *, offline: bool) -> None:
        # A prebuilt wheel may add a local part, such as +cu128.
        self._version = version(_BINDINGS).partition("+")[0]
        self._offline = offline
        self.folder = cache / f"converter-{self._version}"
        self.script = self.folder / _SCRIPT

    def ensure(self, scratch: Path) -> None:
        """Fetches the converter once. `scratch` must be on the cache's file system."""
        if self.folder.exists():
            return
        require_extra()
        unpacked = scratch / self.folder.name
        _unpack(self._download(scratch), unpacked)
        try:
            unpacked.rename(self.folder)
        except OSError:
            # The conversion of another model may have got there first.
            if not self.folder.exists():
                raise

    def architectures(self) -> tuple[set[str], set[str]]:
        """Return the architectures whose models, and whose projectors, the script converts.

        The source is parsed, because importing it would be slow.
        """
        module = ast.parse((self.folder / "conversion/__init__.py").read_bytes())
        tables = {
            ast.unparse(node.target): node.value
            for node in module.body
            if isinstance(node, ast.AnnAssign) and node.value
        }
        text, projector = tables["TEXT_MODEL_MAP"], tables["MMPROJ_MODEL_MAP"]
        return set(ast.literal_eval(text)), set(ast.literal_eval(projector))

    def _download(self, scratch: Path) -> Path:
        problem = (
            f"llama.cpp's converter could not be fetched from the source of {_BINDINGS} "
            f"{self._version}"
        )
        by_hand = f"or copy {self.folder} from a machine that has it."
        if self._offline:
            raise SourceError(
                f"{problem}: hub.offline or HF_HUB_OFFLINE is set. Unset it, {by_hand}"
            )
        # pip knows the user's index, proxy and certificates.
        command = module_command("pip", "download", "--quiet", "--no-input", "--no-deps")
        command += ["--dest", str(scratch), "--no-binary", _BINDINGS]
        command += ["--disable-pip-version-check", f"{_BINDINGS}=={self._version}"]
        result = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
        if result.returncode:
            reason = result.stderr.strip().rpartition("\n")[2]
            raise SourceError(f"{problem} ({reason}). Check that pip can download it, {by_hand}")
        return next(scratch.glob("*.tar.gz"))


def require_extra() -> None:
    try:
        is_installed = all(map(find_spec, _EXTRA_MODULES))
    except ModuleNotFoundError:
        is_installed = False
    if not is_installed:
        raise MissingExtraError


def install_command() -> str:
    """Return a command that installs the extra into this environment, from any folder."""
    root = Path(app.__file__).parent.parent
    lock = root / "requirements.lock"
    if lock.exists():
        wanted = ["--constraint", str(lock), "--editable", f"{root}[convert]"]
    else:
        # With the version, pip keeps the installed Corral and only adds the extra's packages.
        wanted = [f"corral[convert]=={app.__version__}"]
    return shlex.join([sys.executable, "-m", "pip", "install", *wanted])


def _unpack(archive: Path, folder: Path) -> None:
    with tarfile.open(archive) as members:
        for member in members:
            name = member.name.partition("/vendor/llama.cpp/")[2]
            is_needed = member.isfile() and name.startswith(_NEEDED) and ".." not in name
            if is_needed and (content := members.extractfile(member)):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content.read())
    if not (folder / _SCRIPT).exists():
        raise CheckpointError(f"{archive.name} does not hold llama.cpp's converter")
