"""The contract of a sandbox, and the work that its processes do."""

from __future__ import annotations

import json
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar, NamedTuple

from constrained_gen.errors import ConstraintError
from constrained_gen.grammar import CompiledConstraint
from constrained_gen.schema.relaxing import Unenforced, relaxed
from constrained_gen.schema.replies import CallFormat, offered_tools
from constrained_gen.schema.specs import Spec
from constrained_gen.structural.compiled import compile_constraint
from constrained_gen.vocabulary import Stops, Vocabulary


class ToolSchema(NamedTuple):
    name: str
    parameters: str  # as JSON
    format: str | CallFormat
    strict: bool  # whether to refuse what cannot be enforced, or else leave it out


class Passed(NamedTuple):
    seconds: float  # of CPU time
    parameters: dict[str, Any] | None = None  # in place of a tool's own, if those did not compile
    unenforced: Sequence[Unenforced] = ()


Source = Spec | ToolSchema
Outcome = Passed | str  # the second is an error


class Target(NamedTuple):
    """What specs are compiled for."""

    vocabulary: Vocabulary
    stops: Stops
    width: int

    def compile(self, spec: Spec) -> CompiledConstraint:
        return compile_constraint(spec, self.vocabulary, "llguidance", self.stops, self.width)

    def prepare(self, spec: Spec) -> None:
        """Does all the work that a spec needs before its first token."""
        compiled = self.compile(spec)
        compiled.check_quotes()
        with suppress(ConstraintError):  # some grammars have no known shortest output
            compiled.min_tokens()

    def outcomes(self, sources: Sequence[Source]) -> Iterator[Outcome]:
        """Up to the first error."""
        for source in sources:
            start = time.process_time()
            try:
                changes = self._changes(source)
            except Exception as error:
                yield str(error) or type(error).__name__
                return
            yield Passed(time.process_time() - start, *changes)

    def _changes(self, source: Source) -> tuple[dict[str, Any] | None, list[Unenforced]]:
        if not isinstance(source, ToolSchema):
            self.prepare(source)
            return None, []
        check, parameters = partial(self._prepare_tool, source), json.loads(source.parameters)
        try:
            check(parameters)
        except Exception:
            if source.strict:
                raise
            return relaxed(parameters, check)
        return None, []

    def _prepare_tool(self, tool: ToolSchema, parameters: Mapping[str, Any]) -> None:
        (read,) = offered_tools([{"name": tool.name, "parameters": parameters}], tool.format)
        self.prepare(read.arguments)


class CompileReport(NamedTuple):
    passed: list[Passed]  # for each source that compiled
    error: str | None = None  # of the source after those
    timed_out: bool = False


class Sandbox(ABC):
    """Any thread may call it. Its processes start when needed, and end with this object."""

    at_once: ClassVar[int]  # how many threads it serves well

    def __init__(self, target: Target, seconds: float):
        self._target, self._seconds = target, seconds

    @abstractmethod
    def start(self) -> object:
        """So that the first request need not."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _outcomes(self, sources: Sequence[Source], is_wanted: Callable[[], bool]) -> list[Outcome]:
        """Those that came before the process was ended. Raises if it never began on `sources`."""

    def run(
        self, sources: Sequence[Source], is_wanted: Callable[[], bool] = lambda: True
    ) -> CompileReport:
        """Once the report is no longer wanted, the work soon ends as if it had timed out."""
        passed: list[Passed] = []
        left = self._seconds
        for outcome in self._outcomes(sources, is_wanted):
            if isinstance(outcome, str):
                return CompileReport(passed, outcome)
            if (left := left - outcome.seconds) < 0:
                break
            passed.append(outcome)
        if len(passed) == len(sources):
            return CompileReport(passed)
        limit = f"It did not compile within the limit of {self._seconds:g} s. Simplify it."
        return CompileReport(passed, limit, timed_out=True)
