"""The e-mail addresses and URLs that pydantic accepts."""

from __future__ import annotations

import string
from functools import cache, lru_cache

from constrained_gen.automata.regular import charsets, hosts
from constrained_gen.automata.regular.charsets import Ranges
from constrained_gen.automata.regular.formats import ATEXT, IPV4, IPV6, PERCENT
from constrained_gen.automata.regular.patterns import parse
from constrained_gen.automata.regular.terms import (
    EMPTY,
    NOTHING,
    Chars,
    Term,
    alt,
    cat,
    chars,
    literal,
    optional,
    repeat,
    words,
)

URL_LENGTH = 2083  # the limit of an `HttpUrl`, in bytes

_DOT = literal(".")
_LETTERS = charsets.of(string.ascii_letters)
_RESERVED = ("arpa", "invalid", "local", "localhost", "onion", "test")  # email-validator's
_SPECIAL = ("http", "https", "ftp", "ws", "wss", "file")  # schemes with rules of their own
_PORT = "(:([1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655([0-2][0-9]|3[0-5])))?"
_IN_URL = "a-zA-Z0-9._~!$&'()*+,;=:@/?-"


@cache
def email() -> Term:
    """An address has at most 254 bytes, 64 of them before the @."""
    atext = parse(f"[{ATEXT}-]")
    assert isinstance(atext, Chars)
    names = [_name(atext.ranges, (), 64)]
    for width in (2, 3):
        letters, marks = hosts.letters(width)
        names.append(_name((*atext.ranges, *letters), marks, 64 // width))
    top = hosts.word_but(_RESERVED, _LETTERS, _LETTERS, 2, 24)
    encoded = cat(alt(parse(hosts.idna_label(62)), hosts.PUNYCODE), _DOT)
    domain = alt(
        cat(hosts.any_subdomains(189 - 24, hosts.idna_label, least=1), top),
        cat(repeat(encoded, 1, 2), alt(top, hosts.PUNYCODE)),
        hosts.international(top, 3),
    )
    return cat(alt(*names), literal("@"), domain)


@cache
def named_email() -> Term:
    """email-validator takes other letters than ASCII's only in quotes."""
    word = "[a-zA-Z][a-zA-Z0-9'&_-]{0,29}"
    inside = alt(chars(hosts.letters(3)[0]), parse("[a-zA-Z0-9 '&_.,()-]"))
    quoted = cat(literal('"'), repeat(inside, 1, 80), literal('"'))
    name = alt(parse(f"{word}( {word}){{0,7}}"), quoted)
    return alt(email(), cat(name, literal(" <"), email(), literal(">")))


def _name(first: Ranges, marks: Ranges, most: int) -> Term:
    """Up to `most` characters, with single dots between them: few long parts, or many short."""
    start, other = chars(charsets.union(first)), chars(charsets.union([*first, *marks]))

    def parts(count: int) -> Term:
        part = cat(start, repeat(other, 0, (most + 1) // count - 2))
        return cat(part, repeat(cat(_DOT, part), 0, count - 1))

    dotted = cat(start, repeat(alt(other, cat(_DOT, start)), 0, (most - 1) // 2))
    return alt(dotted, *map(parts, (1, 2, 3, 5)))


@lru_cache(maxsize=32)
def url(
    schemes: tuple[str, ...], host_required: bool, many_hosts: bool, strict: bool, limited: bool
) -> Term:
    """No `schemes` means any. A `limited` one stays within `URL_LENGTH`."""
    host = cat(_host(), parse(_PORT))
    word = rf"([a-zA-Z0-9._~!$&'()*+-]|{PERCENT})"
    user = parse(f"({word}{{1,24}}(:{word}{{0,24}})?@|:{word}{{1,24}}@)?")
    if not limited:
        user = parse(f"({word}+(:{word}*)?@|:{word}+@)?")
    more = repeat(cat(literal(","), host), 0, 9) if many_hosts and not limited else EMPTY
    rest = _rest(strict, limited)
    path = optional(alt(cat(parse("[/?]"), rest), cat(literal("#"), _rest(strict, limited, False))))
    # In strict mode, a user's name is a fault.
    network = cat(literal("://"), EMPTY if strict else user, host, more, path)
    listed = schemes or _SPECIAL
    named = words(scheme.encode() for scheme in listed if scheme != "file")
    first = charsets.of(string.ascii_lowercase)
    later = charsets.of(string.ascii_lowercase + string.digits + "+.-")
    others = NOTHING if schemes else hosts.word_but(_SPECIAL, first, later, 1, 31)
    ways = [cat(alt(named, others), network)]
    if not host_required:
        file = literal("file") if "file" in listed else NOTHING
        ways.append(cat(alt(file, others), literal(":///"), rest))
        ways.append(cat(others, parse(":[a-zA-Z0-9+]"), rest))  # as mailto: and urn: are
    return alt(*ways)


def _host() -> Term:
    """A last label that starts with a digit would be read as part of an IP address."""
    inner = charsets.of(string.ascii_letters + string.digits + "_-")

    def label(first: Ranges) -> Term:
        """What starts with xn-- must be Punycode."""
        ways, start = [hosts.PUNYCODE], EMPTY
        for count, cases in enumerate(("xX", "nN", "-", "-")):
            free = chars(charsets.minus(inner if count else first, charsets.of(cases)))
            way = cat(free, repeat(chars(inner), 0, 62 - count))
            ways.append(cat(start, optional(way) if count else way))
            start = cat(start, chars(charsets.of(cases)))
        return alt(*ways)

    subdomain = cat(label(charsets.minus(inner, charsets.of("-"))), _DOT)
    name = cat(repeat(subdomain, 0, 9), label(_LETTERS))
    top = parse("[a-zA-Z]{2,24}")
    return alt(name, hosts.international(top, 4), parse(rf"{IPV4}|\[{IPV6}\]"))


def _rest(strict: bool, limited: bool, has_fragment: bool = True) -> Term:
    """A path, a query and a fragment. If `limited`, they have at most 1,200 bytes."""
    unit = parse(f"[\u00a1-\ud7ff\uf900-\ufdcf\U00010000-\U0001fffd{_IN_URL}]|{PERCENT}")
    if not strict:
        unit = alt(unit, parse(r"[][{}|^]"))
    fragment = optional(cat(literal("#"), repeat(unit, 0, 49 if limited else None)))
    found = cat(repeat(unit, 0, 250 if limited else None), fragment if has_fragment else EMPTY)
    long = parse(f"[][{{}}|^%#{_IN_URL}]{{0,1200}}") if limited and not strict else NOTHING
    return alt(found, long)
