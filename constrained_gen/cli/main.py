"""Parsing the command line, and turning failures into one line on stderr."""

from __future__ import annotations

import argparse
import io
import math
import os
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from constrained_gen.models.pretrained import DTYPES
from constrained_gen.server import limits

_DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_KEY_VARIABLE = "CONSTRAINED_GEN_API_KEY"
_KINDS = ("generate", "extract", "rank")
_WRITING = ("generate", "extract")
_KEY_ORDERS = ("required", "declared", "any")
_SCHEMA = "a JSON or YAML file, or a Python type as in models.py:Invoice"


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    if "task" in args:
        _check_task(args)
    if args.command == "extract":
        _check_extract(args)
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8")  # Windows would write a pipe in its ANSI code page
    try:
        from constrained_gen.cli import commands, printing  # not before, so that --help is quick

        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: printing.say(str(message))
            return int(getattr(commands, args.command)(args))
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        message = " ".join(str(error).split()) or type(error).__name__
        print(f"constrained-gen: error: {message}", file=sys.stderr)
        return 1


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}. See '{self.prog} --help'.\n")


def _parser() -> _Parser:
    parser = _Parser(prog="constrained-gen", description="Constrained generation for transformers.")
    add = parser.add_subparsers(dest="command", required=True).add_parser
    generate = add("generate", help="answer one prompt under a constraint")
    _add_task(generate, ["generate"], "prompt", "text, or - to read stdin")
    _add_extract(add("extract", help="fill in a schema from a text, a file or a folder of files"))
    rank = add("rank", help="give the probability of each option, best first")
    _add_task(rank, ["rank"], "prompt", "text, or - to read stdin")
    _add_batch(add("batch", help="answer every row of a file; run it again to resume"))
    _add_labels(add("evaluate", help="say how often extract is right, on labelled texts"), False)
    _add_labels(add("fit", help="learn a profile for extract from labelled texts"), True)
    _add_review(add("review", help="write a page on which a person checks a job's values"))
    _add_serve(add("serve", help="serve a model with OpenAI's chat API"))
    check = add("check", help="say whether and how a schema is enforced")
    check.add_argument("schema", metavar="SCHEMA", help=_SCHEMA)
    check.add_argument("--key-order", choices=_KEY_ORDERS, default="required")
    _add_model(add("doctor", help="check a model's ids, placement and kernels"), is_positional=True)
    return parser


def _number(kind: type, fits: Callable[[float], bool], expected: str, text: str) -> Any:
    with suppress(ValueError):
        if (kind is float or text.isdecimal()) and fits(kind(text)):
            return kind(text)
    raise argparse.ArgumentTypeError(f"expected {expected}, got {text!r}")


def _key(text: str) -> str:
    if not (text.strip() and text.isascii()):
        raise argparse.ArgumentTypeError(f"it, or ${_KEY_VARIABLE}, is empty or not ASCII")
    return text


_count = partial(_number, int, lambda value: value >= 1, "a whole number of 1 or more")
_port = partial(_number, int, lambda value: value <= 65535, "a port from 0 to 65535")
_seconds = partial(_number, float, lambda value: 0 < value < math.inf, "a number above 0")
_share = partial(_number, float, lambda value: 0 < value < 1, "a share such as 0.05")
_temperature = partial(
    _number, float, lambda value: 0 <= value < math.inf, "a number of 0 or more, such as 0.7"
)


