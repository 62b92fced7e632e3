"""llama.cpp's process-wide state: its backends and its devices."""

import ctypes
import os
import platform
import sys
from collections.abc import Container, Sequence
from pathlib import Path

import llama_cpp

from app.core.devices import Device, DeviceType, GpuReading, rpc_device_name, rpc_server_of
from app.core.errors import ModelLoadError
from app.core.loading import Numa
from app.llama import cards, explain, log, private

_DEVICE_TYPES: dict[int, DeviceType] = {
    private.GGML_BACKEND_DEVICE_TYPE_CPU: "cpu",
    private.GGML_BACKEND_DEVICE_TYPE_GPU: "gpu",
    private.GGML_BACKEND_DEVICE_TYPE_IGPU: "igpu",
}
_NUMA = {
    "disabled": llama_cpp.GGML_NUMA_STRATEGY_DISABLED,
    "distribute": llama_cpp.GGML_NUMA_STRATEGY_DISTRIBUTE,
    "isolate": llama_cpp.GGML_NUMA_STRATEGY_ISOLATE,
    "numactl": llama_cpp.GGML_NUMA_STRATEGY_NUMACTL,
}

_rpc_servers: list[str] = []
# The devices of the RPC servers contacted so far, by name.
_remote: dict[str, int] = {}


def start(rpc_servers: Sequence[str] = (), numa: Numa = "disabled") -> None:
    """An RPC server takes one client at a time, so none is contacted until a device is named."""
    log.capture()
    if not private.backend_count():
        _load_backends()
    llama_cpp.llama_backend_init()
    llama_cpp.llama_numa_init(_NUMA[numa])
    _rpc_servers[:] = rpc_servers
    _remote.clear()


def _load_backends() -> None:
    """A wheel for other machines links no backend, and has a CPU backend for each processor."""
    folder = Path(os.getenv("LLAMA_CPP_LIB_PATH") or Path(llama_cpp.__file__).with_name("lib"))
    for name in "cuda", "hip", "vulkan":
        # ggml skips a backend that does not load, and models would run on the CPU in silence.
        if (module := folder / f"libggml-{name}.so").exists():
            try:
                ctypes.CDLL(str(module))
            except OSError as error:
                sys.exit(explain(str(error)) or str(error))
    private.load_backends(bytes(folder))


def version() -> str:
    return f"{llama_cpp.llama_version().decode()} (llama-cpp-python {llama_cpp.__version__})"


def quantization(model: llama_cpp.llama_model_p) -> str:
    """As file names spell it: "Q4_K_M", where llama.cpp would say "Q4_K - Medium"."""
    ftype = llama_cpp.llama_model_ftype(model) & ~llama_cpp.LLAMA_FTYPE_GUESSED
    names = (name for name in dir(llama_cpp) if name.startswith("LLAMA_FTYPE_"))
    known = (name.split("_", 3)[-1] for name in names if getattr(llama_cpp, name) == ftype)
    return next(known, "unknown")


def backends() -> tuple[str, ...]:
    handles = map(private.backend_at, range(private.backend_count()))
    return tuple(private.backend_name(handle).decode() for handle in handles)


def device_names() -> list[str]:
    """Local devices, then those of RPC servers in use."""
    return list(_handles())


def devices(names: Container[str] | None = None) -> list[Device]:
    """Those with these names, or all. This opens a context on each that is a GPU."""
    listed = enumerate(_handles().items())
    return [_describe(at, *entry) for at, entry in listed if names is None or entry[0] in names]


def gpu_readings(names: Sequence[str]) -> list[GpuReading]:
    """Of those that answer. No other device is opened."""
    return [gpu.reading() for gpu in devices(names) if gpu.total_bytes]


def device_handle(name: str) -> int:
    server = rpc_server_of(name)
    if server is not None and server < len(_rpc_servers) and name not in _remote:
        _connect(server)
    handles = _handles()
    if name not in handles:
        raise ModelLoadError(
            f"There is no device {name}: llama.cpp finds only {', '.join(handles)}. If it was "
            "there before, check its driver and restart Corral, or name another in `devices`."
        )
    return handles[name]


def device_name(handle: int) -> str:
    return next(name for name, known in _handles().items() if known == handle)


def backend_of(device: str) -> str:
    return str(private.backend_name(private.device_backend(device_handle(device))).decode())


def _handles() -> dict[str, int]:
    local = map(private.device_at, range(private.device_count()))
    named = {private.device_name(handle).decode(): handle for handle in local}
    return cards.renamed(named) | _remote


def _connect(server: int) -> None:
    rpc = private.backend_named(b"RPC")
    if not rpc:
        raise ModelLoadError(
            "pool.rpc_servers needs a llama.cpp built with -DGGML_RPC=ON, as `make install` does."
        )
    backend = private.add_rpc_server(rpc, _rpc_servers[server])
    if not backend:
        raise ModelLoadError(
            f"The RPC server at {_rpc_servers[server]} cannot be reached ({log.last_errors()}). "
            "Start it, from the same llama.cpp version, or remove it from pool.rpc_servers."
        )
    for index in range(private.backend_device_count(backend)):
        _remote[rpc_device_name(server, index)] = private.backend_device_at(backend, index)


def _describe(index: int, name: str, handle: int) -> Device:
    properties = private.DeviceProperties()
    private.device_properties(handle, properties)
    backend = backend_of(name)
    # ggml calls Apple silicon's GPU a dedicated one, though its memory is the host's.
    shares_memory = backend == "MTL" and platform.machine() == "arm64"
    return Device(
        index=index,
        name=name,
        description=properties.description.decode(errors="replace").strip(),
        type="igpu" if shares_memory else _DEVICE_TYPES.get(properties.type, "accelerator"),
        backend=backend,
        total_bytes=properties.memory_total,
        free_bytes=properties.memory_free,
        pci_id=properties.device_id.decode() if properties.device_id else None,
    )
