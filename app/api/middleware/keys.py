"""Which key a request holds, and whether that key may use the route."""

import hashlib
import hmac
import logging
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from itertools import count

from starlette.datastructures import Headers

from app.config.keys import ADMIN, by_position, named_keys
from app.config.settings import KeyLimits, ServerSettings
from app.core.caller import Caller
from app.core.errors import ConfigError, CorralError, ForbiddenError, UnauthorizedError
from app.state.database import StateError
from app.state.keys import Key, StoredKeys

logger = logging.getLogger(__name__)

PROBES = ("/health", "/ready")
_PULL_PATHS = ("/admin/models/pull", "/admin/models/delete", "/api/pull", "/api/delete")
_ADMIN_PATHS = ("/admin/", *_PULL_PATHS)
# These show any key what is its own.
_OWN_PATHS = ("/admin/usage",)
_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-real-ip")
ANONYMOUS = Caller().name
_NO_LIMITS = KeyLimits()


def digest_of(key: str) -> str:
    """Keys are looked up by this, so the time that a lookup takes says nothing of a secret."""
    return hashlib.sha256(key.encode()).hexdigest()


class Keyring:
    """The API keys of the config and of the state folder. It holds only their digests."""

    def __init__(self, server: ServerSettings, stored: StoredKeys) -> None:
        self.stored = stored
        # Called when stored keys have come or gone.
        self.on_change: Callable[[], None] = lambda: None
        self._configured: dict[str, Key] = {}
        self._has_user_keys = False
        # Every name that an unnamed key has had. None is reused, so that the log tells keys apart.
        self._given_names: dict[str, str] = {}
        self._past_names: set[str] = set()
        self.update(server)

    def update(self, server: ServerSettings) -> None:
        """Read the config's keys again. If this raises, they stay as they were."""
        given = dict(self._given_names)

        def give_name(key: str, position: int) -> str:
            unused = (by_position(key, n) for n in count(position))
            return given.setdefault(
                digest_of(key), next(n for n in unused if n not in given.values())
            )

        secrets = named_keys(server, give_name)
        user_names = set(secrets)
        if server.admin_key:
            secrets[ADMIN] = server.admin_key.get_secret_value()
        would_open = self._has_user_keys and not user_names and not self.stored.ever_used
        if would_open or (self._configured and not secrets):
            raise ConfigError(
                "It would leave the config without API keys. Add a key, or restart the server.",
                code="no_keys_left",
            )
        # A misspelt name would leave a key unlimited. But limits left behind must not stop a
        # reload that revokes their key.
        for name in sorted(server.key_limits.keys() - user_names):
            problem = f'server.key_limits: no key in api_keys or api_keys_file is called "{name}".'
            if name not in self._past_names:
                raise ConfigError(problem)
            logger.warning("%s Remove its limits before the next start.", problem)
        self._past_names |= user_names
        self._has_user_keys, self._given_names, self._server = bool(user_names), given, server
        # The admin key is last, and so wins if another has the same secret.
        keys = (
            Key(n, digest_of(s), server.key_limits.get(n, _NO_LIMITS)) for n, s in secrets.items()
        )
        self._configured = {key.digest: key for key in keys}
        scraper = server.metrics_key
        self._metrics_digest = digest_of(scraper.get_secret_value()) if scraper else ""
        self._combine()

    async def refresh(self, *, force: bool = False) -> None:
        """Follow the changes that this or another server has made to the stored keys."""
        if await self.stored.refresh(force=force):
            before, was_open = self.names, not self.requires_key
            self._combine()
            if was_open and self.requires_key:
                logger.warning(
                    "Requests need a key, because one has been stored in server.state_dir. "
                    "If that was meant for another server, give each its own folder."
                )
            if self.names != before:
                self.on_change()

    def _combine(self) -> None:
        # A stored key's name may also be in this server's config, and labels must differ.
        taken = {key.name for key in self._configured.values()}
        stored = (
            replace(key, name=f"stored:{key.name}") if key.name in taken else key
            for key in self.stored.keys
        )
        self.keys = {key.digest: key for key in stored} | self._configured
        has_keys = self._has_user_keys or self.stored.ever_used
        self.requires_key = has_keys and not self._server.allow_anonymous
        # The name of each `Caller.tenant` whose data is kept.
        self.names = {digest: key.name for digest, key in self.keys.items()}
        given = self._given_names
        self.chosen_names = {d: "" if given.get(d) == n else n for d, n in self.names.items()}
        self.names |= {} if self.requires_key else {ANONYMOUS: ANONYMOUS}

    async def identify(self, caller: Caller, headers: Headers, *, may_wait: bool) -> Caller:
        """The caller with its key's name, rights and limits. An unusable key counts as none."""
        offered = _offered_digests(headers)
        # The config's keys never wait for the database.
        if may_wait and not any(digest in self._configured for digest in offered):
            await self.refresh()
        usable = (d for d in reversed(offered) if d in self.keys and not self._refusal(d))
        return self._holding(caller, self.keys.get(next(usable, "")))

    async def caller(self, tenant: str) -> Caller:
        """A new `Caller` for work that a tenant left behind, with its key's present limits.

        Raises an `UnauthorizedError` if the key is gone or has expired, and a `StateError` if
        that cannot be told just now.
        """
        if tenant not in self._configured:
            await self.refresh()
        if tenant != ANONYMOUS and (refusal := self._refusal(tenant)):
            raise refusal
        if tenant not in self.names:
            raise UnauthorizedError("The API key is no longer one that this server knows.")
        return self._holding(Caller(), self.keys.get(tenant))

    def _holding(self, caller: Caller, key: Key | None) -> Caller:
        # With no admin key, the config's lone user is the operator. One of several is not, and
        # nor is a key with limits, which could make itself one without.
        if key is None:
            return replace(caller, is_admin=not self._configured and not self.requires_key)
        is_alone = len(self._configured) == 1 and key.digest in self._configured
        return replace(
            caller,
            name=key.name,
            key_digest=key.digest,
            is_admin=key.name == ADMIN or (is_alone and key.limits == _NO_LIMITS),
            background=key.limits.background,
            models=key.limits.models,
            daily_tokens=key.limits.daily_tokens,
        )

    def _refusal(self, digest: str) -> CorralError | None:
        """Why a key that is, or may be, one of this server's cannot be used."""
        if digest not in self._configured:
            if digest in self.stored.revoked:
                return UnauthorizedError("The API key has been revoked. Ask for a new one.")
            if self.stored.problem and self.stored.ever_used and self.requires_key:
                return StateError("The stored API keys cannot be read. The server's log says why.")
        expires = self.keys[digest].limits.expires if digest in self.keys else None
        if expires and expires <= datetime.now(UTC):
            return UnauthorizedError(
                f"The API key expired at {expires:%Y-%m-%d %H:%M} UTC. Ask for a new one."
            )
        return None

    def authorize(self, caller: Caller, path: str, headers: Headers, *, only_reads: bool) -> None:
        """Raises if the request may not use this path."""
        is_public = only_reads and (
            path in ("/", *PROBES)
            or path.startswith("/static/")
            or (path == "/metrics" and self.shows_all_metrics(caller, headers))
        )
        if is_public:
            return
        if not caller.key_digest:
            self._admit_keyless(_offered_digests(headers))
        is_own = caller.key_digest and only_reads and path in _OWN_PATHS
        if path.startswith(_ADMIN_PATHS) and not caller.is_admin and not is_own:
            error = ForbiddenError if caller.key_digest else UnauthorizedError
            has_admin = any(self._holding(Caller(), key).is_admin for key in self.keys.values())
            if has_admin or not caller.key_digest:
                raise error("This route needs the admin key, sent as 'Authorization: Bearer KEY'.")
            raise error(
                "This route needs an admin key, and this key is not one. "
                "Set server.admin_key or CORRAL_ADMIN_KEY, and restart it or send SIGHUP."
            )
        is_proxied = path in _PULL_PATHS and any(h in headers for h in _PROXY_HEADERS)
        if is_proxied and not caller.key_digest:
            raise ForbiddenError(
                "Models cannot be pulled or deleted through a proxy, because the server has no "
                "keys. Set server.admin_key."
            )

    def _admit_keyless(self, offered: list[str]) -> None:
        for digest in offered:
            if refusal := self._refusal(digest):
                raise refusal
        if not self.requires_key:
            return
        if offered:
            raise UnauthorizedError("The API key is not one that this server knows.")
        raise UnauthorizedError(
            "This server needs an API key. Send 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
        )

    def shows_all_metrics(self, caller: Caller, headers: Headers) -> bool:
        """Whether a scrape may have every key's series, and not only the caller's."""
        offered = _offered_digests(headers)
        is_scraper = any(hmac.compare_digest(digest, self._metrics_digest) for digest in offered)
        return is_scraper or caller.is_admin or self._server.public_metrics


def _offered_digests(headers: Headers) -> list[str]:
    """Of the keys in both headers, because some clients fill the unused one with a placeholder."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    keys = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    return [digest_of(key.strip()) for key in keys if key.strip()]
