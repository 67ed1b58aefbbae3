"""Ambiguous grammars keep their texts at a flat cost, or fail their row by name."""

import gc
import random
import re
import weakref

import lark
import numpy as np
import pytest

import constrained_gen as cg
from constrained_gen.automata.context_free import earley
from constrained_gen.automata.context_free.earley import Stacks
from constrained_gen.automata.context_free.lark_reader import read_lark
from constrained_gen.grammar.backends import earley as backend
from constrained_gen.grammar.backends.llguidance.backend import LarkGrammar
from constrained_gen.vocabulary import Vocabulary
from tests.chat.templates import CALLING, templated
from tests.grammar.test_lark import check_bitmasks, parses, random_grammar, spelt, walks
from tests.server.serving import serving

DIALECT = "%llguidance {}\n"
# A grammar of single characters, those characters, and a text that may be repeated after an "a".
ORDINARY = {
    "nested repeats": ('start: item+\nitem: word+ ","?\nword: /[ab]/+', "ab,", "ab,b"),
    "pairs": ("start: s\ns: s s | /[ab]/", "ab", "ba"),
    "triples": ('start: s\ns: s s s | s s | "a" |', "ab", "aa"),
    "odd counts": ('start: s\ns: s s s | s s s s s | "b" s s s | "a"', "ab", "aa"),
    "sums": ('start: e\ne: e "+" e | "-" e | "(" e ")" | "a"', "a+-()", "+-(a+a)+a"),
    "named sums": ('start: e\ne: s | p | "a"\ns: e "+" e\np: e "*" e', "a+*", "+a*a"),
    "two levels": ('start: e\ne: e "+" e | t\nt: t "*" t | "-" e | "a"', "a+*-", "+a*-a"),
    "dangling else": ('start: s+\ns: "i" s | "i" s "e" s | "a"', "aie", "iiaea"),
    "outline": ('start: l\nl: i+\ni: "-"? "a"+ l?', "a-", "-aa"),
    "in brackets": ('start: i+\ni: "a"+ ","? | "(" i* ")"', "a,()", "(aa,(a)a)"),
    "optional closer": ('start: i+\ni: "a"+ | "(" i* ")"?', "a()", "(a(a)"),
    "emphasis": ('start: i+\ni: "a"+ | "*" i+ "*" | "*" "*" i+ "*" "*"', "a*", "**a**aaaaaaa"),
    "empty cells": ('start: r+\nr: c ("," c)* ";"?\nc: /[ab]/*', "ab,;", "a,,b;"),
    "counts": ('start: s~1..900\ns: w~2..3 "."?\nw: "a"+', "a.", "aaa.aa"),
    "small counts": ('start: (w~1..2 ".")~0..2 ("b" start)?\nw: "a"~0..2', "a.b", ".baa.a.b"),
}
TANGLED = 'start: pair\npair: "a" pair "a" | "b" pair "b" | "b" pair "ab" | pair pair | "a"'


def as_gbnf(grammar):
    grammar = re.sub(r"~(\d+)\.\.(\d+)", r"{\1,\2}", grammar.replace("/", ""))
    return grammar.replace(":", " ::=").replace("start", "root")


def in_each_notation(grammar, tokenizer):
    yield cg.lark(grammar, tokenizer)
    yield cg.lark(DIALECT + grammar, tokenizer)
    yield cg.gbnf(as_gbnf(grammar), tokenizer)


@pytest.fixture
def work(monkeypatch):
    spent, spend = [], Stacks.spend
    monkeypatch.setattr(Stacks, "spend", lambda self, n: spent.append(n) or spend(self, n))
    return spent


@pytest.fixture
def little_work(monkeypatch):
    monkeypatch.setattr(backend, "_MOST_WORK", 3000)
    monkeypatch.setattr(backend, "_MASK_WORK", 10)
    monkeypatch.setattr(backend, "_BYTE_WORK", 10)


