import json
import pickle
import re

import jsonschema
import pytest
import torch

import constrained_gen as cg
from tests import toys
from tests.cases import PATTERN, SCHEMA
from tests.structural.cases import CHATML, Script, decode, tagged, walk
from tests.toys import allowed_after

KINDS = ["special", "added", "plain"]
kinds = pytest.mark.parametrize("kind", KINDS)
THINK = cg.Thinking("<think>", "</think>", 12)
LARK = 'start: "(" start ")" | /[a-c]+/'
ANSWERS = {
    "schema": lambda *a, **k: cg.json_schema(SCHEMA, *a, **k),
    "regex": lambda *a, **k: cg.regex(PATTERN, *a, **k),
    "spaced": lambda *a, **k: cg.regex(r" ?[a-z]* no", *a, **k),
    "choice": lambda *a, **k: cg.choice(["no", "<yes>"], *a, **k),
    "lark": lambda *a, **k: cg.lark(LARK, *a, **k),
}


def judge(answer, text):
    if answer == "schema":
        jsonschema.validate(json.loads(text), SCHEMA)
    elif answer == "lark":
        opened, closed = re.fullmatch(r"(\(*)[a-c]+(\)*)", text).groups()
        assert len(opened) == len(closed)
    else:
        assert re.fullmatch(
            {"regex": PATTERN, "spaced": " ?[a-z]* no", "choice": "no|<yes>"}[answer], text
        )


def run(tokenizer, constraint, prompt, script, **options):
    model = toys.tiny_model(tokenizer)
    processors = [Script(tokenizer, script)]
    return cg.generate(model, tokenizer, prompt, constraint, logits_processor=processors, **options)


