"""Stored constraints load in every later release."""

import json
import pickle
import pickletools
import re
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

import constrained_gen as cg
from constrained_gen.api.constraint import restore
from constrained_gen.pickles.old import from_version_2
from constrained_gen.schema.sources import json_spec
from tests import toys
from tests.api.pickles import cases, classes, dialects, quotes, quoting_types
from tests.api.pickles.cases import SCHEMA, Person

CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": 2}}\n</tool_call>'
# A complete output, its value, and a text that must be refused.
TEXTS = {
    "dict": ('{"n":3}', {"n": 3}, '{"n": 3}'),
    "pydantic": ('{"name": "Ann", "age": 3}', Person(name="Ann", age=3), '{"name": "Ann"}'),
    "regex": ("2024", "2024", "202"),
    "choice": ("no", "no", "maybe"),
    "lark": ("((x))", "((x))", "((x)"),
    "tools": (f"<think>hm</think>{CALL}", [cg.ToolCall("add", {"a": 1, "b": 2})], "Three."),
    "parser": ('ab{"n": 4}', 'ab{"n": 4}', 'ac{"n": 4}'),
}
JUDGES = {
    "dict": lambda text: jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(text)),
    "pydantic": Person.model_validate_json,
    "regex": re.compile("[0-9]{4}").fullmatch,
    "choice": {"yes", "no"}.__contains__,
    "lark": lambda text: text == "(" * (len(text) // 2) + "x" + ")" * (len(text) // 2),
    "tools": lambda text: json.loads(re.findall("<tool_call>(.*?)</", text, re.S)[-1])["name"],
    "parser": re.compile(r'([ab]{2}|none)\s*\{\s*"n"\s*:\s*[3-9]\s*\}\s*').fullmatch,
}
USERS_OWN = {"pydantic": {(cases.__name__, "Person")}, "tools": {(cases.__name__, "add")}}


FOLDER = Path(cases.__file__).parent
# Some files hold a dict of pickles. Names after the file pick among those.
LOAD = """
import pickle, sys
assert not any(name.startswith("constrained_gen") for name in sys.modules)
with open(sys.argv[1], "rb") as file:
    found = pickle.load(file)
for name in (sys.argv[2:] or found) if isinstance(found, dict) else ():
    print(pickle.loads(found[name]))
"""


def stored(version, name, stem="version"):
    """Version 1 was written by release 0.2."""
    return pickle.loads(pickle.loads((FOLDER / f"{stem}{version}.pickle").read_bytes())[name])


def generated(constraint):
    tokenizer = cases.toy_tokenizer()
    model, budget = toys.tiny_model(tokenizer), constraint.min_tokens + 5
    inputs = tokenizer("Go", return_tensors="pt", return_token_type_ids=False)
    output = model.generate(**inputs, **constraint.generate_kwargs(budget))
    *ids, last = output[0, inputs["input_ids"].shape[1] :].tolist()
    assert last == tokenizer.eos_token_id
    return tokenizer.decode(ids, clean_up_tokenization_spaces=False)