@pytest.mark.parametrize("name", ORDINARY)
def test_texts_are_those_that_lark_parses(tokenizer, name):
    grammar, alphabet, _ = ORDINARY[name]
    judge, texts = lark.Lark(grammar), list(spelt(alphabet, 8 - len(alphabet) + ("+" in alphabet)))
    expected = [text for text in texts if parses(judge, text)]
    for constraint in in_each_notation(grammar, tokenizer):
        assert expected and list(filter(constraint.accepts, texts)) == expected
        check_bitmasks(constraint, tokenizer, 5)
        assert all(parses(judge, text) for text in walks(constraint, tokenizer, [6]))


@pytest.mark.parametrize("name", ORDINARY)
def test_work_does_not_grow_with_the_text(tokenizer, work, name):
    grammar, _, piece = ORDINARY[name]
    for constraint in in_each_notation(grammar + "\n", tokenizer):
        (state,) = constraint._compiled.new_states([[0]], None)
        row, totals = np.zeros(state.bitmask_words, np.int32), []
        for text in ["a" + piece * 20, piece * 60, piece * 20]:
            work.clear()
            for token in tokenizer.encode(text, add_special_tokens=False):
                state.fill_bitmask(row)
                assert state.accept_token(token)
            totals.append(sum(work))
        assert state.matcher.accepting and totals[2] <= 1.5 * totals[0]


def test_counted_runs_of_gbnf_keep_their_bounds(tokenizer):
    constraint = cg.gbnf('root ::= ([ab]{2,9} "c"?){1,2} "a"{0,9}', tokenizer)
    chance = random.Random(0)
    texts = ["".join(chance.choices("abc", [12, 4, 1], k=n % 30)) for n in range(600)]
    expected = [text for text in texts if re.fullmatch("([ab]{2,9}c?){1,2}a{0,9}", text)]
    assert expected and list(filter(constraint.accepts, texts)) == expected
    check_bitmasks(constraint, tokenizer, 20)


def differences(grammar, tokenizer, texts):
    """From llguidance's own matcher; None if that is the one in use."""
    constraint = cg.lark(DIALECT + grammar, tokenizer)
    if isinstance(constraint._compiled._backend, LarkGrammar):
        return None
    vocabulary, found = constraint._compiled.vocabulary, []
    judge = LarkGrammar(grammar, vocabulary)
    for text in texts:
        matcher = judge.matcher()
        expected = matcher.accept_tokens(vocabulary.byte_ids(text.encode())) and matcher.accepting
        found += [text] * (constraint.accepts(text) != expected)
    check_bitmasks(constraint, tokenizer, 4)
    return found


@pytest.mark.parametrize(
    ("rule", "alphabet"),
    [
        ('"a" "bc" | "ab" "a"', "abc"),
        ('"if" "=" | /[a-z]+/ "1"', "if=1"),
        ('"a" | "b" " " "b" | "b" "  " "a"\n%ignore " "', "ab "),
        ('/b*/ "a"\n%ignore " " // a comment', "ab "),
        ('a-b{2,} "c"{,1}\na-b[capture]: "a" | B\nB: "b"{2} ["c"]', "abc"),
        ('"a" /\\w\\s?/ | "k"i | /\\p{Lu}\\x2e/', "a\u0301²\x1c\u212a."),
        ("ESCAPED_STRING\n%import common.ESCAPED_STRING", '"\\\n'),
        ('"/" C_COMMENT | "*"\n%import common.C_COMMENT', "/*"),
    ],
)
def test_the_dialect_of_llguidance_keeps_its_meaning(tokenizer, rule, alphabet):
    texts = spelt(alphabet, max(3, 9 - len(alphabet) - (len(alphabet) > 2)))
    assert differences(f"start: s\ns: s s | {rule}", tokenizer, texts) == []


@pytest.mark.slow
def test_random_grammars_in_that_dialect(tokenizer):
    chance, compared = random.Random(0), 0
    for grammar in (random_grammar(chance).replace("+?", "+") for _ in range(40)):
        try:
            found = differences(grammar, tokenizer, spelt("abc", 4))
        except cg.ConstraintError:  # it has no text, or a dead end
            continue
        compared += found is not None
        assert not found, grammar
    assert compared > 10


