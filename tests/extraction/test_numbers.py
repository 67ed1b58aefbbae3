"""Numbers as people write them."""

import random
from decimal import Decimal

import pytest
from babel.numbers import format_compact_decimal, format_currency, format_decimal
from unicode_rbnf import RbnfEngine

from constrained_gen.tasks.extraction.conversion import numbers
from constrained_gen.tasks.extraction.conversion.notation import (
    LANGUAGES,
    Notation,
    Reading,
    parse_locale,
)


def read(literal, text="", locale=None):
    return numbers.read(literal, Notation(text or literal, parse_locale(locale)))


def left(literal, text="", locale=None):
    return [one.json for one in read(literal, text, locale) if not one.is_ruled_out]


ONE_MEANING = {
    "1234.56": ["1.234,56", "1,234.56", "1 234,56", "1\u202f234.56", "1'234.56", "١٢٣٤٫٥٦"],
    "123456": ["1,23,456", "１２３４５６"],
    "0.125": ["0.125", "0,125", ".125", "1/8", "⅛", "an amount of 0.125"],
    "12.50": ["RM 12.50", "12,50 €", "USD12.50", "Amount due: $12.50"],
    "0.00": ["$0.00", "-0.00"],
    "2500000": ["$2.5M", "2,5 Millionen", "2,5 Mio.", "2,5 M€", "2,5 млн", "250万", "25 lakh"],
    "1500000000": ["1,5 Mrd.", "$1.5bn", "1.5 billion", "mil quinientos millones"],
    "35000": ["35k", "$ 35 thousand", "3万5千", "3만 5천", "三万五千", "thirty-five thousand"],
    "500014600": ["5亿1万4千6百"],
    "-500": ["(500)", "500-", "−500", "-$500", "$-500", "-RM500", "(US$500)", "(500 zł)", "▲500"],
    "-1.5": ["minus one point five", "moins un virgule cinq", "负一点五", "-1 1/2", "-1½"],
    "1.5": ["one and a half", "one and one half hours", "一と二分の一", "一又二分之一", "1.5"],
    "2.75": ["two and three quarters", "two pounds seventy-five pence", "2 Euro 75"],
    "1500000": ["un millón y medio", "one million and a half", "one and a half million"],
    "13.05": ["thirteen dollars and five cents", "13 dollars 05"],
    "13.45": [
        "dreizehn Euro und fünfundvierzig Cent",
        "13 euros con 45 céntimos",
        "十三元四角五分",
    ],
    "100.50": ["壹佰元伍角", "壹佰圆伍角整"],
    "3.5": ["dreieinhalb", "trois et demi", "tres y medio", "tre e mezzo"],
    "36": ["3 docenas", "drei Dutzend", "trois douzaines d'œufs"],
    "5000": ["5 TEUR", "5 kEUR", "0.005 MUSD"],
    "0.00001": ["1e-5"],
    "0.6": ["three fifths", "trois cinquièmes", "五分之三", "5分の3"],
    "24": ["2 dozen", "two dozen eggs", "vierundzwanzig", "24 m²", "24 m2", "24 km", "24 mm"],
    "15": ["15%", "about 15", "15人", "15 cents", "fifteen per cent", "百分之十五", "15千克"],
    "16": ["16", "16 dollars on"],
    "130": ["ciento treinta", "cento e trinta", "environ cent trente", "one hundred and thirty"],
    "30": ["thirty (30) days", "thirty dollars ($30)", "30,-", "030", "30 seconds", "30 MB"],
    "12345678901234567890123456789012": ["12345678901234567890123456789012"],
}


@pytest.mark.parametrize("meant", ONE_MEANING)
def test_spellings_with_one_meaning(meant):
    found = {literal: left(literal) for literal in ONE_MEANING[meant]}
    assert found == {literal: [meant] for literal in found}


@pytest.mark.parametrize(
    ("literal", "meant"),
    [
        ("1.234", ["1.234", "1234"]),
        ("$85,000 a year", ["85000", "85.000"]),
        ("5 m", ["5", "5000000"]),
        ("5m", ["5", "5000000"]),
        ("$12.50 T", ["12.50", "12500000000000"]),
        ("1 Billion", ["1000000000", "1000000000000"]),
        ("三万五", ["35000", "30005"]),
        ("six cents", ["6", "600"]),
        ("8/10", ["0.8", "8"]),
    ],
)
def test_spellings_with_two_meanings(literal, meant):
    assert left(literal) == meant


