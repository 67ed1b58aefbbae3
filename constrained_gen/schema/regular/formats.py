"""Patterns for `format`. Each admits only what the usual validators all accept."""

from __future__ import annotations

from functools import cache

from constrained_gen.schema.regular.patterns import parse
from constrained_gen.schema.regular.terms import ANY_TEXT, Term

_HEX = "[0-9a-fA-F]"

_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
DATE = f"({_YEAR}-{_DAY}|([0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_HOUR = "([01][0-9]|2[0-3]):[0-5][0-9]"
CLOCK = rf"{_HOUR}:[0-5][0-9](\.[0-9]{{1,9}})?"
OFFSET = f"([Zz]|[+-]{_HOUR})"

# RFC 3339 skips no unit. Six digits keep every duration inside Python's timedelta.
_N = "[0-9]{1,6}"
_TIME_PART = f"T({_N}H({_N}M({_N}S)?)?|{_N}M({_N}S)?|{_N}S)"
_DURATION = f"P(({_N}Y({_N}M({_N}D)?)?|{_N}M({_N}D)?|{_N}D)({_TIME_PART})?|{_TIME_PART}|{_N}W)"

OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
IPV4 = rf"({OCTET}\.){{3}}{OCTET}"
GROUP = _HEX + "{1,4}"


def _groups(most: int) -> str:
    return f"({GROUP}(:{GROUP}){{0,{most - 1}}})?" if most else ""


IPV6 = "({})".format(
    "|".join(
        [
            f"({GROUP}:){{7}}{GROUP}",
            f"::{_groups(7)}",
            *(f"({GROUP}:){{{count}}}:{_groups(7 - count)}" for count in range(1, 8)),
            f"::([fF]{{4}}:)?{IPV4}",
        ]
    )
)

# No label has two hyphens in a row, which IDNA reserves; the lengths keep a name under 253.
LABEL = "[a-zA-Z0-9](-?[a-zA-Z0-9]){0,23}"
HOSTNAME = rf"({LABEL}\.){{0,4}}{LABEL}"
_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_EMAIL = rf"{_ATOM}(\.{_ATOM})*@{HOSTNAME}"

PLAIN = "a-zA-Z0-9._~!$&'()*+,;="
PERCENT = f"%{_HEX}{{2}}"


def _uri(extra: str, relative: bool) -> str:
    def run(more: str) -> str:
        return f"([{PLAIN}{extra}{more}-]|{PERCENT})"

    path = f"(/{run(':@/')}*)?"
    network = f"//({run(':')}*@)?({run('')}*|\\[{IPV6}\\])(:[0-9]*)?{path}"
    rooted = f"/({run(':@')}{run(':@/')}*)?"
    tail = rf"(\?{run(':@/?')}*)?(#{run(':@/?')}*)?"
    scheme = "[a-zA-Z][a-zA-Z0-9+.-]*:"
    body = f"{scheme}({network}|{rooted}|{run(':@')}{run(':@/')}*)?"
    return f"({body}|({network}|{rooted}|{run('@')}+{path})?){tail}" if relative else body + tail


_IRI = "\u00a0-\ud7ff"
_POINTER = "(/([^~/]|~[01])*)*"
_VARIABLE = r"[a-zA-Z0-9_]+(\.[a-zA-Z0-9_]+)*(\*|:[1-9][0-9]{0,2})?"
_TEMPLATE = rf"([!#$&(-;=?-\[\]_a-z~]|{PERCENT}|\{{[+#./;?&]?{_VARIABLE}(,{_VARIABLE})*\}})*"

# Regexes are not a regular language; this is the part with two levels of groups.
_ESCAPE = r"\\[dDwWsSnrt.\\/^$|?*+()\[\]{}-]"
_CLASS = rf"\[\^?(a-z|A-Z|0-9|1-9|a-f|A-F|[a-zA-Z0-9 _.,:;/@#%+*?!=$()']|{_ESCAPE})+-?\]"
_TIMES = r"([?*+]\??|\{[0-9]{1,3},?\}|\{[01],[1-9][0-9]{0,2}\}|\{[0-9],[1-9][0-9]{1,2}\})?"


def _regex(depth: int) -> str:
    group = rf"|\((\?:)?{_regex(depth - 1)}\)" if depth else ""
    return rf"(([^\\^$|?*+()\[\]{{}}\x00-\x1f]|{_ESCAPE}|{_CLASS}{group}){_TIMES}|[|^$])*"


_PATTERNS = {
    "date": DATE,
    "time": CLOCK + OFFSET,
    "date-time": f"{DATE}[Tt]{CLOCK}{OFFSET}",
    "duration": _DURATION,
    "email": _EMAIL,
    "idn-email": _EMAIL,
    "hostname": HOSTNAME,
    "idn-hostname": HOSTNAME,
    "ipv4": IPV4,
    "ipv6": IPV6,
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": _uri("", relative=False),
    "uri-reference": _uri("", relative=True),
    "iri": _uri(_IRI, relative=False),
    "iri-reference": _uri(_IRI, relative=True),
    "uri-template": _TEMPLATE,
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(0|[1-9][1-9]*)(#|{_POINTER})",
    "regex": _regex(2),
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
    "ipv6": ".*:.*:.*",
    "uuid": ".{32,}",
    "uri": "[a-zA-Z][a-zA-Z0-9+.-]*:.*",
    "iri": "[a-zA-Z][a-zA-Z0-9+.-]*:.*",
    "json-pointer": "(/.*)?",
    "relative-json-pointer": r"\d.*",
}

KNOWN = frozenset(_PATTERNS)
NARROWED = {
    name: text
    for names, text in {
        "time date-time": "no leap second, and at most nine decimal places",
        "duration": "at most six digits per unit",
        "hostname idn-hostname email idn-email": "at most five ASCII labels, with no '--'",
        "iri iri-reference": "no characters beyond U+D7FF",
        "uri-template relative-json-pointer regex": "only the common forms",
    }.items()
    for name in names.split()
}


@cache
def format_term(name: str, wide: bool) -> Term:
    if not wide:
        return parse(_PATTERNS[name])
    return parse("(?s)" + _WIDE_PATTERNS[name], wide=True) if name in _WIDE_PATTERNS else ANY_TEXT
