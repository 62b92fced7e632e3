"""A running server, as the commands that talk to one see it."""

import json
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any, Self

import httpx

from app.core.errors import CorralError

_CONNECT_SECONDS = 5


class Remote:
    """Every failure is a `CorralError`."""

    def __init__(self, url: str, api_key: str | None) -> None:
        # People paste the address that they give to OpenAI's SDK.
        self._url = url.rstrip("/").removesuffix("/v1")
        self._client = httpx.Client(
            headers={b"authorization": f"Bearer {api_key}".encode()} if api_key else {},
            # A first reply may wait for a download.
            timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._client.close()

    def get(self, path: str) -> Any:
        with self._request("GET", path) as response:
            return json.loads(response.read())

    def stream(self, path: str, body: object) -> Generator[dict[str, Any], None, None]:
        """The chunks of a stream of server-sent events. Closing it cancels the request."""
        with self._request("POST", path, body) as response:
            for line in _lines(response):
                if line == b"data: [DONE]":
                    return
                if line.startswith(b"data: "):
                    chunk = json.loads(line.removeprefix(b"data: "))
                    if "error" in chunk:
                        raise CorralError(chunk["error"]["message"])
                    yield chunk
        raise CorralError("The connection closed before the reply ended.")

    @contextmanager
    def _request(self, method: str, path: str, body: object = None) -> Iterator[httpx.Response]:
        payload = {} if body is None else _as_json(body)
        try:
            with self._client.stream(method, self._url + path, **payload) as response:
                if response.status_code == httpx.codes.UNAUTHORIZED:
                    raise CorralError("The server needs a valid key. Pass it with --api-key.")
                if not response.is_success:
                    raise CorralError(json.loads(response.read())["error"]["message"])
                yield response
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise CorralError(
                f"Cannot reach {self._url}: {error}. Start `corral serve`, or pass --url."
            ) from error
        except (json.JSONDecodeError, KeyError, TypeError) as error:
            raise CorralError(f"{self._url} does not answer like Corral. Check --url.") from error


def _as_json(body: object) -> dict[str, Any]:
    try:
        content = json.dumps(body, ensure_ascii=False, allow_nan=False).encode()
    except ValueError:
        raise CorralError(
            "The request holds text that is not UTF-8, or a number that is too large."
        ) from None
    return {"content": content, "headers": {"content-type": "application/json"}}


def _lines(response: httpx.Response) -> Iterator[bytes]:
    """Unlike `iter_lines`, it does not also break at a U+2028 inside a JSON string."""
    unfinished = b""
    for data in response.iter_bytes():
        *lines, unfinished = (unfinished + data).split(b"\n")
        yield from lines
