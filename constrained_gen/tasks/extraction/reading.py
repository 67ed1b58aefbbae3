"""Each text is read whole or in parts, and the replies become one valid answer."""

from __future__ import annotations

from collections import Counter
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, NamedTuple

from constrained_gen.chat import media
from constrained_gen.chat.prompts import Prompt
from constrained_gen.engine.engine import Engine
from constrained_gen.engine.events import Event, Events, Generation, collected
from constrained_gen.engine.options import GenerationOptions
from constrained_gen.engine.request import Request
from constrained_gen.engine.result import Result, Usage, failed
from constrained_gen.errors import ConstraintError
from constrained_gen.tasks.bare_values import AnswerObjects
from constrained_gen.tasks.extraction import answers
from constrained_gen.tasks.extraction.answers import Tree
from constrained_gen.tasks.extraction.conversion.notation import Notation
from constrained_gen.tasks.extraction.conversion.spans import Finder
from constrained_gen.tasks.extraction.forms import Form, Forms
from constrained_gen.tasks.extraction.literals import Literals
from constrained_gen.tasks.extraction.merging import completed, merged, with_required
from constrained_gen.tasks.extraction.parts import Document, Part, Splitter
from constrained_gen.tasks.extraction.prompts import Task
from constrained_gen.tasks.extraction.questions import Questions
from constrained_gen.tasks.extraction.replies import Reply
from constrained_gen.tasks.extraction.schemas import Target
from constrained_gen.tasks.reasoning import Reasoning

# Texts of so many characters are read together, and stay in the cache for the questions on them.
_CPU_BATCH, _GPU_BATCH = 2**16, 2**23
_ANSWER_TOKENS = 1024  # for a part, besides two for each of its characters
_VALUE_TOKENS = 192  # for one value of a part
_SPARE_TOKENS = 32


@dataclass(eq=False)
class _Answer:
    """One result under way."""

    document: Document
    index: int
    forms: Forms
    notation: Notation
    parts: list[Part]
    replies: list[Reply] = field(default_factory=list)
    result: Result | None = None  # the first, or one that was cut short, or one that failed
    usage: Usage = field(default_factory=Usage)

    def note(self, result: Result) -> None:
        def badness(one: Result) -> tuple[bool, bool]:
            return bool(one.error), one.finish != "complete"

        self.result = max(self.result or result, result, key=badness)
        self.usage += result.usage


class _Job(NamedTuple):
    """One request. It has an output for each of `answers`."""

    answers: list[_Answer]
    part: Part
    only: frozenset[str] | None = None  # the outermost keys to ask for
    is_passage: bool = False
    key: str | None = None  # the one to write, of those that the prompt shows

    @property
    def is_single_value(self) -> bool:
        target = self.answers[0].forms.target
        return target is not None and self.key is not None and target.type_at((self.key,)).is_scalar

    @property
    def is_part(self) -> bool:
        return self.is_passage or len(self.answers[0].parts) > 1


