"""Constraints, their outside judges, and a way to run stock `generate`."""

import re

import torch

import constrained_gen as cg
from benchmarks.harness.judge import fault

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 18, "maximum": 99},
        "tags": {"type": "array", "items": {"enum": ["a", "b"]}, "maxItems": 2},
    },
    "required": ["name", "age", "tags"],
    "additionalProperties": False,
}
PATTERN = r"[a-z]{2,12}-[0-9]{3}(, (yes|no)){1,3}"
# Prompt lookup finds both allowed and forbidden drafts in this.
PROMPT = 'ab-205, yes, no {"name":"Ann","age":31,"tags":["a"]} ab-1999 {"name":1} '
PROMPTS = [PROMPT, "yes", "the year 2024"]
AMPLE = 160  # more than any output of these constraints takes, with compact JSON


def build(source, tokenizer, **options):
    if isinstance(source, str):
        return cg.regex(source, tokenizer, **options)
    return cg.json_schema(source, tokenizer, whitespace="compact", **options)


def judge(source, text):
    if isinstance(source, str):
        assert re.fullmatch(source, text), text
    else:
        assert fault(source, text) is None, text


def left_padded(tokenizer, prompts, pad):
    rows = [tokenizer.encode(prompt, add_special_tokens=False) for prompt in prompts]
    gaps = [max(map(len, rows)) - len(row) for row in rows]
    pairs = list(zip(gaps, rows, strict=True))
    return {
        "input_ids": torch.tensor([[pad] * gap + row for gap, row in pairs]),
        "attention_mask": torch.tensor([[0] * gap + [1] * len(row) for gap, row in pairs]),
    }


def new_rows(model, tokenizer, prompts, /, *, embeds=False, seed=0, **options):
    pad = options.setdefault("pad_token_id", tokenizer.eos_token_id)
    inputs = left_padded(tokenizer, prompts, pad)
    inputs = {name: tensor.to(model.device) for name, tensor in inputs.items()}
    start = inputs["input_ids"].shape[1]
    if embeds:
        inputs["inputs_embeds"] = model.get_input_embeddings()(inputs.pop("input_ids"))
        start = 0
    torch.manual_seed(seed)
    return model.generate(**inputs, **options)[:, start:].tolist()


def text_of(tokenizer, row):
    """The text of a row that must have ended by itself."""
    assert tokenizer.eos_token_id in row, tokenizer.decode(row)
    ids = row[: row.index(tokenizer.eos_token_id)]
    return tokenizer.decode(ids, clean_up_tokenization_spaces=False)


def texts(model, tokenizer, prompts, /, **options):
    return [text_of(tokenizer, row) for row in new_rows(model, tokenizer, prompts, **options)]
