"""What a user does on the page, and the models that the tests give it."""

import re
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect

from tests.e2e.server import SCRIPTED_CORRAL, launch, to_toml
from tests.fakes.agent import MARKUP, REPLIES
from tests.fakes.pool import Reply, write_script

PATIENCE_MS = 60_000
expect.set_options(timeout=PATIENCE_MS)

HALF = re.compile(r"^0\.5")
RICH = """\
## Plan

Some *italics*, **bold** and [a link](https://a.example/page).

> A quotation

1. First
   - nested
2. Second
   ```python
   def double(x):
       return 2 * x  # a comment that is long enough to need scrolling on a narrow screen
   ```

| Name | Size | Description | Architecture | Quantisation |
|---|--:|---|---|---|
| small | 135 | Fast | llama | Q8_0 |
"""


def pieces(text, size=4):
    return [text[start : start + size] for start in range(0, len(text), size)]


LONG = "Words 😀" + " and more" * 10
WIDE = "wide = " + "'x' + " * 60
PAGE_REPLIES = [
    Reply(when="Never mind"),
    Reply(when="Queue", pieces=[], then="wait"),
    Reply(when="Format", pieces=pieces(RICH)),
    Reply(when="Gated", gated_piece=0),
    Reply(
        when="Code",
        pieces=[f"1. Run\n   ```\n   first\n   {WIDE}\n", "   more\n" * 60, "   last"],
        gated_piece=1,
        then="wait",
    ),
    Reply(when="Maths", pieces=pieces(r"*So* 2*3*4, __init__.py and \( x \)")),
    Reply(when="Words", pieces=["Some ", "*words*"], then="wait"),
    Reply(when="Long prose", pieces=pieces(f"{LONG}\n\n" * 800 + "The end", 200)),
    Reply(when="Long code", pieces=pieces("```\n" + f"{LONG}\n" * 800 + "The end", 200)),
    Reply(
        when="Markup",
        pieces=[MARKUP, "\n\n[a](javascript:alert(3)) ![cat](https://a.example/c.png)\n```\n<b>"],
    ),
    *REPLIES,
]


def write_config(server, /, **sections):
    """Adds to the config that the server started with."""
    tables = {name: server.config.get(name, {}) | table for name, table in sections.items()}
    lines = (f"{name} = {to_toml(table)}\n" for name, table in (server.config | tables).items())
    server.config_path.write_text("".join(lines))


def serve_too(server, models, /, **sections):
    tables = {n: each if isinstance(each, dict) else {"source": each} for n, each in models.items()}
    write_config(server, models=tables, **sections)
    server.http.post("/admin/reload").raise_for_status()


def kill(server):
    server.process.kill()
    server.process.wait()


def restart(server):
    arguments = "--config", server.config_path, "--port", server.url.rpartition(":")[2]
    return launch(*arguments, command=SCRIPTED_CORRAL, env={"HF_HUB_OFFLINE": "0"})


def publish_stalled(hub, folder, name):
    """Publishes a model whose download crawls from half-way until `let_through`."""
    script = Path(write_script(folder / "published")).read_bytes().ljust(8 * 2**20)
    hub.publish(name, {"r-Q4_0.gguf": script})
    hub.cut_after, hub.trickles = len(script) // 2, True


def let_through(hub):
    hub.cut_after, hub.trickles = None, False


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def composer(page):
    return page.get_by_label("Message", exact=True)


def picker(page):
    return page.get_by_label("Model", exact=True)


def go(page, view):
    page.get_by_role("link", name=view).click()


def enter_key(page, key):
    page.get_by_label("Key", exact=True).fill(key)
    page.keyboard.press("Enter")


def pull(page, name):
    page.get_by_label("Model to pull").fill(name)
    page.get_by_label("Model to pull").press("Enter")
    return page.locator("#manage")


def say(page, text):
    """Sends a message, and gives the reply as it begins."""
    expect(picker(page)).not_to_have_value("")
    composer(page).fill(text)
    composer(page).press("Enter")
    return page.locator(".assistant").last


def ask(page, text):
    """The same, once the reply has ended."""
    reply = say(page, text)
    expect(reply.locator("footer")).to_contain_text("cached)")
    return reply


def row(page, name):
    return page.locator(".model").filter(has=page.get_by_role("heading", name=name, exact=True))


def chart(page, name):
    return page.get_by_role("figure").filter(has_text=name)


@contextmanager
def parses(page):
    """Collects the page's requests to parse Markdown."""
    requests = []

    def note(request):
        if request.url.endswith("/page/markdown"):
            requests.append(request)

    page.on("request", note)
    try:
        yield requests
    finally:
        page.remove_listener("request", note)


def next_polls(page):
    """Returns once the page has shown a status that it asked for after this call."""
    for _ in range(2):
        with page.expect_request("**/page/status*"):
            pass
