"""What cannot be enforced is refused by name, and files load as people save them."""

import json
import re

import pytest

import constrained_gen as cg
from constrained_gen.cli.main import main
from constrained_gen.schema.sources import json_spec
from tests import toys


def nested(depth):
    schema = {}
    for _ in range(depth):
        schema = {"items": schema}
    return schema


def chain(length, link):
    links = {f"d{i}": link({"$ref": f"#/$defs/d{i + 1}"}) for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "null"}}}


def requiring(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


@pytest.mark.parametrize(
    ("inner", "keyword"),
    [
        ({"pattern": r"(a)\1"}, "pattern"),
        ({"pattern": "(?<=a)b"}, "pattern"),
        ({"pattern": "("}, "pattern"),
        ({"$ref": "https://example.com/schema.json"}, "$ref"),
        ({"$ref": "#/nowhere"}, "$ref"),
        ({"type": "text"}, "type"),
        ({"required": True}, "required"),
        ({"minLength": "3"}, "minLength"),
        ({"minItems": 10**9}, "minItems"),
        ({"divisibleBy": 2}, "divisibleBy"),
        ({"properties": {"a": "string"}}, "properties"),
    ],
)
def test_the_keyword_and_its_pointer_are_named(tokenizer, inner, keyword):
    with pytest.raises(cg.UnsupportedSchema) as caught:
        cg.json_schema({"properties": {"a/b": {"anyOf": [inner]}}}, tokenizer)
    pointer = f"/properties/a~1b/anyOf/0/{keyword}"
    assert (caught.value.keyword, caught.value.pointer) == (keyword, pointer)
    assert pointer in str(caught.value)


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        (False, "unsatisfiable"),
        (requiring(a={"type": "integer", "minimum": 2, "maximum": 1}), "fits /properties/a,"),
        (requiring(a={"$ref": "#"}), "requires itself"),
        ({"type": "object", "required": ["a"], "additionalProperties": False}, "also forbids"),
        ({"type": "string", "pattern": "^a{3}$", "maxLength": 2}, "unsatisfiable"),
        (
            {"type": "array", "items": {"type": "boolean"}, "uniqueItems": True, "minItems": 3},
            "unsatisfiable",
        ),
        (nested(5000), "200 levels"),
        ('{"items":' * 5000 + "{}" + "}" * 5000, "200 levels"),
        ({"enum": list(range(10**6))}, "over the limit"),
        (chain(3000, lambda inner: {"allOf": [inner]}), "too many references"),
        (chain(150, lambda inner: requiring(a=inner)), "levels of nesting"),
        (chain(40, lambda inner: requiring(a=inner, b=inner)), "shortest value"),
        (
            {"allOf": [{"anyOf": [{"required": [f"{c}{i}"]} for c in "ab"]} for i in range(30)]},
            "alternatives",
        ),
        ({"type": "string", "pattern": "^((a{999}){999}){999}$"}, "shortest match"),
        ({"uniqueItems": True, "minItems": 1000}, "100 unique items"),
        ({"pattern": "a?" * 20000}, "optional parts"),
        ({"const": "x" * 200_000}, "shortest value"),
        ({"const": float("nan")}, "JSON lacks"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else None,
)
def test_impossible_and_oversized_schemas(tokenizer, schema, words):
    with pytest.raises(cg.UnsupportedSchema, match=words):
        cg.json_schema(schema, tokenizer)


@pytest.mark.slow
def test_long_chains_of_rules_compile(tokenizer):
    wide = {"properties": {f"k{index}": {"type": "null"} for index in range(6000)}}
    assert cg.json_schema(wide, tokenizer).parse('{"k5999": null}') == {"k5999": None}
    deep = chain(3000, lambda inner: {"type": "object", "properties": {"a": inner}})
    assert cg.json_schema(deep, tokenizer).parse('{"a": {}}') == {"a": {}}


def test_a_schema_without_keywords_is_pointed_out(tokenizer):
    with pytest.warns(UserWarning, match="admits any JSON"):
        cg.json_schema({"name": "string", "age": "integer"}, tokenizer)


def test_too_many_combinations_warn_and_keep_the_plainest(tokenizer):
    schema = {"dependentRequired": {f"a{index}": [f"b{index}"] for index in range(10)}}
    with pytest.warns(UserWarning, match="combinations"):
        constraint = cg.json_schema(schema, tokenizer, key_order="any")
    texts = ["{}", '{"a0": 1, "b0": 1}', '{"a9": 1, "b9": 1}', '{"a0": 1}']
    assert list(filter(constraint.accepts, texts)) == texts[:3]


def test_a_misspelt_keyword_is_pointed_out(tokenizer):
    with pytest.warns(UserWarning, match="'max_length' at /max_length.*'maxLength'"):
        cg.json_schema({"max_length": 3}, tokenizer)


@pytest.mark.parametrize(
    ("build", "missing"),
    [
        (lambda t5: cg.json_schema({"type": "object"}, t5), "'{'"),
        (lambda t5: cg.regex(r"\d+\{", t5), "'{'"),
        (lambda t5: cg.choice(["yes", "ja!"], t5), "'!'"),
        (lambda t5: cg.lark('start: "a" "}"', t5), "'}'"),
    ],
)
def test_a_tokenizer_that_cannot_spell_the_grammar(build, missing):
    with pytest.raises(cg.ConstraintError, match=f"cannot spell.*{re.escape(missing)}"):
        build(toys.unigram())


SCHEMA = {"type": "string", "enum": ["no", "café", "2024-01-02"]}
TEXT = json.dumps(SCHEMA, indent=2, ensure_ascii=False)
YAML = "type: [string, null]\nenum:\n  - no\n  - café\n  - 2024-01-02\n---\n"
WRAPPED = {"type": "json_schema", "json_schema": {"name": "n", "strict": True, "schema": SCHEMA}}


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.json", TEXT.encode("utf-8-sig")),
        ("a.json", TEXT.encode("utf-16")),
        ("a.json", TEXT.encode("utf-16-be")),
        ("a.json", TEXT.encode("cp1252")),
        ("a.txt", TEXT.replace("\n", "\r\n").encode()),
        ("a.yaml", YAML.encode()),
        ("a", YAML.replace("\n", "\r\n").encode("utf-16")),
        ("a.json", json.dumps(WRAPPED).encode()),
        ("a.json", json.dumps(WRAPPED["json_schema"]).encode()),
        ("a.json", json.dumps({"response_format": WRAPPED}).encode()),
    ],
    ids=range(10),
)
def test_files_as_people_save_them(tokenizer, tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    constraint = cg.json_schema(tmp_path / name, tokenizer)
    texts = ['"no"', '"café"', '"2024-01-02"', '"yes"', "false"]
    assert list(filter(constraint.accepts, texts)) == texts[:3]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", '{\n"a": 1,\n"b" 2}'),
        ("a.yml", "a: 1\nb: 2\nc: d: e"),
        ("a.yml", "a: 1\nb: 2\na: 3"),
    ],
)
def test_a_syntax_error_names_its_line(tmp_path, capsys, name, text):
    (tmp_path / name).write_text(text)
    assert main(["check", str(tmp_path / name)]) == 1
    assert "line 3" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "value"),
    [
        (
            "[no, 2024-01-02, 01234, 1_000, 0x1F, .inf, =]",
            ["no", "2024-01-02", "01234", "1_000", "0x1F", ".inf", "="],
        ),
        ("[1e3, .5e3, -2, True, ~]", [1000.0, 500.0, -2, True, None]),
        ("{1: a, true: b}", {"1": "a", "true": "b"}),
        ("[&x {a: 1, b: 2}, {<<: *x, b: 3}]", [{"a": 1, "b": 2}, {"a": 1, "b": 3}]),
        ("{<<: [{a: 1}, {1.0: 2, a: 3}], c: 4}", {"1.0": 2, "a": 1, "c": 4}),
        ("[0o7, 1:30, 00.5, '1', a?]", ["0o7", "1:30", "00.5", "1", "a?"]),
    ],
)
def test_yaml_has_only_the_types_of_json(tmp_path, text, value):
    (tmp_path / "a.yaml").write_text(f"const: {text}")
    assert json_spec(tmp_path / "a.yaml").schema == json.dumps({"const": value})


