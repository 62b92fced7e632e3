"""A script that was written for llama-server may send any name."""

from tests.e2e.server import serve_scripted
from tests.fakes.pool import write_script


def test_an_unknown_name_gets_the_default_that_its_key_may_use(tmp_path):
    models = {name: {"source": write_script(tmp_path / name)} for name in ("first", "second")}
    keys = {"api_keys": {"all": "a", "some": "s"}, "key_limits": {"some": {"models": ["second"]}}}
    with serve_scripted(models, server=keys, pool={"accept_any_name": True}) as server:

        def ask(key, model):
            body, headers = {"model": model, "prompt": "Hi"}, {"authorization": f"Bearer {key}"}
            reply = server.http.post("/v1/completions", json=body, headers=headers)
            return reply.json().get("model", reply.status_code)

        assert [ask("a", "gpt-3.5-turbo"), ask("a", "second")] == ["first", "second"]
        assert [ask("s", "gpt-3.5-turbo"), ask("s", "first")] == ["second", 403]
