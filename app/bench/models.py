"""Gets the model files that workloads run on: from the Hub, or by writing them."""

from pathlib import Path

from app.bench.random_model import SHAPES, write_random_model
from app.bench.small_models import write_fast_model, write_replay_model
from app.bench.workloads import Model
from app.core.errors import ConfigError, SourceError
from app.hub.store import Hub

CHAT = "HuggingFaceTB/SmolLM2-360M-Instruct:Q4_0"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2:F16"
GRANITE = "ibm-granite/granite-4.0-350m"
GRANITE_MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"


class UnavailableError(SourceError):
    """A model that only some workloads need cannot be had. The others can still run."""


class Models:
    """Fetches or writes each model once, when it is first asked for."""

    def __init__(
        self, hub: Hub, folder: Path, chat: str | None, embedder: str | None, shape: str | None
    ) -> None:
        if shape and shape not in SHAPES:
            raise ConfigError(
                f"--random-model {shape} is unknown. Choose from {', '.join(SHAPES)}."
            )
        self._hub = hub
        self._folder = folder
        self._chat = chat or CHAT
        self._embedder = embedder or EMBEDDER
        self._shape = shape
        self._unavailable: dict[str, str] = {}
        self.files: dict[Model, str] = {}

    def describe(self) -> dict[str, str]:
        """Name the models that the user can choose. Nothing is fetched for it."""
        if self._shape:
            return {"model": f"random-{self._shape}.gguf"}
        return {"model": Path(self._chat).name, "embedding model": Path(self._embedder).name}

    def get(self, model: Model) -> str:
        if model not in self.files:
            self.files[model] = str(self._obtain(model))
        return self.files[model]

    def _obtain(self, model: Model) -> str | Path:
        match model:
            case "chat" if self._shape:
                path = self._folder / f"random-{self._shape}.gguf"
                return write_random_model(path, SHAPES[self._shape])
            case "chat":
                return self._hub.fetch(self._chat).model
            case "embed":
                return self._hub.fetch(self._embedder).model
            case "granite":
                return self._fetch_optional(GRANITE)
            case "experts":
                return self._fetch_optional(GRANITE_MOE)
            case "fast":
                return write_fast_model(self._folder / "fast.gguf", Path(self.get("granite")))
            case "attention" | "window" | "hybrid":
                return write_replay_model(self._folder / f"{model}.gguf", model)

    def _fetch_optional(self, source: str) -> str:
        if source not in self._unavailable:
            try:
                return self._hub.fetch(source).model
            except SourceError as error:
                self._unavailable[source] = f"for want of {source}. {error.message}"
        raise UnavailableError(self._unavailable[source])
