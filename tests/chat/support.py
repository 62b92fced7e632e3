"""Small models for the chat layer: a template, a byte vocabulary and a real grammar matcher."""

import random
import re
from dataclasses import dataclass, field

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from app.chat.chat_model import ChatModel
from app.config.model import ModelSettings
from app.config.settings import Limits
from app.core.events import Piece
from app.core.loading import ModelInfo, VocabularyInfo
from app.core.replies import ReasoningDelta, TextDelta, ToolCallArguments, ToolCallStart
from app.core.requests import ChatRequest, Message, OutputFormat, Tool
from app.engine.kv.prefix_tree import common_length

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
THINKER = CHATML + "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
OPEN_THINKER = CHATML + "{% if add_generation_prompt %}<think>{{ '\n' }}{% endif %}"
STRICT = (
    "{% for m in messages %}"
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('system first') }}{% endif %}"
    "{% if loop.previtem and loop.previtem.role == m.role %}{{ raise_exception('alternate') }}"
    "{% endif %}({{ m.role }}:{{ m.content }}){% endfor %}"
)
HARMONY = (
    "{# <|channel|>analysis<|message|> #}Reasoning: {{ reasoning_effort or 'medium' }}"
    "{% for m in messages %}<|start|>{{ m.role }}"
    "{% if m.role == 'assistant' %}<|channel|>final{% endif %}<|message|>{{ m.content }}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
# Templates whose replies are several messages, each with no more than it takes to be recognised.
MESSAGE_TEMPLATES = {
    "harmony": HARMONY,
    "muse": "{# to=self<|message|> <|eom|> #}" + CHATML,
    "solar": "{# <|begin|>assistant<|think|> <|end|> <|content|> #}" + CHATML,
    "inkling": "{# <|content_thinking|> <|content_text|> #}" + CHATML,
    "functionary-v3.2": "{# >>>all #}" + CHATML,
}
STOCK = Tool(
    "stock",
    parameters={"type": "object", "properties": {"sku": {"type": "string"}}, "required": ["sku"]},
)

# Whatever looks like a special token in a template or a format.
SPECIAL = re.compile(
    r'\uff5cDSML\uff5c|<\uff5c[\w▁]+\uff5c>|<\|[\w":]+\|?>|<\w+\|>|\[/?[A-Z_]{4,}\]'
    r"|</?(?:\w+[:|])?(?:think|tool_calls?|tool_sep|arg_key|arg_value)(?::\w+)?>|\]<\]minimax\[>\["
)
# Tokens that cross the boundaries of a grammar's lexemes, as a real vocabulary's do.
_MERGED = ['{"', '":', '",', '"}', "}}", "}\n", ">\n", "\n\n", "\n<", "</", '="', '">', "><", " <"]
_END = "<|im_end|>"


class Model:
    def __init__(
        self,
        template=CHATML,
        *,
        control=("<|im_start|>",),
        markers=("<think>", "</think>", "<tool_call>", "</tool_call>"),
        limits=None,
        info=None,
        **settings,
    ):
        specials = list(dict.fromkeys([_END, *control, *markers]))
        self._texts = [bytes([n]) for n in range(256)] + [t.encode() for t in _MERGED + specials]
        self._special_ids = {text: 256 + len(_MERGED) + n for n, text in enumerate(specials)}
        self._end = self._special_ids[_END]
        self._splitter = re.compile(f"({'|'.join(map(re.escape, specials))})")
        vocabulary = VocabularyInfo(
            size=len(self._texts),
            bos="<s>",
            eos=_END,
            control_tokens={t: self._special_ids[t] for t in (_END, *control)},
            marker_tokens={t: self._special_ids[t] for t in markers if t not in (_END, *control)},
            end_tokens=(_END,),
        )
        facts = {"task": "generate", "architecture": "test", "parameters": 0, "quantization": "F32"}
        sizes = {"context": 4096, "cache_tokens": 4096, "embedding_size": 8}
        self.chat = ChatModel(
            ModelInfo(
                **facts, **sizes, vocabulary=vocabulary, chat_template=template, **info or {}
            ),
            ModelSettings(source="test", **settings),
            limits or Limits(),
        )
        source = _Bytes(self._texts, self._end, list(self._special_ids.values()))
        self._tokenizer = LLTokenizer(TokenizerWrapper(source), slices=[])

    def prepare(self, *messages, images=None, **fields):
        request = ChatRequest(messages=messages or (say("user", "Hi"),), **fields)
        return self.chat.prepare(request, images or {})

    def pieces(self, text):
        """A piece for each character, and for each special token that `text` spells."""
        pieces = []
        for index, part in enumerate(self._splitter.split(text)):
            pieces += [Piece(part, special=True)] if index % 2 else map(Piece, part)
        return pieces

    def allows(self, grammar, text):
        matcher = self._matcher(grammar)
        ids = self._ids(text)
        return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()

    def can_start(self, grammar, text):
        ids = self._ids(text)
        return self._matcher(grammar).try_consume_tokens(ids) == len(ids)

    def can_write(self, grammar, text):
        """As `allows`, but through the masks and forced tokens that the engine asks for."""
        matcher = self._matcher(grammar)
        for token in self._ids(text):
            matcher.compute_ff_tokens()
            matcher.compute_bitmask()
            assert matcher.consume_token(token), matcher.get_error()
        return matcher.is_accepting()

    def forced(self, grammar, text=""):
        """The text that the grammar leaves no choice about, after `text`."""
        matcher = self._matcher(grammar)
        assert matcher.consume_tokens(self._ids(text))
        return matcher.compute_ff_bytes().decode()

    def babble(self, grammar, seed):
        """The pieces of a reply made of random allowed tokens, or None if it runs on."""
        matcher, chance, tokens = self._matcher(grammar), random.Random(seed), []
        for _ in range(600):
            mask = matcher.compute_logit_bias()
            assert not matcher.is_error(), matcher.get_error()
            allowed = [token for token in range(len(self._texts)) if mask[token]]
            # Punctuation and special tokens end things, so favouring them keeps replies short.
            weights = [30 if t >= 256 or t in b'"]},' else 1 if t < 128 else 0.02 for t in allowed]
            [token] = chance.choices(allowed, weights)
            if token == self._end:
                return self._pieces_of(tokens)
            assert matcher.consume_token(token), matcher.get_error()
            tokens.append(token)
        return None

    def _matcher(self, grammar):
        matcher = LLMatcher(self._tokenizer, grammar.source, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def _ids(self, text):
        ids = []
        for index, part in enumerate(self._splitter.split(text)):
            ids += [self._special_ids[part]] if index % 2 else self._tokenizer.greedy_tokenize(part)
        return ids

    def _pieces_of(self, tokens):
        pieces, text = [], b""
        for token in tokens:
            if token in self._special_ids.values():
                pieces += [Piece(text.decode()), Piece(self._texts[token].decode(), special=True)]
                text = b""
            else:
                text += self._texts[token]
        return [*pieces, Piece(text.decode())]


@dataclass
class _Bytes:
    tokens: list
    eos_token_id: int
    special_token_ids: list
    bos_token_id = None

    def __call__(self, data):
        return list(bytes(data))


@dataclass
class Reply:
    content: str = ""
    reasoning: str = ""
    # Pairs of a name and JSON text.
    calls: list = field(default_factory=list)


def parse(prepared, *batches):
    parser = prepared.parser(0)
    events = [event for batch in batches for event in parser.feed(batch)]
    reply = collect(events + parser.flush())
    assert parser.called_tools == bool(reply.calls)
    return reply


def collect(events):
    reply = Reply()
    for event in events:
        match event:
            case TextDelta(text=text):
                reply.content += text
            case ReasoningDelta(text=text):
                reply.reasoning += text
            case ToolCallStart(index=index, name=name):
                assert index == len(reply.calls)
                reply.calls.append((name, ""))
            case ToolCallArguments(index=index, text=text):
                assert index == len(reply.calls) - 1
                reply.calls[index] = (reply.calls[index][0], reply.calls[index][1] + text)
    return reply


def parse_at_every_split(prepared, pieces):
    whole = parse(prepared, pieces)
    assert parse(prepared, *([piece] for piece in pieces)) == whole
    for cut in range(len(pieces)):
        assert parse(prepared, pieces[:cut], pieces[cut:]) == whole
    return whole


def say(role, *content, **fields):
    return Message(role, content, **fields)


def first_difference(prepared, text):
    """The message in which a prepared chat first differs from this text."""
    same = common_length(list(prepared.text), list(text))
    first, *others, _ = prepared.prompt.boundaries
    return [first, *(each for each in others if each.offset <= same)][-1].message


def schema(value, strict=None):
    return OutputFormat("json_schema", value, "response_format", strict=strict)
