import pytest

from app.core.errors import SourceError
from app.hub.selection import GgufFiles, Listing, choose, models, quantization, safetensors

NAMES = [
    "README.md",
    "M-7B-Q4_0.gguf",
    "M-7B-Q4_0_4_4.gguf",
    "M-7B-IQ4_XS.gguf",
    "M-7B-Q4_K_M.gguf",
    "M-7B-UD-Q4_K_M.gguf",
    "M-7B-UD-Q2_K_XL.gguf",
    "m-7b.fp16.gguf",
    "M-7B-BF16.gguf",
    "Q8_0/M-7B-Q8_0-00001-of-00002.gguf",
    "Q8_0/M-7B-Q8_0-00002-of-00002.gguf",
    "mmproj-F32.gguf",
    "mmproj-F16.gguf",
    "imatrix.gguf",
]


@pytest.mark.parametrize(
    ("selector", "parts"),
    [
        ("", ["M-7B-Q4_K_M.gguf"]),
        ("q4_k_m", ["M-7B-Q4_K_M.gguf"]),
        ("ud-q4_k_m", ["M-7B-UD-Q4_K_M.gguf"]),
        ("Q2_K_XL", ["M-7B-UD-Q2_K_XL.gguf"]),
        ("Q4_0", ["M-7B-Q4_0.gguf"]),
        ("F16", ["m-7b.fp16.gguf"]),
        ("m-7b-bf16.GGUF", ["M-7B-BF16.gguf"]),
        ("M-7B-IQ4_XS", ["M-7B-IQ4_XS.gguf"]),
        ("Q8_0", NAMES[9:11]),
        ("M-7B-Q8_0-00002-of-00002.gguf", NAMES[9:11]),
    ],
)
def test_selectors(selector, parts):
    chosen = choose(NAMES, selector, "acme/m")
    assert list(chosen.parts) == parts
    assert chosen.projector == "mmproj-F16.gguf"


@pytest.mark.parametrize(
    ("name", "label"),
    [
        ("Qwen2.5-q5_k_m.gguf", "Q5_K_M"),
        ("model_Q4_K_M_imatrix.gguf", "Q4_K_M"),
        ("gpt-oss-20b-mxfp4.gguf", "MXFP4"),
        ("seq2seq.gguf", ""),
    ],
)
def test_quantization_in_a_name(name, label):
    assert quantization(name) == label


def test_a_near_miss_gets_a_suggestion():
    with pytest.raises(SourceError, match=r"has no Q4KM\. Did you mean Q4_K_M\?.*IQ4_XS"):
        choose(NAMES, "Q4KM", "acme/m")


def test_it_never_guesses_between_models():
    with pytest.raises(SourceError, match=r"a-Q4_0.gguf, b-Q4_0.gguf.*acme/m:a-Q4_0.gguf"):
        choose(["a-Q4_0.gguf", "b-Q4_0.gguf"], "", "acme/m")


def test_safetensors_are_converted_only_when_no_gguf_fits():
    names = ["model.safetensors", "m-Q4_0.gguf"]
    assert choose(names, "", "acme/m").parts == ("m-Q4_0.gguf",)
    assert choose(names, "Q8_0", "acme/m") is None


def test_a_projector_goes_only_with_its_own_model():
    names = ["eyes-Q4_0.gguf", "text-Q4_0.gguf", "mmproj-eyes-f16.gguf", "mmproj-model-f16.gguf"]
    assert Listing(names).files_of("eyes-Q4_0.gguf", "").projector == "mmproj-eyes-f16.gguf"
    assert Listing(names).files_of("text-Q4_0.gguf", "").projector is None
    assert choose(names, "mmproj-model-f16.gguf", "acme/m").projector is None


@pytest.mark.parametrize(
    "shards",
    [
        [f"model-0000{part}-of-00002.safetensors" for part in (0, 1, 2)],
        [f"model.safetensors-0000{part}-of-00002.safetensors" for part in (1, 2)],
    ],
    ids=["from zero", "extension twice"],
)
def test_shards_with_unusual_names_are_all_found(shards):
    names = [*shards, "model.safetensors.index.json", "original/model.safetensors"]
    assert safetensors(names, "acme/m") == tuple(shards)


def test_drafters_are_never_models_and_a_head_goes_with_its_own():
    drafters = [f"{kind}-x-Q4_K_M.gguf" for kind in ("eagle3", "dflash", "dspark")]
    names = ["x-Q8_0.gguf", "x-Q6_K.gguf", "MTP/mtp-x-Q8_0.gguf", "mtp-x-Q4_0.gguf", *drafters]
    names += ["x-DFlash-Q4_K_M.gguf", "mmproj-F16.gguf"]
    assert models(names) == ["x-Q6_K.gguf", "x-Q8_0.gguf"]
    assert choose(names, "Q8_0", "acme/x") == GgufFiles(
        ("x-Q8_0.gguf",), "mmproj-F16.gguf", "MTP/mtp-x-Q8_0.gguf"
    )
    assert choose(names, "", "acme/x").head == "mtp-x-Q4_0.gguf"
    assert choose([*names, "y-F16.gguf"], "F16", "acme/x").head is None


def test_a_model_may_be_named_after_what_it_holds():
    for name in ("x-MTP-Q4_0.gguf", "x-DSpark-Q4_0.gguf"):
        assert choose([name], "", "acme/x") == GgufFiles((name,), None)


@pytest.mark.parametrize("plain", ["Q4_K_S", "Q4_0", "MXFP4"])
@pytest.mark.parametrize("other", ["UD-Q4_K_XL", "Q4_K_L", "Q4_K", "IQ4_XS"])
def test_a_released_four_bit_default_stays_the_default(plain, other):
    names = [f"x-{other}.gguf", f"x-{plain}.gguf"]
    assert choose(names, "", "o/r").parts == (names[1],)
