"""`corral import`, judged by what the real llama-server says of its options and its settings."""

import os
import re
import shlex
import socket
import subprocess
from contextlib import suppress

import httpx2
import pytest

from tests.cli.test_import import folder, imported  # noqa: F401
from tests.e2e.server import launch, wait_until
from tests.fakes.tiny_models import write_tiny_model

pytestmark = pytest.mark.slow
PEER = os.environ.get("PEER")
# For the options that cannot take a number.
VALUES = {"--chat-template-kwargs": """'{"a": 1}'""", "--ssl-key-file": "k --ssl-cert-file c"}


def options():
    """Each option in --help, as its spellings, whether it takes a value, and its variable."""
    text = subprocess.check_output([PEER, "--help"], text=True)
    for entry in re.split(r"\n(?=--?\w)", text)[1:]:
        head = re.match(r"((?:-[\w.-]+, +)*-[\w.-]+)( \S)?", entry)
        variable = re.search(r"\(env: (\w+)\)", entry)
        yield re.split(", +", head[1]), bool(head[2]), variable and variable[1]


def test_every_flag_and_variable_is_accounted_for():
    found, lost = list(options()), []
    assert len(found) > 200
    for flags, has_value, variable in found:
        value = VALUES.get(flags[0], "16") if has_value else ""
        commands = {flag: f"llama-server -m /m.gguf {flag} {value}" for flag in flags}
        # Corral reads HF_TOKEN itself, and the other two need a command of another shape.
        if variable not in (None, "HF_TOKEN", "LLAMA_ARG_MODEL", "LLAMA_ARG_SSL_KEY_FILE"):
            commands[variable] = f"{variable}={value or 1} llama-server -m /m.gguf"
        for name, command in commands.items():
            result = imported(command)
            is_named = name in re.split(r"[\s:;,]", result.text)
            is_kept = result.name == "16" if "--alias" in flags else is_named
            if not is_kept or re.search("does not know|belongs to no flag", result.comments):
                lost.append(command)
    assert lost == []


@pytest.mark.parametrize(
    "flags",
    [
        "-c 1024",
        "-c 3000 -np 3 -a first --temp 0.1 --top-k 7 --min-p 0 --repeat-penalty 1.2 -s 5",
        "-c 1024 -np 2 -kvu --samplers 'top-k;temp' --dry-multiplier 0.5 --typical 0.5",
        "-c 8192 --sampler-seq mkt --presence-penalty 1.5 --mirostat-lr 0.5 --mirostat-ent 3",
        "-c 2048 --kv-unified-per-slot 512 --xtc-probability 0.5 --top-nsigma 2",
    ],
)
def test_both_servers_report_the_same_settings(flags):
    write_tiny_model("m.gguf", describe=lambda writer: writer.add_sampling_top_p(0.5))
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        port = unused.getsockname()[1]
    flags = f"-m m.gguf -t 1 --port {port} {flags}"

    def props():
        with suppress(httpx2.HTTPError):
            return httpx2.get(f"http://127.0.0.1:{port}/props").raise_for_status().json()
        assert peer.poll() is None
        return None

    with subprocess.Popen([PEER, *shlex.split(flags)]) as peer:
        try:
            theirs = wait_until(props)
        finally:
            peer.kill()
    with launch("--config", imported(f"llama-server {flags}").path) as server:
        server.wait_until(lambda: server.http.get("/ready").is_success)
        ours = server.http.get(f"/v1/models/{theirs['model_alias']}").json()

    settings = theirs["default_generation_settings"]
    assert ours["max_model_len"] == settings["n_ctx"]
    assert ours["defaults"].keys() >= {"temperature", "top_k", "top_p", "min_p", "samplers"}
    assert ours["defaults"].pop("samplers") == settings["params"]["samplers"]
    assert ours["defaults"] == pytest.approx(
        {key: settings["params"][key] for key in ours["defaults"]}
    )
    # Every sampling flag on the command line is among those that were compared.
    assert len(ours["defaults"]) >= 4 + len(re.findall("penalty|-s |dry|typ|miro|xtc|sigma", flags))
