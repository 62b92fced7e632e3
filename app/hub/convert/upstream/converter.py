"""Runs llama.cpp's convert_hf_to_gguf.py in a process of its own."""

import os
import re
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf

from app.hub.cache import require_space
from app.hub.convert.bert import has_unigram_tokenizer, sentence_pooling
from app.hub.convert.checkpoint import Checkpoint, CheckpointError, Json, UnverifiedError
from app.hub.convert.upstream.installation import Installation, require_extra
from app.hub.convert.upstream.staging import is_extra_file, stage

_FAILURE = re.compile(r"^(?:ERROR:[\w-]+:|(?=[\w.]+(?:Error|Exception)\b))(.+)", re.MULTILINE)
# Either would make the script import other modules than those beside it.
_UNWANTED_VARIABLES = ("NO_LOCAL_GGUF", "PYTHONSAFEPATH")


class UpstreamConverter:
    """The `Converter` that runs llama.cpp's script on a copy of the checkpoint with no code."""

    def __init__(
        self, checkpoint: Checkpoint, name: str, installation: Installation, scratch: Path
    ) -> None:
        self._checkpoint = checkpoint
        self._name = name
        self._installation = installation
        self._scratch = scratch
        config = checkpoint.read("config.json")
        _refuse_what_would_be_dropped(checkpoint, config)
        self._changes = _config_changes(checkpoint, config)

        installation.ensure(scratch)
        models, projectors = installation.architectures()
        own = _architectures(config)
        # If the config names no architecture, the script detects it in other ways.
        if own and models.isdisjoint(own):
            raise CheckpointError(f"llama.cpp cannot run its architecture, {own[0]}", is_final=True)
        self.is_encoder = any("bert" in each.lower() for each in own)
        self.has_projector = "vision_config" in config and not projectors.isdisjoint(own)

    def extra_files(self, names: Sequence[str]) -> list[str]:
        """Return the files that it reads besides the metadata and the weights."""
        return [name for name in names if is_extra_file(name)]

    def dry_run(self) -> None:
        failure = self._run((), self._scratch / "vocabulary.gguf", "--vocab-only")
        # Any other failure may come from the absence of the weights.
        if failure and failure.startswith("NotImplementedError"):
            raise _refusal(failure)

    def write_model(self, path: Path, file_type: str) -> None:
        block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[file_type]]
        require_space(path.parent, self._checkpoint.count_parameters() * size // block)
        self._convert(path, "--outtype", file_type.lower())

    def write_projector(self, path: Path) -> None:
        self._convert(path, "--outtype", "f16", "--mmproj")

    def _convert(self, path: Path, *options: str) -> None:
        if failure := self._run(self._checkpoint.weights, path, *options):
            raise _refusal(failure)

    def _run(self, weights: Sequence[str], path: Path, *options: str) -> str | None:
        """Run the script. Return the reason if it fails, and None if it succeeds."""
        require_extra()
        with TemporaryDirectory(dir=self._scratch) as temporary:
            # The script reads the model's size and kind from the folder's name.
            view = Path(temporary, "models", self._name)
            stage(self._checkpoint, view, weights, self._changes)
            command = [sys.executable, str(self._installation.script), str(view), *options]
            result = subprocess.run(
                [*command, "--outfile", str(path), f"--model-name={self._name}"],
                env=_environment(Path(temporary)),
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
            )
        if result.returncode == -signal.SIGKILL:
            return "it was killed, probably for lack of memory"
        if result.returncode:
            failures: list[str] = _FAILURE.findall(result.stderr)
            return failures[-1] if failures else f"status {result.returncode}"
        return None if path.exists() else "it wrote no file"


def _architectures(config: Json) -> list[str]:
    """List the architectures, including the text half's, which may identify a multimodal model."""
    parts = (config, config.get("text_config") or {}, config.get("llm_config") or {})
    return [name for part in parts for name in part.get("architectures") or ()]


def _refuse_what_would_be_dropped(checkpoint: Checkpoint, config: Json) -> None:
    """The script would drop these features with no error, and the model would answer wrongly."""
    sentence_pooling(checkpoint)
    is_classifier = any(name.endswith("Classification") for name in _architectures(config))
    if is_classifier and (config.get("num_labels") or len(config.get("id2label", ()))) != 1:
        raise UnverifiedError("a classifier with several labels")
    if "DistilBertForSequenceClassification" in _architectures(config):
        raise UnverifiedError("a classifier that uses ReLU where llama.cpp uses tanh")


def _config_changes(checkpoint: Checkpoint, config: Json) -> Json:
    # Multilingual MiniLM and E5 are BERTs with XLM-RoBERTa's tokenizer, which the script reads only
    # for that architecture. The two differ in that XLM-RoBERTa's positions start after its padding
    # token's id, so it is given none.
    if config.get("architectures") == ["BertModel"] and has_unigram_tokenizer(checkpoint):
        return {"architectures": ["XLMRobertaModel"], "pad_token_id": None}
    return {}


def _environment(temporary: Path) -> dict[str, str]:
    """With no Hub and an empty cache, transformers can load nothing from outside the view."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name not in _UNWANTED_VARIABLES and not name.startswith(("HF_", "HUGGINGFACE_"))
    }
    return inherited | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(temporary), "TQDM_DISABLE": "1"}


def _refusal(failure: str) -> CheckpointError:
    if "pre-tokenizer was not recognized" in failure:
        return CheckpointError("llama.cpp's converter does not know its tokenizer")
    return CheckpointError(f"llama.cpp's converter failed ({failure})")