def in_a_fresh_interpreter(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, cwd=FOLDER.parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def names_in(data):
    """The modules and names that a pickle of protocol 3 would import."""
    found = (argument for code, argument, _ in pickletools.genops(data) if code.name == "GLOBAL")
    return {tuple(argument.split()) for argument in found}


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", TEXTS)
def test_a_stored_constraint_loads_and_works(version, name):
    pytest.importorskip("lmformatenforcer")
    constraint, (good, value, bad) = stored(version, name), TEXTS[name]
    assert constraint.parse(good) == value
    assert not constraint.accepts(bad)
    assert JUDGES[name](generated(constraint))


@pytest.mark.extended
@pytest.mark.parametrize("file", sorted(file.name for file in FOLDER.glob("*.pickle")))
def test_a_stored_file_loads_before_anything_of_ours_is_imported(file):
    pytest.importorskip("lmformatenforcer")
    in_a_fresh_interpreter(LOAD, FOLDER / file)


@pytest.mark.slow
@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_thinking_loads_by_itself(version):
    printed = in_a_fresh_interpreter(LOAD, FOLDER / f"quotes{version}.pickle", "thinking")
    assert printed == "Thinking(start='<a>', end='</a>', max_tokens=7)\n"


@pytest.mark.slow
def test_the_hook_of_a_stored_guarded_model_loads():
    code = """
import pickle
hook = pickle.loads(b"cconstrained_gen.kernels.guard.inputs\\n_move_inputs\\n.")
import constrained_gen as cg
print(hook.__name__, callable(cg.kernels.guard))
"""
    assert in_a_fresh_interpreter(code) == "_move_inputs True\n"


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", ["handwritten", "tool"])
def test_a_stored_handwritten_quote_needs_no_source(version, name):
    old = stored(version, name, "quotes")
    for one in (old, pickle.loads(pickle.dumps(old))):
        with pytest.warns(UserWarning, match="admits any string"):
            value = one.parse(generated(one))
        jsonschema.validate(value[0].arguments if name == "tool" else value, quotes.SCHEMA)


def test_other_stored_quotes_need_a_source():
    new = pickle.loads(pickle.dumps(cg.json_schema(quotes.SCHEMA, cases.toy_tokenizer())))
    for one in (new, stored(2, "typed", "quotes")):
        with pytest.raises(cg.ConstraintError, match="no source"):
            one.generate_kwargs(50)


@pytest.mark.parametrize("name", quoting_types.TYPES)
def test_a_type_with_quotes_has_the_schema_that_an_old_job_stored_a_digest_of(name):
    old = from_version_2(json_spec(quoting_types.TYPES[name]))
    assert old.schema == json.loads(quoting_types.FILE.read_text())[name]
    assert not old.source_optional


def test_a_new_pickle_names_one_function_and_the_users_own_objects():
    pytest.importorskip("lmformatenforcer")
    for name, constraint in cases.build().items():
        # Protocol 3 spells each name out in one opcode, and has none for a frozenset.
        names = names_in(pickle.dumps(constraint, protocol=3)) - {("builtins", "frozenset")}
        allowed = {("constrained_gen.api.constraint", "restore"), *USERS_OWN.get(name, ())}
        assert ("constrained_gen.api.constraint", "restore") in names
        assert names <= allowed, name


def test_a_pickle_from_a_newer_release_is_refused(tokenizer):
    _, (data,) = cg.regex("a", tokenizer).__reduce__()
    with pytest.raises(cg.ConstraintError, match="newer"):
        restore({**data, "version": data["version"] + 1})


@pytest.mark.filterwarnings("ignore:The grammar is in llguidance's", "ignore:.*as Python's")
def test_stored_patterns_and_grammars_keep_their_meaning():
    file = Path(dialects.__file__).with_suffix(".pickle")
    constraints, accepted = pickle.loads(file.read_bytes())
    for name, old in constraints.items():
        assert accepted[name], name
        for one in (old, pickle.loads(pickle.dumps(old))):
            found = [text for text in dialects.TEXTS if one.accepts(dialects.spelt(name, text))]
            assert found == accepted[name], name


@pytest.mark.parametrize("version", [1, 2])
def test_stored_classes_and_orders_of_keys_keep_their_meaning(version):
    file = Path(classes.__file__).with_name(f"classes{version}.pickle")
    constraints, accepted, prices = pickle.loads(file.read_bytes())
    for name, new in classes.build(cases.toy_tokenizer()).items():
        old, texts = constraints[name], classes.texts(name)
        for one in (old, pickle.loads(pickle.dumps(old))):
            assert list(filter(one.accepts, texts)) == accepted[name] != [], name
        again = pickle.loads(pickle.dumps(new))
        assert list(filter(again.accepts, texts)) == list(filter(new.accepts, texts)), name
    typed, plain = prices
    assert typed.parse("19.99").root == plain.parse("19.99") == 19.99
    assert plain.accepts("10907340.62") and not typed.accepts("10907340.62")  # pydantic refuses it
