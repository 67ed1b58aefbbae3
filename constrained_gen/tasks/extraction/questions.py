"""What the model is asked about its own replies. Each step takes all replies in one batch."""

from __future__ import annotations

import json
import math
from collections.abc import Generator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from constrained_gen.chat.prompts import Prompt
from constrained_gen.engine.engine import Engine
from constrained_gen.engine.events import Event, Events, collected
from constrained_gen.engine.options import GenerationOptions
from constrained_gen.engine.request import Request, ScoreRequest
from constrained_gen.engine.result import Alternative, Result
from constrained_gen.errors import ConstraintError
from constrained_gen.hf.settings import Settings
from constrained_gen.tasks.extraction import prompts
from constrained_gen.tasks.extraction.answers import (
    NULL,
    Tree,
    Value,
    dumps,
    values_of,
    whatever_the_length,
)
from constrained_gen.tasks.extraction.forms import Form
from constrained_gen.tasks.extraction.literals import Literals, Option
from constrained_gen.tasks.extraction.parts import Splitter
from constrained_gen.tasks.extraction.schemas import Keys, Target

# The same number or date under each convention, spelt so that it has one reading.
_SAMPLES = {".": "4,821.75", ",": "4.821,75", "DMY": "25/11/2021", "MDY": "11/25/2021"}
_SAMPLES["YMD"] = "2021/11/25"
_BEFORE, _AFTER = 80, 16  # characters around a literal, that show its language
_GREEDY = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "repetition_penalty": 1.0}
_CONVERSION_TOKENS = 64  # besides a string's own


@dataclass(eq=False)
class Reply:
    """The model's answer for one text, or for one part of it."""

    result: Result
    tree: Tree
    literals: Literals
    target: Target
    text: str
    prompt: Prompt | None  # None if no more can be read after it
    form: Form
    is_part: bool

    @property
    def values(self) -> list[Value]:
        return [one for one in values_of(self.tree) if not one.is_empty]

    def may_lack(self, keys: Keys) -> bool:
        kind = self.target.type_at(keys)
        is_single = not any(isinstance(key, int) for key in keys)
        return kind.is_optional or kind.is_nullable or (self.is_part and is_single and bool(keys))


class Question(NamedTuple):
    prompt: Prompt
    replies: tuple[str, ...]


