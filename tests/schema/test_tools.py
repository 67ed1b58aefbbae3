"""What may serve as a tool."""

import dataclasses
import datetime
import functools
import json
import pickle
from typing import Annotated, Literal

import jsonschema
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from pydantic import BaseModel, Field, field_validator

import constrained_gen as cg
from constrained_gen.schema.sources import json_spec
from constrained_gen.schema.tools import simple_output
from tests import toys
from tests.structural.cases import Script


class Place(BaseModel):
    """Somewhere."""

    name: str
    inside: "Place | None" = None

    @field_validator("name")
    @classmethod
    def not_nowhere(cls, name):
        assert name != "nowhere"
        return name


@dataclasses.dataclass
class Point:
    """A spot."""

    x: int


def book(
    day: datetime.date,
    place: Place,
    *,
    json: Literal["a", "b"] = "a",
    _count: Annotated[int, Field(le=3, description="How many.")] = 1,
):
    """Book a room."""
    return day.year, place.name, json, _count


def call(name, /, **arguments):
    return json.dumps({"name": name, "arguments": arguments})


def test_a_function_gets_validated_arguments(tokenizer):
    constraint = pickle.loads(pickle.dumps(cg.tool_call([book], tokenizer)))
    [found] = constraint.parse(call("book", day="2024-02-29", place={"name": "Oslo"}, _count=2))
    assert book(**found.arguments) == (2024, "Oslo", "a", 2) and "json" not in found.arguments
    for bad in ({"_count": 4}, {"json": "c"}, {"other": 1}):
        assert not constraint.accepts(call("book", day="2024-02-29", place={"name": "a"}, **bad))
    listed = constraint.tools[0]["function"]
    assert (listed["name"], listed["description"]) == ("book", "Book a room.")
    assert listed["parameters"]["required"] == ["day", "place"]
    assert listed["parameters"]["properties"]["_count"]["description"] == "How many."


def test_a_model_gets_an_instance(tokenizer):
    constraint = cg.tool_call([Place, Point], tokenizer, parallel=True)
    text = f"[{call('Place', name='a', inside={'name': 'b'})}, {call('Point', x=1)}]"
    found = [one.arguments for one in constraint.parse(text)]
    assert found == [Place(name="a", inside=Place(name="b")), Point(1)]
    assert [tool["function"]["description"] for tool in constraint.tools] == [
        "Somewhere.",
        "A spot.",
    ]
    assert "name" in constraint.tools[0]["function"]["parameters"]["properties"]


def test_a_validator_that_refuses_costs_only_its_row(tokenizer):
    script = Script(tokenizer, call("Place", name="nowhere"), call("Place", name="Oslo"))
    bad, good = cg.generate(
        toys.tiny_model(tokenizer),
        tokenizer,
        ["a", "b"],
        cg.tool_call([Place], tokenizer),
        logits_processor=[script],
    )
    assert bad.value is None and bad.calls == [] and "Tool 'Place'" in bad.error
    assert good.calls == [cg.ToolCall("Place", Place(name="Oslo"))]


@pytest.mark.parametrize(
    "tool",
    [
        {"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": {}}}}},
        {"type": "function", "name": "f", "parameters": {"properties": {"a": {}}}},
        {"name": "f", "input_schema": {"type": "object", "properties": {"a": {}}}},
    ],
)
def test_dicts_take_only_declared_arguments(tokenizer, tool):
    constraint = cg.tool_call([tool], tokenizer, tool_choice="required")
    assert constraint.accepts(call("f", a=[1])) and not constraint.accepts(call("f", b=1))
    assert not constraint.accepts('{"name": "f", "arguments": 1}')


def test_a_name_stays_text(tokenizer):
    name = 'a.*"|\\é'
    constraint = cg.tool_call([{"name": name}], tokenizer, tool_choice="required")
    text = json.dumps({"name": name, "arguments": {}}, ensure_ascii=False)
    assert constraint.parse(text) == [cg.ToolCall(name, {})] and not constraint.accepts(call("ab"))


def untyped(a): ...
def spread(*a: int): ...
def opaque(a: Script): ...


