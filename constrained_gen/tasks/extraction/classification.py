"""`extract` of a bare choice, decided by whole options."""

from __future__ import annotations

import json
import re
from collections import Counter, defaultdict
from collections.abc import Generator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from constrained_gen.engine.engine import Engine
from constrained_gen.engine.events import Event, Events, Generation, collected
from constrained_gen.engine.options import GenerationOptions
from constrained_gen.engine.request import Request, ScoreRequest
from constrained_gen.engine.result import Alternative, Field, Result, failed
from constrained_gen.errors import ConstraintError
from constrained_gen.grammar import CompiledConstraint
from constrained_gen.schema.specs import ChoiceSpec, JsonSpec
from constrained_gen.schema.view import SchemaView
from constrained_gen.tasks.extraction import prompts
from constrained_gen.tasks.extraction.conversion.notation import Notation
from constrained_gen.tasks.extraction.conversion.spans import Finder
from constrained_gen.tasks.extraction.parts import Document, Splitter
from constrained_gen.tasks.extraction.prompts import ExtractionPrompt, Task
from constrained_gen.tasks.ranking import ranking

_CONTENT_FREE = "", "N/A"
_MARGIN = 6  # an option this far below the best has a share under 0.3%
_SHORTLIST = 5  # labels; small models lose their way in a longer list
_OPENING = 256  # characters of a text, whose likelihood is read once for each shortlisted label
# With any other keyword, such as sampling, the caller asks for token-by-token decoding.
_KEYWORDS = {"logprobs", "top_logprobs", "source", "seed", "max_new_tokens", "guard_kernels"}
_KEYWORDS |= {"eos_token_id", "chat_template_kwargs", "split_special_tokens"}
_KEYWORDS |= {"do_sample", "temperature", "repetition_penalty", "reason_first"}
_KEYWORDS |= {"engine", "whitespace", "key_order", "documents", "thinking", "fast"}

_WORD = re.compile(r"[^\W_]+")
_WORD_BREAK = re.compile(r"_|(?<=[a-z])(?=[A-Z])")


class Option(NamedTuple):
    text: str  # as the constraint has it
    value: Any  # as JSON data


def is_for_ranking(options: GenerationOptions) -> bool:
    settings = options.settings
    is_greedy = not (settings.given("do_sample") or options.reason_first)
    return is_greedy and options.given <= _KEYWORDS and settings.given("repetition_penalty") == 1


def labels_of(constraint: CompiledConstraint | None) -> dict[str, Option]:
    """The options by what the model writes for them. Empty unless the constraint is a choice."""
    spec = constraint.spec if constraint else None
    if isinstance(spec, ChoiceSpec):
        return {text: Option(text, text) for text in spec.options}
    if not (constraint and isinstance(spec, JsonSpec)) or constraint.has_quotes:
        return {}
    options = [Option(json.dumps(one, ensure_ascii=False), one) for one in SchemaView(spec).choices]
    options = [one for one in options if constraint.outputs.accepts(one.text)]
    labels = {one.value if isinstance(one.value, str) else one.text: one for one in options}
    return labels if len(labels) == len(options) else {}


_Scores = Generator[Event[Any], None, list[Tensor]]


class _Reading(NamedTuple):
    """One text, or one part of it."""

    constraint: CompiledConstraint
    text: str
    labels: tuple[str, ...]
    shown: tuple[int, ...]


