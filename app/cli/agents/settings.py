"""What each coding agent needs to be told about a server, and where it reads that from."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# The agents read the key from here when they start, so that no file holds it.
KEY_VARIABLE = "CORRAL_API_KEY"
# Agents keep this much of the context free for a reply. Their own 32,000 would leave little else.
_MOST_REPLY_TOKENS = 16_384
_REPLY_SHARE = 8

# None removes a key that an earlier run may have written.
AgentSettings = dict[str, Any]


@dataclass(frozen=True, slots=True, kw_only=True)
class Endpoint:
    """A loaded model on a running server."""

    # Without `/v1`.
    url: str
    needs_key: bool
    model: str
    context: int
    vision: bool

    @property
    def reply_tokens(self) -> int:
        return min(self.context // _REPLY_SHARE, _MOST_REPLY_TOKENS)


@dataclass(frozen=True, slots=True, kw_only=True)
class Agent:
    """A coding agent. Corral's settings get a file of their own, beside the agent's usual one."""

    title: str
    settings: Callable[[Endpoint], AgentSettings]
    # The variable that moves the agent's folder, its default, and the file's path inside it.
    folder_variable: str
    default_folder: str
    file: str
    # Starts the agent with the file at `{path}`.
    command: str
    # With less, its opening prompt and its reserve for a summary leave little room for work.
    least_context: int

    def path(self) -> Path:
        folder = os.environ.get(self.folder_variable) or self.default_folder
        return Path(folder, self.file).expanduser().absolute()


def _codex(endpoint: Endpoint) -> AgentSettings:
    return {
        "model": endpoint.model,
        "model_provider": "corral",
        "model_context_window": endpoint.context,
        "model_auto_compact_token_limit": endpoint.context - 2 * endpoint.reply_tokens,
        # Only OpenAI can run this tool.
        "web_search": "disabled",
        "model_providers": {
            "corral": {
                "name": "Corral",
                "base_url": f"{endpoint.url}/v1",
                "wire_api": "responses",
                "model_catalog_url": f"{endpoint.url}/codex/models",
                "env_key": KEY_VARIABLE if endpoint.needs_key else None,
            }
        },
    }


def _claude(endpoint: Endpoint) -> AgentSettings:
    # Side tasks and subagents ask for a model by its family.
    families = ("FABLE", "OPUS", "SONNET", "HAIKU")
    return {
        "apiKeyHelper": f"printenv {KEY_VARIABLE}" if endpoint.needs_key else "echo none",
        "env": {
            "ANTHROPIC_BASE_URL": endpoint.url,
            "ANTHROPIC_MODEL": endpoint.model,
            **{f"ANTHROPIC_DEFAULT_{family}_MODEL": endpoint.model for family in families},
            "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(endpoint.context),
            "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(endpoint.reply_tokens),
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        },
    }


def _opencode(endpoint: Endpoint) -> AgentSettings:
    model = {
        "limit": {"context": endpoint.context, "output": endpoint.reply_tokens},
        "modalities": {
            "input": ["text", "image"] if endpoint.vision else ["text"],
            "output": ["text"],
        },
    }
    return {
        "model": f"corral/{endpoint.model}",
        "small_model": f"corral/{endpoint.model}",
        "provider": {
            "corral": {
                "name": "Corral",
                "npm": "@ai-sdk/openai-compatible",
                "options": {
                    "baseURL": f"{endpoint.url}/v1",
                    "apiKey": f"{{env:{KEY_VARIABLE}}}" if endpoint.needs_key else None,
                },
                "models": {endpoint.model: model},
            }
        },
    }


AGENTS = {
    "codex": Agent(
        title="Codex",
        settings=_codex,
        folder_variable="CODEX_HOME",
        default_folder="~/.codex",
        file="corral.config.toml",
        command="codex --profile corral",
        least_context=32_768,
    ),
    "claude": Agent(
        title="Claude Code",
        settings=_claude,
        folder_variable="CLAUDE_CONFIG_DIR",
        default_folder="~/.claude",
        file="corral.json",
        command="claude --settings {path}",
        least_context=65_536,
    ),
    "opencode": Agent(
        title="opencode",
        settings=_opencode,
        folder_variable="XDG_CONFIG_HOME",
        default_folder="~/.config",
        file="opencode/corral.json",
        command="OPENCODE_CONFIG={path} opencode",
        least_context=32_768,
    ),
}
