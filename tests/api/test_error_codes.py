"""Each `Result.error_code` that docs/runtime.md lists, on each path. The other row goes on."""

import re
from typing import Annotated, get_args

import pydantic
import pytest
import torch
from llguidance import LLParserLimits

import constrained_gen as cg
from constrained_gen.errors import ErrorCode
from constrained_gen.grammar.backends.llguidance import backend as llguidance
from tests import toys
from tests.chat.templates import CALLING, templated
from tests.test_docs import ROOT

BOTH_PATHS = pytest.mark.parametrize("path", ["fast", "stock"])


def refuse(value):
    raise ValueError("never")


REFUSED = Annotated[bool, pydantic.AfterValidator(refuse)]


def failure(path, model, tokenizer, prompt, constraint, **options):
    """The result for `prompt`, in a call whose other row is fine."""
    options = {"fast": path == "fast", "max_new_tokens": 12} | options
    fine = cg.choice(["a"], tokenizer)
    bad, good = cg.generate(model, tokenizer, [prompt, "a"], [constraint, fine], **options)
    assert (good.value, good.error, good.error_code) == ("a", None, None)
    assert (bad.path, bad.value) == (path, None) and bad.error
    return bad


def test_the_docs_list_every_code():
    listed = re.findall(r'(?m)^\| `"(\w+)"` \|', (ROOT / "docs/runtime.md").read_text())
    assert set(listed) == set(get_args(ErrorCode)) - {"cancelled"}


@BOTH_PATHS
def test_context_length(path, model, tokenizer):
    prompt = "Q" * model.config.max_position_embeddings
    assert failure(path, model, tokenizer, prompt, bool).error_code == "context_length"


@BOTH_PATHS
def test_bad_prompt(path):
    tokenizer = toys.byte_level()
    model = toys.tiny_model(tokenizer)
    tokenizer.add_tokens(["<new>"])
    assert failure(path, model, tokenizer, "<new>", None).error_code == "bad_prompt"


@BOTH_PATHS
def test_bad_source(path, model, tokenizer):
    number = Annotated[cg.Quote, pydantic.Field(pattern="^[0-9]+$")]
    assert failure(path, model, tokenizer, "no digits", number).error_code == "bad_source"


def test_out_of_memory_in_the_runtimes_cache(model, tokenizer):
    bad = failure("fast", model, tokenizer, "Q" * 500, bool, max_memory=40_000)
    assert bad.error_code == "out_of_memory"


def test_out_of_memory_in_stock_generate(tokenizer):
    def limited(module, inputs):
        if inputs[0].shape[1] > 100:
            raise torch.cuda.OutOfMemoryError

    model = toys.tiny_model(tokenizer)
    model.get_input_embeddings().register_forward_pre_hook(limited)
    assert failure("stock", model, tokenizer, "Q" * 500, bool).error_code == "out_of_memory"


@BOTH_PATHS
def test_decoding_when_the_grammar_engine_fails(path, model, tokenizer, monkeypatch):
    monkeypatch.setattr(llguidance, "_LIMITS", LLParserLimits(max_items_in_row=30))
    nested = cg.lark('%llguidance {}\nstart: rest\nrest: "Q" rest | "Q"', tokenizer)
    options = {"logit_bias": {tokenizer.convert_tokens_to_ids("Q"): 100}, "max_new_tokens": 99}
    bad = failure(path, model, tokenizer, "a", nested, **options)
    assert bad.error_code == "decoding" and bad.text.startswith("QQ")


def test_decoding_when_logits_are_not_numbers(tokenizer):
    model = toys.tiny_model(tokenizer)
    model.get_input_embeddings().weight.data[tokenizer.encode("Q")] = torch.nan
    assert failure("fast", model, tokenizer, "aQa", int, do_sample=True).error_code == "decoding"


@BOTH_PATHS
def test_incomplete(path, model, tokenizer):
    options = {"logit_bias": {tokenizer.convert_tokens_to_ids("Q"): 100}}
    bad = failure(path, model, tokenizer, "a", None, **options)
    assert (bad.error_code, bad.cut_by) == ("incomplete", "budget")


@BOTH_PATHS
def test_invalid(path, model, tokenizer):
    assert failure(path, model, tokenizer, "a", REFUSED).error_code == "invalid"


def test_invalid_in_the_ranking_of_labels(model, tokenizer):
    result = cg.extract(model, tokenizer, "a", REFUSED)
    assert (result.error_code, result.value) == ("invalid", None)


@BOTH_PATHS
def test_closed_call(path):
    def note(text: str): ...

    tokenizer = templated(CALLING["hermes"])
    call = cg.tool_call([note], tokenizer, tool_choice="required")
    options = {"max_new_tokens": call.min_tokens + 3}
    options["logit_bias"] = {tokenizer.convert_tokens_to_ids("Q"): 100}
    bad = failure(path, toys.tiny_model(tokenizer), tokenizer, "a", call, **options)
    assert bad.error_code == "closed_call" and bad.closed_calls
