"""`/admin/keys` and `/admin/usage`: who may use the server, and who has used how much."""

import re
import secrets
import time
from datetime import UTC, date, datetime, timedelta
from typing import Annotated, Any, Literal, NotRequired

from fastapi import Depends, Query, Request, Response
from pydantic import BeforeValidator, Field, field_validator
from typing_extensions import TypedDict

from app.api.bodies import Body, example
from app.api.middleware.keys import ANONYMOUS, Keyring, digest_of
from app.api.middleware.paths import CONTROL
from app.api.routing import CallerDep, PoolDep, json_response, json_router
from app.config.keys import ADMIN
from app.config.settings import KeyLimits
from app.config.types import Moment, relative_to_now
from app.core.errors import ForbiddenError, InvalidRequestError, NotFoundError
from app.state.keys import Key, name_taken
from app.state.usage import COLUMNS, COUNTS, Column, Ledger, today

router = json_router(prefix="/admin", tags=["Admin"], dependencies=[CONTROL])

# The names that the server itself gives.
_RESERVED = re.compile(rf"{ADMIN}|{ANONYMOUS}|key-\d+")
_RECENT = timedelta(days=30)


class NewKey(KeyLimits):
    """A key to make. An unknown field is refused, since it may be a misspelt limit."""

    model_config = example(name="alice", daily_tokens=1_000_000, expires="90d")

    name: str = Field(max_length=64)
    force: bool = Field(False, description="Go on even if that shuts out clients with no key.")

    _from_now = field_validator("expires", mode="before")(relative_to_now(+1))

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if not re.fullmatch(r"\w[\w.@-]*", name):
            raise ValueError("use letters, digits and _.@-, and start with a letter or a digit")
        return name


class KeyName(Body):
    """The key to revoke."""

    name: str


class KeyEntry(KeyLimits):
    """A key, without its secret."""

    name: str
    source: Literal["config", "stored"]
    created: datetime | None
    # Prompt and completion tokens since midnight UTC.
    tokens_today: int


class AddedKey(KeyEntry):
    """A new key. Its secret is in this reply, and nowhere else."""

    key: str
    # What has changed for clients that send no key, if anything has.
    notice: str | None


class KeyList(TypedDict):
    """Every key that has not been revoked."""

    data: list[KeyEntry]
    # Why the stored keys are missing or may be out of date.
    warning: str | None


class Counts(TypedDict):
    """`prompt_tokens` includes `cached_tokens`."""

    requests: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


class UsageRow(Counts):
    """It has the columns that `by` names."""

    day: NotRequired[date]
    key: NotRequired[str]
    model: NotRequired[str]
    user: NotRequired[str]


class UsageReport(TypedDict):
    """Usage from the start of the day `since`, in UTC."""

    since: date
    data: list[UsageRow]
    totals: Counts


async def _keyring(request: Request, caller: CallerDep) -> Keyring:
    if not caller.key_digest:
        raise ForbiddenError(
            "This server has no admin key, so its first key would lock you out of managing it. "
            "Start it with CORRAL_ADMIN_KEY set to a secret, as from `openssl rand -hex 24`, and "
            "pass that with --api-key."
        )
    keyring: Keyring = request.app.state.keyring
    await keyring.refresh(force=True)
    return keyring


_KeyringDep = Annotated[Keyring, Depends(_keyring)]


@router.get("/keys")
async def list_keys(request: Request, keyring: _KeyringDep) -> KeyList:
    """Lists the keys of the config and the stored ones, with their limits."""
    ledger: Ledger = request.app.state.ledger
    await ledger.catch_up()
    problem = keyring.stored.problem
    return {
        "data": [KeyEntry(**_describe(key, ledger)) for key in keyring.keys.values()],
        "warning": f"Stored keys are off. {problem}" if problem else None,
    }


