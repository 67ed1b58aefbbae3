"""Every way of calling `generate`, with room to spare and on a tight budget."""

import pytest
import torch
import transformers
from transformers import TextIteratorStreamer

import constrained_gen as cg
from tests import cases, toys
from tests.cases import AMPLE, PATTERN, PROMPT, PROMPTS, SCHEMA, judge

SAMPLE = {"do_sample": True, "top_k": 0}
BEAMS = {"num_beams": 3, "num_return_sequences": 3}
ORDINARY_PAD = 70

MODES = {
    "greedy": {},
    "sampling": {"do_sample": True, "temperature": 1.3, "top_k": 20, "top_p": 0.9},
    "return_sequences": {**SAMPLE, "num_return_sequences": 3},
    "beams": BEAMS,
    "beam_sampling": {**BEAMS, **SAMPLE, "renormalize_logits": True},
    "static_cache": {"cache_implementation": "static"},
    "inputs_embeds": {"embeds": True},
    "inputs_embeds_beams": {"embeds": True, **BEAMS},
    "ordinary_pad": {**SAMPLE, "pad_token_id": ORDINARY_PAD},
    "ordinary_pad_beams": {**BEAMS, "pad_token_id": ORDINARY_PAD},
    # transformers takes one prompt at a time in these.
    "draft": {"draft": True},
    "draft_sampling": {"draft": True, **SAMPLE},
    "prompt_lookup": {"prompt_lookup_num_tokens": 4},
    "prompt_lookup_sampling": {"prompt_lookup_num_tokens": 4, **SAMPLE},
}
sources = pytest.mark.parametrize("source", [SCHEMA, PATTERN], ids=["schema", "regex"])
budgets = pytest.mark.parametrize("spare", [None, 3], ids=["ample", "tight"])


def arguments(mode, tokenizer):
    options = dict(MODES[mode])
    draft = options.pop("draft", None)
    if draft:
        options["assistant_model"] = toys.tiny_model(tokenizer, seed=1)
        options["assistant_model"].generation_config.assistant_confidence_threshold = 0
        options["assistant_model"].generation_config.num_assistant_tokens = 3
    return [PROMPT] if draft or "prompt_lookup_num_tokens" in options else PROMPTS, options


def hooks(constraint, spare):
    if spare is None:
        return {"logits_processor": [constraint.logits_processor()], "max_new_tokens": AMPLE}
    return constraint.generate_kwargs(constraint.min_tokens + spare)


@budgets
@sources
@pytest.mark.parametrize("mode", MODES)
def test_stock_generate(model, tokenizer, mode, source, spare):
    prompts, options = arguments(mode, tokenizer)
    constraint = cases.build(source, tokenizer)
    found = cases.texts(model, tokenizer, prompts, **options, **hooks(constraint, spare))
    assert len(found) == len(prompts) * options.get("num_return_sequences", 1)
    for text in found:
        judge(source, text)


@pytest.mark.parametrize("engine", ["llguidance", "outlines", "lm-format-enforcer"])
@pytest.mark.parametrize("mode", [mode for mode in MODES if "embeds" not in mode])
def test_our_generate_on_each_engine(model, tokenizer, mode, engine):
    prompts, options = arguments(mode, tokenizer)
    constraint = cg.json_schema(SCHEMA, tokenizer, engine=engine)
    budget = constraint.min_tokens + 4
    torch.manual_seed(0)
    for entry in cg.generate(
        model, tokenizer, prompts, constraint, max_new_tokens=budget, **options
    ):
        for result in entry if isinstance(entry, list) else [entry]:
            judge(SCHEMA, result.text)
            assert result.error is None and len(result.token_ids) <= budget


@pytest.mark.parametrize("mode", MODES)
def test_prefix_function(model, tokenizer, mode):
    prompts, options = arguments(mode, tokenizer)
    function = cg.regex(PATTERN, tokenizer).prefix_allowed_tokens_fn()
    options |= {"prefix_allowed_tokens_fn": function, "max_new_tokens": AMPLE}
    for text in cases.texts(model, tokenizer, prompts, **options):
        judge(PATTERN, text)


@budgets
@pytest.mark.parametrize("mode", ["draft", "prompt_lookup", "static_cache"])
def test_shortcuts_do_not_change_the_greedy_output(model, tokenizer, mode, spare):
    prompts, options = arguments(mode, tokenizer)
    constraint = cases.build(SCHEMA, tokenizer)
    plain = cases.texts(model, tokenizer, prompts, **hooks(constraint, spare))
    assert cases.texts(model, tokenizer, prompts, **options, **hooks(constraint, spare)) == plain


def test_padded_rows_end_at_different_times_and_as_they_would_alone(model, tokenizer):
    assert tokenizer.decode([ORDINARY_PAD]).isalpha()
    options = {**hooks(cases.build(SCHEMA, tokenizer), None), "pad_token_id": ORDINARY_PAD}
    rows = cases.new_rows(model, tokenizer, PROMPTS, **options)
    assert len({row.index(tokenizer.eos_token_id) for row in rows}) > 1
    for prompt, row in zip(PROMPTS, rows, strict=True):
        assert [cases.text_of(tokenizer, row)] == cases.texts(model, tokenizer, [prompt], **options)


@budgets
def test_streamer(model, tokenizer, spare):
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    options = hooks(cg.regex(PATTERN, tokenizer), spare)
    cases.new_rows(model, tokenizer, [PROMPT], streamer=streamer, **options)
    judge(PATTERN, "".join(streamer))


