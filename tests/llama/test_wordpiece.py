"""WordPiece against the ids that Hugging Face's tokenizers give."""

from contextlib import contextmanager

import gguf
import llama_cpp
import pytest

from app.llama import library
from app.llama.vocabulary import LlamaVocabulary
from tests import real_models
from tests.e2e.test_reference import embed, post

# From transformers 5.27 on all-MiniLM-L6-v2, less [CLS] and [SEP].
CASES = {
    "사과": [1461, 30006, 29991, 30012],
    "소금": [1461, 30011, 29991, 30017, 30023],
    "किताब": [1315, 29877, 29859, 29876, 29865],
    "বাংলা": [1368, 29914, 29882, 29909, 29914],
    "தமிழ்": [100],
    "がぎ 東京": [1651, 30178, 1879, 1755],
    "Ñandú İş": [16660, 8566, 2003],
    "مَرْحَبًا": [1295, 17149, 29820, 29816, 25573],
    "a" * 101: [100],
    "[MASK] x": [103, 1060],
}
CONTROL = ["[UNK]", "[CLS]", "[SEP]"]


@contextmanager
def vocabulary_of(path):
    library.start()
    params = llama_cpp.llama_model_default_params()
    params.vocab_only = True
    model = llama_cpp.llama_model_load_from_file(str(path).encode(), params)
    try:
        yield LlamaVocabulary(model)
    finally:
        llama_cpp.llama_model_free(model)


@pytest.fixture
def split(tmp_path):
    """The pieces that a file with this vocabulary and these settings makes of a text."""

    def split(text, pieces, *, added=(), parse_control=True, **normalizer):
        tokens = [*CONTROL, *pieces, *added]
        kinds = [gguf.TokenType.CONTROL] * len(CONTROL) + [gguf.TokenType.NORMAL] * len(pieces)
        writer = gguf.GGUFWriter(tmp_path / "vocabulary.gguf", "bert")
        writer.add_tokenizer_model("bert")
        writer.add_token_list(tokens)
        writer.add_token_types(kinds + [gguf.TokenType.USER_DEFINED] * len(added))
        for name in ("unk", "pad", "mask"):
            getattr(writer, f"add_{name}_token_id")(0)
        writer.add_bos_token_id(1)
        writer.add_sep_token_id(2)
        for key, value in normalizer.items():
            writer.add_bool(f"tokenizer.ggml.normalizer.{key}", value)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        with vocabulary_of(tmp_path / "vocabulary.gguf") as vocabulary:
            return [tokens[each] for each in vocabulary.encode(text, parse_control=parse_control)]

    return split


@pytest.mark.parametrize("model", [real_models.embedding_model, real_models.rerank_model])
def test_every_script_gets_hugging_faces_ids(model):
    with vocabulary_of(model().model) as vocabulary:
        assert {text: vocabulary.encode(text, parse_control=True) for text in CASES} == CASES


def test_every_route_tells_two_korean_words_apart(real_server):
    words = ["사과", "소금"]
    ids = [[101, *CASES[word], 102] for word in words]
    assert [post(real_server, "/tokenize", model="embed", prompt=w)["tokens"] for w in words] == ids
    apple, salt = embed(real_server, "embed", words)
    assert apple != pytest.approx(salt, abs=1e-2)
    ranked = post(real_server, "/v1/rerank", model="rerank", query="소금", documents=words)
    best, other = ranked["results"]
    assert best["index"] == 1
    assert best["logit"] > other["logit"] + 0.1


@pytest.mark.parametrize(
    ("normalizer", "expected"),
    [
        ({"lowercase": True}, "▁e"),
        ({"lowercase": False}, "▁É"),
        ({"lowercase": True, "strip_accents": False}, "▁é"),
        ({"lowercase": False, "strip_accents": True}, "▁E"),
    ],
)
def test_the_files_settings_are_followed(split, normalizer, expected):
    assert split("É", ["▁e", "▁é", "▁E", "▁É"], **normalizer) == [expected]


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        (["▁e", "[unused1]"], "▁e"),
        (["▁e", "▁é"], "▁é"),
        (["▁e", "▁E", "▁É"], "▁É"),
        (["▁e", "▁É", *(f"▁w{index}" for index in range(200))], "▁e"),
    ],
    ids=["uncased", "accented", "cased", "a stray capital"],
)
def test_an_older_file_is_judged_by_its_vocabulary(split, pieces, expected):
    assert split("É", pieces) == [expected]


def test_untrusted_text_never_becomes_a_control_token(split):
    pieces = ["▁[", "▁]", "▁sep"]
    assert split("sep[SEP]", pieces) == ["▁sep", "[SEP]"]
    assert split("[SEP]", pieces, parse_control=False) == ["▁[", "▁sep", "▁]"]


@pytest.mark.parametrize("spelling", ["covid-19", "▁covid-19"], ids=["Corral's", "llama.cpp's"])
def test_an_added_token_stays_whole(split, spelling):
    assert split("a COVID-19", ["▁a"], added=[spelling]) == ["▁a", spelling]
