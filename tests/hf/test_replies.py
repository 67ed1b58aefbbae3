"""Thinking and tool calls in every way of calling `generate`."""

import pytest
import torch

import constrained_gen as cg
from tests import cases, toys
from tests.hf.test_modes import MODES, arguments
from tests.structural.cases import TOOLS, calls_in, tagged

THINK = cg.Thinking(max_tokens=6)


def answer_in(text):
    return text.split("</think>", 1)[1].lstrip() if "</think>" in text[:80] else text


@pytest.mark.parametrize("kind", ["special", pytest.param("plain", marks=pytest.mark.extended)])
@pytest.mark.parametrize("mode", MODES)
def test_stock_generate(mode, kind):
    tokenizer = tagged(kind)
    model, (prompts, options) = toys.tiny_model(tokenizer), arguments(mode, tokenizer)
    prompts = [prompt + lead for prompt, lead in zip(prompts, ["<think>", "", ""], strict=False)]
    schema = cases.build(cases.SCHEMA, tokenizer, thinking=THINK)
    tools = cg.tool_call(TOOLS, tokenizer, format="hermes", tool_choice="required", thinking=THINK)
    for constraint in (schema, tools):
        hooks = constraint.generate_kwargs(constraint.min_tokens + 9)
        texts = cases.texts(model, tokenizer, prompts, **options, **hooks)
        assert "</think>" in texts[0] or "embeds" in mode
        for text in map(answer_in, texts):
            if constraint is schema:
                cases.judge(cases.SCHEMA, text)
            else:
                assert calls_in(text, "hermes")


@pytest.mark.parametrize("mode", [mode for mode in MODES if "embeds" not in mode])
def test_our_generate(mode):
    tokenizer = tagged("added")
    model, (prompts, options) = toys.tiny_model(tokenizer), arguments(mode, tokenizer)
    tools = cg.tool_call(TOOLS, tokenizer, format="llama3", tool_choice="required", thinking=THINK)
    prompts, budget = [f"{prompt}<think>" for prompt in prompts[:2]], tools.min_tokens + 12
    torch.manual_seed(0)
    for entry in cg.generate(model, tokenizer, prompts, tools, max_new_tokens=budget, **options):
        for result in entry if isinstance(entry, list) else [entry]:
            assert (result.finish == "closed") == (not result.calls) == bool(result.error)
            found = [(call.name, call.arguments) for call in result.calls or result.closed_calls]
            assert found == calls_in(result.text, "llama3") and result.reasoning is not None


@pytest.mark.parametrize("mode", ["greedy", "beams", "draft"])
def test_the_prefix_function_learns_of_tags_from_the_running_model(mode):
    tokenizer = tagged("special")
    model, (prompts, options) = toys.tiny_model(tokenizer), arguments(mode, tokenizer)
    function = cg.regex(cases.PATTERN, tokenizer, thinking=THINK).prefix_allowed_tokens_fn()
    options |= {"prefix_allowed_tokens_fn": function, "max_new_tokens": cases.AMPLE}
    for row in cases.new_rows(model, tokenizer, [f"{prompts[0]}<think>"], **options):
        assert tokenizer.convert_tokens_to_ids("</think>") in row
        cases.judge(cases.PATTERN, answer_in(cases.text_of(tokenizer, row)))
