"""A Hugging Face Hub on loopback: the three routes that a download uses, and their faults."""

import hashlib
import json
import os
import re
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

_ROUTES = {
    "info": r"/api/models/(?P<repository>[^/]+/[^/]+)/revision/(?P<revision>[^/]+)",
    "tree": r"/api/models/(?P<repository>[^/]+/[^/]+)/tree/(?P<revision>[^/]+)",
    "file": r"/(?P<repository>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<name>.+)",
}


@dataclass
class _Repository:
    name: str
    token: str | None
    gated: bool
    pipeline: str | None
    # Both commits and the names that point at them, to (commit, files).
    revisions: dict = field(default_factory=dict)


class MockHub:
    def __init__(self):
        self.url = None
        self.requests = 0
        # The name and first byte of each file that was asked for.
        self.downloads = []
        # The bytes of each file that were sent, or offered to a client that hung up.
        self.sent = Counter()
        # Each reply is cut after this many bytes: dropped, or left hanging if `stall` is set.
        self.cut_after = None
        self.stall = False
        # While this is set, what follows the cut comes a byte at a time. Then the rest comes.
        self.trickles = False
        self.honours_ranges = True
        self.corrupts = False
        # Statuses to answer the next downloads with.
        self.failures = []
        # Headers to answer a route's next requests with, under status 429.
        self.rate_limits = {route: [] for route in _ROUTES}
        # The most bytes that one response may hold.
        self.largest_response = None
        self.repositories = {}
        self.closing = threading.Event()

    def publish(self, name, files, *, revision="main", token=None, gated=False, pipeline=None):
        """Commits `{name: bytes}`, or a folder. With a token, it is private or else gated."""
        if isinstance(files, Path):
            paths = (path for path in files.rglob("*") if path.is_file())
            files = {str(path.relative_to(files)): path.read_bytes() for path in paths}
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        new = _Repository(name, token, gated, pipeline)
        repository = self.repositories.setdefault(name.lower(), new)
        repository.revisions |= dict.fromkeys([revision, commit], (commit, files))
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server.hub
        hub.requests += 1
        path = urlsplit(self.path).path
        route, match = next(
            (route, match)
            for route, pattern in _ROUTES.items()
            if (match := re.fullmatch(pattern, path))
        )
        if hub.rate_limits[route]:
            return self._send(429, b"{}", hub.rate_limits[route].pop(0))
        repository = hub.repositories.get(match["repository"].lower())
        allowed = repository and (
            not repository.token or self.headers["Authorization"] == f"Bearer {repository.token}"
        )
        if not repository or not (allowed or repository.gated):
            return self._fail(401, "RepoNotFound")
        if not allowed and route == "file":
            return self._fail(401, "GatedRepo")
        if unquote(match["revision"]) not in repository.revisions:
            return self._fail(404, "RevisionNotFound")
        commit, files = repository.revisions[unquote(match["revision"])]
        if route == "file":
            return self._send_file(hub, unquote(match["name"]), files[unquote(match["name"])])
        listing = [_describe(name, content) for name, content in files.items()]
        info = {"id": repository.name, "sha": commit, "pipeline_tag": repository.pipeline}
        reply = listing if route == "tree" else info
        return self._send(200, json.dumps(reply).encode())

    def _send_file(self, hub, name, content):
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        wanted = wanted if hub.honours_ranges else None
        start = int(wanted[1]) if wanted else 0
        end = int(wanted[2]) + 1 if wanted and wanted[2] else len(content)
        hub.downloads.append((name, start))
        if hub.failures:
            return self._fail(hub.failures.pop(0), "")
        if hub.largest_response and end - start > hub.largest_response:
            return self._fail(400, "")
        hub.sent[name] += len(content[start:end])
        content = bytes(len(content)) if hub.corrupts else content
        stall, trickles, sent = hub.stall, hub.trickles, hub.cut_after
        self._send(206 if wanted else 200, content[start:end], cut_after=sent)
        if trickles:
            self._trickle(hub, content[start + sent : end])
        return stall and hub.closing.wait()

    def _trickle(self, hub, rest):
        with suppress(ConnectionError):
            while hub.trickles and not hub.closing.wait(0.05):
                self.wfile.write(rest[:1])
                rest = rest[1:]
            self.wfile.write(rest)

    def _fail(self, status, code):
        self._send(status, b"{}", {"X-Error-Code": code})

    def _send(self, status, body, headers=None, cut_after=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        with suppress(ConnectionError):
            self.end_headers()
            self.wfile.write(body[:cut_after])

    def log_message(self, *_):
        pass


def add_to_hf_cache(cache, repository, commit, files, *, ref="main", links=True):
    """Lays `{name: bytes}` out as huggingface_hub does, and returns the snapshot's folder."""
    folder = cache / f"models--{repository.replace('/', '--')}"
    for name, content in files.items():
        entry = _describe(name, content)
        path, blob = (
            folder / "snapshots" / commit / name,
            folder / "blobs" / entry.get("lfs", entry)["oid"],
        )
        for each in (path, blob):
            each.parent.mkdir(parents=True, exist_ok=True)
        (blob if links else path).write_bytes(content)
        if links:
            path.symlink_to(os.path.relpath(blob, path.parent))
    (folder / "refs").mkdir(exist_ok=True)
    (folder / "refs" / ref).write_text(commit)
    return folder / "snapshots" / commit


def _describe(name, content):
    size = len(content)
    blob = hashlib.sha1(b"blob %d\0" % size + content).hexdigest()
    entry = {"type": "file", "path": name, "size": size, "oid": blob}
    if name.endswith((".gguf", ".safetensors")):
        entry["lfs"] = {"oid": hashlib.sha256(content).hexdigest(), "size": size, "pointerSize": 1}
    return entry


@contextmanager
def mock_hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.hub = hub = MockHub()
        hub.url = f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield hub
        finally:
            hub.closing.set()
            server.shutdown()
            thread.join()
