"""A chat template, together with what trial renders have shown that it can do."""

from app.chat.formats.reasoning import ReasoningFormat
from app.chat.formats.spec import Specials
from app.chat.templates.escaping import Escaper
from app.chat.templates.reasoning_support import ReasoningSupport
from app.chat.templates.tool_support import ToolSupport
from app.chat.templates.trial import TrialRenderer, TurnDict
from app.core.call_syntax import ToolFormat
from app.core.loading import VocabularyInfo

# A placeholder can repeat a token hundreds of times, and its start is enough to know it by.
_PLACEHOLDER_START = 32


class ChatTemplate:
    """A compiled template, with the roles that it takes and its tool and reasoning formats."""

    def __init__(
        self,
        source: str,
        vocabulary: VocabularyInfo,
        time_limit: float,
        tool_format: str | ToolFormat | None,
    ) -> None:
        trial = TrialRenderer(source, vocabulary, time_limit)
        self.render, self.turn = trial.render, trial.turn

        self.has_system = trial.shows("system", "user")
        self.has_developer = "developer" in source and trial.shows("developer", "user")
        self.has_late_system = trial.shows("system", "user", "system", "user") and trial.shows(
            "system", "system", "user", "assistant", "system", "user"
        )
        self.repeats_roles = trial.shows("user", "user", "assistant", "assistant", "user")
        self.needs_user_first = trial.shows("user", "assistant", "user") and not trial.prompt(
            trial.turn("assistant", "sample"), trial.question
        )
        self.takes_empty_reply = bool(
            trial.prompt(trial.question, trial.turn("assistant", ""), trial.question)
        )
        answered = trial.history(trial.question, trial.turn("assistant", "sample-text"))
        self.ends_with_break = "sample-text\n" in answered
        self.image_placeholder = _image_placeholder(trial)

        self.tools = ToolSupport(trial, tool_format)
        self.format_name, self.format = self.tools.format_name, self.tools.format
        self.thinking = ReasoningSupport(trial, self.tools, vocabulary)
        self.reasoning, self.expects_reasoning = self.thinking.format, self.thinking.is_expected

        literals = self.format.literals() + (self.reasoning.literals() if self.reasoning else [])
        self.specials = Specials(vocabulary, literals)
        # llama.cpp classes some tokens that frame messages, such as <|start|>, as markers.
        framing = (token for token in vocabulary.marker_tokens if token.startswith("<|"))
        placeholder = self.image_placeholder[:_PLACEHOLDER_START]
        self.escaper = Escaper([*vocabulary.control_tokens, *framing, placeholder], source)
        self.hidden_tags = _hidden_tags(trial, self.reasoning, self.escaper)


def _hidden_tags(
    trial: TrialRenderer, tags: ReasoningFormat | None, escaper: Escaper
) -> ReasoningFormat | None:
    """Tags that it would strip from an earlier reply, or refuse, but cannot find once escaped."""
    if not (tags and tags.open) or escaper.escape_text(both := tags.open + tags.close) == both:
        return None
    reply = trial.turn("assistant", f"{tags.open}sample-thought{tags.close}sample-text")
    return None if "sample-thought" in trial.prompt(trial.question, reply, trial.question) else tags


def _image_placeholder(trial: TrialRenderer) -> str:
    def rendered(*parts: TurnDict) -> str:
        return trial.history({"role": "user", "content": list(parts)})

    image, text = {"type": "image"}, {"type": "text", "text": "sample-text"}
    after_text = rendered(text, image, text).partition("sample-text")[2]
    between = after_text.partition("sample-text")[0].strip()
    # A template that takes only strings prints the list, with its quotes.
    if "'" in between or '"' in between:
        return ""
    # Some wrap each text, and then what lies between two is more than the image.
    stands_alone = between in rendered(image, text) and between in rendered(text, image)
    return between if stands_alone else ""