class Questions:
    def __init__(self, engine: Engine, options: GenerationOptions, is_chat: bool):
        self._engine, self._is_chat, self._splitter = engine, is_chat, Splitter(engine.tokenizer)
        self._sees_all = not options.has_media  # a question shows the text, and no image
        eos = {name: ids for name, ids in options.settings.kwargs.items() if name == "eos_token_id"}
        settings = Settings(engine.model, _GREEDY | eos)
        self._options = replace(options.without_media(), settings=settings, top_logprobs=0)

    def settle(self, replies: list[Reply]) -> Events[Any]:
        """Gives each value its confidence, drops those that the model denies, converts the rest."""
        doubted = yield from self._read_again(replies)
        checks = [self._check(reply, value, value.written) for reply, value in doubted]
        denied: dict[Value, float] = {}
        for (_, value), odds in zip(doubted, (yield from self._odds(checks)), strict=True):
            share = _sigmoid(odds)
            value.confidence *= share
            if odds < 0:
                denied[value] = 1 - share
        for reply in replies:
            denied |= {one: one.confidence for one in reply.values if one.written == '""'}
            reply.tree = _without(reply.tree, denied, reply, ()) if denied else reply.tree
        yield from self._convert(replies)

    def _read_again(
        self, replies: list[Reply]
    ) -> Generator[Event[Any], None, list[tuple[Reply, Value]]]:
        """A model that has begun to fill in fields fills them all. So each single value is scored
        again as the reply's first, and if it is no copy, also for a text that states nothing.

        Returns those that may be left out, are no copies, and were not confirmed.
        """
        singles = [
            (reply, value, at == 0)
            for reply in replies
            for at, value in enumerate(reply.values)
            if reply.prompt and not value.is_in_list and value.written != '""'
        ]
        again = [(r.prompt, v) for r, v, is_first in singles if r.prompt and not is_first]
        guessed = [(r.form.blank, v) for r, v, _ in singles if not self._is_copy(r, v)]
        scores = yield from self._scores([Question(p, _alone(v)) for p, v in again + guessed])
        found = [
            whatever_the_length(math.exp(min(b - a, 0)), v.written)
            for (a, b), (_, v) in zip(scores, again + guessed, strict=True)
        ]
        second = {value: one for (_, value), one in zip(again, found, strict=False)}
        without = {value: one for (_, value), one in zip(guessed, found[len(again) :], strict=True)}
        doubted = []
        for reply in replies:
            for value in reply.values:
                alone = second.get(value, value.confidence)
                value.confidence = (value.confidence + alone) / 2
                if value in without:
                    value.confidence *= alone / max(alone + without[value], 1e-12)
                if self._is_doubtful(reply, value, alone):
                    doubted.append((reply, value))
        return doubted

    def _is_copy(self, reply: Reply, value: Value) -> bool:
        return value.span is not None and not reply.target.type_at(value.keys).is_choice

    def _is_doubtful(self, reply: Reply, value: Value, alone: float) -> bool:
        keys = value.keys
        if (value.span and not value.forced) or value.written == '""':
            return False
        is_shown = value.written in reply.form.example_values
        if is_shown and not reply.target.type_at(keys).is_choice:
            may_go = value.is_in_list or any(reply.may_lack(keys[:n]) for n in range(len(keys) + 1))
            return may_go
        first = max((at + 1 for at, key in enumerate(keys) if isinstance(key, int)), default=0)
        return alone < 0.5 and any(reply.may_lack(keys[:n]) for n in range(first, len(keys) + 1))

    def _convert(self, replies: list[Reply]) -> Events[Any]:
        ambiguous, unconverted = [], []
        for reply in replies:
            for value in reply.values:
                if not (options := reply.literals.options(value)):
                    unconverted.append((reply, value))
                elif len(left := [one for one in options if not one.is_ruled_out]) > 1:
                    ambiguous.append((reply, value, options, left))
                else:
                    _choose(value, options, [1.0])
        by_notation = [one for one in ambiguous if all(o.convention in _SAMPLES for o in one[3])]
        by_notation = [one for one in by_notation if len({o.words for o in one[3]}) == 1]
        # One answer serves all values of a reply, so that they are read alike.
        questions: dict[object, Question] = {}
        for reply, value, _, left in by_notation:
            key = reply, *sorted(one.convention for one in left)
            questions.setdefault(key, self._notation(reply, value, left))
        found = dict(zip(questions, (yield from self._scores([*questions.values()])), strict=True))
        for reply, value, options, left in by_notation:
            conventions = sorted(one.convention for one in left)
            scores = dict(zip(conventions, found[(reply, *conventions)], strict=True))
            _choose(value, options, _softmax([scores[one.convention] for one in left]))
        settled = {one[1] for one in by_notation}
        others = [one for one in ambiguous if one[1] not in settled]
        checks = [
            self._check(reply, value, dumps(one.words) if is_piece else one.json)
            for reply, value, _, left in others
            for is_piece in [len({one.words for one in left}) > 1]
            for one in left
        ]
        odds = iter((yield from self._odds(checks)))
        for _, value, options, left in others:
            _choose(value, options, _softmax([next(odds) for _ in left]))
        yield from self._write_typed(unconverted)

    def _write_typed(self, values: list[tuple[Reply, Value]]) -> Events[Any]:
        """One that fails stays as it was written, and so makes the answer invalid."""
        asked = [(*one, request) for one in values if (request := self._conversion(*one))]
        if not asked:
            return
        generation = self._engine.generate([one[2] for one in asked], self._options)
        outputs = yield from collected(generation.events)
        for (reply, value, _), (_, result) in zip(asked, outputs, strict=True):
            reply.result = replace(reply.result, usage=reply.result.usage + result.usage)
            if not result.error:
                (own,) = result.fields.values()
                value.json = result.text[len(dumps(_name(value))) + 2 : -1].strip()
                value.confidence *= whatever_the_length(own.confidence, value.json)
                value.forced |= own.forced
                value.span = None if value.json == NULL else own.span or value.span

    def _conversion(self, reply: Reply, value: Value) -> Request | None:
        kind, name = reply.target.type_at(value.keys), _name(value)

        def object_of(schema: Any) -> str:
            return dumps({"type": "object", "properties": {name: schema}, "required": [name]})

        lacks = [{"type": "null"}] * reply.may_lack(value.keys)
        schema = json.loads(object_of({"anyOf": [kind.schema, *lacks]}))
        try:
            constraint = reply.target.compiled(
                dumps(schema | {"additionalProperties": False}), False
            )
        except ConstraintError:
            return None
        shown = object_of(kind.shown)
        prompt = prompts.for_conversion(reply.text, value.written, shown, self._is_chat)
        return Request(
            prompt, constraint, None, reply.text, len(value.written) + _CONVERSION_TOKENS
        )

    def _notation(self, reply: Reply, value: Value, options: list[Option]) -> Question:
        """Which sample is likelier in the literal's place."""
        start, end = value.span or (min(len(reply.text), _BEFORE),) * 2
        before, after = reply.text[max(start - _BEFORE, 0) : start], reply.text[end : end + _AFTER]
        prompt, opening = self._writing
        conventions = sorted(one.convention for one in options)
        words = options[0].words
        digits = [at for at, char in enumerate(words) if char.isdecimal()] or [0]
        mark = next((char for char in words[digits[0] :] if char in "./- "), "/")
        before, after = before + words[: digits[0]], words[digits[-1] + 1 :] + after
        samples = (_SAMPLES[one].replace("/", mark) for one in conventions)
        return Question(prompt, tuple(f"{opening} {before}{one}{after}" for one in samples))

    @cached_property
    def _writing(self) -> tuple[Prompt, str]:
        return prompts.for_writing(self._is_chat)

    def _check(self, reply: Reply, value: Value, shown: str) -> Question | None:
        """None if the model cannot be asked, as it would lack the images or the room."""
        if not (self._sees_all and self._splitter.fits(reply.text + shown, self._room)):
            return None
        prompt = prompts.for_check(reply.text, _name(value), shown, self._is_chat)
        return Question(prompt, ("Yes", "No"))

    @cached_property
    def _room(self) -> int:
        empty = prompts.for_check("", "", "", self._is_chat)
        return self._splitter.room(self._engine.context, empty)

    def _odds(self, checks: list[Question | None]) -> Generator[Event[Any], None, list[float]]:
        """The log-odds of Yes; 0 for a question that is not asked."""
        scores = iter((yield from self._scores([one for one in checks if one])))
        return [float(np.nan_to_num(-np.diff(next(scores))[0])) if one else 0.0 for one in checks]

    def _scores(self, questions: list[Question]) -> Generator[Event[Any], None, list[list[float]]]:
        """The log-probability of each reply. Questions with the same prompt share a request."""
        if not questions:
            return []
        shared: dict[int, tuple[Prompt, dict[str, int]]] = {}
        for prompt, replies in questions:
            _, indices = shared.setdefault(id(prompt), (prompt, {}))
            for one in replies:
                indices.setdefault(one, len(indices))
        requests = [ScoreRequest(prompt, (*indices,)) for prompt, indices in shared.values()]
        scores = yield from collected(self._engine.score(requests, self._options, ends=False))
        found = {key: one.tolist() for key, one in zip(shared, scores, strict=True)}
        return [
            [found[id(prompt)][shared[id(prompt)][1][one]] for one in replies]
            for prompt, replies in questions
        ]


