"""`with constraint.attach(model)`: which calls it reaches, and what it leaves alone."""

import asyncio
import copy
import gc
import json
import pickle
import re
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
import torch
import transformers
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

import constrained_gen as cg
from tests import toys

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "ids": {"type": "array", "items": {"enum": [1, 2]}}},
    "required": ["name", "ids"],
    "additionalProperties": False,
}
PROMPT = torch.tensor([[0, 40, 41, 42], [0, 50, 51, 52]])
ENDLESS = "[a-z]{1,500}!"  # which the tiny model does not end by itself


@pytest.fixture
def model(tokenizer):
    return toys.tiny_model(tokenizer)


@pytest.fixture(scope="module")
def schema(tokenizer):
    return cg.json_schema(SCHEMA, tokenizer)


def texts(output, tokenizer, start=PROMPT.shape[1], eos=None):
    """Fails for a row that has no EOS."""
    eos = tokenizer.eos_token_id if eos is None else eos
    return [tokenizer.decode(row[: row.index(eos)]) for row in output[:, start:].tolist()]


def check(output, tokenizer, budget, start=PROMPT.shape[1], eos=None):
    assert output.shape[1] - start <= budget
    for text in texts(output, tokenizer, start, eos):
        jsonschema.validate(json.loads(text), SCHEMA)


def answer(model, tokenizer):
    return texts(model.generate(PROMPT[:1], max_new_tokens=6), tokenizer)[0]


def free(model):
    return model.generate(PROMPT, max_new_tokens=8).tolist()


def with_own_config(model, **settings):
    model.generation_config.update(**settings)
    return model.generate(PROMPT)


@pytest.mark.parametrize(
    ("call", "budget"),
    [
        (lambda model: model.generate(PROMPT, max_new_tokens=9), 9),
        (lambda model: model.generate(input_ids=PROMPT, max_length=13), 9),
        (lambda model: model.generate(PROMPT, GenerationConfig(max_new_tokens=9)), 9),
        (
            lambda model: model.generate(PROMPT, generation_config=GenerationConfig(max_length=13)),
            9,
        ),
        (
            lambda model: model.generate(PROMPT, GenerationConfig(max_length=50), max_new_tokens=9),
            9,
        ),
        (lambda model: with_own_config(model, max_new_tokens=9), 9),
        (lambda model: with_own_config(model, max_length=13), 9),
        (lambda model: model.generate(PROMPT), 20),
    ],
)
@pytest.mark.filterwarnings("ignore:Using the model-agnostic default")
def test_each_call_is_closed_at_its_own_budget(model, tokenizer, call, budget):
    constraint = cg.regex(ENDLESS, tokenizer)
    expected = model.generate(PROMPT, **constraint.generate_kwargs(budget))
    with constraint.attach(model):
        model.generate(PROMPT, max_new_tokens=4)
        output = call(model)
    assert output.shape[1] == PROMPT.shape[1] + budget
    assert output.tolist() == expected.tolist()
    assert all(re.fullmatch(ENDLESS, text) for text in texts(output, tokenizer))


def test_a_budget_that_is_too_small_raises(model, schema):
    with schema.attach(model), pytest.raises(cg.BudgetTooSmall, match="is enough"):
        model.generate(PROMPT, max_new_tokens=3)


@pytest.mark.parametrize(
    "mode",
    [
        {"do_sample": True, "top_k": 3, "num_return_sequences": 3},
        {"num_beams": 3, "num_return_sequences": 2},
        {"cache_implementation": "static"},
        {"min_new_tokens": 30, "no_repeat_ngram_size": 1},
    ],
)
def test_decoding_modes(model, tokenizer, schema, mode):
    with schema.attach(model):
        check(model.generate(PROMPT, max_new_tokens=30, **mode), tokenizer, 30)


@pytest.mark.parametrize("length", [{"max_new_tokens": 30}, {"max_length": 34}])
def test_inputs_embeds(model, tokenizer, schema, length):
    with schema.attach(model):
        output = model.generate(inputs_embeds=model.get_input_embeddings()(PROMPT), **length)
    check(output, tokenizer, 30, start=0)


