"""Corral's own converter, which needs only numpy."""

from collections.abc import Sequence
from pathlib import Path

from gguf import GGUFWriter

from app.hub.convert.bert import Bert
from app.hub.convert.checkpoint import Checkpoint, Json, NeedsUpstreamError, require
from app.hub.convert.llama import Llama
from app.hub.convert.smolvlm import SmolVlmProjector
from app.hub.convert.writer import Network, write_gguf


class BuiltinConverter:
    """The `Converter` for Llama, BERT and SmolVLM. Others raise `NeedsUpstreamError`."""

    def __init__(self, checkpoint: Checkpoint, name: str) -> None:
        self._name = name
        config = checkpoint.read("config.json")
        self._model, self._projector = _networks(checkpoint, config)
        # A known architecture's name says little about a model that brings its own code.
        require(config, "auto_map", [None])
        if config.get("quantization_config"):
            raise NeedsUpstreamError("the setting quantization_config")
        self.is_encoder = isinstance(self._model, Bert)
        self.has_projector = self._projector is not None

    def extra_files(self, names: Sequence[str]) -> list[str]:
        return []

    def dry_run(self) -> None:
        """Raise the errors that can be found before the weights are downloaded."""
        for network in filter(None, (self._model, self._projector)):
            network.describe(GGUFWriter(None, network.architecture))

    def write_model(self, path: Path, file_type: str) -> None:
        write_gguf(self._model, path, self._name, file_type)

    def write_projector(self, path: Path) -> None:
        assert self._projector
        write_gguf(self._projector, path, self._name, "F16")


def _networks(checkpoint: Checkpoint, config: Json) -> tuple[Network, Network | None]:
    """Return the model, and its projector if it takes images."""
    match config.get("architectures"):
        case ["LlamaForCausalLM"]:
            return Llama(checkpoint, config), None
        case ["BertModel"]:
            return Bert(checkpoint, config, ranks=False), None
        case ["BertForSequenceClassification"]:
            return Bert(checkpoint, config, ranks=True), None
        case ["Idefics3ForConditionalGeneration"]:
            return Llama(checkpoint, config["text_config"]), SmolVlmProjector(checkpoint, config)
        case other:
            raise NeedsUpstreamError(f"the architecture {', '.join(other or ['(unnamed)'])}")
