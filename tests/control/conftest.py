"""The whole app in this process, on scripted workers, with a config file that tests rewrite."""

from contextlib import AsyncExitStack

import httpx2
import pytest

from app.control.source import SettingsSource
from app.main import create_app
from tests.e2e.server import to_toml
from tests.fakes.pool import scripted_pool
from tests.pool.harness import metric


class Live:
    def __init__(self, folder):
        self.path = folder / "corral.toml"
        self.hub = {"cache_dir": folder / "cache"}
        self.stack = AsyncExitStack()

    def write(self, **sections):
        sections = {"hub": self.hub, **sections}
        self.path.write_text("".join(f"{n} = {to_toml(t)}\n" for n, t in sections.items()))

    async def start(self, *sources, **sections):
        await self.stack.aclose()
        self.write(**sections)
        source = SettingsSource(self.path, {}, [str(each) for each in sources])
        app = create_app(source.initial, make_pool=scripted_pool, source=source)
        self.app, self.state = app, app.state
        await self.stack.enter_async_context(app.router.lifespan_context(app))
        await self.state.pool.started()
        client = httpx2.AsyncClient(
            transport=httpx2.ASGITransport(app), base_url="http://localhost"
        )
        self.http = await self.stack.enter_async_context(client)

    async def post(self, path, key=None, **body):
        headers = {"x-api-key": key} if key else {}
        return await self.http.post(path, json=body or None, headers=headers)

    async def reload(self, key=None, **sections):
        if sections:
            self.write(**sections)
        return await self.post("/admin/reload", key)

    async def complete(self, model, key=None, prompt="hi"):
        return await self.post("/v1/completions", key, model=model, prompt=prompt)

    async def listed(self):
        return [model["id"] for model in (await self.http.get("/v1/models")).json()["data"]]

    def metric(self, name, **labels):
        return metric(self.state.metrics, name, **labels)


@pytest.fixture
async def live(tmp_path):
    live = Live(tmp_path)
    async with live.stack:
        yield live
