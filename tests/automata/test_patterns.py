import pytest

import constrained_gen as cg
from constrained_gen.automata.context_free.first_match import first_match
from constrained_gen.automata.regular.patterns import PatternError, parse
from constrained_gen.automata.regular.shortest import shortest


@pytest.mark.parametrize("closer", [")?", ")+", "|b)"])
def test_deep_groups_are_refused_before_they_overflow_the_stack(closer):
    assert shortest(parse("(a" * 160 + closer * 160)) is not None
    with pytest.raises(PatternError, match="nested too deeply"):
        parse("(a" * 162 + closer * 162)


@pytest.mark.parametrize("closer", [")?", ")+", "|b)"])
def test_deep_groups_under_a_deep_stack_get_a_clear_error(tokenizer, closer):
    def under(frames):
        return under(frames - 1) if frames else cg.regex("(c" * 160 + closer * 160, tokenizer)

    with pytest.raises(cg.ConstraintError, match="nested too deeply"):
        under(200)


def test_a_group_alone_is_no_level_of_nesting():
    assert parse("(" * 400 + "^a" + ")" * 400) is parse("a")


def test_a_terminal_of_lark_has_no_limit_on_nesting():
    assert first_match("(a" * 250 + ")?" * 250).matches(b"aaa")


@pytest.mark.parametrize("pattern", [r"(a)(\1$){0}", r"a((?<=a)b){0}", r"a(\b){0}"])
def test_nothing_is_refused_in_a_repeat_that_never_runs(pattern):
    assert parse(pattern) is parse("a")


@pytest.mark.parametrize(
    ("regex", "matches"), [(r"\d", True), (r"\D", False), (r"[^\d]", False), (r"(?a)\d", False)]
)
def test_a_terminal_of_lark_has_the_digits_of_all_scripts(regex, matches):
    assert first_match(regex).matches("٣".encode()) == matches