def _alone(value: Value) -> tuple[str, str]:
    """A reply up to the value, and with it. Closing marks stay out, as they join the next token."""
    opening = "".join(f"{{{dumps(key)}: " for key in value.keys).rstrip()
    end = max((at + 1 for at, char in enumerate(value.written) if char.isalnum()), default=None)
    return opening, f"{opening} {value.written[:end]}".lstrip()


def _name(value: Value) -> str:
    return next((key for key in reversed(value.keys) if isinstance(key, str)), "value")


def _choose(value: Value, options: list[Option], shares: list[float]) -> None:
    """`shares` are those of the first options that are not ruled out. Of equals, the first wins."""
    ranked = sorted(options, key=lambda one: one.is_ruled_out)
    pairs = sorted(zip(ranked, shares + [0.0] * len(ranked), strict=False), key=lambda p: -p[1])
    (best, share), *others = pairs
    value.alternatives = [
        Alternative(json.loads(one.json), value.confidence * own, value.span) for one, own in others
    ]
    value.json, value.confidence = best.json, value.confidence * share


def _without(tree: Tree, denied: dict[Value, float], reply: Reply, keys: Keys) -> Tree:
    """A denied value becomes null, as does an object of them. An item of them goes."""
    if reply.may_lack(keys) and _is_denied(tree, denied, reply):
        confidence = min(denied[one] for one in values_of(tree) if one in denied)
        was = [tree.as_alternative()] if isinstance(tree, Value) and tree.written != '""' else []
        return Value(keys, NULL, False, NULL, confidence, None, was)
    if isinstance(tree, dict):
        return {key: _without(one, denied, reply, (*keys, key)) for key, one in tree.items()}
    if isinstance(tree, list):
        is_tuple = reply.target.type_at(keys).is_tuple
        kept = [
            (at, o) for at, o in enumerate(tree) if is_tuple or not _is_denied(o, denied, reply)
        ]
        return [_without(one, denied, reply, (*keys, at)) for at, one in kept]
    return tree


def _is_denied(tree: Tree, denied: dict[Value, float], reply: Reply) -> bool:
    """A choice beside other values, such as a name's type, does not count."""
    values = [one for one in values_of(tree) if not one.is_empty]
    stated = [one for one in values if not reply.target.type_at(one.keys).is_choice] or values
    return bool(stated) and all(one in denied for one in stated)


def _sigmoid(odds: float) -> float:
    return _softmax([odds, 0.0])[0]


def _softmax(scores: list[float]) -> list[float]:
    found = np.nan_to_num(np.array(scores))
    return list(map(float, np.exp(found - np.logaddexp.reduce(found))))
