"""Parses a reply's Markdown for the page, a piece at a time as it streams.

The answer is a tree and not HTML, because the page's policy forbids making markup from strings.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from time import thread_time

from fastapi import Response
from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, paragraph, table
from markdown_it.rules_block.table import escapedSplit, getLine
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from markdown_it.utils import EnvType
from pydantic import Field

from app.api.bodies import Body
from app.api.middleware.paths import POLLED
from app.api.routing import json_response, json_router
from app.core.fairness import FairExecutor

router = json_router(prefix="/page", include_in_schema=False, dependencies=[POLLED])

# Parsing holds the GIL, and the page shows text without it. So keys take turns on one thread, which
# no request to a model waits for.
_thread = FairExecutor("markdown", shared=1, most=1)

# In characters. The page sends the last answer's `rest`, and at most one piece of new text.
LONGEST_REST = 49_152
LONGEST_PIECE = 16_384
# A short text can make a great many tokens, since a table's missing cells are filled in.
_MOST_TOKENS = 30_000
# Some texts cost the parser quadratic time, and make few tokens.
_MOST_CPU_SECONDS = 1
_DEEPEST = 32
_SAFE_LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)
# The page's own headings take the first two levels.
_HEADINGS = {"h1": "h3", "h2": "h4", "h3": "h5", "h4": "h6", "h5": "h6"}
# Scripts that put spaces between words. In others, such as Chinese, emphasis does touch letters.
_LETTER = r"0-9A-Za-z\u00c0-\u04ff"
# CommonMark would take characters out of these, though a model means every one.
_VERBATIM = re.compile(
    rf"""
      \\\( .*? \\\) | \\\[ .*? \\\] | \$\$ .*? \$\$          # LaTeX
    | \$ (?!\s) (?: (?!\*\*) [^$`\n] )+ (?<!\s) \$ (?!\d)    # $a_1 * b$, but not $5 or $6
    | \\ (?![*_`|~\#$]) .?                                   # A backslash that escapes no markup
    | (?<=[{_LETTER})\]]) \*+ (?=[{_LETTER}(\[])             # 2*3, x**2
    | (?<=/) \* (?!\*) | \* (?=/) | (?<=/) \*\* (?=/)        # src/**/*.py, /* a */
    | __ \w+ __                                              # __init__
    """,
    re.VERBOSE | re.DOTALL,
)
_FORMULA_ENDS = {"\\[": "\\]", "$$": "$$"}

Element = tuple[str, dict[str, str], list["Element | str"]]
Node = Element | str


class MarkdownBody(Body):
    """A reply's text, from the start of a block."""

    text: str = Field(max_length=LONGEST_REST + LONGEST_PIECE)


@dataclass(frozen=True, slots=True)
class Parsed:
    """The blocks that no further text can change, and the others with their source."""

    settled: list[Node]
    open: list[Node]
    rest: str


@router.post("/markdown")
async def parse_markdown(body: MarkdownBody) -> Response:
    return await _thread.run(lambda: json_response(parse(body.text)))


def parse(text: str) -> Parsed:
    """The next call takes `rest` and whatever text has followed, so settled text is parsed once."""
    text = text.replace("\r", "")
    try:
        return _settle(text, {"deadline": thread_time() + _MOST_CPU_SECONDS})
    except _TooCostlyError:
        return Parsed([("p", {}, [text])], [], "")


def _settle(text: str, env: EnvType) -> Parsed:
    tokens, lines = _PARSER.parse(text, env), text.split("\n")
    index, line = _last_certain_start(tokens, len(lines) - 1)
    rest = "\n".join(lines[line:])
    if len(rest) > LONGEST_REST:
        return _cut(text, env)
    return Parsed(_tree(tokens[:index]), _tree(tokens[index:]), rest)


def _last_certain_start(tokens: Sequence[Token], whole_lines: int) -> tuple[int, int]:
    """The token and line of the last block that is sure to start there. A table takes two lines."""
    for index, token in reversed(list(enumerate(tokens))):
        if token.level == 0 and token.map and token.map[0] + 2 <= whole_lines:
            return index, token.map[0]
    return 0, 0


def _cut(text: str, env: EnvType) -> Parsed:
    """Cuts a block that outgrows the limit, after a line if it can. Code goes on as code."""
    end = text.rfind("\n", -LONGEST_PIECE) + 1 or len(text)
    tokens, rest = _PARSER.parse(text[:end], env), text[end:]
    if tokens and (last := tokens[-1]).type == "fence" and last.map:
        has_no_end = (
            len(last.content.removesuffix("\n").split("\n")) == last.map[1] - last.map[0] - 1
        )
        rest = f"{last.markup[:80]}\n{rest}" if has_no_end else rest
    return Parsed(_tree(tokens), _tree(_PARSER.parse(rest, env)), rest)


def _tree(tokens: Sequence[Token]) -> list[Node]:
    root: list[Node] = []
    stack = [root]
    for token in (each for block in tokens for each in _flattened(block)):
        if token.nesting < 0:
            stack.pop()
        elif token.nesting == 0:
            stack[-1].extend(filter(None, [_leaf(token)]))
        elif token.hidden or len(stack) > _DEEPEST or token.attrs.get("href") == "":
            stack.append(stack[-1])
        else:
            children: list[Node] = []
            stack[-1].append((_HEADINGS.get(token.tag, token.tag), _attributes(token), children))
            stack.append(children)
    return root


def _flattened(token: Token) -> Sequence[Token]:
    return (token.children or ()) if token.type == "inline" else (token,)


def _attributes(token: Token) -> dict[str, str]:
    attributes = {name: str(value) for name, value in token.attrs.items()}
    # The page's policy forbids inline styles, which is how a column's alignment comes.
    if style := attributes.pop("style", None):
        attributes["class"] = style.removeprefix("text-align:")
    return attributes


def _leaf(token: Token) -> Node:
    match token.type:
        case "fence" | "code_block":
            return "pre", {}, [token.content.removesuffix("\n")]
        case "code_inline":
            return "code", {}, [token.content]
        case "hr":
            return "hr", {}, []
        case "softbreak" | "hardbreak":
            return "\n"
        case "image" if token.attrs["src"]:
            # Fetching it would tell its host of the reader, and of anything put into its address.
            return "a", {"href": str(token.attrs["src"])}, [f"Image: {token.content or 'untitled'}"]
    return token.content


class _TooCostlyError(Exception):
    """Ends a parse that would take too long."""


def _check_cost(state: StateBlock | StateInline, *_: object) -> bool:
    """A rule that is tried before all others, and never matches."""
    if len(state.tokens) > _MOST_TOKENS or thread_time() > state.env["deadline"]:
        raise _TooCostlyError
    return False


def _flatten_deep_block(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """At its deepest level, the parser drops the rest of the text. A list takes two levels."""
    return state.level + 2 >= state.md.options.maxNesting and paragraph(state, start, end, silent)


def _verbatim(state: StateInline, silent: bool) -> bool:
    if match := _VERBATIM.match(state.src, state.pos, state.posMax):
        state.pending += "" if silent else match[0]
        state.pos = match.end()
    return bool(match)


def _formula(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """In a displayed formula, a line such as `=` or `- b` starts no heading or list."""
    closer = _FORMULA_ENDS.get(getLine(state, start).strip())
    if closer and not silent:
        line = start + 1
        while line < end and not state.isEmpty(line) and state.sCount[line] >= state.blkIndent:
            line += 1
            if closer in getLine(state, line - 1):
                break
        state.push("paragraph_open", "p", 1).map = [start, line]
        state.push("text", "", 0).content = state.getLines(start, line, state.blkIndent, False)
        state.push("paragraph_close", "p", -1)
        state.line = line
    return bool(closer)


def _whole_table(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """A pipe in a cell, as in P(A|B), makes a row too long. Its last cell keeps the excess."""
    first = len(state.tokens)
    is_table = table(state, start, end, silent)
    rows: dict[int, list[Token]] = {}
    for token in state.tokens[first:]:
        if token.type == "inline" and token.map:
            rows.setdefault(token.map[0], []).append(token)
    for line, cells in rows.items():
        written = escapedSplit(getLine(state, line).strip().removeprefix("|"))
        if any(written[len(cells) :]):
            cells[-1].content = "|".join(written[len(cells) - 1 :]).removesuffix("|").strip()
    return is_table


class _Parser(MarkdownIt):
    """CommonMark with tables and strikethrough. HTML and links to anything but the web are text."""

    def __init__(self) -> None:
        super().__init__("commonmark", {"html": False})
        self.enable(["table", "strikethrough"])
        # A link's definition could change a block that has settled.
        self.disable("reference")
        # Like HTML's tags, its entities are what the model is writing about.
        self.disable("entity")
        self.inline.ruler.before("escape", "verbatim", _verbatim)
        self.block.ruler.after("fence", "formula", _formula, {"alt": ["paragraph"]})
        self.block.ruler.at("table", _whole_table, {"alt": ["paragraph"]})
        # Within these blocks, and tables, only the rules that can end them are tried at each line.
        self.block.ruler.before("table", "cost", _check_cost, {"alt": ["paragraph", "blockquote"]})
        self.block.ruler.after("cost", "flatten", _flatten_deep_block)
        self.inline.ruler.before("text", "cost", _check_cost)
        # The rules are compiled at their first use, which must not happen on two threads at once.
        self.parse("a", {"deadline": float("inf")})

    def validateLink(self, url: str) -> bool:  # noqa: N802
        return bool(_SAFE_LINK.match(url))


_PARSER = _Parser()
