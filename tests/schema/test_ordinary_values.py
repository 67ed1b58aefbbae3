"""What a schema or a type allows, and people write, comes back as it was written."""

import datetime as dt
import enum
import ipaddress
import itertools
import json
import random
import re
from decimal import Decimal
from typing import Annotated, Literal

import pydantic as p
import pytest
import torch
from pydantic import BaseModel, Field, TypeAdapter

import constrained_gen as cg
from benchmarks.harness.judge import fault
from benchmarks.harness.walks import STRATEGIES, Walker
from constrained_gen.automata.regular import charsets, dialects
from constrained_gen.schema import validation
from tests.chat.templates import CALLING, templated
from tests.chat.test_tool_formats import reply

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
UTC, DELHI = dt.timezone.utc, dt.timezone(dt.timedelta(hours=5, minutes=30))


def spelt(value):
    return json.dumps(value, ensure_ascii=False)


def is_valid(python_type, text):
    return TypeAdapter(list[p.OnErrorOmit[python_type]]).validate_json(f"[{text}]") != []


def can_write(constraint, tokenizer, text):
    """Whether every mask on the way allows the next token, and the last one EOS."""
    ids = tokenizer.encode(text, add_special_tokens=False)
    allowed = constraint.prefix_allowed_tokens_fn()
    steps = enumerate([*ids, tokenizer.eos_token_id])
    return all(token in allowed(0, torch.tensor([0, *ids[:at]])) for at, token in steps)


@pytest.mark.parametrize(
    "price", [{"type": "number", "multipleOf": 0.01}, p.confloat(multiple_of=0.01, ge=0)]
)
@pytest.mark.slow
def test_the_first_ten_thousand_prices(tokenizer, price):
    constraint = cg.json_schema(price, tokenizer)
    for cents in range(10_000):
        assert constraint.parse(f"{cents // 100}.{cents % 100:02}") == cents / 100
    assert all(can_write(constraint, tokenizer, text) for text in ("19.99", "0.07", "4.35"))
    assert not constraint.accepts("19.995")


NAMES = [
    "José Müller",
    "Ольга",
    "山田 太郎",
    "हिन्दी",
    "𠮷田",
    "x²",
    "İ",
    "ı",
    "ſ",
    "٣",
    "a-b",
    "\r",
]


@pytest.mark.parametrize(
    "pattern", [r"^[\w ]{1,20}$", r"^\W$", r"^[^\W\d]+$", r"^\D$", r"(?i)^[a-z]$", "^.$"]
)
def test_a_class_means_what_it_means_where_it_was_written(tokenizer, pattern):
    for written in (pattern, re.compile(pattern)):
        typed = Annotated[str, Field(pattern=written)]
        constraint = cg.json_schema(typed, tokenizer)
        valid = [name for name in NAMES if is_valid(typed, spelt(name))]
        assert valid and [name for name in NAMES if constraint.accepts(spelt(name))] == valid
        assert [constraint.parse(json.dumps(name)) for name in valid] == valid
    matching = [name for name in NAMES if re.fullmatch(pattern, name)]
    assert list(filter(cg.regex(pattern, tokenizer).accepts, NAMES)) == matching


def test_digits_are_ascii_unless_others_are_asked_for(tokenizer):
    for pattern, digits in ((r"^\d$", ["3"]), (r"^\p{Nd}$", ["3", "٣"]), (r"^\D$", [])):
        typed = cg.json_schema(Annotated[str, Field(pattern=pattern)], tokenizer)
        assert [one for one in "3٣" if typed.accepts(spelt(one))] == digits
        assert list(filter(cg.regex(pattern, tokenizer).accepts, "3٣")) == digits


@pytest.mark.parametrize("engine", ["llguidance", "outlines", "lm-format-enforcer"])
def test_every_engine_writes_other_letters_and_fills_with_ascii(tokenizer, engine):
    typed = Annotated[str, Field(pattern=r"^[\w ]+$", min_length=3, max_length=200)]
    constraint = cg.json_schema(typed, tokenizer, engine=engine)
    assert can_write(constraint, tokenizer, '"José Müller"')
    assert not can_write(constraint, tokenizer, '"José – Müller"')
    budget = constraint.min_tokens
    ids = Walker(tokenizer).walk(constraint.logits_processor(budget), "short tokens", budget)
    assert constraint.parse(ids).isascii()