@pytest.mark.parametrize("rule", ["/[a[b]]/", "A\nA: /a+/ & ~/aa/", "l\nl[lazy]: /a+/", "%json {}"])
def test_what_only_llguidance_matches_fails_by_name(tokenizer, rule):
    constraint = cg.lark(f'{DIALECT}start: pair\npair: pair pair | "x" | {rule}', tokenizer)
    assert constraint.accepts("x" * 20)
    with pytest.raises(cg.ConstraintError, match="too ambiguous: the rule `pair`"):
        constraint.accepts("x" * 10_000)


def tangled_text(length):
    return "".join(random.Random(0).choices("ab", k=length))


@pytest.mark.parametrize("rule", ["s s | s s s", "s s | s s s s", 's "," s | s "," s "," s | s s'])
def test_a_production_that_repeats_a_loop_takes_no_stack(tokenizer, work, rule):
    (state,) = cg.lark(f"start: s\ns: {rule} | /[ab]/", tokenizer)._compiled.new_states([[0]], None)
    tokens = tokenizer.convert_tokens_to_ids([*("a,ab" if "," in rule else "ab") * 20])
    for _ in range(2):
        work.clear()
        assert all(map(state.accept_token, tokens)) and state.matcher.accepting
    assert not any(work)


def test_only_an_ambiguous_grammar_has_a_limit_on_depth(tokenizer, monkeypatch):
    monkeypatch.setattr(earley, "_MOST_DEPTH", 50)
    assert cg.lark('start: "<" start ">" | "a"', tokenizer).accepts("<" * 99 + "a" + ">" * 99)
    constraint = cg.lark('start: s\ns: "<" s ">" | "<" s | "a"', tokenizer)
    assert constraint.accepts("<" * 40 + "a>")
    with pytest.raises(cg.ConstraintError, match="too ambiguous: the rule `s`"):
        constraint.accepts("<" * 99 + "a>")


@pytest.mark.slow
def test_a_text_with_too_many_readings_is_refused(tokenizer):
    with pytest.raises(cg.ConstraintError, match=r"too ambiguous: the rule `pair`.*Rewrite"):
        cg.lark(TANGLED, tokenizer).parse(tangled_text(20_000))


def test_a_row_fails_at_the_same_token_each_time(tokenizer, little_work):
    for constraint in in_each_notation(TANGLED + "\n", tokenizer):
        counts = []
        for _ in range(3):
            (state,) = constraint._compiled.new_states([[0]], None)
            with pytest.raises(cg.ConstraintError, match="`pair`"):
                all(map(state.accept_token, tokenizer.convert_tokens_to_ids([*tangled_text(500)])))
            counts.append(len(state.tokens))
        assert counts[1] == counts[2] and constraint.accepts("aaa")


def test_one_mask_cannot_take_all_of_a_rows_work(tokenizer, work, monkeypatch):
    monkeypatch.setattr(backend, "_STEP_WORK", 3000)
    pairs, tangled = "s s | /[c-z]/", "s s | /[a-z]/ s /[b-m]/ | /[h-z]/ s /[a-t]/ | /[a-z]/"
    (state,) = cg.lark(f"start: s\ns: {pairs}", tokenizer)._compiled.new_states([[0]], None)
    state.fill_bitmask(row := np.zeros(state.bitmask_words, np.int32))
    (state,) = cg.lark(f"start: s\ns: {tangled}", tokenizer)._compiled.new_states([[0]], None)
    work.clear()
    with pytest.raises(cg.ConstraintError, match="too ambiguous"):
        state.fill_bitmask(row)
    assert sum(work) < 2 * 3000


def test_a_first_mask_that_is_too_costly_is_tried_once(tokenizer, little_work, work, monkeypatch):
    constraint = cg.lark("start: s\ns: s s | /[a-z]/ s /[a-m]/ | /[h-z]/", tokenizer)
    monkeypatch.setattr(backend, "_MOST_WORK", 10)
    for state in constraint._compiled.new_states([[0]] * 2, None):
        work.clear()
        with pytest.raises(cg.ConstraintError, match="too ambiguous: the rule `s`"):
            state.fill_bitmask(np.zeros(state.bitmask_words, np.int32))
    assert not work


