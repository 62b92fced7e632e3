"""Batches whose every line must end once and rightly, through a storm or through restarts."""

import json
import os
import signal
import time
from collections import Counter
from itertools import cycle, islice
from pathlib import Path

from tests.e2e.server import serve
from tests.soak.traffic import CHAT, EMBEDDINGS, Answer, bearer, require, vectors_agree

_OPEN = ("validating", "in_progress")


class Batch:
    """Lines that repeat the probes of some models, and one bad line among them.

    `alone` has, for each model, what each text gave when it had a server to itself.
    """

    def __init__(self, server, key, endpoint, alone, size):
        self._headers = bearer(key)
        self._alone = alone
        probes = [(model, text) for model in alone for text in alone[model]]
        self._asked = list(islice(cycle(probes), size))
        lines = [
            json.dumps({"custom_id": str(n), "url": endpoint, "body": _body(endpoint, *asked)})
            for n, asked in enumerate(self._asked)
        ]
        lines.insert(size // 2, "{")
        form = {"files": {"file": "\n".join(lines).encode()}, "data": {"purpose": "batch"}}
        file = self._ask(server, "POST", "/v1/files", **form).json()
        asked = {"input_file_id": file["id"], "endpoint": endpoint}
        self._id = self._ask(server, "POST", "/v1/batches", json=asked).json()["id"]

    def state(self, server):
        return self._ask(server, "GET", f"/v1/batches/{self._id}").json()

    def wait(self, server, lines=None):
        """Until it has answered this many lines, or has ended."""

        def is_there():
            time.sleep(0.1)
            state = self.state(server)
            has_enough = lines is not None and state["request_counts"]["completed"] >= lines
            return state if has_enough or state["status"] not in _OPEN else None

        return server.wait_until(is_there, "a batch")

    def check(self, server):
        """Waits for its end, judges it and deletes its files. Returns its state."""
        state = self.wait(server)
        require(state["status"] == "completed", f"a batch is {state['status']}")
        output, errors = (self._take(server, state[f"{k}_file_id"]) for k in ("output", "error"))
        self._ask(server, "DELETE", f"/v1/files/{state['input_file_id']}")
        bad = [each["line"] for each in errors]
        require(bad == [len(self._asked) // 2 + 1], f"a batch's lines failed: {errors[:2]}")
        numbers = sorted(int(each["custom_id"]) for each in output)
        require(numbers == list(range(len(self._asked))), "a batch lost or repeated a line")
        for record in output:
            model, text = self._asked[int(record["custom_id"])]
            expected = self._alone[model][text]
            require(_agrees(record["response"]["body"], expected), "a line unlike the one alone")
        used = sum(each["response"]["body"]["usage"]["total_tokens"] for each in output)
        require(state["usage"]["total_tokens"] == used, "a batch's usage differs from its lines'")
        return state

    def _take(self, server, file_id):
        content = self._ask(server, "GET", f"/v1/files/{file_id}/content").content
        self._ask(server, "DELETE", f"/v1/files/{file_id}")
        return list(map(json.loads, content.splitlines()))

    def _ask(self, server, method, path, **options):
        reply = server.http.request(method, path, headers=self._headers, **options)
        require(reply.is_success, f"{method} {path} failed: {reply.text}")
        return reply


def _body(endpoint, model, text):
    if endpoint == EMBEDDINGS:
        return {"model": model, "input": text}
    greedy = {"max_tokens": 12, "temperature": 0, "logprobs": True}
    return {"model": model, "messages": [{"role": "user", "content": text}], **greedy}


def _agrees(body, expected):
    if "data" in body:
        return vectors_agree(body["data"][0]["embedding"], expected)
    answer = Answer()
    answer.add(body["choices"][0])
    return answer.agrees_with(expected)


class Restarts:
    """A server of its own, since the other one's checks need a process that lasts."""

    def __init__(self, folder, model, table, size=1200):
        self.counts = Counter()
        self._model, self._table, self._size = model, table, size
        self._state = Path(folder, "restarted")

    def round(self, alone):
        """One batch meets a killed server, a stopped one and a killed worker, in that order."""
        batch = None
        for step, fault in enumerate(("killed", "stopped", "without its worker"), 1):
            with serve({self._model: self._table}, server={"state_dir": self._state}) as server:
                batch = batch or Batch(server, "none", CHAT, {self._model: alone}, self._size)
                is_open = batch.wait(server, step * self._size // 10)["status"] in _OPEN
                self.counts[f"Servers {fault} in the middle of a batch"] += is_open
                if fault == "killed":
                    server.process.kill()
                elif fault == "without its worker":
                    os.kill(server.model(self._model)["pid"], signal.SIGKILL)
                    batch.check(server)
                require("Traceback" not in server.log, "a restarted server logged a traceback")
        require(not any((self._state / "files").iterdir()), "a batch left files behind")
