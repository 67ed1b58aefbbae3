"""One choice of a completion: from growing `Result`s to OpenAI's deltas, and to its message."""

from __future__ import annotations

import json
from bisect import bisect_left
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import regex

from constrained_gen.api.result import Result, ToolCall, Usage
from constrained_gen.concurrency import checkpoint
from constrained_gen.schema.replies import Calling
from constrained_gen.server.protocol import ApiError
from constrained_gen.structural.formats import call_starts, required_texts
from constrained_gen.vocabulary import Vocabulary

_CALL_HEAD = 100  # characters, beside a format's own texts and a name, before arguments begin
_UNSETTLED = '"]}0123456789.eE+-'  # what the JSON of partial arguments may end in, and later not
_HALF_CHARACTER = 3  # bytes
_IMPOSSIBLE = -9999.0  # OpenAI's logprob for minus infinity, which JSON lacks

Entry = dict[str, Any]  # of a chunk's `choices`


@dataclass(frozen=True)
class ReplyRules:
    """What the choices of a request share."""

    vocabulary: Vocabulary
    tokenizer: Any
    stop: list[str]
    has_format: bool  # whether the content is constrained
    call_start: Any  # from `call_start_pattern`


def call_start_pattern(calling: Calling | None) -> Any:
    """Matches, at least partly, an end of a text that may yet turn out to begin a call."""
    if calling is None or not calling.tools:
        return None
    starts, name = call_starts(calling.format), max(len(tool.name) for tool in calling.tools)
    length = _CALL_HEAD + name + sum(map(len, required_texts(calling.format)))
    spaced = (r"\s*+".join(map(regex.escape, "".join(text.split()))) for text in starts)
    start = rf"\s*+(?:{'|'.join(spaced)})" if starts else r"\A"
    return regex.compile(rf"{start}(?:\s*+\S){{0,{length}}}+\s*+\Z", cache_pattern=False)


