"""Answers against labels: what is equal, what is counted, and how sure the figures are."""

import dataclasses
import datetime
import decimal
import uuid
from typing import Annotated, Literal

import numpy as np
import pydantic
import pytest
from scipy import stats

import constrained_gen as cg
from constrained_gen.api.result import Field
from tests.learning.results import Invoice, result_of, scored

A = {"company": "A"}


def counts(score):
    return score.right, score.given, score.wanted


@pytest.mark.parametrize(
    ("kind", "given", "wanted", "is_same"),
    [
        (str, "ACME  Ltd.", "acme ltd", True),
        (str, "Straße", "STRASSE", True),
        (str, "DE89 3704 0044", "DE8937040044", True),
        (str, "No. 5 – Palme d 'Or", "no.5 Palme d'Or", True),
        (str, "–5", "-5", True),
        (str, ".5 mg", "5 mg", False),
        (str, "USD -5", "USD 5", False),
        (str, "(500)", "500", False),
        (str, "1-2 tablets", "1/2 tablets", False),
        (str, "10²", "102", False),
        (str, "1.5 kg", "15 kg", False),
        (str, "-5", "5", False),
        (str, "O- blood", "O blood", False),
        (str, "C++", "C#", False),
        (str, "कि", "का", False),
        (str, "a.b@x.org", "ab@x.org", False),
        (str, "?", "!", False),
        (float, 3, 3.0, True),
        (float, 0.3, 0.1 + 0.2, True),
        (float, 3.01, 3.0, False),
        (int, 10**18 + 1, 10**18, False),
        (decimal.Decimal, 1.5, decimal.Decimal("1.50"), True),
        (decimal.Decimal, "12345678901234567.01", "12345678901234567.02", False),
        (int | bool, 1, True, False),
        (Literal["a", "A"], "a", "A", False),
        (datetime.date, "2025-06-03", datetime.date(2025, 6, 3), True),
        (datetime.datetime, "2025-06-03T12:00:00+02:00", "2025-06-03T10:00:00Z", True),
        (datetime.datetime, "2025-06-03T12:00:00Z", "2025-06-03T10:00:00Z", False),
        (pydantic.SecretStr, "a", "b", False),
        (
            Annotated[str, pydantic.AfterValidator(lambda s: s.removeprefix("Dr "))],
            "Dr X",
            "X",
            True,
        ),
    ],
)
def test_values_are_compared_by_type(kind, given, wanted, is_same):
    schema = pydantic.create_model("One", x=(kind, ...))
    assert counts(scored([({"x": given}, {"x": wanted})], schema)) == (is_same, 1, 1)


def test_wrong_missed_and_extra_values():
    given = {"company": "B", "total": 3, "address": None}
    wanted = Invoice(company="A", paid=False, address={"city": "Oslo"})
    report = scored([(A, A), (given, wanted)])
    assert {(one.row, one.field, one.kind, one.given, one.wanted) for one in report.errors} == {
        (1, "/company", "wrong", "B", "A"),
        (1, "/total", "extra", 3, None),
        (1, "/paid", "missed", None, False),
        (1, "/address/city", "missed", None, "Oslo"),
    }
    assert counts(report) == (1, 3, 4)
    assert (report.precision, report.recall, report.f1) == pytest.approx((1 / 3, 1 / 4, 2 / 7))
    assert report.fields["/company"].f1 == 0.5
    assert "/address/city" in str(report) and "0.29 (" in str(report)


def test_a_default_counts_only_against_a_value_that_was_written():
    def kinds(given, wanted):
        return scored([(A | given, Invoice(**A, **wanted))]).fields.get("/kind")

    assert kinds({}, {}) is None
    assert counts(kinds({}, {"kind": "bill"})) == counts(kinds({"kind": "bill"}, {})) == (1, 1, 1)
    assert counts(kinds({"kind": "credit_note"}, {})) == (0, 1, 1)


def test_a_label_that_is_a_model_is_read_as_it_stands():
    @dataclasses.dataclass
    class Part:
        n: int

    class Odd(pydantic.BaseModel):
        day: Annotated[datetime.date, pydantic.PlainSerializer(lambda day: day.year)]
        share: Annotated[float, pydantic.AfterValidator(lambda one: one / 100)]
        name: str = pydantic.Field(validation_alias="Name", serialization_alias="n", exclude=True)
        key: pydantic.SecretStr
        part: Part
        id: uuid.UUID = pydantic.Field(default_factory=uuid.uuid4)

    value = {"day": "2025-01-01", "share": 50, "Name": "a", "key": "k", "part": {"n": 1}}
    assert counts(scored([(value, value)], Odd)) == (5, 5, 5)
    label = Odd(**value | {"day": "2025-01-20"})
    assert {one.field for one in scored([(value, label)], Odd).errors} - {"/id"} == {"/day"}


