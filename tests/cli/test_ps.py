from typer.testing import CliRunner

from app.cli.main import app
from app.cli.remote import ServerClient
from tests.e2e.server import serve_scripted
from tests.fakes.pool import write_script


def test_a_users_key_asks_once_and_is_refused_nothing(tmp_path, monkeypatch):
    get, asked = ServerClient.get, []
    monkeypatch.setattr(
        ServerClient, "get", lambda client, path: asked.append(path) or get(client, path)
    )
    keys = {"api_keys": {"ann": "ann-key"}, "admin_key": "root"}
    models = {"chat": write_script(tmp_path / "chat")}
    with serve_scripted(models, server=keys, key="ann-key") as server:
        for flags in ([], ["--requests"]):
            command = ["ps", "--url", server.url, "--api-key", server.key, *flags]
            assert "The admin key shows more" in CliRunner().invoke(app, command).stderr
        server.http.get("/v1/models", headers={"x-request-id": "last"})
        server.wait_for_log("id=last")

        assert "status=403" not in server.log
    assert asked == ["/page/status?complete=true"] * 2
