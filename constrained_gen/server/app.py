"""The routes, and what belongs to HTTP: who may ask, the limits, events and clients that leave."""

from __future__ import annotations

import asyncio
import hashlib
import hmac
import json
import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import aclosing, asynccontextmanager
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import Any, Literal
from urllib.parse import urlsplit

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from constrained_gen.api.llm import LLM
from constrained_gen.server import limits
from constrained_gen.server.completions import ChatService
from constrained_gen.server.protocol import ApiError, ChatRequest, overloaded, read_request

_logger = logging.getLogger(__name__)
_LARGE_BODY = 100_000  # bytes, from which it is read on a thread
# Nobody can register a domain under these.
_PRIVATE_SUFFIXES = (".localhost", ".local", ".internal", ".home.arpa")
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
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
    """An ASGI app with OpenAI's routes for chat completions. Closing `llm` is left to the caller.

    Without `served_model_name`, a request may name any model. `max_new_tokens` is the budget of a
    request that gives none; by default, that is the room of the context. Without `api_key`, a
    request may neither come from a web page nor go to a public domain, apart from `allowed_hosts`.
    """
    if not isinstance(llm, LLM):
        raise TypeError(f"create_app() takes a cg.LLM, got {type(llm).__name__}.")
    if api_key is not None and not (api_key.strip() and api_key.isascii()):
        raise ValueError("The API key is empty or not ASCII. Give another, or leave it out.")
    if (hosts := _host_names(allowed_hosts)) and api_key:
        raise ValueError("With an API key, every host is allowed. Leave the allowed hosts out.")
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
    under_way = 0

    def check_access(request: Request) -> None:
        if api_key is None:
            _check_origin(request, hosts)
        else:
            _check_key(request, api_key)

    def check_model(asked: str | None) -> None:
        if served_model_name and asked not in (None, name):
            message = f"This server has {name!r}, and no {asked!r:.80}."
            raise ApiError(message, "model", "model_not_found", 404)

    async def answer(chat: ChatRequest, send: Send) -> None:
        nonlocal under_way
        if under_way >= max_requests:
            raise overloaded(f"{max_requests} requests")
        under_way += 1
        try:
            await _send_completion(service, chat, send)
        finally:
            under_way -= 1

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        await asyncio.to_thread(service.compiler.sandbox.start)
        yield
        service.compiler.sandbox.close()

    # FastAPI's own pages load scripts from elsewhere, and would show no schema of ours.
    app = FastAPI(title="constrained_gen", lifespan=lifespan, openapi_url=None)
    for kind in (ApiError, HTTPException):
        app.add_exception_handler(kind, _on_error)

    @app.get("/health")
    async def health() -> Response:
        return _json_response({"status": "ok"})

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        check_access(request)
        return _json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{asked:path}")
    async def model(request: Request, asked: str) -> Response:
        check_access(request)
        check_model(asked)
        return _json_response(card)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        check_access(request)
        body = await _read_body(request, max_body_bytes)
        is_large = len(body) > _LARGE_BODY
        chat = await asyncio.to_thread(read_request, body) if is_large else read_request(body)
        check_model(chat.model)
        if chat.n > max_n:
            raise ApiError(f"The limit is {max_n}; got {chat.n}.", "n", "invalid_value")
        return _WhileConnected(lambda send: answer(chat, send))

    return app


def _check_positive(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"{name} must be a finite number above 0, got {value!r}.")


def _check_key(request: Request, key: str) -> None:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    # Digests have one length, so the time tells nothing of the key's either.
    ours, theirs = (hashlib.sha256(text.strip().encode()).digest() for text in (key, given))
    if not (hmac.compare_digest(ours, theirs) and scheme.lower() == "bearer"):
        message = "The API key is missing or wrong. Send it as Authorization: Bearer KEY."
        raise ApiError(message, None, "invalid_api_key", 401)


def _host_names(given: Collection[str]) -> frozenset[str]:
    if isinstance(given, str):
        raise TypeError(f"allowed_hosts takes a list of names, such as [{given!r:.60}].")
    for name in given:
        if not name or "*" in name or _host_of(f"//{name}") != name.lower():
            raise ValueError(
                f"An allowed host is a bare name, such as llm.example.com; got {name!r:.60}."
            )
    return frozenset(map(str.lower, given))


def _check_origin(request: Request, allowed: frozenset[str]) -> None:
    """Keeps web pages away from a server that has no key.

    A browser lets any page post to any address, and says in `Origin` which page does. A page can
    also point its own domain at this machine, and then `Host` names that domain.
    """
    host, origin = request.headers.get("host", ""), request.headers.get("origin")
    name = _host_of(f"//{host}")
    is_private = "." not in name or name.endswith(_PRIVATE_SUFFIXES) or _address(name) is not None
    if not (is_private or name in allowed):
        raise _forbidden(f"for the host {host!r:.80}")
    if origin is None or origin.lower() in (f"http://{host.lower()}", f"https://{host.lower()}"):
        return
    address = _address(name := _host_of(origin))
    if not (name == "localhost" or (address and address.is_loopback) or name in allowed):
        raise _forbidden(f"from the page {origin!r:.80}")


def _host_of(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return "invalid."


def _address(name: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(name)
    except ValueError:
        return None


def _forbidden(what: str) -> ApiError:
    message = (
        f"This server has no API key, so it takes no request {what}. Start it with --api-key, or "
        "with that name in --allowed-hosts."
    )
    return ApiError(message, None, "forbidden_origin", 403)


async def _read_body(request: Request, most: int) -> bytes:
    message = f"The body is over the limit of {most:,} bytes. Send less."
    declared, body = request.headers.get("content-length", ""), bytearray()
    if declared.isdecimal() and int(declared) > most:
        raise ApiError(message, None, "request_too_large", 413)
    try:
        async for piece in request.stream():
            body += piece
            if len(body) > most:
                raise ApiError(message, None, "request_too_large", 413)
    except ClientDisconnect:
        raise ApiError("The body ends early.") from None
    return bytes(body)


async def _send_completion(service: ChatService, chat: ChatRequest, send: Send) -> None:
    completion = await service.prepare(chat)
    if not chat.stream:
        await _send_response(_json_response(await completion.whole()), send)
        return

    async def send_event(data: bytes, more: bool = True) -> None:
        await send(
            {"type": "http.response.body", "body": b"data: %b\n\n" % data, "more_body": more}
        )

    async with aclosing(completion.chunks(chat.stream_options.include_usage)) as chunks:
        first = await anext(chunks)  # until then, a refusal can have its own status
        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        await send_event(_encoded(first))
        try:
            async for chunk in chunks:
                await send_event(_encoded(chunk))
        except Exception as error:
            await send_event(_encoded(_as_api_error(error).body()))
    await send_event(b"[DONE]", more=False)


class _WhileConnected(Response):
    """Runs `work`, which sends the response, and cancels it if the client leaves first."""

    def __init__(self, work: Callable[[Send], Awaitable[None]]):
        super().__init__()
        self._work = work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def listen() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        tasks = [asyncio.create_task(self._respond(send)), asyncio.create_task(listen())]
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
        routes = "POST /v1/chat/completions, GET /v1/models and GET /health."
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


def _json_response(data: Any, status: int = 200) -> Response:
    return Response(_encoded(data), status, _HEADERS.get(status), "application/json")


def _encoded(data: Any) -> bytes:
    """As ASCII: some clients split events at Unicode's own line breaks."""
    return json.dumps(data, separators=(",", ":")).encode()
