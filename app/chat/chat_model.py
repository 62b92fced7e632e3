"""Ties the chat stages together for one model: template, grammar and parser."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from jinja2 import TemplateSyntaxError
from msgspec import structs

from app.chat.end_tokens import end_ids
from app.chat.formats.choice import chosen_format
from app.chat.formats.reasoning import EFFORT_BUDGETS
from app.chat.formats.spec import ReplySpec
from app.chat.formats.tools import GENERIC
from app.chat.grammar.constraints import check_size, output_grammar
from app.chat.grammar.reply import reply_grammar
from app.chat.parsers.reply import ReplyParser
from app.chat.templates.boundaries import BoundaryFinder
from app.chat.templates.escaping import IMAGE, unescape
from app.chat.templates.rendering import PromptRenderer, Rendered, wants_thinking
from app.chat.templates.sandbox import RenderError, RenderTimeoutError
from app.chat.templates.template import ChatTemplate
from app.config.files import read_text
from app.config.model import ModelSettings
from app.config.settings import Limits
from app.core.call_syntax import ID, ToolFormat
from app.core.errors import ConfigError, ContextOverflowError, InvalidRequestError, ModelLoadError
from app.core.loading import ModelInfo
from app.core.prompt import Image, Prompt
from app.core.requests import ChatRequest, ImageUrl, Message, NamedTool, Tool
from app.core.sampling import Grammar, Thinking

logger = logging.getLogger(__name__)

_CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
# Text that exceeds both limits cannot fit, so it is not rendered. The worker checks the rest.
_CHARACTERS_PER_TOKEN = 64
_ALWAYS_RENDERED = 2**22
_MAX_REASON_LENGTH = 300


class UnplacedImageError(InvalidRequestError):
    """The template left out an image, so the same chat might render with fewer."""


@dataclass(frozen=True, slots=True)
class PreparedChat:
    """A rendered chat: what the worker needs to generate a reply, and what parses that reply."""

    prompt: Prompt
    # The prompt as text, with `<image>` for each image.
    text: str
    grammar: Grammar | None
    thinking: Thinking | None
    spec: ReplySpec
    # As it was rendered: with its defaults, and without what had to be left out.
    request: ChatRequest

    def parser(self, choice: int) -> ReplyParser:
        return ReplyParser(self.spec, choice)


class ChatModel:
    """A loaded model's compiled templates. It never changes, so any thread may call `prepare`."""

    def __init__(self, info: ModelInfo, settings: ModelSettings, limits: Limits) -> None:
        self._info = info
        self._limits = limits
        self._boundaries = BoundaryFinder(info.vocabulary)
        self._may_continue = settings.defaults.continue_final_message
        override = _override(settings)
        if not override and not info.chat_template:
            logger.warning("%s has no chat template, so ChatML is used.", settings.source)
        self.template_source = override or info.chat_template or _CHATML
        tool_format = chosen_format(settings.tool_format)
        self.template = self._compile(self.template_source, tool_format)
        self._tool_template = self.template
        if info.tool_template and not override:
            self._tool_template = self._compile(info.tool_template, tool_format)
        if sample := self._tool_template.tools.unknown_call:
            logger.warning(
                "The chat template of %s writes tool calls in a form that Corral does not know, so "
                "the model is asked for another, and will call tools less well. Describe the form "
                "in a `tool_format` table, as docs/chat.md shows. A call looks like this: %r",
                settings.source,
                sample,
            )
        # The end tokens that the worker does not know of, without tools and with them.
        self.end_ids = end_ids(self.template, info, has_tools=False)
        self.tool_end_ids = end_ids(self._tool_template, info, has_tools=True)

    def prepare(self, request: ChatRequest, images: Mapping[str, Image]) -> PreparedChat:
        self._check_length(request)
        if request.continue_final_message is None and not self._may_continue:
            request = replace(request, continue_final_message=False)
        tools = self._callable_tools(request)
        template = self._tool_template if tools else self.template
        renderer = PromptRenderer(template, request)
        try:
            rendered = self._render(renderer)
            spec = ReplySpec(
                specials=template.specials,
                reasoning=template.reasoning,
                phase=rendered.phase,
                continues=rendered.continues,
                is_padded=rendered.is_padded,
                ends_with_break=template.ends_with_break,
                format=template.format,
                is_generic=template.tools.format_name == GENERIC,
                tools=tools,
                tool_choice=request.tool_choice,
                parallel_tool_calls=request.parallel_tool_calls,
                output_format=request.output_format,
            )
            grammar = self._grammar(template, spec, request)
        except RecursionError:
            raise InvalidRequestError("The request is nested too deeply.") from None
        placed = self._images(request, images, rendered)
        segments = template.escaper.segments(rendered.text, iter(placed))
        boundaries = self._boundaries.find(rendered.text, renderer.labels, request.messages)
        return PreparedChat(
            prompt=Prompt(segments, param="messages", boundaries=boundaries),
            text=_readable(rendered.text),
            grammar=grammar,
            thinking=_describe_thinking(template, spec, request),
            spec=spec,
            request=request,
        )

    def next_prompt(
        self, chat: PreparedChat, text: str, messages: tuple[Message, ...]
    ) -> Prompt | None:
        """The prompt for `messages`, which end with the reply `text` to `chat` and a question.

        Its last boundary starts that question. It is None if it is known to go on from the reply,
        which is cached, or if the template refuses it.
        """
        spec, (reply, question) = chat.spec, messages[-2:]
        request = replace(
            chat.request,
            messages=messages,
            continue_final_message=False,
            add_generation_prompt=True,
        )
        template = self._tool_template if spec.tools else self.template
        renderer = PromptRenderer(template, request)
        try:
            rendered = renderer.render().text
        except (RenderError, RenderTimeoutError):
            return None
        images = [each for each in chat.prompt.segments if isinstance(each, Image)]
        # Otherwise the cache may hold more than the client was given: hidden reasoning, empty tags
        # or whitespace. The worker then compares the tokens.
        is_verbatim = not (spec.reasoning or spec.is_padded or spec.answers_in_json)
        goes_on = is_verbatim and _readable(rendered).startswith(chat.text + text.rstrip())
        if goes_on or rendered.count(IMAGE) != len(images):
            return None
        boundaries = []
        for each in self._boundaries.find(rendered, renderer.labels, messages):
            # The client may yet send the reply back otherwise, or send another of its choices.
            boundaries.append(
                structs.replace(each, is_anchor=True) if each.message == reply.source else each
            )
            if each.message == question.source:
                segments = template.escaper.segments(rendered, iter(images))
                return Prompt(segments, boundaries=boundaries)
        return None

    def _compile(self, source: str, tool_format: str | ToolFormat | None) -> ChatTemplate:
        advice = "Give the model another with `chat_template` or `chat_template_file`."
        try:
            time_limit = self._limits.template_time
            return ChatTemplate(source, self._info.vocabulary, time_limit, tool_format)
        except TemplateSyntaxError as error:
            raise ModelLoadError(
                f"The chat template has an error on line {error.lineno}: {error.message} {advice}"
            ) from None
        except RenderTimeoutError:
            raise ModelLoadError(
                f"The chat template runs past limits.template_time on a sample. {advice}"
            ) from None

    def _check_length(self, request: ChatRequest) -> None:
        context = self._info.context
        characters = sum(len(part) for part in request.parts() if isinstance(part, str))
        if characters > max(context * _CHARACTERS_PER_TOKEN, _ALWAYS_RENDERED):
            at_least = characters // _CHARACTERS_PER_TOKEN
            raise ContextOverflowError.of(context, f"more than {at_least}", "messages")

    def _callable_tools(self, request: ChatRequest) -> tuple[Tool, ...]:
        tools, choice = request.tools, request.tool_choice
        described = [(tool.name, tool.description, tool.parameters) for tool in tools]
        if tools:
            check_size(described, self._limits, "tools")
        for name, count in Counter(tool.name for tool in tools).items():
            if count > 1 or not name.isprintable() or name != name.strip() or not name:
                raise InvalidRequestError(
                    f"Each tool needs a name of its own in printable text, unlike {name!r}.",
                    param="tools",
                )
        if isinstance(choice, NamedTool):
            tools = tuple(tool for tool in tools if tool.name == choice.name)
        if not tools and choice not in ("auto", "none"):
            wanted = f"the tool {choice.name!r}" if isinstance(choice, NamedTool) else "a tool"
            raise InvalidRequestError(
                f"'tool_choice' asks for {wanted}, which 'tools' does not hold.",
                param="tool_choice",
            )
        return () if choice == "none" else tools

    def _render(self, renderer: PromptRenderer) -> Rendered:
        try:
            return renderer.render()
        except RenderError as error:
            reason = unescape(str(error))[:_MAX_REASON_LENGTH]
            raise InvalidRequestError(
                f"This model's chat template refused the request: {reason}", param="messages"
            ) from None
        except RenderTimeoutError:
            raise InvalidRequestError(
                f"The chat template ran for over {self._limits.template_time:g} s. "
                "Send fewer messages, or raise limits.template_time.",
                param="messages",
            ) from None

    def _grammar(
        self, template: ChatTemplate, spec: ReplySpec, request: ChatRequest
    ) -> Grammar | None:
        output = request.output_format
        bare = output_grammar(output, self._limits) if output else None
        # A model whose vocabulary merely has reasoning tags may not reason before a constrained
        # answer.
        if spec.phase == "before" and not (template.expects_reasoning or wants_thinking(request)):
            is_free = not output and request.tool_choice == "auto"
            spec = spec if is_free else replace(spec, reasoning=None)
        has_extras = self._info.vocabulary.marker_tokens or spec.is_padded or spec.ends_with_break
        if spec.tools or (output and spec.reasoning) or (spec.answers_in_json and has_extras):
            return reply_grammar(spec)
        return bare

    def _images(
        self, request: ChatRequest, images: Mapping[str, Image], rendered: Rendered
    ) -> list[Image]:
        placed = [images[part.url] for part in request.parts() if isinstance(part, ImageUrl)]
        if placed and not self._info.vision:
            raise InvalidRequestError(
                "This model takes no images. Use a vision model, with its `projector`.",
                param="messages",
            )
        if rendered.text.count(IMAGE) != len(placed):
            raise UnplacedImageError(
                "This model's chat template has no place for one of the images. "
                "Send images in user messages.",
                param="messages",
            )
        return placed


