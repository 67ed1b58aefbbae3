"""Patterns for `format`. Each admits only what the usual validators all accept."""

from __future__ import annotations

import string
from collections.abc import Callable
from functools import cache

from constrained_gen.automata.regular import addresses
from constrained_gen.automata.regular.addresses import ATEXT, HEX, IPV4, IPV6, PERCENT
from constrained_gen.automata.regular.patterns import parse
from constrained_gen.automata.regular.terms import ANY_TEXT, Term, alt, cat

_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
DATE = f"({_YEAR}-{_DAY}|([0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_HOUR = "([01][0-9]|2[0-3]):[0-5][0-9]"
CLOCK = rf"{_HOUR}:[0-5][0-9](\.[0-9]{{1,18}})?"
OFFSET = f"([Zz]|[+-]{_HOUR})"

# RFC 3339 skips no unit. These many digits keep every duration inside Python's timedelta.
_N = "[0-9]{1,6}"
_TIME_PART = "T(#H(#M(#S)?)?|#M(#S)?|#S)".replace("#", "[0-9]{1,10}")
_DURATION = f"P(({_N}Y({_N}M({_N}D)?)?|{_N}M({_N}D)?|{_N}D)({_TIME_PART})?|{_TIME_PART}|{_N}W)"


def _email(extra: str, host: Term) -> Term:
    atom = f"[{ATEXT}{extra}-]+"
    return cat(parse(rf"{atom}(\.{atom})*@"), host)


def _idn_email() -> Term:
    host = addresses.hostname(addresses.label)
    international = addresses.international(parse("[a-zA-Z]{2,24}"), 4)
    return _email("\u00c0-\u1fff\u3041-\ud7a3", alt(host, international))


_IN_URI = "a-zA-Z0-9._~!$&'()*+,;="


def _uri(extra: str, relative: bool) -> str:
    def run(more: str) -> str:
        return f"([{_IN_URI}{extra}{more}-]|{PERCENT})"

    path = f"(/{run(':@/')}*)?"
    network = f"//({run(':')}*@)?({run('')}*|\\[{IPV6}\\])(:[0-9]*)?{path}"
    rooted = f"/({run(':@')}{run(':@/')}*)?"
    tail = rf"(\?{run(':@/?')}*)?(#{run(':@/?')}*)?"
    scheme = "[a-zA-Z][a-zA-Z0-9+.-]*:"
    body = f"{scheme}({network}|{rooted}|{run(':@')}{run(':@/')}*)?"
    return f"({body}|({network}|{rooted}|{run('@')}+{path})?){tail}" if relative else body + tail


_IRI = "\u00a0-\ud7ff\uf900-\ufdcf\ufdf0-\uffef"
_POINTER = "(/([^~/]|~[01])*)*"
_VARIABLE = r"[a-zA-Z0-9_]+(\.[a-zA-Z0-9_]+)*(\*|:[1-9][0-9]{0,2})?"
_EXPRESSION = rf"\{{[+#./;?&]?{_VARIABLE}(,{_VARIABLE})*\}}"
_TEMPLATE = rf"([!#$&(-;=?-\[\]_a-z~{_IRI}]|{PERCENT}|{_EXPRESSION})*"


def _ascending(alphabet: str, between: str) -> str:
    return "|".join(f"{low}{between}[{low}-{alphabet[-1]}]" for low in alphabet)


# Regexes are not a regular language; this is the part with three levels of groups.
_ESCAPE = rf"\\([dDwWsSfnrtv.\\/^$|?*+()\[\]{{}}-]|x{HEX}{{2}}|u{HEX}{{4}})"
_ALPHABETS = (string.digits, string.ascii_lowercase, string.ascii_uppercase)
_RANGE = "|".join(_ascending(alphabet, "-") for alphabet in _ALPHABETS)
_MEMBER = rf"({_RANGE}|[^\\\[\]^\x00-\x1f-]|{_ESCAPE})"
_CLASS = rf"\[\^?-?{_MEMBER}(\^?{_MEMBER})*\^?-?\]"
_TENS = "|".join(f"{low}[0-9],[{low + 1}-9][0-9]|{low}[0-4],{low}[5-9]" for low in range(1, 9))
_COUNTS = (
    f"[0-9]{{1,4}},?|{_ascending(string.digits, ',')}|[0-9],[1-9][0-9]|{_TENS}"
    "|[0-9]{1,2},[1-9][0-9]{2,3}"
)
_TIMES = rf"(([?*+]|\{{({_COUNTS})\}})\??)?"


