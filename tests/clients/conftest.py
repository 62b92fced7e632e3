"""Runs the snippets of docs/clients.md in the clients' own environment."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.e2e.server import ROOT

HERE = Path(__file__).parent
BIN = ROOT / os.environ.get("CLIENTS_VENV", ".venv-clients") / "bin"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUIET = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "OTEL_SDK_DISABLED": "true",
    "WANDB_MODE": "disabled",
}


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """Gives a command's output. It inherits no variables, so no real key or proxy can reach it."""
    assert BIN.is_dir(), f"{BIN.parent} is missing. `make test-clients` builds it."
    home = tmp_path_factory.mktemp("home")
    env = {
        **QUIET,
        "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        "HOME": str(home),
        "PYTHONPATH": str(HERE / "guard"),
        "OMP_NUM_THREADS": "1",
    }

    def run(*command, cwd=home, statuses=(0,)):
        done = subprocess.run(
            command, cwd=cwd, env=env, capture_output=True, text=True, timeout=1200
        )
        assert done.returncode in statuses, done.stdout[-4000:] + done.stderr[-4000:]
        assert "OUTSIDE CONNECTION" not in done.stderr
        return done.stdout

    return run


def snippet(heading, server, page="clients.md", url="http://127.0.0.1:8000"):
    """The code under a heading, aimed at the test's server."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    code = re.search(
        rf"^#{{2,3}} {heading}\n.*?^```\w+\n(.*?)^```", text, re.DOTALL | re.MULTILINE
    )[1]
    assert url in code
    return code.replace(url, server.url)


@pytest.fixture(scope="session")
def original_model():
    """The chat model's own files, fetched here because the clients are kept offline."""
    from huggingface_hub import snapshot_download

    wanted = ["config.json", "generation_config.json", "model.safetensors", "tokenizer*.json"]
    return snapshot_download(MODEL, allow_patterns=wanted)