@pytest.mark.parametrize("length", [{"max_new_tokens": 30}, {"max_length": 31, "num_beams": 2}])
def test_an_encoder_decoder(tokenizer, schema, length):
    ids = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": 0, "decoder_start_token_id": 0}
    sizes = {"d_model": 16, "d_ff": 16, "d_kv": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=len(tokenizer), **sizes, **ids)
    model = transformers.T5ForConditionalGeneration(config).eval()
    with schema.attach(model):
        check(model.generate(PROMPT, **length), tokenizer, 30, start=1)


def test_the_calls_own_eos_ends_the_output(model, tokenizer, schema):
    other = tokenizer.convert_tokens_to_ids("~")
    with schema.attach(model):
        output = model.generate(PROMPT, max_new_tokens=30, eos_token_id=other)
    check(output, tokenizer, 30, eos=other)
    assert tokenizer.eos_token_id not in output[:, PROMPT.shape[1] :]


@pytest.mark.parametrize("beams", [1, 2])
def test_a_call_without_eos_ids_stops_at_the_constraints(tokenizer, model, beams):
    model.generation_config.eos_token_id = model.config.eos_token_id = None
    with cg.regex("a", tokenizer).attach(model):
        output = model.generate(PROMPT, max_new_tokens=30, num_beams=beams)
    assert texts(output, tokenizer) == ["a", "a"] and output.shape[1] == PROMPT.shape[1] + 2
    assert model.generation_config.eos_token_id is None


def test_the_constraints_eos_is_allowed_beside_the_models(model, tokenizer):
    turn_end = tokenizer.convert_tokens_to_ids("~")
    with cg.regex("a+", tokenizer, eos_token_id=turn_end).attach(model):
        output = model.generate(PROMPT[:1], max_new_tokens=30, sequence_bias=[[[turn_end], 99.0]])
    assert texts(output, tokenizer) == ["a~"]


def test_the_calls_own_processors_criteria_and_stop_strings_are_kept(model, tokenizer):
    def prefer_b(input_ids, scores):
        return scores.index_fill(1, torch.tensor(tokenizer.convert_tokens_to_ids(["b"])), 99.0)

    def stop(input_ids, scores, **kwargs):
        return torch.full((len(input_ids),), input_ids.shape[1] == PROMPT.shape[1] + 3)

    processors, criteria = LogitsProcessorList([prefer_b]), StoppingCriteriaList([stop])
    with cg.regex("a[a-z]+!", tokenizer).attach(model):
        outputs = [
            model.generate(PROMPT[:1], None, processors, max_new_tokens=6),
            model.generate(PROMPT[:1], None, processors, criteria, max_new_tokens=6),
            model.generate(
                PROMPT[:1], None, processors, max_length=30, stop_strings="bb", tokenizer=tokenizer
            ),
        ]
    found = [tokenizer.decode(one[0, PROMPT.shape[1] :]) for one in outputs]
    assert re.fullmatch(f"a[a-z]?bbb!{re.escape(tokenizer.eos_token)}", found[0])
    assert found[1] == found[2] == found[0].partition("b!")[0]
    assert (processors, criteria) == ([prefer_b], [stop])


def test_quotes_need_a_source(model, tokenizer):
    with pytest.raises(cg.ConstraintError, match="no source"):
        cg.json_schema(cg.Quote, tokenizer).attach(model)
    source = "Ann met Bo in Oslo."
    with cg.json_schema(cg.Quote, tokenizer, source=source).attach(model):
        output = model.generate(PROMPT, max_new_tokens=12)
    assert all(json.loads(text) in source for text in texts(output, tokenizer))


