"""`explain` against the model's own logits, and its two renderings."""

import io
import re
import sys
from html.parser import HTMLParser

import pytest
import torch

import constrained_gen as cg
from tests import toys

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "ok": {"type": "boolean"}},
    "required": ["name", "ok"],
    "additionalProperties": False,
}
AWKWARD = '<b x="1">&amp;</b>\x1b[2J\r\x9b\u202e日\n'


def kinds(explanation):
    return [token.kind for token in explanation.tokens]


def along(tokenizer, *pieces):
    """A processor that makes these tokens the favourites, one after another."""
    ids = iter(tokenizer.convert_tokens_to_ids([*pieces, "</s>"]))
    return lambda _, scores: scores.index_fill(1, torch.tensor([next(ids)]), 1000.0)


@pytest.mark.parametrize(
    "mode",
    [{}, {"do_sample": True}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 3}, "draft"],
    ids=str,
)
def test_the_removed_mass_is_that_of_the_model(model, tokenizer, mode):
    if mode == "draft":
        mode = {"assistant_model": toys.tiny_model(tokenizer, seed=1)}
    constraint, prompt = cg.regex("[0-9]{8}", tokenizer), "1 2024 1999 2024 1"
    torch.manual_seed(0)
    found = constraint.explain(model, tokenizer, prompt, max_new_tokens=30, **mode)
    torch.manual_seed(0)
    expected = cg.generate(
        model, tokenizer, prompt, constraint, max_new_tokens=30, fast=False, **mode
    )
    assert found.result.token_ids == [token.id for token in found.tokens]
    assert (found.result.text, found.result.finish) == (expected.text, expected.finish)

    ids, text = tokenizer(prompt)["input_ids"], ""
    pieces = [tokenizer.decode([token]) for token in range(len(tokenizer))]
    for token in found.tokens:
        shares = model(torch.tensor([ids])).logits[0, -1].softmax(0)
        allowed = [t for t, piece in enumerate(pieces) if re.fullmatch("[0-9]{1,8}", text + piece)]
        assert token.removed == pytest.approx(1 - shares[allowed or [1]].sum().item(), abs=1e-5)
        best = int(shares.argmax())
        assert (token.favourite is None) == (best == token.id)
        assert token.favourite in (None, pieces[best]) or "�" in pieces[best]
        ids, text = [*ids, token.id], text + token.text
    assert text == found.result.text + "</s>"
    assert set(kinds(found)[:-1]) == {"free"} and kinds(found)[-1] == "forced"


@pytest.mark.parametrize("engine", ["llguidance", "outlines", "lm-format-enforcer"])
@pytest.mark.parametrize(
    ("options", "pieces", "expected"),
    [
        (["20z"], ["20", "z"], "forced forced forced"),
        (["20z"], ["2", "0", "z"], "forced forced forced forced"),
        (["20z", "2qz"], ["20", "z"], "free forced forced"),
        (["20z", "2qz"], ["2", "0", "z"], "forced free forced forced"),
        (["2", "20"], ["20"], "free forced"),
        (["2", "20"], ["2"], "forced free"),
    ],
)
def test_forced_means_no_other_text(model, tokenizer, engine, options, pieces, expected):
    constraint = cg.choice(options, tokenizer, engine=engine)
    found = constraint.explain(model, tokenizer, "a", logits_processor=[along(tokenizer, *pieces)])
    assert [token.text for token in found.tokens] == [*pieces, "</s>"]
    assert kinds(found) == expected.split()


def test_steered_is_what_only_the_budget_banned(model, tokenizer):
    constraint = cg.regex("z+q", tokenizer)
    options = {"max_new_tokens": 4, "logits_processor": [along(tokenizer, *"zzzz")]}
    found = constraint.explain(model, tokenizer, "a", **options)
    assert (found.result.text, found.result.finish) == ("zzq", "closed")
    assert kinds(found) == ["forced", "free", "steered", "forced"]
    assert [token.favourite for token in found.tokens] == [None, None, "z", "z"]
    assert [token.removed for token in found.tokens] == pytest.approx([0, 0, 1, 1])


@pytest.mark.parametrize(("spare", "finish"), [(0, "closed"), (2, "closed"), (60, "complete")])
def test_closed_outputs_have_a_steered_token(model, tokenizer, spare, finish):
    constraint = cg.json_schema(SCHEMA, tokenizer)
    budget = constraint.min_tokens + spare
    found = constraint.explain(model, tokenizer, "yes", max_new_tokens=budget)
    assert (found.result.finish, "steered" in kinds(found)) == (finish, finish == "closed")
    assert "forced" in kinds(found)


@pytest.mark.parametrize("family", toys.FAMILIES)
def test_every_family_of_tokenizer_under_a_wide_head(family):
    tokenizer = toys.FAMILIES[family]()
    model = toys.tiny_model(tokenizer, width=len(tokenizer) + 8)
    bias = cg.LogitsBias({len(tokenizer) + 3: 1000.0})
    found = cg.choice(["a b"], tokenizer).explain(model, tokenizer, "a", logits_processor=[bias])
    assert "".join(token.text for token in found.tokens) == "a b</s>"
    assert set(kinds(found)) == {"forced"}
    assert {token.favourite for token in found.tokens} == {f"<id {len(tokenizer) + 3}>"}


