"""Models that fit a device together stay loaded together, whichever is asked for first."""

import asyncio

import pytest

from app.config.model import ModelSettings
from app.config.settings import PoolSettings
from app.core.loading import ModelFiles
from app.pool.hardware.devices import Devices
from app.pool.planning.placer import Placer
from tests.e2e.server import serve
from tests.fakes.tiny_models import write_tiny_model


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_the_first_model_leaves_room_for_the_second(tmp_path, on_gpu):
    table = {"source": str(write_tiny_model(tmp_path / "model.gguf", layers=8, context=2**18))}
    table |= {} if on_gpu else {"devices": []}
    model = ModelSettings(**table, context=32768, cache_tokens=32768)
    placer = Placer(Devices(PoolSettings()), PoolSettings())
    alone = asyncio.run(placer.plan(ModelFiles(model.source), model, held={}))
    if on_gpu and not alone.options.devices:
        pytest.skip("Needs a GPU")
    device = (*alone.options.devices, "CPU")[0]
    table["devices"] = [device]
    budget = {device: int(2.5 * alone.footprint()[device])}
    with serve({"a": table, "b": table}, pool={"memory_budget": budget}) as server:
        for name in "baba":
            body = {"model": name, "prompt": "Hi", "max_tokens": 1}
            server.http.post("/v1/completions", json=body).raise_for_status()
        assert server.metric("corral_model_loads_total") == 2
        for state in map(server.model, "ab"):
            assert state["context"] > 32768 and not state["degraded"]