@router.post("/keys")
async def add_key(body: NewKey, request: Request, keyring: _KeyringDep, pool: PoolDep) -> AddedKey:
    """Makes a key, which works at once."""
    ledger: Ledger = request.app.state.ledger
    if keyring.stored.problem:
        raise keyring.stored.problem
    if _RESERVED.fullmatch(body.name) or body.name in keyring.names.values():
        raise name_taken(body.name)
    if body.expires and body.expires <= datetime.now(UTC):
        raise InvalidRequestError("'expires' has passed. Give a later time.", param="expires")
    for model in body.models or ():
        await pool.choose(model, "generate")
    stays_open = request.app.state.settings.server.allow_anonymous
    was_open = not keyring.requires_key
    if not (keyring.stored.ever_used or stays_open or body.force):
        await _refuse_to_lock_out(ledger, is_open=was_open)
    secret = f"sk-corral-{secrets.token_hex(24)}"
    limits = KeyLimits(**body.model_dump(include=set(KeyLimits.model_fields)))
    key = Key(body.name, digest_of(secret), limits, time.time())
    await keyring.stored.add(key)
    await keyring.refresh()
    notice = "From now on, a request without a key is refused." if was_open else None
    if stays_open:
        notice = "A request without a key is still served, with no limits (server.allow_anonymous)."
    return AddedKey(**_describe(key, ledger), key=secret, notice=notice)


@router.post("/keys/revoke")
async def revoke_key(body: KeyName, request: Request, keyring: _KeyringDep) -> KeyEntry:
    """Refuses a stored key from now on. Its open requests finish, and its usage is kept."""
    key = next((key for key in keyring.keys.values() if key.name == body.name), None)
    if key is None:
        unknown = NotFoundError("No key has that name. See `corral keys list`.", param="name")
        raise keyring.stored.problem or unknown
    if key.created is None:
        raise InvalidRequestError(
            f'The key "{key.name}" is in the config. Remove it there, and reload.', param="name"
        )
    await keyring.stored.revoke(key)
    await keyring.refresh()
    return KeyEntry(**_describe(key, request.app.state.ledger))


@router.get("/usage", response_model=UsageReport)
async def usage(
    request: Request,
    caller: CallerDep,
    since: Annotated[
        Moment,
        BeforeValidator(relative_to_now(-1)),
        Query(description='A date, or a time ago such as "7d".', validate_default=True),
    ] = "7d",  # type: ignore[assignment]
    by: Annotated[
        tuple[Column, ...],
        BeforeValidator(lambda given: ",".join(given).split(",")),
        Query(description="The columns to group by."),
    ] = COLUMNS,
) -> Response:
    """Gives token counts by day, key, model and user. Only an admin sees those of other keys."""
    ledger: Ledger = request.app.state.ledger
    rows = await ledger.report(since.date(), None if caller.oversees else caller.tenant, by)
    totals = {name: sum(row[name] for row in rows) for name in COUNTS}
    return json_response({"since": since.date(), "data": rows, "totals": totals})


async def _refuse_to_lock_out(ledger: Ledger, *, is_open: bool) -> None:
    """The first stored key closes every server that shares the state folder."""
    if days := await ledger.report(today() - _RECENT, ANONYMOUS, ["day"]):
        # On a server that has keys, `allow_anonymous` would open it, and spare nobody.
        otherwise = (
            "To serve them while you hand out keys, set server.allow_anonymous = true and reload."
            if is_open
            else "This server already needs a key, so they may be the clients of another that "
            "shares its state folder. If so, give each server its own server.state_dir."
        )
        raise InvalidRequestError(
            f"Clients without a key were served as lately as {days[-1]['day']}, and the first key "
            f"would shut them out. To do that, pass --force. {otherwise}",
            param="force",
            code="would_lock_out",
        )


def _describe(key: Key, ledger: Ledger) -> dict[str, Any]:
    return {
        **dict(key.limits),
        "name": key.name,
        "source": "config" if key.created is None else "stored",
        "created": key.created,
        "tokens_today": ledger.spent(key.digest),
    }
