"""When the plan takes a model's MTP head, and what it never gives up for one."""

from functools import partial

import pytest

from app.config.model import ModelSettings
from app.config.settings import PoolSettings
from app.core.devices import HOST
from app.core.errors import ModelLoadError, SourceError
from app.core.loading import ModelFiles
from app.pool.hardware.devices import Devices
from app.pool.planning.placer import Placer
from app.pool.sources import fetch_sources
from tests.cards.machine import machine
from tests.cards.shapes import write_shape
from tests.fakes.assistant_models import write_assistant, write_gemma4
from tests.fakes.head_models import write_head_model
from tests.fakes.rpc import RpcServer
from tests.fakes.tiny_models import write_tiny_model


@pytest.fixture(autouse=True)
def no_real_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def files(tmp_path):
    return ModelFiles(str(write_head_model(tmp_path / "m.gguf")))


async def plan(files, budget=None, shrink=False, **chosen):
    settings = PoolSettings(memory_budget={HOST: budget} if budget else {})
    model = ModelSettings(source="model", cache_tokens=512, max_sequences=4, **chosen)
    return await Placer(Devices(settings), settings).plan(files, model, held={}, shrink=shrink)


async def test_a_head_takes_only_spare_room(files):
    plain, whole = await plan(files, speculation=False), await plan(files)
    assert (plain.options.head, plain.options.state_snapshots) == (None, 0)
    assert (whole.options.head, whole.options.state_snapshots) == ("model_file", 3)
    fewer = await plan(files, whole.footprint()[HOST] - 1)
    assert (fewer.options.head, fewer.options.state_snapshots) == ("model_file", 2)
    tight = await plan(files, plain.footprint()[HOST])
    assert (tight.options, tight.degraded, tight.warnings) == (plain.options, False, ())
    assert "left out" in tight.reasons["drafts"]


async def test_after_a_failed_load_the_head_goes_before_anything_else(files):
    retry = await plan(files, shrink=True)
    assert retry.options == (await plan(files, speculation=False)).options


async def test_a_file_that_only_declares_a_head_is_served_without_one(tmp_path):
    placement = await plan(ModelFiles(str(write_head_model(tmp_path / "m.gguf", holds=["model"]))))
    assert (placement.options.head, placement.warnings) == (None, ())


@pytest.mark.parametrize(
    ("write", "problem"),
    [
        (lambda path: write_head_model(path, width=32), "width is 32, and the model's is 64"),
        (lambda path: write_head_model(path, vocab_size=300), "vocabulary size is 300"),
        (lambda path: write_head_model(path, "glm4moe"), "architecture is glm4moe"),
        (lambda path: write_head_model(path, holds=["model"]), "holds no head"),
        (write_assistant, "architecture is gemma4, and the model's is qwen35"),
        (write_tiny_model, "cannot run a head of the architecture llama"),
        (lambda path: path.write_text("nonsense"), "not a GGUF"),
    ],
)
async def test_a_head_that_does_not_match_gives_a_warning(tmp_path, write, problem):
    model, head = write_head_model(tmp_path / "m.gguf", holds=["model"]), tmp_path / "mtp-m.gguf"
    write(head)
    placement = await plan(ModelFiles(str(model), head=str(head)))
    (warning,) = placement.warnings
    assert all(part in warning for part in (str(model), str(head), problem))
    assert (placement.options.head, placement.degraded) == (None, False)


@pytest.mark.parametrize(("is_named", "head"), [(True, "side_file"), (False, "model_file")])
async def test_only_a_named_head_replaces_the_models_own(tmp_path, files, is_named, head):
    path = str(write_head_model(tmp_path / "mtp-m.gguf", holds=["head"]))
    named = {"draft_source": path} if is_named else {}
    assert (await plan(ModelFiles(files.model, head=path), **named)).options.head == head


@pytest.mark.parametrize("write", [partial(write_head_model, holds=["head"]), write_assistant])
async def test_a_head_under_another_name_is_not_served(tmp_path, write):
    with pytest.raises(ModelLoadError, match="is an MTP head, not a model"):
        await plan(ModelFiles(str(write(tmp_path / "m.gguf"))))


async def test_an_assistant_for_another_cache_gives_a_warning(tmp_path):
    model, head = write_gemma4(tmp_path / "m.gguf"), tmp_path / "mtp-m.gguf"
    placement = await plan(ModelFiles(str(model), head=str(write_assistant(head, full_head=32))))
    assert not placement.options.head and "key_length is 32" in placement.warnings[0]


def test_drafters_are_told_from_models_by_name():
    def sources(source, draft=None):
        return fetch_sources(ModelSettings(source=source, draft_source=draft), ModelFiles)

    named = sources("/m.gguf", "/other/mtp-m.gguf")
    assert (named.files.head, named.draft) == ("/other/mtp-m.gguf", None)
    for kind in ("mtp", "eagle3", "dflash", "dspark"):
        with pytest.raises(SourceError, match="only drafts for another model"):
            sources(f"/{kind}-m.gguf")
    with pytest.raises(SourceError, match=r"`draft_source`.*EAGLE-3"):
        sources("/m.gguf", "/eagle3-m.gguf")


@pytest.mark.parametrize(("card", "has_head"), [(6, False), (8, True)])
async def test_a_real_shape_loses_no_layer_to_its_head(tmp_path, card, has_head):
    files = write_shape(tmp_path, "Qwen3.5 9B (hybrid)", mtp=True)
    with machine([card]) as placer:
        without, placement = [
            await placer.plan(files, ModelSettings(source="model", speculation=each), held={})
            for each in (False, True)
        ]
    assert bool(placement.options.head) == has_head
    assert (placement.gpu_layers, placement.degraded) == (without.gpu_layers, without.degraded)


async def test_a_head_that_is_asked_for_takes_the_room_of_experts(tmp_path):
    files = ModelFiles(str(write_head_model(tmp_path / "m.gguf", "qwen35moe", layers=8)))
    sizes = {"cache_tokens": 512, "batch_size": 64, "max_sequences": 4}
    with RpcServer() as server:

        async def place(budget, **chosen):
            settings = PoolSettings(rpc_servers=[server.address], memory_budget={"RPC0": budget})
            model = ModelSettings(source="model", **sizes, **chosen)
            return await Placer(Devices(settings), settings).plan(files, model, held={})

        budget = (await place(2**30, mtp_head=False)).footprint()["RPC0"] - 2**17
        plain, drafting = await place(budget), await place(budget, mtp_head=True)
    assert not plain.options.head and "`mtp_head = true`" in plain.reasons["drafts"]
    assert (drafting.options.head, drafting.options.state_snapshots) == ("model_file", 3)
    assert 0 < plain.options.cpu_moe_layers < drafting.options.cpu_moe_layers
    assert drafting.gpu_layers == plain.gpu_layers and drafting.footprint()["RPC0"] <= budget


@pytest.mark.parametrize(
    ("holds", "chosen", "message"),
    [
        (["model"], {}, "the model has no MTP head"),
        (["model", "head"], {"speculation": False}, "contradicts `speculation"),
    ],
)
async def test_a_head_that_cannot_be_had_is_refused(tmp_path, holds, chosen, message):
    files = ModelFiles(str(write_head_model(tmp_path / "m.gguf", holds=holds)))
    with pytest.raises(ModelLoadError, match=message):
        await plan(files, mtp_head=True, **chosen)
