"""Changes to a server under load: reloads and pulls, good and bad, new files, revoked keys."""

import secrets
import shutil
import signal
import tomllib
from collections import Counter
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path

from tests.e2e.server import to_toml
from tests.fakes.hub import mock_hub
from tests.fakes.tiny_models import write_tiny_model
from tests.soak.traffic import bearer, require

_PULLED = "soak/pulled"
_BAD_FILES = {"empty_config": "", "invalid_config": "[models.pinned\n"}
_FILE = "pulled-F16.gguf"
_BAD_UPDATES = {
    "a web page": lambda good: b"<html>Sign in to the network</html>",
    "truncated": lambda good: good[: len(good) // 2],
    "damaged": lambda good: good.replace(b"blk.0.attn_q", b"blk.0.attn_?"),
}


@contextmanager
def published_hub(folder):
    """A mock Hub that publishes one tiny model."""
    with mock_hub() as hub:
        hub.model = write_tiny_model(Path(folder, "published.gguf")).read_bytes()
        hub.publish(_PULLED, {_FILE: hub.model})
        yield hub


class Changes:
    """Each round leaves the pool as it found it. The clients' own checks show that none is hurt."""

    def __init__(self, server, hub, *, kept, changed):
        """The model `kept` must keep its worker, while `changed` is reloaded."""
        self.counts = Counter()
        self._server = server
        self._hub = hub
        self._bad_updates = cycle(_BAD_UPDATES.items())
        self._kept = kept
        self._changed = changed
        self._config = tomllib.loads(server.config_path.read_text())

    def round(self):
        """It blocks, so it runs in a thread beside the traffic."""
        pid = self._server.model(self._kept)["pid"]
        self._reload_badly()
        self._reload()
        self._revoke_key()
        self._replace_file()
        self._pull_and_delete()
        require(self._server.model(self._kept)["pid"] == pid, "an unchanged model lost its worker")

    def _reload_badly(self):
        before = self._names()
        for code, text in _BAD_FILES.items():
            self._server.config_path.write_text(text)
            reply = self._server.http.post("/admin/reload")
            require(reply.json().get("error", {}).get("code") == code, f"a reload: {reply.text}")
            require(self._names() == before, "a bad reload changed the models")
            self.counts["Bad reloads"] += 1

    def _reload(self):
        models = self._config["models"]
        # This key takes a new worker, and changes no answer.
        table = models[self._changed]
        table["adapter_slice"] = table.get("adapter_slice", 2) + 1
        self._write(models | {"added": table})
        reply = self._post("/admin/reload")
        expected = {"added": ["added"], "changed": [self._changed], "removed": []}
        require(reply["models"] == expected, f"a reload did something else: {reply}")
        self._write(models)
        self._server.process.send_signal(signal.SIGHUP)
        self._server.wait_until(lambda: "added" not in self._names(), "SIGHUP to reload")
        self.counts["Good reloads"] += 2

    def _revoke_key(self):
        """A name passes to a new secret, which must find nothing of the old one's."""
        http, old, new = self._server.http, secrets.token_hex(), secrets.token_hex()
        body = {"model": self._kept, "input": "A secret. " * 20, "max_output_tokens": 16}

        def respond(key):
            reply = http.post("/v1/responses", json=body, headers=bearer(key))
            require(reply.is_success, f"a new key was refused: {reply.text}")
            return reply.json()

        def read_as(key):
            return http.get(stored, headers=bearer(key)).status_code

        self._set_guest(old)
        stored = f"/v1/responses/{respond(old)['id']}"
        require(read_as(old) == 200, "a response was not stored")
        self._set_guest(None)
        require(read_as(old) == 401, "a revoked key still works")
        self._set_guest(new)
        require(read_as(new) == 404, "a revoked key's text was read")
        cached = respond(new)["usage"]["input_tokens_details"]["cached_tokens"]
        require(not cached, "a revoked key's cache was used")
        self._set_guest(None)
        self.counts["Revoked keys"] += 2

    def _set_guest(self, key):
        keys = self._config["server"]["api_keys"]
        keys.pop("guest", None)
        if key:
            keys["guest"] = key
        self._write(self._config["models"])
        self._post("/admin/reload")

    def _replace_file(self):
        pid = self._load()
        path = self._config["models"][self._changed]["source"]
        Path(shutil.copy(path, f"{path}.new")).replace(path)
        require(not pid or self._load() != pid, "a replaced file was not loaded")
        self.counts["Replaced files"] += 1

    def _pull_and_delete(self):
        self._post("/admin/models/pull", model=_PULLED)
        self._update_badly()
        require(self._post("/admin/models/delete", model=_PULLED)["deleted"], "nothing was deleted")
        require(_PULLED not in self._names(), "a deleted model is still listed")
        self.counts["Models pulled, used and deleted"] += 1

    def _update_badly(self):
        def answer():
            body = {"model": _PULLED, "prompt": "Hello", "temperature": 0, "max_tokens": 4}
            return self._post("/v1/completions", **body)["choices"][0]["text"]

        before, (kind, spoil) = answer(), next(self._bad_updates)
        self._hub.publish(_PULLED, {_FILE: spoil(self._hub.model)})
        reply = self._server.http.post("/admin/models/pull", json={"model": _PULLED})
        self._hub.publish(_PULLED, {_FILE: self._hub.model})
        require(reply.is_error, f"an update that is {kind} was pulled: {reply.text}")
        # A worker would go on answering from a file that had been deleted.
        self._post("/admin/models/unload", model=_PULLED)
        require(answer() == before, f"an update that is {kind} changed the old model")
        self.counts["Bad updates refused"] += 1

    def _load(self):
        """The worker's pid, unless the soak has just killed it."""
        reply = self._server.http.post("/admin/models/load", json={"model": self._changed})
        return reply.json().get("pid")

    def _write(self, models):
        config = self._config | {"models": models}
        lines = (f"{name} = {to_toml(table)}\n" for name, table in config.items())
        self._server.config_path.write_text("".join(lines))

    def _names(self):
        return [model["id"] for model in self._server.http.get("/v1/models").json()["data"]]

    def _post(self, path, **body):
        reply = self._server.http.post(path, json=body)
        require(reply.is_success, f"{path} failed: {reply.text}")
        return reply.json()
