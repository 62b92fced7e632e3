"""The page in headless Chromium."""

import shutil
from contextlib import ExitStack

import pytest
from playwright.sync_api import sync_playwright

from tests.api.web.browser.steps import PATIENCE_MS, RICH_REPLY
from tests.fakes.agent import REPLIES, serve_agent, write_agent
from tests.fakes.hub import mock_hub
from tests.fakes.pool import Reply

DESKTOP = {"width": 1200, "height": 800}


@pytest.fixture(scope="package")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "chromium is not on PATH. Install it with the system's package manager."
    # No name but the server's address resolves, so the browser's own services stay quiet too.
    flags = [
        "--disable-gpu",
        "--disable-quic",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture
def visit(browser):
    """Opens the page. Afterwards, it must have raised nothing and asked only its server."""
    problems, urls, allowed = [], [], ["data:"]
    permissions = ["clipboard-read", "clipboard-write"]
    with browser.new_context(viewport=DESKTOP, permissions=permissions) as context:
        context.set_default_timeout(PATIENCE_MS)

        def visit(server, view):
            allowed.append(server.url)
            page = context.new_page()
            page.on("pageerror", problems.append)
            page.on("dialog", problems.append)
            page.on(
                "console", lambda note: "Security Policy" in note.text and problems.append(note)
            )
            page.on("request", lambda request: urls.append(request.url))
            page.goto(f"{server.url}/#{view}")
            return page

        yield visit
    assert not problems
    assert all(url.startswith(tuple(allowed)) for url in urls)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Serves the scripted `agent`, which also answers "Format" and never answers "Queue"."""
    folder = tmp_path_factory.mktemp("page")
    with serve_agent(folder) as server:
        silent = Reply(when="Queue", pieces=[], then="wait")
        replies = [Reply(when="Never mind"), silent, RICH_REPLY, *REPLIES]
        write_agent(folder / "agent.json", replies=replies)
        yield server


@pytest.fixture
def start(tmp_path):
    """Starts a server with `agent` and other models, for one test. Its Hub is `server.hub`."""
    with ExitStack() as stack:

        def start(others=None, **options):
            hub = stack.enter_context(mock_hub())
            options["hub"] = {"endpoint": hub.url, "cache_dir": tmp_path / "cache"}
            serving = serve_agent(tmp_path, others, env={"HF_HUB_OFFLINE": "0"}, **options)
            server = stack.enter_context(serving)
            server.hub = hub
            return server

        yield start
