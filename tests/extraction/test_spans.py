"""Where a value stands in a text."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from constrained_gen.tasks.extraction.conversion import dates, numbers
from constrained_gen.tasks.extraction.conversion.notation import Notation
from constrained_gen.tasks.extraction.conversion.spans import Finder


def finder(text):
    return Finder(text, Notation(text, None))


def cut(text, spans):
    return [text[start:end] for start, end in spans]


@pytest.mark.parametrize(
    ("text", "value", "meant"),
    [
        ("Oslo, OSLO, Osloer and Oslo", "Oslo", ["Oslo", "Oslo"]),
        ("Osloer and OSLO", "Oslo", ["OSLO"]),
        ("in Zu\u0308rich.", "Zürich", ["Zu\u0308rich"]),
        ("Große STRASSE 5", "Straße 5", ["STRASSE 5"]),
        ("to Ham-\nburg", "Hamburg", ["Ham-\nburg"]),
        ("in Baden-\r\nBaden", "Baden-Baden", ["Baden-\r\nBaden"]),
        ("O’Neil\n  Ltd", "O'Neil Ltd", ["O’Neil\n  Ltd"]),
        ("我在北京工作", "北京", ["北京"]),
        ("Annas Buch", "Anna", ["Anna"]),
        ("type O", "O-", []),
        ("a b", " ", []),
    ],
)
def test_strings(text, value, meant):
    assert cut(text, finder(text).strings(value)) == meant


def test_numbers():
    text = "$85,000, or 85k, up to 850,000; 2.50 for drei"
    assert cut(text, finder(text).numbers("85000")) == ["85,000", "85k"]
    assert cut(text, finder(text).numbers("2.5")) == ["2.50"]
    assert cut(text, finder(text).numbers("3")) == ["drei"]
    assert finder(text).numbers("2") == finder(text).numbers("null") == []


@pytest.mark.parametrize(
    ("written", "json"),
    [
        *[("1 234,50", "1234.5"), (".125", "0.125"), ("1 1/2", "1.5"), ("¾", "0.75")],
        *[("2 dozen", "24"), ("3万5千", "35000"), ("5分の3", "0.6"), ("(1,200)", "-1200")],
        *[("dua belas ribu", "12000"), ("two and a half million", "2500000"), ("0.00", "0")],
    ],
)
def test_a_number_is_found_though_its_digits_differ(written, json):
    text = f"{'item 7, ' * 40}we saw {written} there"
    assert cut(text, finder(text).numbers(json)) == [written]


def test_a_loose_copy_is_found_at_every_offset():
    for size in range(150):
        text = f"{'é ' * (size // 2)}{' ' * (size % 2)}NEW  Ham-\nburg{' x' * 50}"
        assert cut(text, finder(text).strings("New Hamburg")) == ["NEW  Ham-\nburg"]


def test_dates_far_apart_share_their_evidence():
    text = f"On 25/12/2018 {'and so forth ' * 30}until 03/06/2019 {'and so forth ' * 30}by 9 May."
    found = finder(text)
    assert cut(text, found.dates('"2019-05-09"', "date")) == ["9 May"]
    assert dates.read("03/06/2019", "date", found.notation)[0] == ('"2019-06-03"', "DMY", False)


def test_dates():
    text = "Invoice date: 4 May 2025. Due 3 June 2025 at 2 pm, in short 03/06/2025, so by June 3."
    found = finder(text)
    assert cut(text, found.dates('"2025-06-03"', "date")) == ["3 June 2025", "03/06/2025", "June 3"]
    assert cut(text, found.dates('"14:00:00"', "time")) == ["2 pm"]
    assert cut(text, found.dates('"2025-06-03T14:00:00"', "date-time")) == ["3 June 2025 at 2 pm"]
    assert found.dates('"2025-06-04"', "date") == []


@pytest.mark.parametrize(
    ("text", "copied", "meant"),
    [
        ("rund 2 Millionen Euro", "2", "2 Millionen"),
        ("Summe 1.234,56 €", "1.234", "1.234,56"),
        ("Summe 1 234,56 €", "234,56", "1 234,56"),
        ("raised $2.5M", "2.5", "$2.5M"),
        ("Amount due (500)", "500", "(500)"),
        ("it is -9 outside", "9", "-9"),
        ("Rounding RM-0.02", "0.02", "-0.02"),
        ("Discount 5.00-\nTotal", "5.00", "5.00-"),
        *[(text, "9", "9") for text in ("5-9", "A-9", "5€-9€", "5万-9个", "5 - 9", "9- bis 12")],
        ("a 30-\nday term", "30", "30"),
        ("Form 10-K", "10", "10"),
        ("2025-06-09", "09", "09"),
        ("within thirty (30) days", "30", "30"),
        ("Shirt 2 100.00", "100.00", "100.00"),
        ("5 million to 6", "5", "5 million"),
        ("5 apples", "apples", "apples"),
    ],
)
def test_around(text, copied, meant):
    start = text.index(copied)
    assert cut(text, [finder(text).around((start, start + len(copied)))]) == [meant]


@pytest.mark.parametrize(
    ("kind", "copied", "meant"),
    [
        ("time", "14:32:45", "14:32:45 UTC-4"),
        ("time", "2:30", "2:30 pm"),
        ("date", "3 June", "3 June 2025"),
        ("date", "25/12/20", "25/12/2018"),
        ("date-time", "3 June 2025", "3 June 2025 at 2:30 pm"),
        ("date", "2:30", "2:30"),
    ],
)
def test_around_dates(kind, copied, meant):
    text = "Sent " * 40 + "at 14:32:45 UTC-4, for 3 June 2025 at 2:30 pm, as agreed on 25/12/2018."
    start = text.index(copied)
    assert cut(text, [finder(text).around((start, start + len(copied)), kind)]) == [meant]


@pytest.mark.parametrize(
    ("kind", "copied", "meant"),
    [
        ("number", "Revenue was $2.5M", "$2.5M"),
        ("number", "It cost US$40 then", "US$40"),
        ("number", "Summe 12,50€ netto", "12,50€"),
        ("number", "some twenty-five people", "twenty-five"),
        ("number", "from 5 to 9", "from 5 to 9"),
        ("number", "nothing", "nothing"),
        ("date", "Due on 3 June 2025 at noon", "3 June 2025"),
        ("time", "Doors open at 2:30 pm sharp", "2:30 pm"),
    ],
)
def test_within(kind, copied, meant):
    text = f"Page 7; {copied}; page 8"
    assert cut(text, [finder(text).within((8, 8 + len(copied)), kind)]) == [meant]


PIECES = [*"0159 .,-/:()$e%½万十零点分之年月日İß\n", "one", "and", "point", "minus", "million", "a"]
PIECES += ["June", "2025", "pm", "UTC+", "third", "dozen", "〇", "第", "hundred", "k"]


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from(PIECES) | st.characters(), max_size=10).map("".join))
def test_any_text_can_be_searched_and_read(text):
    found = finder(text)
    for reading in numbers.read(text, found.notation):
        float(reading.json)
        found.numbers(reading.json)
    for format in ("date", "time", "date-time"):
        dates.read(text, format, found.notation)
        found.dates('""', format)
    assert all(0 <= start < end <= len(text) for start, end, *_ in numbers.scan(text))
    assert not text.strip() or found.strings(text) == [(0, len(text))]
