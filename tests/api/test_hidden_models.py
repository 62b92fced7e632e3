"""No route names a model to a key that may not use it."""

from contextlib import asynccontextmanager

import httpx2
import pytest

from app.api.routes import ROUTERS
from app.config.settings import Settings
from app.main import create_app
from tests.fakes.pool import scripted_pool, write_script

LIMITED, UNLIMITED, ADMIN = ({"x-api-key": key} for key in ("ann", "bob", "root"))
PATHS = sorted(
    {route.path for router in ROUTERS for route in router.routes if "GET" in route.methods}
)


@pytest.fixture
def serving(tmp_path):
    @asynccontextmanager
    async def serving(load="ok", **pool):
        models = {
            name: {"source": write_script(tmp_path / name, load=load), **table}
            for name, table in (("zebra", {"pinned": True}), ("otter", {"aliases": ["mine"]}))
        }
        keys = {"api_keys": {"ann": "ann", "bob": "bob"}, "admin_key": "root"}
        server = {**keys, "key_limits": {"ann": {"models": ["mine"]}}}
        app = create_app(Settings(server=server, pool=pool, models=models), make_pool=scripted_pool)
        transport = httpx2.ASGITransport(app)
        async with (
            app.router.lifespan_context(app),
            httpx2.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client,
        ):
            await app.state.pool.started()
            yield client

    return serving


async def complete(client, model, key):
    return await client.post("/v1/completions", json={"model": model, "prompt": "Hi"}, headers=key)


async def naming(client, model, key):
    return {path for path in PATHS if model in (await client.get(path, headers=key)).text}


@pytest.mark.parametrize(("load", "telling"), [("ok", "/metrics"), ("fail", "/ready")])
async def test_a_key_reads_only_of_its_own_models(serving, load, telling):
    async with serving(load) as client:
        for model in ("zebra", "otter"):
            assert (await complete(client, model, UNLIMITED)).is_success == (load == "ok")

        assert telling in await naming(client, "otter", LIMITED)
        assert not await naming(client, "zebra", LIMITED)
        for key in (UNLIMITED, ADMIN):
            assert "zebra" in (await client.get(telling, headers=key)).text


async def test_a_refusal_does_not_name_the_model_that_is_in_the_way(serving):
    async with serving(max_models=1) as client:
        (await complete(client, "zebra", UNLIMITED)).raise_for_status()
        refusal = (await complete(client, "otter", LIMITED)).text

    assert "pool.max_models" in refusal
    assert "zebra" not in refusal
