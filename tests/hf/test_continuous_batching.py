"""Continuous batching in transformers: constrained by our method, refused by `generate_kwargs`."""

import copy
import json
import pickle
from unittest.mock import Mock

import jsonschema
import pytest
import torch
import transformers

import constrained_gen as cg
from constrained_gen.hf import continuous_batching
from tests import toys

pytestmark = pytest.mark.skipif(
    not hasattr(transformers, "ContinuousBatchingConfig"), reason="needs transformers 5"
)

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "ids": {"type": "array", "items": {"enum": [1, 2]}}},
    "required": ["name", "ids"],
    "additionalProperties": False,
}
BUDGET = 30
PROMPTS = [[0, *range(5 + row, 8 + 4 * row)] for row in range(6)]


def batching(**options):
    page = (
        "page_size" if hasattr(transformers.ContinuousBatchingConfig, "page_size") else "block_size"
    )
    sizes = {page: 8, "num_blocks": 64, "max_batch_tokens": 16} | options
    return {"continuous_batching_config": transformers.ContinuousBatchingConfig(**sizes)}


def valid_rows(outputs, tokenizer):
    rows = []
    for output in outputs.values():
        ids = output.generated_tokens
        assert output.error is None and len(ids) <= BUDGET and ids[-1] == tokenizer.eos_token_id
        jsonschema.validate(json.loads(tokenizer.decode(ids[:-1])), SCHEMA)
        rows.append(ids)
    return rows


def one_by_one(model, constraint):
    prompts = (torch.tensor([prompt], device=model.device) for prompt in PROMPTS)
    return [
        model.generate(ids, **constraint.generate_kwargs(BUDGET))[0, ids.shape[1] :].tolist()
        for ids in prompts
    ]


@pytest.fixture
def preemptions(monkeypatch):
    from transformers.generation.continuous_batching import RequestState

    seen, restart = [], RequestState.create_equivalent_initial_request
    monkeypatch.setattr(
        RequestState,
        "create_equivalent_initial_request",
        lambda request: seen.append(len(request.generated_tokens)) or restart(request),
    )
    return seen


@pytest.mark.parametrize("blocks", [64, 10])
@pytest.mark.slow
def test_greedy_output_is_that_of_generate(model, tokenizer, preemptions, blocks):
    constraint = cg.json_schema(SCHEMA, tokenizer)
    options = batching(num_blocks=blocks, safety_margin=0.0)
    outputs = constraint.generate_batch(model, PROMPTS, BUDGET, **options)
    assert valid_rows(outputs, tokenizer) == one_by_one(model, constraint)
    assert any(preemptions) == (blocks == 10)


@pytest.mark.parametrize("options", [{}, {"per_request_processors": True, "return_logprobs": True}])
@pytest.mark.slow
def test_sampling_several_sequences_with_the_mask_before_top_k(model, tokenizer, options):
    sampling = {"do_sample": True, "top_k": 5, "temperature": 2.0, "num_return_sequences": 3}
    constraint = cg.json_schema(SCHEMA, tokenizer)
    outputs = constraint.generate_batch(
        model, PROMPTS, BUDGET, **sampling, **batching(seed=0, **options)
    )
    rows = valid_rows(outputs, tokenizer)
    assert len({*map(tuple, rows)}) == len(rows) >= len(PROMPTS)


@pytest.mark.slow
def test_the_model_is_left_as_it_was(tokenizer):
    model = toys.tiny_model(tokenizer).train()
    model.set_attn_implementation("eager")
    names, config = set(vars(model)), model.generation_config.to_dict()
    cg.regex("a", tokenizer).generate_batch(model, PROMPTS, 3, do_sample=True, **batching())
    assert (set(vars(model)), model.generation_config.to_dict()) == (names, config)
    assert model.config._attn_implementation == "eager"
    assert all(module.training for module in model.modules())
    free = model.generate_batch(PROMPTS[:1], max_new_tokens=3, **batching())
    assert len(free["req_0"].generated_tokens) == 3


@pytest.mark.slow
def test_an_error_on_its_thread_is_raised(model, tokenizer, monkeypatch):
    def fail(*arguments):
        raise cg.DeadEnd("no token")

    monkeypatch.setattr(continuous_batching, "fill_bitmasks", fail)
    with pytest.raises(cg.DeadEnd, match="no token"):
        cg.regex("a", tokenizer).generate_batch(model, PROMPTS, 3, **batching())


@pytest.mark.parametrize(
    "keyword", ["persistent_manager", "num_beams", "eos_token_id", "logits_processor", "topk"]
)
def test_keywords_that_would_be_dropped_are_refused(model, tokenizer, keyword):
    with pytest.raises(TypeError, match=keyword):
        cg.regex("a", tokenizer).generate_batch(model, PROMPTS, 3, **{keyword: 2})


