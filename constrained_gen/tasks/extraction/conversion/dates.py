"""From a date or time as people write it to ISO 8601."""

from __future__ import annotations

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from datetime import date, time, timedelta, timezone
from functools import cache, lru_cache
from typing import NamedTuple

import regex
from babel import Locale

from constrained_gen.tasks.extraction.conversion import numbers
from constrained_gen.tasks.extraction.conversion.lexicon import lexicon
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

_ORDERS = ("DMY", "MDY", "YMD")
_MOST_YEARS = 3
_CJK_DATE = r"(?:(?P<y>\d{4}) ?[年년] ?)?(?P<m>\d\d?) ?[月월] ?(?P<d>\d\d?) ?[日일号號]"
_CJK_WEEKDAY = r"(?:星期|周|週)[一二三四五六日天]|\(.\)|.曜日|.요일"
_YEAR = r"\d{4}|\d\d"
_SEPARATOR = r"(?:[\s,./'॰-]{0,3}(?:(?:de|del|of|the|van|di|m)\b[\s.]{0,2}|d'|ב)?)"
_DAY = r"(?P<d>\d\d?)(?!\d)(?:(?:st|nd|rd|th|er|ste|de|e|o|°|-?го)(?!\p{L}))?(?: day(?= of))?"
_MONTH = r"(?P<name>(?<![^\P{L}ב]|\p{M})[\p{L}\p{M}]{2,12}+(?![\p{L}\p{M}]))"
_END = r"(?!\d|[.,:/]\d)"
# Where two match at one place, the first is taken.
_DATES = [
    regex.compile(rf"(?<!\d|\d[.,:/])(?:{pattern})")
    for pattern in (
        _CJK_DATE,
        r"(?:ngay )?(?P<d>\d\d?) (?:thang|thg) (?P<m>\d\d?)(?:(?:,| nam) (?P<y>\d{4}))?(?!\d)",
        r"(?P<a>\d{1,4})(?P<mark> ?[-/.] ?)(?P<b>\d\d?)(?P=mark)(?P<c>\d{4}|\d\d?)(?!\d|[./]\d)",
        rf"(?P<a>\d\d?)(?P<mark> | de )(?P<b>\d\d?)(?P=mark)(?P<c>\d{{4}}){_END}",
        rf"(?P<digits>\d{{8}}|^\d{{6}}$){_END}",
        rf"(?P<y>\d{{4}}){_SEPARATOR}{_MONTH}{_SEPARATOR}{_DAY}{_END}",
        rf"{_DAY}{_SEPARATOR}{_MONTH}{_SEPARATOR}(?P<y>{_YEAR}){_END}",
        rf"{_MONTH}{_SEPARATOR}{_DAY}{_SEPARATOR}(?P<y>{_YEAR}){_END}",
        rf"{_MONTH}{_SEPARATOR}(?P<y>\d{{4}})[-/]{_DAY}{_END}",
        rf"{_DAY}{_SEPARATOR}{_MONTH}",
        rf"{_MONTH}{_SEPARATOR}{_DAY}{_END}",
    )
]
_CJK_PERIODS = "上午|下午|晚上|早上|凌晨|中午|午前|午後|오전|오후"
_PERIOD = r"(?:[ap]\.? ?m\b\.?|in the (?:morning|afternoon|evening))"
_TIME = regex.compile(
    rf"(?:(?P<period>{_CJK_PERIODS}) ?)?(?<!\d|\d[:.,])(?P<h>\d\d?)"
    r"(?::(?P<m>\d\d)(?::(?P<s>\d\d)(?:[.,](?P<fraction>\d{1,9}))?)?(?!:?\d)"
    r"|[時时点點시](?!間|간) ?(?:(?P<m>\d\d?)[分분] ?(?:(?P<s>\d\d?)[秒초])?)?"
    r"| ?h ?(?P<m>\d\d)\b|h\b|(?<=^\d\d?)\.(?P<m>\d\d)$"
    rf"|(?:\.(?P<m>\d\d))?(?= ?{_PERIOD}| uhr\b| uur\b))"
    rf"(?: ?(?P<period>{_PERIOD}))?(?: (?:uhr|uur|hrs|h)\b)?"
    r"(?P<zone> ?\(?(?:utc|gmt|z)(?: ?(?P<sign>[+-])(?P<zh>\d\d?)(?::?(?P<zm>\d\d))?)?\b\)?"
    # Without seconds or a space, "9:00-10:00" is a range.
    r"|(?:(?P<sign>\+)| (?P<sign>\+|-(?=0|\d{4}))|(?<=:\d\d:\d\d[.,\d]*|t\d\d:\d\d)(?P<sign>-))"
    r"(?P<zh>0\d|1[0-4])(?::?(?P<zm>\d\d))?(?!:?\d))?"
)
_WORD = regex.compile(rf"{LETTER}+|[{UNSPACED}]")
_PREPOSITIONS = regex.split(" ", "t at on the by am um a le el las as om op il alle ore kl den в г")
_LETTERS = regex.compile(r"[\p{L}\p{M}]{2,}")
_DIGIT = re.compile("[0-9]")
# Every time, and every date without a month's name, holds one of these.
_TIME_HINT = re.compile(r"[0-9](?::[0-9]|[時时点點시]| ?(?:h|[ap]\.? ?m|in the|u[hu]r)|\.[0-9]+$)")
_DATE_HINT = re.compile(
    r"[0-9](?:( ?[-/.] ?)[0-9]{1,2}\1[0-9]|( | de )[0-9]{1,2}\2[0-9]{4}|[0-9]{5}| ?[月월]| th[ag])"
)
_REACH = 24  # of a date or time beyond its hint
_ISO = regex.compile(r"\d{4}-\d\d-\d\d")


