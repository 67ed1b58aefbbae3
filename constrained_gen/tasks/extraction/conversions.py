"""From a value as people write it to the JSON values that it may mean."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import date, datetime
from decimal import Context, Decimal
from functools import partial

from dateutil import parser

_DIGITS = r"\d+(?:[.,'’ \u00a0\u202f]\d+)*|\.\d+"
_NUMBER = re.compile(rf"(?P<sign>[-−]?)[^\w\s.,]?\s?(?P<digits>{_DIGITS})\s?(?P<rest>\D*)")
_GROUPED = re.compile(
    r"(?P<whole>[1-9]\d{0,2}(?P<mark>\D)(?:\d{2,3}(?P=mark))*\d{3})(?:[.,](\d+))?"
)
_SCALES = {"k": 3, "thousand": 3, "million": 6, "mn": 6, "billion": 9, "bn": 9, "trillion": 12}
_YES_NO = {"true": True, "yes": True, "false": False, "no": False}
_YEAR = re.compile(r"(?<!\d)(?:19|20)\d\d(?!\d)")
_LONGEST = 100  # characters of a number or a date
_MOST_YEARS = 3


def number(text: str) -> Decimal | None:
    """`$1,200.50`, `1 200`, `85k`, `3,5 kg`."""
    text = re.sub(r"^[A-Z]{3}\s?", "", text.strip())  # a currency's code
    if len(text) > _LONGEST or not (found := _NUMBER.fullmatch(text)):
        return None
    digits = found["digits"]
    grouped = _GROUPED.fullmatch(digits)
    if grouped and (grouped["mark"] != "." or digits.count(".") > 1 or grouped[3]):
        digits = re.sub(r"\D", "", grouped["whole"]) + f".{grouped[3] or 0}"
    word = re.split(r"[\W\d]", found["rest"])[0].lower()
    if not re.fullmatch(r"\d*[.,]?\d+", digits) or word in ("m", "b", "mm"):  # millions or metres
        return None
    size = Decimal(f"{'-' * bool(found['sign'])}{digits.replace(',', '.')}e{_SCALES.get(word, 0)}")
    return size.normalize(Context(prec=_LONGEST))


def numbers_in(source: str) -> set[Decimal]:
    """Every size that the digits in a text may stand for."""
    found: set[Decimal | None] = set()
    for run in re.finditer(rf"({_DIGITS})\s?[^\W\d]*", source):
        readings = run[0], run[1], re.sub(r"\D", "", run[1]), *run[1].split()
        found.update(map(number, (*readings, *re.findall(r"\d+", run[1]))))
    return {one for one in found if one is not None}


def moments(text: str, format: str, source: str) -> list[str]:
    """Each reading in ISO 8601: `3/4/2025` has two. A year that is left out is the source's."""
    if len(text) > _LONGEST:
        return []
    years = list(dict.fromkeys(_YEAR.findall(source)))[:_MOST_YEARS]
    found = [
        first.timetz() if format == "time" else first.date() if format == "date" else first
        for year in years or [None]
        for first, second in _readings(text, year and int(year))
        if (first.time() == second.time() if format == "time" else first.date() == second.date())
    ]
    if not found and format == "date":
        found += _with_any_month(text)
    return list(dict.fromkeys(one.isoformat() for one in found))


def _readings(text: str, year: int | None) -> Iterator[tuple[datetime, datetime]]:
    """Each is read under two defaults, and they agree on what the text states."""
    defaults = datetime(year or 2000, 1, 1, 0), datetime(year or 2004, 3, 2, 1)
    text = re.sub(r"(\d{4})\s*[年년]\s*(\d+)\s*[月월]\s*(\d+)\s*[日일]", r"\1-\2-\3", text)
    for dayfirst in (False,) if re.match(r"\s*\d{4}\D", text) else (False, True):
        read = partial(parser.parse, text, dayfirst=dayfirst, tzinfos=_zone)
        try:
            yield read(default=defaults[0]), read(default=defaults[1])
        except (ValueError, OverflowError):
            return


def _zone(name: str | None, offset: int | None) -> int | None:
    """A name such as EST says no offset for sure, and dateutil would warn of it."""
    return offset


def _with_any_month(text: str) -> list[date]:
    """For a month's name in another language, which the model knows."""
    parts, found = sorted(map(int, re.findall(r"\d+", text))), []
    if len(parts) == 2 and parts[1] > 999 and re.search(r"[^\W\d]{3}", text):
        for month in range(1, 13):
            with suppress(ValueError, OverflowError):
                found.append(date(parts[1], month, parts[0]))
    return found


def option(text: str, among: Iterable[object]) -> str | None:
    """The one option that differs from the text only in letter case and punctuation."""
    wanted = _letters(text)
    found = [
        json.dumps(one, ensure_ascii=False)
        for one in among
        if (one is not None and _YES_NO.get(wanted) is one)
        or (isinstance(one, str) and _letters(one) == wanted)
    ]
    return found[0] if len(found) == 1 else None


def source_spelling(text: str, source: str) -> str | None:
    """The source's own spelling of the text, whatever its letter case and white space."""
    if text.strip() and text in source:
        return text
    words = r"\s+".join(map(re.escape, text.split()))
    found = re.search(words, source, re.IGNORECASE) if words else None
    return found[0] if found else None


def _letters(text: str) -> str:
    return re.sub(r"[\s_\-.,'\"]", "", text.casefold())
