"""`generate_kwargs` inside somebody else's call of `generate`."""

import copy
import pickle
import re

import pytest
import torch
from transformers import MaxLengthCriteria, StoppingCriteriaList

import constrained_gen as cg

PROMPT = torch.tensor([[0, 5, 6]])


@pytest.fixture
def kwargs(tokenizer):
    return cg.regex(r"\d{12}", tokenizer).generate_kwargs(20)


@pytest.mark.parametrize("criteria", [None, StoppingCriteriaList([MaxLengthCriteria(99)])])
def test_a_framework_passes_its_own_criteria(model, tokenizer, kwargs, criteria):
    merged = dict(inputs=PROMPT, use_cache=True, stopping_criteria=criteria, **kwargs)
    assert re.fullmatch(r"\d{12}</s>", tokenizer.decode(model.generate(**merged)[0, 3:]))


@pytest.mark.parametrize(
    "handle",
    [
        lambda kwargs: kwargs,
        lambda kwargs: kwargs.copy(),
        lambda kwargs: kwargs | {"do_sample": False},
        lambda kwargs: {"do_sample": False} | kwargs,
        lambda kwargs: pickle.loads(pickle.dumps(kwargs)),
        copy.deepcopy,
    ],
)
@pytest.mark.parametrize("way", ["append", "add", "get", "pop", "del"])
def test_criteria_can_be_added_to_its_list(model, kwargs, handle, way):
    kwargs, two_tokens, beside = handle(kwargs), MaxLengthCriteria(5), {}
    if way == "append":
        kwargs["stopping_criteria"].append(two_tokens)
    elif way == "add":
        kwargs["stopping_criteria"] += [two_tokens]
    elif way == "get":
        kwargs.get("stopping_criteria").append(two_tokens)
    elif way == "pop":
        beside["stopping_criteria"] = [*kwargs.pop("stopping_criteria"), two_tokens]
    else:
        del kwargs["stopping_criteria"]
        beside["stopping_criteria"] = [two_tokens]
    assert model.generate(PROMPT, **kwargs, **beside).shape[1] == 5


def test_other_keys_are_those_of_a_plain_dict(kwargs):
    assert list(kwargs) == ["logits_processor", "max_new_tokens", "eos_token_id"]
    assert kwargs.get("top_k", 3) == kwargs.pop("top_k", 3) == 3
    with pytest.raises(KeyError):
        kwargs["top_k"]