class _Date(NamedTuple):
    start: int
    end: int
    # The year as written or None, the month, the day, and the convention.
    parts: list[tuple[str | None, int, int, str]]
    languages: set[str]  # of the month's name


class _Words(NamedTuple):
    """Each is by word, then by language."""

    months: dict[str, dict[str, int]]
    weekdays: dict[str, dict[str, int]]
    periods: dict[str, dict[str, int]]  # "day", "weeks": they make a date relative


def read(literal: str, format: str, notation: Notation) -> list[Reading]:
    """The readings of a literal as a JSON Schema `format`, or none if a part is missing."""
    if len(literal) > LONGEST or format not in ("date", "time", "date-time"):
        return []
    if format == "date" and _ISO.fullmatch(literal):
        with suppress(ValueError):
            return [Reading(f'"{date.fromisoformat(literal)}"', "", False)]
    written = tidy(literal)
    text = _with_digits(regex.sub(r"^[\p{L} ]+[:：] ?", "", written))
    clocks = list(_TIME.finditer(text))
    # A time may stand inside a date: "Jun 3 14:32:45 UTC 2025".
    rest = tidy(_TIME.sub(" ", text))
    days = _dates(rest)
    if len(days) > 1 or (len(clocks) > 1 and format != "date"):
        return []
    if days:
        rest = f"{rest[: days[0].start]} {rest[days[0].end :]}"
    clock = _clock(clocks[0]) if clocks else None
    if format != "date" and (not clock or _changes_time(rest, written)):
        return []
    if format == "time":
        return [Reading(f'"{clock}"', "", False)]
    if not days or regex.search(r"(?<!\d)\d{1,4}(?!\d)", rest):  # a longer number is an id
        return []
    # "a week after" is relative, but the "года" that ends a Russian date is not.
    if _meanings(rest, "periods", days[0]) and len(_WORD.findall(rest)) > 1:
        return []
    weekdays = _meanings(rest, "weekdays", days[0])
    candidates = [
        Candidate(f'"{day}T{clock}"' if format == "date-time" else f'"{day}"', tags)
        for day, tags in _days(days[0], notation, literal)
        if not weekdays or day.weekday() in weekdays
    ]
    # "the Tuesday after 3 June 2025"
    if weekdays and any(len(word) > 3 for word in _unknown(rest)):
        return []
    return settle(candidates, _preferences(notation))


