"""The values of `format` that JSON Schema defines. Any other only describes a string."""

from functools import cache

from app.chat.grammar.errors import Deadline
from app.chat.grammar.patterns import Pattern

# RFC 3339, with leap seconds only as UTC writes them.
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = rf"(\d{{4}}-({_DAY})|(\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"({_CLOCK}:[0-5]\d(\.\d+)?([Zz]|[+-]{_CLOCK})|23:59:60(\.\d+)?([Zz]|[+-]00:00))"


def _units(first: str, second: str, third: str) -> str:
    """A duration may not skip a unit between two others."""
    return rf"(\d+{first}(\d+{second}(\d+{third})?)?|\d+{second}(\d+{third})?|\d+{third})"


_HOURS = "T" + _units("H", "M", "S")
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOSTNAME = rf"{_LABEL}(\.{_LABEL})*"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_HEX = "[0-9A-Fa-f]"
_WORD = f"{_HEX}{{1,4}}"


def _ipv6() -> str:
    """Eight words, of which `::` stands for at least one, and an IPv4 address for the last two."""
    options = [f"({_WORD}:){{6}}({_WORD}:{_WORD}|{_IPV4})"]
    for left in range(8):
        room = 7 - left
        endings = [f"({_WORD}:){{0,{room - 1}}}{_WORD}"] if room else []
        endings += [f"({_WORD}:){{0,{room - 2}}}{_IPV4}"] if room > 1 else []
        options.append(":".join([_WORD] * left) + "::(" + "|".join([*endings, ""]) + ")")
    return "(" + "|".join(options) + ")"


def _reference(*, may_be_relative: bool, letters: str = "", private: str = "") -> str:
    """RFC 3986. An IRI (RFC 3987) has more `letters`, and `private` characters in its query."""

    def text(more: str) -> str:
        return rf"([\w.~!$&'()*+,;={letters}{more}-]|%{_HEX}{{2}})"

    address = rf"\[({_ipv6()}|[Vv]{_HEX}+\.[\w.~!$&'()*+,;=:-]+)\]"
    path = f"(/{text(':@/')}*)?"
    rooted = rf"(//({text(':')}*@)?({text('')}*|{address})(:\d*)?{path}|/({text(':@')}+{path})?)"
    start = f"[A-Za-z][A-Za-z0-9+.-]*:({rooted}|{text(':@')}+{path}|)"
    start += f"|{rooted}|{text('@')}+{path}|" if may_be_relative else ""
    return rf"({start})(\?{text(':@/?' + private)}*)?(#{text(':@/?')}*)?"


# Of the higher planes, only the two in common use, since each makes the grammar much longer.
_LETTERS = r"\xa0-\ud7ff\uf900-\ufdcf\ufdf0-\uffef\U00010000-\U0001fbff\U00020000-\U0002fbff"
_PRIVATE = r"\ue000-\uf8ff"
_MAILBOX_WORD = r"[\w!#$%&'*+/=?^`{|}~-]+"
_POINTER = "(/([^~/]|~[01])*)*"
# RFC 6570.
_NAME_PART = rf"(\w|%{_HEX}{{2}})+"
_VARIABLE = rf"({_NAME_PART}(\.{_NAME_PART})*(:[1-9]\d{{0,3}}|\*)?)"
_LITERAL = rf"[!#$&-;=?-\[\]_a-z~{_LETTERS}{_PRIVATE}]|%{_HEX}{{2}}"

_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": rf"P({_units('Y', 'M', 'D')}({_HOURS})?|{_HOURS}|\d+W)",
    "email": rf"{_MAILBOX_WORD}(\.{_MAILBOX_WORD})*@({_HOSTNAME}|\[{_IPV4}\])",
    "hostname": _HOSTNAME,
    "ipv4": _IPV4,
    "ipv6": _ipv6(),
    "uuid": "-".join(f"{_HEX}{{{length}}}" for length in (8, 4, 4, 4, 12)),
    "uri": _reference(may_be_relative=False),
    "uri-reference": _reference(may_be_relative=True),
    "iri": _reference(may_be_relative=False, letters=_LETTERS, private=_PRIVATE),
    "iri-reference": _reference(may_be_relative=True, letters=_LETTERS, private=_PRIVATE),
    "uri-template": rf"({_LITERAL}|\{{[+#./;?&]?{_VARIABLE}(,{_VARIABLE})*\}})*",
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(0|[1-9]\d*)(#|{_POINTER})",
}
ENFORCED = frozenset(_FORMATS)
UNENFORCEABLE = frozenset({"idn-email", "idn-hostname", "regex"})


@cache
def format_patterns(name: str) -> tuple[Pattern, ...]:
    """What a string must match to have one of the `ENFORCED` formats."""
    sources = [_FORMATS[name], *([".{1,253}"] if name == "hostname" else [])]
    return tuple(Pattern(f"^(?:{source})$", Deadline()) for source in sources)
