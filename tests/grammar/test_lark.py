"""Lark grammars, with the `lark` package as the judge."""

import itertools
import pickle
import random
import warnings

import lark
import numpy as np
import pytest

import constrained_gen as cg
from benchmarks.harness.walks import STRATEGIES, Walker
from constrained_gen.masks.bits import unpack


def spelt(alphabet, longest):
    for length in range(longest + 1):
        yield from map("".join, itertools.product(alphabet, repeat=length))


def parses(judge, text):
    try:
        judge.parse(text)
    except lark.UnexpectedInput:
        return False
    return True


def walks(constraint, tokenizer, slacks=(0, 12)):
    walker = Walker(tokenizer)
    for budget, strategy in itertools.product(
        [constraint.min_tokens + n for n in slacks], STRATEGIES
    ):
        ids = walker.walk(constraint.logits_processor(max_new_tokens=budget), strategy, budget)
        assert ids[-1] == tokenizer.eos_token_id
        yield tokenizer.decode(ids[:-1], clean_up_tokenization_spaces=False)


def check_bitmasks(constraint, tokenizer, steps=10):
    """A bitmask holds just the tokens that the state would take."""
    chance, (state,) = random.Random(0), constraint._compiled.new_states([[0]], None)
    row = np.zeros(state.bitmask_words, np.int32)
    while len(state.tokens) < steps and not state.is_finished:
        state.fill_bitmask(row)
        taken = [token for token in range(len(tokenizer)) if state.fork().accept_token(token)]
        assert unpack(row).tolist() == taken
        state.append(chance.choice(taken[1:] or taken))


# A grammar, and the characters of the texts to try.
GRAMMARS = {
    "lazy": ('start: S\nS: /".*?"/', 'a"'),
    "lazy, then more": ('start: S "b"?\nS: "a" /.+?/ "b"', "ab"),
    "lazy option": ('start: /ab??/ "c" | /b{1,3}?/ "a"', "abc"),
    "first alternative": ("start: /a|ab/ /c|cb/?", "abc"),
    "longest alternative": ('start: A\nA: "a" | "ab"', "ab"),
    "ignore": ('start: "a" "b"\n%ignore " "', "ab "),
    "ignore, also a terminal": ('start: "a" S "b"+\nS: / +/\n%ignore S', "ab "),
    "comments": ('start: "a"*\n%import common.C_COMMENT\n%ignore C_COMMENT', "a/*"),
    "a longer literal": ('start: "a" "bc" | "ab" "a"', "abc"),
    "a keyword": ('start: "if" N | N "=" N\nN: /[a-z]+/\n%ignore " "', "if= "),
    "giving back a part": ('start: N "." | N ".." N\nN: /[0-9]+(\\.[0-9]+)?/', "1."),
    "greedy": ("start: /a+/ /[ab]/", "ab"),
    "words": ('start: (W | "1")+ "b"\nW: /[ab]+/', "ab1"),
    "escaped strings": ("start: ESCAPED_STRING+\n%import common.ESCAPED_STRING", 'a"\\'),
    "numbers": ("start: SIGNED_NUMBER\n%import common.SIGNED_NUMBER", "1.e-"),
    "case": ('start: "aé"i /\\w\\d/', "Aé٣É"),
    "templates": ('start: l{"a", ","} | l{B, "a"}\nl{x, s}: x (s x)*\nB.2: "b"', "ab,"),
    "repeats": ('?start: ["a"] "b"~2..3 -> one\n  | ("a".."b")~2', "ab"),
    "ambiguous": ('start: e\ne: e e | "(" e? ")" | "a"', "a()"),
    "right recursion": ('start: "a" start | "b" |', "ab"),
}


@pytest.mark.filterwarnings("ignore:In the grammar")
@pytest.mark.parametrize("name", GRAMMARS)
def test_texts_are_those_that_lark_parses(tokenizer, name):
    grammar, alphabet = GRAMMARS[name]
    constraint, judge = cg.lark(grammar, tokenizer), lark.Lark(grammar)
    texts = list(spelt(alphabet, 8 - len(alphabet) + (len(alphabet) > 3)))
    expected = [text for text in texts if parses(judge, text)]
    assert expected and list(filter(constraint.accepts, texts)) == expected
    check_bitmasks(constraint, tokenizer)
    assert all(parses(judge, text) for text in walks(constraint, tokenizer))


