"""The state of a terminal chat: its model, settings and history."""

import base64
import json
import mimetypes
import re
from collections.abc import Generator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from app.cli.remote import ServerClient
from app.core.errors import CorralError

_MANAGED_FIELDS = ("model", "messages", "stream", "stream_options", "n")


class Conversation:
    """Builds each request from the history and the settings, and records the reply."""

    def __init__(self, server: ServerClient, model: str | None, system: str) -> None:
        self.model = model
        self.system = system
        self.settings: dict[str, Any] = {}
        self._server = server
        self._history: list[dict[str, Any]] = []
        self._images: list[dict[str, Any]] = []

    def models(self) -> list[str]:
        # A model that has never been loaded may not have a known task yet.
        entries = self._server.get("/v1/models")["data"]
        return [entry["id"] for entry in entries if entry.get("task") in (None, "generate")]

    def choose(self, model: str) -> None:
        self._server.get(f"/v1/models/{quote(model, errors='replace')}")
        self.model = model

    def attach(self, path: Path) -> None:
        media_type = mimetypes.guess_type(path)[0] or "image/*"
        # Expanding fails for a name like ~draft.png, which is not a home folder.
        with suppress(RuntimeError):
            path = path.expanduser()
        try:
            data = base64.b64encode(path.read_bytes()).decode()
        except OSError as error:
            raise CorralError(f"Cannot read the image {path}: {error.strerror}.") from error
        url = f"data:{media_type};base64,{data}"
        self._images.append({"type": "image_url", "image_url": {"url": url}})

    def set(self, setting: str) -> None:
        """Apply `NAME=VALUE` or `NAME VALUE`. With no value, the model's default applies again."""
        name, *rest = re.split(r"\s*[=\s]\s*", setting.strip(), maxsplit=1)
        if not name or name in _MANAGED_FIELDS:
            raise CorralError(f"'{name}' cannot be set. Name a field such as temperature.")
        if not any(rest):
            self.settings.pop(name, None)
            return
        try:
            self.settings[name] = json.loads(rest[0], parse_constant=str)
        except ValueError:
            self.settings[name] = rest[0]

    def clear(self) -> None:
        self._history.clear()
        self._images.clear()

    def send(self, text: str) -> Generator[dict[str, Any], None, None]:
        """Yield the reply's chunks. What arrived joins the history, even if it was cut short."""
        images, self._images = self._images, []
        content = [*images, {"type": "text", "text": text}] if images else text
        question = {"role": "user", "content": content}
        system = [{"role": "system", "content": self.system}] if self.system else []
        body = {
            **self.settings,
            "model": self.model,
            "messages": [*system, *self._history, question],
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        reply = {"content": "", "reasoning_content": ""}
        try:
            with closing(self._server.stream("/v1/chat/completions", body)) as chunks:
                for chunk in chunks:
                    for choice in chunk["choices"]:
                        for field in reply:
                            reply[field] += choice["delta"].get(field) or ""
                    yield chunk
        finally:
            if any(reply.values()):
                self._history += [question, {"role": "assistant", **reply}]
