"""A constraint on a whole reply, with its thinking block and tool calls."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

from constrained_gen.automata.regular.substrings import Source
from constrained_gen.grammar import CompiledConstraint
from constrained_gen.grammar.outputs import Outputs
from constrained_gen.schema.replies import ReplySpec
from constrained_gen.schema.specs import Spec
from constrained_gen.structural.outputs import ReplyOutputs
from constrained_gen.structural.planner import ReplyPlanner, reply_planner
from constrained_gen.structural.prefill import output_in
from constrained_gen.vocabulary import Stops, Vocabulary


class CompiledReply(CompiledConstraint):
    spec: ReplySpec

    @cached_property
    def outputs(self) -> Outputs:
        return ReplyOutputs(self.spec, self.planner, self.stops.eos)

    @property
    def planner(self) -> ReplyPlanner:
        planner = self._planner()
        assert isinstance(planner, ReplyPlanner)
        return planner

    def _new_planner(self, width: int) -> ReplyPlanner:
        spec = replace(self.spec, prefill="")
        whole = reply_planner(self.vocabulary, spec, self.engine, self.stops, width)
        whole = whole.with_source(self._source) if self._source else whole
        return whole.after(self.spec.prefill.encode()) if self.spec.prefill else whole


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
    given = constraint.spec
    reply = given if isinstance(given, ReplySpec) else ReplySpec(given, None, None, ())
    spec = replace(reply, lead="")  # the template has written any lead already
    settings = constraint.vocabulary, constraint.engine, constraint.stops, constraint.width
    begun = output_in(prefill, CompiledReply(spec, *settings, constraint._source).planner.reply)
    if not begun and not reply.lead:
        return constraint
    return CompiledReply(replace(spec, prefill=begun), *settings, constraint._source)
