import pytest

from constrained_gen.automata.context_free.first_match import first_match
from constrained_gen.automata.regular.patterns import PatternError, parse
from constrained_gen.automata.regular.shortest import shortest


@pytest.mark.parametrize("closer", [")?", ")+", "|b)"])
def test_deep_groups_are_refused_before_they_overflow_the_stack(closer):
    assert shortest(parse("(a" * 100 + closer * 100)) is not None
    with pytest.raises(PatternError, match="nested too deeply"):
        parse("(a" * 200 + closer * 200)


@pytest.mark.parametrize(
    ("regex", "matches"), [(r"\d", True), (r"\D", False), (r"[^\d]", False), (r"(?a)\d", False)]
)
def test_a_terminal_of_lark_has_the_digits_of_all_scripts(regex, matches):
    assert first_match(regex).matches("٣".encode()) == matches
