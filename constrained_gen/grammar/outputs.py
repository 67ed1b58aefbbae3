"""Reading what a model wrote under a constraint."""

from __future__ import annotations

import codecs
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

from constrained_gen.errors import ConstraintError, Incomplete
from constrained_gen.grammar.budget.planner import BudgetPlanner, Prompt
from constrained_gen.grammar.confidence import Section
from constrained_gen.grammar.partial_json import PartialJsonParser
from constrained_gen.schema.specs import JsonSpec, Spec
from constrained_gen.vocabulary import Vocabulary


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: Any
    """Validated: a dict that suits `function(**arguments)`, or an instance of the tool's model."""
    id: str = field(default="", compare=False, repr=False)
    """For the `tool_call_id` of its result. The calls of a `Result` have one."""
    json: str = field(default="", compare=False, repr=False)
    """The arguments of a complete call as JSON text, in whatever style the model wrote them."""


class Output(NamedTuple):
    """An output as far as it has come. Values are worked out on demand."""

    text: str
    value: Callable[[], Any]  # raises as `Constraint.parse` does
    partial_value: Callable[[], Any]
    partial_text: str  # without an end that may yet turn out to be something else
    reasoning: str | None = None
    calling: bool = False  # whether the values are lists of `ToolCall`
    preface: str = ""  # the words before the first call


IncrementalParser = Callable[[list[int]], Output]
"""Takes the new ids of one row, without EOS. Each call may only add to the last one's."""


class Outputs(ABC):
    def __init__(self, planner: BudgetPlanner, eos: tuple[int, ...]):
        self._vocabulary, self._eos = planner.ids.vocabulary, eos

    @abstractmethod
    def accepts(self, text: str) -> bool: ...

    @abstractmethod
    def parse_text(self, text: str) -> Any: ...

    @abstractmethod
    def incremental_parser(self, prompt: Prompt, matched: bool) -> IncrementalParser:
        """`matched`: a row that ends is known to be a complete output."""

    @abstractmethod
    def parts(self, prompt: Prompt, ids: list[int]) -> list[Section]:
        """Where the values of a complete output stand. `ids` may end in EOS."""

    @abstractmethod
    def _parse_ids(self, ids: list[int]) -> Any: ...

    def _is_text(self, token: int) -> bool:
        tokens = self._vocabulary.tokens
        return 0 <= token < len(tokens) and bool(tokens[token])

    def parse_ids(self, ids: list[int]) -> Any:
        eos = self._eos
        # Encoder-decoder outputs begin with a special start token.
        if ids and 0 <= ids[0] < len(self._vocabulary) and not self._is_text(ids[0]):
            starts_text = len(ids) > 1 and ids[1] not in eos
            if ids[0] not in eos or (starts_text and not self.accepts("")):
                ids = ids[1:]
        ids = ids[: next((index for index, token in enumerate(ids) if token in eos), len(ids))]
        return self._checked(ids)

    def _checked(self, ids: list[int]) -> Any:
        for token in ids:
            if not self._is_text(token):
                raise ConstraintError(
                    f"Token {token} is special or unknown, so it is no part of a constrained text. "
                    "Pass only the generated ids, without the prompt."
                )
        return self._parse_ids(ids)


class AnswerOutputs(Outputs):
    """For an answer alone, with no thinking block or tool calls."""

    def __init__(self, spec: Spec, planner: BudgetPlanner, eos: tuple[int, ...]):
        super().__init__(planner, eos)
        self._spec, self._grammar = spec, planner.grammar.backend

    def accepts(self, text: str) -> bool:
        matcher = self._grammar.matcher()
        return matcher.accept_tokens(self._vocabulary.byte_ids(encoded(text))) and matcher.accepting

    def parse_text(self, text: str) -> Any:
        return self._parse(encoded(text))

    def incremental_parser(self, prompt: Prompt, matched: bool) -> IncrementalParser:
        decoder, values = IncrementalDecoder(self._vocabulary), PartialValues(self._spec)

        def follow(ids: list[int]) -> Output:
            text = decoder.text(ids)
            value = partial(self._spec.value, text) if matched else partial(self._checked, ids)
            return Output(text, value, partial(values.answer, text), text)

        return follow

    def parts(self, prompt: Prompt, ids: list[int]) -> list[Section]:
        pieces = [
            b"" if token in self._eos else self._vocabulary.spelling(token, not at)
            for at, token in enumerate(ids)
        ]
        offsets = list(accumulate(map(len, pieces), initial=0))
        return [answer_part(self._spec, b"".join(pieces), offsets)]

    def _parse_ids(self, ids: list[int]) -> Any:
        return self._parse(self._vocabulary.decode(ids))

    def _parse(self, data: bytes) -> Any:
        matcher, steps = self._grammar.matcher(), self._vocabulary.byte_ids(data)
        if not matcher.accept_tokens(steps):
            good = next(index for index, step in enumerate(steps) if not matcher.accept_token(step))
            raise refusal(data[:good], data[good:])
        if not matcher.accepting:
            raise stops_early(data)
        return self._spec.value(data.decode())


class IncrementalDecoder:
    """The text of one row, without half a character. Each id is decoded once."""

    def __init__(self, vocabulary: Vocabulary):
        self._vocabulary = vocabulary
        self._reset()

    def _reset(self) -> None:
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="ignore")
        self._text, self._count, self._first = "", 0, True

    def text(self, ids: list[int]) -> str:
        if len(ids) < self._count:
            self._reset()
        tokens = self._vocabulary.tokens
        known = [token for token in ids[self._count :] if token < len(tokens)]
        pieces = [tokens[token] for token in known]
        if known and self._first:
            pieces[0], self._first = self._vocabulary.spelling(known[0], True), False
        self._count = len(ids)
        self._text += self._utf8.decode(b"".join(pieces))
        return self._text


class PartialValues:
    """What the unfinished texts of one row say."""

    def __init__(self, answer: Spec | None):
        self._answer = PartialJsonParser() if isinstance(answer, JsonSpec) else None
        self._arguments = PartialJsonParser()
        self._ended: list[ToolCall] = []

    def answer(self, text: str) -> Any:
        """Plain data for JSON, and None before any has begun; otherwise the text."""
        return self._answer.value(text) if self._answer else text

    def calls(self, calls: list[tuple[str, str]]) -> list[ToolCall]:
        """Only the last call can still grow."""
        ended = self._ended
        ended += map(self._call, calls[len(ended) : -1])
        return [*ended[: len(calls) - 1], self._call(calls[-1])] if calls else []

    def _call(self, call: tuple[str, str]) -> ToolCall:
        return ToolCall(call[0], self._arguments.value(call[1]) or {})


def answer_part(spec: Spec | None, data: bytes, offsets: list[int]) -> Section:
    return Section("", data, offsets, "json" if isinstance(spec, JsonSpec) else "text")


def encoded(text: str) -> bytes:
    """A lone surrogate becomes bytes that no constraint allows."""
    return text.encode(errors="surrogatepass")


def refusal(allowed: bytes, rest: bytes) -> ConstraintError:
    before, after = allowed.decode(errors="replace"), rest.decode(errors="replace")
    return ConstraintError(
        f"The constraint does not allow {after[:30]!r} after {before[-30:]!r}. "
        "Pass only the generated part, without the prompt."
    )


def stops_early(data: bytes) -> Incomplete:
    return Incomplete(
        f"The output stops early, at {data.decode(errors='replace')[-40:]!r}. Pass "
        "max_new_tokens to the constraint as well, so that it ends in time."
    )