class Classification:
    """Models favour some labels whatever the text says. So a label's probability is divided by that
    for a text without content, and this opinion is averaged with others.

    Among few labels, the other is the plain probability. Among many, they are the same ratio with
    no list in the prompt, and the likelihood of the text, given the label.
    """

    def __init__(
        self, engine: Engine, documents: list[Document], task: Task, options: GenerationOptions
    ):
        self._engine, self._documents, self._options = engine, documents, options
        self._splitter = Splitter(engine)
        self._labels = {one: labels_of(one) for one in {one.constraint for one in documents}}
        self._task = task
        self._prompt = cache(self._prompt_for)
        self._has_many = {
            one: len(labels) > _SHORTLIST and all(isinstance(o.value, str) for o in labels.values())
            for one, labels in self._labels.items()
        }
        room = cache(lambda *key: self._splitter.room(self._prompt(*key).for_text("")))
        self._parts = [self._splitter.parts(o, room(o.constraint, o.shown)) for o in documents]
        self._choice = cache(self._compile)

    def events(self) -> Events[Result]:
        # This never runs. It finds the texts that leave no room for the longest label.
        longest = [max(self._labels[one.constraint], key=len) for one in self._documents]
        return self._events(self._writing(longest))

    def _events(self, longest: Generation) -> Events[Result]:
        fit = [at for at, one in enumerate(longest.requests) if not one.failure]
        readings = [
            _Reading(one.constraint, part.text, (*self._labels[one.constraint],), one.shown)
            for at in fit
            for one in [self._documents[at]]
            for part in self._parts[at]
        ]
        few, many = ([r for r in readings if self._has_many[r.constraint] == n] for n in (0, 1))
        scores = dict(zip(few, (yield from self._corrected(few, False, True)), strict=True))
        listed = yield from self._corrected(many, True, True)
        unlisted = yield from self._corrected(many, True, False)
        sums = [_floored(a) + _floored(b) for a, b in zip(listed, unlisted, strict=True)]
        scores |= zip(many, (yield from self._with_likelihoods(many, sums)), strict=True)
        shares_of = (dict(ranking(scores[one], one.labels)) for one in readings)
        ranked = {}
        for at in fit:
            shares = [next(shares_of) for _ in self._parts[at]]
            means = {label: fmean(one[label] for one in shares) for label in shares[0]}
            ranked[at] = sorted(means.items(), key=lambda pair: -pair[1])
        # Writing the best label gives the result its tokens and their log-probabilities.
        first = (next(iter(self._labels[one.constraint])) for one in self._documents)
        best = [ranked[at][0][0] if at in ranked else label for at, label in enumerate(first)]
        outputs = yield from collected(self._writing(best).events)
        results = {}
        for at, (document, (_, result)) in enumerate(zip(self._documents, outputs, strict=True)):
            result = result if at in ranked else longest.initial(at)
            result = result if result.error else self._with_value(document, result, ranked[at])
            results[document.number] = replace(result, source=document.source)
        yield Event(results)

    def _corrected(self, readings: list[_Reading], are_many: bool, is_listed: bool) -> _Scores:
        engine, options, asked = self._engine, self._options, {}
        write = ExtractionPrompt.for_text if is_listed else ExtractionPrompt.for_topic
        for constraint, _, labels, _ in {one.constraint: one for one in readings}.values():
            labels = labels if is_listed else _words(labels)
            labels = _beginnings(labels) if are_many else labels
            # Without a text's own examples: their labels are evidence, and no bias.
            shared = self._prompt(constraint, self._task.shared, is_listed)
            requests = [ScoreRequest(write(shared, text), labels) for text in _CONTENT_FREE]
            priors = yield from collected(engine.score(requests, options, not are_many))
            bias = -torch.stack(priors).softmax(1).mean(0).clamp(min=1e-13).log()
            asked[constraint] = labels, (*(bias if are_many else bias / 2).tolist(),)
        requests = [
            ScoreRequest(write(prompt, one.text), *asked[one.constraint])
            for one in readings
            for prompt in [self._prompt(one.constraint, one.shown, is_listed)]
        ]
        margin = None if are_many else _MARGIN
        return (yield from collected(engine.score(requests, options, not are_many, margin)))

    def _with_likelihoods(self, readings: list[_Reading], sums: list[Tensor]) -> _Scores:
        """The mean of all three opinions, for the labels that are best by the first two."""
        shortlists = [one.topk(_SHORTLIST).indices.tolist() for one in sums]
        asked: dict[tuple[CompiledConstraint, str], dict[str, float]] = defaultdict(dict)
        for (constraint, text, labels, _), shortlist in zip(readings, shortlists, strict=True):
            for index in shortlist:
                asked[constraint, labels[index]][text[:_OPENING]] = 0.0
        requests = []
        for (constraint, label), texts in asked.items():
            notes = _notes(constraint, self._task)
            prompt, opening = prompts.for_example(_words((label,))[0], notes, self._task.is_chat)
            requests.append(ScoreRequest(prompt, (opening, *(f"{opening} {one}" for one in texts))))
        with suppress(ConstraintError):  # a vocabulary that cannot spell a text
            found = yield from collected(self._engine.score(requests, self._options, ends=False))
            for texts, scores in zip(asked.values(), found, strict=True):
                texts.update(zip([*texts], (scores[1:] - scores[0]).tolist(), strict=True))
        means = [torch.full_like(one, -torch.inf) for one in sums]
        for at, (constraint, text, labels, _) in enumerate(readings):
            for index in shortlists[at]:
                likelihood = asked[constraint, labels[index]][text[:_OPENING]]
                means[at][index] = (sums[at][index] + likelihood) / 3
        return means

    def _with_value(
        self, document: Document, result: Result, ranked: list[tuple[str, float]]
    ) -> Result:
        options, ((label, share), *others) = self._labels[document.constraint], ranked
        finder = Finder(document.source, Notation(document.source, None))
        span = next(iter(finder.strings(label) if label == options[label].value else ()), None)
        rivals = tuple(Alternative(options[one].value, own) for one, own in others if own)
        result = replace(result, text=options[label].text, finish="complete")
        try:
            value = document.constraint.outputs.parse_text(result.text)
        except ConstraintError as error:
            return failed(replace(result, fields={}), "invalid", str(error))
        return replace(result, value=value, fields={"": Field(share, False, span, rivals)})

    def _writing(self, labels: list[str]) -> Generation:
        requests = [
            Request(prompt.for_text(parts[0].text), self._choice(label))
            for one, parts, label in zip(self._documents, self._parts, labels, strict=True)
            for prompt in [self._prompt(one.constraint, one.shown)]
        ]
        return self._engine.generate(requests, self._options)

    def _compile(self, label: str) -> CompiledConstraint:
        like = self._documents[0].constraint
        settings = like.vocabulary, "llguidance", like.stops, like.width
        return CompiledConstraint(ChoiceSpec((label,)), *settings)

    def _prompt_for(
        self, constraint: CompiledConstraint, shown: tuple[int, ...], is_listed: bool = True
    ) -> ExtractionPrompt:
        task, labels, replies = self._task, self._labels[constraint], []
        spelt = labels if is_listed else _words((*labels,))
        by_value = {json.dumps(o.value): s for s, o in zip(spelt, labels.values(), strict=True)}
        for index in shown:
            text, value = task.examples[index]
            if (label := by_value.get(json.dumps(value))) is None:
                raise ValueError(f"The value of example {index}, {value!r:.60}, is no option.")
            replies.append((text, label))
        if not is_listed:
            return ExtractionPrompt(_notes(constraint, task), replies, task.is_chat, False)
        head = prompts.for_options(labels, task.instructions, _notes(constraint))
        return ExtractionPrompt(head, replies, task.is_chat, False)


def _notes(constraint: CompiledConstraint, task: Task | None = None) -> str:
    spec = constraint.spec
    notes = SchemaView(spec).notes if isinstance(spec, JsonSpec) else ""
    return "\n\n".join(filter(None, [task and task.instructions, notes]))


def _words(labels: tuple[str, ...]) -> tuple[str, ...]:
    """`lost_card` and `LostCard` as a text would have them."""
    return tuple(_WORD_BREAK.sub(" ", one).lower() for one in labels)


def _beginnings(labels: tuple[str, ...]) -> tuple[str, ...]:
    """Each up to the word that tells it from all others. Most then take no pass of their own."""
    starts = [[one[: word.end()] for word in _WORD.finditer(one)] for one in labels]
    counts = Counter(start for some in starts for start in some)
    pairs = zip(labels, starts, strict=True)
    return tuple(next((one for one in some if counts[one] == 1), label) for label, some in pairs)


def _floored(scores: Tensor) -> Tensor:
    """So that one opinion alone cannot rule a label out."""
    return scores.clamp(min=float(scores.max()) - _MARGIN)
