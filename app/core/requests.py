"""What every dialect's generation request becomes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from app.core.access import RequestRecord
from app.core.caveats import Caveats
from app.core.sampling import Stopping

Role = Literal["system", "developer", "user", "assistant", "tool"]
JsonSchema = Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Caller:
    """Who is asking: the name of an API key, never the key."""

    name: str = "anonymous"
    request_id: str = ""
    record: RequestRecord = field(default_factory=RequestRecord, compare=False)
    caveats: Caveats = field(default_factory=Caveats, compare=False)


@dataclass(frozen=True, slots=True)
class ImageUrl:
    """A data URL, or a remote one on a host that the operator allows."""

    url: str


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    # JSON text.
    arguments: str


@dataclass(frozen=True, slots=True)
class Message:
    role: Role
    content: tuple[str | ImageUrl, ...] = ()
    name: str | None = None
    reasoning: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str = ""
    parameters: JsonSchema = field(default_factory=dict)
    strict: bool = False


@dataclass(frozen=True, slots=True)
class NamedTool:
    name: str


ToolChoice = Literal["auto", "none", "required"] | NamedTool


@dataclass(frozen=True, slots=True)
class OutputFormat:
    """A constraint on the reply's content. `json_object` is the schema {"type": "object"}."""

    kind: Literal["json_schema", "gbnf", "regex"]
    value: JsonSchema | str
    # The request field that asked for it.
    param: str
    grammar_root: str = "root"


@dataclass(frozen=True, slots=True, kw_only=True)
class GenerationRequest:
    # None asks for the default model.
    model: str | None = None
    n: int = 1
    # The fields of `Sampling` that the caller set; the model's defaults fill in the rest.
    sampling: Mapping[str, Any] = field(default_factory=dict)
    stopping: Stopping = field(default_factory=Stopping)
    output_format: OutputFormat | None = None
    # Alternatives per token; None reports no log-probabilities.
    logprobs: int | None = None
    cache_salt: str = ""
    min_chunk_tokens: int = 1
    profile: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class ChatRequest(GenerationRequest):
    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None
    thinking_budget: int | None = None
    include_reasoning: bool = True
    # None continues the last message if it is the assistant's and has no tool calls.
    continue_final_message: bool | None = None
    add_generation_prompt: bool = True


@dataclass(frozen=True, slots=True, kw_only=True)
class CompletionRequest(GenerationRequest):
    # Choice `i` of prompt `p` has the index `p * n + i`.
    prompts: tuple[str | tuple[int, ...], ...]
    suffix: str | None = None
    echo: bool = False