@pytest.mark.parametrize(
    ("tools", "options", "error", "words"),
    [
        (book, {}, TypeError, "a list of tools"),
        ([], {}, ValueError, "1 to 10,000"),
        ([{"name": "f"}] * 10_001, {}, ValueError, "1 to 10,000"),
        ([book, book], {}, ValueError, "2 tools are named 'book'"),
        ([lambda: 1], {}, TypeError, "Tool 0 is"),
        (["book"], {}, TypeError, "Tool 0 is"),
        ([untyped], {}, TypeError, "a has no type"),
        ([spread], {}, TypeError, "cannot be passed by name"),
        ([opaque], {}, cg.UnsupportedSchema, "Tool 'opaque'"),
        ([{"type": "function"}], {}, ValueError, "no usable name"),
        ([{"name": "f", "params": {}}], {}, ValueError, "'params' but no 'parameters'"),
        (
            [{"name": "f", "parameters": {"type": "string"}}],
            {},
            cg.UnsupportedSchema,
            "JSON object",
        ),
        (
            [{"name": "f", "parameters": {"$ref": "other.json"}}],
            {},
            cg.UnsupportedSchema,
            "Tool 'f'",
        ),
        ([{"name": "f", "parameters": {"a": {"type": "string"}}}], {}, ValueError, "Wrap them"),
        ([book], {"format": "qwen"}, ValueError, "format must be"),
        ([book], {"tool_choice": "boko"}, ValueError, "such as 'book'"),
        ([book], {"tool_choice": "required", "answer": int}, ValueError, "would never apply"),
        ([book], {"parallel": 2}, TypeError, "True or False"),
    ],
)
def test_bad_input(tokenizer, tools, options, error, words):
    with pytest.raises(error, match=words):
        cg.tool_call(tools, tokenizer, **options)


WORDS = st.text('ab"\\/ é', max_size=3)
LEAVES = st.one_of(
    st.fixed_dictionaries({"type": st.sampled_from(["integer", "number", "boolean", "null"])}),
    st.fixed_dictionaries({"type": st.just("string")}, optional={"enum": st.lists(WORDS)}),
)
SCHEMAS = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.fixed_dictionaries({"type": st.just("array")}, optional={"items": inner}),
        st.dictionaries(WORDS, inner, max_size=3).flatmap(
            lambda declared: st.fixed_dictionaries(
                {"type": st.just("object"), "properties": st.just(declared)},
                optional={
                    "required": st.lists(st.sampled_from([*declared, "b"]), unique=True),
                    "additionalProperties": st.booleans(),
                },
            )
        ),
    ),
    max_leaves=6,
)


@given(SCHEMAS, st.sampled_from(["flexible", "single_line"]), st.sampled_from(["declared", "any"]))
@pytest.mark.slow
def test_a_plain_schema_compiles_and_takes_its_short_instance(tokenizer, schema, space, order):
    output = simple_output(json_spec(schema, space, order))
    assume(output is not None)
    jsonschema.validate(json.loads(output), schema)
    constraint = cg.json_schema(schema, tokenizer, whitespace=space, key_order=order)
    assert constraint.accepts(output.decode())


def send(to: "Point" = Field(alias="from"), copies: int = Field(5, le=9)) -> "Unknown":  # noqa: B008, F821
    return to.x, copies


def test_defaults_that_are_fields_and_types_in_quotes(tokenizer):
    [found] = cg.tool_call([send], tokenizer).parse(call("send", **{"from": {"x": 1}}))
    assert send(**found.arguments) == (1, 5)


@pytest.mark.parametrize("source", [book, functools.partial(book), Point(1).__eq__])
def test_a_function_is_no_schema_and_is_never_run(model, tokenizer, source):
    with pytest.raises(TypeError, match="use tool_call"):
        cg.generate(model, tokenizer, "a", source)


def test_a_docstrings_args_describe_the_parameters(tokenizer):
    def book(city: str, nights: int = 1, note: str = ""):
        """Book a room.

        Args:
            city: Where to stay,
                as in: Oslo.
            nights (int, optional): How long.

        Returns:
            A number.
        """

    function = cg.tool_call([book], tokenizer).tools[0]["function"]
    described = {k: v.get("description") for k, v in function["parameters"]["properties"].items()}
    assert described == {"city": "Where to stay, as in: Oslo.", "nights": "How long.", "note": None}
    assert function["description"] == "Book a room.\n\nReturns:\n    A number."
