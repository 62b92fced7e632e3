"""A server finds a model's MTP head, plans its memory, drafts with it and counts the drafts."""

import asyncio

import pytest

from app.config.model import ModelSettings
from app.config.settings import PoolSettings
from app.core.devices import bytes_by_device
from app.core.loading import ModelFiles
from app.pool.hardware.devices import Devices
from app.pool.planning.placer import Placer
from tests.e2e.server import serve
from tests.fakes.assistant_models import write_assistant, write_gemma4
from tests.fakes.head_models import write_head_model

SIZES = {"devices": [], "cache_tokens": 512, "max_sequences": 4, "speculation": True}
SHAPE = {"layers": 16, "mixing": 0.01}


def in_the_file(model, _):
    return str(write_head_model(model, **SHAPE)), None


def beside_it(model, head):
    write_head_model(model, holds=["model"], **SHAPE)
    return str(model), str(write_head_model(head, holds=["head"], **SHAPE))


def assistant(model, head):
    write_gemma4(model, shared_layers=14, mixing=0.01)
    return str(model), str(write_assistant(head, mixing=0.01))


@pytest.mark.parametrize("write", [in_the_file, beside_it, assistant])
def test_a_head_drafts_by_default(tmp_path, write):
    model, head = write(tmp_path / "m-F32.gguf", tmp_path / "mtp-m-F32.gguf")
    placer = Placer(Devices(PoolSettings()), PoolSettings())
    settings = ModelSettings(source=model, **SIZES)
    planned = asyncio.run(placer.plan(ModelFiles(model, head=head), settings, held={}))
    with serve({"m": {"source": str(tmp_path), **SIZES}}) as server:
        body = {"prompt": "a", "max_tokens": 100, "temperature": 0, "ignore_eos": True}
        timings = server.http.post("/v1/completions", json=body).json()["timings"]
        accepted = server.metric("corral_drafter_accepted_tokens_total", drafter="mtp")
        assert 0 < accepted == timings["draft_n_accepted"]
        assert server.metric("corral_drafter_drafted_tokens_total") == timings["draft_n"]
        assert server.metric("corral_drafted_tokens_total") == timings["draft_n"]
        assert "shar" not in server.log
        used = server.metric("corral_model_memory_bytes")
    assert used == pytest.approx(bytes_by_device(planned.memory).total(), rel=0.05)
