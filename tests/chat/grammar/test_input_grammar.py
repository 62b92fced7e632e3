import json
import re
from itertools import islice, product

import pytest
from llguidance import LLMatcher, LLTokenizer

from app.api.openai.responses.tools import CustomTool
from app.chat.formats.tools import FORMATS
from tests.chat.parsers.test_tools import calls_of, model_of, one
from tests.chat.support import STOCK, parse

# Lines of free text between fixed ones, as in the patch formats that agents use.
EDITS = r"""
start: "BEGIN" LF edit+ "END" LF?
edit: "FILE " /.+/ LF line+
line: ("+" | "-") /.*/ LF -> change
%import common.LF
"""
NESTED = r"""
?start: "(" start* ")"
      | "'" /[a-z"\\\n<]*/ "'"
"""


def custom(name, definition):
    grammar = {"type": "grammar", "syntax": "lark", "definition": definition}
    return CustomTool(type="custom", name=name, format=grammar).to_tool()


def prepare(definition, name="hermes", tokens=True, **fields):
    tool = custom("edit", definition)
    model = model_of(name, tokens)
    return model, model.prepare(**{"tools": (tool, STOCK), **fields})


def allowed(definition, texts, name="hermes", tokens=True):
    model, chat = prepare(definition, name, tokens)
    return [text for text in texts if model.allows(chat.grammar, one(name, "edit", input=text))]


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("tokens", [True, False])
@pytest.mark.parametrize(
    ("definition", "good", "bad"),
    [
        (
            EDITS,
            ['BEGIN\nFILE a\n-"x"\\n\t<b>\n+é🦩\nEND', "BEGIN\nFILE b\n+\nEND\n"],
            ["BEGIN\nEND", "BEGIN\nFILE a\nx\nEND", "BEGIN\nFILE a\n+x\n", ""],
        ),
        (NESTED, ["()", "(('a\"\\\n<')())"], ["(()", "())", "('A')", ""]),
    ],
    ids=["regular", "recursive"],
)
def test_the_input_is_enforced_and_read_back_in_every_format(name, tokens, definition, good, bad):
    model, chat = prepare(definition, name, tokens, tool_choice="required")
    for text in good:
        call = one(name, "edit", input=text)
        assert model.can_write(chat.grammar, call)
        assert calls_of(parse(chat, model.pieces(call))) == [("edit", {"input": text})]
    assert not [text for text in bad if model.allows(chat.grammar, one(name, "edit", input=text))]


@pytest.mark.parametrize(
    ("definition", "good", "bad"),
    [
        ('start: "a"~2 "b"~1..2 "c"{,1} "d"{0}', ["aab", "aabbc"], ["ab", "aabbb", "aabd"]),
        ('start: ["x"] ("a".."c"){2,}', ["ab", "xccc"], ["xa", "ad"]),
        ('start: "ab"i /c./is', ["AbC\n", "abcd"], ["abc"]),
        (r'start: "\x41\u00e9\"\\" "[.]" /\// ""', ['Aé"\\[.]/'], ['Aé"\\[x]/']),
        ('// note\n!start: A # note\n\n  | "z" |\nA: B B\nB: "b"', ["bb", "z", ""], ["b"]),
        ("%import common (INT, WORD)\nstart: INT WORD", ["12ab"], ["ab12"]),
        ("%import common.SIGNED_NUMBER -> N\nstart: N", ["-1.5e3", ".5", "7"], ["1e", "."]),
        ('start: A+ "."\nA: "a" "b"\n%ignore " "', ["ab.", " ab  ab . "], ["a b."]),
        ('start: sum\nsum: sum "+" sum | /[0-9]+/\n%ignore " "', ["1 + 23+4"], ["1+", "1 2"]),
        ('start: "a"\nunused: unused missing', ["a"], ["b"]),
    ],
)
def test_larks_syntax(definition, good, bad):
    assert allowed(definition, good + bad) == good


@pytest.mark.parametrize(
    "definition",
    ['start: (A | "c" start)* "b"?\nA: /a{2}/', 'start: x~1..2 ["c"]\nx: "a" | "b" "a"*'],
)
def test_it_accepts_what_llguidance_accepts_of_the_same_grammar(definition):
    def accepts(text):
        matcher = LLMatcher(LLTokenizer("byte"), definition, log_level=0)
        return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()

    texts = ["".join(letters) for size in range(5) for letters in product("abc", repeat=size)]
    assert allowed(definition, texts) == list(filter(accepts, texts))


@pytest.mark.parametrize("name", ["hermes", "qwen-xml", "gemma"])
@pytest.mark.parametrize(
    "definition", ['start: /["\\\\\\n]{1,9}/ "é"', 'start: "\\n" start? "\\""']
)
def test_whatever_a_model_can_write_is_in_the_grammar(name, definition):
    model, chat = prepare(definition, name, tool_choice="required", enable_thinking=False)
    replies = filter(None, (model.babble(chat.grammar, seed) for seed in range(100)))
    calls = (call for pieces in replies for call in parse(chat, pieces).calls)
    inputs = list(islice((json.loads(text)["input"] for tool, text in calls if tool == "edit"), 5))
    assert len(inputs) == 5
    assert all(re.fullmatch(r'["\\\n]+é|\n+"+', text) for text in inputs)


@pytest.mark.parametrize(
    ("definition", "cause"),
    [
        ("", "no rule called 'start'"),
        ("start: missing", "no rule called 'missing'"),
        ('start: "a"\nstart: "b"', "defines 'start' twice"),
        ('start: ("a"', "line 1 ends too soon"),
        ('start: "a"\nA.2: "b"', r"`\.` on line 2"),
        ('start: %json {"type": "string"}', "`%json` on line 1"),
        ("%declare A", "`%declare` on line 1"),
        ("%import python.NAME", "`python` on line 1"),
        ("%import common.NOPE", "no terminal called 'NOPE'"),
        ("start: /a(?!b)/", r"`\(\?!` is not supported"),
        ("start: /a/x", "flag `x`"),
        ('start: "\\q"', "unknown escape"),
        ('start: "\\ud800"', "unknown escape"),
        ('start: "z".."a"', "in order"),
        ('start: "a"~3..2', "backwards"),
        ('start: "a" | loop\nloop: "b" loop', "'loop' never ends"),
        ("start: " + "(" * 5000, "too complex"),
    ],
    ids=lambda value: value[:24],
)
def test_a_grammar_that_cannot_be_enforced_is_named_with_the_cause(definition, cause):
    [(tool, reason)] = prepare(definition)[1].grammar.unenforced
    assert tool == "edit"
    assert re.search(cause, reason)


@pytest.mark.parametrize("name", ["hermes", "qwen-xml"])
@pytest.mark.parametrize("definition", ["start: /(?=a)/", 'start: "a"~4321'])
def test_only_that_tool_takes_any_text(name, definition, monkeypatch):
    monkeypatch.setattr(
        "app.chat.grammar.lark.find_fault", lambda source: "too big" * ("{4321" in source)
    )
    model = model_of(name, True)
    chat = model.prepare(tools=(custom("free", definition), custom("edit", NESTED), STOCK))
    assert [tool for tool, _ in chat.grammar.unenforced] == ["free"]
    assert not chat.grammar.relaxed
    assert "Text in this Lark grammar" in chat.text
    call = one(name, "free", input="12")
    assert model.allows(chat.grammar, call)
    assert calls_of(parse(chat, model.pieces(call))) == [("free", {"input": "12"})]
    assert model.allows(chat.grammar, one(name, "edit", input="()"))
    assert not model.allows(chat.grammar, one(name, "edit", input="12"))
