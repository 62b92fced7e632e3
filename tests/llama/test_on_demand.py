"""A table that llama.cpp reads on demand takes no room, by the kernel's count and so by ours."""

import gguf
import psutil
import pytest
from gguf import GGMLQuantizationType as Type

from app.core.devices import bytes_by_device
from app.core.loading import LoadOptions, LoadSpec, ModelFiles
from app.core.probing import Project
from app.llama import dry_run, library, on_demand
from app.llama.describe import describe
from app.llama.loaded_model import LoadedModel
from tests.cards.shapes import write_sparse
from tests.fakes.tiny_models import _add_bpe
from tests.llama_source import SOURCE

GIB = 2**30
WIDTH, LAYERS, VOCABULARY = 32, 2, 2**13


def write_gemma(path, table_bytes):
    row = table_bytes // (4 * VOCABULARY * LAYERS)
    writer = gguf.GGUFWriter(path, "gemma4")
    _add_bpe(writer, VOCABULARY, add_bos=False, infill=False)
    writer.add_context_length(512)
    writer.add_block_count(LAYERS)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_sliding_window(64)
    writer.add_sliding_window_pattern([True, False])
    writer.add_embedding_length_per_layer_input(row)
    for size in ("embedding_length", "feed_forward_length"):
        writer.add_uint32(f"gemma4.{size}", WIDTH)
    for size in ("key_length_swa", "value_length_swa"):
        writer.add_uint32(f"gemma4.attention.{size}", WIDTH)
    tensors = {
        "token_embd": (WIDTH, VOCABULARY),
        "output_norm": (WIDTH,),
        "rope_freqs": (WIDTH // 2,),
        "per_layer_token_embd": (row * LAYERS, VOCABULARY),
        "per_layer_model_proj": (WIDTH, row * LAYERS),
        "per_layer_proj_norm": (row,),
    }
    norms = ("attn", "attn_q", "attn_k", "post_attention", "ffn", "post_ffw", "post")
    matrices = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    layer = {f"{name}_norm": (WIDTH,) for name in norms} | dict.fromkeys(matrices, (WIDTH, WIDTH))
    layer |= {"inp_gate": (WIDTH, row), "proj": (row, WIDTH)}
    tensors |= {f"blk.{n}.{name}": sides for n in range(LAYERS) for name, sides in layer.items()}
    rows = [(f"{name}.weight", Type.F32, *sides) for name, sides in tensors.items()]
    return ModelFiles(write_sparse(writer, rows))


def weights(uses):
    return bytes_by_device(use for use in uses if use.kind == "weights")["CPU"]


@pytest.mark.parametrize("mmap", [True, False])
def test_a_large_table_is_not_charged(tmp_path, mmap):
    library.start()
    files = write_gemma(tmp_path / "model.gguf", 5 * GIB)
    options = LoadOptions(mmap=mmap, batch_size=8, max_sequences=1, max_outputs=8)
    assert 0 < weights(dry_run.project(Project(files, options))) < GIB / 8
    before = psutil.Process().memory_info().rss
    model = LoadedModel(files.model, options)
    try:
        assert psutil.Process().memory_info().rss - before < GIB / 2
        assert (
            0 < weights(describe(LoadSpec(files=files, options=options), [model]).memory) < GIB / 8
        )
    finally:
        model.close()


def test_a_table_of_4_gib_is_charged(tmp_path):
    library.start()
    files = write_gemma(tmp_path / "model.gguf", 4 * GIB)
    assert weights(dry_run.project(Project(files, LoadOptions()))) > 4 * GIB


def test_the_architectures_are_llama_cpps():
    sources = (SOURCE / "src/models").glob("*.cpp")
    lazy = {path.stem for path in sources if b"TENSOR_READ_LAZY" in path.read_bytes()}
    assert lazy == on_demand.ARCHITECTURES
