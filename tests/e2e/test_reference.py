"""Models that Corral converted, served by Corral, against PyTorch on the original weights."""

import base64
import io

import numpy as np
import pytest
from PIL import Image, ImageDraw

from tests import real_models
from tests.e2e.server import serve
from tests.fakes.checkpoints import LLAMA3_ROPE, write_bert, write_llama
from tests.fakes.rpc import RpcServer
from tests.real_models import REFERENCE

CHATS = REFERENCE["chat"]["chats"]


def post(server, path, **body):
    return server.http.post(path, json=body).raise_for_status().json()


def embed(server, model, texts):
    reply = server.openai.embeddings.create(model=model, input=texts, encoding_format="float")
    return [item.embedding for item in reply.data]


def prompt_logprobs(server, model, text):
    # Not through the SDK, whose strict types do not allow the first token's null.
    body = {"model": model, "prompt": text, "echo": True, "logprobs": 0, "max_tokens": 0}
    first, *rest = post(server, "/v1/completions", **body)["choices"][0]["logprobs"][
        "token_logprobs"
    ]
    assert first is None
    return np.array(rest)


def greedy_text(server, chat):
    reply = server.openai.chat.completions.create(
        model="chat", messages=chat["messages"], temperature=0, max_tokens=12
    )
    assert reply.usage.prompt_tokens == len(chat["prompt_ids"])
    return reply.choices[0].message.content


def test_prompt_ids(real_server):
    for chat in CHATS:
        tokenized = post(real_server, "/tokenize", model="chat", messages=chat["messages"])
        assert tokenized["tokens"] == chat["prompt_ids"]


def test_greedy_text_at_f16():
    with serve({"chat": real_models.chat_model("F16").model}) as server:
        assert [greedy_text(server, chat) for chat in CHATS] == [c["greedy_12"] for c in CHATS]


@pytest.mark.parametrize("chat", CHATS, ids=["capital", "colours"])
def test_greedy_text_at_q8_0_is_equal_but_for_near_ties(real_server, chat):
    # After "Three colours are" the best two tokens are 0.02 apart, and at Q8_0 the batch's shape
    # moves them by more than that. So each reference token is scored after its true prefix.
    reply = post(real_server, "/tokenize", model="chat", prompt=chat["greedy_12"])["tokens"]
    body = {"prompt": chat["prompt_ids"] + reply, "echo": True, "logprobs": 1, "max_tokens": 0}
    scores = post(real_server, "/v1/completions", model="chat", **body)["choices"][0]["logprobs"]
    rows = list(zip(scores["token_logprobs"], scores["top_logprobs"], strict=True))[-len(reply) :]
    behind = sorted(max(top.values()) - logprob for logprob, top in rows)
    assert behind[-2] == 0
    assert behind[-1] < 0.3


@pytest.mark.parametrize("case", REFERENCE["chat"]["scored"], ids=["prose", "code", "accents"])
def test_log_probabilities(real_server, case):
    assert (
        post(real_server, "/tokenize", model="chat", prompt=case["text"])["tokens"] == case["ids"]
    )
    # The second reading finds the text in the prefix cache.
    for _ in range(2):
        logprobs = prompt_logprobs(real_server, "chat", case["text"])
        assert np.abs(logprobs - case["logprobs_after_first"]).mean() < 0.15


def test_embeddings(real_server):
    cases = REFERENCE["embedding"]["cases"]
    vectors = embed(real_server, "embed", [case["text"] for case in cases])
    for vector, case in zip(vectors, cases, strict=True):
        assert np.linalg.norm(vector) == pytest.approx(1, abs=1e-4)
        assert np.dot(vector, case["vector"]) >= 0.995


