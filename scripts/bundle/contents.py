"""Where things are in a bundle, and what it records about itself."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

SOURCE = "source.tar.gz"
WHEELS = "wheels"
_MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Manifest:
    """The host that a bundle was made for, and the digests of its contents."""

    # The Python version and the processor type that the wheels are for.
    python: str
    machine: str
    bindings_version: str
    # Packages that the host must supply, with the versions that the lock has.
    host_packages: dict[str, str]
    # The source has its own digest, so that a change to Corral alone does not recompile llama.cpp.
    source_digest: str
    digest: str

    def write(self, bundle: Path) -> None:
        (bundle / _MANIFEST).write_text(json.dumps(asdict(self), indent=2) + "\n")

    @classmethod
    def read(cls, bundle: Path) -> "Manifest":
        return cls(**json.loads((bundle / _MANIFEST).read_text()))
