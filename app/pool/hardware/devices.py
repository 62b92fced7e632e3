"""The machine's devices: listed once by a child process, then read live."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from contextlib import asynccontextmanager, suppress

from msgspec.structs import replace

from app.config.settings import PoolSettings
from app.core.devices import HOST, BuildInfo, Device, GpuReading, is_later_card
from app.core.errors import ModelLoadError
from app.core.probing import ListDevices, Listing, ReadGpus, Readings
from app.pool.hardware.host import host_memory
from app.pool.hardware.probe import Probe
from app.pool.hardware.sensors import Sensor, find_sensors

logger = logging.getLogger(__name__)

_RPC_PATIENCE = 10.0
_DRIVER_PATIENCE = 3.0
_BUILDS = {"nvidia": ("an NVIDIA", "cuda"), "amdgpu": ("an AMD", "rocm")}
_DRIVER_ADVICE = {
    "CUDA": "Check that `nvidia-smi` lists one. After a driver's update, reboot.",
    "ROCm": "Check that `rocminfo` lists one, and that this user can open /dev/kfd.",
    "Vulkan": "Install the GPU's Vulkan driver, and put this user in the group that owns "
    "/dev/dri/renderD*.",
}


class Devices:
    """The local and RPC devices, with their free memory. It is empty until `discover` returns.

    A GPU is read through its driver's sensor if it has one, and otherwise through ggml.
    """

    def __init__(self, settings: PoolSettings) -> None:
        self.build: BuildInfo | None = None
        self._settings = settings
        self._local: list[Device] = []
        self._sensors: dict[str, Sensor] = {}
        # Each RPC server's devices, or why it has none, by its index in `rpc_servers`.
        self._remote: dict[int, list[Device]] = {}
        self._unreachable: dict[int, str] = {}
        self._readings: list[GpuReading] = []
        self._sampling: asyncio.Task[list[GpuReading]] | None = None
        self._discovery = asyncio.Lock()
        # One for each later card, and under None one for all other GPUs.
        self._monitors: defaultdict[str | None, Probe] | None = None
        self._held: Callable[[], Mapping[str, int]] = dict
        # GPUs whose driver does not track use. ggml reports them empty, or a load left no mark.
        self._uncounted: list[str] = []
        self._unmoved: set[str] = set()

    @asynccontextmanager
    async def monitored(self, held: Callable[[], Mapping[str, int]]) -> AsyncIterator[None]:
        """Within this context, child processes ask ggml about the GPUs that have no sensor.

        `held` gives what the pool's models take, which stands in where ggml cannot tell either.
        """
        monitors = self._monitors = defaultdict(Probe)
        self._held = held
        try:
            yield
        finally:
            self._monitors = None
            try:
                if self._sampling:
                    self._sampling.cancel()
                    await asyncio.wait([self._sampling])
            finally:
                await asyncio.gather(*(monitor.stop() for monitor in monitors.values()))

    async def discover(self) -> None:
        async with self._discovery, Probe() as probe:
            if self.build:
                return
            listing = await probe.ask(ListDevices(), Listing)
            await self.check_rpc_servers(probe)
            local = await asyncio.gather(*map(_opened, listing.devices))
            self._sensors = await asyncio.to_thread(find_sensors, local, self._settings.sysfs)
            self._local = local
            await self.sample()
            self.build = listing.build
        for warning in self.warnings:
            logger.warning(warning)

    async def sample(self) -> None:
        """Take new readings, or none if the driver is stuck."""
        if not (self._sensors or any(device.is_gpu for device in self._local)):
            return
        if self._sampling is None or self._sampling.done():
            self._sampling = asyncio.create_task(self._read())
        done, _ = await asyncio.wait([self._sampling], timeout=_DRIVER_PATIENCE)
        self._readings = [r for task in done if not task.cancelled() for r in task.result()]

    async def check_rpc_servers(self, probe: Probe, busy: Collection[int] = ()) -> None:
        """Notice servers that came or went. `busy` ones serve a worker, and would not answer."""
        servers = self._settings.rpc_servers
        for server, address in enumerate(servers):
            if server in busy:
                continue
            try:
                listing = await probe.ask(ListDevices(servers, server), Listing, _RPC_PATIENCE)
            except ModelLoadError as error:
                self._remote.pop(server, None)
                self._unreachable[server] = f"{address} is not being used. {error.message}"
            else:
                self._remote[server] = listing.devices
                self._unreachable.pop(server, None)

    def is_live(self, name: str) -> bool:
        """Whether its free memory is current. If not, it is as it was before any model loaded."""
        return name == HOST or any(reading.name == name for reading in self._readings)

    async def note_unmoved(self, gpus: Collection[str]) -> None:
        """Stop trusting these GPUs' readings, which a load did not change.

        To a user without privileges, Intel's driver reports a fixed share as used.
        """
        if set(gpus) - self._unmoved:
            self._unmoved.update(gpus)
            await self.sample()

    def carve_outs(self) -> dict[str, int]:
        """For each integrated GPU, the memory that it has apart from the host's."""
        known = {name: sensor.carve_out for name, sensor in self._sensors.items()}
        return {gpu.name: known.get(gpu.name, 0) for gpu in self._local if gpu.type == "igpu"}

    def readings(self) -> list[GpuReading]:
        """A reading for every GPU. If not live, it is its use when listed plus the pool's."""
        held = self._held()
        uncounted = [device for device in self._local if device.name in self._uncounted]
        others = uncounted + self._remote_devices
        return self._readings + [gpu.reading(held.get(gpu.name, 0)) for gpu in others]

    @property
    def _remote_devices(self) -> list[Device]:
        return [device for server in sorted(self._remote) for device in self._remote[server]]

    async def _read(self) -> list[GpuReading]:
        # A driver can block its callers, and the event loop carries every stream.
        readings = await asyncio.to_thread(self._read_sensors)
        sensed = {reading.name for reading in readings}
        unsensed = tuple(d.name for d in self._local if d.is_gpu and d.name not in sensed)
        from_ggml = [reading for gpu in unsensed for reading in await self._ask_ggml(gpu)]
        self._uncounted = [r.name for r in from_ggml if not r.used or r.name in self._unmoved]
        return readings + [r for r in from_ggml if r.name not in self._uncounted]

    def _read_sensors(self) -> list[GpuReading]:
        readings = (sensor.read(name) for name, sensor in self._sensors.items())
        return [reading for reading in readings if reading]

    async def _ask_ggml(self, gpu: str) -> list[GpuReading]:
        if self._monitors is None:
            return []
        try:
            monitor = self._monitors[gpu if is_later_card(gpu) else None]
            return (await monitor.ask(ReadGpus((gpu,)), Readings)).gpus
        except ModelLoadError:
            return []

    @property
    def warnings(self) -> list[str]:
        return [*self.missing, *self._unused_budgets()]

    @property
    def missing(self) -> list[str]:
        """Why GPUs that the operator may be counting on are not listed."""
        return [*self._unused_gpus(), *self._unreachable.values()]

    def _unused_gpus(self) -> list[str]:
        if not self.build or any(device.is_gpu for device in self._local):
            return []
        gpus = sorted({_BUILDS[sensor.vendor] for sensor in self._sensors.values()})
        built = [name for name in self.build.backends if name in _DRIVER_ADVICE]
        # A driver that is broken has no sensor either.
        if not gpus:
            return [f"This {name} build found no GPU. {_DRIVER_ADVICE[name]}" for name in built]
        if built:
            fix = "llama.cpp cannot open it. Check the driver's version and the device permissions."
        else:
            fix = "llama.cpp was built without it. Rebuild with `make install BACKEND={}`."
        return [f"This machine has {gpu} GPU, but {fix.format(backend)}" for gpu, backend in gpus]

    def _unused_budgets(self) -> list[str]:
        names = [device.name for device in self.list()]
        return [
            f"pool.memory_budget names {name}, but the devices are {', '.join(names)}."
            for name in self._settings.memory_budget
            if names and name not in names
        ]

    # It comes last, since its name would hide the built-in from the annotations below it.
    def list(self) -> list[Device]:
        """The host's free memory is live, and a GPU's as last sampled: see `is_live`."""
        readings = {reading.name: reading for reading in self._readings}
        devices = []
        for index, device in enumerate(self._local + self._remote_devices):
            total, free = device.total_bytes, device.free_bytes
            if device.name == HOST:
                total, free = host_memory(self._settings.sysfs)
            elif reading := readings.get(device.name):
                # ggml's total is the smaller where it has only a part of the GPU, and zero if the
                # GPU was too full for a context at start-up.
                total = total or reading.total
                free = min(total, reading.total - reading.used)
            devices.append(replace(device, index=index, total_bytes=total, free_bytes=free))
        return devices


async def _opened(device: Device) -> Device:
    """A later card is described by a child that sees no other. If that fails, it counts as full."""
    if is_later_card(device.name):
        with suppress(ModelLoadError):
            async with Probe() as probe:
                listing = await probe.ask(ListDevices(card=device.name), Listing)
            return next((each for each in listing.devices if each.name == device.name), device)
    return device