@pytest.mark.parametrize(
    ("grammar", "text"),
    [
        ('start: "a" start "a" | "b" start "b" |', "a" * 60 + "bb" + "a" * 60),
        ('start: "(" start ")" | l\nl: "a" ("," l)?', "(" * 900 + "a," * 900 + "a" + ")" * 900),
        (
            "start: " + " ".join(f'"{n};"?' for n in range(300)),
            "".join(map("{};".format, range(300))),
        ),
    ],
    ids=["palindrome", "deep", "wide"],
)
def test_an_unambiguous_grammar_has_no_limit(tokenizer, monkeypatch, grammar, text):
    monkeypatch.setattr(backend, "_MOST_WORK", 0)
    constraint = cg.lark(grammar, tokenizer)
    assert constraint.accepts(text)
    check_bitmasks(constraint, tokenizer)


def test_caches_start_afresh_within_a_long_row(tokenizer, monkeypatch):
    monkeypatch.setattr(backend, "_PARSER_SIZE", 300)
    grammar, _, piece = ORDINARY["two levels"]
    constraint = cg.lark(grammar + "\n\n", tokenizer)
    (state,) = constraint._compiled.new_states([[0]], None)
    assert all(map(state.accept_token, tokenizer.convert_tokens_to_ids([*"a" + piece * 200])))
    assert state.matcher.accepting and constraint._compiled._backend._parser.size < 600
    state.rollback(999)
    assert not state.matcher.accepting and not state.accept_token(tokenizer.encode("*")[-1])


@pytest.mark.slow
@pytest.mark.parametrize("fast", [True, False])
def test_only_that_row_fails(model, tokenizer, little_work, fast):
    words = ORDINARY["nested repeats"][0]
    constraints = [cg.lark(one, tokenizer) for one in (words, TANGLED, words)]
    options = {"max_new_tokens": 80, "do_sample": True, "seed": 0, "fast": fast}
    options["logit_bias"] = {tokenizer.eos_token_id: -100}
    first, failed, last = cg.generate(model, tokenizer, ["a"] * 3, constraints, **options)
    assert failed.value is None and "too ambiguous: the rule `pair`" in failed.error
    assert all(re.fullmatch("([ab],?)+", one.value) for one in (first, last))


@pytest.mark.slow
def test_a_count_inside_a_literal_is_text(tokenizer):
    constraint = cg.lark(DIALECT + 'start: "~1..2"~1..2 /~3..4/', tokenizer)
    texts = ["~1..2~3ab4", "~1..2~1..2~3..4", "{1,2}~3..4", "~3..4"]
    assert list(filter(constraint.accepts, texts)) == texts[:2]


def test_a_bare_processor_raises(model, tokenizer, little_work):
    options = cg.lark(TANGLED, tokenizer).generate_kwargs(80) | {"min_new_tokens": 79}
    with pytest.raises(cg.ConstraintError, match="too ambiguous: the rule `pair`"):
        model.generate(tokenizer("a", return_tensors="pt").input_ids, **options, do_sample=True)


@pytest.mark.extended
def test_the_server_names_the_rule_and_goes_on(little_work):
    tokenizer = templated(CALLING["hermes"])
    options = {"max_tokens": 80, "seed": 0, "logit_bias": {tokenizer.eos_token_id: -100}}
    with serving(tokenizer) as served:
        failed = served.post(structured_outputs={"grammar": TANGLED}, **options)
        assert "too ambiguous: the rule `pair`" in failed.json()["error"]["message"]
        grammar = ORDINARY["pairs"][0]
        (choice,) = served.post(structured_outputs={"grammar": grammar}, **options).json()[
            "choices"
        ]
        assert re.fullmatch("[ab]+", choice["message"]["content"])


def test_a_dropped_grammar_frees_its_tree_without_a_collection(tokenizer):
    vocabulary = Vocabulary.of(tokenizer)
    grammar = backend.EarleyGrammar(read_lark('start: "(" start ")" | "x"'), vocabulary)
    grammar.matcher().fill_bitmask(np.zeros(vocabulary.words, np.int32))
    tree = weakref.ref(grammar._tree)
    gc.disable()
    try:
        del grammar
        assert tree() is None
    finally:
        gc.enable()
