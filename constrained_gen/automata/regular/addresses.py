"""Host names in any script, IP addresses, and the e-mail addresses and URLs that pydantic accepts.

A label has at most 63 bytes, and a host name 253. Beyond ASCII those limits hold for the label's
Punycode, so a label has only as many letters as are sure to fit.
"""

from __future__ import annotations

import string
import unicodedata
from collections.abc import Callable, Collection
from functools import cache, lru_cache

from constrained_gen.automata.regular import charsets
from constrained_gen.automata.regular.charsets import Ranges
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

_ALNUM, _LDH = "[a-zA-Z0-9]", "[a-zA-Z0-9-]"
_DOT, _HYPHEN = literal("."), literal("-")
_DIGITS, _ASCII = charsets.of(string.digits), charsets.of(string.ascii_letters)
# Only its form: whether it decodes to a valid label is no regular rule.
PUNYCODE = parse(f"xn--({_ALNUM}{_LDH}{{0,30}}-{_ALNUM}{{2,25}}|{_ALNUM}{{2,57}})[a-z]")

# Blocks of code points
_LATIN = ((0xC0, 0x24F), (0x1E00, 0x1EF9))
_ALPHABETS = ((0x386, 0x3CE), (0x400, 0x4FF), (0x531, 0x586))  # Greek, Cyrillic, Armenian
# The scripts of India, Thai, Lao, Burmese, Georgian, Ethiopic and Khmer
_SOUTHERN = ((0x900, 0xC54), (0xC60, 0xEDD), (0x1000, 0x1039), (0x10D0, 0x10F0), (0x1200, 0x135A))
_SOUTHERN_BLOCKS = (*_SOUTHERN, (0x1780, 0x17B3), (0x17B6, 0x17D2))
_RIGHT_TO_LEFT = ((0x5D0, 0x5EA), (0x621, 0x6D3))
_EAST_ASIAN: Ranges = (
    *((0x3005, 0x3005), (0x3041, 0x3096), (0x30A1, 0x30FA), (0x30FC, 0x30FC)),
    *((0x4E00, 0x9FA5), (0xAC00, 0xD7A3)),
)
URL_LENGTH = 2083  # the limit of an `HttpUrl`, in bytes

HEX = "[0-9a-fA-F]"
PERCENT = f"%{HEX}{{2}}"
_RESERVED = ("arpa", "invalid", "local", "localhost", "onion", "test")  # email-validator's
_SPECIAL = ("http", "https", "ftp", "ws", "wss", "file")  # schemes with rules of their own
_PORT = "(:([1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655([0-2][0-9]|3[0-5])))?"
_IN_URL = "a-zA-Z0-9._~!$&'()*+,;=:@/?-"
OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
IPV4 = rf"({OCTET}\.){{3}}{OCTET}"
GROUP = HEX + "{1,4}"  # of an IPv6 address
ATEXT = "a-zA-Z0-9!#$%&'*+/=?^_`{|}~"  # RFC 5322's characters before an @, but for the hyphen


def label(most: int) -> str:
    return f"{_ALNUM}({_LDH}{{0,{most - 2}}}{_ALNUM})?"


def idna_label(most: int) -> str:
    """IDNA reserves the labels that have hyphens as their third and fourth characters."""
    if most < 5:
        return label(most)
    longer = f"{_LDH}({_ALNUM}{_LDH}|-{_ALNUM}){_LDH}{{0,{most - 5}}}"
    return f"{_ALNUM}(({_LDH}{{0,2}}|{longer}){_ALNUM})?"


_LETTERED = parse(idna_label(62).replace(_ALNUM, "[a-zA-Z]", 1))


