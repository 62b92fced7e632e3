"""Which key a request holds, and whether that key may use the route."""

import hashlib
import hmac

from starlette.datastructures import Headers

from app.config.keys import ADMIN, named_keys
from app.config.settings import ServerSettings
from app.core.caller import Caller
from app.core.errors import ForbiddenError, UnauthorizedError

PROBES = ("/health", "/ready")
_ANONYMOUS = Caller().name


def _digest(key: str) -> bytes:
    """Digests have one length, so comparing them does not reveal a key's."""
    return hashlib.sha256(key.encode()).digest()


class Keyring:
    """The configured API keys. It holds only their digests, and compares in constant time."""

    def __init__(self, server: ServerSettings) -> None:
        keys = named_keys(server)
        self.requires_key = bool(keys)
        if server.admin_key:
            keys[ADMIN] = server.admin_key.get_secret_value()
        self._digests = {name: _digest(key) for name, key in keys.items()}
        self._public = {"/", *PROBES, *(["/metrics"] if server.public_metrics else [])}

    @property
    def caller_names(self) -> list[str]:
        return [*self._digests, *([] if self.requires_key else [_ANONYMOUS])]

    def authorize(self, path: str, headers: Headers, *, only_reads: bool) -> str:
        """Returns the caller's name, or raises if the request may not use this path."""
        offered = _offered_keys(headers)
        name = self._identify(offered)
        if ADMIN in self._digests and path.startswith("/admin/") and name != ADMIN:
            error = ForbiddenError if name else UnauthorizedError
            raise error("This route needs the admin key, sent as 'Authorization: Bearer KEY'.")
        is_public = only_reads and (path in self._public or path.startswith("/static/"))
        if name or is_public or not self.requires_key:
            return name or _ANONYMOUS
        if offered:
            raise UnauthorizedError("The API key is not one that this server knows.")
        raise UnauthorizedError(
            "This server needs an API key. Send 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
        )

    def _identify(self, offered: list[str]) -> str | None:
        # Every key is compared, match or not. The admin key is last, and so wins a tie.
        found = None
        for digest in map(_digest, offered if self._digests else ()):
            for name, known in self._digests.items():
                if hmac.compare_digest(digest, known):
                    found = name
        return found


def _offered_keys(headers: Headers) -> list[str]:
    """The keys in both headers, because some clients fill the unused one with a placeholder."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    keys = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    return [key.strip() for key in keys if key.strip()]
