"""Texts in, values out: we write the prompt and choose how to decode."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, NamedTuple

from constrained_gen.chat.prompts import Prompt
from constrained_gen.chat.templates import message
from constrained_gen.engine.engine import Engine
from constrained_gen.engine.events import Event, Events, Generation, Output, collected, mapped
from constrained_gen.engine.options import GenerationOptions
from constrained_gen.engine.request import Constraints, Request, ScoreRequest
from constrained_gen.errors import ConstraintError, UnsupportedSchema
from constrained_gen.grammar import CompiledConstraint
from constrained_gen.hf.settings import Settings
from constrained_gen.schema.specs import JsonSpec
from constrained_gen.schema.text import is_unicode
from constrained_gen.schema.view import SchemaView, closed
from constrained_gen.structural.compiled import compile_constraint
from constrained_gen.tasks.bare_values import AnswerObjects
from constrained_gen.tasks.call import Call
from constrained_gen.tasks.extraction import classification
from constrained_gen.tasks.extraction import prompts as wording
from constrained_gen.tasks.extraction.classification import Classification, labels_of
from constrained_gen.tasks.extraction.grounding import copied_fields
from constrained_gen.tasks.extraction.prompts import Example, ExtractionPrompt
from constrained_gen.tasks.extraction.revision import VALUE_ENDS, VALUE_TOKENS, Revision, Rules
from constrained_gen.tasks.generation import compile_all, generate
from constrained_gen.tasks.reasoning import has_chat_template

_SAMPLING = ("do_sample", "temperature", "top_k", "top_p", "min_p", "generation_config")
_PROBING = {
    "max_new_tokens": VALUE_TOKENS,
    "stop_strings": VALUE_ENDS,
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "repetition_penalty": 1.0,
}
_TOKENS_PER_ROUND = 2**22  # of prompts that are looked at again, each of which is a list of ids


def extraction_options(model: Any, keywords: Mapping[str, Any]) -> GenerationOptions:
    """Those of `generate`, with log-probabilities, and greedy unless the caller says otherwise."""
    if keywords.get("logprobs") is False:
        raise ValueError("extract() always gives confidences. Leave logprobs out.")
    if keywords.get("cache_salt") is not None:
        raise TypeError("extract() takes no cache_salt. cg.extract() keeps nothing between calls.")
    if keywords.get("streamer") is not None:
        raise TypeError("extract() may revise an answer, so it takes no streamer. Use stream().")
    defaults: dict[str, Any] = {"logprobs": True}
    if not any(name in keywords for name in _SAMPLING):
        defaults["do_sample"] = False
    elif keywords.get("temperature"):
        defaults["do_sample"] = True
    if "generation_config" not in keywords:  # a model's own penalty works against copying
        defaults["repetition_penalty"] = 1.0
    return GenerationOptions.parse(model, {**defaults, **keywords})


def start_extraction(
    engine: Engine,
    texts: str | Sequence[str],
    schemas: Any,
    instructions: str | None,
    examples: Iterable[tuple[str, Any]],
    options: GenerationOptions,
) -> Call:
    """The engine must be persistent, since values are probed after a prompt that was read."""
    listed = _texts(texts)
    if any(one is None for one in (schemas if isinstance(schemas, list | tuple) else [schemas])):
        raise TypeError("extract() needs a schema. For free text, use generate().")
    if not isinstance(instructions, str | None):
        raise TypeError(f"instructions is text, got {type(instructions).__name__}.")
    given = wording.read_examples(examples)
    if "source" not in options.given:
        options = replace(options, source=tuple(listed))
    originals = _compile(engine, schemas, len(listed), options)
    is_chat = has_chat_template(engine, options)
    writer = _Writer(instructions, given, is_chat, bool(options.reason_first))
    if listed and classification.is_for_ranking(options) and all(map(labels_of, {*originals})):
        prompts = {one: writer.for_labels(one) for one in {*originals} if one}
        generation = Classification(engine, listed, originals, prompts, options).generation()
    else:
        generation = _Extraction(engine, listed, originals, writer, options).generation()
    return Call(generation, isinstance(texts, str))


class _Writer(NamedTuple):
    instructions: str | None
    examples: list[Example]
    is_chat: bool
    reasons_first: bool

    def for_labels(self, constraint: CompiledConstraint) -> ExtractionPrompt:
        labels = labels_of(constraint)
        by_value = {json.dumps(one.value): label for label, one in labels.items()}
        replies = []
        for index, (text, value) in enumerate(self.examples):
            if (label := by_value.get(json.dumps(value))) is None:
                raise ValueError(f"The value of example {index}, {value!r:.60}, is no option.")
            replies.append((text, label))
        spec = _json_spec(constraint)
        notes = SchemaView(spec).notes if spec else ""
        head = wording.for_options(labels, self.instructions, notes)
        return ExtractionPrompt(head, replies, self.is_chat, False)

    def for_values(
        self, constraint: CompiledConstraint, original: CompiledConstraint
    ) -> tuple[ExtractionPrompt, Rules | None]:
        spec, is_bare = _json_spec(constraint), constraint is not original
        replies = [self._reply(constraint, is_bare, *pair) for pair in enumerate(self.examples)]
        if spec is None or constraint.calling:
            return ExtractionPrompt(self.instructions or "", replies, self.is_chat, False), None
        view = SchemaView(spec)
        head = wording.for_schema(view.text(), self.instructions, is_bare or view.is_bare)
        if self.reasons_first:
            own = _json_spec(original)
            is_scalar = own is not None and SchemaView(own).is_bare and not labels_of(original)
            notes = SchemaView(own).notes if own else ""
            head = wording.for_draft(None if is_scalar else view.text(), self.instructions, notes)
        rules = Rules(
            view, copied_fields(replies), bool(self.instructions), spec.key_order == "any"
        )
        return ExtractionPrompt(head, replies, self.is_chat, True), rules

    def _reply(
        self, constraint: CompiledConstraint, is_bare: bool, index: int, example: Example
    ) -> tuple[str, str]:
        if constraint.calling:
            raise TypeError("examples cannot show tool calls. Put them in a chat, for generate().")
        spec = _json_spec(constraint)
        example = example._replace(value={"answer": example.value}) if is_bare else example
        for reply in wording.as_replies(example, spec) if spec else [str(example.value)]:
            try:
                constraint.outputs.parse_text(reply)
                return example.text, reply
            except ConstraintError as error:
                fault = error
        raise ValueError(f"The value of example {index} does not fit the schema. {fault}")


class _Pending(NamedTuple):
    number: int
    first: Output
    revision: Revision


class _Extraction:
    """Generates, and then revises each answer."""

    def __init__(
        self,
        engine: Engine,
        texts: list[str],
        originals: Constraints,
        writer: _Writer,
        options: GenerationOptions,
    ):
        self._engine, self._options, self._is_chat = engine, options, writer.is_chat
        self._objects = AnswerObjects(originals, options, writer.is_chat)
        constraints = self._objects.constraints
        tasks = list(map(cache(writer.for_values), constraints, originals))
        prompts = [
            prompt.for_reasoning(text) if writer.reasons_first else prompt.for_text(text)
            for (prompt, _), text in zip(tasks, texts, strict=True)
        ]
        self._rules = [rules for _, rules in tasks]
        self._first = generate(engine, prompts, constraints, self._objects.options)

    def generation(self) -> Generation:
        return self._first._replace(events=mapped(self._events(), self._unwrapped))

    def _unwrapped(self, index: int, output: Output) -> Output:
        result = self._objects.unwrap(index // self._first.copies, output.result)
        return output._replace(result=result)

    def _events(self) -> Events[Output]:
        pending: list[_Pending] = []
        with closing(self._first.events) as events:
            for event in events:
                yield Event(dict(self._sort(event.outputs, pending)), event.job)
        batch, size = [], 0
        for one in pending:
            batch.append(one)
            size += len(one.first.request.ids) * len(one.revision.openings)
            if size > _TOKENS_PER_ROUND or one is pending[-1]:
                yield Event({})  # tokenizing the probes may take long
                yield from self._revise(batch)
                batch, size = [], 0

    def _sort(
        self, outputs: dict[int, Output], pending: list[_Pending]
    ) -> Iterator[tuple[int, Output]]:
        """Yields the outputs that are done. The others need the model again."""
        options = self._options
        for index, output in outputs.items():
            rules = self._rules[index // self._first.copies]
            if rules and not output.result.error:
                revision = Revision(*output, rules, not options.has_media)
                # A probe prefills the reply, which an encoder-decoder does not take.
                if revision.openings and not options.settings.encoder_decoder:
                    pending.append(_Pending(index, output, revision))
                    continue
                output = output._replace(result=revision.result())
            yield index, output

    def _revise(self, batch: list[_Pending]) -> Events[Output]:
        engine, options = self._engine, self._probing
        probes = [
            Request(self._begun(one.first, opening), source="")
            for one in batch
            for opening in one.revision.openings
        ]
        free = iter((yield from collected(engine.generate(probes, options).events)))
        usages = []
        for one in batch:
            own = [next(free).result for _ in one.revision.openings]
            one.revision.note_free_values(own)
            usages.append(sum((result.usage for result in own), one.first.result.usage))
        if asked := [(one, each) for one in batch for each in one.revision.comparisons]:
            requests = [
                ScoreRequest(self._begun(one.first, each.opening), each.continuations)
                for one, each in asked
            ]
            scores = yield from collected(engine.score(requests, options, ends=False, margin=7))
            for (one, comparison), score in zip(asked, scores, strict=True):
                one.revision.note_ranking(comparison, score.softmax(0).tolist())
        yield Event(
            {
                index: first._replace(result=replace(revision.result(), usage=usage))
                for (index, first, revision), usage in zip(batch, usages, strict=True)
            }
        )

    @cached_property
    def _probing(self) -> GenerationOptions:
        """For going on with a reply that we have begun. The caller's sampling does not apply."""
        options = self._options.without_media()
        eos = {name: ids for name, ids in options.settings.kwargs.items() if name == "eos_token_id"}
        settings = Settings(self._engine.model, _PROBING | eos)
        going_on = {"continue_final_message": True} if self._is_chat else {}
        keywords = {**options.chat_template_kwargs, **going_on}
        return replace(options, settings=settings, top_logprobs=0, chat_template_kwargs=keywords)

    def _begun(self, first: Output, opening: str) -> Prompt:
        prompt = first.request.chat.prompt
        if not self._is_chat:
            return f"{prompt}{opening}"
        chat = [message("user", prompt)] if isinstance(prompt, str) else prompt
        return [*chat, message("assistant", opening)]