@pytest.mark.parametrize("family", ["byte_level", "byte_fallback"])
@pytest.mark.parametrize(("cap", "budget", "kind"), [(2, 30, "forced"), (None, 6, "steered")])
def test_special_tags_show_by_name(family, cap, budget, kind):
    tokenizer = toys.FAMILIES[family]()
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    constraint = cg.choice(["z"], tokenizer, thinking=cg.Thinking(max_tokens=cap))
    options = {
        "max_new_tokens": budget,
        "logits_processor": [along(tokenizer, "<think>", *"qqqzzz")],
    }
    found = constraint.explain(toys.tiny_model(tokenizer), tokenizer, "a", **options)
    assert [token.text for token in found.tokens] == ["<think>", "q", "q", "</think>", "z", "</s>"]
    assert kinds(found)[:4] == ["free", "free", "free", kind]


def test_a_tool_call(model, tokenizer):
    def switch(on: bool):
        """Turns the lamp on or off."""

    constraint = cg.tool_call([switch], tokenizer, format="hermes", tool_choice="required")
    found = constraint.explain(model, tokenizer, "a", max_new_tokens=120)
    assert [call.name for call in found.result.calls] == ["switch"]
    forced = "".join(token.text for token in found.tokens if token.kind == "forced")
    assert "switch" in forced and "true" not in forced and "false" not in forced


def test_a_row_that_others_have_emptied(model, tokenizer):
    options = {"logits_processor": [lambda _, scores: torch.full_like(scores, -torch.inf)]}
    found = cg.regex("[ab]", tokenizer).explain(model, tokenizer, "a", **options)
    assert [(token.kind, token.removed) for token in found.tokens] == [("free", 0), ("forced", 0)]


def test_an_output_that_is_cut_off_inside_a_character(model, tokenizer):
    options = {"stopping_criteria": [lambda ids, _: torch.tensor([True])]}
    found = cg.choice(["ж"], tokenizer).explain(model, tokenizer, "a", **options)
    assert found.result.finish == "truncated"
    assert [token.text for token in found.tokens] == ["\\xd0"]


@pytest.fixture(scope="module")
def awkward():
    tokenizer = toys.byte_level()
    tokenizer.add_tokens([AWKWARD, f"'{AWKWARD}"])
    model, bias = toys.tiny_model(tokenizer), {len(tokenizer) - 2: 500.0, len(tokenizer) - 1: 900.0}
    constraint = cg.choice([AWKWARD], tokenizer)
    found = constraint.explain(model, tokenizer, "a", logits_processor=[cg.LogitsBias(bias)])
    assert (found.tokens[0].text, found.tokens[0].favourite) == (AWKWARD, f"'{AWKWARD}")
    return found


def test_model_text_stays_text_in_html(awkward):
    tags, attributes, texts = set(), set(), []

    class Reader(HTMLParser):
        handle_data = texts.append

        def handle_starttag(self, tag, attrs):
            tags.add(tag)
            attributes.update(name for name, _ in attrs)

    Reader().feed(awkward._repr_html_())
    assert tags == {"div", "pre", "span", "p", "details", "summary", "table", "tr", "th", "td"}
    assert attributes == {"class", "style", "title"}
    assert texts[:2] == ['<b x="1">&amp;</b>\\x1b[2J\\r\\x9b\\u202e日\n', "</s>"]
    assert "100.0%" in texts


@pytest.mark.parametrize(
    ("terminal", "environment", "coloured"),
    [
        (True, {}, True),
        (True, {"NO_COLOR": ""}, True),
        (True, {"NO_COLOR": "1"}, False),
        (True, {"TERM": "dumb"}, False),
        (False, {}, False),
    ],
)
def test_only_our_colours_reach_a_terminal(awkward, monkeypatch, terminal, environment, coloured):
    for name, value in ({"NO_COLOR": "", "TERM": "xterm"} | environment).items():
        monkeypatch.setenv(name, value)
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stdout", screen)
    print(awkward)
    plain, codes = re.subn(r"\x1b\[\d+m", "", screen.getvalue())
    assert bool(codes) == coloured
    assert plain == awkward.to_text() + "\n"
    assert plain.count("\n") == len(awkward.tokens) + 2 and plain.replace("\n", "").isprintable()


def test_bad_input(model, tokenizer):
    constraint = cg.regex("a{9}", tokenizer)
    with pytest.raises(TypeError, match="one prompt"):
        constraint.explain(model, tokenizer, ["a", "b"])
    with pytest.raises(ValueError, match="one output"):
        constraint.explain(model, tokenizer, "a", do_sample=True, num_return_sequences=2)
    with pytest.raises(ValueError, match="fast=True"):
        constraint.explain(model, tokenizer, "a", fast=True)
    with pytest.raises(TypeError, match="can generate"):
        constraint.explain(tokenizer, model, "a")
    with pytest.raises(ValueError, match="max_tokenz"):
        constraint.explain(model, tokenizer, "a", max_tokenz=3)
    with pytest.raises(cg.BudgetTooSmall):
        constraint.explain(model, tokenizer, "a", max_new_tokens=1)