def expressions(text: str, format: str) -> Iterator[tuple[int, int]]:
    """The spans that may be literals of the format, in a short text."""
    folded = fold(text)
    clocks = [found.span() for found in _TIME.finditer(folded)] if format != "date" else []
    if format == "time":
        yield from clocks
        return
    starts = {start - gap: end for start, end in clocks for gap in range(7)}
    ends = {end + gap: start for start, end in clocks for gap in range(7)}
    for start, end, *_ in _dates(_without_times(folded)):
        if format == "date":
            yield start, end
        elif end in starts or start in ends:
            yield (start, starts[end]) if end in starts else (ends[start], end)


def windows(words: Words, format: str) -> list[list[int]]:
    """The stretches of a text that hold all its expressions of the format, in text order."""
    text, reach = words.folded, _REACH * (1 + (format == "date-time"))
    hints = [one.span() for one in (_TIME_HINT if format == "time" else _DATE_HINT).finditer(text)]
    if format != "time" and _DIGIT.search(text):
        months = words.where(_has_month)
        hints += [one for one in months if _DIGIT.search(text, one[0] - 16, one[1] + 12)]
    found: list[list[int]] = []
    for start, end in sorted(hints):
        # Cut at spaces, since a piece of a word or numeral may look like a date.
        start, end = max(start - reach, 0), end + reach
        start = text.rfind(" ", max(start - 16, 0), start) + 1 or start
        end = max(text.find(" ", end, end + 16), end)
        if found and start <= found[-1][1]:
            start, end = found[-1][0], max(end, found.pop()[1])
        found.append([start, end])
    return found


@lru_cache(1 << 14)
def _has_month(letters: str) -> bool:
    words = _LETTERS.findall(letters)
    return any(
        one in _words().months or (one[1:] in _words().months and one[0] == "ב") for one in words
    )


def _without_times(text: str) -> str:
    if not _TIME_HINT.search(text):
        return text
    return str(_TIME.sub(lambda found: "\0" * len(found[0]), text))


def _with_digits(literal: str) -> str:
    """The folded literal, with digits for the numbers and ordinals that are in words."""
    text = fold(literal).replace("-feira", "").replace("点", "時")  # not a decimal point here
    if not regex.search(r"[^\P{L}tz]", text):  # spares ISO 8601 the lexicon
        return text
    text = regex.sub(r"[〇零一二三四五六七八九]{4}(?=年)", _each_digit, text)
    for found in reversed(list(numbers.scan(text))):
        word, terms = text[found.start : found.end], next(iter(found.parses.values()))
        # "sept" is a month, and 星期二 a weekday.
        is_name = word in _words().months or text.endswith(tuple("期周週拜"), 0, found.start)
        is_cardinal = all(term.kind not in ("digits", "ordinal") for term in terms)
        if is_cardinal and found.is_credible() and not is_name:
            text = f"{text[: found.start]}{numbers.to_json(terms)}{text[found.end :]}"
    return str(regex.sub(r"\p{L}{4,}(?:-\p{L}+)?", _ordinal, text))


def _each_digit(found: regex.Match) -> str:
    return "".join(str(int(unicodedata.numeric(char))) for char in found[0])


def _ordinal(word: regex.Match) -> str:
    terms = lexicon().get(word[0].replace("-", " "), {}).values()
    is_name = word[0] in _words().months or word[0] in _words().weekdays
    days = (term.value for term in terms if term.kind == "ordinal" and not is_name)
    return str(next(days, word[0]))


