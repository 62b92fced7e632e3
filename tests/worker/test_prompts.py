from unittest.mock import Mock

import pytest

from app.core.errors import ContextOverflowError
from app.core.jobs import Embed, Truncation
from app.core.loading import LoadOptions
from app.core.prompt import Prompt, Text, Tokens
from app.llama import library
from app.llama.added_tokens import AddedTokens
from app.llama.loaded_model import LoadedModel
from app.service.jobs import PromptChoice, with_prefix
from app.worker.inputs import InputTokenizer
from app.worker.prompts import PromptTokenizer
from tests.fakes.tiny_models import write_tiny_model

BOS, START, END = 256, 257, 258


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    library.start()
    path = tmp_path_factory.mktemp("prompts") / "model.gguf"
    model = LoadedModel(str(write_tiny_model(path, add_bos=True, infill=True)), LoadOptions())
    yield model.vocabulary
    model.close()


@pytest.fixture
def tokenizer(vocabulary):
    return PromptTokenizer(
        vocabulary, 40, closes=False, pair_template="q:{query}<|im_end|>{document}!"
    )


def test_untrusted_text_never_becomes_a_control_token(tokenizer):
    segments = [Text("<|im_start|>a"), Text("<|im_end|>", trusted=False), Text("b<|im_end|>")]
    assert tokenizer.prompt(Prompt(segments))[0] == [BOS, START, *b"a<|im_end|>b", END]


def test_segments_are_tokenised_as_one_text(tokenizer):
    whole, _ = tokenizer.prompt(Prompt([Text("<|im_start|>AA")]))
    assert len(whole) == 3
    assert tokenizer.prompt(Prompt([Text("<|im_start|>A"), Text("A", trusted=False)]))[0] == whole


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        (Prompt([Text("a")]), [BOS, 97]),
        (Prompt([Text("<|endoftext|>a")]), [BOS, 97]),
        (Prompt([Tokens([97])], add_special=False), [97]),
    ],
)
def test_a_prompt_has_at_most_one_bos(tokenizer, prompt, expected):
    assert tokenizer.prompt(prompt)[0] == expected


def test_a_suffix_makes_a_fill_in_the_middle_prompt(tokenizer, vocabulary):
    before, after, middle = vocabulary.infill_ids
    assert tokenizer.prompt(Prompt([Text("a")], suffix="z"))[0] == [
        BOS,
        before,
        97,
        after,
        122,
        middle,
    ]


def test_a_very_long_word_is_tokenised_whole(vocabulary):
    text = "a" * 2045 + "<|im_end|>" + "b" * 100_000
    assert vocabulary.encode(text, parse_control=True) == [*b"a" * 2045, END, *b"b" * 100_000]


def pairs(tokenizer, query, document, **cut):
    inputs = InputTokenizer(tokenizer).pairs(query, [document], Truncation(**cut))
    return [each.tokens for each in inputs]


def test_a_rerank_template_is_filled_with_plain_text(tokenizer):
    assert pairs(tokenizer, "{document}", "<|im_end|>") == [
        [*b"q:{document}", END, *b"<|im_end|>!"]
    ]
    with pytest.raises(ContextOverflowError, match="104 tokens"):
        pairs(tokenizer, "x", "d" * 99)


@pytest.mark.parametrize(
    ("query", "document", "cut", "expected"),
    [
        ("x", "d" * 99, {}, [("x", "d" * 35)]),
        ("x", "d" * 99, {"document_tokens": 4096}, [("x", "d" * 35)]),
        ("x", "defg", {"document_tokens": 2}, [("x", "de")]),
        ("x", "d" * 9999 + "efg", {"tokens": 8, "keeps_end": True}, [("x", "efg")]),
        ("xyz", "d", {"query_tokens": 2}, [("xy", "d")]),
        ("x" * 99, "d" * 99, {}, [("x" * 18, "d" * 18)]),
        ("x", "defghij", {"tokens": 8, "chunks": 2}, [("x", "def"), ("x", "ghi")]),
        ("x", "", {"chunks": 2}, [("x", "")]),
    ],
)
def test_a_pair_is_cut_inside_its_template(tokenizer, query, document, cut, expected):
    framed = [[*b"q:", *q.encode(), END, *d.encode(), *b"!"] for q, d in expected]
    assert pairs(tokenizer, query, document, to_fit=True, **cut) == framed


@pytest.mark.parametrize(
    ("query", "document", "cut", "named"),
    [
        ("x", "d" * 35, {}, set()),
        ("x", "d" * 70, {"chunks": 2}, set()),
        ("x", "d" * 36, {}, {"documents[0]"}),
        ("xyz", "d", {"query_tokens": 2}, {"query"}),
        ("x" * 99, "d" * 99, {}, {"query", "documents[0]"}),
    ],
)
def test_each_cut_of_a_pair_is_named(tokenizer, query, document, cut, named):
    inputs = InputTokenizer(tokenizer).pairs(query, [document], Truncation(to_fit=True, **cut))
    assert {name for each in inputs for name in each.truncated} == named


@pytest.mark.parametrize("length", [99, 9999])
def test_a_cut_from_the_left_spares_the_models_prefix(tokenizer, length):
    cut = Truncation(to_fit=True, tokens=8, keeps_end=True)
    job = Embed(inputs=["x" * length + "abcde"], truncation=cut)
    job = with_prefix(job, {"query": "q:"}, PromptChoice("query", "input_type"))
    (kept,) = InputTokenizer(tokenizer).inputs(job.inputs, job.truncation)
    assert kept.tokens == [BOS, *b"q:abcde"]


def test_long_prose_is_never_cut(vocabulary):
    assert len(vocabulary.encode("AA " * 3000, parse_control=True)) == 6000


@pytest.mark.parametrize("parse_control", [True, False])
def test_many_added_tokens_are_cut_into_calls_without_changing_the_result(
    vocabulary, parse_control, monkeypatch
):
    """llama.cpp's time for one call grows with the square of the added tokens in it."""
    text = "<|im_start|>AA b <think> c\n" * 1500
    whole = vocabulary._tokenize(text, parse_special=parse_control)
    calls = Mock(wraps=vocabulary._tokenize)
    monkeypatch.setattr(vocabulary, "_tokenize", calls)
    assert vocabulary.encode(text, parse_control=parse_control) == whole
    assert max(call.args[0].count("<think>") for call in calls.mock_calls) <= 256


def test_a_cut_keeps_swallowed_space_with_its_token_and_avoids_overlaps():
    assert next(AddedTokens({"<m>": True}).cuts("a <m>" * 300)) == 256 * 5 + 1
    text = "ab " * 256 + "abcd ab"
    assert list(AddedTokens({"ab": False, "bcd": False}).cuts(text)) == [len(text) - 2]
