"""Which route a request is for, however its path is spelt, and how that route is marked."""

from collections.abc import Iterable

from fastapi import APIRouter, Depends
from fastapi.routing import APIRoute
from starlette.types import ASGIApp, Receive, Scope, Send


async def _polled() -> None:
    """A program asks again and again. It is logged only to debug, and is not listed or traced."""


async def _control() -> None:
    """It asks no model for a reply, so it is not in the list of requests."""


async def _upload() -> None:
    """The body is not JSON, and the route writes it to disk as it arrives."""


# Marks, for the `dependencies` of a route or of a whole router.
POLLED = Depends(_polled)
CONTROL = Depends(_control)
UPLOAD = Depends(_upload)


def is_marked(scope: Scope, mark: object) -> bool:
    route: APIRoute | None = scope["state"]["route"]
    return route is not None and mark in route.dependencies


def route_path(scope: Scope) -> str:
    """The path as the routes spell it."""
    path: str = scope["path"]
    return path.removeprefix(scope.get("root_path", "")) or "/"


class PathPrefix:
    """Serves the same routes whether or not the proxy strips the prefix."""

    def __init__(self, app: ASGIApp, prefix: str) -> None:
        self._app = app
        self._prefix = prefix

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            # ASGI wants `path` to include `root_path`.
            if not f"{scope['path']}/".startswith(f"{self._prefix}/"):
                scope["path"] = self._prefix + scope["path"]
            scope["root_path"] = self._prefix
        await self._app(scope, receive, send)


class RouteFinder:
    """Finds a request's route for the middleware that comes after it, with or without `/v1`.

    Clients differ on their base URLs. `AdmissionMiddleware` checks keys against the route's own.
    """

    def __init__(self, app: ASGIApp, routers: Iterable[APIRouter]) -> None:
        self._app = app
        self._exact: dict[str, list[APIRoute]] = {}
        self._patterns: list[APIRoute] = []
        for route in (each for router in routers for each in router.routes):
            assert isinstance(route, APIRoute)
            if route.param_convertors:
                self._patterns.append(route)
            else:
                self._exact.setdefault(route.path, []).append(route)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            path = route_path(scope)
            other = path.removeprefix("/v1") if path.startswith("/v1/") else f"/v1{path}"
            if not (routes := self._at(path)) and (routes := self._at(other)):
                scope["path"] = scope.get("root_path", "") + other
            allowed = (route for route in routes if scope["method"] in (route.methods or ()))
            scope.setdefault("state", {})["route"] = next(allowed, None)
        await self._app(scope, receive, send)

    def _at(self, path: str) -> list[APIRoute]:
        return self._exact.get(path) or [r for r in self._patterns if r.path_regex.match(path)]
