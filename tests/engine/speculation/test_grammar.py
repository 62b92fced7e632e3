"""Guesses under a grammar, with a vocabulary whose tokens straddle a value's edges."""

import re

import numpy as np
import pytest
from llguidance import LLTokenizer, TokenizerWrapper

from app.core.sampling import Grammar, Stopping
from app.engine.runner import BatchEntry
from app.engine.sampling.constraint import new_matcher
from app.engine.sequence import Sequence
from app.engine.speculation.drafter import AcceptanceRates, DraftResources
from app.engine.speculation.grammar import FIRST_RATES, Basis, PromptText, ValueGuesser
from app.engine.speculation.lookahead import GrammarLookahead
from app.engine.speculation.speculator import Speculator
from tests.engine.rig import Rig, job
from tests.fakes.runner import FakeRunner

GRAMMAR = Grammar(
    r'start: "{\"name\": \"" /[^"]*/ "\", \"age\": " /[0-9]+/ ", \"job\": \"" /[^"]*/ "\"}"', "x"
)
PROMPT = "Good day. Grace van Turner and Grace Okafor, 42, a nurse in Zürich, paid 4 coins."


class WordVocabulary:
    """Every byte, and a few longer tokens, of which the longest that fits is taken."""

    longer = [b'{"', b'":', b' "', b' "$', b'",', b"name", b"age", b"job", b" Grace", b"race"]
    tokens = [*(bytes([byte]) for byte in range(255)), *longer, b"\xff<end>"]
    eos_token_id = len(tokens) - 1
    bos_token_id = newline_id = None
    size = len(tokens)
    end_ids = special_ids = frozenset([eos_token_id])
    suppressed_ids = ()

    def __init__(self):
        longest_first = sorted(self.tokens[:-1], key=len, reverse=True)
        self._pattern = re.compile(b"|".join(map(re.escape, longest_first)))
        self._tokenizer = LLTokenizer(TokenizerWrapper(self))

    def __call__(self, data):
        return list(map(self.tokens.index, self._pattern.findall(data)))

    def piece(self, token):
        return self.tokens[token]

    def grammar_tokenizer(self):
        return self._tokenizer


VOCABULARY = WordVocabulary()


def after(reply, grammar=GRAMMAR):
    tokens = VOCABULARY(PROMPT.encode())
    lookahead = GrammarLookahead(new_matcher(grammar, VOCABULARY.grammar_tokenizer()), tokens)
    rates = AcceptanceRates(list(FIRST_RATES))
    guesser = ValueGuesser(lookahead, PromptText(tokens, VOCABULARY), VOCABULARY, rates)
    tokens += VOCABULARY(reply.encode())
    return guesser, tokens


def text(tokens):
    return b"".join(map(VOCABULARY.piece, tokens)).decode()


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ('{"name":', ' "'),
        ('{"name": "G', 'race Okafor", "age": '),
        ('{"name": "Z', 'ürich", "age": '),
        ('{"name": "Nu', 'rse", "age": '),
        ('{"name": "Grace Okafor", "age": 42', ', "job": "'),
        ('{"name": "", "age": 1, "job": "n', 'urse"}'),
        # Not in the prompt, and not at the start of a word.
        ('{"name": "X', ""),
        ('{"name": "ur', ""),
    ],
)
def test_a_value_is_finished_from_the_prompt_and_the_grammar(reply, expected):
    guesser, tokens = after(reply)
    assert text(guesser.guess(tokens)[0]) == expected


def test_a_guess_stops_where_the_grammar_would():
    guesser, tokens = after('"Z', Grammar(r'start: "\"" /[A-Zü]+/ "r"? "!"', "x"))
    assert text(guesser.guess(tokens)[0]) == "ür"


def test_guessing_leaves_the_matcher_where_it_was():
    guesser, tokens = after('{"name": "G')
    guess, _ = guesser.guess(tokens)
    assert len(guess) > 8
    assert guesser.guess(tokens)[0] == guess == guesser.lookahead.allowed_part(guess)