def test_rerank_logits(real_server):
    case = REFERENCE["rerank"]
    results = post(
        real_server, "/v1/rerank", model="rerank", query=case["query"], documents=case["documents"]
    )["results"]
    assert [result["index"] for result in results] == [0, 2, 1]
    for result in results:
        assert result["logit"] == pytest.approx(case["logits"][result["index"]], abs=0.1)
        assert result["relevance_score"] == pytest.approx(1 / (1 + np.exp(-result["logit"])))


@pytest.mark.slow
@pytest.mark.parametrize("colour", ["red", "blue"])
def test_smolvlm_names_the_colour_of_a_drawing(vision_server, colour):
    image = Image.new("RGB", (512, 128), "white")
    ImageDraw.Draw(image).ellipse((200, 8, 312, 120), fill=colour)
    image.save(png := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    content = [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": "What colour is the circle?"},
    ]
    reply = vision_server.openai.chat.completions.create(
        model="vision",
        messages=[{"role": "user", "content": content}],
        temperature=0,
        max_tokens=12,
    )
    assert colour in reply.choices[0].message.content.lower()


@pytest.fixture(scope="module")
def vision_server():
    # Fetched first, so that the server has only to find the cached projector by itself.
    real_models.vision_model()
    with serve({"vision": real_models.VISION_SOURCE}) as server:
        yield server


@pytest.fixture(scope="module")
def variants_server(tmp_path_factory):
    """Variants that no small trained model has, converted by the server on first use."""
    folder = tmp_path_factory.mktemp("variants")
    models = {
        "plain": f"{write_llama(folder / 'plain', shards=2)}:F32",
        "llama3": f"{write_llama(folder / 'llama3', rope_scaling=LLAMA3_ROPE, dtype='BF16')}:F32",
        "cased": write_bert(folder / "cased"),
    }
    with serve(models, hub={"cache_dir": folder / "cache"}) as server:
        yield server


# This and the next test hold what transformers 5.27 computes from the same folders.
@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("plain", [-8.579, -7.231, -8.918, -5.339, -7.199, -6.404]),
        ("llama3", [-9.71, -7.682, -8.5, -5.839, -7.917, -6.355]),
    ],
)
def test_rope_variants(variants_server, model, expected):
    logprobs = prompt_logprobs(variants_server, model, "the other sheep wandered over the hill")
    assert logprobs[-len(expected) :] == pytest.approx(expected, abs=0.03)


def test_cased_wordpiece_with_cls_pooling(variants_server):
    text = "Café Au lait"
    tokens = post(variants_server, "/tokenize", model="cased", prompt=text)["tokens"]
    assert tokens == [2, 33, 58, 63, 110, 31, 78, 16, 58, 66, 77, 3]
    [vector] = embed(variants_server, "cased", [text])
    assert vector[:6] == pytest.approx([0.1016, 0.0734, -0.037, -0.0014, 0.051, 0.0117], abs=0.002)


@pytest.mark.slow
def test_a_projector_on_a_gpu_passes_its_warm_up():
    model = {"source": real_models.VISION_SOURCE, "devices": ["RPC0"], "batch_size": 64}
    with RpcServer() as rpc, serve({"eye": model}, pool={"rpc_servers": [rpc.address]}) as server:
        loaded = server.http.post("/admin/models/load", json={"model": "eye"}).raise_for_status()
        assert loaded.json()["devices"] == ["RPC0"] and not loaded.json()["warnings"]


def test_a_prediction_is_counted_in_the_models_own_tokens(real_server):
    def ask(**fields):
        messages = [{"role": "user", "content": "List the first ten elements, one on each line."}]
        return real_server.openai.chat.completions.create(
            model="chat", messages=messages, temperature=0, max_tokens=40, **fields
        )

    lines = ask().choices[0].message.content.splitlines(keepends=True)
    parts = [{"type": "text", "text": text} for text in (*lines, "\nThis line is never written.")]
    reply = ask(prediction={"type": "content", "content": parts})
    details = reply.usage.completion_tokens_details
    assert details.accepted_prediction_tokens > 30
    assert 4 <= details.rejected_prediction_tokens < 15
