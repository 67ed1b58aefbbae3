"""`constrained-gen serve`: OpenAI's chat API, until a signal comes."""

from __future__ import annotations

import argparse
import atexit
import gc
import math
import os
import signal
import socket
import sys
import warnings
from contextlib import suppress
from typing import Any

import constrained_gen as cg
from constrained_gen.cli import loading
from constrained_gen.server import limits

_KEY_VARIABLE = "CONSTRAINED_GEN_API_KEY"
_LIMITS = {
    "max_body_bytes": (limits.BODY_BYTES, "a larger body gets 413"),
    "max_n": (limits.CHOICES, "more choices get 400"),
    "max_requests": (limits.REQUESTS, "running or waiting; more get 429"),
}


def register(commands: Any) -> None:
    parser = commands.add_parser("serve", help="serve a model with OpenAI's chat API")
    loading.add_model_options(parser)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="default: %(default)s, this machine only")
    add("--port", type=_port, default=8000, help="0 takes a free one; default: %(default)s")
    add(
        "--api-key",
        metavar="KEY",
        type=_key,
        default=os.environ.get(_KEY_VARIABLE),
        help=f"clients must send it; default: ${_KEY_VARIABLE}",
    )
    add(
        "--allowed-hosts",
        metavar="NAME",
        nargs="+",
        default=(),
        help="without a key: domains of this server, and of web pages that may use it",
    )
    add("--served-model-name", metavar="NAME", help="requests must name it; default: any name")
    add(
        "--tool-format",
        choices=("hermes", "llama3", "mistral", "json"),
        help="default: read from the chat template",
    )
    add("--max-memory", metavar="SIZE", help="for the KV cache, such as 2GB")
    add(
        "--max-new-tokens",
        metavar="N",
        type=loading.positive,
        help="for a request that gives no limit; default: the room of the context",
    )
    for name, (default, text) in _LIMITS.items():
        flag, text = f"--{name.replace('_', '-')}", f"{text}; default: %(default)s"
        add(flag, metavar="N", type=loading.positive, default=default, help=text)
    add(
        "--max-compile-seconds",
        metavar="S",
        type=_seconds,
        default=limits.COMPILE_SECONDS,
        help="a slower schema gets 400; default: %(default)s",
    )
    parser.set_defaults(run=run)


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"expected a port from 0 to 65535, got {text!r}")
    return int(text)


def _key(text: str) -> str:
    if not (text.strip() and text.isascii()):
        raise argparse.ArgumentTypeError(f"it, or ${_KEY_VARIABLE}, is empty or not ASCII")
    return text


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number above 0, got {text!r}")


def run(args: argparse.Namespace) -> int:
    try:
        import uvicorn
    except ImportError as error:
        raise ImportError("serve needs uvicorn. In a clone, run: pip install '.[serve]'") from error
    from constrained_gen.server import create_app

    # The address comes before the weights, so that a mistake in it shows at once.
    with _bound(args.host, args.port) as listener, _load(args) as llm:
        names = [*_LIMITS, "max_compile_seconds", "served_model_name", "tool_format"]
        names += ["max_new_tokens", "api_key", "allowed_hosts"]
        app = create_app(llm, **{name: getattr(args, name) for name in names})
        # Those about a client's schema would fill the log, and Python remembers each text.
        warnings.simplefilter("ignore", UserWarning)
        gc.freeze()  # or each full collection would walk all of torch and transformers
        atexit.register(gc.unfreeze)  # or Triton reports leaks
        # uvicorn lets requests end, and then raises the signal once more.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        listener.listen(socket.SOMAXCONN)
        host, port = listener.getsockname()[:2]
        address = f"[{host}]" if ":" in host else host
        print(f"Serving {args.model} at http://{address}:{port}/v1", file=sys.stderr, flush=True)
        uvicorn.Server(uvicorn.Config(app)).run([listener])
    return 0


def _bound(host: str, port: int) -> socket.socket:
    """It does not listen yet, so clients are refused and not kept waiting while the model loads."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = found[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise OSError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Pass another --host or --port."
        ) from error
    return listener


def _load(args: argparse.Namespace) -> cg.LLM:
    from constrained_gen.chat.templates import ChatTemplate

    tokenizer = loading.load_processor(args)
    if ChatTemplate(tokenizer).owner is None:
        raise ValueError(f"{args.model} has no chat template. Serve a model that is made for chat.")
    llm = cg.LLM(loading.load_model(args), tokenizer, max_memory=args.max_memory)
    # The first call builds tables and imports libraries, which no client should wait for.
    llm.generate("Is ice cold?", {"type": "boolean"})
    return llm
