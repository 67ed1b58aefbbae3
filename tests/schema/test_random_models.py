"""Seeded random classes with aliases, configs, unions and recursion, judged by pydantic."""

import dataclasses
import json
import random
import sys
import types
from typing import Annotated, ForwardRef, Literal, Optional, Union

import pydantic as p
import pytest
from pydantic.alias_generators import to_camel
from typing_extensions import NotRequired, TypedDict

import constrained_gen as cg
from benchmarks.harness.walks import STRATEGIES, Walker

# Few, so that one field's name is often another's alias.
NAMES = ["a", "b", "a_b", "aB", "tag_id", "tagId"]
PLAIN = [int, bool, Literal["x"], p.conint(gt=5), p.constr(min_length=2), list[bool], p.ByteSize]
VALUES = [7, True, "x", "xyz", [True], [], {}, None, "c0", "c1", {"a": 0}]
CONFIGS = {
    "extra": ["allow", "allow", "forbid", "ignore"],
    "populate_by_name": [True],
    "validate_by_name": [True],
    "validate_by_alias": [False],
    "alias_generator": [to_camel, p.AliasGenerator(validation_alias=to_camel)],
    "strict": [True],
    "str_max_length": [3],
}


def random_alias(draw):
    first, second = draw.sample(NAMES, 2)
    return draw.choice(
        [
            {},
            {},
            {"alias": first},
            {"validation_alias": first},
            {"validation_alias": p.AliasPath(first)},
            {"validation_alias": p.AliasChoices(first, second)},
            {"validation_alias": p.AliasChoices(first, p.AliasPath(second, 0))},
            {"validation_alias": p.AliasChoices(p.AliasPath(first, "a"), second)},
        ]
    )


def random_type(draw, module):
    """Two or three classes, each with a tag, that may hold one another."""
    count, tag_alias = draw.choice([2, 2, 3]), draw.choice([None, "tagId", "tagId", "b"])
    references = tuple(ForwardRef(f"C{index}", module=module.__name__) for index in range(count))

    def union(members):
        tagged = Annotated[Union[members], p.Field(discriminator="tag_id")]  # noqa: UP007
        return draw.choice([tagged, tagged, Union[members]])  # noqa: UP007

    classes = []
    for index in range(count):
        config = {
            key: draw.choice(values) for key, values in CONFIGS.items() if draw.random() < 0.3
        }
        config |= {"extra": "allow"} if draw.random() < 0.3 else {}
        config |= {"validate_by_name": True} if "validate_by_alias" in config else {}
        tag = Annotated[Literal[f"c{index}"], p.Field(validation_alias=tag_alias or "tag_id")]
        fields = {"tag_id": (tag, draw.choice([f"c{index}", f"c{index}", ...]))}
        for name in draw.sample(NAMES[:4], draw.randint(0, 2)):
            kind, default = draw.choice(PLAIN), draw.choice([None, None, ...])
            if draw.random() < 0.35:
                inner = union(references)
                kind = draw.choice([Optional[inner], list[inner], dict[int, inner]])  # noqa: UP045
            fields[name] = Annotated[kind, p.Field(**random_alias(draw))], default
        classes.append(random_class(draw, f"C{index}", fields, config, module.__name__))
        setattr(module, f"C{index}", classes[-1])
    return draw.choice([union(tuple(classes)), classes[0]])


def random_class(draw, name, fields, config, module):
    kind = draw.choice(["model", "model", "dataclass", "typed dict"])
    if kind == "model":
        return p.create_model(name, __config__=config, __module__=module, **fields)
    if kind == "dataclass":
        listed = [(k, t) if d is ... else (k, t, d) for k, (t, d) in fields.items()]
        made = dataclasses.make_dataclass(name, listed, kw_only=True)
    else:
        made = TypedDict(
            name, {k: t if d is ... else NotRequired[t] for k, (t, d) in fields.items()}
        )
    made.__module__, made.__pydantic_config__ = module, config
    return made


def mutants(value, draw):
    """The value with one key set or dropped, at any depth. A walk rarely spells a field's name."""
    if isinstance(value, list):
        for at, item in enumerate(value[:2]):
            yield from ([*value[:at], one, *value[at + 1 :]] for one in mutants(item, draw))
    elif isinstance(value, dict):
        yield from (value | {name: one} for name in NAMES for one in draw.sample(VALUES, 2))
        for key in list(value)[:3]:
            yield {other: item for other, item in value.items() if other != key}
            yield from (value | {key: one} for one in mutants(value[key], draw))


@pytest.fixture(scope="module")
def walker(tokenizer):
    return Walker(tokenizer)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_pydantic_accepts_all_that_is_admitted(tokenizer, walker, monkeypatch, seed):
    draw, compiled = random.Random(seed), 0
    walker.seed(seed)
    for number in range(30):
        module = types.ModuleType(f"random_models_{seed}_{number}")
        monkeypatch.setitem(sys.modules, module.__name__, module)
        python_type = random_type(draw, module)
        judge = p.TypeAdapter(python_type)
        try:
            constraint = cg.json_schema(python_type, tokenizer, key_order="any")
        except cg.UnsupportedSchema as error:
            assert error.keyword == "AliasPath" or "unsatisfiable" in str(error)
            continue
        compiled += 1
        for strategy in draw.sample(sorted(STRATEGIES), 2):
            budget = constraint.min_tokens + draw.choice([2, 30])
            ids = walker.walk(constraint.logits_processor(max_new_tokens=budget), strategy, budget)
            text = tokenizer.decode(ids[:-1])
            judge.validate_json(text)
            for mutant in filter(
                constraint.accepts, map(json.dumps, mutants(json.loads(text), draw))
            ):
                judge.validate_json(mutant)
    assert compiled >= 20
