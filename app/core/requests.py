"""Generation requests in a form that belongs to no dialect. Every API's body becomes one."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from app.core.prompt import Prompt
from app.core.sampling import Stopping

Role = Literal["system", "developer", "user", "assistant", "tool"]
ReasoningPlace = Literal["apart", "content", "both"]
JsonSchema = Mapping[str, Any]


@dataclass(frozen=True, slots=True, kw_only=True)
class _Attached:
    # An unreadable attachment is replaced by a note if it is history, and refused if it is new.
    is_history: bool = False


@dataclass(frozen=True, slots=True)
class ImageUrl(_Attached):
    """An image, as a data URL or as a URL on a host that the operator allows."""

    url: str


@dataclass(frozen=True, slots=True)
class File(_Attached):
    """An attached file that has not yet been decoded."""

    # A data URL, or bare base64.
    data: str
    name: str
    # Its place in the request's body.
    param: str


@dataclass(frozen=True, slots=True)
class Pdf(_Attached):
    """A `File` that has turned out to be a PDF. How it is read depends on the model."""

    data: bytes
    digest: bytes
    name: str
    param: str


@dataclass(frozen=True, slots=True)
class Unreadable(_Attached):
    """A part that no model here can read, such as audio."""

    kind: str
    param: str
    # The rest of the error message after the param: the cause, then the fix.
    problem: str


Attachment = ImageUrl | File | Pdf | Unreadable
Part = str | Attachment


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call that the model made to one of the request's tools."""

    id: str
    name: str
    # JSON text.
    arguments: str
    # As in `Message`, for a dialect that lists calls apart from their message.
    source: int | None = field(default=None, compare=False)


@dataclass(frozen=True, slots=True)
class Message:
    """One message of a conversation."""

    role: Role
    # Only text and images are left by the time that a template sees it.
    content: tuple[Part, ...] = ()
    name: str | None = None
    reasoning: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    # Its index in the client's list: negative if it comes from a stored response, and None if it
    # comes from another field. A joined message also has one for each part of its content.
    source: int | None = field(default=None, compare=False)
    part_sources: tuple[int | None, ...] = field(default=(), compare=False)

    def at(self, source: int) -> "Message":
        """The message, marked as having come from this index of the client's list."""
        calls = tuple(replace(call, source=source) for call in self.tool_calls)
        return replace(self, source=source, tool_calls=calls)

    @staticmethod
    def joined(pieces: Sequence["Message"]) -> "Message":
        """Joins several messages of the same role into one."""
        return Message(
            pieces[0].role,
            tuple(part for piece in pieces for part in piece.content),
            reasoning="\n".join(piece.reasoning for piece in pieces if piece.reasoning) or None,
            tool_calls=tuple(call for piece in pieces for call in piece.tool_calls),
            source=pieces[0].source,
            part_sources=tuple(piece.source for piece in pieces for _ in piece.content),
        )


def count_instructions(messages: Sequence[Message]) -> int:
    """The number of system and developer messages that open a conversation."""
    others = (at for at, each in enumerate(messages) if each.role not in ("system", "developer"))
    return next(others, len(messages))


def newest_user_index(messages: Sequence[Message]) -> int:
    """The index of the last user message, or -1 if there is none."""
    return max((at for at, message in enumerate(messages) if message.role == "user"), default=-1)


@dataclass(frozen=True, slots=True)
class Tool:
    """A function that the model may call. A `strict` one is refused if it cannot be enforced."""

    name: str
    description: str = ""
    parameters: JsonSchema = field(default_factory=dict)
    strict: bool = False
    # The `source` of the message that brought it into the conversation, if one did.
    added_at: int | None = None
    # The model is not shown it until a message adds it.
    is_deferred: bool = False
    # A Lark grammar for the string parameter `input`, which a JSON schema cannot hold.
    input_grammar: str | None = None


@dataclass(frozen=True, slots=True)
class NamedTool:
    """A `tool_choice` that forces a call to this tool."""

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
    # A strict schema is refused if a keyword cannot be enforced. Unless this is false, required
    # properties keep the schema's order.
    strict: bool | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class GenerationRequest:
    """The settings that chats and completions share."""

    # None asks for the default model.
    model: str | None = None
    n: int = 1
    # The fields of `Sampling` that the caller set; the model's defaults fill in the rest.
    sampling: Mapping[str, Any] = field(default_factory=dict)
    # Each token of such a text gets its bias, as if it were in `logit_bias`.
    text_bias: Mapping[str, float] = field(default_factory=dict)
    # The dialect's own defaults, for what neither the caller nor the model has set.
    fallback_sampling: Mapping[str, Any] = field(default_factory=dict)
    stopping: Stopping = field(default_factory=Stopping)
    output_format: OutputFormat | None = None
    # The number of alternatives for each token. None reports no log-probabilities.
    logprobs: int | None = None
    # As in `Generate`.
    prediction: str = ""
    cache_salt: str = ""
    min_chunk_tokens: int = 1
    profile: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class ChatRequest(GenerationRequest):
    """A conversation to continue. The model's chat template turns it into a prompt."""

    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None
    thinking_budget: int | None = None
    include_reasoning: bool = True
    # Whether the reply has its reasoning apart, inside the content between its tags, or both.
    reasoning_place: ReasoningPlace = "apart"
    # None continues the last message if it is the assistant's and has no tool calls.
    continue_final_message: bool | None = None
    add_generation_prompt: bool = True
    # Drop the oldest turns of a conversation that is too long, instead of refusing it.
    truncate: bool = False
    # The context that the caller counts on. Nothing is dropped to fit a smaller one.
    expected_context: int = 0
    # End the reply with its prompt, as llama-server does.
    verbose: bool = False
    # The kinds of history that the dialect left out, as only another server could read them.
    skipped_history: frozenset[str] = frozenset()

    def parts(self) -> Iterator[Part]:
        return (part for message in self.messages for part in message.content)


@dataclass(frozen=True, slots=True, kw_only=True)
class CompletionRequest(GenerationRequest):
    """Raw prompts to continue or to score. No chat template is applied."""

    # Choice `i` of prompt `p` has the index `p * n + i`.
    prompts: Sequence[str | list[int] | Prompt]
    suffix: str | None = None
    echo: bool = False
    # As in `Generate`.
    post_sampling: bool = False
    # Also report the tokens: the prompt's in an `Echo` with no scores, and the reply's as ids.
    with_tokens: bool = False
    # With no limit from the caller or the model, run to the context's end, and not to OpenAI's.
    is_open_ended: bool = False
