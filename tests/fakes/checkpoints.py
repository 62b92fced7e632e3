"""Tiny Hugging Face model folders with seeded random weights, for the converter.

Tests hold what PyTorch computes from these exact weights, so any change here changes those values.
"""

import json
import string
import struct

import numpy as np

from app.bench.random_vocabulary import CHATML, byte_symbols

WIDTH = 64
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def write_llama(folder, *, shards=1, dtype="F32", tokenizer=None, **config):
    """Grouped-query attention, heads wider than usual, and an embedding table with spare rows."""
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": 272,
        "hidden_size": WIDTH,
        "intermediate_size": 96,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": 256,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5000.0,
        "tie_word_embeddings": False,
        **config,
    }
    layer = "model.layers.0"
    shapes = {
        "model.embed_tokens.weight": (config["vocab_size"], WIDTH),
        f"{layer}.input_layernorm.weight": (WIDTH,),
        f"{layer}.self_attn.q_proj.weight": (128, WIDTH),
        f"{layer}.self_attn.k_proj.weight": (64, WIDTH),
        f"{layer}.self_attn.v_proj.weight": (64, WIDTH),
        f"{layer}.self_attn.o_proj.weight": (WIDTH, 128),
        f"{layer}.post_attention_layernorm.weight": (WIDTH,),
        f"{layer}.mlp.gate_proj.weight": (96, WIDTH),
        f"{layer}.mlp.up_proj.weight": (96, WIDTH),
        f"{layer}.mlp.down_proj.weight": (WIDTH, 96),
        "model.norm.weight": (WIDTH,),
        "lm_head.weight": (config["vocab_size"], WIDTH),
    }
    tokens = [*byte_symbols(), "he"]
    special = ["<|im_start|>", "<|im_end|>"]
    files = {
        "config.json": config,
        "tokenizer_config.json": {"eos_token": "<|im_end|>", "chat_template": CHATML},
        "tokenizer.json": {
            "added_tokens": _added_tokens(special, len(tokens)),
            "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True},
            "model": {"type": "BPE", "vocab": _ids(tokens), "merges": [["h", "e"]]},
            **(tokenizer or {}),
        },
    }
    return _write(folder, files, shapes, shards, dtype)


def write_bert(folder, *, pooling="cls_token", modules=(), **config):
    """A cased sentence encoder."""
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    letters = string.ascii_letters + "é"
    tokens = [*special, *letters, *(f"##{letter}" for letter in letters)]
    config = {
        "architectures": ["BertModel"],
        "model_type": "bert",
        "vocab_size": len(tokens),
        "hidden_size": WIDTH,
        "intermediate_size": 96,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "max_position_embeddings": 64,
        **config,
    }
    shapes = {
        "embeddings.word_embeddings.weight": (len(tokens), WIDTH),
        "embeddings.position_embeddings.weight": (64, WIDTH),
        "embeddings.token_type_embeddings.weight": (2, WIDTH),
    }
    square = ("self.query", "self.key", "self.value", "output.dense")
    for name, shape in {
        "embeddings.LayerNorm": (WIDTH,),
        **{f"encoder.layer.0.attention.{name}": (WIDTH, WIDTH) for name in square},
        "encoder.layer.0.attention.output.LayerNorm": (WIDTH,),
        "encoder.layer.0.intermediate.dense": (96, WIDTH),
        "encoder.layer.0.output.dense": (WIDTH, 96),
        "encoder.layer.0.output.LayerNorm": (WIDTH,),
        "pooler.dense": (WIDTH, WIDTH),
    }.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    files = {
        "config.json": config,
        "modules.json": [
            {"type": f"sentence_transformers.models.{kind}", "path": f"{index}_{kind}"}
            for index, kind in enumerate(["Transformer", "Pooling", *modules])
        ],
        "1_Pooling/config.json": {f"pooling_mode_{pooling}": True},
        "tokenizer_config.json": {f"{text[1:-1].lower()}_token": text for text in special},
        "tokenizer.json": {
            "added_tokens": _added_tokens(special, 0),
            "normalizer": {
                "type": "BertNormalizer",
                "clean_text": True,
                "handle_chinese_chars": True,
                "strip_accents": None,
                "lowercase": False,
            },
            "pre_tokenizer": {"type": "BertPreTokenizer"},
            "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
            "model": {
                "type": "WordPiece",
                "unk_token": "[UNK]",
                "continuing_subword_prefix": "##",
                "max_input_chars_per_word": 100,
                "vocab": _ids(tokens),
            },
        },
    }
    return _write(folder, files, shapes, 1, "F32")


def _ids(tokens):
    return {token: index for index, token in enumerate(tokens)}


def _added_tokens(texts, first_id):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return [
        {"id": index, "content": text, "special": True, **flags}
        for index, text in enumerate(texts, first_id)
    ]


def _write(folder, files, shapes, shards, dtype):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    # Unlike default_rng's, RandomState's numbers are the same in every version of numpy.
    random = np.random.RandomState(0)
    tensors = []
    for name, shape in shapes.items():
        centre = 1 if "norm.weight" in name.lower() else 0
        tensors.append((name, random.normal(centre, 0.2, shape).astype("<f4")))
    for shard in range(shards):
        part = f"-{shard + 1:05}-of-{shards:05}" if shards > 1 else ""
        _write_safetensors(folder / f"model{part}.safetensors", tensors[shard::shards], dtype)
    return folder


def _write_safetensors(path, tensors, dtype):
    header, data = {}, b""
    for name, values in tensors:
        # A bfloat16 is the upper half of a float32.
        raw = (values.view("<u2")[..., 1::2] if dtype == "BF16" else values).tobytes()
        offsets = [len(data), len(data) + len(raw)]
        header[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": offsets}
        data += raw
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
