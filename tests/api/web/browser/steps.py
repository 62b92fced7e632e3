"""What a user does on the page, and the models that the tests give it."""

import re
from pathlib import Path

from playwright.sync_api import expect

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


RICH_REPLY = Reply(when="Format", pieces=pieces(RICH))


def publish_stalled(hub, folder):
    """Publishes `o/r`, whose download crawls from half-way until `let_through`."""
    script = Path(write_script(folder / "published")).read_bytes().ljust(8 * 2**20)
    hub.publish("o/r", {"r-Q4_0.gguf": script})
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


def next_polls(page):
    """Returns once the page has shown a status that it asked for after this call."""
    for _ in range(2):
        with page.expect_request("**/page/status*"):
            pass
