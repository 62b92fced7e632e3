import re

import pytest


@pytest.fixture
def client(tiny_server):
    return tiny_server.http


def test_everything_that_the_page_names_is_served_from_here(client):
    page = client.get("/")
    assert "default-src 'self'" in page.headers["content-security-policy"]
    waiting = set(re.findall(r'(?:src|href)="([^#"]+)"', page.text))
    seen = set()
    while waiting:
        seen.add(path := waiting.pop())
        assert path.startswith("static/")
        text = client.get(path).raise_for_status().text
        waiting |= {f"static/{name}" for name in re.findall(r'"\./(.+)";', text)} - seen
    assert client.get("static/pool.js").headers["content-type"].startswith("text/javascript")
    assert "static/pool.js" in seen


@pytest.mark.parametrize("name", ["absent.js", "..%2Froutes.py", "%2E%2E"])
def test_nothing_else_is(client, name):
    assert client.get(f"/static/{name}").status_code == 404
