from contextlib import AsyncExitStack

import httpx2
import pytest

from app.config.settings import Settings
from app.main import create_app


@pytest.fixture
async def connect():
    """A client of the whole app, in this process. Its pool never starts."""
    async with AsyncExitStack() as stack:

        def connect(limits=None, **server):
            settings = Settings(
                server=server, limits=limits or {}, models={"m": {"source": "m.gguf"}}
            )
            app = create_app(settings)
            transport = httpx2.ASGITransport(app, raise_app_exceptions=False)
            client = httpx2.AsyncClient(transport=transport, base_url="http://127.0.0.1:8000")
            client.app = app
            stack.push_async_callback(client.aclose)
            return client

        yield connect
