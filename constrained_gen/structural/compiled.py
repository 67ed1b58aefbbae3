"""A constraint on a reply with thinking or tool calls, or on the rest of one that has begun."""

from __future__ import annotations

import re
from dataclasses import replace

from constrained_gen.automata.regular.substrings import Source
from constrained_gen.concurrency import cached_property
from constrained_gen.errors import ConstraintError
from constrained_gen.grammar import CompiledConstraint
from constrained_gen.grammar.outputs import Outputs, encoded
from constrained_gen.schema.replies import ReplySpec
from constrained_gen.schema.specs import JsonSpec, Spec
from constrained_gen.structural.layout import Mode
from constrained_gen.structural.outputs import ReplyOutputs
from constrained_gen.structural.planner import ReplyModes, ReplyPlanner, shared_modes
from constrained_gen.vocabulary import Stops, Vocabulary

_WORDS = re.compile(r"[^\W\d_][^\s:]*[\s:].*", re.DOTALL)
_BRACKET = re.compile(r'"(?:[^"\\\n]|\\.)*"|[\[\]{}]')


class CompiledReply(CompiledConstraint):
    @cached_property
    def outputs(self) -> Outputs:
        return ReplyOutputs(self.reply, self.planner, self.stops.eos)

    @property
    def planner(self) -> ReplyPlanner:
        planner = self._planner()
        assert isinstance(planner, ReplyPlanner)
        return planner

    def _new_planner(self, width: int) -> ReplyPlanner:
        spec = replace(self.reply, prefill="")
        settings = self.vocabulary, spec, self.engine, self.stops, width
        modes = ReplyModes(*settings, self._source) if self._source else shared_modes(*settings)
        return modes.planner(self.reply.prefill.encode())


def compile_constraint(
    spec: Spec | ReplySpec,
    vocabulary: Vocabulary,
    engine: str,
    stops: Stops,
    width: int | None,
    source: str | Source | None = None,
) -> CompiledConstraint:
    kind = CompiledReply if isinstance(spec, ReplySpec) else CompiledConstraint
    return kind(spec, vocabulary, engine, stops, width, source)


def after_prefill(constraint: CompiledConstraint, prefill: str) -> CompiledConstraint:
    """The constraint for the rest of a reply that begins with `prefill`. Values are the whole.

    Words that only lead up to the output change nothing. Raises `ConstraintError` if the output
    has begun and cannot go on.
    """
    spec = replace(constraint.reply, lead="")  # the template has written any lead already
    settings = *constraint.settings, constraint._source
    begun = _output_in(prefill, CompiledReply(spec, *settings).planner.modes)
    if not begun and not constraint.reply.lead:
        return constraint
    return CompiledReply(replace(spec, prefill=begun), *settings)


def _output_in(text: str, modes: ReplyModes) -> str:
    """The part of an unfinished turn that begins the output, without thinking or leading words."""
    spec, grammar = modes.spec, modes.planners[Mode.REPLYING].reply_grammar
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
    opens = opens or any(begun.startswith(name.decode()) for name in modes.names.values())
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
