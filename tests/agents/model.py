"""A tiny model that sees images. It has a trained tokenizer, so prompts have their real sizes."""

import gguf
import numpy as np

from tests import real_models
from tests.fakes.agent import TEMPLATE
from tests.fakes.tiny_models import FloatWeights, _add_decoder

CONTEXT = 65_536
_WIDTH = 64


def write_model(folder):
    """Returns the model's table for a configuration."""
    return {
        "source": str(_write_decoder(folder / "model.gguf")),
        "projector": str(_write_projector(folder / "projector.gguf")),
        "context": CONTEXT,
    }


def _write_decoder(path):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(2 * _WIDTH)
    writer.add_block_count(1)
    fields = gguf.GGUFReader(real_models.chat_model().model).fields
    for name, field in fields.items():
        if name.startswith("tokenizer.ggml."):
            writer.add_key_value(name, field.contents(), *field.types)
    writer.add_chat_template(TEMPLATE)
    weights = FloatWeights(writer, 0, _WIDTH)
    _add_decoder(weights, "plain", 1, fields["tokenizer.ggml.token_type"].contents())
    return weights.write()


def _write_projector(path):
    image, patch = 128, 8
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type("gemma3")
    writer.add_vision_use_gelu(True)
    writer.add_vision_block_count(1)
    writer.add_vision_embedding_length(_WIDTH)
    writer.add_vision_feed_forward_length(2 * _WIDTH)
    writer.add_vision_head_count(2)
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_projection_dim(_WIDTH)
    writer.add_vision_image_size(image)
    writer.add_vision_patch_size(patch)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    weights = FloatWeights(writer, 0, _WIDTH)
    weights.matrix("mm.input_projection.weight", _WIDTH, _WIDTH)
    weights.norm("mm.soft_emb_norm")
    weights.matrix("v.patch_embd.weight", _WIDTH, 3, patch, patch)
    weights.add("v.patch_embd.bias", np.zeros(_WIDTH))
    weights.table("v.position_embd.weight", (image // patch) ** 2)
    for name in ("v.post_ln", "v.blk.0.ln1", "v.blk.0.ln2"):
        weights.norm(name, bias=True)
    for name in ("attn_q", "attn_k", "attn_v", "attn_out"):
        weights.matrix(f"v.blk.0.{name}.weight", _WIDTH, _WIDTH)
    weights.matrix("v.blk.0.ffn_up.weight", 2 * _WIDTH, _WIDTH)
    weights.matrix("v.blk.0.ffn_down.weight", _WIDTH, 2 * _WIDTH)
    return weights.write()
