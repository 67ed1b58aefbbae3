"""Frameworks that call `model.generate` themselves, under `constraint.attach`."""

import json

import jsonschema
import pytest
import torch
import transformers

import constrained_gen as cg
from tests import toys
from tests.hf.test_attach import SCHEMA

pytestmark = pytest.mark.slow

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
BUDGET, STEPS, ROWS = 30, 2, 4
SMALL_CACHE = {"page_size": 8, "num_blocks": 64, "max_batch_tokens": 32}


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = toys.byte_level()
    tokenizer.chat_template, tokenizer.pad_token = TEMPLATE, tokenizer.eos_token
    return tokenizer


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("model")
    model = toys.tiny_model(tokenizer)
    model.config.max_position_embeddings = 8192
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def is_valid(text):
    try:
        return jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(text))
    except ValueError:
        return False


def grpo(model, seen, output, peft_config=None, **options):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")

    def length(completions, completion_ids, **columns):
        seen.extend(zip(completions, completion_ids, strict=True))
        return [float(len(text)) for text in completions]

    args = trl.GRPOConfig(
        str(output),
        max_steps=STEPS,
        per_device_train_batch_size=ROWS,
        num_generations=2,
        max_completion_length=BUDGET,
        learning_rate=1e-2,
        save_steps=1,
        use_cpu=True,
        report_to="none",
        **options,
    )
    prompts = datasets.Dataset.from_dict({"prompt": ["Ann", "Bo is 45.", "Who is it?", "Go"]})
    return trl.GRPOTrainer(model, length, args, prompts, peft_config=peft_config)


def check_training(trainer, seen, tokenizer):
    before = [one.detach().clone() for one in trainer.model.parameters()]
    trainer.train()
    assert len(seen) == STEPS * ROWS
    for text, ids in seen:
        assert is_valid(text) and len(ids) <= BUDGET and ids[-1] == tokenizer.eos_token_id
    after = list(trainer.model.parameters())
    assert all(one.isfinite().all() for one in after)
    assert not all(old.to(new.dtype).equal(new) for old, new in zip(before, after, strict=True))


def writes_json(model, tokenizer):
    ids = model.generate(torch.tensor([[0, 40]]), max_new_tokens=BUDGET)[0, 2:]
    return is_valid(tokenizer.decode(ids, skip_special_tokens=True))


@pytest.mark.parametrize("continuous", [False, True])
def test_grpo_steps(folder, tokenizer, tmp_path, continuous):
    seen, options = [], {"beta": 0.1}
    if continuous:
        options["bf16"] = False  # accelerate would cast the paged cache, with or without us
        options["use_transformers_continuous_batching"] = True
        options["transformers_continuous_batching_config"] = SMALL_CACHE
    trainer = grpo(folder, seen, tmp_path, **options)
    with cg.json_schema(SCHEMA, tokenizer).attach(trainer.model):
        check_training(trainer, seen, tokenizer)
        checkpoint = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-1")
        assert not writes_json(checkpoint, tokenizer)
        assert not writes_json(trainer.ref_model, tokenizer)
    assert not writes_json(trainer.model, tokenizer)


@pytest.mark.parametrize(("wraps_first", "continuous"), [(True, True), (False, False)])
def test_grpo_steps_on_an_adapter(folder, tokenizer, tmp_path, wraps_first, continuous):
    peft, seen = pytest.importorskip("peft"), []
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    constraint = cg.json_schema(SCHEMA, tokenizer, model=model)
    options = {
        "peft_config": peft.LoraConfig(task_type="CAUSAL_LM"),
        "use_transformers_continuous_batching": continuous,
        "transformers_continuous_batching_config": SMALL_CACHE,
    }
    trainer = grpo(model, seen, tmp_path, **options) if wraps_first else None
    with constraint.attach(trainer.model if trainer else model):
        check_training(trainer or grpo(model, seen, tmp_path, **options), seen, tokenizer)


def test_a_pipeline(folder, tokenizer):
    pipe = transformers.pipeline("text-generation", folder)
    chat = [{"role": "user", "content": "Who?"}]
    with cg.json_schema(SCHEMA, tokenizer).attach(pipe.model):
        assert is_valid(pipe(chat)[0]["generated_text"][-1]["content"])
        outputs = pipe(
            ["Ann", "Bo is"], max_new_tokens=BUDGET, return_full_text=False, batch_size=2
        )
        assert [is_valid(one["generated_text"]) for (one,) in outputs] == [True, True]
    assert not is_valid(pipe(chat, max_new_tokens=BUDGET)[0]["generated_text"][-1]["content"])


@pytest.mark.parametrize("streams", [False, True])
def test_a_smolagents_agent(folder, tokenizer, streams):
    smolagents = pytest.importorskip("smolagents")
    call = {
        "type": "object",
        "properties": {
            "name": {"const": "final_answer"},
            "arguments": {
                "type": "object",
                "properties": {"answer": {"enum": ["yes", "no"]}},
                "required": ["answer"],
                "additionalProperties": False,
            },
        },
        "required": ["name", "arguments"],
        "additionalProperties": False,
    }
    model = smolagents.TransformersModel(folder, max_new_tokens=80)
    agent = smolagents.ToolCallingAgent([], model, max_steps=1, stream_outputs=streams)
    with cg.json_schema(call, tokenizer).attach(model.model):
        assert agent.run("Is ice cold?") in ("yes", "no")
