"""Schemathesis against our own OpenAPI document: no 500, no worker death and no hang."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
from fastapi.openapi.utils import get_openapi

from app.api.routes import ROUTERS
from tests.api.batches.helpers import line, submit, upload
from tests.e2e.server import ROOT, serve
from tests.fakes.hub import mock_hub
from tests.fakes.tiny_models import write_tiny_model

pytestmark = pytest.mark.slow

VENV = Path(os.environ.get("SCHEMATHESIS_VENV", ROOT / ".venv-schemathesis")).absolute()
SECONDS = int(os.environ.get("SCHEMATHESIS_SECONDS", 300))
SEED = os.environ.get("SCHEMATHESIS_SEED", "1")
KINDS = {"chat": "plain", "embed": "bert", "rerank": "reranker"}
MOST_TOKENS = 600
PULLED = ["o/a", "o/b"]
# The bodies that manage models, and names that mean something to each.
MANAGED = {
    "ModelChoice": list(KINDS),
    "NamedModel": ["chat", "o/b"],
    "DeleteBody": ["o/a"],
    "PullBody": PULLED,
    "OllamaPullBody": [f"hf.co/{name}" for name in PULLED],
}


@pytest.fixture
def document(monkeypatch):
    """The OpenAPI document, with the routes that it usually hides."""
    routes = [route for router in ROUTERS for route in router.routes]
    for route in routes:
        monkeypatch.setattr(route, "include_in_schema", True)
    return get_openapi(title="Corral", version="0", routes=routes)


def with_real_names(document, response_id, spare_file, batch):
    """Left alone, nearly every generated request would stop at an unknown model or id."""
    for name, schema in document["components"]["schemas"].items():
        if name in MANAGED:
            schema["properties"]["model"] = {"anyOf": [{"enum": MANAGED[name]}, {"type": "string"}]}
            schema["examples"] = [{"model": model} for model in MANAGED[name]]
        elif name == "BatchBody":
            schema["examples"] = [
                {"input_file_id": batch.input_file_id, "endpoint": batch.endpoint}
            ]
        elif name == "KeyName":
            schema["examples"] = [{"name": "spare"}]
        elif name.endswith("Body") and "model" in schema.get("properties", {}):
            fitting = [model for model in KINDS if model in name.lower()]
            schema["properties"]["model"] = {"enum": fitting or ["chat"]}
    known = {
        "/v1/models/{name}": "chat",
        "/v1/responses/{response_id}": response_id,
        "/v1/files/{file_id}": spare_file,
        "/v1/files/{file_id}/content": batch.input_file_id,
        "/v1/batches/{batch_id}": batch.id,
        "/v1/batches/{batch_id}/cancel": batch.id,
        "/static/{name}": "main.js",
    }
    for path, value in known.items():
        name = path.partition("{")[2].partition("}")[0]
        parameter = {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for operation in document["paths"][path].values():
            queries = [each for each in operation.get("parameters", ()) if each["in"] != "path"]
            operation["parameters"] = [parameter | {"example": value}, *queries]
    return document


def unreached(document, log):
    """The routes that never did their work."""
    answers = set(re.findall(r'method=(\w+) path="?(\S+?)"? status=(\d+)', log))
    for path, item in document["paths"].items():
        pattern = re.sub(r"\{.*\}", ".+", path)
        for method in item:
            wanted = method.upper(), "200"
            if not any((m, s) == wanted and re.fullmatch(pattern, p) for m, p, s in answers):
                yield f"{method} {path}"


def with_sound_prompts(document):
    """Most generated conversations are refused, which would shield the engine from the rest."""
    conversation = [{"role": "user", "content": "Hello"}]
    prompts = {
        "/v1/completions": ("prompt", "Hello"),
        "/v1/chat/completions": ("messages", conversation),
        "/v1/messages": ("messages", conversation),
        "/v1/responses": ("input", "Hello"),
        "/api/chat": ("messages", conversation),
        "/api/generate": ("prompt", "Hello"),
        "/completion": ("prompt", "Hello"),
        "/infill": ("input_prefix", "Hello"),
    }
    document["paths"] = {path: document["paths"][path] for path in prompts}
    for path, (field, prompt) in prompts.items():
        body = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]
        schema = document["components"]["schemas"][body["schema"]["$ref"].rpartition("/")[2]]
        schema["properties"][field] = {"enum": [prompt]}
        schema["required"] = sorted({field, *schema.get("required", ())})
    # With a context shift, a reply is as long as it is asked to be.
    for schema in document["components"]["schemas"].values():
        for field in schema.get("properties", ()):
            if re.fullmatch(r"(max|min)_(\w+_)?tokens|(n|num)_predict", field):
                schema["properties"][field] = {"type": "integer", "maximum": MOST_TOKENS}
    return document


@pytest.mark.parametrize("aim", ["every route", "the engine"])
def test_generated_requests_break_nothing(tmp_path, document, aim):
    models = {
        name: {
            "source": write_tiny_model(tmp_path / f"{name}.gguf", kind, context=512, infill=True),
            "preload": True,
            # It ends a reply that sets no limit and shifts its context.
            "defaults": {"max_tokens": MOST_TOKENS},
            "speculation": True,
            "native_token_ids": True,
        }
        for name, kind in KINDS.items()
    }
    # Generated pulls must not reach the real Hub, or the real cache.
    with (
        mock_hub() as remote,
        serve(
            models,
            limits={"choices": 4},
            hub={"endpoint": remote.url, "cache_dir": tmp_path / "cache"},
            server={"log_level": "debug", "admin_key": "root"},
            key="root",
            env={"HF_HUB_OFFLINE": "0"},
        ) as server,
    ):
        for name in PULLED:
            remote.publish(name, {"m-F16.gguf": (tmp_path / "chat.gguf").read_bytes()})
            server.http.post("/admin/models/pull", json={"model": name}).raise_for_status()
        server.http.post("/admin/keys", json={"name": "spare"}).raise_for_status()
        stored = server.http.post("/v1/responses", json={"input": "Hi", "max_output_tokens": 1})
        batch = submit(server, [line(n, max_tokens=1) for n in range(1000)])
        server.openai.batches.cancel(batch.id)
        spare_file = upload(server, b"x").id
        document = with_real_names(document, stored.json()["id"], spare_file, batch)
        start = len(server.log)
        if aim == "the engine":
            document = with_sound_prompts(document)
        (tmp_path / "openapi.json").write_text(json.dumps(document))
        options = {
            "--url": server.url,
            "--header": "Authorization: Bearer root",
            "--checks": "not_a_server_error,response_schema_conformance",
            "--mode": "positive" if aim == "the engine" else "all",
            "--seed": SEED,
            "--request-timeout": 60,
            "--max-redirects": 0,
            "--suppress-health-check": "all",
            "--generation-database": "none",
        }
        arguments = [f"{name}={value}" for name, value in options.items()]
        command = [VENV / "bin/schemathesis", "run", "openapi.json", "--no-shrink", *arguments]
        runs = [[f"--max-time={SECONDS}"]]
        if aim == "every route":
            # It learns the ids of files, and would delete the batch's input before using it.
            runs.insert(0, ["--max-time=10", "--include-path=/v1/batches"])
        codes = [subprocess.call([*command, *r], cwd=tmp_path, timeout=SECONDS + 600) for r in runs]
        (tmp_path / "server.log").write_text(server.log)
        assert not any(codes)
        assert not list(unreached(document, server.log[start:]))
        assert "Traceback" not in server.log
        # A stream that fails has already sent its 200, so only the log shows it.
        assert "error=worker_failed" not in server.log
        assert server.metric("corral_worker_crashes_total") == 0
        server.wait_until(lambda: server.metric("corral_requests_running") == 0)
        for name in ["chat"] if aim == "the engine" else KINDS:
            assert server.metric("corral_prompt_tokens_total", model=name) > 0
