"""The gateway in front of a scripted replica. Ray itself runs only in test_ray.py."""

import json
import runpy
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from starlette.requests import Request

from app.config.settings import Settings


class RayActorError(Exception):
    pass


@pytest.fixture
def gateway_class(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray.exceptions", SimpleNamespace(RayActorError=RayActorError))
    monkeypatch.setitem(sys.modules, "ray.serve.handle", SimpleNamespace(DeploymentHandle=Mock))
    # It is not imported, so that no module keeps the stand-ins.
    return runpy.run_module("app.cluster.gateway")["Gateway"]


@pytest.mark.parametrize(
    ("path", "opening", "ending"),
    [("/api/chat", b"", b"}\n"), ("/v1/chat/completions", b"event: error\ndata: ", b"}\n\n")],
)
async def test_a_lost_replica_ends_a_stream_in_its_own_format(gateway_class, path, opening, ending):
    async def stream(scope, body):
        yield [{"status": 200, "headers": []}, {"body": b"first\n"}]
        raise RayActorError

    async def receive():
        return {"type": "http.request", "body": b"{}"}

    replicas = Mock(**{"options.return_value.stream.remote": stream})
    gateway = gateway_class(replicas, Settings(models={"a": {"source": "a.gguf"}}))
    response = await gateway(Request({"type": "http", "method": "POST", "path": path}, receive))
    first, last = [chunk async for chunk in response.body_iterator]
    assert first == b"first\n"
    assert "was lost" in str(json.loads(last.removeprefix(opening))["error"])
    assert last.startswith(opening)
    assert last.endswith(ending)
