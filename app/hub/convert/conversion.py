"""Chooses the converter and the quantisation for a checkpoint, and runs the conversion."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

from app.core.children import module_command
from app.core.errors import SourceError
from app.hub import selection
from app.hub.cache import publish, require_space, size_of
from app.hub.convert.builtin import BuiltinConverter
from app.hub.convert.checkpoint import Checkpoint, CheckpointError, NeedsUpstreamError
from app.hub.convert.upstream.converter import UpstreamConverter
from app.hub.convert.upstream.installation import Installation, MissingExtraError, install_command
from app.hub.convert.writer import FILE_TYPES

# The types that llama.cpp can quantise from F16 without an importance matrix.
_THROUGH_LLAMA_CPP = (
    *("Q6_K", "Q5_K_M", "Q5_K_S", "Q5_1", "Q5_0", "Q4_K_M", "Q4_K_S", "Q4_1", "Q4_0"),
    *("IQ4_NL", "IQ4_XS", "Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K"),
)
QUANTIZATIONS = (*FILE_TYPES, *_THROUGH_LLAMA_CPP)

# Either writes one checkpoint's GGUFs. Only the two `write` methods read weights.
Converter = BuiltinConverter | UpstreamConverter


class Conversion:
    """The conversion of one checkpoint, whose failures become `SourceError`s with advice.

    Constructing one reads no weights, so a model can be refused before they are downloaded.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        origin: str,
        selector: str,
        installation: Installation,
        scratch: Path,
    ) -> None:
        self._origin = origin
        self._name = Path(origin).name
        self._scratch = scratch
        self._builds = f"https://huggingface.co/models?library=gguf&search={quote(self._name)}"
        self._upstream_feature = ""
        wanted = selector.upper().replace("FP", "F")
        if wanted and wanted not in QUANTIZATIONS:
            raise SourceError(
                f"{origin} holds safetensors, which cannot be converted to {selector}. "
                + selection.suggest(selector, QUANTIZATIONS)
            )
        with self._explained():
            self.converter = self._choose(checkpoint, installation)
        # Encoders are small, and their vectors are stored, so precision is worth more than size.
        default = "F16" if self.converter.is_encoder else "Q8_0"
        self.quantization = wanted or default
        self.is_default = self.quantization == default

    def dry_run(self) -> None:
        with self._explained():
            self.converter.dry_run()

    def write(self, model: Path, projector: Path | None) -> None:
        """Write the missing files. They leave the scratch folder only when all are complete."""
        finished = {}
        with self._explained():
            if projector and not projector.exists():
                finished[projector] = self._scratch / "projector.gguf"
                self.converter.write_projector(finished[projector])
            if not model.exists():
                finished[model] = self._scratch / "model.gguf"
                self._write_model(finished[model])
        for path, written in finished.items():
            path.parent.mkdir(exist_ok=True)
            publish(written, path)

    def _choose(self, checkpoint: Checkpoint, installation: Installation) -> Converter:
        try:
            return BuiltinConverter(checkpoint, self._name)
        except NeedsUpstreamError as error:
            self._upstream_feature = str(error)
        return UpstreamConverter(checkpoint, self._name, installation, self._scratch)

    def _write_model(self, path: Path) -> None:
        if self.quantization in FILE_TYPES:
            self.converter.write_model(path, self.quantization)
            return
        halves = self._scratch / "halves.gguf"
        self.converter.write_model(halves, "F16")
        require_space(path.parent, size_of(halves) // 2)
        command = module_command("app.llama.quantize", str(halves), str(path), self.quantization)
        if self.converter.is_encoder:
            command.append("--keep-embeddings")
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode:
            reason = result.stderr.strip().rpartition("\n")[2] or f"status {result.returncode}"
            raise CheckpointError(f"llama.cpp could not make {self.quantization} ({reason})")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except MissingExtraError:
            raise SourceError(
                f"{self._origin} has {self._upstream_feature}, which Corral's own converter does "
                "not know. llama.cpp's knows many more, and needs PyTorch. Install it with "
                f"`{install_command()}` and try again, or use a GGUF build: {self._builds}"
            ) from None
        except CheckpointError as error:
            raise self._refusal(str(error), is_final=error.is_final) from error
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            reason = f"its files are not as expected ({type(error).__name__}: {error})"
            raise self._refusal(reason) from error

    def _refusal(self, reason: str, *, is_final: bool = False) -> SourceError:
        fix = "Use another model." if is_final else f"Use a GGUF build instead: {self._builds}"
        return SourceError(f"{self._origin} cannot be converted: {reason}. {fix}")
