"""A completion, as a response or as its events."""

from __future__ import annotations

import itertools
import re
import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from constrained_gen.server.completions import Completion, Exchange
from constrained_gen.server.protocol import ApiError, read_object
from constrained_gen.server.responses.output import Event, Output
from constrained_gen.server.responses.request import as_chat_request

_PARAMS = {
    r"^messages.*": "input",
    r"^response_format.*": "text.format",
    r"^reasoning_effort$": "reasoning.effort",
    r"^max_completion_tokens$": "max_output_tokens",
    r"\.function\b|\.allowed_tools\b": "",
}
# What a response repeats of its request, with the defaults.
_ECHOED: dict[str, Any] = {
    "instructions": None,
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "text": {"format": {"type": "text"}},
    "reasoning": None,
    "max_output_tokens": None,
    "temperature": 1.0,
    "top_p": 1.0,
    "metadata": {},
}


class ResponseExchange(Exchange):
    def __init__(self, body: bytes):
        data = read_object(body)
        self.request, self._output = as_chat_request(data), Output()
        self._numbers = itertools.count()
        self._response: dict[str, Any] = {
            "id": f"resp_{secrets.token_hex(12)}",
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "output": self._output.items,
            **dict.fromkeys(["error", "incomplete_details", "usage"]),
            "store": False,
            "truncation": "disabled",
            **{
                key: usual if data.get(key) is None else data[key] for key, usual in _ECHOED.items()
            },
        }

    @staticmethod
    def renamed(error: ApiError) -> ApiError:
        if error.code == "unsupported_parameter":  # named as the client wrote it
            return error
        param = error.param
        for pattern, name in _PARAMS.items():
            param = param and re.sub(pattern, name, param)
        message = error.message.replace("max_completion_tokens", "max_output_tokens")
        return ApiError(message, param, error.code, error.status)

    def whole(self, completion: Completion) -> dict[str, Any]:
        self._begin(completion)
        (choice,) = completion.choices
        list(self._output.add(choice.as_one_entry()))
        list(self._output.finish(self._end(completion)))
        return self._response

    async def events(self, completion: Completion) -> AsyncGenerator[Event, None]:
        self._begin(completion)
        async with aclosing(completion.entries()) as entries:
            await anext(entries)  # it has only the role, and may raise a refusal
            yield self._event("created")
            yield self._event("in_progress")
            async for entry in entries:
                for event in self._output.add(entry):
                    yield self._numbered(event)
        for event in self._output.finish(status := self._end(completion)):
            yield self._numbered(event)
        yield self._event(status)

    def failure(self, error: ApiError) -> list[Event]:
        """Some clients look for the first of these, and some for the second."""
        fields = self.renamed(error).body()["error"] | {"code": "server_error"}
        self._response |= {"status": "failed", "error": fields}
        return [self._numbered(fields | {"type": "error", "error": fields}), self._event("failed")]

    def _begin(self, completion: Completion) -> None:
        self._response["model"] = completion.model
        if completion.warnings:
            self._response["warnings"] = [
                self.renamed(one).warning() for one in completion.warnings
            ]

    def _end(self, completion: Completion) -> str:
        (choice,) = completion.choices
        usage, is_cut = choice.usage, choice.finish_reason == "length"
        self._response |= {
            "status": (status := "incomplete" if is_cut else "completed"),
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "closed": choice.is_closed,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,  # those that are billed as such
                },
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": choice.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }
        return status

    def _event(self, name: str) -> Event:
        return self._numbered({"type": f"response.{name}", "response": self._response})

    def _numbered(self, event: Event) -> Event:
        return event | {"sequence_number": next(self._numbers)}
