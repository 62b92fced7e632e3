"""Keeps a web page from driving a keyless server through its visitor's browser.

CORS only hides the reply: a page can still send a form, or point its own domain name at this
machine (DNS rebinding). The checks use headers that a browser sets and a page cannot.
"""

import ipaddress
import re
import socket
from fnmatch import fnmatchcase

from starlette.datastructures import Headers

from app.config.origins import origins_pattern
from app.config.settings import ServerSettings
from app.core.errors import ForbiddenError

# Nobody can register a name under these, nor one without a dot.
_PRIVATE_SUFFIXES = (".localhost", ".local", ".internal", ".home.arpa", ".svc")
_FORM_TYPES = ("text/plain", "application/x-www-form-urlencoded", "multipart/form-data")


class OriginPolicy:
    """Refuses a request whose Host is not ours, or that another site's page sent."""

    def __init__(self, server: ServerSettings) -> None:
        self._origins = re.compile(origins_pattern(server.cors_origins))
        self._hosts = (*server.allowed_hosts, server.host.lower(), socket.gethostname().lower())

    def check(self, headers: Headers) -> None:
        host = headers.get("host", "").lower()
        if not self._is_our_name(_without_port(host)):
            raise ForbiddenError(
                "This server has no API key, so it does not answer to the name in the Host header. "
                "Add that name to server.allowed_hosts, or set a key."
            )
        if not self._is_trusted_sender(headers, host):
            raise ForbiddenError(
                "This server has no API key, so it refuses requests from other sites' pages. "
                "Add the page's origin to server.cors_origins, or set a key."
            )

    def _is_our_name(self, name: str) -> bool:
        if "." not in name or name.endswith(_PRIVATE_SUFFIXES) or _is_address(name):
            return True
        return any(fnmatchcase(name, pattern) for pattern in self._hosts)

    def _is_trusted_sender(self, headers: Headers, host: str) -> bool:
        origin, site = headers.get("origin"), headers.get("sec-fetch-site")
        # This also covers our own page behind a proxy that rewrites Host.
        if site == "same-origin":
            return True
        if origin is not None:
            is_own = origin.lower().partition("://")[2] == host
            return is_own or bool(self._origins.fullmatch(origin))
        # An old browser sends a form with no Origin. `curl -d` has the same type, but no page.
        if headers.get("content-type", "").lower().startswith(_FORM_TYPES):
            return site is None and not _is_browser(headers)
        return site in (None, "none") or headers.get("sec-fetch-mode") == "navigate"


def _is_browser(headers: Headers) -> bool:
    return "referer" in headers or "text/html" in headers.get("accept", "")


def _without_port(host: str) -> str:
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return name.removesuffix(".")


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
