"""The words that numbers are made of, from CLDR's spell-out rules and compact formats."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import product
from typing import NamedTuple

import regex
from babel import Locale
from unicode_rbnf import FormatPurpose, RbnfEngine
from unicode_rbnf.engine import RbnfError

from constrained_gen.tasks.extraction.conversion.notation import LANGUAGES, fold, tidy


class Term(NamedTuple):
    """`kind` is digits, number, ordinal, scale, abbreviation (of a scale), minus, point, and,
    over (after a denominator), plus (before a fraction), half, unit ("per cent") or vague
    (changes a number; not converted).
    """

    kind: str
    value: int = 0
    text: str = ""


CJK = "zh"  # Chinese and Japanese share their numerals
# What CLDR lacks.
_EXTRA = [
    ("en", "number", 1, "a"),
    ("en", "minus", 0, "negative"),
    ("en", "ordinal", 4, "quarter quarters"),
    ("en", "scale", 12, "dozen dozens"),
    ("en", "scale", 10**5, "lakhs lac lacs"),
    ("en", "scale", 10**7, "crores"),
    ("en", "abbreviation", 10**6, "mn mm"),
    ("en", "abbreviation", 10**9, "bln"),
    ("en", "half", 2, "half"),
    ("en", "vague", 0, "halves grand few several couple halb halbe halbes"),
    ("en", "vague", 0, "tiers tercio quart kwart"),
    ("en", "abbreviation", 1000, "keur kusd kgbp kchf ksek knok kdkk teur tchf tsek tnok tdkk"),
    ("en", "abbreviation", 10**6, "meur musd mgbp mchf msek mnok mdkk"),
    ("de", "scale", 12, "dutzend"),
    ("es", "scale", 12, "docena docenas"),
    ("fr", "scale", 12, "douzaine douzaines"),
    ("it", "scale", 12, "dozzina dozzine"),
    ("nl", "scale", 12, "dozijn"),
    ("pt", "scale", 12, "duzia duzias"),
    ("sv", "scale", 12, "dussin"),
    ("de", "half", 2, "einhalb"),
    ("es", "half", 2, "medio"),
    ("fr", "half", 2, "demi demie"),
    ("it", "half", 2, "mezzo mezza"),
    ("pt", "half", 2, "meio"),
    ("de", "abbreviation", 1000, "tsd"),
    ("no", "vague", 0, "bill"),  # 10**12, but far more often the English noun
    ("he", "scale", 10**12, "טריליון"),
    (CJK, "number", 2, "两 兩 俩 倆"),
    (CJK, "over", 0, "分之 分の"),
    (CJK, "plus", 0, "と 又"),
    (CJK, "scale", 12, "ダース"),
    (CJK, "vague", 0, "半 几 幾 多 余 餘 些 打 数十 数百 数千 数万"),
    (CJK, "unit", 0, "千克 千米 千瓦 千卡"),
]


def words_at(text: str, start: int) -> dict[str, tuple[int, Term]]:
    """Each language's longest word at `start` of a folded text, and where it ends."""
    if text[start : start + 1] < "a":  # spares plain digits the lexicon
        return {}
    table, found, key = lexicon(), {}, ""
    for end in range(start + 1, len(text) + 1):
        key += " " if text[end - 1] in "-\xa0" else text[end - 1]
        if key not in table:
            break
        for language, term in table[key].items():
            if term.kind != "abbreviation" or not text[end : end + 1].isalpha():
                found[language] = end, term
    return found


@cache
def lexicon() -> dict[str, dict[str, Term]]:
    """Each word's meaning by language. A word's prefixes are keys too, with no meaning."""
    table: dict[str, dict[str, Term]] = {}
    entries = [
        (name, word, Term(kind, n)) for name, kind, n, words in _EXTRA for word in words.split()
    ]
    for name in LANGUAGES:
        language = CJK if name in ("zh_Hant", "ja") else name
        entries += [(language, word, term) for word, term in _words(name).items()]
    for language, word, term in entries:
        for key in {word, word.replace(" ", "")}:
            table.setdefault(key, {}).setdefault(language, term._replace(text=key))
    for key in list(table):
        while (key := key[:-1]) and key not in table:
            table[key] = {}
    return table


