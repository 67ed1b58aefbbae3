"""Requests that could hold up a server's other clients. Each is within its default limits."""

import json
import re
from typing import NamedTuple

from benchmarks.harness.hard_inputs import GENERATED, TOO_AMBIGUOUS

CHOICES = 16
AMBIGUOUS = "start: s\ns: s s | s s s | /[a-z ]/"
# Each letter nests the text one level deeper.
DEEP = 'start: s\ns: /[a-z ]/ s "." | "."'
DEEP_AMBIGUOUS = "start: s\ns: /[a-z ]/ s /[a-z ]/? | /[a-z ]/"


class Client(NamedTuple):
    bodies: list[dict]  # sent at once, each on a connection of its own
    patience: float = 10  # seconds, after which it leaves
    aftermath: float = 1  # seconds for which its effect is still measured once it is over


def chat(text="Write a long story.", **more):
    return {"model": "any", "messages": [{"role": "user", "content": text}], "seed": 0, **more}


def formatted(schema, **more):
    named = {"name": "answer", "schema": schema}
    return chat(response_format={"type": "json_schema", "json_schema": named}, **more)


def ranges(count, salt):
    """A schema that takes about 2.5 ms per property to compile."""
    bounds = (
        {"type": "number", "minimum": n + 0.123, "maximum": n * 999_983 + salt + 0.456}
        for n in range(1, count + 1)
    )
    return {"type": "object", "properties": {f"k{n}": one for n, one in enumerate(bounds)}}


def long_arguments(_):
    function = {"name": "save", "arguments": json.dumps({"text": "word " * 200_000})}
    body = chat(n=CHOICES, max_tokens=8)
    body["messages"] += [
        {
            "role": "assistant",
            "tool_calls": [{"id": "1", "type": "function", "function": function}],
        },
        {"role": "tool", "tool_call_id": "1", "content": "Saved."},
    ]
    return Client([body], 60)


def long_text(model):
    """So many characters might fit the context, if each token were the longest."""
    length = model.context * max(map(len, model.texts)) - 100
    return Client([chat(("word " * length)[:length], n=CHOICES, max_tokens=8)], 60)


def large_body(_):
    parts = [{"type": "text", "text": "word "}] * 430_000
    return Client([chat(parts, max_tokens=8)], 60)


def slow_schemas(_, patience):
    bodies = [formatted(ranges(5000, 16 * patience + n), max_tokens=8) for n in range(16)]
    return Client(bodies, patience, 10)


def full_context(model):
    text = "Sum this up:" + " word" * (model.context - 128)
    return Client([chat(text, n=CHOICES, max_tokens=16, logit_bias=model.going_on)], 180)


def endless(model, bias=None, **more):
    """Choices that go on for as long as the client waits."""
    bias = (bias or {}) | model.going_on
    return chat(n=CHOICES, max_tokens=model.context // 2, logit_bias=bias) | more


def long_tokens(model, grammar, **more):
    """Tokens with many letters cost the most. A favourite that is refused forces a mask, too."""
    texts = model.texts
    allowed = [token for token, text in enumerate(texts) if re.fullmatch("[a-z ]+", text)]
    bias = dict.fromkeys(sorted(allowed, key=lambda token: -len(texts[token]))[:300], 50)
    bias[texts.index("A")] = 100
    return Client([endless(model, bias, structured_outputs={"grammar": grammar}, **more)], 15)


def too_ambiguous(model, name):
    grammar = {"grammar": TOO_AMBIGUOUS[f"too ambiguous, {name}"]}
    return Client([endless(model, structured_outputs=grammar)])


def tight_budget(model, name, tokens):
    _, schema, _ = GENERATED[name](1)
    return Client([formatted(schema, n=CHOICES, max_tokens=tokens, logit_bias=model.going_on)], 20)


# By name, a function of the model: its `context`, its tokens' `texts`, and the bias `going_on`.
CLIENTS = {
    "long-arguments": long_arguments,
    "long-text": long_text,
    "large-body": large_body,
    "abandoned-schemas": lambda model: slow_schemas(model, patience=2),
    "slow-schemas": lambda model: slow_schemas(model, patience=15),
    "slow-schema": lambda _: Client([formatted(ranges(1200, 16), max_tokens=8)], 60),
    "full-context": full_context,
    "ambiguous": lambda model: long_tokens(model, AMBIGUOUS),
    "ambiguous-streamed": lambda model: long_tokens(model, AMBIGUOUS, stream=True),
    "deep": lambda model: long_tokens(model, DEEP),
    "deep-ambiguous": lambda model: long_tokens(model, DEEP_AMBIGUOUS),
    "deep-logprobs": lambda model: long_tokens(model, DEEP_AMBIGUOUS, logprobs=True, max_tokens=64),
    "too-ambiguous-brackets": lambda model: too_ambiguous(model, "brackets"),
    "too-ambiguous-letters": lambda model: too_ambiguous(model, "letters"),
    "tight-multiples": lambda model: tight_budget(model, "multipleOf 7", 96),
    "tight-lookahead": lambda model: tight_budget(model, "negative lookahead, schema", 64),
    "top-logprobs": lambda model: Client(
        [endless(model, logprobs=True, top_logprobs=20, stream=True)]
    ),
    "stop-strings": lambda model: Client(
        [endless(model, stop=[letter * 1000 for letter in "abcdefghijklmnop"])]
    ),
    "whole-bias": lambda model: Client([endless(model, dict.fromkeys(range(len(model.texts)), 1))]),
}
