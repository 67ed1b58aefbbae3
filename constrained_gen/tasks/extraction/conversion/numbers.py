"""From a number as people write it to the JSON values that it may mean."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection, Iterator
from decimal import Context
from fractions import Fraction
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import regex
from babel.numbers import get_decimal_symbol, list_currencies

from constrained_gen.tasks.extraction.conversion.lexicon import CJK, Term, lexicon, pieces, words_at
from constrained_gen.tasks.extraction.conversion.notation import (
    LANGUAGES,
    LETTER,
    LONGEST,
    UNSPACED,
    Candidate,
    Notation,
    Reading,
    Words,
    fold,
    settle,
    tidy,
)

_FRACTION = r"(?:(\d{1,9})[ \xa0-]?)??(?:(?<![\d/])([1-9]\d?)/([1-9]\d{0,2})(?![\d/])|([¼-¾⅐-⅞]))"
# In "2 100.00" the space more likely parts a quantity from a price.
_GROUPED = r"[1-9]\d{0,2}(?:\xa0\d{3}|\ \d{3}(?!\.\d))++(?!\d)"
_DECIMAL = rf"(?:{_GROUPED}|\d+|(?<![\w.)])(?=\.\d))(?:[.,']\d+)*+(?:e[-+]?\d\d?(?!\w))?"
_NUMERAL = regex.compile(f"{_FRACTION}|{_DECIMAL}")
_START = regex.compile(rf"{_NUMERAL.pattern}|{LETTER}+|[{UNSPACED}]")
_BY_MARK = {
    mark: regex.compile(
        rf"(\d*|[1-9]\d{{0,2}}(?P<group>[{other}' \xa0])(?:\d{{2,3}}(?P=group))*\d{{3}})"
        rf"(?:[{mark}](\d+))?(e.+)?"
    )
    for mark, other in (".,", ",.")
}
_CURRENCIES = list_currencies()
# The guards spare most places 300 alternatives, in either direction of matching.
_CODES = rf"(?=[A-Z]{{3}})(?:{'|'.join(sorted(_CURRENCIES))})(?<=[A-Z]{{3}})"
_SYMBOL = r"[A-Z]{0,3}\p{Sc}(?:[A-Z]{2}\b)?"
_CURRENCY = rf"(?:{_SYMBOL}|(?<!\p{{L}})(?:{_CODES}|RM|R[sp]\.?|kr\.?|zł|Kč|Ft)(?!\p{{L}}))"
# A hyphen after a number, its unit or a word is no minus: "5-9", "5€-9€", "A-9".
_EDGE = rf"(?<![\d)%/+-]|\d\s?{_CURRENCY}|\d[{UNSPACED}]{{1,2}})(?:(?<!{LETTER})|(?<={_CURRENCY}))"
_BEFORE = regex.compile(rf"(?r)(?:{_EDGE}(?P<minus>[-−–－▲△]))?(?P<currency>{_CURRENCY}\s?)?")
_AFTER = regex.compile(
    rf"(?P<currency>\s?{_CURRENCY})?(?P<minus>[-−](?![\w-]| \d|\s\p{{Ll}}))?(?P<close>%?[)）])?"
)
_OPEN = regex.compile(rf"(?r)(?<!{LETTER}|\d)[(（]")
_WORD = regex.compile(rf"{LETTER}+|[{UNSPACED}]")
_WORD_BEFORE = regex.compile(rf"(?r)(?:{LETTER}|\d) ?")
_WORD_END = regex.compile(rf"(?<!{LETTER})|(?!{LETTER}|[²³])")
_ASIDE = regex.compile(r"\([^()\n]{1,30}\)(?=,| \p{L})")
# Digits, a power, or a scale joined to a currency's code: "MEUR".
_MORE = regex.compile(
    rf"\d|\p{{Numeric_Type=Numeric}}(?![克米瓦卡])|^[²³¹⁰-⁻]|(?<!\p{{L}})[kKmMTB](?:{_CODES})\b"
)
_PLAIN = re.compile(r"(?:0|[1-9][0-9]*)(?:\.(?:[0-9]{1,2}|[0-9]{4,}))?")
_DIGITS = re.compile(r"[0-9][0-9]*(?:[.,'][0-9]+)*")
_SCORE = re.compile(r"(\d+)/(?:5|10|100)")
# Numerals whose value has other digits than they have.
_IRREGULAR = re.compile(r"[0-9](?:/[1-9][0-9]{0,2}(?![0-9/])|[ \xa0][0-9]{3}(?![0-9]))")
_VULGAR = re.compile("[¼-¾⅐-⅞]")
_LINK = regex.compile(r"(?r)(?:(?P<word>[\p{L}\p{M}〇]+)|\d+)(?P<gap>[ \xa0\n.,'/-]?)")
_APART = re.compile(r"(?<=[0-9])(?:\n[0-9]| (?![0-9]{3}(?![0-9])|[0-9]+/)[0-9])")
_EVIDENCE = regex.compile(r"(?m)(?<![\w.,']|§ ?)(?!^\d+\.\d\s)")
# "5 pounds 3" may be a weight, and "15 dollars and 50" two amounts.
_HUNDREDTHS = re.compile(
    r"(.+?) (?:dollar[is]?|dolar(?:es)?|euros?|francs?|franken|pesos?|reais|ringgit"
    r"|pounds?(?=.*pence))(?:,? (?:(?:and|und|et|en|con|e|y) )?([\w -]+)"
    r" (?:cents?|cent[a-z]{4,5}|rappen|sen|pence)| (?!and |.*dozen)([\w -]+))"
)
_YUAN = re.compile(r"(.+)[元圆圓块塊]零?(?:(.)[角毛])?(?:(.)分)?(?<![元圆圓块塊])[整正]?")
_SIZES = ("scale", "abbreviation")
_ENGLISH_TOO = ("cent", "cents", "dues", "fire", "null", "once", "quince", "seize", "sept")
_MOST_TERMS = 40


class Expression(NamedTuple):
    """One number in a text."""

    start: int
    end: int
    parses: dict[str, list[Term]]  # by language; "" for digits alone
    is_negative: bool = False
    has_currency: bool = False

    def is_credible(self, notation: Notation | None = None) -> bool:
        """A short word of another language may be an ordinary word of this one: "due"."""
        own = notation and notation.locale and notation.locale.language
        first, *others = next(iter(self.parses.values()))
        is_long = len(first.text) > 2 + first.text.isascii() and first.text not in _ENGLISH_TOO
        return is_long or bool(others) or not {"", "en", CJK, own}.isdisjoint(self.parses)


def read(literal: str, notation: Notation) -> list[Reading]:
    """The readings of a literal, or none unless it holds exactly one number."""
    if len(literal) > LONGEST:
        return []
    if _PLAIN.fullmatch(literal):
        return [Reading(literal, "", False)]
    text = regex.sub(r"(?<=\d) (?=\d{3}(?!\d))", "\xa0", tidy(literal))
    text = regex.sub(r"(?<=m)[23]\b", "²", text)
    if (money := _HUNDREDTHS.fullmatch(fold(text))) and (amount := _amount(money, notation)):
        return [Reading(amount, "", False)]
    if (money := _YUAN.fullmatch(text)) and (amount := _yuan(money, notation)):
        return [Reading(amount, "", False)]
    found = list(scan(text))
    # A doubtful word counts if it is the whole literal, or beside a number of its language.
    if len(_WORD.findall(text)) > 1 or regex.search(r"(?i)\d|null|once", text):
        spoken = {name for one in found if one.is_credible(notation) for name in one.parses}
        found = [one for one in found if spoken & one.parses.keys()]
    edges = [0, *(edge for one in found for edge in one[:2]), len(text)]
    if not found or any(_changes_it(text, *edges[at : at + 2]) for at in range(0, len(edges), 2)):
        return []
    if text[0] + text[-1] == "()" and found[0].start:  # a currency that is not known, or a remark
        return []
    first, *others = (readings(text, one, notation) for one in found)
    # Contracts give a number twice: "thirty (30) days".
    if others:
        is_repeated = len(others) == 1 and regex.search(r"[(（]", text[found[0].end :])
        return [one for one in first if is_repeated and one.json in [r.json for r in others[0]]]
    return first


def _amount(money: re.Match[str], notation: Notation) -> str | None:
    """A main unit with its hundredths: "15 dollars 50". "15 dollars 5" is left open."""
    parts = []
    for part in (money[1], money[2] or money[3]):
        whole = [one.json for one in read(part, notation) if one.json.isdigit()]
        spans = [one[:2] for one in scan(part) if one.is_credible(notation)]
        if len(whole) != 1 or spans != [(0, len(part))]:
            return None
        parts += whole
    is_clear = len(parts[1]) == 2 or (len(parts[1]) == 1 and (money[2] or money[3][0] == "0"))
    return f"{parts[0]}.{parts[1]:0>2}" if is_clear else None


def _yuan(money: re.Match[str], notation: Notation) -> str | None:
    """With its tenths and hundredths: "五元三角"."""
    found = [[one.json for one in read(part or "0", notation)] for part in money.groups()]
    if any(len(some) != 1 for some in found):
        return None
    amount = "{}.{}{}".format(*(one for (one,) in found))
    return amount if re.fullmatch(r"\d+\.\d\d", amount) else None


def scan(text: str, folded: str = "", span: tuple[int, int] | None = None) -> Iterator[Expression]:
    """All that may be a number, in text order; with a span, only what overlaps it."""
    folded, words_end = folded or fold(text), -LONGEST
    first, last = span or (0, len(text))
    position = _run_start(folded, first)
    if any(map(text[max(position - 8, 0) : last].__contains__, "(（")):
        position = _run_start(folded, max(position - 20, 0))
    # A span may end in the sign or currency before a number.
    stop = last if folded[last - 1 : last].isdigit() else last + 6
    while position < stop and (token := _START.search(folded, position)) and token.start() < stop:
        start, position = token.span()
        # Brackets soon after a number in words repeat it: "ten dollars ($10)".
        if (parses := _longest(text, folded, start)) is not None:
            found = _with_affixes(text, start, *parses, is_repeat=start - words_end < 16)
            if folded[start].isalpha() and found.is_credible():
                words_end = found.end
            position = found.end
            if found.start < last and found.end > first:
                yield found


def _run_start(folded: str, position: int) -> int:
    """A place, at most a literal's length back, that no number reaches across."""
    limit = max(position - LONGEST, 0)
    while (link := _LINK.match(folded, limit, position)) and not _APART.match(folded, position - 1):
        word, gap = link.group("word", "gap")
        if word and gap and word not in pieces() and not _has_number(word):
            break
        position = link.start()
    return position - (folded[position - 1 : position] == ".")  # ".125"


