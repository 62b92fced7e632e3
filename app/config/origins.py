"""Validates the entries of `server.cors_origins`, and matches origins against them."""

import re
from collections.abc import Iterable

# A wildcard is a whole host, a host's leading labels or a port. It never stands for the end of a
# name, which anyone could register.
_ENTRY = re.compile(r"\*|[a-z][a-z0-9+.-]*://(\*|(\*\.)?[^/*\s]+?(:\*)?)")


def check_origin(origin: str) -> str:
    """Normalise an entry to what browsers send: lower case, with no path and no default port."""
    origin = origin.strip().lower().rstrip("/")
    if not _ENTRY.fullmatch(origin):
        raise ValueError(
            'expected "*" or an origin such as "http://localhost:3000", "http://localhost:*", '
            '"https://*.example.com" or "vscode-webview://*"'
        )
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")


def origins_pattern(origins: Iterable[str]) -> str:
    """A regular expression for the whole of any origin that these entries allow."""
    patterns = (re.escape(origin).replace(r":\*", r"(:\d+)?") for origin in origins)
    return "|".join(pattern.replace(r"\*", ".+") for pattern in patterns) or "(?!)"
