"""From the parsed arguments to what they name: a model, a schema and a task."""

from __future__ import annotations

import argparse
import importlib.util
import re
import sys
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from constrained_gen.batch.old_jobs import CURRENT, Format
from constrained_gen.batch.task import Task
from constrained_gen.chat import building
from constrained_gen.chat.templates import ChatTemplate, shape_of, thinking_switches
from constrained_gen.cli.printing import say
from constrained_gen.grammar import CompiledConstraint
from constrained_gen.models import pretrained
from constrained_gen.schema.replies import Thinking
from constrained_gen.schema.specs import RegexSpec, Spec
from constrained_gen.schema.text import distinct_options

_CLASS = re.compile(r"(?P<module>[^{].*\.py|[\w.]+):(?P<name>[^\W\d][\w.]*)")

own_modules: list[ModuleType] = []
"""The user's code that `load_schema` ran, which other machines do not have."""


def load_tokenizer(args: argparse.Namespace) -> Any:
    pretrained.quieten()  # for the model too, which is loaded later
    return pretrained.load_tokenizer(args.model, args.revision)


def load_model(args: argparse.Namespace) -> Any:
    return pretrained.load_model(args.model, args.device, args.dtype, args.revision)


def build_task(args: argparse.Namespace, tokenizer: Any, form: Format = CURRENT) -> Task:
    """Needs no weights, so that a mistake shows at once. `form` is that of a stored job."""
    from constrained_gen.api.constraint import constraint_of  # it imports torch

    template, thinking = ChatTemplate(tokenizer), None
    if args.system is not None and template.owner is None and args.task != "extract":
        raise ValueError(
            f"--system needs a chat template, and {args.model} has none. Put it in the prompt."
        )
    if args.task == "rank":
        return Task("rank", distinct_options(args.choice, "rank", ""), {}, args.system)
    if args.thinking:
        if not (tags := args.thinking_tags or shape_of(template).thinking):
            raise ValueError(
                f"The chat template of {args.model} has no tags for thinking. Name them with "
                "--thinking-tags START END, or use --reason-first N."
            )
        thinking = Thinking(tags[0], tags[1], args.thinking_tokens or Thinking.max_tokens)
    schema = None if args.schema is None else load_schema(args.schema)
    compiled = _compile(args, schema, tokenizer, thinking, form)
    if args.max_new_tokens:
        compiled.check_budget(args.max_new_tokens)
    constraint: Any = constraint_of(compiled)
    settings = {
        "max_new_tokens": args.max_new_tokens,
        "do_sample": None if args.temperature is None else args.temperature > 0,
        "temperature": args.temperature or None,
        "seed": args.seed,
        "logprobs": args.confidence,
        "reason_first": args.reason_first,
        "chat_template_kwargs": (thinking and thinking_switches(template)) or None,
    }
    if args.task == "generate":
        return Task("generate", constraint, _given(settings), args.system)

    as_json = Task("extract", constraint, {}).json_schema()
    settings["logprobs"], settings["locale"], shown = True, args.locale, []
    if args.examples:
        from constrained_gen.batch.writing.tables import kind_of_schema
        from constrained_gen.tables.table import read_examples

        are_texts = as_json is None or kind_of_schema(as_json) == "string"
        shown = read_examples(args.examples, are_texts, form.reading)
    if schema is not None and form.compiler is None:
        # `extract` gets the schema itself, since it chooses the layout. A file's contents go in
        # place of its name, since other machines may not have it.
        constraint = as_json if isinstance(schema, str) else schema
        settings |= {"key_order": args.key_order, "thinking": thinking}
    task = Task("extract", constraint, _given(settings), instructions=args.system, examples=shown)
    return task.with_profile(args.profile) if args.profile else task


def note_idle_seed(task: Task, samples_by_default: bool) -> None:
    if "seed" in task.settings and not task.settings.get("do_sample", samples_by_default):
        say("decoding is greedy, so --seed changes nothing; --temperature turns sampling on")


def _given(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def _compile(
    args: argparse.Namespace, schema: Any, tokenizer: Any, thinking: Thinking | None, form: Format
) -> CompiledConstraint:
    spec: Spec
    if args.schema is None:
        spec = RegexSpec(args.regex) if args.choice is None else building.choice_spec(args.choice)
    elif form.compiler:
        return form.compiler.json_schema(schema, args.task, args.key_order, tokenizer, thinking)
    else:
        # `extract` chooses its own order, and here its schema is only checked.
        order = args.key_order or ("declared" if args.task == "extract" else form.key_order)
        spec = building.schema_spec(schema, key_order=order)
    if form.compiler:
        return form.compiler.build(spec, tokenizer, thinking)
    return building.build(spec, tokenizer, thinking=thinking)


def load_schema(given: str) -> Any:
    """From a file's name, JSON text or a class in Python code, to what `json_schema` takes."""
    if not (found := _CLASS.fullmatch(given)) or Path(given).is_file():
        if given.endswith(".py"):
            raise ValueError(f"Name the class too, as in {given}:Invoice.")
        return given
    source, name = found["module"], found["name"]
    is_file = source.endswith(".py")
    if is_file and not Path(source).is_file():
        raise OSError(
            f"{source} does not exist. Give a JSON or YAML file, or a Python type as in "
            "models.py:Invoice."
        )
    try:
        module = _load_module(source, is_file)
    except (Exception, SystemExit) as error:
        raise ImportError(f"Cannot import {source}: {type(error).__name__}: {error}") from error
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        own = [
            key
            for key, value in vars(module).items()
            if isinstance(value, type) and value.__module__ == module.__name__
        ]
        raise ValueError(
            f"{source} has no {name!r}. Its classes are: {', '.join(own) or 'none'}."
        ) from None


def _load_module(source: str, is_file: bool) -> ModuleType:
    folder = Path(source).resolve().parent if is_file else Path.cwd()
    sys.path.append(str(folder))  # for its neighbours; last, so that it hides no library
    before = set(sys.modules)
    module = _run_file(Path(source).resolve()) if is_file else importlib.import_module(source)
    for name in sys.modules.keys() - before:
        top = name.partition(".")[0]
        is_near = (folder / top).is_dir() or (folder / f"{top}.py").is_file()
        if top not in before and (is_near or (is_file and sys.modules[name] is module)):
            own_modules.append(sys.modules[name])
    return module


def _run_file(path: Path) -> ModuleType:
    """Under a name of its own, since a user's types.py must not replace Python's."""
    spec = importlib.util.spec_from_file_location(f"_schema_{path.stem.replace('.', '_')}", path)
    assert spec and spec.loader
    # pydantic looks the module up there, for annotations that are text.
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