@pytest.mark.slow
def test_rusts_letter_case_is_pydantics():
    cased = [char for char in map(chr, range(0x2000)) if char.lower() != char.upper()]
    for char in "isSkßσµǅéİı":
        typed = Annotated[str, Field(pattern=f"(?i)^{char}$")]
        valid = TypeAdapter(list[p.OnErrorOmit[typed]]).validate_python(cased)
        ours = dialects.fold_case(charsets.of(char), False, False, dialects.Dialect.RUST)
        assert charsets.common(ours, charsets.of(cased)) == charsets.of(valid), char


def test_the_second_check_reads_a_schemas_classes_as_the_masks_do(tokenizer):
    assert cg.json_schema({"pattern": r"^\W$"}, tokenizer).parse('"é"') == "é"
    assert cg.json_schema({"not": {"pattern": r"\w"}}, tokenizer).parse('"é"') == "é"
    keys = {"patternProperties": {r"^\W$": True}, "unevaluatedProperties": False}
    assert cg.json_schema(keys, tokenizer).parse('{"é": 1}') == {"é": 1}


def test_an_exported_pattern_keeps_the_letters(tokenizer):
    class Person(BaseModel):
        name: str = Field(pattern=r"^[\w-]+ [^\W\d]\w*$")

    with pytest.warns(UserWarning, match="admits more"):
        exported = cg.json_schema(Person, tokenizer).response_format()["json_schema"]
    again = cg.json_schema(exported["schema"], tokenizer)
    assert exported["strict"] and again.accepts('{"name": "José-Luis Ñúñez"}')
    assert not again.accepts('{"name": "José 3"}') and not again.accepts('{"name": "J!s a"}')


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"pattern": "^.+$"}, [r'"caf\u00e9"', r'"\u00C9\/\u0027"', r'"\ud83d\ude42"'], []),
        ({"not": {"pattern": "é|/"}}, [r'"\u00e8"'], [r'"\u00e9"', r'"\u00E9"', r'"\/"']),
        ({"format": "uri"}, [r'"http:\/\/a.org\/b"'], [r'"http:\u00e9"']),
        ({"enum": ["Zürich", "Zug"]}, [r'"Z\u00fcrich"'], [r'"Z\u00f6rich"']),
        ({"not": {"const": "é"}}, [r'"\u00e8"'], [r'"\u00e9"']),
        (
            {"properties": {"é": INTEGER}},
            [r'{"\u00e9": 1, "\u00e8": ""}'],
            [r'{"\u00e9": ""}', r'{"é": 1, "\u00e9": 1}', r'{"a\/": 1, "a/": 1}'],
        ),
        (
            {"items": STRING, "uniqueItems": True},
            [r'["caf\u00e9", "caf\u00e8"]'],
            [r'["é", "\u00e9"]', r'["\u00E9", "é"]', r'["🙂", "\ud83d\ude42"]'],
        ),
        (
            {"items": {"enum": ["é", "è"]}, "uniqueItems": True},
            [r'["\u00e9", "è"]'],
            [r'["é", "\u00e9"]', r'["\u00e9", "é"]'],
        ),
    ],
)
def test_a_character_may_be_escaped(tokenizer, schema, good, bad):
    constraint = cg.json_schema(schema, tokenizer)
    assert [text for text in good + bad if fault(schema, text) is None] == good
    assert [text for text in good + bad if constraint.accepts(text)] == good
    assert [text for text in good + bad if can_write(constraint, tokenizer, text)] == good


def closed(name):
    return {"properties": {name: INTEGER}, "unevaluatedProperties": False}


def having(name):
    return {"properties": {name: STRING}, "required": [name]}