class Reading:
    def __init__(
        self, engine: Engine, documents: list[Document], task: Task, options: GenerationOptions
    ):
        self._objects = AnswerObjects([one.constraint for one in documents], options, task.is_chat)
        self._engine, self._options = engine, self._objects.options.without_media()
        self._questions = Questions(engine, options, task.is_chat)
        self._splitter, self._room = Splitter(engine.tokenizer), cache(self._room_after)
        self._positions = {one.number: at for at, one in enumerate(documents)}
        self._context, self._jobs = engine.context, list[_Job]()
        forms_of = cache(partial(Forms, task=task, reasons_first=bool(options.reason_first)))
        budget, copies = self._options.settings.given("max_new_tokens"), options.settings.copies
        for document, constraint in zip(documents, self._objects.constraints, strict=True):
            assert constraint
            forms = forms_of(constraint, document.constraint)
            if budget and not constraint.has_quotes:
                constraint.check_budget(budget)
            parts = [Part(0, document.text)]
            if forms.target:  # other answers cannot be merged
                parts = self._splitter.parts(document, self._room(forms))
            notation, first = Notation(document.source, options.locale), document.number * copies
            own = [_Answer(document, first + at, forms, notation, parts) for at in range(copies)]
            # A part lacks most fields, and a model that has said so of one says so of the rest.
            keys = forms.target.keys if forms.target and len(parts) > 1 else ()
            self._jobs += [_Job(own, part, key=key) for part in parts for key in keys or [None]]

    def events(self) -> Events[Result]:
        """What is wrong with the whole call raises here."""
        batches = list(self._batches())
        return self._events(batches, self._start(batches[0]) if batches else None)

    def _room_after(self, forms: Forms) -> int:
        return self._splitter.room(self._context, forms.loose(None, False).blank)

    def _batches(self) -> Iterator[list[_Job]]:
        most = _CPU_BATCH if self._engine.model.device.type == "cpu" else _GPU_BATCH
        batch, size = list[_Job](), 0
        for job in self._jobs:
            if not batch or job.part is not batch[-1].part:
                if size >= most:
                    yield batch
                    batch, size = [], 0
                size += len(job.part.text)
            batch.append(job)
            size += 256  # its answer takes room too
        if batch:
            yield batch

    def _events(self, batches: list[list[_Job]], first: Generation | None) -> Events[Result]:
        left = Counter(one for job in self._jobs for one in job.answers)
        for batch in batches:
            jobs, generation, first = batch, first, None
            while jobs:
                jobs = yield from self._read(jobs, generation or self._start(jobs))
                generation = None
            read = [one for job in batch for one in job.answers]
            left.subtract(read)
            yield from self._finish([one for one in dict.fromkeys(read) if not left[one]])

    def _start(self, jobs: list[_Job], is_strict: bool = False) -> Generation:
        options, requests = self._options, [self._request(job, is_strict) for job in jobs]
        if len(jobs[0].answers) < options.settings.copies:
            options = options.with_settings({"num_return_sequences": 1})
        if options.reason_first:
            return Reasoning(self._engine, requests, options).generation()
        return self._engine.generate(requests, options)

    def _request(self, job: _Job, is_strict: bool) -> Request:
        (answer, *_), text = job.answers, job.part.text
        form, given = answer.forms.strict() if is_strict else _form_of(job), answer.document.request
        write = form.prompt.for_reasoning if self._options.reason_first else form.prompt.for_text
        prompt = _with_media_of(given.prompt, write(text))
        if not job.is_part:
            return given._replace(prompt=prompt, constraint=form.constraint)
        # Among hundreds of parts, one would run on to the end of the context.
        most = _VALUE_TOKENS if job.is_single_value else _ANSWER_TOKENS + 2 * len(text)
        return Request(
            prompt, form.constraint, given.seed, text, most * (not form.constraint.thinking)
        )

    def _read(
        self, jobs: list[_Job], generation: Generation
    ) -> Generator[Event[Any], None, list[_Job]]:
        """Returns the jobs that these replies call for."""
        outputs, more = (yield from collected(generation.events)), list[_Job]()
        each = [job._replace(answers=[one]) for job in jobs for one in job.answers]
        replies: list[tuple[_Job, Reply]] = []
        for job, (request, result) in zip(each, outputs, strict=True):
            answer, form = job.answers[0], _form_of(job)
            if result.error or not (target := answer.forms.target):
                answer.note(result)
                continue
            tree, text = answers.parse(result.text, result.fields), request.source or ""
            is_reasoned = bool(self._options.reason_first)
            literals = Literals(tree, target, Finder(text, answer.notation), is_reasoned)
            if (looping := literals.drop_repeated_items(result.cut_by)) is not None:
                result = replace(result, finish="complete", cut_by=None)
                more += _after_loop(job, tree, looping[0], target)
            if result.cut_by and job.is_single_value:  # mostly a model that finds nothing to say
                result = replace(result, finish="complete", cut_by=None)
                for value in answers.values_of(tree):
                    value.is_cut, value.confidence = True, 0.0
            if job.only is None:
                more += self._passages(job, tree, target, looping is not None)
            length = len(request.ids) + len(result.token_ids) + _SPARE_TOKENS
            is_open = length < self._context and not (is_reasoned or request.images)
            prompt = request.chat.prompt if is_open else None
            start, is_part = job.part.start, job.is_part
            reply = Reply(result, tree, literals, target, text, start, prompt, form, is_part)
            replies.append((job, reply))
        yield from self._questions.settle([reply for _, reply in replies])
        for job, reply in replies:
            for value in reply.values:
                value.is_from_passage = job.is_passage
            job.answers[0].replies.append(reply)
            job.answers[0].note(reply.result)
        return more

    def _passages(self, job: _Job, tree: Tree, target: Target, has_looped: bool) -> list[_Job]:
        """A model lists a few of the things that a long text mentions, and stops. So where it has
        found several, or repeated one without end, the text is read again for them, a sentence or
        two at a time.

        Rows with numbers or dates are not: a model copies a table to its end, and needs its head.
        """

        def is_long(items: list[Tree]) -> bool:
            values = [*answers.values_of(items)]
            has_rows = any(target.type_at(one.keys).conversion for one in values)
            is_several = len(items) > 1 or has_looped
            return is_several and not has_rows and any(one.span for one in values)

        members = tree if isinstance(tree, dict) else {"": tree}
        keys = [key for key, one in members.items() if isinstance(one, list) and is_long(one)]
        if not keys or not self._splitter.is_long(job.answers[0].document):
            return []
        only = frozenset(keys if tree is members else ())
        return [_Job(job.answers, one, only, True) for one in self._splitter.passages(job.part)]

    def _finish(self, done: list[_Answer]) -> Events[Result]:
        """What is invalid even so is written under the user's own constraint."""
        yield from self._questions.weigh_rivals([one.replies for one in done])
        trees = {one: _merged(one.replies) for one in done if one.replies}
        results = {one: self._result(one, trees.get(one)) for one in done}
        invalid = {a: None for a in trees if results[a].error_code == "invalid"}
        yield Event({a.index: self._final(a, results[a]) for a in done if a not in invalid})
        if not invalid:
            return
        jobs = [_Job([one], one.parts[0]) for one in invalid]
        outputs = yield from collected(self._start(jobs, is_strict=True).events)
        for answer, (request, strict) in zip(invalid, outputs, strict=True):
            target, answer.usage = answer.forms.target, answer.usage + strict.usage
            if target and not strict.error:
                tree = answers.parse(strict.text, strict.fields)
                Literals(tree, target, Finder(request.source or "", answer.notation), False)
                answers.shift(tree, answer.parts[0].start)
                if len(answer.parts) > 1:
                    tree = with_required(trees[answer], tree, target)
                else:
                    answer.result = strict
                results[answer] = self._result(answer, tree)
            elif len(answer.parts) == 1:
                results[answer] = strict
        yield Event({one.index: self._final(one, results[one]) for one in invalid})

    def _result(self, answer: _Answer, tree: Tree | None) -> Result:
        assert answer.result
        if answer.result.error or tree is None or not (target := answer.forms.target):
            return answer.result
        text, fields = answers.serialize(tree, target)
        if any(one.is_cut and not one.is_empty for one in answers.values_of(tree)):
            answer.result = replace(answer.result, finish="closed", cut_by="budget")
        try:
            return replace(answer.result, text=text, value=target.spec.value(text), fields=fields)
        except ConstraintError as error:
            return failed(replace(answer.result, text=text, fields={}), "invalid", str(error))

    def _final(self, answer: _Answer, result: Result) -> Result:
        result = self._objects.unwrap(self._positions[answer.document.number], result)
        answer.replies.clear()
        return replace(result, usage=answer.usage, source=answer.document.source)


def _merged(replies: list[Reply]) -> Tree:
    for reply in replies:
        answers.shift(reply.tree, reply.start)
    tree = merged([reply.tree for reply in replies], target := replies[0].target)
    return completed(tree, target) if replies[0].is_part else tree


def _form_of(job: _Job) -> Form:
    forms = job.answers[0].forms
    return forms.loose(job.only or None, job.is_part) if job.key is None else forms.for_key(job.key)


def _after_loop(job: _Job, tree: Tree, key: str | int, target: Target) -> list[_Job]:
    """The keys after a list that never ended were not the model's choice, so it is asked again."""
    if not isinstance(tree, dict):
        return []
    for later in [*tree][[*tree].index(str(key)) + 1 :]:
        del tree[later]
    rest = frozenset(job.only or target.keys).difference(tree)
    return [job._replace(only=rest)] if rest and job.key is None else []


def _with_media_of(given: Prompt, prompt: Prompt) -> Prompt:
    if isinstance(given, str):
        return prompt
    (chat,) = media.with_media([prompt], None, "image")
    chat[-1]["content"][:0] = [one for one in given[-1]["content"] if one["type"] != "text"]
    return chat
