"""The options that say what is done with a prompt, shared by `batch` and the single commands."""

from __future__ import annotations

import argparse
import math
import sys
from pathlib import Path
from typing import Any

import constrained_gen as cg
from constrained_gen import text_files
from constrained_gen.batch.old_jobs import OldJob
from constrained_gen.batch.task import Task
from constrained_gen.cli import schemas
from constrained_gen.cli.loading import positive
from constrained_gen.cli.printing import say

KINDS = ("generate", "extract", "rank")
KEY_ORDER = "required"
KEY_ORDERS = ("required", "declared", "any")

_WRITING = ("generate", "extract")


def _temperature(text: str) -> float:
    try:
        if 0 <= (value := float(text)) < math.inf:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number of 0 or more, such as 0.7, got {text!r}")


def _option(kinds: tuple[str, ...], text: str, **keywords: Any) -> tuple[Any, ...]:
    return kinds, {"help": text, "default": None, **keywords}


# By flag: the kinds of task that take it, and the keywords for argparse.
_CONSTRAINTS = {
    "--schema": _option(_WRITING, schemas.HELP),
    "--regex": _option(_WRITING, "a pattern that the whole answer matches", metavar="R"),
    "--choice": _option(KINDS, "the allowed answers", metavar="OPTION", nargs="+", action="extend"),
}
_SETTINGS = {
    "--system": _option(KINDS, "a system message; for extract, the instructions", metavar="TEXT"),
    "--examples": _option(
        ("extract",), "a file with the columns text and value", metavar="FILE", type=Path
    ),
    "--max-new-tokens": _option(
        _WRITING, "default: the room of the context", metavar="N", type=positive
    ),
    "--temperature": _option(_WRITING, "0 is greedy; more samples", metavar="T", type=_temperature),
    "--seed": _option(_WRITING, "makes sampling repeatable", metavar="N", type=int),
    "--key-order": _option(_WRITING, "of a schema's keys; default: required", choices=KEY_ORDERS),
    "--thinking": _option(_WRITING, "let a reasoning model think first", action="store_true"),
    "--thinking-tokens": _option(
        _WRITING, "think for at most N tokens; default: 256", metavar="N", type=positive
    ),
    "--thinking-tags": _option(
        _WRITING, "default: those of the chat template", metavar=("START", "END"), nargs=2
    ),
    "--reason-first": _option(
        _WRITING, "let any model reason for up to N tokens first", metavar="N", type=positive
    ),
    "--confidence": _option(_WRITING, "give each field's confidence", action="store_true"),
}


def add_options(parser: argparse.ArgumentParser, *kinds: str) -> None:
    group = parser.add_argument_group("task")
    one_of = group.add_mutually_exclusive_group(required=True)
    for target, options in ((one_of, _CONSTRAINTS), (group, _SETTINGS)):
        for flag, (takers, keywords) in options.items():
            if set(kinds) & set(takers):
                target.add_argument(flag, **keywords)
            else:
                parser.set_defaults(**{_name(flag): None})
    parser.set_defaults(task=kinds[0], fail=parser.error)


def check(args: argparse.Namespace, positional: str) -> Any:
    """Refuse what does not go together, and return the command's one positional argument."""
    # `--choice yes no PROMPT` hands the prompt to --choice.
    given = getattr(args, positional)
    if given is None and args.choice and len(args.choice) > 2:
        given = args.choice.pop()
    if given is None:
        args.fail(f"the following arguments are required: {positional.upper()}")
    for flag, (takers, _) in (_CONSTRAINTS | _SETTINGS).items():
        if args.task not in takers and getattr(args, _name(flag)) is not None:
            args.fail(f"{flag} does not apply to --task {args.task}")
    if args.key_order and args.schema is None:
        args.fail("--key-order needs --schema")
    if args.reason_first and _thinks(args):
        args.fail("--reason-first and --thinking both let the model reason; pass only one")
    return given


def text_of(args: argparse.Namespace, positional: str) -> str:
    given: str = check(args, positional)
    if given != "-":
        return given
    text = text_files.decode(sys.stdin.buffer.read() if sys.stdin else b"", "standard input")
    if not text.strip():
        raise ValueError(
            f"Standard input is empty. Pipe the {positional} in, or pass it in place of -."
        )
    return text


