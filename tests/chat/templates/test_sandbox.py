import ctypes
import gc

import pytest

from app.chat.templates import sandbox
from app.chat.templates.sandbox import RenderError, Template

BIG = "{% set big = 'a' * 10000 %}"
NESTED = "{% set l = ['a'] %}" + "{% set l = [l, l] %}" * 16


@pytest.fixture
def small_limits(monkeypatch):
    """So that a missed case fails the test, and does not exhaust this machine."""
    monkeypatch.setattr(sandbox, "MAX_LENGTH", 2**16)
    monkeypatch.setattr(sandbox, "_MAX_ADDED_BYTES", 2**24)


def render(source, **variables):
    return Template(source, time_limit=60).render(variables)


@pytest.mark.parametrize(
    "source",
    [
        BIG + "{% set big = big + big %}" * 8,
        BIG + "{% set big = big ~ big %}" * 8,
        "{% set l = [1] %}" + "{% do l.extend(l) %}" * 20,
        "{% set n = 99 %}" + "{% set n = n * n %}" * 16,
        BIG + "{% for _ in range(100) %}{{ big }}{% endfor %}",
        BIG + "{% set all %}{% for _ in range(100) %}{{ big }}{% endfor %}{% endset %}",
        NESTED + "{{ l }}",
        *(
            BIG + NESTED + "{% set result = " + expression + " %}"
            for expression in [
                "l | string",
                "l | tojson",
                "namespace(l=l) ~ ''",
                "'a' | center(10**6)",
                "'a'.ljust(10**6)",
                "'%1000000s' % 'a'",
                "'%*s' | format(10**6, 'a')",
                "'{:>1000000}'.format('a')",
                "'{:{}}'.format('a', 10**6)",
                "('{0}' * 100).format(big)",
                "big.replace('a', 'b' * 100)",
                "big | replace('', 'b' * 100)",
                "big.translate({97: 'b' * 100})",
                "big.join(range(100) | map('string'))",
                "range(100) | map('string') | join(big)",
                "([big] * 100) | join",
                "('a\\n' * 100) | indent(10000)",
                "range(100) | list | tojson(indent=10000)",
                "[1] | batch(10**6, 0) | list",
            ]
        ),
    ],
    ids=lambda source: source[-48:],
)
def test_no_operation_makes_a_huge_value(small_limits, source):
    with pytest.raises(RenderError, match="too large"):
        render(source)


def test_many_values_cannot_fill_the_memory(small_limits):
    # The limit is on the process's growth, which memory left over from other tests would hide.
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    hoard = "{% set l = [] %}{% for _ in range(30000) %}{% do l.append(big[1:]) %}{% endfor %}"
    with pytest.raises(RenderError, match="too much memory"):
        render(BIG + hoard)


def test_checked_operations_keep_their_meaning():
    source = (
        "{% for m in messages[1:] %}{{ 1 ~ m ~ nothing ~ none }}|{{ '{}:{:>3}'.format(m, 7) }}|"
        "{{ '%s %d' % (m, 1700000000) }}|{{ m.replace('b', 'c') + '!' * 2 }}|{% endfor %}"
        "{{ ','.join(messages | map('upper')) }}|{{ messages | select | join('-') | indent(2) }}"
    )
    assert render(source, messages=["a", "b"]) == "1bNone|b:  7|b 1700000000|c!!|A,B|a-b"


def test_a_long_conversation_is_within_the_limits():
    source = (
        "{% set ns = namespace(out='') %}{% for m in messages %}"
        "{% set ns.out = ns.out ~ (m | trim | replace('a', 'bb')) %}{% endfor %}"
        "{{ ns.out }}{{ messages | tojson(indent=4) }}"
    )
    assert render(source, messages=["a" * 100_000] * 40).count("b") == 8_000_000