def _compile(engine: Engine, schemas: Any, count: int, options: GenerationOptions) -> Constraints:
    """Keys come in any order: in the declared one, a model that passes a key cannot go back."""
    if options.settings.speech:
        raise TypeError("extract() reads texts. For a speech model, use generate() with audio=.")
    layout = {"whitespace": "single_line"}
    try:
        found = compile_all(engine, schemas, count, options, layout | {"key_order": "any"})
    except UnsupportedSchema:
        found = compile_all(engine, schemas, count, options, layout | {"key_order": "declared"})
    return list(map(cache(_without_undeclared_keys), found))


def _without_undeclared_keys(constraint: CompiledConstraint | None) -> CompiledConstraint | None:
    """Or a model makes up keys for values that belong under declared ones."""
    spec = constraint and constraint.spec
    if not (constraint and isinstance(spec, JsonSpec)) or (narrow := closed(spec)) == spec:
        return constraint
    return compile_constraint(narrow, *constraint.settings, constraint.source)


def _json_spec(constraint: CompiledConstraint) -> JsonSpec | None:
    spec = constraint.reply.answer
    return spec if isinstance(spec, JsonSpec) else None


def _texts(texts: Any) -> list[str]:
    is_list = isinstance(texts, Iterable) and not isinstance(texts, str | bytes | dict)
    listed = list(texts) if is_list else [texts]
    for index, text in enumerate(listed):
        if not isinstance(text, str):
            raise TypeError(
                f"Text {index} is {type(text).__name__}. extract() takes a text or a list of "
                "them, and writes the prompt itself. For chat messages, use generate()."
            )
        if not is_unicode(text):
            raise ValueError(f"Text {index} holds half a character. Decode its file as UTF-8.")
    return listed
