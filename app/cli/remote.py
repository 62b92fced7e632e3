"""The HTTP client of the commands that talk to a running server."""

import json
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any

import httpx2

from app.core.errors import CorralError

_CONNECT_SECONDS = 5
_KEY_ADVICE = (
    "Pass a valid key with --api-key, CORRAL_API_KEY or CORRAL_ADMIN_KEY. "
    "Only one is sent, so check both variables."
)


class ServerClient:
    """Sends requests to a server, and turns every failure into a `CorralError` with advice."""

    def __init__(self, url: str, api_key: str | None) -> None:
        # People paste the address that they give to OpenAI's SDK.
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self._client = httpx2.Client(
            headers={b"authorization": f"Bearer {api_key}".encode()} if api_key else {},
            # A first reply may wait for a download.
            timeout=httpx2.Timeout(None, connect=_CONNECT_SECONDS),
        )

    def close(self) -> None:
        self._client.close()

    def get(self, path: str) -> Any:
        with self._request("GET", path) as response:
            return json.loads(response.read())

    def post(self, path: str, body: object) -> Any:
        with self._request("POST", path, body) as response:
            return json.loads(response.read())

    def stream(self, path: str, body: object) -> Generator[dict[str, Any], None, None]:
        """Yield the chunks of a streamed reply. Closing the generator cancels the request."""
        with self._request("POST", path, body) as response:
            for event in httpx2.EventSource(response, max_event_size=None):
                if event.data == "[DONE]":
                    return
                if "error" in (chunk := json.loads(event.data)):
                    raise CorralError(chunk["error"]["message"])
                yield chunk
        raise CorralError("The connection closed before the reply ended.")

    @contextmanager
    def _request(self, method: str, path: str, body: object = None) -> Iterator[httpx2.Response]:
        try:
            with self._client.stream(method, self.url + path, json=body) as response:
                if response.status_code == httpx2.codes.UNAUTHORIZED:
                    # The server's first sentence has the cause, and the rest is about headers.
                    cause = json.loads(response.read())["error"]["message"].partition(". ")[0]
                    raise CorralError(f"{cause.rstrip('.')}. {_KEY_ADVICE}")
                if not response.is_success:
                    raise CorralError(json.loads(response.read())["error"]["message"])
                yield response
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise CorralError(
                f"Cannot reach {self.url}: {error}. Start `corral serve`, or pass --url."
            ) from error
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
            raise CorralError(f"{self.url} does not answer like Corral. Check --url.") from error
        except ValueError:
            raise CorralError(
                "The request holds text that is not UTF-8, or a number that is too large."
            ) from None