HOSTS = {"oneOf": [{"format": name} for name in ("hostname", "ipv6")], "type": "string"}
DICTS = {"oneOf": [{"additionalProperties": kind} for kind in (STRING, INTEGER)], "type": "object"}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (DICTS, [{"a": "x", "b": "y"}, {"a": 1}], [{}, {"a": 1, "b": "y"}]),
        ({"not": {"patternProperties": {"^x": INTEGER}}}, [{"a": 1, "xy": ""}], [{"xy": 1}, {}]),
        (
            {"not": {"properties": {"a": True}, "additionalProperties": False}},
            [{"b": 1}],
            [{"a": 1}],
        ),
        ({"oneOf": [closed("a"), closed("b")]}, [{"a": 1}, {"b": 1}], [{}, {"a": 1, "b": 1}]),
        ({"not": {"prefixItems": [True], "unevaluatedItems": False}}, [[1, 2]], [[1]]),
        (
            {"anyOf": [having("mail"), having("phone")], "unevaluatedProperties": False},
            [{"mail": "a"}, {"mail": "a", "phone": "b"}],
            [{"mail": "a", "phone": 1}, {"mail": "a", "fax": "b"}],
        ),
        ({"not": {"patternProperties": {"^en(-[A-Z]+)?$": False}}}, [{"en-US": 1}], [{"de": 1}]),
        (HOSTS, ["example.org", "2001:db8::1"], ["a b"]),
        ({"oneOf": [{"format": "uuid"}, {"format": "uri"}]}, [f"https://a.org/{'b' * 40}"], ["a"]),
    ],
)
def test_what_only_alternatives_allow(tokenizer, schema, good, bad):
    constraint, walker = cg.json_schema(schema, tokenizer), Walker(tokenizer)
    assert [value for value in good + bad if fault(schema, spelt(value)) is None] == good
    assert [value for value in good + bad if constraint.accepts(spelt(value))] == good
    for strategy in STRATEGIES:
        budget = constraint.min_tokens + 12
        ids = walker.walk(constraint.logits_processor(budget), strategy, budget)
        assert fault(schema, tokenizer.decode(ids[:-1])) is None


def test_eight_conditions_hold_together(tokenizer):
    schema = {"dependentRequired": {f"a{n}": [f"b{n}"] for n in range(8)}, "type": "object"}
    constraint = cg.json_schema(schema, tokenizer)
    assert constraint.accepts(spelt({f"{key}{n}": 1 for key in "ab" for n in range(8)}))
    assert not constraint.accepts('{"a7": 1}')


@pytest.mark.parametrize("count", [3, 70])
@pytest.mark.parametrize("is_open", [False, True])
def test_a_key_stays_possible_until_its_object_closes(tokenizer, count, is_open):
    keys = [f"k{n}" for n in range(count)]
    inner = {"properties": dict.fromkeys(keys, INTEGER), "required": ["k1"]}
    schema = {"properties": {"in": inner | {"additionalProperties": is_open}}}
    constraint = cg.json_schema(schema, tokenizer)
    for order in itertools.permutations(["k0", "k1", keys[-1], *["other"] * is_open]):
        is_early = is_open and order.index("other") < order.index("k1")
        assert can_write(constraint, tokenizer, spelt({"in": dict.fromkeys(order, 1)})) != is_early
    for key in ("k1", keys[-1]):
        twice = f'{{"in": {{"{keys[-1]}": 1, "k1": 1, "{key}": 1}}}}'
        assert not constraint.accepts(twice) and not can_write(constraint, tokenizer, twice)
    assert not can_write(constraint, tokenizer, spelt({"in": {keys[-1]: 1}}))


@pytest.mark.parametrize("style", CALLING)
def test_so_does_an_argument_in_every_format(style):
    def greet(age: int = 0, tags: frozenset[str] = frozenset(), *, name: str): ...

    tokenizer, given = templated(CALLING[style]), {"name": "José", "tags": ["é", "è"], "age": 41}
    (call,) = cg.tool_call([greet], tokenizer).parse(
        reply(tokenizer, [cg.ToolCall("greet", given)])
    )
    assert call.arguments == given | {"tags": {"é", "è"}}


