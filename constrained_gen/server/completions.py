"""The choices of a request as they run, and their form as a chat completion."""

from __future__ import annotations

import asyncio
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, ClassVar

from constrained_gen.server.choices import Choice, Entry
from constrained_gen.server.protocol import ApiError, ChatRequest, chat_request, read_object


@dataclass(frozen=True)
class Completion:
    """Each choice is a call of its own, so that it can end at a stop string by itself."""

    model: str
    choices: list[Choice]
    run: Callable[[Choice], AsyncGenerator[Entry, None]]
    warnings: list[ApiError]  # what the request asks for, and does not get

    async def finish(self) -> None:
        async with aclosing(self.entries()) as entries:
            async for _ in entries:
                pass

    async def entries(self) -> AsyncGenerator[Entry, None]:
        """Of all choices, as they come. Leaving it ends their rows."""
        news: asyncio.Queue[Entry | asyncio.Task[None]] = asyncio.Queue()

        async def follow(choice: Choice) -> None:
            async with aclosing(self.run(choice)) as entries:
                async for entry in entries:
                    news.put_nowait(entry)

        tasks = [asyncio.create_task(follow(choice)) for choice in self.choices]
        for task in tasks:
            task.add_done_callback(news.put_nowait)
        try:
            for _ in tasks:
                while isinstance(new := await news.get(), dict):
                    yield new
                new.result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)


class Exchange(ABC):
    """A request and its reply, in the form of one route."""

    request: ChatRequest
    end_of_stream: ClassVar[bytes] = b""

    @abstractmethod
    def __init__(self, body: bytes):
        """Raises `ApiError`."""

    @staticmethod
    def renamed(error: ApiError) -> ApiError:
        """With the route's names for the fields of a chat request."""
        return error

    @abstractmethod
    def whole(self, completion: Completion) -> dict[str, Any]:
        """The reply, once the completion has finished."""

    @abstractmethod
    def events(self, completion: Completion) -> AsyncGenerator[dict[str, Any], None]:
        """Runs the completion. A refusal is raised before the first event."""

    @abstractmethod
    def failure(self, error: ApiError) -> list[dict[str, Any]]:
        """The last events of a stream that has failed."""


class ChatExchange(Exchange):
    end_of_stream = b"data: [DONE]\n\n"

    def __init__(self, body: bytes):
        self.request = chat_request(read_object(body))
        self._head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time())}

    def whole(self, completion: Completion) -> dict[str, Any]:
        choices = [choice.whole() for choice in completion.choices]
        reply = {"object": "chat.completion", "model": completion.model, "choices": choices}
        return self._head | reply | _usage(completion) | _warnings(completion)

    async def events(self, completion: Completion) -> AsyncGenerator[dict[str, Any], None]:
        with_usage, once = self.request.stream_options.include_usage, _warnings(completion)
        head = self._head | {"object": "chat.completion.chunk", "model": completion.model}
        head |= {"usage": None} if with_usage else {}
        async with aclosing(completion.entries()) as entries:
            async for entry in entries:
                yield head | {"choices": [entry], **once}
                once = {}
        if with_usage:
            yield head | {"choices": [], **_usage(completion)}

    def failure(self, error: ApiError) -> list[dict[str, Any]]:
        return [error.body()]


def _warnings(completion: Completion) -> dict[str, Any]:
    found = [one.warning() for one in completion.warnings]
    return {"warnings": found} if found else {}


def _usage(completion: Completion) -> dict[str, Any]:
    usages = [choice.usage for choice in completion.choices]
    prompt, written = usages[0].prompt_tokens, sum(one.completion_tokens for one in usages)
    thought = sum(choice.reasoning_tokens for choice in completion.choices)
    usage = {
        "prompt_tokens": prompt,
        "completion_tokens": written,
        "total_tokens": prompt + written,
        "prompt_tokens_details": {"cached_tokens": min(one.cached_tokens for one in usages)},
        "completion_tokens_details": {"reasoning_tokens": thought},
    }
    return {"usage": usage}
