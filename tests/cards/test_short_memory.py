"""A server whose memory runs short, on stand-in CUDA cards and under a limit on address space."""

import base64
import io
import resource

import gguf
import psutil
import pytest
from PIL import Image

from tests.cards.projectors import write_encoder
from tests.e2e.server import serve
from tests.fakes.cuda import FakeCuda
from tests.fakes.nvml import FakeNvml
from tests.fakes.tiny_models import write_tiny_model

MIB, GIB = 2**20, 2**30
PHOTO, THUMBNAIL = (4032, 3024), (320, 240)


@pytest.fixture
def cuda(tmp_path):
    return FakeCuda(tmp_path / "cuda")


@pytest.fixture
def text(tmp_path):
    return {"source": write_tiny_model(tmp_path / "text.gguf"), "context": 2048}


def vision(folder, text, **changes):
    """llama.cpp reserves for 256 tokens of image, and makes 1,064 of a photo."""
    sizes = {"layers": 0, "width": 16, "heads": 1, "output": 64} | changes
    path = write_encoder(folder / "mmproj.gguf", "Gemma 4", **sizes)
    # Zeros would look like an unfinished download.
    for tensor in gguf.GGUFReader(path, "r+").tensors:
        tensor.data[:] = 0.01
    return text | {"projector": path}


def ask(server, model, size=None):
    content = [{"type": "text", "text": "What is this?"}]
    if size:
        Image.new("RGB", size, "red").save(file := io.BytesIO(), "JPEG")
        url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
        content.append({"type": "image_url", "image_url": {"url": url}})
    body = {"model": model, "messages": [{"role": "user", "content": content}], "max_tokens": 1}
    return server.http.post("/v1/chat/completions", json=body)


def workers(server):
    children = psutil.Process(server.process.pid).children()
    return [child for child in children if "app.worker" in child.cmdline()]


def free_bytes(server, card):
    listed = server.http.get("/admin/devices").json()["data"]
    return {each["name"]: each["free_bytes"] for each in listed}[f"CUDA{card}"]


@pytest.mark.slow
def test_a_photo_needs_no_memory_that_the_load_did_not_take(tmp_path, cuda, text):
    cuda.write_card()
    with serve({"eyes": vision(tmp_path, text)}, env=cuda.env) as server:
        assert ask(server, "eyes").is_success
        cuda.write_card(free=0)
        replies = [ask(server, "eyes", size) for size in (PHOTO, PHOTO, (4000, 1000), (999, 3000))]
        assert [reply.status_code for reply in replies] == [200] * 4, [r.text for r in replies]
        assert replies[0].json()["usage"]["prompt_tokens"] > 1000


def test_an_image_that_finds_no_memory_fails_alone(tmp_path, text):
    eyes = vision(tmp_path, text, layers=1, feed_forward=8192)
    with serve({"eyes": eyes, "other": text}) as server:
        assert ask(server, "eyes", THUMBNAIL).is_success
        (worker,) = workers(server)
        limits = worker.rlimit(resource.RLIMIT_AS)
        worker.rlimit(resource.RLIMIT_AS, (worker.memory_info().vms + 300 * MIB, limits[1]))
        for reply in [ask(server, "eyes", PHOTO) for _ in range(2)]:
            assert reply.status_code == 500
            message = reply.json()["error"]["message"]
            assert "CPU has too little memory" in message and "`image_max_tokens`" in message
        assert ask(server, "eyes", (240, 320)).is_success
        assert ask(server, "eyes").is_success and ask(server, "other").is_success
        worker.rlimit(resource.RLIMIT_AS, limits)
        assert ask(server, "eyes", PHOTO).is_success
        assert worker in workers(server)


@pytest.mark.parametrize("full", [0, 1])
def test_a_full_card_is_listed_as_full_and_the_other_serves(cuda, text, full):
    cuda.write_card(full, free=0)
    cuda.write_card(other := 1 - full)
    with serve({"m": text}, env=cuda.env) as server:
        assert ask(server, "m").is_success
        assert server.model("m")["devices"] == [f"CUDA{other}"]
        assert cuda.opened_by(workers(server)[0].pid) == [other]
        assert free_bytes(server, full) == 0
        cuda.write_card(full, free=GIB)
        # A listing does without a reading that is late.
        server.wait_until(lambda: free_bytes(server, full) == GIB, "the freed memory")


@pytest.mark.slow
def test_cards_keep_their_names_under_the_users_own_choice(cuda, text):
    for index in range(4):
        cuda.write_card(index, free=0 if index == 3 else None)
    model = text | {"devices": ["CUDA2", "CUDA1"], "tensor_split": [1, 1]}
    with serve({"m": model}, env=cuda.env | {"CUDA_VISIBLE_DEVICES": "3,2,0,1"}) as server:
        assert ask(server, "m").is_success
        assert {use["device"] for use in server.model("m")["memory"]} == {"CPU", "CUDA1", "CUDA2"}
        assert cuda.opened_by(workers(server)[0].pid) == [0, 2]


@pytest.mark.slow
def test_a_load_that_finds_no_room_for_its_largest_image_moves_the_projector(tmp_path, cuda, text):
    # The driver's reading shows an empty card, but an allocation finds less than was planned.
    nvml = FakeNvml(tmp_path / "nvml")
    nvml.write_gpu(total=8 * GIB, used=0)
    cuda.write_card(free=40 * MIB)
    eyes = vision(tmp_path, text) | {"cache_tokens": 2048}
    with serve({"eyes": eyes}, env=cuda.env | nvml.env) as server:
        assert ask(server, "eyes", PHOTO).is_success
        assert "CUDA0 has too little memory to encode an image" in server.log
        status = server.model("eyes")
        assert status["gpu_layers"] == status["layers"]
        assert "The projector does not fit on the GPU" in status["warnings"][0]