def places(words: Words, locale: str) -> dict[str, list[tuple[int, int]]]:
    """Where numbers may stand, by `significant` digits; under "*" where only parsing can tell."""
    found = {"*": list(words.where(_has_number))}
    if locale not in ("", "en"):  # its short words are credible
        found["*"] += words.where(lambda word: len(word) < 3 and locale in lexicon().get(word, ()))
    for pattern in (_IRREGULAR,) if words.folded.isascii() else (_IRREGULAR, _VULGAR):
        found["*"] += [one.span() for one in pattern.finditer(words.folded)]
    for one in _DIGITS.finditer(words.folded):
        found.setdefault(significant(one[0]), []).append(one.span())
    return found


def significant(numeral: str) -> str:
    """The digits that no decimal mark, group mark or power of ten changes."""
    return numeral.replace(".", "").replace(",", "").replace("'", "").strip("0")


@lru_cache(1 << 14)
def _has_number(letters: str) -> bool:
    """Whether a run of letters may hold number words. "to" and "on" alone are too common."""
    if letters.isascii() and len(letters) < 3:
        return False
    return any(
        steps[-1][0] >= word.end()
        and any(term.kind in ("number", "scale", "over") or term.value > 2 for _, term in steps)
        for word in _WORD.finditer(letters)
        for steps in _parses(letters, word.start()).values()
    )