class Choice:
    def __init__(self, index: int, rules: ReplyRules):
        self.index, self._rules = index, rules
        self.finish_reason: str | None = None
        self.usage, self.reasoning_tokens = Usage(), 0
        self._has_begun = self.is_closed = False
        self._content = self._reasoning = ""
        self._calls: list[dict[str, Any]] = []
        self._refusal: str | None = None
        self._logprobs: list[dict[str, Any]] | None = None
        self._scored = 0  # tokens that `_logprobs` covers

    def update(self, result: Result) -> list[Entry]:
        """The entries for what is new. Raises if the row has failed."""
        calls = result.calls or result.closed_calls
        text, stop = self._settled_text(result, bool(calls))
        is_final = stop is not None or result.finish != "partial"
        shown = used = len(result.token_ids)
        if stop is not None:
            shown, used = self._tokens_at_stop(result, stop)
            # A format that a stop string has cut short is no valid reply.
            self.finish_reason = "length" if self._rules.has_format else "stop"
        elif is_final:
            self.finish_reason = self._reason(result)
            self.is_closed = result.finish == "closed" and bool(calls or self._rules.has_format)
        elif self._rules.stop:
            shown = self._tokens_before(result, len(result.text[len(text) :].encode()))
        self.usage = Usage(result.usage.prompt_tokens, result.usage.cached_tokens, used)
        if is_final and result.reasoning:
            self.reasoning_tokens = min(self._tokens_of_reasoning(result, result.reasoning), used)

        delta = self._delta(text, result.reasoning or "", [] if stop else calls, is_final)
        if result.closed_calls and stop is None:
            # pydantic-ai runs any call that parses, whatever the reason for finishing, but it
            # drops a message or a delta that has a refusal. This delta closes the arguments.
            delta["refusal"] = self._refusal = result.error
        logprobs = self._new_logprobs(result, shown)
        entries = [] if self._has_begun else [self._entry({"role": "assistant"})]
        self._has_begun = True
        if delta or logprobs:
            entries.append(self._entry(delta, logprobs))
        if is_final:
            entries.append(self._entry({}) | self._ending())
        return entries

    def whole(self) -> dict[str, Any]:
        """The `choices` entry of a response that is not streamed."""
        message: dict[str, Any] = {"role": "assistant", "content": self._content}
        message["refusal"] = self._refusal
        if self._reasoning:
            message["reasoning_content"] = self._reasoning
        if self._calls:
            message |= {"content": None, "tool_calls": self._calls}
        logprobs = None if self._logprobs is None else {"content": self._logprobs, "refusal": None}
        return {"index": self.index, "message": message, "logprobs": logprobs} | self._ending()

    def as_one_entry(self) -> Entry:
        """All of its entries as one. Unlike `whole`, it has the words before the first call."""
        calls = [{"index": index, **call} for index, call in enumerate(self._calls)]
        texts = {"reasoning_content": self._reasoning, "content": self._content}
        return self._entry(texts | {"tool_calls": calls, "refusal": self._refusal}, self._logprobs)

    def _ending(self) -> dict[str, Any]:
        return {"finish_reason": self.finish_reason, "closed": self.is_closed}

    def _entry(self, delta: dict[str, Any], logprobs: list[Any] | None = None) -> Entry:
        scores = {"content": logprobs, "refusal": None} if logprobs else None
        return {"index": self.index, "delta": delta, "logprobs": scores, "finish_reason": None}

    def _settled_text(self, result: Result, has_calls: bool) -> tuple[str, str | None]:
        """The content as far as nothing can take it back, and the stop string that has ended it."""
        text, sent, rules = result.text, len(self._content), self._rules
        is_growing = result.finish == "partial" and not has_calls
        if has_calls:
            text = text[: text.find(result.preface) + len(result.preface)]
        elif is_growing and rules.call_start:
            call = rules.call_start.search(text, sent, partial=True)
            text = text[: call.start()] if call else text
        # The one that is complete first, as it would be if each token came by itself.
        found = [(at + len(s), at, s) for s in rules.stop if (at := text.find(s, sent)) >= 0]
        if found:
            _, at, stop = min(found)
            return text[:at], stop
        if is_growing and rules.stop:
            first = max(sent, len(text) - max(map(len, rules.stop)))
            for at in range(first, len(text)):
                if any(stop.startswith(text[at:]) for stop in rules.stop):
                    return text[:at], None
        return text, None

    def _reason(self, result: Result) -> str:
        if result.error and not result.token_ids:
            raise ApiError(result.error, "messages")
        if result.error and not result.cut_by:
            raise ApiError(result.error, status=500)
        if result.finish != "complete":
            return "length"
        return "tool_calls" if result.calls else "stop"

    def _delta(
        self, text: str, reasoning: str, calls: list[ToolCall], is_final: bool
    ) -> dict[str, Any]:
        delta: dict[str, Any] = {}
        if new := reasoning[len(self._reasoning) :]:
            delta["reasoning_content"], self._reasoning = new, reasoning
        if (new := text[len(self._content) :]) or (is_final and not text and not calls):
            delta["content"], self._content = new, text
        growing = range(max(len(self._calls) - 1, 0), len(calls))
        changes = (self._call(at, calls[at], is_final or at < len(calls) - 1) for at in growing)
        if changed := list(filter(None, changes)):
            delta["tool_calls"] = changed
        return delta

    def _call(self, index: int, call: ToolCall, is_whole: bool) -> dict[str, Any] | None:
        """Its id and name come once. A partial value only grows, and so does its JSON."""
        arguments = json.dumps(call.arguments, ensure_ascii=False)
        arguments = arguments if is_whole else arguments.rstrip(_UNSETTLED)
        if index == len(self._calls):
            function = {"name": call.name, "arguments": arguments}
            self._calls.append({"id": call.id, "type": "function", "function": function})
            return {"index": index, **self._calls[index], "function": dict(function)}
        function = self._calls[index]["function"]
        if not (new := arguments[len(function["arguments"]) :]):
            return None
        function["arguments"] = arguments
        return {"index": index, "function": {"arguments": new}}

    def _piece(self, token: int, is_first: bool = False) -> bytes:
        vocabulary = self._rules.vocabulary
        return vocabulary.spelling(token, is_first) if token < len(vocabulary) else b""

    def _spelling(self, result: Result) -> tuple[bytes, list[int]]:
        """The bytes of its tokens, and where each token begins."""
        pieces = [self._piece(token, not at) for at, token in enumerate(result.token_ids)]
        return b"".join(pieces), [0, *accumulate(map(len, pieces[:-1]))]

    def _tokens_of_reasoning(self, result: Result, reasoning: str) -> int:
        (data, starts), thought = self._spelling(result), reasoning.encode()
        return bisect_left(starts, max(data.find(thought), 0) + len(thought))

    def _tokens_at_stop(self, result: Result, stop: str) -> tuple[int, int]:
        """How many begin before the stop string, and before its end. The model may have run on."""
        data, starts = self._spelling(result)
        at = data.find(stop.encode(), max(data.rfind(result.text.encode()), 0))
        at = len(data) if at < 0 else at
        return bisect_left(starts, at), bisect_left(starts, at + len(stop.encode()))

    def _tokens_before(self, result: Result, held_bytes: int) -> int:
        count, left = len(result.token_ids), held_bytes + _HALF_CHARACTER
        while count and left > 0:
            count -= 1
            left -= len(self._piece(result.token_ids[count]))
        return count

    def _new_logprobs(self, result: Result, count: int) -> list[dict[str, Any]]:
        """Of those among the first `count` tokens that have text, which EOS has not."""
        if result.logprobs is None:
            return []
        new = []
        for at in range(self._scored, count):
            checkpoint()
            if self._piece(token := result.token_ids[at]):
                rivals = result.top_logprobs[at] if result.top_logprobs else {}
                top = [self._scored_token(*pair, not at) for pair in rivals.items()]
                own = self._scored_token(token, result.logprobs[at], not at)
                new.append(own | {"top_logprobs": top})
        self._scored = max(self._scored, count)
        self._logprobs = self._logprobs or []
        self._logprobs += new
        return new

    def _scored_token(self, token: int, logprob: float, is_first: bool) -> dict[str, Any]:
        rules, logprob = self._rules, logprob if logprob > _IMPOSSIBLE else _IMPOSSIBLE
        if self._piece(token):
            data = self._piece(token, is_first)
            return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}
        name = token < len(rules.vocabulary) and rules.tokenizer.convert_ids_to_tokens(token)
        return {"token": name or "", "logprob": logprob, "bytes": None}
