"""Reads how long the Hub wants a client to wait."""

import time
from email.utils import parsedate_to_datetime
from http import HTTPStatus

import httpx2
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

_BUSY = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)


def requested_wait(response: httpx2.Response) -> float | None:
    """Seconds, from `RateLimit` or `Retry-After`. None if the response does not ask for a wait."""
    if response.status_code not in _BUSY:
        return None
    limit = parse_ratelimit_headers(response.headers)
    if limit and limit.remaining == 0:
        return limit.reset_in_seconds
    after = response.headers.get("Retry-After", "").strip()
    if after.isdecimal():
        return float(after)
    try:
        return max(parsedate_to_datetime(after).timestamp() - time.time(), 0)
    except ValueError:
        return None