def _dates(text: str) -> list[_Date]:
    """The dates in a folded text, in text order. Those with a year go before those without."""
    found: list[_Date] = []
    taken = bytearray(len(text))
    patterns = _DATES[:5] if _DATE_HINT.search(text) else []
    patterns += _DATES[5:] if any(map(_has_month, _LETTERS.findall(text))) else []
    for pattern in patterns:
        for match in pattern.finditer(text, overlapped=True):
            if not any(taken[match.start() : match.end()]) and (one := _date(match)):
                taken[one.start : one.end] = b"\1" * (one.end - one.start)
                found.append(one)
    return sorted(found)


def _date(match: regex.Match) -> _Date | None:
    groups, languages = match.groupdict(), {}
    if digits := groups.get("digits"):
        cut = len(digits) - 4
        splits = [(digits[:2], digits[2:4], digits[4:])] * 2
        splits.append((digits[:cut], digits[cut:-2], digits[-2:]))
    else:
        splits = [(groups.get("a"), groups.get("b"), groups.get("c"))] * 3
    if splits[0][0]:
        fields = [(dict(zip(o, s, strict=True)), o) for o, s in zip(_ORDERS, splits, strict=True)]
        parts = [
            (one["Y"], int(one["M"]), int(one["D"]), order)
            for one, order in fields
            if len(one["Y"]) in (2, 4) and len(one["D"]) <= 2
            # 25122021 is not in 2512, and 1403/05/12 is of another calendar.
            if len(one["Y"]) == 2 or one["Y"][:2] in ("19", "20", *(() if digits else ("17", "18")))
        ]
    else:
        name = groups.get("name")
        languages = _words().months.get(name, {}) if name else {"": int(groups["m"])}
        parts = [(groups.get("y"), n, int(groups["d"]), tag) for tag, n in languages.items()]
    parts = [one for one in parts if _day(2000, *one[1:3])]
    return _Date(match.start(), match.end(), parts, set(languages) - {""}) if parts else None


def _day(year: int, month: int, day: int) -> date | None:
    with suppress(ValueError):
        return date(year, month, day)
    return None


def _days(found: _Date, notation: Notation, literal: str) -> Iterator[tuple[date, tuple[str, str]]]:
    for written, month, day, convention in found.parts:
        if written is None:
            at = notation.source.find(literal)
            named = notation.evidence(_survey).years or notation.evidence(_lone_years)
            named = sorted(named, key=lambda one: abs(one[0] - at))
            years = list(dict.fromkeys(year for _, year in named))[:_MOST_YEARS]
        else:
            years = _years(written)
        for year in years:
            if one := _day(year, month, day):
                yield one, (convention, str(year) if len(years) > 1 else "")


def _years(written: str) -> list[int]:
    """POSIX puts 69 to 99 in the 1900s. The decades before that hold births as well as terms."""
    year = int(written)
    if len(written) == 4:
        return [year] if year < 2400 else []  # 2568 is a Thai year
    return [1900 + year] * (year >= 40) + [2000 + year] * (year < 69)


def _clock(found: regex.Match) -> str | None:
    hour, minute, second, hours, minutes = (int(found[n] or 0) for n in ("h", "m", "s", "zh", "zm"))
    if period := found["period"]:
        is_early = regex.match("a|in the m|[上早凌]|午前|오전", period)
        if hour > (12 if is_early else 23) or (period, hour) in (("晚上", 12), ("中午", 11)):
            return None
        hour = hour % 12 + (0 if is_early else 12)
    offset = timedelta(hours=hours, minutes=minutes) * (-1 if found["sign"] == "-" else 1)
    with suppress(ValueError):
        micros = int((found["fraction"] or "").ljust(6, "0")[:6])
        zone = timezone(offset) if found["zone"] else None
        return time(hour, minute, second, micros, zone).isoformat()
    return None


def _changes_time(rest: str, written: str) -> bool:
    """Only a weekday, a short preposition or a zone's name may stand beside a time."""
    zones = {name.lower() for name in regex.findall(r"\b[A-Z]{1,4}T\b", written)}
    return bool(regex.search(r"\d", rest)) or any(
        word not in zones and word not in _PREPOSITIONS for word in _unknown(rest)
    )