def _regex(depth: int) -> str:
    group = rf"|\((\?:)?{_regex(depth - 1)}\)" if depth else ""
    ahead = rf"|\(\?[=!]{_regex(0)}\)" if depth == 3 else ""
    atom = rf"([^\\^$|?*+()\[\]{{}}\x00-\x1f]|{_ESCAPE}|{_CLASS}{group})"
    return rf"({atom}{_TIMES}|[|^$]|\\[bB]{ahead})*"


_PATTERNS = {
    "date": DATE,
    "time": CLOCK + OFFSET,
    "date-time": f"{DATE}[Tt]{CLOCK}{OFFSET}",
    "duration": _DURATION,
    "ipv4": IPV4,
    "ipv6": IPV6,
    "uuid": f"{HEX}{{8}}(-{HEX}{{4}}){{3}}-{HEX}{{12}}",
    "uri": _uri("", relative=False),
    "uri-reference": _uri("", relative=True),
    "iri": _uri(_IRI, relative=False),
    "iri-reference": _uri(_IRI, relative=True),
    "uri-template": _TEMPLATE,
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(0|[1-9]+0?)(#|{_POINTER})",
    "regex": _regex(3),
}
_TERMS: dict[str, Callable[[], Term]] = {
    "email": lambda: _email("", addresses.hostname(addresses.label)),
    "idn-email": _idn_email,
    "hostname": lambda: addresses.hostname(addresses.label),
    "idn-hostname": addresses.idn_hostname,
}

# Supersets of what any validator accepts, for text that must not have the format.
_WIDE_PATTERNS = {
    "date": r"\d{4}-\d\d-\d\d\n?",
    "time": r"\d\d?:\d\d?:\d.*",
    "date-time": r"\d{4}-\d\d-\d\d.\d\d:.*",
    "duration": "[+-]?[Pp].*",
    "email": ".*@.*",
    "idn-email": ".*@.*",
    "ipv4": r"\d+(\.\d+){3}\n?",
    "hostname": "[^:/@ ]*",
    "idn-hostname": "[^:/@ ]*",
    "ipv6": r"([0-9a-fA-F]*:){2,}[0-9a-fA-F.]*([%/].*|\n)?",
    "uuid": r"(.*:)?\{?([0-9a-fA-F]-*){32}\}?\n?|.{8}-.{4}-.{4}-.{4}-.*",
    "uri-reference": "[^ ]*",
    "iri-reference": "[^ ]*",
    "uri": "[a-zA-Z][a-zA-Z0-9+.-]*:.*",
    "iri": "[a-zA-Z][a-zA-Z0-9+.-]*:.*",
    "json-pointer": "(/.*)?",
    "relative-json-pointer": r"\d.*",
}

KNOWN = frozenset([*_PATTERNS, *_TERMS])
NARROWED = {
    name: text
    for names, text in {
        "time date-time": "no leap second, and at most 18 decimal places",
        "duration": "at most six digits per unit of the date, and ten per unit of the time",
        "hostname": "of over four labels, at most two are long",
        "email": "no quoted name and no IP address; of over four labels, at most two are long",
        "idn-hostname idn-email": "beyond ASCII, labels of up to 12 to 20 letters",
        "iri iri-reference": "no characters beyond U+FFFF",
        "uri-template relative-json-pointer regex": "only the common forms",
    }.items()
    for name in names.split()
}


@cache
def format_term(name: str, wide: bool) -> Term:
    if not wide:
        return _TERMS[name]() if name in _TERMS else parse(_PATTERNS[name])
    return parse("(?s)" + _WIDE_PATTERNS[name], wide=True) if name in _WIDE_PATTERNS else ANY_TEXT