def test_a_yaml_directive_changes_no_value(tmp_path):
    (tmp_path / "a.yaml").write_text("%YAML 1.1\n---\nenum: [no, 1e3, 010]")
    assert json_spec(tmp_path / "a.yaml").schema == '{"enum": ["no", 1000.0, "010"]}'


@pytest.mark.parametrize(
    "text",
    [
        *("!!int x", "!!int ''", "!!bool x", "!!map x", "!!timestamp 2024-13-45", "!mine x"),
        *("{[a]: 1}", "{1: a, '1': b}", "{<<: {a: 1}, b: 1, b: 2}"),
        pytest.param("1" * 5000, id="long integer"),
    ],
)
def test_bad_yaml_is_refused(tmp_path, text):
    (tmp_path / "a.yaml").write_text(f"const: {text}")
    with pytest.raises(cg.UnsupportedSchema, match="is not valid YAML"):
        json_spec(tmp_path / "a.yaml")


def test_yaml_merges_do_not_multiply_keys(tmp_path):
    levels = [f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}" for n in range(40)]
    (tmp_path / "a.yaml").write_text("\n".join(["a0: &a0 {x: 1}", *levels]))
    assert json.loads(json_spec(tmp_path / "a.yaml").schema)["a40"] == {"x": 1}


def test_yaml_aliases_cannot_multiply_a_schema_past_its_limit(tmp_path):
    levels = [f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 10)}]" for n in range(12)]
    (tmp_path / "a.yaml").write_text("\n".join(["a0: &a0 [x]", *levels]))
    with pytest.raises(cg.UnsupportedSchema, match="over the limit"):
        json_spec(tmp_path / "a.yaml")


def test_check_lists_every_finding_with_its_pointer(tmp_path, capsys):
    path = tmp_path / "schema.json"
    properties = {"a": {"format": "colour"}, "b": {"format": "time"}}
    path.write_text(json.dumps({"type": "object", "properties": properties}))
    assert main(["check", str(path)]) == 0
    assert capsys.readouterr().out.startswith("compiles; the shortest output is {}\n")

    properties |= {"c": {"pattern": r"(a)\1"}, "d": {"$ref": "other.json"}}
    path.write_text(json.dumps({"type": "object", "properties": properties}))
    assert main(["check", str(path)]) == 1
    first, *lines = capsys.readouterr().out.splitlines()
    assert first == "does not compile"
    assert {tuple(line.split()[:2]) for line in lines} == {
        ("refused", "/properties/c/pattern:"),
        ("refused", "/properties/d/$ref:"),
        ("narrowed", "/properties/b/format:"),
        ("annotation", "/properties/a/format:"),
    }
