"""Each text is read whole or in parts, and the replies become one valid answer."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

from constrained_gen.chat import media
from constrained_gen.chat.prompts import Prompt
from constrained_gen.engine.encoding import EncodedRequest
from constrained_gen.engine.engine import Engine
from constrained_gen.engine.events import Event, Events, Generation, collected, mapped_slowly
from constrained_gen.engine.options import GenerationOptions
from constrained_gen.engine.request import Request
from constrained_gen.engine.result import Result, failed
from constrained_gen.errors import ConstraintError
from constrained_gen.tasks.bare_values import AnswerObjects
from constrained_gen.tasks.extraction import answers
from constrained_gen.tasks.extraction.answers import Tree
from constrained_gen.tasks.extraction.conversion.notation import Notation
from constrained_gen.tasks.extraction.conversion.spans import Finder
from constrained_gen.tasks.extraction.forms import Form, Forms
from constrained_gen.tasks.extraction.jobs import Answer, Job, batches
from constrained_gen.tasks.extraction.lists import Lists
from constrained_gen.tasks.extraction.literals import Literals
from constrained_gen.tasks.extraction.merging import (
    completed,
    finalists,
    merged,
    with_required,
)
from constrained_gen.tasks.extraction.parts import Document, Part, Splitter
from constrained_gen.tasks.extraction.prompts import Task
from constrained_gen.tasks.extraction.questions import Questions
from constrained_gen.tasks.extraction.replies import Reply
from constrained_gen.tasks.reasoning import Reasoning

_CPU_BATCH, _GPU_BATCH = 2**16, 2**23  # the most characters that are read together
_CACHE_SHARE = 0.8  # that a batch may fill; its answers may be longer than expected
_ANSWER_TOKENS = 1024  # for a part, besides two for each of its characters
_VALUE_TOKENS = 192  # for one value of a part
_FIRST_ITEM_TOKENS = 32
_SPARE_TOKENS = 32

_Replies = Generator[Event[Any], None, list[tuple[Job, Reply]]]


class Reading:
    def __init__(
        self, engine: Engine, documents: list[Document], task: Task, options: GenerationOptions
    ):
        self._objects = AnswerObjects([one.constraint for one in documents], options, task.is_chat)
        self._engine, self._options = engine, self._objects.options.without_media()
        self._questions = Questions(engine, options, task.is_chat)
        self._splitter = Splitter(engine)
        room = cache(lambda forms: self._splitter.room(forms.loose(None, False).blank))
        self._positions = {one.number: at for at, one in enumerate(documents)}
        self._context, self._jobs = engine.context, list[Job]()
        self._most = _CPU_BATCH if engine.model.device.type == "cpu" else _GPU_BATCH
        forms_of = cache(partial(Forms, task=task, reasons_first=bool(options.reason_first)))
        budget, copies = self._options.settings.given("max_new_tokens"), options.settings.copies
        for document, constraint in zip(documents, self._objects.constraints, strict=True):
            assert constraint
            forms = forms_of(constraint, document.constraint).showing(document.shown)
            if budget and not constraint.has_quotes:
                constraint.check_budget(budget)
            parts = [Part(0, document.text)]
            if forms.target:  # other answers cannot be merged
                parts = self._splitter.parts(document, room(forms))
            notation, first = Notation(document.source, options.locale), document.number * copies
            own = [Answer(document, first + at, forms, notation, parts) for at in range(copies)]
            if len(parts) == 1:
                self._jobs.append(Job(own, parts[0], forms.loose(None, False)))
            else:
                asked = [*_first_for_parts(forms)]
                self._jobs += [Job(own, part, *one) for part in parts for one in asked]

    def events(self) -> Events[Result]:
        """What is wrong with the whole call raises here."""
        found = list(self._batches(self._jobs))
        return self._events(found, self._start(found[0]) if found else None)

    def _batches(self, jobs: list[Job]) -> Iterator[list[Job]]:
        """A batch has to stay in the cache, or the questions on it prefill every text again."""
        texts, most_cached = [job.part.text for job in jobs], math.inf
        is_large = sum(map(len, texts)) > _CPU_BATCH and not self._options.reason_first
        if is_large and (tokens := self._engine.cache_tokens(self._options)):
            most_cached = max(self._splitter.characters(_CACHE_SHARE * tokens, texts), _CPU_BATCH)
        return batches(jobs, self._most, most_cached)

    def _events(self, found: list[list[Job]], first: Generation | None) -> Events[Result]:
        left = Counter(one for job in self._jobs for one in job.answers)
        for batch in found:
            jobs, generation, first = batch, first, None
            while jobs:
                replies = yield from self._read(jobs, generation or self._start(jobs))
                # Most answers of parts lose to a rival, so they wait until all are there.
                whole = [(job, reply) for job, reply in replies if not job.is_part]
                yield from self._questions.settle([reply for _, reply in whole])
                jobs, generation = [one for pair in whole for one in _after_loop(*pair)], None
            read = [one for job in batch for one in job.answers]
            left.subtract(read)
            done = [one for one in dict.fromkeys(read) if not left[one]]
            yield from self._read_lists(done)
            yield from self._finish(done)

    def _read_lists(self, done: list[Answer]) -> Events[Result]:
        """All lists take each round together."""
        readings = [one for answer in done for one in Lists(answer, self._splitter).readings()]
        for answer in done:
            finalists(answer.replies)
        yield from self._questions.settle([r for one in done for r in one.replies if r.is_part])
        rounds = {one: next(one, []) for one in readings}
        while rounds := {reading: jobs for reading, jobs in rounds.items() if jobs}:
            replies: dict[object, list[Reply]] = defaultdict(list)
            for batch in self._batches([job for jobs in rounds.values() for job in jobs]):
                pairs = yield from self._read(batch, self._start(batch))
                yield from self._questions.settle([reply for _, reply in pairs])
                for job, reply in pairs:
                    replies[job.topic].append(reply)
            for reading, (job, *_) in [*rounds.items()]:
                rounds[reading] = []
                with suppress(StopIteration):
                    rounds[reading] = reading.send(replies[job.topic])

    def _start(self, jobs: list[Job]) -> Generation:
        options, requests = self._options, list(map(self._request, jobs))
        if len(jobs[0].answers) < options.settings.copies:
            options = options.with_settings({"num_return_sequences": 1})
        if options.reason_first:
            return Reasoning(self._engine, requests, options).generation()
        return self._engine.generate(requests, options)

    def _request(self, job: Job) -> Request:
        form, text, given = job.form, job.part.text, job.answers[0].document.request
        write = form.prompt.for_reasoning if self._options.reason_first else form.prompt.for_text
        prompt = _with_media_of(given.prompt, write(text))
        if not job.is_part:
            return given._replace(prompt=prompt, constraint=form.constraint)
        # Among hundreds of parts, one would run on to the end of the context.
        most = job.most_tokens or _ANSWER_TOKENS + 2 * len(text)
        return Request(
            prompt, form.constraint, given.seed, text, most * (not form.constraint.thinking)
        )

    def _read(self, jobs: list[Job], generation: Generation) -> _Replies:
        """The replies that can be converted. Each is added to its answer."""
        each = [job._replace(answers=[one]) for job in jobs for one in job.answers]
        # Each is located in its text as it comes, while the device works on the others.
        outputs = yield from collected(
            mapped_slowly(generation.events, lambda at, output: self._reply(each[at], *output))
        )
        replies = []
        for job, (reply, result) in zip(each, outputs, strict=True):
            (answer,) = job.answers
            if reply:
                answer.replies.append(reply)
                replies.append((job, reply))
            answer.note(result)
        return replies

    def _reply(
        self, job: Job, request: EncodedRequest, result: Result
    ) -> tuple[Reply | None, Result]:
        (answer,), form = job.answers, job.form
        if result.error or not (target := answer.forms.target):
            return None, result
        tree, text = answers.parse(result.text, result.fields), request.source or ""
        if form.key is not None and isinstance(tree, dict):
            tree = {key: one for key, one in tree.items() if key == form.key}
        is_reasoned = bool(self._options.reason_first)
        literals = Literals(tree, target, Finder(text, answer.notation), is_reasoned)
        looping = literals.drop_repeated_items(result.cut_by)
        if looping is not None and isinstance(tree, dict):
            # The keys after a list that never ended were not the model's choice.
            for later in [*tree][[*tree].index(str(looping[0])) + 1 :]:
                del tree[later]
        literals.drop_example_items(form.repeats)
        if job.is_passage:
            literals.drop_items_elsewhere()
        for value in answers.values_of(tree):
            value.is_from_passage = job.is_passage
            if result.cut_by and job.most_tokens and not value.is_in_list:
                value.is_cut, value.confidence = True, 0.0
        if looping is not None or job.most_tokens:
            result = replace(result, finish="complete", cut_by=None)
        length = len(request.ids) + len(result.token_ids) + _SPARE_TOKENS
        is_open = length < self._context and not (is_reasoned or request.images)
        prompt, part = request.chat.prompt if is_open else None, Part(job.part.start, text)
        has_looped = looping is not None
        result = replace(result, value=None, fields={})  # the tree has both, in fewer objects
        return Reply(tree, literals, target, part, prompt, form, job.is_part, has_looped), result

    def _finish(self, done: list[Answer]) -> Events[Result]:
        """What is invalid even so is written under the user's own constraint."""
        yield from self._questions.weigh_rivals([s for one in done for s in finalists(one.replies)])
        trees = {one: _merged(one.replies) for one in done if one.replies}
        results = {one: self._result(one, trees.get(one)) for one in done}
        invalid = {a: None for a in trees if results[a].error_code == "invalid"}
        yield Event({a.index: self._final(a, results[a]) for a in done if a not in invalid})
        if not invalid:
            return
        jobs = [Job([one], one.parts[0], one.forms.strict()) for one in invalid]
        outputs = yield from collected(self._start(jobs).events)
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

    def _result(self, answer: Answer, tree: Tree | None) -> Result:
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

    def _final(self, answer: Answer, result: Result) -> Result:
        result = self._objects.unwrap(self._positions[answer.document.number], result)
        usage = sum((one.usage for one in answer.replies), answer.usage)
        answer.replies.clear()
        return replace(result, usage=usage, source=answer.document.source)


