"""From rows of new tokens to Results."""

from __future__ import annotations

from dataclasses import replace
from itertools import cycle, islice
from typing import Any

from constrained_gen.api.request import Request
from constrained_gen.api.result import Result
from constrained_gen.errors import ConstraintError, Incomplete
from constrained_gen.grammar import CompiledConstraint, IncrementalParser, Output
from constrained_gen.hf.processor import session_of
from constrained_gen.vocabulary import text_tokenizer


class OutputProcessor:
    """Serves one call. Rows may be shown again and again as they grow."""

    def __init__(self, request: Request, path_reason: str | None):
        self._request = request
        self._path_reason = path_reason
        self._followers: dict[int, IncrementalParser] = {}
        self._finished: dict[int, Result] = {}

    def results(self, rows: list[list[int]], final: bool = True) -> Any:
        """In the shape that `generate` returns. Until `final`, an unfinished row is partial."""
        request = self._request
        copies = len(rows) // len(request.constraints)
        grouped: list[Any] = [
            self._finished.get(index) or self._result(index, index // copies, row, final)
            for index, row in enumerate(rows)
        ]
        if copies > 1:
            grouped = [grouped[start : start + copies] for start in range(0, len(rows), copies)]
            if request.settings.beams_run_to_the_end:
                grouped = list(map(_without_filler, grouped, request.constraints))
        return grouped[0] if request.single else grouped

    def finished(self, index: int, row: list[int]) -> None:
        """Work out ahead of `results` the Result of a row that will grow no more."""
        if index not in self._finished:
            copies = self._request.settings.value("num_return_sequences") or 1
            self._finished[index] = self._result(index, index // copies, row, final=True)

    def _result(self, index: int, prompt: int, row: list[int], final: bool) -> Result:
        request = self._request
        end = next((at for at, token in enumerate(row) if token in request.ends.eos), len(row))
        if index not in self._followers:
            self._followers[index] = self._follower(prompt)
        output, ids = self._followers[index](row[:end]), row[: end + 1]
        error = f"Generation stopped after {len(ids)} tokens, before the output was complete."
        found = Result(
            value=None,
            text=output.text,
            token_ids=ids,
            finish="truncated",
            error=error,
            reasoning=output.reasoning,
            path="stock" if self._path_reason else "fast",
            path_reason=self._path_reason,
        )
        if end < len(row):
            self._finished[index] = self._ended(found, output, prompt)
            return self._finished[index]
        if final:
            return found
        found = replace(found, finish="partial", text=output.partial_text)
        return _with_value(found, output.partial_value(), output)

    def _ended(self, truncated: Result, output: Output, prompt: int) -> Result:
        request, ids = self._request, truncated.token_ids
        try:
            result = _with_value(truncated, output.value(), output)
        except Incomplete:
            return truncated
        except ConstraintError as error:
            result = replace(truncated, error=str(error))
        # With no single favourite per step, an output that just fits was likely led there.
        just_fits = len(ids) == request.budget and not request.settings.greedy
        shaped = just_fits or self._was_shaped(prompt, ids)
        return replace(
            result, finish="closed" if shaped and request.constraints[prompt] else "complete"
        )

    def _was_shaped(self, prompt: int, ids: list[int]) -> bool:
        session = session_of(self._request.processor)
        states = session.tracker.states if session else [None]
        state = states[prompt * len(states) // len(self._request.constraints)]
        return state is not None and state.was_shaped(ids)

    def _follower(self, prompt: int) -> IncrementalParser:
        request = self._request
        if constraint := request.constraints[prompt]:
            call = session_of(request.processor)
            assert call is not None
            row = prompt * len(call.prompt) // len(request.constraints)
            return constraint.outputs.incremental_parser(
                call.prompt[row], matched=not self._path_reason
            )

        def follow(ids: list[int]) -> Output:
            text = text_tokenizer(request.tokenizer).decode(ids, skip_special_tokens=True)
            whole = text.rstrip("\ufffd")  # what a tokenizer makes of half a character
            return Output(text, lambda: text, lambda: whole, whole)

        return follow


def _with_value(result: Result, value: Any, output: Output) -> Result:
    return replace(result, value=value, error=None, calls=value if output.calling else [])


def _without_filler(beams: list[Result], constraint: CompiledConstraint | None) -> list[Result]:
    """Beam search pads out its answer when too few beams finish. The finished ones are repeated."""
    if constraint is None:
        return beams
    real = [
        one for one in beams if one.finish != "truncated" and constraint.outputs.accepts(one.text)
    ]
    return list(islice(cycle(real or beams), len(beams)))