def test_a_parsers_own_order_holds_unless_another_is_given(tokenizer):
    lmfe = pytest.importorskip("lmformatenforcer")
    schema = {"type": "object", "properties": {"a": INTEGER, "b": INTEGER}}
    config = lmfe.CharacterLevelParserConfig(force_json_field_order=True)
    parser, backwards = lmfe.JsonSchemaParser(schema, config=config), '{"b": 1, "a": 2}'
    assert not cg.json_schema(parser, tokenizer).accepts(backwards)
    assert cg.json_schema(parser, tokenizer, key_order="any").accepts(backwards)


@pytest.mark.parametrize(
    "bounds",
    [
        {"ge": dt.datetime(2025, 1, 1), "lt": dt.datetime(2025, 1, 1, 9, 30)},
        {"gt": dt.datetime(2025, 1, 1, tzinfo=UTC), "le": dt.datetime(2025, 1, 2, tzinfo=DELHI)},
        {"le": dt.datetime(2025, 1, 1, 23, 59, 59, 999_999, tzinfo=UTC)},
    ],
)
@pytest.mark.slow
def test_a_datetime_reaches_its_bounds(tokenizer, bounds):
    typed = Annotated[dt.datetime, Field(**bounds)]
    constraint, adapter = cg.json_schema(typed, tokenizer), TypeAdapter(list[p.OnErrorOmit[typed]])
    start = dt.datetime(2024, 12, 31, 6)
    clocks = [start + dt.timedelta(minutes=30 * n, seconds=s) for n in range(120) for s in (-1, 0)]
    for clock, zone in itertools.product(clocks, ["", "Z", "+05:30", "-08:00"]):
        text = spelt(clock.isoformat() + zone)
        assert constraint.accepts(text) == bool(adapter.validate_json(f"[{text}]")), text
        for odd in (f"{clock.isoformat()}.5{zone}", f"{clock.isoformat()}-23:59"):
            assert not constraint.accepts(spelt(odd)) or adapter.validate_python([odd]), odd


def test_the_past_and_the_future_begin_now(tokenizer):
    now, today = dt.datetime.now(UTC), dt.date.today()
    near = [(now + dt.timedelta(minutes=n)).isoformat() for n in (-2, 15)]
    days = [(today + dt.timedelta(days=n)).isoformat() for n in (-1, 1)]
    for typed, texts, at in (
        *((p.PastDatetime, near, 0), (p.FutureDatetime, near, 1)),
        *((p.PastDate, [*days, today.isoformat()], 0), (p.FutureDate, [*days, str(today)], 1)),
    ):
        constraint = cg.json_schema(typed, tokenizer)
        assert [text for text in texts if constraint.accepts(spelt(text))] == [texts[at]]


@pytest.mark.parametrize(
    ("python_type", "values"),
    [
        (
            p.EmailStr,
            "josé.müller@München.de иван@почта.пример.рф 山田@例え.jp a@xn--bcher-kva.xn--p1ai "
            "a@mail.süd-ost-bahn.co.uk a@مثال.إختبار a@उदाहरण.भारत a@testing.tests",
        ),
        (p.NameEmail, ["Pat O'Neil-Ruiz <j@a.org>", '"Müller, José Jr." <a@a.org>']),
        (
            p.HttpUrl,
            "https://de.wikipedia.org/wiki/München https://Bücher.example/?a[]=1&b='c' "
            "http://xn--bcher-kva.example:65535 https://r3---sn-a.my_host.com#top "
            f"https://a.org/?signature={'x' * 1000} https://דוגמה.com/🙂",
        ),
        (p.AnyUrl, "mailto:a@b.org tel:+4930 sqlite:///a.db redis://:p%40ss@host:6379/0"),
        (p.PostgresDsn, "postgres://ann:secret@a:1,b:2/db"),
        (Annotated[p.HttpUrl, Field(max_length=80)], "https://de.wikipedia.org/wiki/München"),
        (ipaddress.IPv4Network, "172.16.0.0/12 100.64.0.0/10 10.1.2.128/25 0.0.0.0/0"),
        (ipaddress.IPv6Network, "fe80::/10 fc00::/7 2001:db8::/29 2001:db8::/63 ::/0"),
        (dt.timedelta, "PT1.5H P0.5D P1W2D"),
        (p.Base64Bytes, "/9j/4A=="),
        (Decimal, [12345678901234567890, 1e-7, "2.5e-7"]),
    ],
)
def test_python_types(tokenizer, python_type, values):
    constraint = cg.json_schema(python_type, tokenizer)
    for text in map(spelt, values.split() if isinstance(values, str) else values):
        assert constraint.parse(text) == TypeAdapter(python_type).validate_json(text)


