"""Chooses how to convert a checkpoint, and does it."""

import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

from gguf import GGUFWriter

from app.core.children import module_command
from app.core.errors import SourceError
from app.hub import selection
from app.hub.cache import atomic, require_space, size_of
from app.hub.convert.bert import Bert
from app.hub.convert.checkpoint import Checkpoint, CheckpointError, UnverifiedError, require
from app.hub.convert.llama import Llama
from app.hub.convert.smolvlm import SmolVlmProjector
from app.hub.convert.writer import FILE_TYPES, Network, write_gguf

# What llama.cpp makes from F16 without an importance matrix.
_THROUGH_LLAMA_CPP = (
    *("Q6_K", "Q5_K_M", "Q5_K_S", "Q5_1", "Q5_0", "Q4_K_M", "Q4_K_S", "Q4_1", "Q4_0"),
    *("IQ4_NL", "IQ4_XS", "Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K"),
)
QUANTIZATIONS = (*FILE_TYPES, *_THROUGH_LLAMA_CPP)


class Conversion:
    """Constructing one reads no weights, so a model can be refused before they are downloaded."""

    def __init__(self, folder: Path, weights: Sequence[str], origin: str, selector: str) -> None:
        self._origin = origin
        self._name = Path(origin).name
        with self._explained():
            self._model, self._projector = _networks(Checkpoint(folder, weights))
            # A rehearsal, to find a setting that is missing now and not after the download.
            for network in filter(None, (self._model, self._projector)):
                network.describe(GGUFWriter(None, network.architecture))
        # Encoders are small, and their vectors are stored, so precision is worth more than size.
        default = "F16" if isinstance(self._model, Bert) else "Q8_0"
        self.quantization = selector.upper().replace("FP", "F") or default
        self.is_default = self.quantization == default
        self.has_projector = self._projector is not None
        if self.quantization not in QUANTIZATIONS:
            raise SourceError(
                f"{origin} holds safetensors, which cannot be converted to {selector}. "
                + selection.suggest(selector, QUANTIZATIONS)
            )

    def write(self, model: Path, projector: Path | None) -> None:
        with self._explained():
            if self._projector and projector and not projector.exists():
                with atomic(projector) as partial:
                    write_gguf(self._projector, partial, self._name, "F16")
            with atomic(model) as partial:
                if self.quantization in FILE_TYPES:
                    write_gguf(self._model, partial, self._name, self.quantization)
                else:
                    self._quantize(partial)

    def _quantize(self, path: Path) -> None:
        halves = path.with_suffix(".f16")
        command = module_command("app.llama.quantize", str(halves), str(path), self.quantization)
        if isinstance(self._model, Bert):
            command.append("--keep-embeddings")
        try:
            write_gguf(self._model, halves, self._name, "F16")
            require_space(path.parent, size_of(halves) // 2)
            result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        finally:
            halves.unlink(missing_ok=True)
        if result.returncode:
            reason = result.stderr.strip().rpartition("\n")[2] or f"status {result.returncode}"
            raise CheckpointError(f"llama.cpp could not make {self.quantization} ({reason})")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            raise self._refusal(str(error)) from error
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            reason = f"its files are not as expected ({type(error).__name__}: {error})"
            raise self._refusal(reason) from error

    def _refusal(self, reason: str) -> SourceError:
        return SourceError(
            f"{self._origin} cannot be converted: {reason}. Use a GGUF build instead: "
            f"https://huggingface.co/models?library=gguf&search={quote(self._name)}"
        )


def _networks(checkpoint: Checkpoint) -> tuple[Network, Network | None]:
    """The model, and its projector if it sees images."""
    config = checkpoint.read("config.json")
    require(config, "quantization_config", [None])
    require(config, "auto_map", [None])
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
            raise UnverifiedError(f"the architecture {', '.join(other or ['(unnamed)'])}")
