"""Which part of an assistant's unfinished turn is the beginning of the output."""

from __future__ import annotations

import re

from constrained_gen.errors import ConstraintError
from constrained_gen.grammar.outputs import encoded
from constrained_gen.schema.specs import JsonSpec
from constrained_gen.structural.layout import Mode
from constrained_gen.structural.planner import CompiledReply

_WORDS = re.compile(r"[^\W\d_][^\s:]*[\s:].*", re.DOTALL)
_BRACKET = re.compile(r'"(?:[^"\\\n]|\\.)*"|[\[\]{}]')


def output_in(text: str, reply: CompiledReply) -> str:
    """Empty if all of it is thinking, or words that lead up to the output."""
    spec, grammar = reply.spec, reply.planners[Mode.REPLYING].reply_grammar
    if spec.thinking:
        start, end = (tag.strip() or tag for tag in (spec.thinking.start, spec.thinking.end))
        text = text.rpartition(end)[2]
        if start in text:
            return ""
    if not text.strip():
        return ""
    is_json = isinstance(spec.answer, JsonSpec)
    inner = _last_value(text) if is_json or spec.calling else ""
    for begun in filter(None, dict.fromkeys([text, text.lstrip(), inner])):
        if matcher := grammar.prefilled(encoded(begun)):
            current = matcher.current
            # Free text is none of the output until it opens a call.
            is_free = spec.answer is None and matcher.accepting and not current.marks
            return "" if is_free else begun
    begun = text.lstrip()
    opens = begun[0] in "{[" and (is_json or bool(spec.calling))
    opens = opens or bool(grammar.prefilled(encoded(begun[0])) and not _WORDS.fullmatch(begun))
    opens = opens or any(begun.startswith(name.decode()) for name in reply.names.values())
    if opens or (inner[:1] == "{" and inner[-1] != "}"):
        raise ConstraintError(
            f"The last message begins the reply with {begun!r:.80}, and no output that the "
            "constraint allows begins so. Correct that message, or leave it out."
        )
    return ""


def _last_value(text: str) -> str:
    """From the outermost bracket that is still open, or that closes at the very end."""
    depth = start = 0
    for found in _BRACKET.finditer(text):
        if found[0] in "[{":
            start, depth = start if depth else found.start(), depth + 1
        elif found[0] in "]}" and depth:
            depth -= 1
            if not depth and found.end() == len(text):
                return text[start:]
    return text[start:] if depth else ""
