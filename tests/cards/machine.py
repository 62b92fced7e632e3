"""A machine with given cards, which are RPC devices that claim that much memory."""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from msgspec.structs import replace

from app.config.settings import PoolSettings
from app.core.devices import BuildInfo, Device
from app.core.loading import MemoryUse
from app.core.probing import Listing, Projection
from app.pool.hardware.devices import Devices
from app.pool.hardware.probe import Probe
from app.pool.planning.placer import Placer
from tests.fakes.rpc import RpcServer

GIB = 2**30
CARDS = {
    "8 GB": [8],
    "12 GB": [12],
    "16 GB": [16],
    "24 GB": [24],
    "2 x 24 GB": [24, 24],
    "80 GB": [80],
}
HOST_BYTES = 128 * GIB


@contextmanager
def machine(cards):
    """Gives its placer."""
    with ExitStack() as stack:
        stack.enter_context(patch.dict("os.environ", CUDA_VISIBLE_DEVICES=""))
        stack.enter_context(
            patch("app.pool.hardware.devices.host_memory", lambda _: (HOST_BYTES,) * 2)
        )
        servers = [stack.enter_context(RpcServer(memory=size * GIB)) for size in cards]
        settings = PoolSettings(rpc_servers=[server.address for server in servers])
        yield Placer(Devices(settings), settings)


@contextmanager
def local_machine(card):
    """One card, `GPU0`, that several models can share. An RPC server serves only one."""
    ask = Probe.ask

    async def ask_the_stand_in(probe, question, expected, *patience):
        if expected is Listing:
            cpu = Device(0, "CPU", "", "cpu", "CPU", HOST_BYTES, HOST_BYTES)
            gpu = Device(1, "GPU0", "", "gpu", "GPU", card * GIB, card * GIB)
            return Listing(BuildInfo("", ("GPU",)), [cpu, gpu])
        if expected is not Projection or not question.options.devices:
            return await ask(probe, question, expected, *patience)
        options = replace(question.options, devices=("RPC0",), rpc_servers=(server.address,))
        answer = await ask(probe, replace(question, options=options), expected, *patience)
        renamed = (
            MemoryUse(use.device.replace("RPC", "GPU"), use.kind, use.bytes)
            for use in answer.memory
        )
        return Projection(tuple(renamed))

    with machine([]) as placer, RpcServer() as server, patch.object(Probe, "ask", ask_the_stand_in):
        yield placer
