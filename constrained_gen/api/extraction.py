"""Texts in, values out: we write the prompt and choose how to decode."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from constrained_gen.api.bare_values import AnswerObjects
from constrained_gen.api.call import NEXT_STAGE, Call, Steps, grouped, stage
from constrained_gen.api.classification import Classification, is_for_ranking, labels_of
from constrained_gen.api.executor import Executor
from constrained_gen.api.ranking import OptionScorer
from constrained_gen.api.request import SCHEMA_KEYWORDS, RequestRow
from constrained_gen.api.result import Result
from constrained_gen.api.revision import VALUE_ENDS, VALUE_TOKENS, Revision, Rules
from constrained_gen.api.sources import Constraints
from constrained_gen.api.waiting import run_with_bar
from constrained_gen.chat import extraction as wording
from constrained_gen.chat.extraction import Example, ExtractionPrompt
from constrained_gen.chat.prompts import Prompt
from constrained_gen.chat.templates import ChatTemplate, message
from constrained_gen.errors import ConstraintError, UnsupportedSchema
from constrained_gen.grammar import CompiledConstraint
from constrained_gen.hf.settings import Settings
from constrained_gen.runtime.driver import Job
from constrained_gen.schema.grounding import copied_fields
from constrained_gen.schema.replies import ReplySpec
from constrained_gen.schema.specs import JsonSpec
from constrained_gen.schema.text import is_unicode
from constrained_gen.schema.view import SchemaView, closed
from constrained_gen.structural.compiled import compile_constraint

_SAMPLING = ("do_sample", "temperature", "top_k", "top_p", "min_p", "generation_config")
_SHARED = ("guard_kernels", "fast", "eos_token_id", "split_special_tokens")
_TOKENS_PER_ROUND = 2**22  # of prompts that are looked at again, each of which is a list of ids


def extract(
    model: Any,
    tokenizer: Any,
    texts: str | Sequence[str],
    schema: Any,
    instructions: str | None = None,
    examples: Iterable[tuple[str, Any]] = (),
    *,
    max_memory: int | str | None = None,
    **kwargs: Any,
) -> Any:
    """What a text says, as a `Result` with `fields`; for a list of texts, a list of them.

    `schema` is what `generate` takes as a constraint. `instructions` and `examples`, which are
    (text, value) pairs, go into the prompt. Other keywords are those of `generate`. Decoding is
    greedy unless they say otherwise. A text that does not fit the context gets an `error`.
    """
    # Persistent, since values are looked at again behind a prompt that was read already.
    with closing(Executor(model, tokenizer, max_memory, persistent=True)) as executor:
        call = prepare_extraction(executor, texts, schema, instructions, examples, **kwargs)
        run_with_bar(call.steps, call.size)
        return call.answer()


def prepare_extraction(
    executor: Executor,
    texts: str | Sequence[str],
    schema: Any,
    instructions: str | None = None,
    examples: Iterable[tuple[str, Any]] = (),
    **kwargs: Any,
) -> Call:
    listed = _texts(texts)
    _check(schema, instructions, kwargs)
    given = wording.read_examples(examples)
    if not any(name in kwargs for name in _SAMPLING):
        kwargs |= {"do_sample": False}
    elif kwargs.get("temperature"):
        kwargs.setdefault("do_sample", True)
    if "generation_config" not in kwargs:  # a model's own penalty works against copying
        kwargs.setdefault("repetition_penalty", 1.0)
    kwargs = {"logprobs": True, "source": listed} | kwargs
    templating: Any = kwargs.get("chat_template_kwargs") or {}
    with executor.preparing():
        originals = _compile(executor, schema, len(listed), kwargs)
        is_chat = (
            ChatTemplate(executor.tokenizer, templating.get("chat_template")).owner is not None
        )
        writer = _Writer(instructions, given, is_chat, bool(kwargs.get("reason_first")))
        if listed and is_for_ranking(kwargs) and all(map(labels_of, {*originals})):
            prompts = {one: writer.for_labels(one) for one in {*originals} if one}
            work: Any = Classification(executor, listed, originals, prompts, kwargs)
        else:
            work = _Extraction(executor, listed, originals, writer, kwargs)
    return Call(work.steps(), work, work.size, isinstance(texts, str))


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
        outline = SchemaView(spec)
        head = wording.for_schema(outline.text(), self.instructions, is_bare or outline.is_bare)
        if self.reasons_first:
            own = _json_spec(original)
            is_plain = own is not None and SchemaView(own).is_bare and not labels_of(original)
            notes = SchemaView(own).notes if own else ""
            head = wording.for_draft(None if is_plain else outline.text(), self.instructions, notes)
        rules = Rules(
            outline, copied_fields(replies), bool(self.instructions), spec.key_order == "any"
        )
        return ExtractionPrompt(head, replies, self.is_chat, True), rules

    def _reply(
        self, constraint: CompiledConstraint, is_bare: bool, index: int, example: Example
    ) -> tuple[str, str]:
        if constraint.calling:
            raise TypeError("examples cannot show tool calls. Put them in a chat, for generate().")
        spec = _json_spec(constraint)
        example = example._replace(value={"answer": example.value}) if is_bare else example
        for reply in wording.spellings(example, spec) if spec else [str(example.value)]:
            try:
                constraint.outputs.parse_text(reply)
                return example.text, reply
            except ConstraintError as error:
                fault = error
        raise ValueError(f"The value of example {index} does not fit the schema. {fault}")


class _Extraction:
    """Generates, and then revises each answer."""

    def __init__(
        self,
        executor: Executor,
        texts: list[str],
        originals: Constraints,
        writer: _Writer,
        kwargs: dict[str, Any],
    ):
        self._executor, self._count = executor, len(texts)
        self._objects = AnswerObjects(originals, kwargs, writer.is_chat)
        constraints = self._objects.constraints
        tasks = list(map(cache(writer.for_values), constraints, originals))
        write = (
            ExtractionPrompt.for_reasoning if writer.reasons_first else ExtractionPrompt.for_text
        )
        prompts = [write(prompt, text) for (prompt, _), text in zip(tasks, texts, strict=True)]
        self._rules = [rules for _, rules in tasks]
        self._call = executor.prepare(prompts, constraints, False, **kwargs)
        self.size, self._revised = self._call.size, dict[int, Result]()
        self._is_text_only = kwargs.get("images") is None and kwargs.get("audio") is None
        self._shared = {name: kwargs[name] for name in _SHARED if name in kwargs}
        going_on = {"continue_final_message": True} if writer.is_chat else {}
        self._templating = {**(kwargs.get("chat_template_kwargs") or {}), **going_on}
        self._is_chat = writer.is_chat
        # An encoder-decoder's reply cannot be begun for it.
        self._can_probe = not getattr(executor.model.config, "is_encoder_decoder", False)

    def steps(self) -> Steps:
        pending: list[tuple[int, Revision]] = []
        with closing(self._call.steps) as first:
            for step in first:
                yield step if isinstance(step, Job) or not step else [*self._sort(step, pending)]
        batch: list[tuple[int, Revision]] = []
        size = 0
        for index, revision in pending:
            batch.append((index, revision))
            size += len(self.row(index).ids) * len(revision.openings)
            if size > _TOKENS_PER_ROUND or index == pending[-1][0]:
                yield NEXT_STAGE
                yield from self._revise(batch)
                batch, size = [], 0

    def result(self, index: int) -> Result:
        result = self._revised.get(index) or self._call.outputs.result(index)
        return self._objects.unwrap(index * self._count // self.size, result)

    def results(self) -> list[Any]:
        return grouped(self, self.size, self._count)

    def row(self, index: int) -> RequestRow:
        return self._call.outputs.row(index)

    def _sort(self, ended: list[int], pending: list[tuple[int, Revision]]) -> Iterator[int]:
        """Yields the outputs that are done. The others need the model again."""
        for index in ended:
            result = self._call.outputs.result(index)
            rules = self._rules[index * self._count // self.size]
            if rules and not result.error:
                revision = Revision(self.row(index), result, rules, self._is_text_only)
                if revision.openings and self._can_probe:
                    pending.append((index, revision))
                    continue
                self._revised[index] = revision.result()
            yield index

    def _revise(self, batch: list[tuple[int, Revision]]) -> Steps:
        prompts = [self._begun(index, text) for index, one in batch for text in one.openings]
        free = self._executor.prepare(
            prompts,
            None,
            False,
            max_new_tokens=VALUE_TOKENS,
            stop_strings=VALUE_ENDS,
            logprobs=True,
            source="",
            do_sample=False,
            num_beams=1,
            num_return_sequences=1,
            repetition_penalty=1.0,
            chat_template_kwargs=self._templating,
            **self._shared,
        )
        yield from stage(free.steps)
        results, usages = iter(free.outputs.results()), {}
        for index, revision in batch:
            own = [next(results) for _ in revision.openings]
            revision.note_free_values(own)
            usages[index] = sum((one.usage for one in own), self._call.outputs.result(index).usage)
        asked = [
            (index, revision, one) for index, revision in batch for one in revision.comparisons
        ]
        if asked:
            as_text = self._shared.get("split_special_tokens", True)
            eos = self._shared.get("eos_token_id")
            steps, scores = OptionScorer(self._executor, eos, self._templating, as_text).score(
                [self._begun(index, one.opening) for index, _, one in asked],
                [one.continuations for *_, one in asked],
                ends=False,
                margin=7,
            )
            yield from stage(steps)
            for (_, revision, comparison), score in zip(asked, scores, strict=True):
                revision.note_ranking(comparison, score.softmax(0).tolist())
        for index, revision in batch:
            self._revised[index] = replace(revision.result(), usage=usages[index])
        yield [index for index, _ in batch]

    def _begun(self, index: int, opening: str) -> Prompt:
        prompt = self.row(index).chat.prompt
        if not self._is_chat:
            return f"{prompt}{opening}"
        chat = [message("user", prompt)] if isinstance(prompt, str) else prompt
        return [*chat, message("assistant", opening)]


def _compile(executor: Executor, schema: Any, count: int, kwargs: dict[str, Any]) -> Constraints:
    """Keys come in any order: in the declared one, a model that passes a key cannot go back."""
    options = {name: kwargs.pop(name) for name in SCHEMA_KEYWORDS if name in kwargs}
    settings = Settings(executor.model, dict(kwargs))
    if settings.speech:
        raise TypeError("extract() reads texts. For a speech model, use generate() with audio=.")
    layout = {"whitespace": "single_line"}
    try:
        found = executor.compile(schema, count, settings, options, layout | {"key_order": "any"})
    except UnsupportedSchema:
        found = executor.compile(
            schema, count, settings, options, layout | {"key_order": "declared"}
        )
    return list(map(cache(_without_undeclared_keys), found))


def _without_undeclared_keys(constraint: CompiledConstraint | None) -> CompiledConstraint | None:
    """Or a model makes up keys for values that belong under declared ones."""
    spec = constraint and constraint.spec
    if not (constraint and isinstance(spec, JsonSpec)) or (narrow := closed(spec)) == spec:
        return constraint
    settings = constraint.vocabulary, constraint.engine, constraint.stops, constraint.width
    return compile_constraint(narrow, *settings, constraint.source)


def _json_spec(constraint: CompiledConstraint) -> JsonSpec | None:
    spec = constraint.spec.answer if isinstance(constraint.spec, ReplySpec) else constraint.spec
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


def _check(schema: Any, instructions: Any, kwargs: dict[str, Any]) -> None:
    if schema is None or (isinstance(schema, list | tuple) and any(one is None for one in schema)):
        raise TypeError("extract() needs a schema. For free text, use generate().")
    if not isinstance(instructions, str | None):
        raise TypeError(f"instructions is text, got {type(instructions).__name__}.")
    if kwargs.get("logprobs") is False:
        raise ValueError("extract() always gives confidences. Leave logprobs out.")
    if kwargs.get("cache_salt") is not None:
        raise TypeError("extract() takes no cache_salt. cg.extract() keeps nothing between calls.")
    if kwargs.get("streamer") is not None:
        raise TypeError("extract() may revise an answer, so it takes no streamer. Use stream().")
