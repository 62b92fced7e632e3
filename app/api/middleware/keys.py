"""Which key a request holds, and whether that key may use the route."""

import hashlib
import hmac
from itertools import count

from starlette.datastructures import Headers

from app.config.keys import ADMIN, by_position, named_keys
from app.config.settings import ServerSettings
from app.core.caller import Caller
from app.core.errors import ConfigError, ForbiddenError, UnauthorizedError

PROBES = ("/health", "/ready")
_ADMIN_PATHS = ("/admin/", "/api/pull", "/api/delete")
ANONYMOUS = Caller().name


def _digest(key: str) -> bytes:
    """Digests have one length, so comparing them does not reveal a key's."""
    return hashlib.sha256(key.encode()).digest()


class Keyring:
    """The configured API keys. It holds only their digests, and compares in constant time."""

    def __init__(self, server: ServerSettings) -> None:
        self.requires_key = False
        self._digests: dict[str, bytes] = {}
        # Every name that an unnamed key has had. None is reused, since responses and counts go by
        # the name.
        self._given_names: dict[bytes, str] = {}
        self.update(server)

    def update(self, server: ServerSettings) -> None:
        """Read the keys again. If this raises, they stay as they were."""
        given = dict(self._given_names)

        def give_name(key: str, position: int) -> str:
            unused = (by_position(key, n) for n in count(position))
            return given.setdefault(
                _digest(key), next(n for n in unused if n not in given.values())
            )

        keys = named_keys(server, give_name)
        requires_key = bool(keys)
        if server.admin_key:
            keys[ADMIN] = server.admin_key.get_secret_value()
        if (self.requires_key and not requires_key) or (self._digests and not keys):
            raise ConfigError(
                "It would leave the server without API keys. Add a key, or restart the server.",
                code="no_keys_left",
            )
        self.requires_key, self._given_names = requires_key, given
        self._digests = {name: _digest(key) for name, key in keys.items()}
        self._public = {"/", *PROBES, *(["/metrics"] if server.public_metrics else [])}

    @property
    def caller_names(self) -> list[str]:
        return [*self._digests, *([] if self.requires_key else [ANONYMOUS])]

    def cache_owner(self, name: str) -> str:
        """Whose prefixes a caller may reuse, in terms that mean the same after a restart.

        An unnamed key's name comes from its place in a list, which another key may take.
        """
        digest = self._digests.get(name)
        return digest.hex() if digest and self._given_names.get(digest) == name else name

    def may_administer(self, name: str | None) -> bool:
        """Whether a caller that may use the server may use the admin routes too."""
        return ADMIN not in self._digests or name == ADMIN

    def authorize(self, path: str, headers: Headers, *, only_reads: bool) -> str:
        """Returns the caller's name, or raises if the request may not use this path."""
        offered = _offered_keys(headers)
        name = self._identify(offered)
        if path.startswith(_ADMIN_PATHS) and not self.may_administer(name):
            error = ForbiddenError if name else UnauthorizedError
            raise error("This route needs the admin key, sent as 'Authorization: Bearer KEY'.")
        is_public = only_reads and (path in self._public or path.startswith("/static/"))
        if name or is_public or not self.requires_key:
            return name or ANONYMOUS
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