def _readable(rendered: str) -> str:
    return unescape(rendered.replace(IMAGE, "<image>"))


def _override(settings: ModelSettings) -> str | None:
    if settings.chat_template_file is None:
        return settings.chat_template
    try:
        return read_text(settings.chat_template_file)
    except ConfigError as error:
        raise ModelLoadError(error.message) from None


def _describe_thinking(
    template: ChatTemplate, spec: ReplySpec, request: ChatRequest
) -> Thinking | None:
    """Tells the worker how a reply sets its reasoning apart, and how long that may be."""
    reasoning = spec.reasoning
    if reasoning is None:
        return None
    may_reason = spec.phase != "after"
    # Reasoning may merely mention a call's tag, so only a tool's name after it ends the reasoning.
    calls = ((o + tool.name).partition(ID)[0] for o, _ in spec.tagged_heads for tool in spec.tools)
    frames = {each.replace(ID, "json") for each in reasoning.literals()} - {"", *reasoning.opens}
    if not reasoning.answer and not may_reason:
        frames -= set(reasoning.closes)
    return Thinking(
        start="reasoning" if spec.phase == "inside" else "answer" if spec.continues else "between",
        opens=reasoning.opens if may_reason or reasoning.answer else (),
        closes=reasoning.closes,
        calls=tuple(dict.fromkeys(calls)) if may_reason else (),
        frames=tuple(sorted(frames)),
        budget=_thinking_budget(template, request) if may_reason else None,
        # In a reply of several messages, the next could be more reasoning. So the answer's header
        # is forced too, unless a call may follow.
        closing=reasoning.closing + ("" if spec.tools else reasoning.answer),
    )


def _thinking_budget(template: ChatTemplate, request: ChatRequest) -> int | None:
    if wants_thinking(request) is False:
        return 0
    tokens = request.thinking_budget
    if tokens is None and not template.thinking.effort_variable:
        return EFFORT_BUDGETS.get(request.reasoning_effort or "")
    return None if tokens is None or tokens < 0 else tokens
