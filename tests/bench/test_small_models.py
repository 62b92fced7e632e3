import re

import gguf
import pytest

from app.bench.random_model import SHAPES, write_random_model
from app.bench.small_models import write_fast_model


def test_the_fast_model_has_another_s_vocabulary_and_only_words_can_win(tmp_path):
    donor = write_random_model(tmp_path / "donor.gguf", SHAPES["small"])
    fast = gguf.GGUFReader(write_fast_model(tmp_path / "fast.gguf", donor))
    for key, field in gguf.GGUFReader(donor).fields.items():
        if key.startswith("tokenizer."):
            assert fast.fields[key].contents() == field.contents()

    (output,) = (tensor for tensor in fast.tensors if tensor.name == "output.weight")
    # For an input whose deviation is 1, a logit's deviation is the length of its row.
    lengths = (gguf.dequantize(output.data, output.tensor_type) ** 2).sum(axis=1) ** 0.5
    tokens = fast.fields["tokenizer.ggml.tokens"].contents()
    assert list(lengths > 0) == [bool(re.fullmatch("Ġ[A-Za-z]+", token)) for token in tokens]
    assert lengths[lengths > 0].mean() == pytest.approx(5, rel=0.05)
