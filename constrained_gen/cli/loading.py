"""The options that name a model, shared by the commands."""

from __future__ import annotations

import argparse
from typing import Any

from constrained_gen.models import pretrained

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def add_model_options(parser: argparse.ArgumentParser, positional: bool = False) -> None:
    add, kinds = (
        parser.add_argument_group("model").add_argument,
        "a Hub name, folder or LoRA folder",
    )
    if positional:
        add("model", metavar="MODEL", help=kinds)
    else:
        add("--model", default=DEFAULT_MODEL, help=f"{kinds}; default: %(default)s")
    add("--revision", metavar="REF", help="a branch, tag or commit on the Hub")
    add(
        "--dtype",
        choices=("auto", "float32", "bfloat16", "float16"),
        help="default: float32 on a CPU, else auto, which is the checkpoint's own",
    )
    add("--device", help="default: cuda when there is one, else cpu")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, got {text!r}")
    return int(text)


def load_tokenizer(args: argparse.Namespace) -> Any:
    pretrained.quieten()
    return pretrained.load_tokenizer(args.model, args.revision)


def load_processor(args: argparse.Namespace) -> Any:
    """For a model that takes images or audio; else the tokenizer."""
    pretrained.quieten()
    return pretrained.load_processor(args.model, args.revision)


def load_model(args: argparse.Namespace) -> Any:
    pretrained.quieten()
    return pretrained.load_model(args.model, args.device, args.dtype, args.revision)