def readings(text: str, found: Expression, notation: Notation) -> list[Reading]:
    """The readings of an expression that `scan` found in the text."""
    own = notation.locale.language if notation.locale else ""
    written, candidates = text[found.start : found.end], []
    for language, terms in found.parses.items():
        roles, last = {"": terms}, terms[-1]
        if len(last.text) < 3 and "en" in found.parses and language not in ("en", own):
            continue
        if last.kind in _SIZES and len(terms) == 2 and terms[0].kind == "digits":
            order = _roles(text, found, last.text, language == own != "en")
            roles = {role: terms if role == "scale" else terms[:1] for role in order}
        elif written.lower() in ("six cent", "six cents"):  # English or French
            roles = {"unit": [Term("number", 6)], "scale": terms}
        elif language == CJK and _is_elided(terms):
            roles = {"elided": [*terms, Term("scale", terms[-2].value // 10)], "exact": terms}
        elif score := _SCORE.fullmatch(last.text):
            roles = {"fraction": terms, "score": [Term("digits", 0, score[1])]}
        is_bracketed = written[0] in "(（"
        signs = {"accounting": True, "aside": False} if is_bracketed else {"": found.is_negative}
        for (role, meant), (sign, is_minus) in product(roles.items(), signs.items()):
            values = {mark: to_json(meant, mark) for mark in ".,"}
            for mark, value in values.items():
                if value:
                    tags = mark * (values["."] != values[","]), language, role, sign
                    minus = "-" if is_minus and value.strip("0.") else ""
                    candidates.append(Candidate(minus + value, tags))

    def preferences() -> Iterator[Collection[str]]:
        if notation.locale:
            yield from ({get_decimal_symbol(notation.locale)}, {own})
        yield (marks := notation.evidence(_decimal_marks))
        # Elsewhere "billion" is 10**12, but is a singular.
        if marks == {"."} or not regex.match(r"\D*1[^\d.,]", written):
            yield {"en"}
        if written not in notation.evidence(_asides):
            yield {"accounting"}

    return settle(candidates, preferences())


def _roles(text: str, found: Expression, word: str, is_own: bool) -> list[str]:
    """Whether the word after digits is a scale, or a unit or other word; the likelier first."""
    if len(word) > 4 or not word.isascii() or word in ("bn", "mn", "mio", "lakh"):
        return ["scale"]
    if len(word) == 4 and word[0] in "kmt" and word[1:].upper() in _CURRENCIES:
        return ["scale"]
    if len(word) > 2:
        is_abbreviated = text.startswith(".", found.end) or not regex.search("[aeiou]", word)
        return ["scale"] if is_own or is_abbreviated or found.has_currency else ["scale", "unit"]
    if not found.has_currency and word != "k":
        is_unit = word in ("l", "t", "mm", "mi") and text[found.end - 1] != "T" and not is_own
        return ["unit"] if is_unit else ["unit", "scale"]
    # After a space, a letter may be a tax code on a receipt, or kelvins.
    if regex.search(rf"(?i)\d\s{word}$", text[found.start : found.end]):
        return ["scale", "unit"] if word in ("k", "m") else ["unit", "scale"]
    return ["scale"]


def _is_elided(terms: list[Term]) -> bool:
    """三万五 is 35,000 in Chinese and 30,005 in Japanese."""
    is_digit = 0 < terms[-1].value < 10 or (terms[-1].kind == "digits" and len(terms[-1].text) == 1)
    return is_digit and len(terms) > 1 and terms[-2].kind == "scale" and terms[-2].value > 10


def _parses(text: str, start: int) -> dict[str, list[tuple[int, Term]]]:
    """Each language's terms from `start` on, with their ends."""
    parses: dict[str, list[tuple[int, Term]]] = {}
    head, position = [], start
    if numeral := _NUMERAL.match(text, start):
        head = parses[""] = [(numeral.end(), Term("digits", 0, numeral[0]))]
        position = _next(text, numeral.end())
    for language, step in words_at(text, position).items():
        steps = [*head, step]
        while len(steps) < _MOST_TERMS and step[1].kind not in ("unit", "vague"):
            # A long run of "one one one" is no number, and would be slow to refuse.
            if all(term.kind == "number" for _, term in steps) and len(steps) > 3:
                break
            at = _next(text, step[0])
            if numeral := _NUMERAL.match(text, at):
                if "-" in text[step[0] : at]:
                    break
                steps.append(step := (numeral.end(), Term("digits", 0, numeral[0])))
            elif following := words_at(text, at).get(language):
                steps.append(step := following)
            else:
                break
        parses[language] = steps
    return parses


def _next(text: str, position: int) -> int:
    return position + (text[position : position + 1] in (" ", "\xa0", "-", "\n"))


def _longest(text: str, folded: str, start: int) -> tuple[int, dict[str, list[Term]]] | None:
    """The end of the longest number at `start`, and its terms in each language that has it."""
    parses = _parses(folded, start)
    if len(parses) == 1 and "" in parses:
        [(end, term)] = parses[""]
        return (end, {"": [term]}) if _digits(term.text, ".") or _digits(term.text, ",") else None
    valid: dict[int, dict[str, list[Term]]] = {}
    for language in sorted(parses, key=("", *LANGUAGES).index):
        steps = parses[language]
        while steps and not _is_number(text, start, steps, language):
            steps = steps[:-1]
        if steps and (not language or steps[-1][1].kind != "digits" or len(steps) > 1):
            valid.setdefault(steps[-1][0], {})[language] = [term for _, term in steps]
    return (max(valid), valid[max(valid)]) if valid else None


def _with_affixes(
    text: str, start: int, end: int, found: dict[str, list[Term]], is_repeat: bool
) -> Expression:
    """A number with its sign and brackets, and the currency that bears on its reading."""
    is_minus = any(terms[0].kind == "minus" for terms in found.values())
    found = {name: terms[terms[0].kind == "minus" :] for name, terms in found.items()}
    before = _BEFORE.match(text, max(start - 12, 0), start)
    after = _AFTER.match(text, end)
    left = before.start() if before else start
    has_currency = bool(after["currency"] or (before and before["currency"]))
    if after["close"] and not is_repeat and _OPEN.match(text, max(left - 2, 0), left):
        is_minus = is_minus or bool(before and before["minus"])
        if not is_minus:
            return Expression(left - 1, after.end(), found, True, has_currency)
    if any(terms[-1].kind == "abbreviation" for terms in found.values()):
        start, end = left, max(end, after.end("currency"))
    if before and before["minus"]:
        start, is_minus = left, True
    elif after["minus"] and "" in found:
        end, is_minus = after.end("minus"), True
    return Expression(start, end, found, is_minus, has_currency)


def _is_number(text: str, start: int, steps: list[tuple[int, Term]], language: str) -> bool:
    terms, end = [term for _, term in steps], steps[-1][0]
    if terms[0].kind == "minus":
        # After a word it is a difference or an idiom: "au moins 5". "min" is also a minimum.
        is_sure = terms[0].text in ("minus", "negative") or language == CJK
        if terms[0].text in ("min", "am") or (not is_sure and _WORD_BEFORE.match(text, 0, start)):
            return False
        terms = terms[1:]
    if not terms or (terms[-1].kind != "digits" and not _WORD_END.match(text, end)):
        return False
    first, last, is_unspaced = terms[0], terms[-1], language in (CJK, "ko")
    if first.kind == "scale" and language != CJK:
        # "some hundred thousand" and "millions" lack a count; "environ cent vingt" needs none.
        is_whole = any(term.kind == "number" for term in terms)
        is_first = not _WORD_BEFORE.match(text, 0, start)
        is_valid = (is_first or is_whole) if first.value <= 1000 else (is_first and is_whole)
        if language == "ko" or not is_valid:
            return False
    if len(terms) > 1 and any(term.kind == "digits" for term in terms):
        if last.kind == "abbreviation" and text[steps[-2][0]] in "-\n":  # "Form 10-K"
            return False
        if last.kind == "digits" and terms[-2].kind in _SIZES:
            return is_unspaced and text[steps[-2][0]].isdigit() and bool(to_json(terms))
        # "5 million to", "50 cents" and "3 set" hold words of other languages.
        if not is_unspaced and any(
            term.kind in ("number", "ordinal") or (term.value == 100 and len(term.text) < 6)
            for term in terms
        ):
            return False
    return last.text != "a" and bool(to_json(terms) or to_json(terms, ","))


def to_json(terms: list[Term], mark: str = ".") -> str | None:
    """The size that the terms make with this decimal mark. Written decimals are kept."""
    if len(terms) == 1 and terms[0].kind == "digits":
        written = _digits(terms[0].text, mark)
        if written and "e" not in written and "/" not in written:
            return written
    if (value := _value(terms, mark)) is None:
        return None
    if value.denominator == 1:
        return str(value)
    return format(Context(prec=16).divide(value.numerator, value.denominator), "f")


@lru_cache(1 << 12)
def _digits(numeral: str, mark: str) -> str | None:
    """In a form that `Fraction` reads, if the numeral can have this decimal mark."""
    if len(numeral) > LONGEST:
        return None
    if mark == "." and _PLAIN.fullmatch(numeral):
        return numeral
    if found := regex.fullmatch(_FRACTION, numeral):
        whole, over, under, char = found.groups()
        if char:
            over, under = unicodedata.normalize("NFKD", char).split("⁄")
        is_proper = int(over) < int(under)
        return f"{int(whole or 0) * int(under) + int(over)}/{under}" if is_proper else None
    if not (found := _BY_MARK[mark].fullmatch(numeral)):
        return None
    whole = regex.sub(r"\D", "", found[1]).lstrip("0") or "0"
    return whole + (f".{found[3]}" if found[3] else "") + (found[4] or "")


def _value(terms: list[Term], mark: str) -> Fraction | None:
    kinds = [term.kind for term in terms]
    if "plus" in kinds:
        at = kinds.index("plus")
        whole, part = _sum(terms[:at], mark), _value(terms[at + 1 :], mark)
        is_fraction = "over" in kinds[at:] and terms[at + 1].value != 100
        return whole + part if whole and part and is_fraction and part < 1 else None
    for at in range(1, len(terms) - 2):
        if terms[at].text == "and" and kinds[at + 2] in ("half", "ordinal"):
            return _mixed(terms[:at], terms[at + 1], terms[at + 2], terms[at + 3 :])
    if "half" in kinds[1:] and (half := terms[at := kinds.index("half")]).text != "half":
        is_joined = kinds[at - 1] == "and"  # "deux et demi", but "zweieinhalb"
        parts = terms[: at - is_joined], Term("number", 1, "a"), half, terms[at + 1 :]
        return _mixed(*parts) if is_joined != (half.text == "einhalb") else None
    if "over" in kinds:
        at = kinds.index("over")
        under, over = _value(terms[:at], mark), _value(terms[at + 1 :], mark)
        # 百分之五 is 5%, and a percentage is read as it stands.
        return over / (1 if terms[0].value == 100 else under) if over and under else None
    if kinds == ["number", "ordinal"] and 0 < terms[0].value < min(terms[1].value, 10):
        return Fraction(terms[0].value, terms[1].value) if terms[1].value > 2 else None
    if "point" in kinds:
        at = stop = kinds.index("point")
        while kinds[stop + 1 : stop + 2] == ["number"]:
            stop += 1
        whole, decimals = _value(terms[:at], mark), terms[at + 1 : stop + 1]
        if whole is None or not decimals or any(term.value > 9 for term in decimals[:-1]):
            return None
        if any(term.value == 10 for term in terms[stop + 1 :]):  # 三点二十 is a time
            return None
        numeral = f"{whole}{mark}{''.join(str(term.value) for term in decimals)}"
        terms = [Term("digits", 0, numeral), *terms[stop + 1 :]]
    return _sum(terms, mark)


def _mixed(terms: list[Term], over: Term, under: Term, scales: list[Term]) -> Fraction | None:
    """A whole number and a fraction: "two and a half million"."""
    whole = _sum(terms, ".")
    # "two and a third party"
    is_part = (
        under.kind == "half" or under.text == "quarter" or (over.text != "a" and under.value > 2)
    )
    if not (whole and is_part and over.kind == "number" and 0 < over.value < under.value <= 10):
        return None
    part = Fraction(over.value, under.value)
    if whole < 100 and terms[-1].kind == "number" and [t.kind for t in scales] in ([], ["scale"]):
        return (whole + part) * (scales[0].value if scales else 1)
    # "one million and a half" is half a million more. After "hundred" that is open.
    is_large = len(terms) == 2 and terms[1].kind == "scale" and terms[1].value > 1000
    return whole + part * terms[1].value if is_large and over.text == "a" and not scales else None


def _sum(terms: list[Term], mark: str) -> Fraction | None:
    # Each addend, with the scale that ends it (1 if none): the next must be smaller than that.
    addends: list[tuple[Fraction, int]] = []
    for index, (kind, value, text) in enumerate(terms):
        previous = terms[index - 1].kind if index else None
        is_inside = previous in ("scale", "number") and index + 1 < len(terms)
        if is_inside and (kind == "and" or text in ("零", "〇")) and addends[-1][1] > 1:
            continue
        if kind in _SIZES:
            count, is_empty = Fraction(0), True
            while addends and addends[-1][1] < value + (previous == "scale" and value > 1000):
                count, is_empty = count + addends.pop()[0], False
            is_odd = kind == "abbreviation" and (previous != "digits" or len(terms) > 2)
            if is_odd or (not count and (not is_empty or value == 12)):
                return None
            addend = Fraction(value) if is_empty else count * value, value
        elif kind == "number":
            addend = Fraction(value), 10 ** (len(str(value)) - 1) if value >= 100 else 1
        elif kind == "digits" and (written := _digits(text, mark)):
            addend = Fraction(written), 1
        else:
            return None
        if addends and (addends[-1][1] == 1 or addend[0] >= addends[-1][1]):
            return None
        addends.append(addend)
    return sum((value for value, _ in addends), Fraction(0)) if addends else None


def _changes_it(text: str, start: int, end: int) -> bool:
    """Whether the text beside a number may change its size or sign."""
    gap = fold(text[start:end])
    # A dash that stands apart may be a minus or a bullet.
    is_dashed = end < len(text) and regex.search(r"(?<!\w)-\W*(\w{1,4}\W*)?$", gap)
    if is_dashed or _MORE.search(text[start:end]):
        return True
    position = 0
    for word in _WORD.finditer(gap):
        is_next = bool(start) and not gap[: word.start()].strip(" -")
        is_last = end < len(text) and not gap[word.end() :].strip(" -")
        meanings = words_at(gap, word.start())
        starts = [term for _, term in meanings.values() if term.kind in ("number", "scale")]
        position = max([position, *(at for at, term in meanings.values() if term.kind == "unit")])
        if word.start() < position:
            continue
        # Up to three letters may be an ending: "Fünftel", "Hunderte".
        stems = [word[0][:size] for size in range(max(len(word[0]) - 3, 5), len(word[0]))]
        stems += [word[0][at:] for at in range(3, len(word[0]) - 4)]  # "zigtausend"
        terms = [term for stop, term in meanings.values() if stop >= word.end()]
        terms += [term for stem in stems for term in lexicon().get(stem, {}).values()]
        for kind, value, letters in terms:
            is_long = (len(letters) > 4 or not letters.isascii()) and letters != "cents"
            is_large = value > 100 and (len(letters) > 2 or letters == "k")
            if (
                kind in ("vague", "half", "over")
                or (kind in ("scale", "ordinal") and value > 2 and is_long)
                or (kind in _SIZES and (is_next or is_last) and is_large)
                or (kind in ("minus", "point") and is_last)
            ):
                return True
        # A compound that is not understood: "novecentottomila".
        if is_next and any(t.value > 9 and len(t.text) > 4 < len(word[0]) - 5 for t in starts):
            return True
    return False


def _decimal_marks(source: str) -> set[str]:
    """The decimal marks that fit every numeral of the text."""
    marks, text = {".", ","}, fold(source)
    # "2.1" at the start of a line numbers a section, and "3.6." is a date.
    for one in _DIGITS.finditer(text):
        if one[0].isdigit() or not _EVIDENCE.match(text, one.start()):
            continue
        if fitting := {mark for mark in ".," if _digits(one[0], mark)}:
            marks &= fitting
    return marks


def _asides(source: str) -> set[str]:
    """Brackets inside a sentence may hold a remark, not a loss: "Anna (34) lives here"."""
    return set(_ASIDE.findall(source))
