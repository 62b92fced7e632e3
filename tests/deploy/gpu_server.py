"""`corral` with scripted workers, on an imaginary GPU whose use rises when a model loads.

A load measures its runtime's memory only on such a GPU, and a build for the CPU has none.
"""

from functools import partial
from unittest import mock

from app.cli import startup
from app.cli.main import main
from app.core.devices import GpuReading
from app.main import create_app
from app.pool.pool import Pool
from tests.fakes.pool import WORKER_COMMAND, FakeDevices, ScriptedPlacer

GPU = "CUDA0"
# In bytes. The model's script must put `WEIGHTS` on the GPU.
DESKTOP, WEIGHTS, RUNTIME, TOTAL = 500, 1000, 300, 8000


def make_pool(settings, models, hub, devices, metrics, **options):
    used = DESKTOP + WEIGHTS + RUNTIME
    placer = ScriptedPlacer(settings)
    placer.capacity[GPU] = TOTAL
    placer.gauge = iter([{GPU: DESKTOP}, {GPU: used}])
    devices = FakeDevices([GpuReading(GPU, used, TOTAL)])
    options |= {"placer": placer, "worker_command": WORKER_COMMAND}
    return Pool(settings, models, hub, devices, metrics, **options)


if __name__ == "__main__":
    with mock.patch.object(startup, "create_app", partial(create_app, make_pool=make_pool)):
        main()