def subdomains(room: int, label: Callable[[int], str], least: int = 0) -> str:
    """Labels, each with its dot, in `room` characters: few long ones, or many short ones.

    Counting the characters beside the labels would be exact, and make masks forty times slower.
    """
    counts = (room // 64, 4, 7, 12, 36)
    ways = (rf"({label(min(63, room // n - 1))}\.){{{least},{n}}}" for n in counts)
    return f"({'|'.join(ways)})"


def any_subdomains(room: int, label: Callable[[int], str], least: int = 0) -> Term:
    """`subdomains`, or one or two long labels among short ones, as cloud services have."""
    short, long = (parse(rf"{label(most)}\.") for most in (19, 63))
    mixed = (
        cat(repeat(short, 0, before), repeat(long, 1, count), repeat(short, 0, after))
        for count, before in ((1, 0), (1, 3), (2, 0), (2, 2))
        if (after := (room - 64 * count) // 20 - before) >= 0
    )
    return alt(parse(subdomains(room, label, least)), *mixed)


def hostname(label: Callable[[int], str]) -> Term:
    long = parse(rf"({label(63)}\.){{0,2}}{label(63)}(\.{label(61)})?")
    return alt(long, cat(any_subdomains(253 - 24, label), parse(label(24))))


def idn_hostname() -> Term:
    """IDNA 2008 has no capitals beyond ASCII. Other readers of a name turn them to lower case."""
    last = alt(_LETTERED, *_labels(False))
    return alt(hostname(idna_label), last, international(last, 4, capitals=False))


def international(last: Term, count: int, capitals: bool = True) -> Term:
    """Two to `count` labels of any script, or one among short ones, in `63 * count` bytes.

    `last` is the top-level label, beside those that start with a letter beyond ASCII.
    """
    unicode, backward = alt(*_labels(capitals)), _label(_letters(_RIGHT_TO_LEFT), (), 20)
    top = alt(last, *_labels(capitals, has_ascii=False))
    short = cat(parse(idna_label(19)), _DOT)

    def before(*labels: Term) -> Term:
        return repeat(cat(alt(*labels), _DOT), 1, count - 1)

    return alt(
        cat(before(unicode, parse(idna_label(62))), top),
        cat(repeat(short, 0, count - 1), unicode, _DOT, optional(short), top),
        # In a name with a label from right to left, every label starts with a letter.
        cat(before(backward, _LETTERED), alt(backward, last)),
    )


def letters(widest: int) -> tuple[Ranges, Ranges]:
    """The non-ASCII letters of labels, of up to `widest` bytes, and the marks among them."""
    blocks = charsets.union([*_LATIN, *_ALPHABETS, *_SOUTHERN_BLOCKS, *_RIGHT_TO_LEFT])
    marks = charsets.of(_allowed(_SOUTHERN_BLOCKS, ("Mn", "Mc")))
    span = ((0, 0x7FF if widest == 2 else 0xFFFF),)
    found = charsets.union([*_letters(blocks, True), *_EAST_ASIAN])
    return charsets.common(found, span), charsets.common(marks, span)


def word_but(taken: Collection[str], first: Ranges, rest: Ranges, low: int, high: int) -> Term:
    """A word that is none of `taken`, in any letter case. A complement would slow every mask."""
    heads = {word[0]: charsets.of(word[0] + word[0].upper()) for word in taken if word}
    free = charsets.minus(first, charsets.union(span for one in heads.values() for span in one))
    ways = [cat(chars(free), repeat(chars(rest), max(0, low - 1), high - 1))]
    for head, cases in heads.items():
        tails = [word[1:] for word in taken if word[:1] == head]
        start = chars(charsets.common(cases, first))
        ways.append(cat(start, word_but(tails, rest, rest, low - 1, high - 1)))
    return alt(*ways, EMPTY if low <= 0 and "" not in taken else NOTHING)


def _labels(capitals: bool, has_ascii: bool = True) -> list[Term]:
    """Labels in left-to-right scripts. Without `has_ascii`, none starts with an ASCII letter."""
    basic = _ASCII if capitals else charsets.of(string.ascii_lowercase)
    first, latin = basic if has_ascii else (), _letters(_LATIN, capitals)
    found = [
        _label((*first, *latin), basic, 20),
        _label(_letters(_ALPHABETS, capitals), (), 20),
        _label(_letters(_SOUTHERN_BLOCKS), (), 15),
        _syllables(),
        _label((*first, *_EAST_ASIAN), basic, 12),
    ]
    # A long word with one accent
    alnum = chars(charsets.union([*_DIGITS, *basic]))
    before = optional(cat(_label(basic, (), 30), optional(_HYPHEN)))
    after = cat(repeat(alnum, 0, 10), optional(cat(_HYPHEN, repeat(alnum, 1, 10))))
    return [*found, cat(before, chars(latin), after)] if has_ascii else found


@cache
def _syllables() -> Term:
    """Letters with marks, in normal form C: none joins its letter, or belongs before another."""
    bases, marks = (_allowed(_SOUTHERN_BLOCKS, kinds) for kinds in (("Lo",), ("Mn", "Mc")))
    composed = (unicodedata.normalize("NFD", one) for one in bases)
    joining = {parts[-1] for parts in composed if len(parts) > 1}
    base, kept = chars(charsets.of(bases)), {*marks} - joining
    early = {
        mark for mark in kept if unicodedata.combining(mark) <= unicodedata.combining("\u0e48")
    }
    last = chars(charsets.of("\u0901\u0902\u0981\u0982\u0a02\u0a70\u0a82\u0c02\u0e48\u0e49"))
    one, first = (optional(chars(charsets.of(found))) for found in (kept, early))
    # A nasal or a tone may follow another mark.
    return alt(repeat(cat(base, one), 1, 8), repeat(cat(base, first, optional(last)), 1, 5))


def _label(first: Ranges, more: Ranges, most: int) -> Term:
    """As `idna_label`. It starts with one of `first`, and goes on with `more` and digits too."""
    letter = chars(charsets.union([*first, *more, *_DIGITS]))
    inner = alt(letter, _HYPHEN)
    longer = cat(inner, alt(cat(letter, inner), cat(_HYPHEN, letter)), repeat(inner, 0, most - 5))
    rest = optional(cat(alt(repeat(inner, 0, 2), longer), letter))
    return cat(chars(charsets.union(first)), rest)


@cache
def _letters(blocks: Ranges, capitals: bool = False) -> Ranges:
    found = _allowed(blocks, ("Ll", "Lo"))
    upper = (char.upper() for char in found if capitals and char.upper().lower() == char)
    return charsets.common(charsets.of([*found, *upper]), blocks)


def _allowed(blocks: Ranges, categories: tuple[str, ...]) -> list[str]:
    """IDNA's rule, for the characters of Unicode 3.2, which every validator knows."""
    return [
        char
        for low, high in blocks
        for char in map(chr, range(low, high + 1))
        if unicodedata.category(char) in categories
        and unicodedata.ucd_3_2_0.category(char) != "Cn"
        and (char in "ßς" or unicodedata.normalize("NFKC", char.casefold()) == char)
    ]


def _ipv6(count: int, ipv4: bool) -> list[str]:
    """The ways to write `count` groups, with a colon after them if an IPv4 address follows."""

    def last(most: int) -> str:
        if ipv4:
            return f"({GROUP}:){{0,{most}}}"
        return f"({GROUP}(:{GROUP}){{0,{most - 1}}})?" if most else ""

    whole = f"({GROUP}:){{{count - 1}}}{GROUP}" + ":" * ipv4
    shortened = (f"({GROUP}:){{{first}}}:{last(count - 1 - first)}" for first in range(1, count))
    return [whole, f"::{last(count - 1)}", *shortened]


IPV6 = f"({'|'.join(_ipv6(8, False))}|({'|'.join(_ipv6(6, True))}){IPV4})"


@cache
def email() -> Term:
    """An address has at most 254 bytes, 64 of them before the @."""
    atext = parse(f"[{ATEXT}-]")
    assert isinstance(atext, Chars)
    names = [_name(atext.ranges, (), 64)]
    for width in (2, 3):
        others, marks = letters(width)
        names.append(_name((*atext.ranges, *others), marks, 64 // width))
    top = word_but(_RESERVED, _ASCII, _ASCII, 2, 24)
    encoded = cat(alt(parse(idna_label(62)), PUNYCODE), _DOT)
    domain = alt(
        cat(any_subdomains(189 - 24, idna_label, least=1), top),
        cat(repeat(encoded, 1, 2), alt(top, PUNYCODE)),
        international(top, 3),
    )
    return cat(alt(*names), literal("@"), domain)


@cache
def named_email() -> Term:
    """email-validator takes other letters than ASCII's only in quotes."""
    word = "[a-zA-Z][a-zA-Z0-9'&_-]{0,29}"
    inside = alt(chars(letters(3)[0]), parse("[a-zA-Z0-9 '&_.,()-]"))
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
    """URLs of these `schemes`, or of any if none. A `limited` URL stays within `URL_LENGTH`."""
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
    others = NOTHING if schemes else word_but(_SPECIAL, first, later, 1, 31)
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
        ways, start = [PUNYCODE], EMPTY
        for count, cases in enumerate(("xX", "nN", "-", "-")):
            free = chars(charsets.minus(inner if count else first, charsets.of(cases)))
            way = cat(free, repeat(chars(inner), 0, 62 - count))
            ways.append(cat(start, optional(way) if count else way))
            start = cat(start, chars(charsets.of(cases)))
        return alt(*ways)

    subdomain = cat(label(charsets.minus(inner, charsets.of("-"))), _DOT)
    name = cat(repeat(subdomain, 0, 9), label(_ASCII))
    top = parse("[a-zA-Z]{2,24}")
    return alt(name, international(top, 4), parse(rf"{IPV4}|\[{IPV6}\]"))


def _rest(strict: bool, limited: bool, has_fragment: bool = True) -> Term:
    """A path, a query and a fragment. If `limited`, they have at most 1,200 bytes."""
    unit = parse(f"[\u00a1-\ud7ff\uf900-\ufdcf\U00010000-\U0001fffd{_IN_URL}]|{PERCENT}")
    if not strict:
        unit = alt(unit, parse(r"[][{}|^]"))
    fragment = optional(cat(literal("#"), repeat(unit, 0, 49 if limited else None)))
    found = cat(repeat(unit, 0, 250 if limited else None), fragment if has_fragment else EMPTY)
    long = parse(f"[][{{}}|^%#{_IN_URL}]{{0,1200}}") if limited and not strict else NOTHING
    return alt(found, long)