def _merged(replies: list[Reply]) -> Tree:
    for reply in replies:
        answers.shift(reply.tree, reply.part.start)
    tree = merged([reply.tree for reply in replies], target := replies[0].target)
    return completed(tree, target) if all(one.is_part for one in replies) else tree


def _first_for_parts(forms: Forms) -> Iterator[tuple[Form, int | None]]:
    """A form and a budget for each key. A part lacks most fields, and a model that has said so of
    one says so of the rest. Of a list, the first item tells which parts are worth reading."""
    assert forms.target
    for key in forms.target.keys:
        kind = forms.target.type_at((key,))
        most = _VALUE_TOKENS if kind.is_scalar else _FIRST_ITEM_TOKENS if kind.is_list else None
        yield forms.for_key(key), most
    if not forms.target.keys:
        yield (
            forms.loose(None, True),
            _FIRST_ITEM_TOKENS if forms.target.type_at(()).is_list else None,
        )


def _after_loop(job: Job, reply: Reply) -> list[Job]:
    """Asks again for the keys that a list without end has kept the model from."""
    if not (reply.has_looped and isinstance(reply.tree, dict)):
        return []
    rest = frozenset(job.form.only or reply.target.keys).difference(reply.tree)
    return [job._replace(form=job.answers[0].forms.loose(rest, False))] if rest else []


def _with_media_of(given: Prompt, prompt: Prompt) -> Prompt:
    if isinstance(given, str):
        return prompt
    (chat,) = media.with_media([prompt], None, "image")
    chat[-1]["content"][:0] = [one for one in given[-1]["content"] if one["type"] != "text"]
    return chat
