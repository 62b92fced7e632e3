"""Schemathesis against our own OpenAPI document: no 500, no worker death and no hang."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.e2e.server import ROOT, serve
from tests.fakes.tiny_models import write_tiny_model

pytestmark = pytest.mark.slow

VENV = Path(os.environ.get("SCHEMATHESIS_VENV", ROOT / ".venv-schemathesis")).absolute()
SECONDS = int(os.environ.get("SCHEMATHESIS_SECONDS", 300))
SEED = os.environ.get("SCHEMATHESIS_SEED", "1")
KINDS = {"chat": "plain", "embed": "bert", "rerank": "reranker"}


def with_real_model_names(document):
    """Left alone, nearly every generated request would stop at an unknown model."""
    for name, schema in document["components"]["schemas"].items():
        if name.endswith("Body") and "model" in schema.get("properties", {}):
            fitting = [model for model in KINDS if model in name.lower()]
            schema["properties"]["model"] = {"enum": fitting or ["chat"]}
    return document


def with_sound_prompts(document):
    """Most generated conversations are refused, which would shield the engine from the rest."""
    conversation = [{"role": "user", "content": "Hello"}]
    prompts = {
        "/v1/completions": ("prompt", "Hello"),
        "/v1/chat/completions": ("messages", conversation),
        "/v1/messages": ("messages", conversation),
        "/v1/responses": ("input", "Hello"),
    }
    document["paths"] = {path: document["paths"][path] for path in prompts}
    for path, (field, prompt) in prompts.items():
        body = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]
        schema = document["components"]["schemas"][body["schema"]["$ref"].rpartition("/")[2]]
        schema["properties"][field] = {"enum": [prompt]}
        schema["required"] = sorted({field, *schema.get("required", ())})
    return document


@pytest.mark.parametrize("aim", ["every route", "the engine"])
def test_generated_requests_break_nothing(tmp_path, aim):
    models = {
        name: {
            # A short context ends the replies that set no limit.
            "source": write_tiny_model(tmp_path / f"{name}.gguf", kind, context=512, infill=True),
            "preload": True,
            "speculation": True,
            "native_token_ids": True,
        }
        for name, kind in KINDS.items()
    }
    # Generated pulls must not reach the real Hub, or the real cache.
    hub = {"offline": True, "cache_dir": tmp_path / "cache"}
    with serve(models, limits={"choices": 4}, hub=hub) as server:
        document = with_real_model_names(server.http.get("/openapi.json").json())
        if aim == "the engine":
            document = with_sound_prompts(document)
        (tmp_path / "openapi.json").write_text(json.dumps(document))
        options = {
            "--url": server.url,
            "--checks": "not_a_server_error,response_schema_conformance",
            "--mode": "positive" if aim == "the engine" else "all",
            "--max-time": SECONDS,
            "--seed": SEED,
            "--request-timeout": 60,
            "--max-redirects": 0,
            "--suppress-health-check": "all",
            "--generation-database": "none",
        }
        arguments = [f"{name}={value}" for name, value in options.items()]
        run = subprocess.run(
            [VENV / "bin/schemathesis", "run", "openapi.json", "--no-shrink", *arguments],
            cwd=tmp_path,
            timeout=SECONDS + 600,
        )
        (tmp_path / "server.log").write_text(server.log)
        assert run.returncode == 0
        assert "Traceback" not in server.log
        # A stream that fails has already sent its 200, so only the log shows it.
        assert "error=worker_failed" not in server.log
        assert server.metric("corral_worker_crashes_total") == 0
        server.wait_until(lambda: server.metric("corral_requests_running") == 0)
        for name in ["chat"] if aim == "the engine" else KINDS:
            assert server.metric("corral_prompt_tokens_total", model=name) > 0
