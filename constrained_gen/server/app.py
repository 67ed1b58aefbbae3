"""The routes, and what belongs to HTTP: the limits, events, and clients that leave or stall."""

from __future__ import annotations

import asyncio
import json
import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import Any, Literal

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from constrained_gen.api.llm import LLM
from constrained_gen.concurrency import checkpoint
from constrained_gen.server import limits
from constrained_gen.server.access import Access
from constrained_gen.server.completions import ChatExchange, Exchange
from constrained_gen.server.protocol import ApiError
from constrained_gen.server.responses.exchange import ResponseExchange
from constrained_gen.server.responses.request import not_stored
from constrained_gen.server.service import ChatService

_logger = logging.getLogger(__name__)
_LARGE = 20_000  # bytes of a body, for all its choices, from which its work is throttled
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
}
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]


def create_app(
    llm: LLM,
    *,
    served_model_name: str | None = None,
    api_key: str | None = None,
    allowed_hosts: Collection[str] = (),
    tool_format: Literal["hermes", "llama3", "mistral", "json"] | None = None,
    max_new_tokens: int | None = None,
    max_body_bytes: int = limits.BODY_BYTES,
    max_n: int = limits.CHOICES,
    max_requests: int = limits.REQUESTS,
    max_compile_seconds: float = limits.COMPILE_SECONDS,
) -> FastAPI:
    """An ASGI app with OpenAI's routes for chats and responses. The caller closes `llm`.

    Without `served_model_name`, a request may name any model. `max_new_tokens` is the budget of a
    request that gives none; by default, that is the room of the context. Without `api_key`, a
    request may neither come from a web page nor go to a public domain, apart from `allowed_hosts`.
    """
    if not isinstance(llm, LLM):
        raise TypeError(f"create_app() takes a cg.LLM, got {type(llm).__name__}.")
    access = Access(api_key, allowed_hosts)
    _check_positive(
        max_new_tokens=max_new_tokens,
        max_body_bytes=max_body_bytes,
        max_n=max_n,
        max_requests=max_requests,
        max_compile_seconds=max_compile_seconds,
    )
    name = served_model_name or getattr(llm.model, "name_or_path", None) or "model"
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "local"}
    service = ChatService(llm, name, max_new_tokens, max_compile_seconds, max_requests, tool_format)

    def check_model(asked: str | None) -> None:
        if served_model_name and asked not in (None, name):
            message = f"This server has {name!r}, and no {asked!r:.80}."
            raise ApiError(message, "model", "model_not_found", 404)

    async def accept(request: Request, kind: type[Exchange]) -> Response:
        access.check(request)
        body = await _read_body(request, max_body_bytes)
        return _WhileConnected(partial(answer, kind, body))

    async def answer(kind: type[Exchange], body: bytes, send: Send) -> None:
        if app.state.under_way >= max_requests:
            message = f"The server has {max_requests} requests already. Try again later."
            raise ApiError(message, None, "queue_full", 429)
        app.state.under_way += 1
        try:
            exchange = await service.throttle.run(partial(kind, body), len(body) > _LARGE)
            check_model(exchange.request.model)
            if (count := exchange.request.n) > max_n:
                raise ApiError(f"The limit is {max_n}; got {count}.", "n", "invalid_value")
            await _send_reply(service, exchange, len(body) * count > _LARGE, send)
        except ApiError as error:
            raise kind.renamed(error) from None
        finally:
            app.state.under_way -= 1

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        await asyncio.to_thread(service.compiler.sandbox.start)
        yield
        service.compiler.sandbox.close()

    # FastAPI's own pages load scripts from elsewhere, and would show no schema of ours.
    app = FastAPI(title="constrained_gen", lifespan=lifespan, openapi_url=None)
    app.state.under_way = 0
    for kind in (ApiError, HTTPException):
        app.add_exception_handler(kind, _on_error)

    @app.get("/health")
    async def health() -> Response:
        return _json_response({"status": "ok"})

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        access.check(request)
        return _json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{asked:path}")
    async def model(request: Request, asked: str) -> Response:
        access.check(request)
        check_model(asked)
        return _json_response(card)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await accept(request, ChatExchange)

    @app.post("/v1/responses")
    async def responses(request: Request) -> Response:
        return await accept(request, ResponseExchange)

    @app.api_route("/v1/responses/resp_{rest:path}", methods=["GET", "POST", "DELETE"])
    @app.api_route("/v1/conversations{rest:path}", methods=["GET", "POST", "DELETE"])
    @app.api_route("/v1/chat/completions/{rest}", methods=["GET", "POST", "DELETE"])
    async def stored(request: Request) -> Response:
        access.check(request)
        raise not_stored(None, "Keep each reply, and send it back with the next request.", 404)

    return app


