"""The page in headless Chromium. Tests share servers, since one takes seconds to start."""

import shutil
import tomllib
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

from tests.api.web.browser.steps import PAGE_REPLIES, PATIENCE_MS, write_config
from tests.fakes.agent import serve_agent, write_agent
from tests.fakes.hub import mock_hub

DESKTOP = {"width": 1200, "height": 800}
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    # No name but the server's address resolves, so the browser's own services stay quiet too.
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
# The page polls once a second, which the tests would mostly spend waiting for.
PREPARE = """{
    const later = setTimeout;
    window.setTimeout = (action, ms) => later(action, ms / 4);
    if (location.search === "?fresh") {
        sessionStorage.clear();
        history.replaceState(null, "", location.pathname + location.hash);
    }
}"""


@pytest.fixture(scope="package")
def tab():
    """Opening a tab costs more than most tests do, so they all use this one."""
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "chromium is not on PATH. Install it with the system's package manager."
    permissions = ["clipboard-read", "clipboard-write"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=FLAGS)
        page = browser.new_page(viewport=DESKTOP, permissions=permissions, reduced_motion="reduce")
        page.set_default_timeout(PATIENCE_MS)
        page.add_init_script(PREPARE)

        def answer(dialog):
            if dialog.type != "confirm":
                page.problems.append(dialog)
            dialog.accept() if page.confirms else dialog.dismiss()

        page.on("dialog", answer)
        page.on("pageerror", lambda error: page.problems.append(error))
        # The policy refuses any request to another host, and says so here.
        page.on("console", lambda n: "Security Policy" in n.text and page.problems.append(n))
        yield page


@pytest.fixture
def visit(tab, shared_server):
    """Opens the page. Afterwards, it must have raised nothing and kept to its policy."""
    tab.problems, tab.confirms = [], True

    def visit(server, view):
        tab.goto(f"{server.url}/?fresh#{view}")
        return tab

    yield visit
    tab.unroute_all()
    tab.goto(f"{shared_server.url}/static/icon.svg")
    tab.set_viewport_size(DESKTOP)
    assert not tab.problems


@contextmanager
def serve_page(folder, key=None, **settings):
    """Serves the scripted `agent`, whose gate is `server.gate`. Its Hub is `server.hub`."""
    with mock_hub() as hub:
        options = {
            "hub": {"endpoint": hub.url, "cache_dir": folder / "cache"},
            "server": {"state_dir": folder / "state", **settings},
        }
        with serve_agent(folder, key=key, env={"HF_HUB_OFFLINE": "0"}, **options) as server:
            server.hub, server.gate, server.folder = hub, folder / "gate", folder
            server.config = tomllib.loads(server.config_path.read_text())
            write_agent(folder / "agent.json", replies=PAGE_REPLIES, gate=str(server.gate))
            yield server


@contextmanager
def borrowed(server):
    """A test may change a shared server's config, which is put back afterwards."""
    before = server.config_path.read_text()
    yield server
    server.gate.unlink(missing_ok=True)
    if server.config_path.read_text() != before:
        write_config(server)
        server.http.post("/admin/reload").raise_for_status()


@pytest.fixture(scope="package")
def shared_server(tmp_path_factory):
    with serve_page(tmp_path_factory.mktemp("page")) as server:
        yield server


@pytest.fixture(scope="package")
def shared_keyed_server(tmp_path_factory):
    keys = {"api_keys": {"ann": "ann-key", "bob": "bob-key"}, "admin_key": "admin-key"}
    with serve_page(tmp_path_factory.mktemp("keyed"), key="admin-key", **keys) as server:
        yield server


@pytest.fixture
def server(shared_server):
    with borrowed(shared_server) as server:
        yield server


@pytest.fixture
def keyed(shared_keyed_server):
    with borrowed(shared_keyed_server) as server:
        yield server
