"""A projector's plan, against what mtmd allocates when it really encodes."""

import subprocess
import sys

import msgspec
import pytest

from app.core.devices import bytes_by_device
from app.core.errors import ModelLoadError
from app.core.loading import LoadOptions, ModelFiles
from app.core.probing import Project
from app.llama import dry_run, library, private
from app.llama.projector_size import projector_memory
from tests.cards.projectors import ENCODERS, write_encoder
from tests.e2e.server import ROOT, clean_environment
from tests.fakes.cuda import FakeCuda
from tests.fakes.tiny_models import write_projector, write_tiny_model

SMALL = {"layers": 2, "width": 64, "feed_forward": 256, "heads": 1, "output": 64}


@pytest.fixture(autouse=True)
def started():
    library.start()


def compute(path, **options):
    uses = projector_memory(str(path), LoadOptions(devices=("CUDA0",), **options))
    return sum(use.bytes for use in uses if (use.device, use.kind) == ("CUDA0", "compute"))


# It stops each encode at the first node, by when the buffer has been allocated.
ENCODE = """
import sys, msgspec, llama_cpp
from app.core.probing import Project
from app.core.prompt import Image
from app.llama import library, vision
from app.llama.loaded_model import LoadedModel

def stopping(options, usual=vision.projector_params):
    params = usual(options)
    params.cb_eval = stop
    return params

def used():
    return library.gpu_readings(["CUDA0"])[0].used - before

job = msgspec.json.decode(sys.argv[1], type=Project)
library.start()
stop = llama_cpp.ggml_backend_sched_eval_callback(lambda _tensor, is_asking, _: is_asking)
vision.projector_params = stopping
model = LoadedModel(job.files.model, job.options)
before = library.gpu_readings(["CUDA0"])[0].used
projector = vision.Projector(job.files.projector, model)
projector.encode_largest()
print(used())
for width, height in [(4032, 3024), (1170, 2532), (4096, 700)]:
    for part in projector.lay_out(Image(width, height, bytes(3 * width * height), str(width))):
        if isinstance(part, vision.ImagePart):
            part.encode()
print(used())
"""


@pytest.mark.slow
@pytest.mark.parametrize("limit", [None, 1000])
@pytest.mark.parametrize("name", ENCODERS)
def test_the_plan_and_the_warm_up_cover_the_largest_image(tmp_path, name, limit):
    cuda = FakeCuda(tmp_path / "cuda")
    cuda.write_card()
    path = write_encoder(tmp_path / "mmproj.gguf", name, layers=9, output=64)
    options = LoadOptions(
        devices=("CUDA0",), image_max_tokens=limit, batch_size=2048, micro_batch_size=2048
    )
    job = Project(ModelFiles(str(write_tiny_model(tmp_path / "model.gguf")), path), options)
    command = [sys.executable, "-c", ENCODE, msgspec.json.encode(job)]
    output = subprocess.check_output(command, cwd=ROOT, env=clean_environment(cuda.env))
    warmed, served = map(int, output.split())
    planned = bytes_by_device(projector_memory(path, options))["CUDA0"]
    assert served == warmed
    assert planned == pytest.approx(warmed, abs=0.05 * compute(path, image_max_tokens=limit))


# Another program leaves room for the weights, then for mtmd's own reservation too, then for all.
RETRY = """
import os, pathlib, sys, msgspec
from app.core.errors import WorkerError
from app.core.probing import Project
from app.llama import library, vision
from app.llama.loaded_model import LoadedModel

job = msgspec.json.decode(sys.argv[1], type=Project)
library.start()
projector = vision.Projector(job.files.projector, LoadedModel(job.files.model, job.options))
used = library.gpu_readings(["CUDA0"])[0].used
for room in (used - 2**20, used - 2**20, used, used, 2**30):
    pathlib.Path(os.environ["FAKE_CUDA"], "0").write_text(f"{room} 0")
    try:
        print(len(projector.encode_largest()))
    except WorkerError as error:
        print(error)
"""