def test_streamer_through_our_generate(model, tokenizer):
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    result = cg.generate(model, tokenizer, PROMPT, cg.regex(PATTERN, tokenizer), streamer=streamer)
    assert "".join(streamer) == result.text
    judge(PATTERN, result.text)


@budgets
@pytest.mark.parametrize("mode", ["greedy", "return_sequences", "beams", "beam_sampling"])
def test_a_constraint_per_prompt_or_none(model, tokenizer, mode, spare):
    per_prompt = [SCHEMA, None, PATTERN]
    constraints = [source and cases.build(source, tokenizer) for source in per_prompt]
    budget = None if spare is None else max(c.min_tokens for c in constraints if c) + spare
    options = {**MODES[mode], "max_new_tokens": budget or 70}
    processor = cg.logits_processor(constraints, budget)
    rows = cases.new_rows(model, tokenizer, PROMPTS, logits_processor=[processor], **options)
    copies = len(rows) // 3
    for index, row in enumerate(rows):
        if source := per_prompt[index // copies]:
            judge(source, cases.text_of(tokenizer, row))
    if not options.get("do_sample"):
        free = cases.new_rows(model, tokenizer, PROMPTS, **options)
        assert rows[copies][:10] == free[copies][:10]


@pytest.mark.parametrize("sample", [False, True])
@pytest.mark.parametrize("options", [["a"], ["a", "b"], ["", "yes"]], ids=str)
def test_more_beams_than_outputs(model, tokenizer, options, sample):
    constraint = cg.choice(options, tokenizer)
    for spare in (0, 3):
        results = cg.generate(
            model,
            tokenizer,
            PROMPT,
            constraint,
            num_beams=5,
            num_return_sequences=5,
            do_sample=sample,
            pad_token_id=ORDINARY_PAD,
            max_new_tokens=constraint.min_tokens + spare,
        )
        assert len(results) == 5 and {result.value for result in results} <= set(options)


@budgets
@pytest.mark.parametrize("mode", ["greedy", "sampling", "beams", "beam_sampling", "draft"])
@pytest.mark.parametrize("ban", ["min_new_tokens", "no_repeat_ngram_size", "bad_words_ids"])
def test_the_constraint_wins_when_every_legal_token_is_banned(model, tokenizer, ban, mode, spare):
    if (ban, mode) == ("min_new_tokens", "draft") and transformers.__version__.startswith("4."):
        pytest.skip("transformers 4 refuses the two together")
    prompts, options = arguments(mode, tokenizer)
    constraint = cg.regex("z{6}[0-9]", tokenizer)
    z = tokenizer.convert_tokens_to_ids("z")
    options[ban] = {"min_new_tokens": 10, "no_repeat_ngram_size": 1, "bad_words_ids": [[z]]}[ban]
    for text in cases.texts(model, tokenizer, prompts, **options, **hooks(constraint, spare)):
        judge("z{6}[0-9]", text)


def test_our_generate_per_prompt_under_bans(model, tokenizer):
    results = cg.generate(
        model,
        tokenizer,
        PROMPTS,
        [cg.regex("z{6}", tokenizer), None, SCHEMA],
        **BEAMS,
        max_new_tokens=30,
        min_new_tokens=20,
        no_repeat_ngram_size=2,
        bad_words_ids=[tokenizer.encode("z")],
        forced_eos_token_id=tokenizer.eos_token_id,
    )
    for first, free, last in zip(*results, strict=True):
        judge("z{6}", first.text)
        judge(SCHEMA, last.text)
        assert len(free.token_ids) > 20


def test_stock_beam_search_marks_the_filler_that_it_returns(model, tokenizer):
    output = model.generate(
        torch.tensor([[5]]),
        **cg.choice(["a", "b"], tokenizer).generate_kwargs(4),
        **{**SAMPLE, "num_beams": 5, "num_return_sequences": 5},
        return_dict_in_generate=True,
        output_scores=True,
    )
    real = output.sequences[output.sequences_scores > -1e6, 1:].tolist()
    assert sorted(cases.text_of(tokenizer, row) for row in real) == ["a", "b"]


@pytest.mark.parametrize("mode", ["greedy", "sampling", "beams"])
def test_forced_eos(model, tokenizer, mode):
    constraint = cg.regex("z{6}", tokenizer)
    options = {**MODES[mode], "forced_eos_token_id": tokenizer.eos_token_id}
    for text in cases.texts(model, tokenizer, PROMPTS, **options, **hooks(constraint, 0)):
        judge("z{6}", text)
    # Without a budget the output is cut off, but an EOS never makes it look complete.
    options |= {**hooks(constraint, None), "max_new_tokens": 4}
    assert set(tokenizer.batch_decode(cases.new_rows(model, tokenizer, PROMPTS, **options))) == {
        "zzzz"
    }


@budgets
@pytest.mark.parametrize("mode", ["greedy", "beams", "draft", "prompt_lookup"])
def test_output_logits_stay_unmasked(model, tokenizer, mode, spare):
    _, options = arguments(mode, tokenizer)
    output = model.generate(
        **cases.left_padded(tokenizer, [PROMPT], 0),
        **options,
        **hooks(cg.regex(PATTERN, tokenizer), spare),
        return_dict_in_generate=True,
        output_logits=True,
        output_scores=True,
    )
    assert all(step.isfinite().all() for step in output.logits)
    assert all(step.isneginf().any() for step in output.scores)
