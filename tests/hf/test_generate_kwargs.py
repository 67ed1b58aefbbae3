"""`generate_kwargs` inside somebody else's call of `generate`."""

import copy
import gc
import json
import pickle
import re
import warnings
from unittest.mock import Mock

import pytest
import torch
import transformers
from transformers import GenerationConfig, MaxLengthCriteria, StoppingCriteriaList

import constrained_gen as cg
from tests import toys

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
        lambda kwargs: kwargs | {"logits_processor": [copy.copy(*kwargs["logits_processor"])]},
        lambda kwargs: pickle.loads(pickle.dumps(kwargs)),
        copy.deepcopy,
    ],
)
def test_the_keywords_or_a_copy_constrain_without_a_warning(model, tokenizer, handle):
    gc.collect()
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        kwargs = handle(cg.regex(r"\d{12}", tokenizer).generate_kwargs(20))
        output = model.generate(PROMPT, **kwargs)
        del kwargs
        gc.collect()
    assert re.fullmatch(r"\d{12}</s>", tokenizer.decode(output[0, 3:]))
    assert [str(one.message) for one in seen] == []


def test_unused_keywords_warn_only_where_transformers_may_drop_them(tokenizer):
    constraint = cg.regex(r"\d{12}", tokenizer)
    gc.collect()
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        with pytest.raises(cg.BudgetTooSmall):
            constraint.generate_kwargs(1)
        gc.collect()
        assert not seen
        constraint.generate_kwargs(20)
    expected = [] if transformers.__version__.startswith("4.") else [RuntimeWarning]
    assert [one.category for one in seen] == expected


def test_criteria_go_beside_the_keywords(model, kwargs):
    assert type(kwargs) is dict and {type(name) for name in kwargs} == {str}
    assert model.generate(PROMPT, **kwargs, stopping_criteria=[MaxLengthCriteria(5)]).shape[1] == 5


@pytest.mark.filterwarnings("ignore:.*never applied")
def test_a_generation_config_that_took_them_can_still_be_printed(tokenizer):
    config = GenerationConfig()
    unused = config.update(**cg.regex("a", tokenizer).generate_kwargs(20))
    assert list(unused) == ["logits_processor"]
    assert json.loads(config.to_json_string())["max_new_tokens"] == 20
    del unused


@pytest.mark.skipif(hasattr(transformers, "ContinuousBatchingConfig"), reason="for transformers 4")
def test_continuous_batching_in_transformers_4_takes_no_processor(tokenizer, monkeypatch):
    from transformers.generation.continuous_batching import continuous_api

    model, kwargs = toys.tiny_model(tokenizer), cg.regex("a", tokenizer).generate_kwargs(3)
    with pytest.raises(TypeError, match="logits_processor"):
        model.init_continuous_batching().add_request([5, 6], **kwargs)
    monkeypatch.setattr(continuous_api.ContinuousBatchingManager, "start", lambda manager: None)
    monkeypatch.setattr(continuous_api.logger, "error", logged := Mock())
    assert model.generate_batch([[5, 6]], **kwargs) == {}  # it logs what its manager raises
    assert "logits_processor" in logged.call_args.args[0]
