"""One processor over many calls, one constraint in many threads, and what is refused."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from transformers import GenerationConfig, pipeline

import constrained_gen as cg
from tests import cases, toys
from tests.cases import AMPLE, PATTERN, PROMPT, PROMPTS, SCHEMA, judge
from tests.grammar.test_backends import engines

OLD = transformers.__version__.startswith("4.")
HOOKS = ["logits_processor", "prefix_allowed_tokens_fn"]


def hook(constraint, name="logits_processor"):
    made = getattr(constraint, name)()
    return {name: [made] if name == "logits_processor" else made}


def answer(model, ids, max_new_tokens=AMPLE, **options):
    output = model.generate(torch.tensor([ids]), max_new_tokens=max_new_tokens, **options)
    return output[0, len(ids) :].tolist()


@pytest.mark.parametrize("name", HOOKS)
@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 3}], ids=str
)
@pytest.mark.slow
def test_reuse_across_calls_and_chat_turns(model, tokenizer, name, options):
    constraint = cg.regex(PATTERN, tokenizer)
    reused, prompt = hook(constraint, name), tokenizer.encode(PROMPT)
    first = answer(model, prompt, **reused, **options)
    for following in (
        prompt,
        prompt + first + tokenizer.encode("the year"),  # the next turn
        prompt,
        prompt + first,  # the whole output, with its EOS
        prompt,
        prompt + first[:1],  # looks like a draft's rewind
        prompt[:-1],
    ):
        stalls = OLD and "prompt_lookup_num_tokens" in options
        if stalls and following[-1] == tokenizer.eos_token_id:
            continue  # there, prompt lookup writes nothing after an EOS, constrained or not
        row = answer(model, following, **reused, **options)
        assert row == answer(model, following, **hook(constraint, name), **options)
        judge(PATTERN, cases.text_of(tokenizer, row))


@pytest.mark.parametrize("name", HOOKS)
def test_a_cut_off_output_fed_back_continues_unless_reset(model, tokenizer, name):
    hooks, prompt = hook(cg.regex(PATTERN, tokenizer), name), tokenizer.encode(PROMPT)
    begun = answer(model, prompt, 4, **hooks)
    judge(PATTERN, cases.text_of(tokenizer, begun + answer(model, prompt + begun, **hooks)))
    answer(model, prompt, 4, **hooks)
    (hooks[name][0] if name == "logits_processor" else hooks[name]).reset()
    judge(PATTERN, cases.text_of(tokenizer, answer(model, prompt + begun, **hooks)))


@pytest.mark.parametrize("options", [{}, {"prompt_lookup_num_tokens": 3}], ids=str)
def test_an_output_made_over_several_calls(model, tokenizer, options):
    hooks, prompt, row = hook(cg.regex(PATTERN, tokenizer)), tokenizer.encode(PROMPT), []
    for _ in range(3):
        row += answer(model, prompt + row, 1, **hooks)
    row += answer(model, prompt + row, **hooks, **options)
    judge(PATTERN, cases.text_of(tokenizer, row))


def test_reuse_with_other_batches_models_and_embeddings(model, tokenizer):
    constraint = cases.build(SCHEMA, tokenizer)
    options = constraint.generate_kwargs(constraint.min_tokens + 3)
    wider = toys.tiny_model(tokenizer, width=500)
    for one, prompts, embeds in [
        (model, PROMPTS, False),
        (model, PROMPTS[1:], True),
        (model, PROMPTS[:2], True),
        (model, ["a", "b"], False),
        (wider, ["a", "b"], False),
    ]:
        for text in cases.texts(one, tokenizer, prompts, embeds=embeds, **options):
            judge(SCHEMA, text)


@pytest.mark.parametrize("name", HOOKS)
@pytest.mark.parametrize("batch_size", [1, 2])
def test_pipeline(batch_size, name):
    tokenizer = toys.byte_level()
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    generate = pipeline(
        "text-generation", toys.tiny_model(tokenizer), tokenizer=tokenizer, device=-1
    )
    outputs = generate(
        [*PROMPTS, "yes", "yesa"],
        batch_size=batch_size,
        max_new_tokens=AMPLE,
        return_full_text=False,
        **hook(cg.regex(PATTERN, tokenizer), name),
    )
    assert len(outputs) == 5
    for (output,) in outputs:
        judge(PATTERN, output["generated_text"])


@engines
@pytest.mark.parametrize("shared", ["constraint", "processor"])
@pytest.mark.slow
def test_threads(model, tokenizer, engine, shared):
    schema = {**SCHEMA, "title": shared}  # so that the threads meet cold caches
    constraint = cases.build(schema, tokenizer, engine=engine)
    processor = constraint.logits_processor(40)

    def run(prompt):
        own = processor if shared == "processor" else constraint.logits_processor(40)
        return answer(model, tokenizer.encode(prompt), 40, logits_processor=[own])

    with ThreadPoolExecutor(4) as pool:
        rows = list(pool.map(run, PROMPTS * 2))
    assert rows == list(map(run, PROMPTS)) * 2
    for row in rows:
        judge(SCHEMA, cases.text_of(tokenizer, row))


def test_a_loop_of_ones_own_may_move_between_threads(tokenizer):
    processor = cg.regex("ab", tokenizer).logits_processor()
    a, b = tokenizer.convert_tokens_to_ids(["a", "b"])
    processor(torch.tensor([[9]]), torch.zeros(1, 420))
    with ThreadPoolExecutor(1) as pool:
        scores = pool.submit(processor, torch.tensor([[9, a]]), torch.zeros(1, 420)).result()
    assert scores.isfinite().nonzero()[:, 1].tolist() == [b]


@engines
def test_a_constraint_pickles_without_its_model(model, tokenizer, engine):
    constraint = cases.build(SCHEMA, tokenizer, model=model, engine=engine)
    expected = cases.texts(model, tokenizer, PROMPTS, **constraint.generate_kwargs(40))
    data = pickle.dumps(constraint)
    assert b"torch" not in data and b"transformers" not in data
    restored = pickle.loads(data)
    assert cases.texts(model, tokenizer, PROMPTS, **restored.generate_kwargs(40)) == expected
    assert pickle.loads(data)._compiled.vocabulary is restored._compiled.vocabulary


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda p: pickle.loads(pickle.dumps(p))]
)
def test_a_copy_of_a_processor_has_its_own_state(tokenizer, clone):
    processor = cg.regex("ab", tokenizer).logits_processor()
    a, b = tokenizer.convert_tokens_to_ids(["a", "b"])
    processor(torch.tensor([[9]]), torch.zeros(1, 420))
    assert toys.allowed_after(clone(processor), [], 420, prompt=(9, a)) == {a}
    assert processor(torch.tensor([[9, a]]), torch.zeros(1, 420)).argmax() == b


@pytest.mark.parametrize("name", [*HOOKS, "budget", "cg.generate"])
@pytest.mark.parametrize("sample", [False, True])
def test_a_draft_with_another_tokenizer_is_refused(model, tokenizer, name, sample):
    other = toys.sentencepiece()
    draft = {"assistant_model": toys.tiny_model(other), "assistant_tokenizer": other}
    constraint = cg.regex(PATTERN, tokenizer)
    with pytest.raises(cg.ConstraintError, match="another tokenizer"):
        if name == "cg.generate":
            cg.generate(model, tokenizer, PROMPT, constraint, do_sample=sample, **draft)
        else:
            hooks = constraint.generate_kwargs(20) if name == "budget" else hook(constraint, name)
            options = {"tokenizer": tokenizer, "do_sample": sample, **hooks}
            answer(model, tokenizer.encode(PROMPT), **draft, **options)


@pytest.mark.skipif(
    not hasattr(GenerationConfig(), "assistant_ensemble_weight"), reason="it is new"
)
@pytest.mark.parametrize("sample", [False, True])
@pytest.mark.parametrize("where", ["keyword", "config", "model"])
@pytest.mark.parametrize("name", [*HOOKS, "budget", "generate", "allowed", "clamp"])
def test_an_ensemble_with_the_draft_model_is_refused(tokenizer, name, where, sample):
    model, constraint = toys.tiny_model(tokenizer), cg.regex(PATTERN, tokenizer)
    options = {"assistant_ensemble_weight": 0.1, "do_sample": sample}
    if where == "config":
        options = {"generation_config": GenerationConfig(**options)}
    elif where == "model":
        model.generation_config.assistant_ensemble_weight = options.pop("assistant_ensemble_weight")
    options["assistant_model"] = toys.tiny_model(tokenizer, seed=1)
    hooks = {
        "budget": constraint.generate_kwargs(20) if name == "budget" else {},
        "allowed": {"logits_processor": [cg.AllowedTokens(lambda *_: [5])]},
        "clamp": {"prefix_allowed_tokens_fn": cg.clamp(lambda *_: [5], model)},
    } | {one: hook(constraint, one) for one in HOOKS}
    with pytest.raises(cg.ConstraintError, match="assistant_ensemble_weight"):
        if name == "generate":
            cg.generate(model, tokenizer, PROMPT, constraint, **options)
        else:
            model.generate(torch.tensor([[5, 6]]), **options, **hooks[name])


def test_our_generate_refuses_paged_batching(tokenizer):
    model = toys.tiny_model(tokenizer)
    config = GenerationConfig()
    config.cache_implementation = "paged"
    for options in ({"cache_implementation": "paged"}, {"generation_config": config}, {}):
        model.generation_config.cache_implementation = None if options else "paged"
        with pytest.raises(cg.ConstraintError, match="Paged or continuous"):
            cg.generate(model, tokenizer, PROMPT, SCHEMA, **options)


@pytest.mark.filterwarnings("ignore:.*never applied")
def test_stock_generate_refuses_paged_batching(model, tokenizer):
    constraint = cg.regex(PATTERN, tokenizer)
    for options, message in (
        (constraint.generate_kwargs(20), "Paged or continuous"),
        (hook(constraint, HOOKS[1]), "prefix_allowed_tokens_fn is not supported"),
    ):
        with pytest.raises((NotImplementedError, ValueError), match="paged" if OLD else message):
            answer(model, [5, 6], cache_implementation="paged", **options)


@pytest.mark.skipif(OLD, reason="its generate has no paged path")
def test_a_bare_processor_cannot_see_paged_batching(tokenizer):
    model, passed = toys.tiny_model(tokenizer), {}

    def generate_batch(**options):
        passed.update(options)
        raise StopIteration

    model.generate_batch = generate_batch
    with pytest.raises(StopIteration):
        answer(model, [5, 6], cache_implementation="paged", **hook(cg.regex("a", tokenizer)))
    assert "inputs" in passed and "logits_processor" not in passed


def test_a_decoding_method_that_drops_processors_is_noticed(model, tokenizer):
    def careless(model, input_ids, **options):
        return input_ids

    with pytest.raises(cg.ConstraintError, match="never called its logits processors"):
        cg.generate(model, tokenizer, PROMPT, SCHEMA, custom_generate=careless)


def test_stop_strings(model, tokenizer):
    result = cg.generate(model, tokenizer, PROMPT, cg.regex("a-b{9}", tokenizer), stop_strings="-")
    assert (result.text, result.finish) == ("a-", "truncated")