def test_a_network_has_no_host_bits(tokenizer):
    constraint, draw = cg.json_schema(p.IPvAnyNetwork, tokenizer), random.Random(0)
    for bits, kind in [(32, ipaddress.IPv4Address), (128, ipaddress.IPv6Address)] * 150:
        zeros = draw.randrange(bits // 4, bits)
        address = kind((draw.getrandbits(bits) | 1 << bits - 1) >> zeros << zeros)
        text = spelt(f"{address}/{max(0, bits - zeros + draw.randint(-2, 2))}")
        assert constraint.accepts(text) == is_valid(p.IPvAnyNetwork, text), text


class Kind(enum.Enum):
    CAT = "cat"
    DOG = "dog"
    ONE = 1


class Cat(BaseModel, strict=True):
    kind: Literal[Kind.CAT]
    born: dt.date = dt.date.min


class Dog(BaseModel):
    kind: Literal[Kind.DOG, Kind.ONE] = Kind.DOG
    friends: list["Dog"] = []


class Home(BaseModel):
    type: Annotated[Cat | Dog, Field(discriminator="kind")]
    default: Cat | None = None


@pytest.mark.parametrize(
    ("python_type", "text", "value"),
    [
        (Literal[Kind.CAT], '"cat"', Kind.CAT),
        (list[Literal[Kind.ONE, True, "cat"] | None], '[1, true, "cat"]', [Kind.ONE, True, "cat"]),
        (set[Literal[Kind.DOG] | int], '["dog", 2]', {Kind.DOG, 2}),
        (dict[Literal[Kind.CAT, Kind.ONE], int], '{"1": 2, "cat": 3}', {Kind.ONE: 2, Kind.CAT: 3}),
        (
            Home,
            '{"type": {"kind": 1, "friends": [{"kind": "dog"}]}, '
            '"default": {"kind": "cat", "born": "2020-01-02"}}',
            Home(
                type=Dog(kind=Kind.ONE, friends=[Dog()]),
                default=Cat(kind=Kind.CAT, born=dt.date(2020, 1, 2)),
            ),
        ),
    ],
)
def test_a_literal_of_a_plain_enum_gives_the_member(tokenizer, python_type, text, value):
    if python_type is Home and not validation._CAN_REBUILD:
        with pytest.raises(cg.UnsupportedSchema, match="upgrade it"):
            cg.json_schema(python_type, tokenizer)
    else:
        assert cg.json_schema(python_type, tokenizer).parse(text) == value


def test_and_so_does_a_tools_argument(tokenizer):
    def feed(kind: Literal[Kind.CAT]): ...

    if not validation._CAN_REBUILD:
        pytest.skip("needs a newer pydantic")
    constraint = cg.tool_call([feed], tokenizer, format="json", tool_choice="required")
    (call,) = constraint.parse('{"name": "feed", "arguments": {"kind": "cat"}}')
    assert call.arguments == {"kind": Kind.CAT}


def test_a_model_that_validates_itself_is_refused(tokenizer):
    class Own(Cat):
        def __init__(self, **data):
            super().__init__(**data)

    with pytest.raises(cg.UnsupportedSchema, match=r"Own has its own __init__.*subclass of str"):
        cg.json_schema(Own, tokenizer)
