"""From rows of new tokens to Results."""

from __future__ import annotations

import secrets
from dataclasses import replace
from functools import partial
from hashlib import blake2b
from itertools import cycle, islice
from operator import itemgetter
from typing import Any, Literal, NamedTuple

from constrained_gen import grammar
from constrained_gen.engine.encoding import EncodedCall, EncodedRequest
from constrained_gen.engine.events import Output
from constrained_gen.engine.fields import fields_of
from constrained_gen.engine.result import Result, Usage, failed
from constrained_gen.errors import ConstraintError, Failure, Incomplete
from constrained_gen.grammar import CompiledConstraint, IncrementalParser, TokenLogprobs
from constrained_gen.vocabulary import text_tokenizer

_CLOSED_CALL = (
    "The tool call was cut short {}, so its arguments may not be what the model meant. Do not run "
    "it. Ask again with a higher limit on tokens."
)
_EARLY = "Generation stopped after {} tokens, before the output was complete."
_REPEATS = (
    "Generation stopped after {} tokens, as the model only repeated itself. Reword the prompt, or "
    "set a budget if the repetition is meant."
)


class RawOutput(NamedTuple):
    """What either path knows of one output."""

    tokens: list[int]  # the new ones, perhaps with padding
    prompt: Any  # the ids before them, as the grammar saw them
    was_shaped: bool = False  # by the budget
    failure: Failure | None = None
    cached_tokens: int = 0
    logprobs: list[TokenLogprobs] | None = None