TERMINALS = [
    '"a"',
    '"b"',
    '"ab"',
    '"ba"',
    "/a+/",
    "/[ab]+?b/",
    "/ab?/",
    "/b|ba/",
    "/a(ba)*/",
    '"c"',
]


def random_grammar(chance):
    def part(depth):
        if depth and chance.random() < 0.25:
            return f"({choice(depth - 1)}){chance.choice(['', '?', '*', '+'])}"
        return chance.choice([*TERMINALS, "x", "y"])

    def choice(depth):
        ways = (" ".join(part(depth) for _ in range(chance.randint(1, 3))) for _ in range(2))
        return " | ".join(ways)

    return f"start: y\ny: {choice(1)}\nx: {choice(1)}\n" + chance.choice(["", "", '%ignore "c"'])


@pytest.mark.filterwarnings("ignore:In the grammar")
@pytest.mark.slow
def test_random_grammars(tokenizer):
    chance, compared = random.Random(0), 0
    for grammar in (random_grammar(chance) for _ in range(40)):
        try:
            judge, constraint = lark.Lark(grammar), cg.lark(grammar, tokenizer)
        except (lark.GrammarError, cg.ConstraintError):
            continue
        compared += 1
        for text in spelt("abc", 4):
            assert constraint.accepts(text) == parses(judge, text), (grammar, text)
    assert compared > 20


@pytest.mark.parametrize(
    ("grammar", "names"),
    [
        ('start: TEXT "</a>"\nTEXT: /(.|\\n)*/', '"</a>" can never follow TEXT'),
        (
            'start: "<a>" body "</a>"\nbody: TEXT | "(" body ")" TEXT\nTEXT: /.+/\n%ignore " "',
            '"</a>" .* TEXT',
        ),
        ('start: WORD+ END\nWORD: /[a-z]+/\nEND: "s"', "END can never follow WORD"),
        ("start: A B\nA: /[0-9]+/\nB: /[0-9]/", "B can never follow A"),
    ],
)
def test_a_terminal_that_swallows_the_next_is_refused(tokenizer, grammar, names):
    with pytest.raises(cg.ConstraintError, match=names):
        cg.lark(grammar, tokenizer)


@pytest.mark.parametrize(
    "grammar",
    [
        'start: "a" body "0" | "b0b0"\nbody: TEXT\nTEXT: /.+/',
        'start: "a" N "0" | "b" start | "ab"\nN: /[0-9]+/',
        'start: W* "b" | W W\nW: /[ab]+/',
        'start: v "0"\nv: N | "a"\nN: /[0-9]+/',
    ],
)
def test_with_another_way_to_end_it_only_warns(tokenizer, grammar):
    with pytest.warns(UserWarning, match="can never follow"):
        constraint, judge = cg.lark(grammar, tokenizer), lark.Lark(grammar)
    texts = list(spelt("ab0", 4))
    assert list(filter(constraint.accepts, texts)) == [one for one in texts if parses(judge, one)]
    assert all(parses(judge, text) for text in walks(constraint, tokenizer))


def test_a_terminal_that_swallows_in_one_rule_may_be_empty_in_another(tokenizer):
    with pytest.warns(UserWarning, match="can never follow"):
        constraint = cg.lark('start: T "0" | "b" T\nT: /[a0]*/', tokenizer)
    assert list(filter(constraint.accepts, spelt("ab0", 2))) == ["b", "ba", "b0"]


def test_an_alternative_that_an_earlier_one_hides_is_named(tokenizer):
    with pytest.warns(UserWarning, match=r"never matches '<='.*%llguidance"):
        cg.lark("start: /<|<=/", tokenizer)
    names = "SIGNED_NUMBER, CNAME, ESCAPED_STRING, NEWLINE, C_COMMENT, DECIMAL"
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        cg.lark(f"start: /<=|</ | {names.replace(',', ' |')}\n%import common ({names})", tokenizer)


def test_a_long_repeat_has_its_exact_bounds(tokenizer, monkeypatch):
    monkeypatch.setattr("constrained_gen.automata.context_free.rules._LONG_REPEAT", 2)
    assert cg.lark('start: "a"~2..9999999', tokenizer).accepts("a" * 50)
    for high in range(3, 14):
        constraint = cg.lark(f'start: ("a" "c")~1..{high}', tokenizer)
        assert [n for n in range(16) if constraint.accepts("ac" * n)] == [*range(1, high + 1)]