@pytest.mark.parametrize(
    "handle",
    [
        lambda kwargs: kwargs,
        lambda kwargs: {"max_new_tokens": 9, **kwargs, "eos_token_id": 1},
        lambda kwargs: pickle.loads(pickle.dumps(kwargs)),
        copy.deepcopy,
    ],
)
@pytest.mark.filterwarnings("ignore:.*never applied")
def test_generate_kwargs_raises_where_it_would_be_dropped(model, tokenizer, handle):
    kwargs = handle(cg.regex("a", tokenizer).generate_kwargs(3))
    with pytest.raises(cg.ConstraintError, match=r"constraint\.generate_batch"):
        model.generate_batch(PROMPTS, **kwargs)
    with pytest.raises(TypeError, match=r"multiple values for .* 'continuous_batching_config'"):
        model.generate_batch(PROMPTS, **kwargs, **batching())
    with pytest.raises(cg.ConstraintError, match=r"constraint\.generate_batch"):
        model.generate(torch.tensor(PROMPTS[:1]), cache_implementation="paged", **kwargs)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*never applied")
def test_a_manager_fails_a_request_with_generate_kwargs(tokenizer):
    model, kwargs = toys.tiny_model(tokenizer), cg.regex("a", tokenizer).generate_kwargs(3)
    with model.continuous_batching_context_manager(**batching()) as manager:
        manager.add_request(PROMPTS[0], **kwargs)
        result = manager.get_result(timeout=60)
    assert "logits_processor" in result.error and not result.generated_tokens


@pytest.mark.slow
def test_generate_kwargs_warns_where_no_config_is_read(tokenizer):
    model, constraint = toys.tiny_model(tokenizer), cg.regex("a", tokenizer)
    model.generate_batch(PROMPTS, max_new_tokens=1, persistent_manager=True, **batching())
    with pytest.warns(RuntimeWarning, match=r"never applied.*constraint\.generate_batch"):
        model.generate_batch(PROMPTS, **constraint.generate_kwargs(3))


def check_async_batching_or_graphs(model, tokenizer, preemptions, **options):
    constraint = cg.json_schema(SCHEMA, tokenizer)
    tight = batching(num_blocks=10, safety_margin=0.0, **options)
    outputs = constraint.generate_batch(model, PROMPTS, BUDGET, **tight)
    assert valid_rows(outputs, tokenizer) == one_by_one(model, constraint)
    assert any(preemptions)
    sampling = {"do_sample": True, "top_k": 5, "num_return_sequences": 3}
    outputs = constraint.generate_batch(model, PROMPTS, BUDGET, **sampling, **batching(**options))
    assert len(valid_rows(outputs, tokenizer)) >= len(PROMPTS)


@pytest.mark.extended
def test_async_batching_on_simulated_streams(model, tokenizer, preemptions, monkeypatch):
    from transformers.generation.continuous_batching import input_outputs

    buffers = input_outputs.ContinuousBatchingAsyncIOs
    if not hasattr(buffers, "_supported_device_types") or torch.cuda.is_available():
        pytest.skip("it would use CUDA's streams")
    monkeypatch.setattr(buffers, "_supported_device_types", ("cpu",))
    monkeypatch.setattr(input_outputs, "create_device_stream", lambda device: Mock())
    monkeypatch.setattr(torch, "Event", Mock())
    check_async_batching_or_graphs(model, tokenizer, preemptions, use_async_batching=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("graphs", "is_async"), [(True, False), (False, True), (True, True)])
def test_cuda_graphs_and_async_batching(tokenizer, preemptions, graphs, is_async):
    options = {"use_cuda_graph": graphs, "use_async_batching": is_async}
    model = toys.tiny_model(tokenizer).cuda()
    check_async_batching_or_graphs(model, tokenizer, preemptions, **options)


@pytest.mark.gpu
@pytest.mark.parametrize(("step", "warms_up"), [("reset", False), ("__init__", True)])
def test_the_first_pass_waits_for_a_busy_gpu_to_fill_its_inputs(
    tokenizer, monkeypatch, step, warms_up
):
    from transformers.generation.continuous_batching import input_outputs

    buffers, were_filled = input_outputs.ContinuousBatchingAsyncIOs, []
    fill, send = getattr(buffers, step), buffers.get_model_kwargs

    def late_fill(io, *args, **kwargs):
        torch.cuda._sleep(10**9)  # cycles
        fill(io, *args, **kwargs)
        torch.cuda._sleep(10**9)  # since allocating may have waited for the first

    def watched_send(io, *args, **kwargs):
        were_filled.append(torch.cuda.default_stream().query())
        return send(io, *args, **kwargs)

    monkeypatch.setattr(buffers, step, late_fill)
    monkeypatch.setattr(buffers, "get_model_kwargs", watched_send)
    model, constraint = toys.tiny_model(tokenizer).cuda(), cg.json_schema(SCHEMA, tokenizer)
    options = batching(use_cuda_graph=warms_up, use_async_batching=True)
    outputs = constraint.generate_batch(model, PROMPTS, BUDGET, warmup=warms_up, **options)
    assert were_filled[0]
    assert valid_rows(outputs, tokenizer) == one_by_one(model, constraint)
