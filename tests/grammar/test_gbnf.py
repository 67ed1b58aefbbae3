"""GBNF has no lexer. The judges are `re`, and `lark` with a terminal for each character."""

import json
import pickle
import re

import lark
import pytest

import constrained_gen as cg
from tests.grammar.test_lark import check_bitmasks, parses, spelt, walks

# A grammar, a regex for the same texts, and the characters of the texts to try.
REGULAR = {
    "a run gives back": ('root ::= word "a"\nword ::= [ab]+', "[ab]+a", "ab"),
    "free text, then a tag": ('root ::= text "<>"\ntext ::= .*', "(?s).*<>", "<>\n"),
    "a longer literal": ('root ::= "a" "bc" | "ab" "a"', "abc|aba", "abc"),
    "escapes": (r'root ::= "\u00e9a" [\x41-\x42\U0001F642] "\"\\"?', r'éa[AB🙂]("\\)?', 'éa🙂"\\'),
    "classes": (r"root ::= [^a\]] [&&~-] [\[^]?", r"[^a\]][&~-][\[^]?", "a]&-^"),
    "counts": ('root ::= "a"{2} "b"{1,} "a"{0,2}', "a{2}b+a{0,2}", "ab"),
    "names": ('root ::= aB a-b start\naB ::= "a"\na-b ::= "b"\nstart ::= | "a"', "aba?", "ab"),
    "layout": ('# one\nroot ::= ( # two\n "a" |\n "#"\n)+\r\n\r\n', "[a#]+", "a#b"),
    "right recursion": ('root ::= ws "a" ws\nws ::= ([ a] ws)?', "[ a]*a[ a]*", "a "),
    "left recursion": ('root ::= root "a" | "b"', "ba*", "ab"),
}


@pytest.mark.parametrize("name", REGULAR)
def test_regular_grammars(tokenizer, name):
    grammar, pattern, alphabet = REGULAR[name]
    constraint, texts = cg.gbnf(grammar, tokenizer), list(spelt(alphabet, 5))
    expected = [text for text in texts if re.fullmatch(pattern, text)]
    assert expected and list(filter(constraint.accepts, texts)) == expected
    check_bitmasks(constraint, tokenizer)
    assert all(re.fullmatch(pattern, text) for text in walks(constraint, tokenizer))


def test_parts_may_be_split_in_any_way(tokenizer):
    grammar = 'root ::= word root word | "(" ")" | "ab"\nword ::= [ab]+'
    judge = lark.Lark('start: word start word | "(" ")" | "a" "b"\nword: ("a" | "b")+')
    constraint = cg.gbnf(grammar, tokenizer)
    for text in spelt(["a", "b", "()"], 5):
        assert constraint.accepts(text) == parses(judge, text), text
    check_bitmasks(constraint, tokenizer)


JSON = r"""
root   ::= value
value  ::= (object | array | string | number | "true" | "false" | "null") space
object ::= "{" space (pair ("," space pair)*)? "}"
pair   ::= string ":" space value
array  ::= "[" space (value ("," space value)*)? "]"
string ::= "\"" ([^"\\\x00-\x1F] | "\\" ["\\bfnrt])* "\""
number ::= "-"? ("0" | [1-9] [0-9]{0,8}) ("." [0-9]+)?
space  ::= | " " | "\n" [ \t]{0,8}
"""


def test_json(model, tokenizer):
    constraint = pickle.loads(pickle.dumps(cg.gbnf(JSON, tokenizer, model=model)))
    assert constraint.accepts(json.dumps({"a": [1.5, None, {"é": "\n"}]}, ensure_ascii=False))
    check_bitmasks(constraint, tokenizer, 25)
    for text in walks(constraint, tokenizer, (0, 30)):
        json.loads(text)
    result = cg.generate(model, tokenizer, "a", constraint, max_new_tokens=30, do_sample=True)
    json.loads(result.value)


@pytest.mark.parametrize(
    ("grammar", "words"),
    [
        ('main ::= "a"', "named root"),
        ('root ::= "a"\n\nother ::= missing', "Line 3.*missing is not defined"),
        ('root ::= "a"\nroot ::= "b"', "twice"),
        ('root ::= ("a"', "never closed"),
        ('root ::= "a")', "expected a rule"),
        ('root ::= "a', "expected a literal"),
        (r'root ::= "\q"', "no escape"),
        ('root ::= "a"{3,2}', "minimum"),
        ("root ::= <think> .*", "tokens cannot"),
        ('root ::= "a" root', "way to end"),
        ('start: "a"', r"lark\(\)"),
        ("root ::= " + "(" * 5000, "too deeply"),
    ],
    ids=lambda value: value[:24],
)
def test_bad_grammars(tokenizer, grammar, words):
    with pytest.raises(cg.ConstraintError, match=words):
        cg.gbnf(grammar, tokenizer)