def _unknown(rest: str) -> list[str]:
    rest = regex.sub(_CJK_WEEKDAY, "", rest)
    words = regex.findall(rf"{LETTER}+|[{UNSPACED}]+", rest)
    return [word for word in words if word == "t" or word not in _words().weekdays]


def _meanings(rest: str, kind: str, found: _Date) -> set[int]:
    """What the words beside a date mean in English, or in the language of its month."""
    rest = regex.sub(_CJK_WEEKDAY, "", rest)
    return {
        value
        for word in regex.findall(rf"{LETTER}{{3,}}|[{UNSPACED}]", rest)
        for language, value in getattr(_words(), kind).get(word, {}).items()
        if word not in _PREPOSITIONS
        if language in {"en", *found.languages} or (not found.languages and len(word) != 3)
    }


class _Survey(NamedTuple):
    orders: set[str]  # that fit every date in digits
    named: set[str]  # that fit every date with a month's name
    years: list[tuple[int, int]]  # where each stands, and its value


def _survey(source: str) -> _Survey:
    words = Words(source)
    orders, named, years = set(_ORDERS), set(_ORDERS[:2]), []
    texts = [(at, _without_times(words.folded[at:end])) for at, end in windows(words, "date")]
    for at, text, (start, end, parts, languages) in (
        (a, t, d) for a, t in texts for d in _dates(t)
    ):
        written = text[start:end]
        # Ids, and phrases such as "5 out of 10", where "out" is a Portuguese month.
        if written.isdigit() or (languages and " " in written and len(parts[0][0] or "") < 4):
            continue
        if not languages and regex.match(r"\d\d? ?[-/.]", written):
            orders &= {order for *_, order in parts}
        elif languages and " " in written and not written[:4].isdigit():
            named &= {"DMY" if written[0].isdigit() else "MDY"}
        years += [(at + start, year) for year in _years(parts[0][0])] if parts[0][0] else []
    return _Survey(orders, named, years)


def _lone_years(source: str) -> list[tuple[int, int]]:
    """These serve where no date names a year."""
    text = _without_times(fold(source))
    alone = regex.finditer(r"(?<![\d.,/-]|\p{Sc} ?)(?:19|20)\d\d(?![.,]?\d)", text)
    return [(one.start(), int(one[0])) for one in alone]


def _preferences(notation: Notation) -> Iterator[Collection[str]]:
    if locale := notation.locale:
        letters = regex.findall("[dMy]", locale.date_formats["short"].pattern)
        yield {"".join(dict.fromkeys(letters)).upper(), locale.language}
    survey = notation.evidence(_survey)
    yield from (survey.orders, {"en"})
    # A year of two digits comes first only in East Asia.
    if not notation.evidence(_is_east_asian):
        yield _ORDERS[:2]
    yield survey.named


def _is_east_asian(source: str) -> bool:
    return not source.isascii() and bool(regex.search(r"[\p{Han}\p{Hangul}]", source))


@cache
def _words() -> _Words:
    words = _Words(defaultdict(dict), defaultdict(dict), defaultdict(dict))
    for name in (*LANGUAGES, "de_AT", "en_GB"):
        locale = Locale.parse(name)
        names = [
            (table, word, number)
            for table, data in ((words.months, locale.months), (words.weekdays, locale.days))
            for context in ("format", "stand-alone")
            for width in ("wide", "abbreviated")
            for number, word in data[context][width].items()
        ]
        for unit in ("day", "week", "month", "year"):
            patterns = locale._data["unit_patterns"][f"duration-{unit}"].get("long", {})
            names += [(words.periods, one.replace("{0}", ""), 0) for one in patterns.values()]
        for table, word, number in names:
            # Catalan has "de gener", and Portuguese "terça-feira".
            if found := regex.fullmatch(r"\s*(?:de |d')?(\w+)(?:-feira|\W)?", fold(word)):
                table[found[1]].setdefault(locale.language, number)
    return words
