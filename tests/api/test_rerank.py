import math

import pytest

from app.core.jobs import Truncation
from app.service.vectors import Rank
from tests.api.wire import post, refusal

# The script's logit is the number of times that the query occurs.
BODY = {"model": "rerank", "query": "bee", "documents": ["bee", {"text": "bee bee"}, "train"]}


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank"])
def test_the_best_come_first_under_both_names(scripted, path):
    reply = post(scripted, path, **BODY)
    assert reply["results"] == reply["data"]
    assert [result["index"] for result in reply["results"]] == [1, 0, 2]
    scores = [result["relevance_score"] for result in reply["results"]]
    assert scores == pytest.approx([1 / (1 + math.exp(-logit)) for logit in (2, 1, 0)])


def test_top_n_and_documents(scripted):
    [best] = post(scripted, "/v1/rerank", **BODY, top_n=1, return_documents=True)["results"]
    assert best["document"] == {"text": "bee bee"}


def test_no_documents_have_no_results(scripted):
    reply = post(scripted, "/v1/rerank", **{**BODY, "documents": []})
    assert (reply["results"], reply["usage"]["total_tokens"]) == ([], 0)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"truncate": "NONE", "max_tokens_per_doc": 0}, {"to_fit": False}),
        ({}, {}),
        ({"truncation": True}, {"to_fit": True}),
        ({"truncate": "START"}, {"to_fit": True, "keeps_end": True}),
        ({"truncate": True, "truncation_direction": "Left"}, {"to_fit": True, "keeps_end": True}),
        ({"truncate_prompt_tokens": -1}, {"to_fit": True}),
        ({"truncate_prompt_tokens": 9}, {"to_fit": True, "tokens": 9}),
        ({"max_tokens_per_doc": 5}, {"to_fit": True, "document_tokens": 5}),
        ({"max_tokens_per_query": 5}, {"query_tokens": 5}),
        ({"max_chunks_per_doc": 2}, {"to_fit": True, "chunks": 2}),
    ],
)
def test_every_vendors_truncation_fields_reach_the_worker(scripted, fields, expected):
    post(scripted, "/v1/rerank", **BODY, **fields)
    assert scripted.last_job("rerank").truncation == Truncation(**expected)


def test_extreme_logits_stay_between_zero_and_one():
    assert [Rank(0, logit).relevance for logit in (-1e4, 1e4)] == [0, 1]
    assert Rank(0, -2).relevance == pytest.approx(0.1192, abs=1e-4)


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"documents": ["a"] * 7}, "documents"),
        ({"documents": [{"image": "a"}]}, "documents[0].text"),
        ({"max_tokens_per_doc": -5}, "max_tokens_per_doc"),
        ({"max_chunks_per_doc": 3}, "max_chunks_per_doc"),
        ({"truncation_side": "middle"}, "truncation_side"),
        ({"model": "embed"}, "model"),
    ],
)
def test_refusals(scripted, body, param):
    assert refusal(scripted, "/v1/rerank", **{**BODY, **body})["param"] == param
