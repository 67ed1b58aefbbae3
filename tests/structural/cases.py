"""Tokenizers with tags of each kind, models that follow a script, and judges of replies."""

import functools
import json
import random
import re

import jsonschema
import torch
from transformers import AddedToken, LogitsProcessor

from tests import toys

TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]"]
NEWER_MISTRAL = ["[ARGS]", "[CALL_ID]"]
# Tokens that run over the ends of tags, of frames and of arguments.
STRADDLERS = [
    '>{"',
    ">\n\n",
    "k>no",
    ">x",
    '"}}',
    "}}\n",
    "}}]",
    '"}},',
    "{}}",
    '":{"',
    ' {"',
    "1}}",
]
CHATML = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{{ lead | default('') }}{% endif %}"
)

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "minLength": 1},
        "days": {"type": "array", "items": {"type": "integer", "maximum": 9}, "uniqueItems": True},
    },
    "required": ["city"],
}
PARAMETERS = {
    "get": {"type": "object", "properties": {}},
    "get_weather": WEATHER,
    "run": {"type": "object", "additionalProperties": {"type": ["object", "integer"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": schema}}
    for name, schema in PARAMETERS.items()
]


@functools.cache
def tagged(kind, family="byte_level", newer_mistral=False):
    """`kind`: whether tags are "special" tokens, "added" or "normalized" ones, or "plain" text."""
    tokenizer = toys.FAMILIES[family]()
    tags = TAGS + NEWER_MISTRAL * newer_mistral
    if family == "byte_level":
        tokenizer.add_tokens(STRADDLERS)
    if kind != "plain":
        tags = [AddedToken(tag, normalized=kind == "normalized") for tag in tags]
        tokenizer.add_tokens(tags, special_tokens=kind == "special")
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    return tokenizer


def decode(tokenizer, ids):
    return tokenizer.decode(ids, clean_up_tokenization_spaces=False)


def walk(constraint, tokenizer, prompt, budget, seed):
    """A hostile model: it likes tags and their pieces, and mostly hates to stop."""
    chance, width = random.Random(seed), len(tokenizer)
    generator = torch.Generator().manual_seed(seed)
    liked = tokenizer.encode("".join(TAGS) + '{"name": "get"', add_special_tokens=False)
    liked += list(tokenizer.get_added_vocab().values())
    taste = torch.zeros(1, width)
    taste[0, liked] = chance.choice([0.0, 2.0, 4.0])
    taste[0, tokenizer.eos_token_id] = chance.choice([-50.0, -50.0, 3.0])
    processor, ids = constraint.logits_processor(budget), []
    start = tokenizer.encode(prompt, add_special_tokens=False)
    while tokenizer.eos_token_id not in ids:
        assert len(ids) < budget, decode(tokenizer, ids)
        scores = taste + 1.5 * torch.randn(1, width, generator=generator)
        ids.append(int(processor(torch.tensor([start + ids]), scores).argmax()))
    return ids


class Script(LogitsProcessor):
    """Makes each row want its tokens in turn, and then EOS."""

    def __init__(self, tokenizer, *texts):
        encoded = (tokenizer.encode(text, add_special_tokens=False) for text in texts)
        self.rows = [[*ids, tokenizer.eos_token_id] for ids in encoded]
        self.start = None

    def __call__(self, input_ids, scores):
        self.start = self.start or input_ids.shape[1]
        scores, step = scores.clone(), input_ids.shape[1] - self.start
        for index, row in enumerate(self.rows):
            scores[index, row[min(step, len(row) - 1)]] += 100
        return scores


def calls_in(text, format):
    """The calls that a server would read from a reply which ends in them."""
    decoder, found = json.JSONDecoder(), []
    if format == "hermes":
        rest = text[text.index("<tool_call>") :]
        while rest not in ("", "\n"):
            call, end = decoder.raw_decode(rest := _past(r"\n?<tool_call>\n?", rest))
            found.append(call)
            rest = _past(r"\n?</tool_call>", rest[end:])
    elif format == "mistral-v11":
        rest = text[text.index("[TOOL_CALLS]") :]
        while rest:
            head = re.match(r"\[TOOL_CALLS\](\w+)(\[CALL_ID\][a-zA-Z0-9]{9})?\[ARGS\]", rest)
            arguments, end = decoder.raw_decode(rest, head.end())
            found.append({"name": head[1], "arguments": arguments})
            rest = rest[end:]
    elif format == "mistral":
        found = json.loads(text.partition("[TOOL_CALLS]")[2])
    elif format == "llama3":
        rest = text.removeprefix("<|python_tag|>")
        while rest:
            call, end = decoder.raw_decode(rest)
            found.append({"name": call["name"], "arguments": call["parameters"]})
            rest = rest[end:] and _past("; ?", rest[end:])
    else:
        found = json.loads(text)
    found = found if isinstance(found, list) else [found]
    for call in found:
        jsonschema.validate(call["arguments"], PARAMETERS[call["name"]])
    return [(call["name"], call["arguments"]) for call in found]


def _past(pattern, text):
    return text[re.match(pattern, text).end() :]