def build(args: argparse.Namespace, tokenizer: Any, old: OldJob | None = None) -> Task:
    """Needs no weights, so that a mistake shows at once."""
    from constrained_gen.api.constraint import compiled_of
    from constrained_gen.chat.reply_shape import thinking_switches
    from constrained_gen.chat.templates import ChatTemplate
    from constrained_gen.schema.text import distinct_options

    template = ChatTemplate(tokenizer)
    if args.system is not None and template.owner is None and args.task != "extract":
        raise ValueError(
            f"--system needs a chat template, and {args.model} has none. Put it in the prompt."
        )
    if args.task == "rank":
        return Task("rank", distinct_options(args.choice, "rank", ""), {}, args.system)
    thinking = _thinking(args, template)
    schema = None if args.schema is None else schemas.load(args.schema)
    constraint = _constraint(args, schema, tokenizer, thinking, old)
    if args.max_new_tokens:
        compiled_of(constraint).check_budget(args.max_new_tokens)
    settings = {
        "max_new_tokens": args.max_new_tokens,
        "do_sample": None if args.temperature is None else args.temperature > 0,
        "temperature": args.temperature or None,
        "seed": args.seed,
        "logprobs": args.confidence,
        "reason_first": args.reason_first,
        "chat_template_kwargs": (thinking and thinking_switches(template)) or None,
    }
    if args.task == "extract":
        task = Task("extract", constraint, settings, is_old=bool(old))
        return _extraction(args, task, schema, thinking, old)
    return Task("generate", constraint, _given(settings), args.system, bool(old))


def note_idle_seed(task: Task, samples_by_default: bool) -> None:
    if "seed" in task.settings and not task.settings.get("do_sample", samples_by_default):
        say("decoding is greedy, so --seed changes nothing; --temperature turns sampling on")


def _extraction(
    args: argparse.Namespace,
    task: Task,
    schema: Any,
    thinking: cg.Thinking | None,
    old: OldJob | None,
) -> Task:
    """A schema stays uncompiled, since `extract` chooses its layout."""
    from constrained_gen.batch.reading.examples import read_examples
    from constrained_gen.batch.writing.kinds import of_schema

    settings = task.settings | {"logprobs": True, "instructions": args.system}
    plain = task.json_schema()
    if args.examples:
        are_texts = plain is None or of_schema(plain) == "string"
        options = {"version": old.version, "known_encoding": old.examples_encoding} if old else {}
        settings["examples"] = read_examples(args.examples, are_texts, **options)
    if schema is None or old:
        return task._replace(settings=_given(settings))
    settings |= {"key_order": args.key_order, "thinking": thinking}
    # A file is read here, since other machines may not have it.
    return Task("extract", plain if isinstance(schema, str) else schema, _given(settings))


def _given(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def _constraint(
    args: argparse.Namespace,
    schema: Any,
    tokenizer: Any,
    thinking: cg.Thinking | None,
    old: OldJob | None,
) -> cg.Constraint:
    if old and args.schema is not None:
        return old.json_schema(schema, args.task, args.key_order, tokenizer, thinking)
    if old and args.regex is not None:
        return old.regex(args.regex, tokenizer, thinking)
    if args.schema is not None:
        # `extract` chooses its own order, and here its schema is only checked.
        order: Any = args.key_order or ("declared" if args.task == "extract" else KEY_ORDER)
        return cg.json_schema(schema, tokenizer, key_order=order, thinking=thinking)
    if args.regex is not None:
        return cg.regex(args.regex, tokenizer, thinking=thinking)
    return cg.choice(args.choice, tokenizer, thinking=thinking)


def _thinking(args: argparse.Namespace, template: Any) -> cg.Thinking | None:
    from constrained_gen.chat.reply_shape import shape_of

    if not _thinks(args):
        return None
    if not (tags := args.thinking_tags or shape_of(template).thinking):
        raise ValueError(
            f"The chat template of {args.model} has no tags for thinking. Name them with "
            "--thinking-tags START END, or use --reason-first N."
        )
    return cg.Thinking(tags[0], tags[1], args.thinking_tokens or cg.Thinking.max_tokens)


def _thinks(args: argparse.Namespace) -> bool:
    return bool(args.thinking or args.thinking_tokens or args.thinking_tags)


def _name(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")