@cache
def pieces() -> set[str]:
    """The single words of all entries: "belas" means nothing without "dua"."""
    return {word for key, terms in lexicon().items() if terms for word in key.split()}


def _words(name: str) -> dict[str, Term]:
    locale, words = Locale.parse(name), dict[str, Term]()
    for word, term in (*_spelled(name), *_compact(locale)):
        # "mil millones" and "百万" are read as two words, since more may stand between them.
        halves = ((word[:at].strip(), words.get(word[at:])) for at in range(1, len(word)))
        is_scale = term.kind in ("scale", "abbreviation")
        if not (is_scale and any(a in words and b and b.kind == "scale" for a, b in halves)):
            words.setdefault(word, term)
    if name in ("zh", "zh_Hant", "ja", "ko"):
        words = {
            word: Term("scale", 10) if term[:2] == ("number", 10) else term
            for word, term in words.items()
            if term.kind != "ordinal" and (len(word) == 1 or term.kind == "minus")
            if name != "ko" or term.value >= 10  # its digits are also common particles
        }
    else:
        words.setdefault(_key(locale.list_patterns["standard"]["2"].format("", "")), Term("and"))
    for unit in ("concentr-percent", "concentr-permille"):
        for pattern in locale._data["unit_patterns"].get(unit, {}).get("long", {}).values():
            if " " in (word := _key(pattern.format(""))):
                words[word] = Term("unit")
    return {word: term for word, term in words.items() if word}


def _spelled(name: str) -> Iterator[tuple[str, Term]]:
    engine = RbnfEngine.for_language(name)

    @cache
    def forms(number: float, purpose: FormatPurpose = FormatPurpose.CARDINAL) -> set[str]:
        with suppress(RbnfError, ValueError):
            spelled = engine.format_number(number, purpose).text_by_ruleset.values()
            return {_key(one) for one in spelled if not regex.search(r"\d", one)}
        return set()

    def without(count: int, words: set[str]) -> set[str]:
        """Each word without the longest form of `count` that it starts with."""
        heads = sorted(forms(count), key=len, reverse=True)
        return {next((w[len(h) :] for h in heads if w.startswith(h)), w).strip() for w in words}

    for number in range(100):
        yield from ((word, Term("number", number)) for word in forms(number))
    for scale in (10**2, 10**3, 10**6, 10**9, 10**12):
        for count in (1, 2, 5):
            spelled = forms(count * scale)
            words = without(count, spelled) - (spelled if count > 1 else set())
            yield from ((w, Term("scale", scale)) for w in words if len(w) > 2 or not w.isascii())
    for number in [*range(100, 1000, 100)] + [2000] * (name in ("ar", "he")):  # a dual
        yield from ((word, Term("number", number)) for word in forms(number))
    for size in (100, 1000):  # "cien", but "ciento uno"
        heads = {word.split()[0] for word in forms(size + 1) if " " in word}
        yield from ((word, Term("number", size)) for word in heads if len(word) > 3)
    for number in (*range(1, 32), 100, 1000):
        spelled = forms(number, FormatPurpose.ORDINAL)
        words = without(1, spelled) if number > 31 else spelled
        plurals = {word + "s" for word in words if number > 2}
        yield from ((word, Term("ordinal", number)) for word in words | plurals)
    for kind, words in (("minus", forms(-5)), ("point", without(1, forms(1.5)))):
        for word, five in product(words, forms(5)):
            if word.endswith(five):
                yield word.removesuffix(five).strip(), Term(kind)


def _compact(locale: Locale) -> Iterator[tuple[str, Term]]:
    regions = {"en": ("en", "en_GB", "en_IN"), "pt": ("pt", "pt_PT")}.get(str(locale), [locale])
    for width, kind in (("long", "scale"), ("short", "abbreviation")):
        for region in regions:
            for patterns in Locale.parse(region).compact_decimal_formats[width].values():
                for size, pattern in sorted(patterns.items(), key=lambda item: int(item[0])):
                    if found := regex.fullmatch(r"(0+)([^0;]+)", pattern.pattern):
                        word = _key(found[2].replace("'", "")).rstrip(".")
                        if word not in ("e", "j", "n", "km", "nt"):  # far more often units
                            yield word, Term(kind, int(size) // 10 ** (len(found[1]) - 1))


def _key(word: str) -> str:
    return fold(tidy(word.replace("-", " ")))
