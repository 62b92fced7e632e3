"""Stand-ins for pip and for the vendors' tools."""

from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).parents[2]
VERSION = version("llama-cpp-python")
# Logs each call, and leaves a toolkit, or a wheel that holds the flags it was built with.
FAKE_PYTHON = f"""
[ "$2" != compileall ] || {{ echo "$4" > "$CALLS.compiled"; exit; }}
echo "$3 $*" >> "$CALLS"
case "$*" in
*host.invalid/missing/*) exit 1 ;;
*--target*)
    /bin/mkdir -p "$8/nvidia/cu13/lib" "$8/nvidia/cu13/include"
    echo "CUresult CUDAAPI cuInit(unsigned int Flags);" > "$8/nvidia/cu13/include/cuda.h"
    echo cublas > "$8/nvidia/cu13/lib/libcublas.so.13" ;;
*"pip wheel"*)
    printf '  [25/100] CC\\n[2/2] LD\\n%s\\n[ 75%%] CC\\n[100%%] LD\\n' "the compiler's complaint"
    [ -z "$BROKEN" ] || exit 1
    echo "nvcc=$CUDACXX $CMAKE_ARGS epoch=$SOURCE_DATE_EPOCH" \\
        > "$6/llama_cpp_python-{VERSION}-py3-none-linux_x86_64.whl"
esac
"""


def write_program(path, body=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def write_vulkaninfo(tools, *types):
    lines = [f"echo 'deviceType = PHYSICAL_DEVICE_TYPE_{name}'" for name in types]
    write_program(tools / "vulkaninfo", "\n".join(lines))


def verbs(calls):
    return [call.split()[0] for call in calls]


def installed_flags(calls):
    forced = next(call for call in calls if "--force-reinstall" in call)
    return Path(forced.split("--no-deps ")[1]).read_text()
