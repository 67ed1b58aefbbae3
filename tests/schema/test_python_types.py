"""Hostile walks over Python types, judged by pydantic."""

import dataclasses
import datetime as dt
import enum
import ipaddress
import re
from collections import deque
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar
from uuid import UUID

import pydantic as p
import pytest
from pydantic import BaseModel, Field, TypeAdapter
from typing_extensions import NotRequired, TypedDict

import constrained_gen as cg
from benchmarks.harness.walks import STRATEGIES, Walker

T = TypeVar("T")


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 20


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"


class Aliased(BaseModel):
    first: int = Field(alias="First Value")
    second: str = Field(validation_alias=p.AliasChoices(p.AliasPath("a", 0), "b"))


class Tree(BaseModel):
    children: list["Tree"]
    label: str


class Box(BaseModel, Generic[T]):
    content: T


class Open(BaseModel, extra="allow"):
    a: int


class Hex(BaseModel, val_json_bytes="hex"):
    data: bytes = Field(min_length=1, max_length=3)


class Encoded(BaseModel, val_json_bytes="base64"):
    data: bytes


class Frozen(BaseModel, frozen=True):
    flag: bool


@dataclasses.dataclass
class Point:
    x: float
    y: float = 0


class Movie(TypedDict):
    title: str
    year: NotRequired[int]


class Pair(NamedTuple):
    left: int
    right: str = ""


TYPES = [
    set[str],
    set[Any],
    Annotated[frozenset[Colour], Field(min_length=2)],
    Annotated[set[int], Field(min_length=5)],
    set[Frozen],
    deque[float],
    tuple[int, str],
    tuple[()],
    tuple[bool, ...],
    Path,
    bytes,
    p.conbytes(min_length=2, max_length=3),
    p.Base64Bytes,
    p.Base64UrlStr,
    Hex,
    Encoded,
    UUID,
    p.UUID4,
    p.SecretStr,
    p.EmailStr,
    p.NameEmail,
    p.constr(strip_whitespace=True, min_length=2),
    p.constr(pattern=r"^\w\W\p{Lu}\pN$"),
    ipaddress.IPv4Address,
    ipaddress.IPv6Address,
    ipaddress.IPv4Network,
    p.IPvAnyAddress,
    p.IPvAnyInterface,
    p.IPvAnyNetwork,
    Fraction,
    complex,
    Decimal,
    p.condecimal(max_digits=4, decimal_places=2),
    p.condecimal(max_digits=2, decimal_places=2),
    p.condecimal(max_digits=3),
    p.condecimal(gt=0, le=Decimal("9.99"), decimal_places=2),
    p.condecimal(multiple_of=Decimal("0.25")),
    p.confloat(gt=0, lt=1),
    p.conint(multiple_of=7, gt=3),
    p.StrictFloat,
    p.AnyUrl,
    p.HttpUrl,
    p.FileUrl,
    p.PostgresDsn,
    dt.date,
    dt.time,
    dt.datetime,
    dt.timedelta,
    p.NaiveDatetime,
    p.AwareDatetime,
    p.PastDate,
    p.FutureDatetime,
    p.condate(gt=dt.date(2020, 2, 28), le=dt.date(2021, 1, 5)),
    dict[int, bool],
    dict[p.conint(ge=3, le=5), None],
    dict[float, None],
    dict[bool, int],
    dict[Colour, int],
    dict[Level, int],
    dict[Literal["a", "b"], int],
    dict[Literal[1, 2], int],
    dict[UUID, int],
    dict[dt.date, int],
    dict[Decimal, int],
    dict[p.constr(pattern="^[ab]{1,2}$"), int],
    Annotated[dict[p.constr(max_length=1), None], Field(min_length=3)],
    Annotated[Cat | Dog, Field(discriminator="kind")],
    Aliased,
    Tree,
    Box[Box[Level]],
    Open,
    Point,
    Movie,
    Pair,
    Literal[1, "1", True, None],
    Annotated[int, p.BeforeValidator(abs), Field(gt=500, lt=600)],
    Annotated[int | float, Field(gt=5)],
    Annotated[str, p.AfterValidator(str.strip), Field(pattern="^a+$")],
    Annotated[str | list[int], Field(min_length=2)],
    Annotated[p.HttpUrl, Field(max_length=14)],
    Annotated[float, Field(default=float("inf"))],
    p.constr(pattern=re.compile("^[^a-z]{3}$", re.I)),
    p.JsonValue,
    Any,
]


@pytest.fixture(scope="module")
def walker(tokenizer):
    return Walker(tokenizer)


@pytest.mark.parametrize("python_type", TYPES, ids=lambda kind: repr(kind)[-50:])
def test_pydantic_accepts_what_is_generated(tokenizer, walker, python_type):
    constraint = cg.json_schema(python_type, tokenizer)
    walker.seed(0)
    for strategy in STRATEGIES:
        for budget in (constraint.min_tokens + 2, constraint.min_tokens + 25):
            ids = walker.walk(constraint.logits_processor(max_new_tokens=budget), strategy, budget)
            expected = TypeAdapter(python_type).validate_json(tokenizer.decode(ids[:-1]))
            assert constraint.parse(ids) == expected


@pytest.mark.parametrize(
    ("python_type", "good", "bad"),
    [
        (Decimal, ['"12.50"', "-3", "19.99"], ['"abc"', '""']),
        (dict[int, int], ['{"-12": 1}'], ['{"x": 1}']),
        (dict[Colour, int], ['{"blue": 1, "red": 2}'], ['{"red": 1, "red": 2}']),
        (p.AnyUrl, ['"s3://bucket/key"'], ['"http://"']),
        (p.HttpUrl, ['"https://example.com:8080/a?b=c#d"'], ['"ftp://a.org"', '"http://a:99999"']),
        (p.EmailStr, ['"ann.lee+x@mail.example.com"'], ['"a@b"', '"a@b.test"']),
        (dt.timedelta, ['"P3DT4H"', '"-PT1H1.5S"'], ['"P9999999999D"']),
        (dt.time, ['"10:30:00"', '"10:30:00Z"'], ['"24:00:00"']),
        (p.NaiveDatetime, ['"2024-01-02T03:04:05"'], ['"2024-01-02T03:04:05Z"']),
        (Annotated[Cat | Dog, Field(discriminator="kind")], ['{"kind": "cat"}'], ["{}"]),
        (Cat, ["{}"], ['{"unknown": 1}']),
        (Open, ['{"a": 1, "unknown": 1}'], ["{}"]),
    ],
)
def test_everyday_values_are_admitted_and_known_traps_are_not(tokenizer, python_type, good, bad):
    constraint = cg.json_schema(python_type, tokenizer)
    assert [text for text in good + bad if constraint.accepts(text)] == good


class Nested(BaseModel):
    a: int = Field(validation_alias=p.AliasPath("b", "c"))


@pytest.mark.parametrize(
    ("python_type", "words"),
    [
        (Annotated[dt.time, Field(gt=dt.time(9))], "'gt' on a time"),
        (p.Json[int], "Json"),
        (Nested, "AliasPath"),
        (p.constr(pattern="[a-z&&[^aeiou]]"), "combines classes"),
        (set[list[int]], "hashed"),
        (set[Cat], "hashed"),
        (Literal[b"a"], "does not read"),
        (Walker, "no JSON schema"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(tokenizer, python_type, words):
    with pytest.raises(cg.UnsupportedSchema, match=words):
        cg.json_schema(python_type, tokenizer)