def test_drafts(model, tokenizer, schema):
    draft = toys.tiny_model(tokenizer, seed=1)
    drafts_own, names = free(draft), set(vars(draft))
    with schema.attach(model):
        expected = model.generate(PROMPT[:1], max_new_tokens=30)
        check(expected, tokenizer, 30)
        for mode in ({"assistant_model": draft}, {"assistant_model": model}):
            assert model.generate(PROMPT[:1], max_new_tokens=30, **mode).equal(expected)
        lookup = model.generate(PROMPT[:1], max_new_tokens=30, prompt_lookup_num_tokens=3)
        assert lookup.equal(expected)
        assert free(draft) == drafts_own and set(vars(draft)) == names
        helped = draft.generate(PROMPT[:1], max_new_tokens=8, assistant_model=model)
        assert helped.tolist() == drafts_own[:1]


@pytest.mark.parametrize("fails", [False, True])
def test_it_leaves_no_trace(tokenizer, schema, fails):
    model = toys.tiny_model(tokenizer)
    before, state, config = free(model), dict(vars(model)), model.generation_config.to_dict()
    with pytest.raises(KeyError) if fails else warnings.catch_warnings(), schema.attach(model):
        check(model.generate(PROMPT, max_new_tokens=30), tokenizer, 30)
        taken_inside = model.generate
        if fails:
            raise KeyError
    assert vars(model) == state and model.generation_config.to_dict() == config
    assert free(model) == taken_inside(PROMPT, max_new_tokens=8).tolist() == before
    alive = weakref.ref(model)
    del model, state, taken_inside
    gc.collect()
    assert alive() is None


def test_a_method_that_was_taken_before_is_constrained(model, tokenizer, schema):
    generate = model.generate
    with schema.attach(model):
        check(generate(PROMPT, max_new_tokens=30), tokenizer, 30)


def saved_and_loaded(model, folder):
    model.save_pretrained(folder)
    return type(model).from_pretrained(folder)


@pytest.mark.parametrize(
    "duplicate",
    [
        lambda model, folder: copy.deepcopy(model),
        lambda model, folder: copy.copy(model),
        lambda model, folder: pickle.loads(pickle.dumps(model)),
        saved_and_loaded,
    ],
)
def test_a_copy_is_free_and_has_nothing_of_ours(model, schema, duplicate, tmp_path):
    before, names = free(model), set(vars(duplicate(model, tmp_path)))
    with schema.attach(model):
        other = duplicate(model, tmp_path)
        assert free(other) == before and set(vars(other)) == names
        assert b"constrained_gen" not in pickle.dumps(model)


def test_the_innermost_block_applies(model, tokenizer):
    a, b = (cg.regex(letter, tokenizer).attach(model) for letter in "ab")
    state = dict(vars(model))
    with a, ThreadPoolExecutor(1) as pool:
        with b:
            with a:
                assert answer(model, tokenizer) == "a"
            assert answer(model, tokenizer) == "b"
        assert answer(model, tokenizer) == "a"
        with b:
            assert pool.submit(answer, model, tokenizer).result() == "b"
    with b:
        assert answer(model, tokenizer) == "b"
    assert vars(model) == state


def test_threads_keep_their_own_constraints(model, tokenizer):
    state, together = dict(vars(model)), threading.Barrier(3, timeout=60)

    def run(letter):
        with cg.regex(letter, tokenizer).attach(model):
            together.wait()
            found = answer(model, tokenizer)
            together.wait()
            return found

    with ThreadPoolExecutor(2) as pool:
        found = pool.map(run, "ab")
        together.wait()
        with pytest.raises(cg.ConstraintError, match="Several threads"):
            answer(model, tokenizer)
        together.wait()
        assert list(found) == ["a", "b"]
    assert vars(model) == state


def test_tasks_keep_their_own_constraints(model, tokenizer):
    async def run(letter):
        with cg.regex(letter, tokenizer).attach(model):
            await asyncio.sleep(0)
            return await asyncio.to_thread(answer, model, tokenizer)

    async def both():
        return await asyncio.gather(run("a"), run("b"))

    assert asyncio.run(both()) == ["a", "b"]


def test_a_streamers_thread(model, tokenizer, schema):
    streamer = transformers.TextIteratorStreamer(
        tokenizer, skip_prompt=True, skip_special_tokens=True, timeout=60
    )
    with schema.attach(model), ThreadPoolExecutor(1) as pool:
        pool.submit(model.generate, PROMPT[:1], max_new_tokens=30, streamer=streamer)
        jsonschema.validate(json.loads("".join(streamer)), SCHEMA)


