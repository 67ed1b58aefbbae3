"""The contract of a sandbox, and the work that its processes do."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from constrained_gen.errors import ConstraintError
from constrained_gen.grammar import CompiledConstraint
from constrained_gen.schema.specs import Spec
from constrained_gen.structural.compiled import compile_constraint
from constrained_gen.vocabulary import Stops, Vocabulary

Outcome = float | str  # the CPU seconds that a spec took, or its error


class Target(NamedTuple):
    """What specs are compiled for."""

    vocabulary: Vocabulary
    stops: Stops
    width: int

    def compile(self, spec: Spec) -> CompiledConstraint:
        return compile_constraint(spec, self.vocabulary, "llguidance", self.stops, self.width)

    def outcomes(self, specs: Sequence[Spec]) -> Iterator[Outcome]:
        """Up to the first error."""
        for spec in specs:
            start = time.process_time()
            try:
                compiled = self.compile(spec)
                compiled.check_quotes()
                with suppress(ConstraintError):  # some grammars have no known shortest output
                    compiled.min_tokens()
            except Exception as error:
                yield str(error) or type(error).__name__
                return
            yield time.process_time() - start


class CompileReport(NamedTuple):
    seconds: list[float]  # of each spec that compiled
    error: str | None = None  # of the spec after those
    timed_out: bool = False


class Sandbox(ABC):
    """Any thread may call it. Its processes start when needed, and end with this object."""

    def __init__(self, target: Target, seconds: float):
        self._target, self._seconds = target, seconds

    @abstractmethod
    def start(self) -> object:
        """So that the first request need not."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _outcomes(self, specs: Sequence[Spec]) -> list[Outcome]:
        """Those that came before the process was killed. Raises if it never began on `specs`."""

    def run(self, specs: Sequence[Spec]) -> CompileReport:
        seconds: list[float] = []
        left = self._seconds
        for outcome in self._outcomes(specs):
            if isinstance(outcome, str):
                return CompileReport(seconds, outcome)
            if (left := left - outcome) < 0:
                break
            seconds.append(outcome)
        if len(seconds) == len(specs):
            return CompileReport(seconds)
        limit = f"It did not compile within the limit of {self._seconds:g} s. Simplify it."
        return CompileReport(seconds, limit, timed_out=True)
