"""Which key a request holds, and whether that key may use the route."""

import hashlib
import hmac
from dataclasses import replace
from itertools import count

from starlette.datastructures import Headers

from app.config.keys import ADMIN, by_position, named_keys
from app.config.settings import ServerSettings
from app.core.caller import Caller
from app.core.errors import ConfigError, ForbiddenError, UnauthorizedError

PROBES = ("/health", "/ready")
_PULL_PATHS = ("/admin/models/pull", "/admin/models/delete", "/api/pull", "/api/delete")
_ADMIN_PATHS = ("/admin/", *_PULL_PATHS)
_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-real-ip")
ANONYMOUS = Caller().name


def _digest(key: str) -> str:
    """Digests have one length, so comparing them does not reveal a key's."""
    return hashlib.sha256(key.encode()).hexdigest()


class Keyring:
    """The configured API keys. It holds only their digests, and compares in constant time."""

    def __init__(self, server: ServerSettings) -> None:
        self.requires_key = False
        self._digests: dict[str, str] = {}
        # Every name that an unnamed key has had. None is reused, so that the log tells keys apart.
        self._given_names: dict[str, str] = {}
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
        # The name of each `Caller.tenant` that may use the server.
        self.names = {digest: name for name, digest in self._digests.items()}
        self.chosen_names = {d: "" if given.get(d) == n else n for d, n in self.names.items()}
        self.names |= {} if requires_key else {ANONYMOUS: ANONYMOUS}
        self._has_public_metrics = server.public_metrics
        scraper = server.metrics_key
        self._metrics_digest = _digest(scraper.get_secret_value()) if scraper else ""

    def identify(self, caller: Caller, headers: Headers) -> Caller:
        """The caller with its key's name and rights. An unknown key counts as none."""
        # Every key is compared, match or not. The admin key is last, and so wins a tie.
        name, key_digest = ANONYMOUS, ""
        for digest in map(_digest, _offered_keys(headers) if self._digests else ()):
            for known_name, known in self._digests.items():
                if hmac.compare_digest(digest, known):
                    name, key_digest = known_name, known
        # With no admin key, a lone user is the operator. One of several is not.
        is_alone = list(self.names) == [key_digest or ANONYMOUS]
        return replace(caller, name=name, key_digest=key_digest, is_admin=name == ADMIN or is_alone)

    async def caller(self, tenant: str) -> Caller:
        """A new `Caller` for work that a tenant left behind, with its key's present limits.

        Raises an `UnauthorizedError` if the key is gone or has expired.
        """
        if tenant not in self.names:
            raise UnauthorizedError("The API key has been revoked.")
        return Caller(self.names[tenant], key_digest="" if tenant == ANONYMOUS else tenant)

    def authorize(self, caller: Caller, path: str, headers: Headers, *, only_reads: bool) -> None:
        """Raises if the request may not use this path."""
        if path.startswith(_ADMIN_PATHS) and not caller.is_admin:
            if ADMIN in self._digests:
                error = ForbiddenError if caller.key_digest else UnauthorizedError
                raise error("This route needs the admin key, sent as 'Authorization: Bearer KEY'.")
            if caller.key_digest:
                raise ForbiddenError(
                    "This route needs an admin key, and none of this server's several keys is one. "
                    "Set server.admin_key or CORRAL_ADMIN_KEY, and restart it or send SIGHUP."
                )
        if path in _PULL_PATHS and not self._digests and any(h in headers for h in _PROXY_HEADERS):
            raise ForbiddenError(
                "Models cannot be pulled or deleted through a proxy, because the server has no "
                "keys. Set server.admin_key."
            )
        is_public = only_reads and (
            path in ("/", *PROBES)
            or path.startswith("/static/")
            or (path == "/metrics" and self.shows_all_metrics(caller, headers))
        )
        if caller.key_digest or is_public or not self.requires_key:
            return
        if _offered_keys(headers):
            raise UnauthorizedError("The API key is not one that this server knows.")
        raise UnauthorizedError(
            "This server needs an API key. Send 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
        )

    def shows_all_metrics(self, caller: Caller, headers: Headers) -> bool:
        """Whether a scrape may have every key's series, and not only the caller's."""
        offered = map(_digest, _offered_keys(headers))
        is_scraper = any(hmac.compare_digest(digest, self._metrics_digest) for digest in offered)
        return is_scraper or caller.is_admin or self._has_public_metrics


def _offered_keys(headers: Headers) -> list[str]:
    """The keys in both headers, because some clients fill the unused one with a placeholder."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    keys = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    return [key.strip() for key in keys if key.strip()]
