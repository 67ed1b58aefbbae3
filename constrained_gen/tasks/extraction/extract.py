"""Texts in, values out: the arguments of `extract`, and the choice of how to read."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import replace
from functools import cache
from typing import Any

from constrained_gen.chat.prompts import Prompt
from constrained_gen.engine.engine import Engine
from constrained_gen.engine.events import Event, Events, mapped
from constrained_gen.engine.options import GenerationOptions
from constrained_gen.engine.request import Constraints, requests_for
from constrained_gen.engine.result import Result, failed
from constrained_gen.errors import Failure, UnsupportedSchema
from constrained_gen.tasks.call import Call
from constrained_gen.tasks.extraction import classification, prompts
from constrained_gen.tasks.extraction.conversion.notation import parse_locale
from constrained_gen.tasks.extraction.parts import Document
from constrained_gen.tasks.extraction.reading import Reading
from constrained_gen.tasks.extraction.schemas import schema_of_answers
from constrained_gen.tasks.extraction.texts import read_texts
from constrained_gen.tasks.generation import compile_all
from constrained_gen.tasks.reasoning import has_chat_template

_SAMPLING = ("do_sample", "temperature", "top_k", "top_p", "min_p", "generation_config")
_NOTHING = Result(value=None, text="", token_ids=[], finish="truncated")


def extraction_options(model: Any, keywords: Mapping[str, Any]) -> GenerationOptions:
    """Those of `generate`, with log-probabilities, and greedy unless the caller says otherwise."""
    if keywords.get("logprobs") is False:
        raise ValueError("extract() always gives confidences. Leave logprobs out.")
    if keywords.get("cache_salt") is not None:
        raise TypeError("extract() takes no cache_salt. cg.extract() keeps nothing between calls.")
    if keywords.get("streamer") is not None:
        raise TypeError("extract() converts its answers, so it takes no streamer. Use stream().")
    defaults: dict[str, Any] = {"logprobs": True}
    if not any(name in keywords for name in _SAMPLING):
        defaults["do_sample"] = False
    elif keywords.get("temperature"):
        defaults["do_sample"] = True
    if "generation_config" not in keywords:  # a model's own penalty works against copying
        defaults["repetition_penalty"] = 1.0
    rest = {name: value for name, value in keywords.items() if name != "locale"}
    options = GenerationOptions.parse(model, defaults | rest)
    return replace(options, locale=parse_locale(keywords.get("locale")))


def start_extraction(
    engine: Engine,
    texts: Any,
    schemas: Any,
    instructions: str | None,
    examples: Iterable[tuple[str, Any]],
    options: GenerationOptions,
    selection: prompts.Selection | None = None,
) -> Call:
    """The engine must be persistent, since later questions follow prompts that were read."""
    if any(one is None for one in (schemas if isinstance(schemas, list | tuple) else [schemas])):
        raise TypeError("extract() needs a schema. For free text, use generate().")
    if not isinstance(instructions, str | None):
        raise TypeError(f"instructions is text, got {type(instructions).__name__}.")
    if options.settings.speech:
        raise TypeError("extract() reads texts. For a speech model, use generate() with audio=.")
    is_chat = has_chat_template(engine, options)
    pairs = prompts.read_examples(examples)
    shared = selection.shared if selection else (*range(len(pairs)),)
    task = prompts.Task(instructions, pairs, shared, is_chat)
    listed, single = read_texts(texts, options.has_media)
    constraints = _compile(engine, schemas, len(listed), options)
    prompted: list[Prompt] = [text if isinstance(text, str) else "" for text in listed]
    documents = [
        Document(number, text, one.constraint, one, shared)
        for number, one in enumerate(requests_for(prompted, constraints, options))
        if isinstance(text := listed[number], str) and one.constraint
    ]
    if selection:
        chosen = selection.for_texts([one.text for one in documents])
        documents = [one._replace(shown=own) for one, own in zip(documents, chosen, strict=True)]
    is_ranked = classification.is_for_ranking(options)
    if is_ranked and all(map(classification.labels_of, {*constraints})):
        events = classification.Classification(engine, documents, task, options).events()
    else:
        events = Reading(engine, documents, task, options).events()
    copies = options.settings.copies
    refused = {
        number * copies + copy: failed(_NOTHING, *text)
        for number, text in enumerate(listed)
        if isinstance(text, Failure)
        for copy in range(copies)
    }
    schema_of = cache(lambda constraint: constraint and schema_of_answers(constraint.reply.answer))
    results = mapped(
        _after(refused, events),
        lambda at, one: replace(one, schema=schema_of(constraints[at // copies])),
    )
    return Call(results, len(listed), copies, single)


def _after(first: dict[int, Result], events: Events[Result]) -> Events[Result]:
    with closing(events):
        yield Event(first)
        yield from events


def _compile(engine: Engine, schemas: Any, count: int, options: GenerationOptions) -> Constraints:
    """Keys come in any order: in the declared one, a model that passes a key cannot go back."""
    layout = {"whitespace": "single_line"}
    try:
        return compile_all(engine, schemas, count, options, layout | {"key_order": "any"})
    except UnsupportedSchema:
        return compile_all(engine, schemas, count, options, layout | {"key_order": "declared"})
