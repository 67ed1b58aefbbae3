"""`generate_kwargs` reads new tokens ahead of the forward pass. On a CPU the copy is simulated."""

import pytest

from constrained_gen.integrations import call
from constrained_gen.integrations.herald import EarlyCopy
from tests import toys
from tests.compat import cases
from tests.compat.test_modes import arguments


def with_and_without(model, tokenizer, mode):
    prompts, options = arguments(mode, tokenizer)
    hooks = cases.build(cases.SCHEMA, tokenizer).generate_kwargs(40)
    early = cases.new_rows(model, tokenizer, prompts, **options, **hooks)
    del hooks["stopping_criteria"]
    return early, cases.new_rows(model, tokenizer, prompts, **options, **hooks)


@pytest.mark.parametrize("mode", ["greedy", "sampling", "static_cache", "beams", "prompt_lookup"])
def test_the_early_copy_is_used_where_it_is_of_the_same_tokens(model, tokenizer, monkeypatch, mode):
    waits = []

    def simulated(input_ids, first):
        return EarlyCopy(input_ids, first, input_ids[:, first:].clone(), lambda: waits.append(1))

    monkeypatch.setattr(call, "early_copy", simulated)
    early, plain = with_and_without(model, tokenizer, mode)
    assert early == plain
    assert mode in ("beams", "prompt_lookup") or len(waits) >= len(plain[0]) - 2


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["greedy", "sampling", "beams"])
def test_on_a_gpu(tokenizer, mode):
    early, plain = with_and_without(toys.tiny_model(tokenizer).cuda(), tokenizer, mode)
    assert early == plain
