"""The options that name a model and a constraint, shared by the commands."""

from __future__ import annotations

import argparse
from typing import Any

import constrained_gen as cg
from constrained_gen.models import pretrained

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def add_options(parser: argparse.ArgumentParser) -> None:
    kind = parser.add_mutually_exclusive_group(required=True)
    kind.add_argument("--schema", metavar="FILE", help="a JSON or YAML schema")
    kind.add_argument("--regex", metavar="R", help="a pattern that the whole answer matches")
    kind.add_argument(
        "--choice", metavar="OPTION", nargs="+", action="extend", help="the allowed answers"
    )
    parser.add_argument("--model", default=DEFAULT_MODEL, help="default: %(default)s")
    parser.add_argument("--device", help="default: cuda when there is one, else cpu")
    parser.add_argument("--max-new-tokens", metavar="N", type=positive, help="default: 512")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, got {text!r}")
    return int(text)


def build_constraint(args: argparse.Namespace, tokenizer: Any) -> cg.Constraint:
    if args.schema is not None:
        return cg.json_schema(args.schema, tokenizer)
    if args.regex is not None:
        return cg.regex(args.regex, tokenizer)
    return cg.choice(args.choice, tokenizer)


def load_tokenizer(name: str) -> Any:
    pretrained.quieten()
    return pretrained.load_tokenizer(name)


def load_model(name: str, device: str | None = None) -> Any:
    pretrained.quieten()
    return pretrained.load_model(name, device)


def load(name: str, device: str | None = None) -> tuple[Any, Any]:
    """The model, on the GPU when there is one, and its tokenizer."""
    tokenizer = load_tokenizer(name)
    return load_model(name, device), tokenizer
