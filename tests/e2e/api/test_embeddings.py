import math

import pytest

from tests.api.wire import post, refusal

EMBEDDINGS = "/v1/embeddings"


def vectors(server, **body):
    return [item["embedding"] for item in post(server, EMBEDDINGS, **body)["data"]]


@pytest.mark.parametrize("dimensions", [None, 16])
def test_a_batch_gives_each_input_its_own_unit_vector(tiny_server, dimensions):
    # Enough to be normalised and encoded in a thread.
    texts = ["pear", "two words", *(f"plum {number}" for number in range(300))]
    batch = vectors(tiny_server, model="embed", input=texts, dimensions=dimensions)
    assert {len(vector) for vector in batch} == {dimensions or 64}
    assert [math.hypot(*vector) for vector in batch] == pytest.approx([1] * len(texts))
    [alone] = vectors(tiny_server, model="embed", input="two words", dimensions=dimensions)
    assert batch[1] == pytest.approx(alone, abs=0.005)
    assert batch[0] != pytest.approx(alone, abs=0.005)


def test_long_input_is_embedded_whole_or_refused_or_cut_on_request(tiny_server):
    reply = post(tiny_server, EMBEDDINGS, model="embed", input="a " * 900)
    assert reply["usage"]["prompt_tokens"] == 902
    too_long = {"model": "embed", "input": "a " * 20000}
    assert refusal(tiny_server, EMBEDDINGS, **too_long)["code"] == "context_length_exceeded"
    assert (
        post(tiny_server, EMBEDDINGS, **too_long, truncate=True)["usage"]["prompt_tokens"] == 2048
    )


def test_native_ids_embed_like_their_text(odd_server):
    ids = post(odd_server, "/tokenize", model="native", prompt="pear")["tokens"]
    from_ids, _ = vectors(odd_server, model="native", input=[ids, [8, 9]])
    assert from_ids == pytest.approx(
        vectors(odd_server, model="native", input="pear")[0], abs=0.005
    )
    for wrong in ([[8, 99999]], [[]]):
        assert refusal(odd_server, EMBEDDINGS, model="native", input=wrong)["param"] == "input"


def test_a_model_with_no_pooling_still_gives_one_flat_vector(odd_server):
    [vector] = vectors(odd_server, model="unpooled", input="two words")
    assert math.hypot(*vector) == pytest.approx(1)


def test_an_empty_text_has_a_vector(tiny_server):
    assert len(vectors(tiny_server, model="embed", input=["", "a"])) == 2


def test_a_long_pair_is_refused_or_cut_on_request(tiny_server):
    body = {"model": "rerank", "query": "bees", "documents": ["a " * 3000, "honey"]}
    assert refusal(tiny_server, "/v1/rerank", **body)["code"] == "context_length_exceeded"
    assert len(post(tiny_server, "/v1/rerank", **body, truncate=True)["results"]) == 2
