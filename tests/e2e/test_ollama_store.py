"""Serves a store that the real Ollama wrote. `make test-clients` runs it."""

import subprocess

import pytest

from tests.api.wire import post, user
from tests.e2e.server import PATIENCE, launch, serve
from tests.fakes.ollama_store import snapshot
from tests.fakes.tiny_models import write_lora, write_tiny_model
from tests.real_ollama import ollama_binary

pytestmark = pytest.mark.slow

MODELFILE = """
FROM ./base.gguf
ADAPTER ./lora.gguf
SYSTEM You are a pirate.
MESSAGE user Ahoy?
MESSAGE assistant Ahoy!
PARAMETER temperature 0
PARAMETER num_ctx 256
PARAMETER num_predict 12
PARAMETER num_thread 1
PARAMETER stop END
PARAMETER stop FIN
"""
# The server is killed with the shell, which is the first process of a namespace of its own.
SCRIPT = """
ip link set lo up
ollama() { env -i HOME="$PWD/home" "$0" "$@"; }
ollama serve &
until ollama list; do sleep 0.2; done
ollama create pirate -f Modelfile
ollama create acme/plain:1b -f Plain
ollama cp pirate hf.co/acme/Pirate-GGUF:Q4_K_M
ollama list > listed
"""


def write_store(folder):
    """Returns the names that Ollama lists. It runs with no network but its own loopback."""
    (folder / "home").mkdir()
    (folder / "Modelfile").write_text(MODELFILE)
    (folder / "Plain").write_text("FROM ./base.gguf")
    isolated = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child"]
    subprocess.run(
        [*isolated, "sh", "-ec", SCRIPT, ollama_binary()], cwd=folder, timeout=PATIENCE, check=True
    )
    return {line.split()[0] for line in (folder / "listed").read_text().splitlines()[1:]}


def test_a_store_that_ollama_wrote_is_served_as_it_is(tmp_path):
    base, lora = write_tiny_model(tmp_path / "base.gguf"), write_lora(tmp_path / "lora.gguf")
    names = write_store(tmp_path)
    before = snapshot(store := tmp_path / "home" / ".ollama")
    with launch(store) as server:
        assert {model.id for model in server.openai.models.list()} == names
        assert len(names) == 3
        defaults = server.http.get("/v1/models/pirate").json()["defaults"]
        assert (defaults["temperature"], defaults["stop"]) == (0, ["END", "FIN"])
        prompt = post(server, "/apply-template", model="pirate", messages=user("Hi"))["prompt"]
        assert prompt.index("a pirate.") < prompt.index("Ahoy?") < prompt.index("Ahoy!")
        reply = post(server, "/v1/chat/completions", model="pirate", messages=user("Hi"))
        status = server.model("pirate:latest")
        assert (status["context"], status["warnings"]) == (256, [])
        assert reply["usage"]["completion_tokens"] == 12
    assert snapshot(store) == before
    with serve({"base": {"source": base, "adapters": {"lora": {"path": lora}}}}) as server:
        fields = {"prompt": prompt, "temperature": 0, "max_tokens": 12}
        plain, adapted = (
            post(server, "/v1/completions", model=model, **fields)["choices"][0]["text"].strip()
            for model in ("base", "base:lora")
        )
    assert plain != adapted == reply["choices"][0]["message"]["content"].strip()
