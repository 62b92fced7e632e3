"""The values of `format` that are enforced, as patterns. Any other only describes a string."""

_DATE = (
    r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|[12]\d)|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"  # RFC 3339
)
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:([0-5]\d|60)(\.\d+)?([Zz]|[+-]{_CLOCK})"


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


def _uri_text(more: str) -> str:
    return rf"([\w.~!$&'()*+,;={more}-]|%{_HEX}{{2}})"


_AUTHORITY = rf"({_uri_text(':')}*@)?({_uri_text('')}*|\[[0-9A-Fa-f:.]+\])(:\d*)?"
_PATH = f"{_uri_text(':@/')}*"
_QUERY = f"{_uri_text(':@/?')}*"
_MAILBOX_WORD = r"[\w!#$%&'*+/=?^`{|}~-]+"

FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": rf"P({_units('Y', 'M', 'D')}({_HOURS})?|{_HOURS}|\d+W)",
    "email": rf"{_MAILBOX_WORD}(\.{_MAILBOX_WORD})*@({_HOSTNAME}|\[{_IPV4}\])",
    "hostname": _HOSTNAME,
    "ipv4": _IPV4,
    "ipv6": _ipv6(),
    "uuid": "-".join(f"{_HEX}{{{length}}}" for length in (8, 4, 4, 4, 12)),
    "uri": (
        rf"[A-Za-z][A-Za-z0-9+.-]*:(//{_AUTHORITY}(/{_PATH})?|/?({_uri_text(':@')}{_PATH})?)"
        rf"(\?{_QUERY})?(#{_QUERY})?"
    ),
}
