"""Dates and times as people write them."""

import json
import random
from datetime import date, timedelta

import pytest
from babel.dates import format_date

from constrained_gen.tasks.extraction.conversion import dates
from constrained_gen.tasks.extraction.conversion.notation import (
    LANGUAGES,
    Notation,
    Reading,
    parse_locale,
)

pytestmark = pytest.mark.filterwarnings("error")


def read(literal, format="date", text="", locale=None):
    return dates.read(literal, format, Notation(text or literal, parse_locale(locale)))


def left(*args, **kwargs):
    return [json.loads(one.json) for one in read(*args, **kwargs) if not one.is_ruled_out]


ONE_MEANING = {
    ("date", "2025-06-03"): [
        *["2025-06-03", "2025/6/3", "20250603", "3 June 2025", "June 3rd, 2025", "Jun3 , 2025"],
        *["2025/Jun/03", "03-JUN-25", "3. Juni 2025", "3 de junio de 2025", "3 июня 2025 года"],
        *["2025年6月3日(火)", "二〇二五年六月三日", "2025년 6월 3일", "Due date: 3 June 2025"],
        *["the 3rd day of June, 2025", "third of June 2025", "Tue Jun 3 14:32:45 UTC 2025"],
        *["terça-feira, 3 de junho de 2025", "2025-06-03T23:00:00-04:00", "3 June\n2025"],
    ],
    ("date", "2021-12-25"): ["25122021", "12252021", "25/12/21", "25/12/2021 8:13:39 PM"],
    ("time", "14:30:00"): [
        *["14:30", "2:30 pm", "2:30 P.M.", "at 2.30pm", "14h30", "14.30 Uhr", "午後2時30分"],
        *["下午两点三十分", "2:30 pm EST", "25/12/2021 2:30 PM", "2:30 in the afternoon"],
    ],
    ("time", "00:00:00"): ["12 am"],
    ("time", "14:32:45-04:00"): ["14:32:45 UTC-4", "14:32:45-04:00", "14:32:45 -0400"],
    ("time", "14:32:00+02:00"): ["14:32 GMT+2", "14:32 +02:00"],
    ("date-time", "2025-06-03T14:00:00"): ["3 June 2025 at 2 pm", "3. Juni 2025 um 14 Uhr"],
    ("date-time", "2025-06-03T14:00:00+00:00"): ["2025-06-03T14:00:00Z"],
}


@pytest.mark.parametrize(("format", "meant"), ONE_MEANING)
def test_spellings_with_one_meaning(format, meant):
    found = {literal: left(literal, format) for literal in ONE_MEANING[format, meant]}
    assert found == {literal: [meant] for literal in found}


NO_READING = {
    "date": [
        *["", "tomorrow", "next Friday", "March 2025", "June 15", "2025-02-30", "3-5 June 2025"],
        *["2 weeks before May 13 1999", "the day after 3 June 2025", "2025年6月3日の翌日"],
        *["the Tuesday after 3 June 2025", "Monday 3 June 2025", "1 May 2025 to 3 May 2025"],
        *["令和7年6月3日", "1403/05/12", "3 มิถุนายน 2568"],
    ],
    "time": ["15 June 2025", "9:00-10:00", "half past 3 pm", "8:30 at night", "25:00", "14:30 am"],
    "date-time": ["3 June 2025", "2 pm"],
    "duration": ["2 hours"],
}


@pytest.mark.parametrize("format", NO_READING)
def test_no_part_is_invented_or_dropped(format):
    assert {one: found for one in NO_READING[format] if (found := left(one, format))} == {}


def test_the_order_comes_from_the_locale_then_from_the_text():
    april, march = ('"2025-04-03"', "DMY"), ('"2025-03-04"', "MDY")
    assert read("03/04/2025") == [Reading(*april, False), Reading(*march, False)]
    for text in ("12/25/2024", "December 25, 2024"):
        assert read("03/04/2025", text=text) == [Reading(*march, False), Reading(*april, True)]
        assert left("03/04/2025", text=text, locale="en_GB") == ["2025-04-03"]
    assert len(left("03/04/2025", text="12/25/2024 and 25/12/2024")) == 2
    assert len(left("03/04/2025", text="2024-12-25, or 5 out of 10")) == 2
    assert read("25/12/2024", locale="en_US") == [Reading('"2024-12-25"', "", False)]
    assert left("25/12/21", locale="ja") == ["2025-12-21"]


def test_a_missing_year_is_one_of_the_text_nearest_first():
    text = "Signed 1 May 2020. Much later, on 2 May 2031, it was put off to June 15."
    assert left("June 15", text=text) == ["2031-06-15", "2020-06-15"]
    assert left("15 June", text="Written in 2031.") == ["2031-06-15"]


def test_a_year_of_two_digits():
    assert left("12/25/85") == ["1985-12-25"]
    assert left("12/25/62") == ["1962-12-25", "2062-12-25"]


def test_a_month_that_differs_by_language():
    assert left("3 listopada 2025") == ["2025-11-03", "2025-10-03"]
    assert left("3 listopada 2025", locale="hr") == ["2025-10-03"]


@pytest.mark.parametrize("locale", [one for one in LANGUAGES if one not in ("th", "lv")])
def test_what_babel_writes_is_read_back(locale):
    chance = random.Random(locale)
    for width in ("short", "long") * 8:
        day = date(2000, 1, 1) + timedelta(chance.randrange(14000))
        literal = format_date(day, width, locale)
        assert left(literal, locale=locale) == [day.isoformat()], literal