@pytest.mark.parametrize("answer", ANSWERS)
@pytest.mark.parametrize("family", ["byte_level", "byte_fallback"])
@kinds
def test_a_hostile_model_ends_in_a_valid_answer_at_any_budget(kind, family, answer):
    tokenizer = tagged(kind, family)
    constraint = ANSWERS[answer](tokenizer, thinking=THINK)
    prompts = ["a<think>", "a", "a<think></think>", "a<think>\n\n</think>\n\n"]
    for seed in range(16):
        prompt, budget = prompts[seed % 4], constraint.min_tokens + [0, 1, 6, 30][seed // 4]
        ids = walk(constraint, tokenizer, prompt, budget, seed)
        assert tokenizer.pad_token_id not in ids
        text = decode(tokenizer, ids[:-1])
        if prompt.endswith("<think>") or text.startswith("<think>"):
            text = text.split("</think>", 1)[1]
        if not prompt.endswith("\n\n"):
            text = re.sub("^\n{0,2}" if answer == "spaced" else "^[ \n]{0,2}", "", text)
        judge(answer, text)
        assert constraint.parse(ids) == (json.loads(text) if answer == "schema" else text)


@kinds
@pytest.mark.parametrize("cap", [0, 1, 7])
def test_the_block_is_closed_at_the_cap(kind, cap):
    tokenizer = tagged(kind)
    constraint = cg.choice(["no"], tokenizer, thinking=cg.Thinking(max_tokens=cap))
    result = run(tokenizer, constraint, "a<think>", "z" * 40)
    assert (result.reasoning, result.value, result.finish) == ("z" * cap, "no", "complete")


@kinds
def test_the_block_is_closed_when_the_answer_would_no_longer_fit(kind):
    tokenizer = tagged(kind)
    constraint = cg.choice(["no"], tokenizer, thinking=cg.Thinking(max_tokens=None))
    budget = constraint.min_tokens + 9
    result = run(tokenizer, constraint, "a<think>", "z" * 40, max_new_tokens=budget)
    assert (result.reasoning, result.value, result.finish) == ("z" * 9, "no", "closed")


@kinds
@pytest.mark.parametrize(
    ("prompt", "script", "reasoning"),
    [
        ("a", "<think>\nhm é\n</think>\n\n12", "hm é"),
        ("a", "12", None),
        ("a<think>\n", "hm</think>12", "hm"),
        ("a<think>\n", "</think> 12", ""),
        ("a<think></think>", "\n\n12", None),
        ("a<think>\n\n</think>\n\n", "12", None),
        ("a<think>x</think>an earlier answer. b", "<think>hm</think>12", "hm"),
    ],
)
def test_what_the_model_wants_is_let_through(kind, prompt, script, reasoning):
    tokenizer = tagged(kind)
    constraint = cg.json_schema(int, tokenizer, thinking=cg.Thinking())
    result = run(tokenizer, constraint, prompt, script)
    assert decode(tokenizer, result.token_ids[:-1]) == script
    assert (result.reasoning, result.text, result.value) == (reasoning, "12", 12)
    assert constraint.parse(script) == 12 and constraint.accepts(script)


@kinds
def test_a_closed_block_in_the_prompt_switches_thinking_off(kind):
    tokenizer = tagged(kind)
    thinking, plain = (cg.json_schema(SCHEMA, tokenizer, thinking=one) for one in (THINK, None))
    prompt = tokenizer.encode("a<think>\n\n</think>\n\n", add_special_tokens=False)
    masks = [
        allowed_after(c.logits_processor(), [], len(tokenizer), prompt) for c in (thinking, plain)
    ]
    assert masks[0] == masks[1]


@pytest.mark.parametrize("template", [CHATML, CHATML.replace("<s>", "# ").replace("</s>", "")])
@kinds
def test_blocks_in_earlier_turns_do_not_count(kind, template):
    tokenizer = pickle.loads(pickle.dumps(tagged(kind)))
    tokenizer.chat_template = template
    chat = [
        {"role": "assistant", "content": "<think>x</think>"},
        {"role": "user", "content": "What does <think> mean?"},
    ]
    options = {"thinking": THINK, "max_new_tokens": 40}
    assert run(tokenizer, int, chat, "12", **options).token_ids == Script(tokenizer, "12").rows[0]
    lead = {"chat_template_kwargs": {"lead": "<think>\n"}}
    assert run(tokenizer, int, chat, "12</think>3", **options, **lead).reasoning == "12"


def test_a_token_may_straddle_the_end_only_into_a_good_answer():
    tokenizer = tagged("plain")
    prompt = tokenizer.encode("<think>", add_special_tokens=False)
    begun = tokenizer.encode("</thin", add_special_tokens=False)
    token = tokenizer.convert_tokens_to_ids

    def allowed(constraint, generated):
        return allowed_after(constraint.logits_processor(), generated, len(tokenizer), prompt)

    words = cg.choice(["no", "yes"], tokenizer, thinking=THINK)
    objects = cg.json_schema(SCHEMA, tokenizer, thinking=THINK)
    assert token("k>no") in allowed(words, begun) - allowed(objects, begun)
    begun.append(token("k"))
    assert token('>{"') in allowed(objects, begun) - allowed(words, begun)
    assert token(">x") in allowed(words, []) - allowed(words, begun)


@kinds
def test_padding_eos_and_the_tail_of_the_head_are_masked_while_thinking(kind):
    tokenizer = tagged(kind)
    constraint = cg.regex("a*", tokenizer, thinking=THINK)
    prompt = tokenizer.encode("<think>", add_special_tokens=False)
    allowed = allowed_after(constraint.logits_processor(), [70], len(tokenizer) + 70, prompt)
    assert len(allowed) > 400 and max(allowed) < len(tokenizer)
    assert not allowed & set(tokenizer.all_special_ids) - {
        tokenizer.convert_tokens_to_ids("</think>")
    }


@pytest.mark.parametrize(
    ("start", "end"), [("Hm:", "\n\n"), ("##", "##"), ("<think>\n", "\n</think>"), ("(.*", "aab$")]
)
def test_other_tags(start, end):
    tokenizer = tagged("special")
    constraint = cg.regex(r"\d\d", tokenizer, thinking=cg.Thinking(start, end, 9))
    for seed in range(12):
        ids = walk(constraint, tokenizer, start, constraint.min_tokens + seed, seed)
        assert re.fullmatch(r"[ \n]{0,2}\d\d", decode(tokenizer, ids[:-1]).split(end, 1)[1])
    assert run(tokenizer, constraint, "a", f"{start}xa{end}12").reasoning == "xa"


def test_a_tag_past_the_head_is_spelt_out():
    tokenizer = tagged("special")
    model = toys.tiny_model(tokenizer, width=tokenizer.convert_tokens_to_ids("</think>"))
    result = cg.generate(model, tokenizer, "<think>", bool, thinking=THINK, max_new_tokens=40)
    assert result.value in (True, False) and "</think>" in decode(tokenizer, result.token_ids)


def test_each_row_of_a_batch_has_its_own_mode():
    tokenizer = tagged("special")
    prompts, script = ["a long prompt<think>", "a<think></think>\n"], ["7</think>1", "7"]
    results = cg.generate(
        toys.tiny_model(tokenizer),
        tokenizer,
        prompts,
        int,
        thinking=THINK,
        logits_processor=[Script(tokenizer, *script)],
    )
    assert [(one.reasoning, one.value) for one in results] == [("7", 1), (None, 7)]


@pytest.mark.slow
def test_the_default_budget_leaves_room_after_the_cap():
    tokenizer = tagged("special")
    result = run(
        tokenizer, int, "<think>", "z" * 530 + "</think>12", thinking=cg.Thinking(max_tokens=600)
    )
    assert (len(result.reasoning), result.value, result.finish) == (530, 12, "complete")


def test_it_pickles_and_parses():
    tokenizer = tagged("special")
    constraint = pickle.loads(pickle.dumps(cg.json_schema(str, tokenizer, thinking=THINK)))
    assert constraint.parse('"</think>"') == "</think>"
    assert constraint.parse(torch.tensor(Script(tokenizer, '<think>a</think>"b"').rows)) == "b"
    with pytest.raises(cg.Incomplete):
        constraint.parse("<think>and so on")
    with pytest.raises(cg.ConstraintError, match="does not allow '12'"):
        constraint.parse("<think></think>12")


def test_bad_arguments():
    tokenizer = tagged("special")
    for arguments in [("", "x"), ("x", ""), ("x", "y", -1), ("x", "\ud800")]:
        with pytest.raises(ValueError, match="Thinking's"):
            cg.Thinking(*arguments)
    for arguments in [(1, "x"), ("x", "y", 1.5)]:
        with pytest.raises(TypeError, match="Thinking's"):
            cg.Thinking(*arguments)
    with pytest.raises(TypeError, match="takes True or a Thinking"):
        cg.regex("a", tokenizer, thinking="yes")
    with pytest.raises(cg.ConstraintError, match="is an EOS token"):
        cg.regex("a", tokenizer, thinking=cg.Thinking("<think>", "</s>"))
    with pytest.raises(cg.ConstraintError, match="cannot spell the tag"):
        cg.regex("a", toys.unigram(), thinking=THINK)
    constraint = cg.regex("a", tokenizer, thinking=THINK)
    with pytest.raises(cg.BudgetTooSmall, match="3 is enough"):
        constraint.logits_processor(2)
    with pytest.raises(cg.ConstraintError, match="cannot hold thinking"):
        constraint.response_format()
