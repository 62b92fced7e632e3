"""Other spellings of a route's path: with a reverse proxy's prefix, or with or without `/v1`."""

from collections.abc import Collection

from starlette.types import ASGIApp, Receive, Scope, Send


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


class OptionalVersion:
    """Lets a route be reached with or without `/v1`, since clients differ on their base URLs.

    It runs before `AdmissionMiddleware`, which then checks keys against the route's own path.
    """

    def __init__(self, app: ASGIApp, paths: Collection[str]) -> None:
        self._app = app
        self._exact = frozenset(paths)
        self._parents = tuple(path.partition("{")[0] for path in paths if "{" in path)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            path = route_path(scope)
            other = path.removeprefix("/v1") if path.startswith("/v1/") else f"/v1{path}"
            if not self._is_route(path) and self._is_route(other):
                scope["path"] = scope.get("root_path", "") + other
        await self._app(scope, receive, send)

    def _is_route(self, path: str) -> bool:
        return path in self._exact or path.startswith(self._parents)