def test_outcomes_are_counted_up_to_the_first_miss():
    guesser, tokens = after('{"name": "G')
    guesser.guess(tokens)
    guesser.learn(tokens + VOCABULARY(b"race van"))
    hits, tries = guesser.rates.hits, guesser.rates.tries
    counts = {basis: (hits[basis], tries[basis]) for basis in Basis if tries[basis]}
    assert counts == {Basis.QUOTE_START: (1, 1), Basis.QUOTE: (1, 2)}


def test_values_are_sought_after_the_last_one():
    source = PromptText(VOCABULARY(PROMPT.encode()), VOCABULARY)
    assert source.rest(source.find(b"4", None), 1) == b""
    assert source.rest(source.find(b"4", source.find(b"Okafor", None)), 1) == b"2"


class Reciter(FakeRunner):
    """Goes on with one text, for as long as its slot holds the start of it."""

    def __init__(self, memory, tokens):
        super().__init__(memory, batch_tokens=128)
        self._tokens = tokens

    def launch(self, entries):
        super().launch(entries)
        (entry,) = entries
        held = [token for _, token in self.slots[entry.slot]]
        rows = np.full((entry.outputs, VOCABULARY.size), -1, np.float32)
        for row, end in zip(rows[::-1], range(len(held), 0, -1), strict=False):
            if held[:end] == self._tokens[:end] and end < len(self._tokens):
                row[self._tokens[end]] = 1
        self.launched = rows


@pytest.mark.parametrize("memory", ["attention", "sliding_window", "recurrent"])
@pytest.mark.parametrize("logprobs", [None, 0])
@pytest.mark.parametrize("name", ["Grace Okafor", "Grace van Turner"])
def test_right_and_wrong_guesses_leave_the_reply_unchanged(memory, logprobs, name):
    prompt, reply = VOCABULARY(PROMPT.encode()), f'{{"name": "{name}", "age": 42, "job": "nurse"}}'
    spec = job(stopping=Stopping(max_tokens=80), grammar=GRAMMAR, logprobs=logprobs)
    passes = []
    for drafts in (False, True):
        rig = Rig(Reciter(memory, prompt + VOCABULARY(reply.encode())), VOCABULARY, drafts=drafts)
        job_id = rig.run(prompt, spec)
        assert rig.text(job_id) == reply
        passes.append(len(rig.runner.batches))
    usage = rig.end(job_id).usage
    assert passes[1] < passes[0]
    assert 10 < usage.accepted_draft_tokens <= usage.drafted_tokens


def test_a_dear_branch_that_the_reply_never_takes_ends_only_the_lookahead():
    grammar = Grammar('start: /"[a-zA-Z ]*("a{100000}|!)/', "regex")
    prompt, reply = VOCABULARY(PROMPT.encode()), '"Grace Okafor is a nurse!'
    rig = Rig(Reciter("attention", prompt + VOCABULARY(reply.encode())), VOCABULARY, drafts=True)
    job_id = rig.run(prompt, job(stopping=Stopping(max_tokens=80), grammar=grammar))
    assert rig.text(job_id) == reply


@pytest.mark.parametrize(("token_cost", "drafted"), [(0.02, 'race Okafor", "age": '), (1.2, "")])
def test_a_guess_is_drafted_whole_where_that_saves_time(token_cost, drafted):
    speculator = Speculator(DraftResources(VOCABULARY), rewinds=True)
    for size in (1, 32):
        speculator.record([BatchEntry(0, 0, [0] * size, size)], 1 + token_cost * (size - 1))
    tokens = VOCABULARY(PROMPT.encode())
    sequence = Sequence(tokens, max_length=1000)
    speculator.prepare([sequence], GRAMMAR)
    tokens += VOCABULARY(b'{"name": "G')
    drafts = speculator.draft([sequence], [BatchEntry(0, 0, tokens[-1:], 1)], room=127)
    assert text(drafts.get(sequence, [])) == drafted