def test_items_are_matched_in_any_order():
    tea, pie, jam = ({"name": n, "price": p} for n, p in (("tea", 2), ("pie", 5), ("jam", 3)))
    given = A | {"items": [pie | {"price": 2}, tea], "tags": ["b", "a", "a"]}
    report = scored([(given, A | {"items": [tea, jam, pie], "tags": ["A", "B"]})])
    assert counts(report.fields["/items/*/price"]) == (1, 2, 3)
    assert counts(report.fields["/items/*/name"]) == (2, 2, 3)
    assert counts(report.fields["/tags/*"]) == (2, 3, 2)
    assert {one.field for one in report.errors if one.kind == "missed"} == {
        "/items/-/name",
        "/items/-/price",
    }


def test_a_shared_option_alone_makes_no_pair():
    entity = pydantic.create_model("Entity", text=(str, ...), type=(Literal["a", "b"], ...))
    pair = [{"text": "x", "type": "a"}], [{"text": "y", "type": "a"}]
    assert counts(scored([pair], list[entity])) == (0, 2, 2)


def test_tuples_mappings_and_bare_values():
    assert counts(scored([([1, 2], [2, 1])], tuple[int, int])) == (0, 2, 2)
    report = scored([({"a": 1, "b/c": 2}, {"a": 1, "d": 2})], dict[str, int])
    assert counts(report.fields["/*"]) == (1, 2, 2)
    assert scored([("x", "x"), ("x", "y")], Literal["x", "y"]).f1 == 0.5


def test_long_lists():
    items = [{"name": f"n{at}", "price": at % 3} for at in range(1500)]
    assert scored([(A | {"items": items}, A | {"items": items[::-1]})]).f1 == 1


def test_a_comparison_of_ones_own_gets_typed_values():
    given = A | {"due_date": "2025-06-03", "items": [{"name": "x", "price": 2.04}]}
    wanted = A | {"due_date": "2025-06-04", "items": [{"name": "y", "price": 2}]}
    compare = {
        "/due_date": lambda given, wanted: (wanted - given).days == 1,
        "/items/*/price": lambda a, b: abs(a - b) < 0.05,
    }
    errors = scored([(given, wanted)], compare=compare).errors
    assert [(one.field, one.kind) for one in errors] == [("/items/0/name", "wrong")]
    whole = scored([(given, wanted)], compare={"/items/*": lambda a, b: a == b})
    assert counts(whole.fields["/items/*"]) == (0, 1, 1)
    pair = A | {"address": {"city": "Oslo"}}, A | {"address": {"city": "Oslo", "zip": None}}
    assert scored([pair], compare={"/address": lambda a, b: a == b}).f1 == 1


@pytest.mark.parametrize(
    "path", ["total", "/totl", "/items/0/price", "/items/price", "/total/*", 3]
)
def test_a_comparison_for_no_field_is_refused(path):
    with pytest.raises(ValueError, match="no such field"):
        scored([(A, A)], compare={path: min})


def test_a_failed_answer_misses_everything():
    failed = dataclasses.replace(result_of(A), value=None, error="Too long.", fields={})
    report = cg.score([failed], [("t", A | {"total": 1})], Invoice)
    assert counts(report) == (0, 0, 2) and "Too long." in str(report)


def test_results_must_belong_to_their_labels():
    with pytest.raises(ValueError, match="another text"):
        cg.score([result_of(A, source="u")], [("t", A)], Invoice)
    with pytest.raises(ValueError, match="one Result for each"):
        cg.score([], [("t", A)], Invoice)


def test_a_missed_value_counts_against_the_accepted_fields():
    accepted, flagged = Field(0.9, review=False), Field(0.2, review=True)
    result = result_of(A, company=accepted, total=accepted, paid=accepted, due_date=flagged)
    report = cg.score([result], [("t", A | {"total": 1, "due_date": "2025-01-01"})], Invoice)
    assert (report.accepted, report.error_rate) == (3 / 4, 1 / 2)  # `paid` is rightly empty
    assert report.curve == [(0.9, 3 / 4, 1 / 2), (0.2, 1, 2 / 3)]


def test_intervals_count_texts_where_their_fields_err_together():
    def interval(size, right):
        pairs = [
            ([*range(size)], [one + 100 * (at >= right) for one in range(size)]) for at in range(40)
        ]
        return scored(pairs, list[int]).precision_interval

    for right in (30, 40):
        exact = tuple(stats.binomtest(right, 40).proportion_ci())
        assert interval(1, right) == pytest.approx(exact, abs=0.005)
        assert interval(10, right) == pytest.approx(exact, abs=0.005)


@pytest.mark.slow
def test_intervals_cover_the_truth():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(100):
        pairs = []
        for size, share in zip(rng.integers(1, 6, 30), rng.beta(1.6, 0.4, 30), strict=True):
            pairs.append(([*range(size)], [n + 9 * (rng.random() > share) for n in range(size)]))
        low, high = scored(pairs, list[int]).f1_interval
        covered += low <= 0.8 <= high
    assert covered >= 90
