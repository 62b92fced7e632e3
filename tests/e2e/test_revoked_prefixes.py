"""A revoked key's prompts leave the spill store, and no other key's do."""

from app.worker.spill_file import read_contents
from tests.e2e.server import serve

ADMIN = "sk-the-admin-key"
KEYS = {name: f"sk-secret-of-{name}" for name in "abc"}


def test_they_go_at_a_reload_or_a_restart_and_are_not_spilled_again(tiny_model, tmp_path):
    key_file, folder = tmp_path / "keys", tmp_path / "spill"

    def keep(names):
        key_file.write_text("".join(f"{name} = {KEYS[name]}\n" for name in names))

    def running():
        settings = {"api_keys_file": key_file, "admin_key": ADMIN}
        return serve({"m": tiny_model}, key=ADMIN, server=settings, pool={"spill_dir": folder})

    def ask(server, name, salt=""):
        body = {"prompt": name * 200, "max_tokens": 1, "cache_salt": salt}
        headers = {"authorization": f"Bearer {KEYS[name]}"}
        server.http.post("/v1/completions", json=body, headers=headers).raise_for_status()

    def unload(server):
        server.http.post("/admin/models/unload", json={"model": "m"}).raise_for_status()

    def on_disk():
        return sorted(chr(read_contents(path).tokens[50]) for path in folder.rglob("*.kv"))

    keep("abc")
    with running() as server:
        for name, salt in ("a", ""), ("a", "salted"), ("b", ""), ("c", ""):
            ask(server, name, salt)
        unload(server)
        assert on_disk() == list("aabc")
        ask(server, "a", "still in memory")
        keep("bc")
        server.http.post("/admin/reload").raise_for_status()
        assert on_disk() == list("bc")
        unload(server)
        assert on_disk() == list("bc")
    keep("ab")
    with running() as server:
        assert on_disk() == ["b"]
        ask(server, "a")
    assert on_disk() == list("ab")