def test_what_is_not_one_number_has_no_reading():
    literals = [
        *["", "null", "a few", "a few hundred", "hundreds", "once a day", "on request", "十几"],
        *["3 to 5", "5-9", "two or three", "15 dollars 5", "1.2.3", "2025-06-09", "14:30"],
        *["half a dozen", "a year and a half", "2 Fünftel", "4 millionths", "zwei Mio."],
        *["un demi", "deux demi", "un an et demi", "五元十角", "一元二元", "ein halbes Dutzend"],
        *["5 kPLN", "ten k", "10²", "- 9", "au moins 5", "twenty third", "een van de twintig"],
        *["two and a third party", "one hundred and a half", "one hundred and three fifths"],
        *["5 pounds 30", "15 dollars and 50", "15 dollars a dozen", "15 euros 20%", "一と二"],
        *["novecentottomila", "einige hunderttausend", "1e999", "9" * 5000],
    ]
    assert {literal: found for literal in literals if (found := left(literal))} == {}


def test_the_locale_goes_before_the_text_and_both_leave_the_other_reading():
    text = "Net 1.234, tax 12,50"
    assert read("1.234", text) == [Reading("1234", ",", False), Reading("1.234", ".", True)]
    assert read("1.234", text, "en") == [Reading("1.234", ".", False), Reading("1234", ",", True)]
    assert read("12,50", text, "en") == [Reading("12.50", "", False)]


@pytest.mark.parametrize("rest", ["12,50 and 12.50", "on 03.04.2025", "\n2.1 Terms", "10.0.0.1"])
def test_no_evidence(rest):
    assert left("1.234", f"1.234 {rest}") == ["1.234", "1234"]


def test_the_locale_settles_words():
    assert left("1 Billion", locale="de") == ["1000000000000"]
    assert left("1 billion", locale="en_GB") == ["1000000000"]
    assert left("3 mil", locale="es") == ["3000"]
    assert left("due mele", locale="it") == ["2"]


def test_brackets_inside_a_sentence_may_hold_a_remark():
    assert left("(34)", "Anna (34) lives here") == ["-34", "34"]
    assert left("(34)", "Net loss (34)\nTotal 5") == ["-34"]


@pytest.mark.parametrize("locale", [*LANGUAGES, "de_CH", "en_IN", "pt_PT", "es_MX"])
def test_what_babel_writes_is_read_back(locale):
    chance = random.Random(locale)
    for _ in range(10):
        number = Decimal(chance.randrange(-(10**9), 10**9)).scaleb(-chance.randrange(3))
        for literal in (
            format_decimal(number, locale=locale),
            format_currency(number, "EUR", locale=locale, format_type="accounting"),
        ):
            assert [Decimal(one) for one in left(literal, locale=locale)] == [number], literal
    for number in (25 * 10**power for power in range(3, 11)):
        literal = format_compact_decimal(
            number, format_type="long", locale=locale, fraction_digits=1
        )
        assert str(number) in left(literal, locale=locale), literal


@pytest.mark.parametrize("language", ["en", "es", "de", "pt", "nl", "ru", "pl", "tr", "zh", "ja"])
def test_numbers_in_words_are_read_back(language):
    chance, engine = random.Random(language), RbnfEngine.for_language(language)
    for _ in range(40):
        number = chance.randrange(10 ** chance.randint(1, 10))
        literal = engine.format_number(number).text
        assert str(number) in left(literal, locale=language), literal


def test_expressions():
    text = "Due to (500), -$3 and $2.5M: 5-9 of twenty-one, €7 for 3万 on fire."
    found = [text[one.start : one.end] for one in numbers.scan(text) if one.is_credible()]
    assert found == ["(500)", "-$3", "$2.5M", "5", "9", "twenty-one", "7", "3万"]


def test_locales():
    given = ["DE", "en_GB", "en-gb", "de_DE.UTF-8", "zh-TW", "de_US"]
    meant = ["de", "en_GB", "en_GB", "de_DE", "zh_Hant_TW", "de"]
    assert [str(parse_locale(one)) for one in given] == meant
    assert parse_locale(None) is None
    for wrong in ("", "German", "xx_YY", "../de", 5):
        with pytest.raises((ValueError, TypeError), match="such as 'de' or 'en_GB'"):
            parse_locale(wrong)