@pytest.mark.slow
def test_a_projector_outlives_failed_encodes_and_failed_reservations(tmp_path):
    cuda = FakeCuda(tmp_path / "cuda")
    cuda.write_card()
    path = write_encoder(tmp_path / "mmproj.gguf", "Gemma 4", **SMALL | {"layers": 0})
    files = ModelFiles(str(write_tiny_model(tmp_path / "model.gguf")), path)
    job = Project(files, LoadOptions(devices=("CUDA0",)))
    command = [sys.executable, "-c", RETRY, msgspec.json.encode(job)]
    output = subprocess.check_output(command, cwd=ROOT, env=clean_environment(cuda.env), text=True)
    *failures, cells = output.splitlines()
    assert len(failures) == 4 and int(cells) > 1100
    assert all(line.startswith("CUDA0 has too little memory to encode") for line in failures)


def test_the_plan_follows_the_limit_past_what_mtmd_reserves_for(tmp_path):
    path = write_encoder(tmp_path / "mmproj.gguf", "Gemma 4", **SMALL)
    reserved = compute(path, image_max_tokens=256)
    assert compute(path, image_max_tokens=512) == pytest.approx(2 * reserved, rel=0.02)
    assert compute(path) == pytest.approx(1120 / 256 * reserved, rel=0.02)


def test_an_audio_encoders_buffer_hides_nothing(tmp_path):
    alone = write_encoder(tmp_path / "alone.gguf", "Gemma 4", **SMALL)
    both = write_encoder(tmp_path / "both.gguf", "Gemma 4", audio_width=1024, **SMALL)
    assert compute(both, image_max_tokens=256) > compute(alone, image_max_tokens=256)
    assert compute(both) == compute(alone)


def test_a_window_mask_is_charged_to_the_host_that_fills_it(tmp_path):
    path = write_encoder(tmp_path / "mmproj.gguf", "Qwen2.5-VL", **SMALL)
    mask = (4 * 4096) ** 2
    uses = projector_memory(path, LoadOptions(devices=("CUDA0",)))
    assert bytes_by_device(uses)["CPU"] == pytest.approx(mask * (4 + 2 + 2), rel=0.02)


def test_a_buffer_that_mtmd_could_not_allocate_is_a_failure_and_is_not_kept(tmp_path, monkeypatch):
    path, usage = write_projector(tmp_path / "mmproj.gguf"), private.projector_usage

    def without_buffer(path, params):
        params.warmup = False
        return usage(path, params)

    with monkeypatch.context() as patch:
        patch.setattr(private, "projector_usage", without_buffer)
        with pytest.raises(ModelLoadError, match="cannot be measured"):
            compute(path)
    assert compute(path) > 0


def test_a_limit_that_the_projector_cannot_keep_is_refused_by_name(tmp_path):
    with pytest.raises(ModelLoadError, match=r"`image_max_tokens` cannot be 99 .* its own size"):
        compute(write_projector(tmp_path / "fixed.gguf"), image_max_tokens=99)
    gemma = write_encoder(tmp_path / "gemma.gguf", "Gemma 4", **SMALL)
    with pytest.raises(ModelLoadError, match=r"`image_max_tokens` cannot be 9 .* is less than"):
        compute(gemma, image_max_tokens=9)


def test_a_projectors_own_limits_are_read(tmp_path):
    model = str(write_tiny_model(tmp_path / "model.gguf"))
    paths = [
        write_projector(tmp_path / "fixed.gguf"),
        write_encoder(tmp_path / "gemma.gguf", "Gemma 4", **SMALL),
        write_encoder(tmp_path / "qwen.gguf", "Qwen3-VL", max_pixels=2**24, **SMALL),
    ]
    traits = [dry_run.inspect(ModelFiles(model, str(path))) for path in paths]
    limits = [(each.image_tokens, each.image_max_tokens) for each in traits]
    assert limits == [(0, 0), (1120, 1120), (0, 16384)]