class OutputProcessor:
    """Serves one call. `path_reason` says why it is not on our runtime."""

    def __init__(self, call: EncodedCall, path_reason: str | None):
        self._call, self.path_reason = call, path_reason
        self._parsers: dict[int, IncrementalParser] = {}
        self._top_logprobs: dict[int, list[dict[int, float]]] = {}  # so far, by output
        self._ended: set[int] = set()
        self._salt = secrets.token_hex(8)  # of the ids of calls, which stay as a stream goes on

    def initial(self, index: int) -> Result:
        """An output before its first token, or why it cannot run."""
        request = self._call.request_of(index)
        raw = RawOutput([], request.ids, failure=request.failure)
        result = self._result(index, raw, final=bool(request.failure))
        del self._parsers[index]  # an encoder-decoder's grammar sees another prompt
        return result

    def refused(self) -> dict[int, Output]:
        call = self._call
        indices = call.outputs_of(at for at, one in enumerate(call.requests) if one.failure)
        return {index: Output(call.request_of(index), self.initial(index)) for index in indices}

    def parsed(self, outputs: dict[int, RawOutput], final: bool = True) -> dict[int, Output]:
        """Until `final`, an output that has not ended is partial, and one that has comes once."""
        call, results = self._call, {}
        for index, raw in outputs.items():
            if final or index not in self._ended:
                results[index] = self._result(index, raw, final)
                if results[index].finish != "partial":
                    self._ended.add(index)
                    del self._parsers[index]
                    self._top_logprobs.pop(index, None)
        if call.copies > 1 and call.settings.beams_run_to_the_end:
            for number in {index // call.copies for index in results}:
                indices, constraint = call.outputs_of([number]), call.requests[number].constraint
                beams = _without_filler([results[index] for index in indices], constraint)
                results.update(zip(indices, beams, strict=True))
        return {index: Output(call.request_of(index), one) for index, one in results.items()}

    def _result(self, index: int, given: RawOutput, final: bool) -> Result:
        call, row = self._call, self._call.request_of(index)
        ids, ending = self._trimmed(row, given, final)
        is_free_and_over = row.constraint is None and (final or ending)
        if index not in self._parsers or ending == "stop" or is_free_and_over:
            # Our runtime accepts EOS only after a whole match, so the parser need not check that.
            matched = not self.path_reason and ending != "stop"
            self._parsers[index] = self._parser(row.constraint, given.prompt, matched)
        output = self._parsers[index](ids[:-1] if ending == "eos" else ids)
        found = Result(
            value=None,
            text=output.text,
            token_ids=ids,
            finish="truncated",
            error=_EARLY.format(len(ids)),
            error_code="incomplete",
            reasoning=output.reasoning,
            path="stock" if self.path_reason else "fast",
            path_reason=self.path_reason,
            usage=Usage(len(row.ids), given.cached_tokens, len(ids)),
        )
        if given.logprobs is not None:
            found = self._with_logprobs(index, found, given.logprobs[: len(ids)])
        if given.failure:
            return failed(found, *given.failure)
        if final and not ending:
            return replace(found, cut_by="budget" if len(ids) >= row.budget else None)
        if ending == "repetition":
            return replace(found, error=_REPEATS.format(len(ids)), cut_by="repetition")
        if not ending:
            found = replace(found, finish="partial", text=output.partial_text)
            return _with_value(found, output.partial_value(), output, f"{self._salt} {index}")
        try:
            result = _with_value(found, output.value(), output, f"{self._salt} {index}")
        except Incomplete:
            return found
        except ConstraintError as error:
            result = failed(found, "invalid", str(error))
        if given.logprobs is not None and not result.error:
            fields = fields_of(row, given.prompt, ids, given.logprobs, given.was_shaped)
            result = replace(result, fields=fields)
        # Under sampling or beams, an output that uses its whole budget was likely shaped by it.
        just_fits = len(ids) == row.budget and not call.settings.greedy
        if not (row.constraint and (just_fits or given.was_shaped)):
            return replace(result, finish="complete")
        repeats = row.ends_repetition and grammar.first_repetition(ids)
        if result.calls:
            cause = "as it only repeated itself" if repeats else "to fit the token limit"
            result = replace(result, closed_calls=result.calls, calls=[])
            result = failed(result, "closed_call", _CLOSED_CALL.format(cause))
        return replace(result, finish="closed", cut_by="repetition" if repeats else "budget")

    def _with_logprobs(self, index: int, result: Result, steps: list[TokenLogprobs]) -> Result:
        """A stream unpacks each step once, since its time would otherwise grow with the square."""
        result = replace(result, logprobs=list(map(itemgetter(0), steps)))
        if not (count := self._call.options.top_logprobs):
            return result
        top = self._top_logprobs.setdefault(index, [])
        top += [dict(grammar.top_logprobs(step, count)) for step in steps[len(top) :]]
        return replace(result, top_logprobs=top[: len(steps)])

    def has_ended(self, index: int, output: RawOutput) -> bool:
        return self._trimmed(self._call.request_of(index), output, True)[1] is not None

    def _trimmed(
        self, row: EncodedRequest, given: RawOutput, final: bool
    ) -> tuple[list[int], Literal["eos", "stop", "repetition"] | None]:
        """The tokens without padding, and what ended them. "stop": a stop string or criterion."""
        call, ids = self._call, given.tokens
        end = min((ids.index(token) for token in call.eos if token in ids), default=None)
        ids = ids if end is None else ids[: end + 1]
        # Only free text is cut here, since a constraint closes a row that repeats itself.
        is_watched = row.ends_repetition and not row.constraint and (final or end is not None)
        repeated = grammar.first_repetition(ids[:end]) if is_watched else None
        has_criteria = call.settings.kwargs.get("stopping_criteria")
        if repeated and has_criteria and ids[repeated - 1] == call.pad:  # it was stopped before
            repeated = None
        if repeated:
            ids, end = ids[:repeated], None
        if final and call.stop_strings:
            whole, start = [*map(int, given.prompt), *ids], len(given.prompt)
            first = 1 if self.path_reason else max(len(ids), 1)  # our runtime stops at once
            for count in range(first, len(ids) + (end is None)):
                if call.stop_strings.end_in_last(whole, start + count):
                    return ids[:count], "stop"
        if end is not None or repeated:
            return ids, "repetition" if repeated else "eos"
        if final and has_criteria:
            padded = len(ids)
            while len(ids) > 1 and ids[-1] == call.pad:
                ids = ids[:-1]
            if len(ids) < padded or padded < row.budget:
                return ids, "stop"
        return ids, None

    def _parser(
        self, constraint: CompiledConstraint | None, prompt: Any, matched: bool
    ) -> IncrementalParser:
        if constraint:
            return constraint.outputs.incremental_parser(prompt, matched)
        decode = partial(text_tokenizer(self._call.tokenizer).decode, skip_special_tokens=True)
        settled, start, end = "", 0, 0  # the text of `ids[:end]`

        def follow(ids: list[int]) -> grammar.Output:
            """New tokens are decoded after the last ones, which decide on a space between."""
            nonlocal settled, start, end
            text = settled + decode(ids[start:])[len(decode(ids[start:end])) :]
            whole = text.rstrip("\ufffd")  # what a tokenizer makes of half a character
            if len(settled) < len(text) == len(whole):
                settled, start, end = text, end, len(ids)
            return grammar.Output(text, lambda: text, lambda: whole, whole)

        return follow


def _with_value(result: Result, value: Any, output: grammar.Output, salt: str) -> Result:
    if not output.calling:
        return replace(result, value=value, error=None, error_code=None)
    # Nine letters and digits, which is all that Mistral's templates take.
    ids = (blake2b(f"{salt} {at}".encode()).hexdigest()[:9] for at in range(len(value)))
    calls = [replace(call, id=id) for call, id in zip(value, ids, strict=True)]
    return replace(
        result, value=calls, error=None, error_code=None, calls=calls, preface=output.preface
    )


def _without_filler(beams: list[Result], constraint: CompiledConstraint | None) -> list[Result]:
    """Beam search pads out its answer when too few beams finish. The finished ones are repeated."""
    if constraint is None:
        return beams
    accepts = constraint.outputs.accepts
    real = [one for one in beams if one.finish != "truncated" and accepts(one.text)]
    return list(islice(cycle(real or beams), len(beams)))
