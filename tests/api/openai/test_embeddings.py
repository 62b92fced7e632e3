import base64
import math
import struct

import pytest

from tests.api.wire import post, refusal

EMBEDDINGS = "/v1/embeddings"


def test_vectors_have_unit_length_and_keep_their_order(scripted):
    reply = scripted.openai.embeddings.create(
        model="embed", input=["pear", "apricot"], encoding_format="float"
    )
    # The script's vector is the text's length, then 1 to 7.
    for item, length in zip(reply.data, (4, 7), strict=True):
        raw = [length, *range(1, 8)]
        assert item.embedding == pytest.approx([value / math.hypot(*raw) for value in raw])
    assert [item.index for item in reply.data] == [0, 1]
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == 11


def test_shortened_vectors_are_normalised_again(scripted):
    [item] = post(scripted, EMBEDDINGS, model="embed", input="fig", dimensions=2)["data"]
    assert item["embedding"] == pytest.approx([3 / 10**0.5, 1 / 10**0.5])


def test_base64_holds_exactly_the_floats(scripted):
    [floats] = post(scripted, EMBEDDINGS, model="embed", input="pear", encoding_format=None)["data"]
    [text] = post(scripted, EMBEDDINGS, model="embed", input="pear", encoding_format="base64")[
        "data"
    ]
    assert list(struct.unpack("<8f", base64.b64decode(text["embedding"]))) == floats["embedding"]


def test_token_ids_need_the_operators_word_that_they_are_the_models_own(scripted):
    ids = [[11, 42, 97], [8, 9]]
    message = refusal(scripted, EMBEDDINGS, model="embed", input=ids)["message"]
    assert "check_embedding_ctx_length=False" in message
    assert "native_token_ids" in message
    assert len(post(scripted, EMBEDDINGS, model="native", input=ids, truncate=True)["data"]) == 2
    job = scripted.last_job("native")
    assert (job.inputs, job.truncation.to_fit) == (ids, True)


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"input": []}, "input"),
        ({"input": ["a"] * 7}, "input"),
        ({"dimensions": 9}, "dimensions"),
        ({"encoding_format": "int8"}, "encoding_format"),
        ({"truncate_prompt_tokens": -2}, "truncate_prompt_tokens"),
        ({"model": "chat"}, "model"),
    ],
)
def test_refusals(scripted, body, param):
    assert (
        refusal(scripted, EMBEDDINGS, **{"model": "embed", "input": "a", **body})["param"] == param
    )