def lora(model):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))


def prompt_tuning(model):
    peft = pytest.importorskip("peft")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("wrap", [lora, prompt_tuning, torch.compile])
@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.slow
def test_wrappers_made_before_or_inside_the_block(model, tokenizer, schema, wrap):
    inputs = {"input_ids": PROMPT, "attention_mask": torch.ones_like(PROMPT), "max_new_tokens": 30}
    with schema.attach(model):
        wrapper = wrap(model)
        check(wrapper.generate(**inputs), tokenizer, 30)
    for given in (wrapper, model, torch.nn.DataParallel(wrapper)):
        with schema.attach(given):
            check(wrapper.generate(**inputs), tokenizer, 30)
            check(model.generate(**inputs), tokenizer, 30)


def test_what_is_not_one_model_is_refused(model, tokenizer, schema):
    two = torch.nn.ModuleList([model, toys.tiny_model(tokenizer)])
    for given in ("a/name", model.model, two):
        with pytest.raises(TypeError, match=r"one transformers model.*\.model"):
            schema.attach(given)


def test_attach_without_a_block_warns(model, schema):
    with pytest.warns(RuntimeWarning, match="with constraint.attach"):
        schema.attach(model)


def test_a_generate_of_the_models_own_is_kept_and_must_take_the_processors(
    model, tokenizer, schema
):
    stock = model.generate
    model.generate = own = lambda ids, skips: ids if skips else stock(ids, max_new_tokens=30)
    with schema.attach(model):
        check(model.generate(PROMPT, False), tokenizer, 30)
        with pytest.raises(cg.ConstraintError, match="nothing was constrained"):
            model.generate(PROMPT, True)
    assert model.generate is own


def test_a_custom_generate_that_skips_the_processors_raises(model, schema, tmp_path, monkeypatch):
    monkeypatch.setattr(type(model), "load_custom_generate", lambda *_, **__: lambda **_: PROMPT)
    with schema.attach(model), pytest.raises(cg.ConstraintError, match="nothing was constrained"):
        model.generate(PROMPT, custom_generate=str(tmp_path))


@pytest.mark.parametrize(
    "keywords",
    [
        lambda one: one.generate_kwargs(6),
        lambda one: {"logits_processor": [one.logits_processor()], "max_new_tokens": 6},
        lambda one: {"prefix_allowed_tokens_fn": one.prefix_allowed_tokens_fn(), "max_length": 10},
    ],
)
def test_a_calls_own_constraint_wins_and_says_so(model, tokenizer, keywords):
    attached = cg.regex(ENDLESS, tokenizer)
    with attached.attach(model):
        with pytest.warns(UserWarning, match="Only the call's own"):
            output = model.generate(PROMPT, **keywords(cg.regex("7", tokenizer)))
        assert texts(output, tokenizer) == ["7", "7"]
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "A call has a constraint")
            output = model.generate(PROMPT, **keywords(attached))
        assert output.equal(model.generate(PROMPT, max_new_tokens=6))


@pytest.mark.parametrize("fast", [True, False])
def test_our_own_calls_take_it_where_they_have_no_constraint(model, tokenizer, fast):
    seven, options = cg.regex("7", tokenizer), {"max_new_tokens": 6, "fast": fast}
    with cg.LLM(model, tokenizer) as llm:
        with cg.regex("a", tokenizer).attach(model):
            result = llm.generate("Go", **options)
            assert (result.text, result.path) == ("a", "fast" if fast else "stock")
            assert list(llm.stream("Go", **options))[-1].text == "a"
            assert asyncio.run(llm.agenerate("Go", **options)).text == "a"
            with pytest.warns(UserWarning, match="Only the call's own"):
                results = cg.generate(model, tokenizer, ["Go", "Go"], [seven, None], **options)
            assert [one.text for one in results] == ["7", "a"]
        assert llm.generate("Go", **options).text != "a"
