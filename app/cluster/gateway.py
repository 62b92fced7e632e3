"""The cluster's ingress. It exists because Ray's proxy never reads the model from a body."""

import asyncio
from collections.abc import AsyncIterator

from ray.exceptions import RayActorError
from ray.serve.handle import DeploymentHandle
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Message, Scope

from app.api.errors import error_response
from app.api.middleware.paths import route_path
from app.cluster.affinity import requested_model
from app.cluster.scrape import merge
from app.config.settings import Settings
from app.core.errors import UnavailableError
from app.metrics.registry import Metrics
from app.pool.names import Names

_FORWARDED = (
    "type", "asgi", "http_version", "method", "scheme", "path", "raw_path", "root_path",
    "query_string", "headers", "client", "server",
)  # fmt: skip


class Gateway:
    """Forwards each request to a replica with its model's name, or to all if it is for all."""

    def __init__(self, replicas: DeploymentHandle, settings: Settings) -> None:
        self._replicas = replicas
        self._names = Names(settings.models, settings.pool.default_model)
        self._body_size = settings.limits.body_size

    async def __call__(self, request: Request) -> Response:
        scope = {key: request.scope[key] for key in _FORWARDED if key in request.scope}
        if (request.method, route_path(scope)) == ("GET", "/metrics"):
            return await self._scrape(scope)
        if request.method == "POST" and route_path(scope).endswith("/admin/reload"):
            return await self._reload(scope)
        messages = self._forward(scope, await self._read(request))
        try:
            start = await anext(messages)
        except RayActorError:
            return _lost(scope)
        response = StreamingResponse(_chunks(messages, scope), start["status"])
        response.raw_headers = start["headers"]
        return response

    async def _read(self, request: Request) -> bytes:
        """Read the body up to just past the limit, which is enough for the replica to refuse it."""
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > self._body_size:
                break
        return bytes(body)

    async def _forward(self, scope: Scope, body: bytes) -> AsyncIterator[Message]:
        model = requested_model(body, self._names)
        replicas = self._replicas.options(stream=True, multiplexed_model_id=model)
        # Ray cancels this call when the client leaves.
        async for messages in replicas.stream.remote(scope, body):
            for message in messages:
                yield message

    async def _ask_all(self, scope: Scope) -> list[tuple[str, int, bytes] | BaseException]:
        asked = self._replicas.broadcast("fetch", scope)
        return list(await asked.results_async(return_exceptions=True))

    async def _reload(self, scope: Scope) -> Response:
        """A key is revoked only once every replica has dropped it, so the worst answer counts."""
        results = await self._ask_all(scope)
        answers = [result for result in results if not isinstance(result, BaseException)]
        if not answers or len(answers) < len(results):
            return _lost(scope)
        _, status, body = max(answers, key=lambda answer: answer[1])
        return Response(body, status, media_type="application/json")

    async def _scrape(self, scope: Scope) -> Response:
        results = await self._ask_all(scope)
        answers = [result for result in results if not isinstance(result, BaseException)]
        if not answers:
            return _lost(scope)
        for _, status, body in answers:
            if status != 200:
                return Response(body, status, media_type="application/json")
        text = await asyncio.to_thread(merge, {name: body for name, _, body in answers})
        return Response(text, media_type=Metrics.content_type)


async def _chunks(messages: AsyncIterator[Message], scope: Scope) -> AsyncIterator[bytes]:
    try:
        async for message in messages:
            yield message.get("body", b"")
    except RayActorError:
        # Without an error event, an SDK would take the part that arrived for the whole reply.
        is_ollama = route_path(scope).startswith("/api/")
        yield (b"%b\n" if is_ollama else b"event: error\ndata: %b\n\n") % _lost(scope).body


def _lost(scope: Scope) -> Response:
    error = UnavailableError("The replica that had this request was lost. Send the request again.")
    return error_response(error, route_path(scope))
