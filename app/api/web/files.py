"""Serves the page's files."""

from pathlib import Path

from fastapi import APIRouter
from fastapi.responses import FileResponse

from app.api.middleware.paths import POLLED
from app.core.errors import NotFoundError

# Named here because `mimetypes` follows the host's tables, and browsers refuse a mistyped module.
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_FILES = {
    path.name: path
    for path in (Path(__file__).parent / "static").iterdir()
    if path.suffix in _MEDIA_TYPES
}
_HEADERS = {
    # The browser itself then refuses outside requests, inline scripts and markup from strings.
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    # Otherwise a browser may look up the hosts that a reply links to.
    "X-DNS-Prefetch-Control": "off",
    # Otherwise an upgrade could mix old scripts with new ones.
    "Cache-Control": "no-cache",
}

router = APIRouter(include_in_schema=False)


# Ollama's command line checks for a server with HEAD.
@router.head("/")
@router.get("/")
async def page() -> FileResponse:
    return await asset("index.html")


@router.get("/static/{name}", dependencies=[POLLED])
async def asset(name: str) -> FileResponse:
    path = _FILES.get(name)
    if path is None:
        raise NotFoundError("The page has no such file.")
    return FileResponse(path, media_type=_MEDIA_TYPES[path.suffix], headers=_HEADERS)
