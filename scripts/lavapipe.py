"""Runs a command with Vulkan's build tools and lavapipe, Mesa's Vulkan device in software."""

import argparse
import hashlib
import os
from pathlib import Path

from scripts import conda
from scripts.native import cached
from scripts.toolchain import SetupError, exit_without_traceback

# Beside lavapipe, shaderc would get a spirv-tools that cannot optimise one of ggml's shaders.
_PREFIXES = {
    "sdk": ("mesa-lavapipe>=26", "libvulkan-headers>=1.4", "libvulkan-loader", "spirv-headers"),
    "shaderc": ("shaderc>=2026",),
}
_FOLDER = f"lavapipe-{hashlib.sha256(repr(_PREFIXES).encode()).hexdigest()[:12]}"


def environment() -> dict[str, str]:
    """The variables that select the tools and the device, which are fetched on first use."""
    sdk = cached(_FOLDER, _fetch) / "sdk"
    return {
        "VULKAN_SDK": str(sdk),
        "VK_DRIVER_FILES": str(next(sdk.glob("share/vulkan/icd.d/lvp_icd*.json"))),
        # ggml ignores a software device unless it is named.
        "GGML_VK_VISIBLE_DEVICES": "0",
        # With these features on, one token of a tiny model can take minutes.
        "GGML_VK_DISABLE_F16": "1",
        "GGML_VK_DISABLE_COOPMAT": "1",
    }


def _fetch(output: Path, scratch: Path) -> None:
    conda.fetch("lavapipe and the Vulkan build tools", _FOLDER, output, _PREFIXES)
    (output / "sdk/bin/glslc").symlink_to("../../shaderc/bin/glslc")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    given = parser.parse_args()
    with exit_without_traceback():
        try:
            os.execvpe(given.program, [given.program, *given.arguments], os.environ | environment())
        except OSError as error:
            raise SetupError(f"{given.program} could not be run on lavapipe: {error}") from None


if __name__ == "__main__":
    main()