def test_the_remedy_for_that_works(tokenizer):
    grammar = "start: TEXT\nTEXT: /(.|\\n)*?<\\/a>/"
    constraint, judge = cg.lark(grammar, tokenizer), lark.Lark(grammar)
    assert not constraint.accepts("a</a>b</a>")
    assert all(parses(judge, text) for text in walks(constraint, tokenizer))


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('start: "a"{2,3}', "aa", "a"),
        ('start: "v=" v\nv: %json {"type": "integer"}', "v=12", "v=a"),
        ('start: text "b"\ntext[lazy]: /.*;/', "a;b", "a;a;b"),
        ("start: A\nA: /[a-c]+/ & ~/.*bb.*/", "abc", "abb"),
        ("start: /\\p{Lu}[[:digit:]]/", "É1", "é1"),
        ("start: /[[:digit:]]/", "1", "d]"),
        ("%llguidance {}\nstart: /a|ab/", "ab", "b"),
        ('start: /a*/ "" "b" # a comment', "b", "a"),
        ("start: A*\nA: /[0-9]/?", "12", "a"),
        ('start: my-rule\nmy-rule: "a"', "a", "b"),
        ('start: "\\u00e9\\n\\"" /\\//', 'é\n"/', "é"),
    ],
)
def test_the_dialect_of_llguidance_still_serves(tokenizer, grammar, good, bad):
    constraint = cg.lark(grammar, tokenizer)
    assert constraint.accepts(good) and not constraint.accepts(bad)


@pytest.mark.parametrize(
    "grammar",
    [
        'start: /[^\\n]{2,300}/ "\\n" /\\w{1,3}/',
        'start: (NAME | ESCAPED_STRING | "(" start ")")+\nNAME: /[a-z_]+/i\n'
        "%import common (ESCAPED_STRING, WS)\n%ignore WS",
    ],
    ids=["counted", "tokens"],
)
def test_bitmasks_of_a_real_vocabulary(smol_tokenizer, grammar):
    (state,) = cg.lark(grammar, smol_tokenizer)._compiled.new_states([[0]], None)
    row, tokens = np.zeros(state.bitmask_words, np.int32), range(len(smol_tokenizer))
    for text in ["(ab", ' "c', " long" * 58, " to"]:
        assert all(map(state.accept_token, smol_tokenizer.encode(text)))
        state.fill_bitmask(row)
        taken = [token for token in tokens if state.accept_token(token) and not state.rollback(1)]
        assert unpack(row).tolist() == taken


def test_that_dialect_says_that_it_has_no_lazy_repeats(tokenizer):
    with pytest.warns(UserWarning, match="as greedy"):
        cg.lark('start: /".*?"/{2}', tokenizer)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        cg.lark(r'start: /[*?]\+?\p{L}?/{2} "*?"', tokenizer)


@pytest.mark.slow
def test_deep_and_long_texts(tokenizer):
    constraint = cg.lark('start: "(" start ")" | l\nl: "a" ("," l)?', tokenizer)
    assert constraint.accepts("(" * 1500 + "a," * 1500 + "a" + ")" * 1500)
    (state,) = constraint._compiled.new_states([[0]], 7000)
    assert all(map(state.accept_token, tokenizer.convert_tokens_to_ids(["("]) * 1500))


def test_many_optional_literals(tokenizer):
    optional = " ".join(f'"w{number};"?' for number in range(1500))
    constraint = cg.lark(f"start: {optional}", tokenizer)
    assert constraint.accepts("w7;w1499;") and not constraint.accepts("w7;w6;")
    with pytest.raises(cg.ConstraintError, match="optional parts in a row"):
        cg.lark(f"%llguidance {{}}\nstart: {optional}", tokenizer)


@pytest.mark.parametrize(
    ("grammar", "words"),
    [
        ('# A list.\nroot ::= "a"+', r"cg\.gbnf"),
        ('start: "a" start', "way to end"),
        ('start: t{"a"}\nt{x}: x | t{u{x}}\nu{x}: x', "without end"),
        ('start: "a"~9999999', "symbols"),
        ("start: A\n%import .other.A", "import"),
    ],
)
def test_bad_grammars(tokenizer, grammar, words):
    with pytest.raises(cg.ConstraintError, match=words):
        cg.lark(grammar, tokenizer)


def test_it_pickles(tokenizer):
    constraint = pickle.loads(pickle.dumps(cg.lark(GRAMMARS["lazy"][0], tokenizer)))
    assert constraint.accepts('"a"') and not constraint.accepts('"a"b"')
