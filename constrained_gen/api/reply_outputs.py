"""Reading outputs that may hold a thinking block or tool calls."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

from constrained_gen.api.outputs import (
    Follower,
    Output,
    Outputs,
    calls_so_far,
    encoded,
    refusal,
    so_far,
    stops_early,
)
from constrained_gen.api.result import ToolCall
from constrained_gen.errors import ConstraintError
from constrained_gen.reply.grammar import ReplyGrammar
from constrained_gen.reply.plan import ReplyPlan
from constrained_gen.reply.reading import Reader
from constrained_gen.reply.spec import ReplySpec
from constrained_gen.schema.tools import blaming
from constrained_gen.tracking.plan import Prompt


class ReplyOutputs(Outputs):
    """Without its prompt, an output is read in the first mode that it is complete in."""

    def __init__(self, spec: ReplySpec, plan: ReplyPlan, eos: tuple[int, ...]):
        super().__init__(plan, eos)
        # The plan is shared with equal specs, whose Python types may differ.
        self._spec, self._plan = spec, plan

    def accepts(self, text: str) -> bool:
        try:
            self._read_text(text)
        except ConstraintError:
            return False
        return True

    def parse_text(self, text: str) -> Any:
        return self._value(self._read_text(text))

    def follower(self, prompt: Prompt, matched: bool) -> Follower:
        reader = Reader(self._plan.for_prompt(prompt).grammar, self._spec.thinking)

        def follow(ids: list[int]) -> Output:
            rest = ids[reader.count :]
            taken = all(map(self._is_text, rest)) and reader.take(rest)
            text, reasoning, calls, calling = reader.reading()

            def value() -> Any:
                if not (taken and reader.matcher.accepting):
                    raise stops_early(reader.data)
                return self._value(reader)

            sure = "" if reader.may_be_start_tag else text
            unfinished = partial(so_far, self._spec.answer, sure)
            return Output(
                text,
                value,
                partial(calls_so_far, calls) if calling else unfinished,
                sure,
                reasoning,
                calling,
            )

        return follow

    def _is_text(self, token: int) -> bool:
        return super()._is_text(token) or token in self._plan.reply.names

    def _parse_ids(self, ids: list[int]) -> Any:
        reply = self._plan.reply
        try:
            reader = self._read((plan.grammar for plan in reply.plans.values()), ids)
        except ConstraintError:  # tokens that no mask would allow may still spell a good text
            pieces = [self._vocabulary.spelling(token, not at) for at, token in enumerate(ids)]
            named = (piece or reply.names.get(t, b"") for t, piece in zip(ids, pieces, strict=True))
            reader = self._read(reply.for_text.values(), self._vocabulary.byte_ids(b"".join(named)))
        return self._value(reader)

    def _read_text(self, text: str) -> Reader:
        steps = self._vocabulary.byte_ids(encoded(text))
        return self._read(self._plan.reply.for_text.values(), steps)

    def _read(self, grammars: Iterable[ReplyGrammar], steps: list[int]) -> Reader:
        readers = []
        for grammar in grammars:
            reader = Reader(grammar, self._spec.thinking)
            if reader.take(steps) and reader.matcher.accepting:
                return reader
            readers.append(reader)
        # Any text may be thinking, so that reading explains a failure least.
        furthest = max(readers, key=lambda one: (not one.is_all_thinking, one.count))
        if furthest.count == len(steps):
            raise stops_early(furthest.data)
        rest = b"".join(self._vocabulary.table[step] for step in steps[furthest.count :])
        raise refusal(furthest.data, rest)

    def _value(self, reader: Reader) -> Any:
        text, _, calls, _ = reader.reading()
        if not calls:
            return self._spec.answer.value(text) if self._spec.answer else text
        assert self._spec.calling is not None
        tools, found = {tool.name: tool for tool in self._spec.calling.tools}, []
        for name, arguments in calls:
            with blaming(name):
                found.append(ToolCall(name, tools[name].value(arguments)))
        return found