def _add_task(
    parser: _Parser, kinds: Sequence[str], noun: str, text: str, without: Sequence[str] = ()
) -> None:
    """The input, which the usage calls `noun`, and the options for tasks of these `kinds`."""
    parser.add_argument("input", metavar=noun.upper(), nargs="?", help=text)
    group = parser.add_argument_group("task")
    one_of = group.add_mutually_exclusive_group(required=True)
    takers: dict[str, Sequence[str]] = {}  # by flag, the kinds of task to which it applies

    def add(flag: str, text: str, tasks: Sequence[str] = _WRITING, **keywords: Any) -> None:
        takers[flag] = tasks
        parser.set_defaults(**{_name(flag): None})
        if set(kinds) & set(tasks) and flag not in without:
            target = one_of if flag in ("--schema", "--regex", "--choice") else group
            target.add_argument(flag, help=text, **keywords)

    add("--schema", _SCHEMA)
    add("--regex", "a pattern that the whole answer matches", metavar="R")
    add("--choice", "the allowed answers", _KINDS, metavar="OPTION", nargs="+", action="extend")
    add("--system", "a system message; for extract, the instructions", _KINDS, metavar="TEXT")
    add(
        "--examples",
        "a file with the columns text and value",
        ["extract"],
        metavar="FILE",
        type=Path,
    )
    add("--profile", "what fit wrote", ["extract"], metavar="FILE", type=Path)
    add("--locale", "of the text's numbers and dates, such as de or en_GB", ["extract"])
    add("--max-new-tokens", "default: the room of the context", metavar="N", type=_count)
    add("--temperature", "0 is greedy; more samples", metavar="T", type=_temperature)
    add("--seed", "makes sampling repeatable", metavar="N", type=int)
    add("--key-order", "of a schema's keys; default: required", choices=_KEY_ORDERS)
    add("--thinking", "let a reasoning model think first", action="store_true")
    add("--thinking-tokens", "think for at most N tokens; default: 256", metavar="N", type=_count)
    add("--thinking-tags", "default: those of the chat template", metavar=("START", "END"), nargs=2)
    add("--reason-first", "let any model reason for up to N tokens first", metavar="N", type=_count)
    add("--confidence", "give each field's confidence", action="store_true")
    parser.set_defaults(task=kinds[0], takers=takers, noun=noun, file=None, fail=parser.error)
    _add_model(parser)


def _check_task(args: argparse.Namespace) -> None:
    """Refuse what does not go together."""
    # `--choice yes no PROMPT` hands the prompt to --choice.
    if args.input is None and args.file is None:
        if not (args.choice and len(args.choice) > 2):
            args.fail(f"the following arguments are required: {args.noun.upper()}")
        args.input = args.choice.pop()
    for flag, takers in args.takers.items():
        if args.task not in takers and getattr(args, _name(flag)) is not None:
            args.fail(f"{flag} does not apply to --task {args.task}")
    if args.key_order and args.schema is None:
        args.fail("--key-order needs --schema")
    args.thinking = bool(args.thinking or args.thinking_tokens or args.thinking_tags)
    if args.reason_first and args.thinking:
        args.fail("--reason-first and --thinking both let the model reason; pass only one")


def _add_extract(parser: _Parser) -> None:
    _add_task(parser, ["extract"], "text", "the text, or - to read stdin")
    add = parser.add_argument_group("files").add_argument
    add("--file", metavar="PATH", type=Path, help="PDF, DOCX, HTML, .eml, text, or a folder")
    add("--output", metavar="OUT", type=Path, help="a row per file, as batch writes it; resumes")
    add("--retry-failed", action="store_true", help="make the failed rows again")
    of_batch = "column template sheet header_line encoding batch_size ray workers"
    parser.set_defaults(documents=True, **dict.fromkeys(of_batch.split()))


def _check_extract(args: argparse.Namespace) -> None:
    if args.file and args.input is not None:
        args.fail("pass either TEXT or --file; for several files, give their folder")
    if args.output and not args.file:
        args.fail("--output needs --file PATH; for the rows of a table, use batch")
    if args.retry_failed and not args.output:
        args.fail("--retry-failed needs --output")
    if args.file and os.path.isdir(args.file) and not args.output:
        args.fail("a folder needs --output, such as --output out.jsonl")
    # TEXT never opens a file, since a script may pass on what a stranger wrote.
    text = args.input or ""
    is_path = os.path.exists(text) and re.search(r"\w[./\\]|[/\\]\w", text)
    if is_path or re.fullmatch(r"[^\s:]+\.(pdf|docx?|html?|eml|txt)", text, re.IGNORECASE):
        args.fail(f"{text!r} looks like a file; pass it with --file, or on stdin if it is the text")
    if text != "-" and os.path.exists(text):
        print(f"constrained-gen: taking {text!r} as the text; a path needs --file", file=sys.stderr)


