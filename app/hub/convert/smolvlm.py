"""SmolVLM's image encoder and connector, as the projector that llama.cpp's mtmd loads."""

from dataclasses import replace

import gguf
from gguf import GGMLQuantizationType as Type

from app.hub.convert.checkpoint import Checkpoint, Json, Tensor, require
from app.hub.convert.writer import gguf_name

TENSOR_PREFIXES = ("model.vision_model.", "model.connector.")


class SmolVlmProjector:
    """The `Network` for SmolVLM's vision half. `Llama` converts its text half."""

    architecture = "clip"

    def __init__(self, checkpoint: Checkpoint, config: Json) -> None:
        self._checkpoint = checkpoint
        self._config = config
        self._vision = config["vision_config"]
        self._images = checkpoint.read("preprocessor_config.json")
        require(self._vision, "hidden_act", ["gelu_pytorch_tanh", None])
        require(self._images, "do_image_splitting", [True])
        require(self._images, "max_image_size", [{"longest_edge": self._vision["image_size"]}])

    def describe(self, writer: gguf.GGUFWriter) -> None:
        vision = self._vision
        writer.add_type(gguf.GGUFType.MMPROJ)
        writer.add_clip_has_vision_encoder(True)
        writer.add_clip_projector_type(gguf.VisionProjectorType.IDEFICS3)
        writer.add_vision_projection_dim(self._config["text_config"]["hidden_size"])
        writer.add_vision_projector_scale_factor(self._config["scale_factor"])
        writer.add_vision_image_size(vision["image_size"])
        writer.add_vision_patch_size(vision["patch_size"])
        writer.add_vision_embedding_length(vision["hidden_size"])
        writer.add_vision_feed_forward_length(vision["intermediate_size"])
        writer.add_vision_block_count(vision["num_hidden_layers"])
        writer.add_vision_head_count(vision["num_attention_heads"])
        writer.add_vision_attention_layernorm_eps(vision.get("layer_norm_eps", 1e-6))
        writer.add_vision_use_gelu(True)
        writer.add_vision_image_mean(self._images["image_mean"])
        writer.add_vision_image_std(self._images["image_std"])
        writer.add_vision_preproc_image_size(self._images["size"]["longest_edge"])

    def tensors(self) -> list[Tensor]:
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, self._vision["num_hidden_layers"])
        tensors = []
        for name, stored in self._checkpoint.tensors().items():
            if name.startswith(TENSOR_PREFIXES):
                # The graph adds the position table as it is, which needs F32.
                fixed_type = Type.F32 if ".embeddings." in name else None
                tensors.append(replace(stored, name=gguf_name(names, name), fixed_type=fixed_type))
        return tensors
