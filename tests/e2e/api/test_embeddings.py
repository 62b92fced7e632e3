import math

import pytest

from tests.api.wire import post, refusal

EMBEDDINGS = "/v1/embeddings"
RERANK = "/v1/rerank"
BEES = {"model": "rerank", "query": "b"}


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


@pytest.mark.parametrize("repeats", [3000, 300_000])
def test_an_overflow_names_its_item_and_the_fields_that_would_cut_it(tiny_server, repeats):
    texts = ["honey", "a " * repeats]
    for path, body, item, field in [
        (EMBEDDINGS, {"model": "embed", "input": texts}, "input[1]", "truncate_prompt_tokens"),
        (RERANK, {**BEES, "documents": texts}, "documents[1]", "max_tokens_per_doc"),
        (RERANK, {**BEES, "query": texts[1], "documents": ["a"]}, "query", "max_tokens_per_query"),
    ]:
        error = refusal(tiny_server, path, **body)
        assert error["code"] == "context_length_exceeded"
        assert f"'{item}' is too large" in error["message"]
        assert f"'{field}'" in error["message"]
        assert post(tiny_server, path, **body, **{field: 64})["usage"]["prompt_tokens"] < 100


@pytest.mark.parametrize(("side", "kept"), [("right", "a b"), ("left", "d e")])
def test_a_cut_input_embeds_like_the_part_that_is_kept(tiny_server, side, kept):
    cut = {"truncate_prompt_tokens": 4, "truncation_side": side}
    [vector] = vectors(tiny_server, model="embed", input="a b c d e", **cut)
    assert vector == pytest.approx(vectors(tiny_server, model="embed", input=kept)[0], abs=1e-5)


def test_a_limit_that_leaves_no_room_for_text_is_refused(tiny_server):
    error = refusal(tiny_server, EMBEDDINGS, model="embed", input="a b", truncate_prompt_tokens=2)
    assert error["param"] == "truncate_prompt_tokens"


def test_a_cut_document_scores_like_its_start_and_a_chunked_one_like_its_best_chunk(tiny_server):
    def logits(*documents, **fields):
        results = post(tiny_server, RERANK, **BEES, documents=documents, **fields)["results"]
        return [result["logit"] for result in sorted(results, key=lambda result: result["index"])]

    start, end, other = logits("a b", "c d", "e")
    assert start != pytest.approx(end, abs=1e-4)
    assert logits("a b c d", max_tokens_per_doc=2) == pytest.approx([start], abs=1e-5)
    # The query and its frame take four tokens.
    chunked = logits("a b c d", "e", "c d a b", truncate_prompt_tokens=6, max_chunks_per_doc=2)
    assert chunked == pytest.approx([max(start, end), other, max(start, end)], abs=1e-5)


@pytest.mark.parametrize(
    ("path", "model", "field"),
    [
        ("/api/embed", "embed", "input"),
        (EMBEDDINGS, "embed", "input"),
        ("/v1/rerank", "rerank", "documents"),
    ],
)
def test_each_input_that_was_cut_is_named(tiny_server, path, model, field):
    def named(*texts):
        body = {"model": model, "query": "a", field: texts, "truncate": True}
        return tiny_server.http.post(path, json=body).raise_for_status().headers.get("x-truncated")

    assert named("a", "b") is None
    assert named("a", "b " * 3000) == f"{field}[1]"