def _name(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")


def _add_model(parser: _Parser, is_positional: bool = False) -> None:
    add = parser.add_argument_group("model").add_argument
    kinds = "a Hub name, folder or LoRA folder"
    if is_positional:
        add("model", metavar="MODEL", help=kinds)
    else:
        add("--model", default=_DEFAULT_MODEL, help=f"{kinds}; default: %(default)s")
    add("--revision", metavar="REF", help="a branch, tag or commit on the Hub")
    add(
        "--dtype",
        choices=DTYPES,
        help="default: auto, which is the checkpoint's own unless the device is slow in it",
    )
    add("--device", help="default: auto, which is cuda, else mps, else cpu")


def _add_batch(parser: _Parser) -> None:
    parser.epilog = (
        "Exit status: 0 every row is complete, 1 the job stopped, 3 some rows failed, 4 none "
        "failed but some were closed by the budget."
    )
    add = parser.add_argument
    add("--output", metavar="OUT", type=Path, required=True, help="a .jsonl, .csv or .parquet file")
    add("--task", choices=_KINDS, help="the command to run on each row; default: generate")
    add("--retry-failed", action="store_true", help="make the failed rows again")

    reading = parser.add_argument_group("input")
    add, source = reading.add_argument, reading.add_mutually_exclusive_group()
    source.add_argument("--column", metavar="NAME", help="holds the prompts; default: prompt")
    source.add_argument("--template", metavar="TEXT", help="a prompt with {column} in it")
    _add_table(add)
    add("--documents", action="store_true", help="read each file as one text, even a .txt or .csv")

    _add_task(parser, _KINDS, "input", "CSV, TSV, .xlsx, JSON(L), Parquet, a document or a folder")
    add = parser.add_argument_group("running").add_argument
    add("--batch-size", metavar="N", type=_count, help="rows at once; default: all that fit")
    add("--ray", metavar="ADDRESS", nargs="?", const="local", help="default: start a local Ray")
    add("--workers", metavar="N", type=_count, help="with --ray; default: one per GPU, or one")


def _add_table(add: Callable[..., object]) -> None:
    add("--sheet", metavar="NAME", help="default: the one that has the column")
    add("--header-line", metavar="N", type=_count, help="default: the first that has the column")
    add("--encoding", metavar="NAME", help="such as cp1251; default: detected")


def _add_labels(parser: _Parser, is_fit: bool) -> None:
    add, without = parser.add_argument, ["--confidence"]
    if is_fit:
        add("--output", metavar="OUT", type=Path, required=True, help="the profile, a .json file")
        add("--max-error", metavar="SHARE", type=_share, help="among fields that are not flagged")
        without += ["--examples", "--profile"]
    else:
        add("--output", metavar="OUT", type=Path, help="the report, as an .html page")
    add = parser.add_argument_group("labels").add_argument
    add("--column", metavar="NAME", help="holds the texts; default: text, or else file")
    _add_table(add)
    _add_task(parser, ["extract"], "labels", "JSON Lines, CSV or .xlsx", without)


def _add_review(parser: _Parser) -> None:
    add, one_of = parser.add_argument, parser.add_mutually_exclusive_group(required=True)
    add("input", metavar="RESULTS", type=Path, help="the output of extract or batch")
    one_of.add_argument("--schema", help=f"that of the job: {_SCHEMA}")
    one_of.add_argument("--regex", metavar="R")
    one_of.add_argument("--choice", metavar="OPTION", nargs="+", action="extend")
    add("--output", metavar="OUT", type=Path, required=True, help="the page, an .html file")


def _add_serve(parser: _Parser) -> None:
    _add_model(parser)

    def add(flag: str, metavar: str | None, text: str, **keywords: Any) -> None:
        parser.add_argument(flag, metavar=metavar, help=text, **keywords)

    def number(flag: str, metavar: str, text: str, kind: Any, default: float) -> None:
        add(flag, metavar, f"{text}; default: {default}", type=kind, default=default)

    key, formats = os.environ.get(_KEY_VARIABLE), ("hermes", "llama3", "mistral", "json")
    add("--host", "HOST", "default: %(default)s, this machine only", default="127.0.0.1")
    number("--port", "PORT", "0 takes a free one", _port, 8000)
    add(
        "--api-key",
        "KEY",
        f"clients must send it; default: ${_KEY_VARIABLE}",
        type=_key,
        default=key,
    )
    add(
        "--allowed-hosts",
        "NAME",
        "without a key: domains of this server, and of web pages that may use it",
        nargs="+",
        default=(),
    )
    add("--served-model-name", "NAME", "requests must name it; default: any name")
    add("--tool-format", None, "default: read from the chat template", choices=formats)
    add("--max-memory", "SIZE", "for the KV cache, such as 2GB")
    add(
        "--max-new-tokens",
        "N",
        "for a request that gives no limit; default: the room of the context",
        type=_count,
    )
    number("--max-body-bytes", "N", "a larger body gets 413", _count, limits.BODY_BYTES)
    number("--max-n", "N", "more choices get 400", _count, limits.CHOICES)
    number("--max-requests", "N", "running or waiting; more get 429", _count, limits.REQUESTS)
    number(
        "--max-compile-seconds", "S", "a slower schema gets 400", _seconds, limits.COMPILE_SECONDS
    )
