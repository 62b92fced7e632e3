import random

from app.core.sampling import Grammar
from app.engine.sampling.constraint import Constraint
from tests.engine.speculation.test_grammar import VOCABULARY


def test_a_long_greedy_reply_does_not_run_the_lexer_out_of_fuel():
    grammar = Grammar('start: %json {"type": "string", "maxLength": 50000}', "schema")
    constraint = Constraint.compile(grammar, VOCABULARY.grammar_tokenizer())
    for token in [ord('"'), *random.Random(0).choices(b"abcdefgh ", k=20_000)]:
        assert constraint.allows([token])
        constraint.accept(token)
