"""Describes a model in Ollama's terms, from its files and settings. It never loads one."""

import hashlib
import json
from contextlib import suppress
from typing import Any

from app.api.delivery import Json
from app.chat.formats.reasoning import format_in_template
from app.config.files import read_text
from app.config.model import ModelSettings
from app.core.errors import ConfigError
from app.core.status import ModelStatus
from app.hub.facts import ModelFacts
from app.pool.names import Target
from app.pool.placement.sizing import task_of
from app.pool.pool import Pool

# Continue sends a suffix only to a model whose template has this Go variable.
_GAP_NOTE = "{# /api/generate fills in the middle, given a .Suffix #}"
_OPTION_NAMES = {"max_tokens": "num_predict"}


class ModelCard:
    """One model, as `tags`, `ps` and `show` present it."""

    def __init__(self, settings: ModelSettings, status: ModelStatus, files: ModelFacts) -> None:
        self._settings = settings
        self._status = status
        self._files = files
        self._header = files.header
        self._family = files.header.architecture or status.architecture or ""

    @classmethod
    async def read(cls, pool: Pool, target: Target) -> "ModelCard":
        """A model whose files cannot be read is still described. Its first request says why."""
        return cls(target.settings, pool.status(target.id), await pool.facts(target.id))

    def summary(self, name: str) -> Json:
        files = self._files
        # Hashing the weights would take minutes, and clients only compare and shorten a digest.
        identity = f"{self._settings.source} {files.size} {files.modified}"
        return {
            "name": name,
            "model": name,
            "modified_at": files.modified,
            "size": files.size,
            "digest": hashlib.sha256(identity.encode(errors="replace")).hexdigest(),
            "details": self._details(),
            "capabilities": self._capabilities(self._template()),
        }

    def in_full(self, name: str) -> Json:
        template, options = self._template(), self._options()
        modelfile = [f"FROM {name}", *(f"PARAMETER {key} {value}" for key, value in options)]
        own, capabilities = self._files.defaults, self._capabilities(template)
        if own.system:
            modelfile.append(f'SYSTEM """{own.system}"""')
        return {
            "system": own.system,
            "messages": [{"role": role, "content": text} for role, text in own.messages],
            "modelfile": "\n".join(modelfile) + "\n",
            "parameters": "\n".join(f"{key:<30} {value}" for key, value in options),
            "template": _GAP_NOTE + template if "insert" in capabilities else template,
            "details": self._details(),
            "model_info": self._model_info(),
            "capabilities": capabilities,
            "modified_at": self._files.modified,
        }

    @property
    def _parameters(self) -> int:
        return self._files.parameters or self._status.parameters or 0

    @property
    def _context(self) -> int:
        """Clients size their prompts by this, so it is the context that is served, once known."""
        limits = self._files.defaults.context, self._header.trained_context
        return self._status.context or min(filter(None, limits), default=0)

    def _details(self) -> Json:
        return {
            "parent_model": "",
            "format": "gguf",
            "family": self._family,
            "families": [self._family] if self._family else [],
            "parameter_size": _shortened(self._parameters),
            "quantization_level": self._header.quantization or self._status.quantization or "",
            "context_length": self._context,
            "embedding_length": self._header.embedding_size,
        }

    def _model_info(self) -> Json:
        info = self._header.without_templates()
        info |= {"general.architecture": self._family, "general.parameter_count": self._parameters}
        if self._context:
            info[f"{self._family}.context_length"] = self._context
        return info

    def _template(self) -> str:
        settings = self._settings
        if settings.chat_template_file:
            # One model's missing file must not fail the list. Its first chat says what is wrong.
            with suppress(ConfigError):
                return read_text(settings.chat_template_file)
        return settings.chat_template or self._header.chat_template

    def _options(self) -> list[tuple[str, str]]:
        own = self._files.defaults
        chosen: dict[str, Any] = {
            **own.sampling,
            "max_tokens": own.max_tokens,
            "stop": own.stop,
            **self._settings.defaults.model_dump(exclude_defaults=True, exclude={"truncate"}),
            "num_ctx": self._settings.context or own.context,
        }
        return [
            (_OPTION_NAMES.get(key, key), json.dumps(each, ensure_ascii=False))
            for key, value in chosen.items()
            if value is not None
            for each in (value if isinstance(value, tuple) else [value])
        ]

    def _capabilities(self, template: str) -> list[str]:
        if (task := self._status.task or task_of(self._header, self._settings)) != "generate":
            return ["embedding"] if task == "embed" else []
        optional = {
            "insert": self._header.has_infill,
            "vision": self._status.vision or self._files.has_projector,
            "thinking": format_in_template(template),
        }
        # A template that knows no tools is given a generic format, so every model takes them.
        return ["completion", "tools", *(name for name, present in optional.items() if present)]


def _shortened(count: int) -> str:
    if count >= 10**9:
        return f"{count / 10**9:.1f}B"
    return f"{count / 10**6:.2f}M" if count else ""
