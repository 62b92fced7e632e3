"""Changes to a server under load: reloads, good and bad, pulls, and replaced files."""

import shutil
import signal
import tomllib
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

from tests.e2e.server import to_toml
from tests.fakes.hub import mock_hub
from tests.fakes.tiny_models import write_tiny_model
from tests.soak.traffic import require

_PULLED = "soak/pulled"
_BAD_FILES = {"empty_config": "", "invalid_config": "[models.pinned\n"}


@contextmanager
def hub_settings(folder):
    """The `[hub]` table for a mock Hub that publishes one tiny model."""
    model = write_tiny_model(Path(folder, "published.gguf"))
    with mock_hub() as hub:
        hub.publish(_PULLED, {"pulled-F16.gguf": Path(model).read_bytes()})
        yield {"endpoint": hub.url, "cache_dir": str(Path(folder, "cache"))}


class Changes:
    """Each round leaves the pool as it found it. The clients' own checks show that none is hurt."""

    def __init__(self, server, *, kept, changed):
        """The model `kept` must keep its worker, while `changed` is reloaded."""
        self.counts = Counter()
        self._server = server
        self._kept = kept
        self._changed = changed
        self._config = tomllib.loads(server.config_path.read_text())

    def round(self):
        """It blocks, so it runs in a thread beside the traffic."""
        pid = self._server.model(self._kept)["pid"]
        self._reload_badly()
        self._reload()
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

    def _replace_file(self):
        pid = self._load()
        path = self._config["models"][self._changed]["source"]
        Path(shutil.copy(path, f"{path}.new")).replace(path)
        require(not pid or self._load() != pid, "a replaced file was not loaded")
        self.counts["Replaced files"] += 1

    def _pull_and_delete(self):
        self._post("/admin/models/pull", model=_PULLED)
        self._post("/tokenize", model=_PULLED, prompt="Hello")
        require(self._post("/admin/models/delete", model=_PULLED)["deleted"], "nothing was deleted")
        require(_PULLED not in self._names(), "a deleted model is still listed")
        self.counts["Models pulled, used and deleted"] += 1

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
