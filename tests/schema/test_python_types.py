"""Hostile walks over Python types, judged by pydantic."""

import dataclasses
import datetime as dt
import enum
import ipaddress
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Hashable, Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import pydantic as p
import pytest
from pydantic import BaseModel, Field, TypeAdapter
from pydantic.alias_generators import to_camel
from pydantic.json_schema import SkipJsonSchema
from typing_extensions import NotRequired, TypeAliasType, TypedDict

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


class Sizes(BaseModel, val_json_bytes="base64"):
    data: bytes = Field(min_length=4, max_length=5)
    secret: p.SecretBytes = Field(max_length=2)


class Unhashable(BaseModel, frozen=True):
    tags: list[int]


@dataclasses.dataclass
class Inherits:
    text: str
    data: bytes
    hidden: int = dataclasses.field(default=0, init=False)


Name = TypeAliasType("Name", str)


class Configured(BaseModel, str_min_length=2, str_max_length=4, str_strip_whitespace=True):
    model_config = p.ConfigDict(val_json_bytes="hex", extra="forbid")
    inner: Inherits
    first: Name
    last: Name


class TypedExtras(BaseModel, extra="allow"):
    __pydantic_extra__: dict[p.constr(max_length=1), int]
    long_name: bool


class Strict(BaseModel, strict=True):
    counts: dict[int, Level]
    when: dt.datetime
    price: Decimal
    pair: tuple[Colour, p.ByteSize]


class ByName(BaseModel, extra="allow", populate_by_name=True):
    user_id: int = Field(0, alias="userId")


class Leaf(BaseModel, alias_generator=to_camel):
    node_kind: Literal["leaf"] = "leaf"


class Branch(BaseModel, alias_generator=to_camel):
    node_kind: Literal["branch"] = "branch"
    child: "Leaf | Branch" = Field(discriminator="node_kind")


SAME = p.AfterValidator(lambda value: value)

TYPES = [
    Sizes,
    Configured,
    TypedExtras,
    Strict,
    Branch,
    p.ByteSize,
    Annotated[p.ByteSize, Field(le=1000)],
    Annotated[p.Base64Bytes, Field(min_length=4, max_length=4)],
    Annotated[p.Base64Str, Field(min_length=5)],
    Annotated[p.SecretBytes, Field(max_length=3)],
    Annotated[Decimal, SAME, Field(gt=100)],
    Annotated[int | str, Field(gt=5)],
    Annotated[int | str, Field(min_length=1)],
    dict[Annotated[int, SAME, Field(gt=100)], None],
    dict[Annotated[bytes, Field(max_length=2)], None],
    dict[p.EmailStr, None],
    Counter[int],
    OrderedDict[int, None],
    defaultdict[Level, list[int]],
    Mapping[p.UUID4, int],
    Sequence[p.NonPositiveInt],
    Hashable,
    set[Hashable],
    set[Pair],
    set[tuple[int, Frozen | None]],
    re.Pattern,
    p.Secret[dt.date],
    p.RedisDsn,
    p.MongoDsn,
    p.AnyWebsocketUrl,
    p.UUID1,
    p.FiniteFloat,
    p.PastDatetime,
    p.FutureDate,
    ipaddress.IPv6Network,
    ipaddress.IPv6Interface,
    ZoneInfo,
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
        (Branch, ['{"child": {"nodeKind": "leaf"}}'], ['{"child": {}}']),
        (ByName, ['{"userId": 1, "other": "x"}'], ['{"user_id": "x"}']),
        (TypedExtras, ['{"long_name": true, "a": 1}'], ['{"long_name": true, "ab": 1}']),
        (p.ByteSize, ['"1.5 GiB"', '"10kb"', '"7"', "12"], ['"1 apples"', '"kb"', "-1"]),
        (Annotated[p.Base64Str, Field(min_length=2, max_length=2)], ['"YWI="'], ['"YQ=="']),
        (Counter[int], ['{"1": 2}'], ['{"a": 2}']),
        (p.confloat(lt=1e17), ["9" * 16], ["9" * 17]),
        (p.confloat(multiple_of=3), ["3" * 15], ["3" * 17]),
        (p.confloat(multiple_of=0.01), ["12345678.5"], ["10907340.62"]),
        (p.condecimal(le=Decimal("0." + "9" * 20)), ["0.99"], ["1"]),
        (dict[enum.Enum("Plain", "a b"), int], ["{}"], ['{"1": 1}']),
        (Annotated[int, SAME, Field(gt=5), Field(gt=1)], ["6"], ["2"]),
        (Annotated[str, Field(min_length=3), SAME, Field(min_length=1)], ['"abc"'], ['"a"']),
        (Annotated[p.HttpUrl, Field(min_length=15)], ['"http://a.co/b.c"'], ['"http://a.co/././"']),
        (Annotated[p.KafkaDsn, Field(max_length=30)], ['"kafka://a"'], [f'"kafka://{"a" * 20}"']),
        (Annotated[p.AnyUrl, p.UrlConstraints(host_required=True)], ['"a://b"'], ['"file:///a"']),
        (Cat, ["{}"], ['{"unknown": 1}']),
        (Open, ['{"a": 1, "unknown": 1}'], ["{}"]),
    ],
)
def test_everyday_values_are_admitted_and_known_traps_are_not(tokenizer, python_type, good, bad):
    constraint = cg.json_schema(python_type, tokenizer)
    assert [text for text in good + bad if constraint.accepts(text)] == good
    for text in good:
        TypeAdapter(python_type).validate_json(text)


class Overlapping(BaseModel):
    names: list[str]
    first: int = Field(validation_alias=p.AliasChoices(p.AliasPath("names", 0), "first"))


class Skipped(BaseModel):
    a: SkipJsonSchema[int]


class Nested(BaseModel):
    a: int = Field(validation_alias=p.AliasPath("b", "c"))


@pytest.mark.filterwarnings("ignore:The `PaymentCardNumber` class is deprecated")
@pytest.mark.parametrize(
    ("python_type", "words"),
    [
        (Annotated[dt.time, Field(gt=dt.time(9))], "'gt' on a time"),
        (p.Json[int], "Json"),
        (Nested, "AliasPath"),
        (Overlapping, "inside the field 'names'"),
        (Skipped, "'a' is required"),
        (p.FilePath, "FilePath"),
        (p.DirectoryPath, "DirectoryPath"),
        (p.NewPath, "NewPath"),
        (p.ImportString, "ImportString"),
        (p.ImportString[int], "ImportString"),
        (p.types.PaymentCardNumber, "PaymentCardNumber"),
        (re.Pattern[bytes], "no bytes"),
        (set[Unhashable], "hashed"),
        (set[tuple[int, Any]], "hashed"),
        (set[int | Sequence[int]], "hashed"),
        (p.constr(pattern="[a-z&&[^aeiou]]"), "combines classes"),
        (set[list[int]], "hashed"),
        (set[Cat], "hashed"),
        (dict[p.RootModel[int], int], "hashed"),
        (Literal[b"a"], "does not read"),
        (Walker, "no JSON schema"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(tokenizer, python_type, words):
    with pytest.raises(cg.UnsupportedSchema, match=words):
        cg.json_schema(python_type, tokenizer)