def _check_positive(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"{name} must be a finite number above 0, got {value!r}.")


async def _read_body(request: Request, most: int) -> bytes:
    message = f"The body is over the limit of {most:,} bytes. Send less."
    declared, body = request.headers.get("content-length", ""), bytearray()
    if declared.isdecimal() and int(declared) > most:
        raise ApiError(message, None, "request_too_large", 413)
    try:
        pieces = request.stream()
        while piece := await asyncio.wait_for(anext(pieces, b""), limits.SENDING_PAUSE):
            body += piece
            if len(body) > most:
                raise ApiError(message, None, "request_too_large", 413)
    except ClientDisconnect:
        raise ApiError("The body ends early.") from None
    except asyncio.TimeoutError:
        message = f"No more of the body came for {limits.SENDING_PAUSE} s. Send it again."
        raise ApiError(message, None, "request_timeout", 408) from None
    return bytes(body)


async def _send_reply(service: ChatService, exchange: Exchange, is_large: bool, send: Send) -> None:
    request = exchange.request
    completion = await service.prepare(request, is_large)
    if not request.stream:
        await completion.finish()

        def reply() -> Response:
            return _json_response(exchange.whole(completion))

        await _send_response(await service.throttle.run(reply, request.logprobs), send)
        return

    async def send_event(event: dict[str, Any]) -> None:
        name = f"event: {event['type']}\n" if "type" in event else ""
        body = f"{name}data: {_as_json(event)}\n\n".encode()
        await send({"type": "http.response.body", "body": body, "more_body": True})

    async with aclosing(exchange.events(completion)) as events:
        first = await anext(events)  # until then, a refusal can have its own status
        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        await send_event(first)
        try:
            async for event in events:
                await send_event(event)
        except Exception as error:
            for event in exchange.failure(_as_api_error(error)):
                await send_event(event)
    await send({"type": "http.response.body", "body": exchange.end_of_stream})


class _WhileConnected(Response):
    """Runs `work`, which sends the response, and cancels it if the client leaves or stalls."""

    def __init__(self, work: Callable[[Send], Awaitable[None]]):
        super().__init__()
        self._work = work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def listen() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        async def send_in_time(message: Message) -> None:
            timer = asyncio.get_running_loop().call_later(limits.READING_PAUSE, tasks[0].cancel)
            try:
                await send(message)
            finally:
                timer.cancel()

        tasks = [asyncio.create_task(self._respond(send_in_time)), asyncio.create_task(listen())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _respond(self, send: Send) -> None:
        try:
            await self._work(send)
        except Exception as error:
            await _send_response(_error_response(error), send)


async def _send_response(response: Response, send: Send) -> None:
    status, headers = response.status_code, response.raw_headers
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": response.body})


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.url.path:.100}. This server has "
        routes = "POST /v1/chat/completions, POST /v1/responses, GET /v1/models and GET /health."
        error = ApiError(message + routes, status=error.status_code)
    return _error_response(error)


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    _logger.error("A request failed.", exc_info=error)
    return ApiError(f"The server failed with {type(error).__name__}; see its log.", status=500)


def _error_response(error: Exception) -> Response:
    known = _as_api_error(error)
    return _json_response(known.body(), known.status)


def _json_response(data: dict[str, Any], status: int = 200) -> Response:
    # One call of `json.dumps` holds the GIL to its end, and choices with logprobs are large.
    members = (
        f"{_as_json(key)}:"
        + (f"[{','.join(map(_as_json, value))}]" if key == "choices" else _as_json(value))
        for key, value in data.items()
    )
    return Response(f"{{{','.join(members)}}}", status, _HEADERS.get(status), "application/json")


def _as_json(data: Any) -> str:
    """As ASCII: some clients split events at Unicode's own line breaks."""
    checkpoint()
    return json.dumps(data, separators=(",", ":"))
