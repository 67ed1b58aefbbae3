"""What the model is asked about its own replies. Each step takes all replies in one batch."""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Generator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, zip_longest
from typing import Any, NamedTuple, cast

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
    parse,
    values_of,
    whatever_the_length,
)
from constrained_gen.tasks.extraction.forms import Form
from constrained_gen.tasks.extraction.literals import Literals, Option
from constrained_gen.tasks.extraction.parts import Splitter
from constrained_gen.tasks.extraction.schemas import FieldType, Keys, Target

# The same number or date under each convention, spelt so that it has one reading.
_SAMPLES = {".": "4,821.75", ",": "4.821,75", "DMY": "25/11/2021", "MDY": "11/25/2021"}
_SAMPLES["YMD"] = "2021/11/25"
_BEFORE, _AFTER = 80, 16  # characters around a literal, that show its language
_AROUND = 160  # and those that show what it means
_FINALISTS = 4
_GREEDY = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "repetition_penalty": 1.0}
_CONVERSION_TOKENS = 64  # besides a string's own
_TINY, _LEAST = 1e-12, -1e4  # in place of a probability of 0, and of its logarithm


@dataclass(eq=False)
class Reply:
    """The model's answer for one text, or for one part of it."""

    result: Result
    tree: Tree
    literals: Literals
    target: Target
    text: str
    start: int  # of that in the whole text
    prompt: Prompt | None  # None if no more can be read after it
    form: Form
    is_part: bool

    @property
    def values(self) -> list[Value]:
        return [one for one in values_of(self.tree) if not one.is_empty]

    @cached_property
    def singles(self) -> list[Value]:
        return [one for one in self.values if not one.is_in_list]

    def may_lack(self, keys: Keys) -> bool:
        kind = self.target.type_at(keys)
        is_single = not any(isinstance(key, int) for key in keys)
        return kind.is_optional or kind.is_nullable or (self.is_part and is_single and bool(keys))


class _Found(NamedTuple):
    reply: Reply
    value: Value
    options: list[Option]

    @property
    def kind(self) -> FieldType:
        return self.reply.target.type_at(self.value.keys)

    @property
    def left(self) -> list[Option]:
        """The options that nothing has ruled out."""
        return [one for one in self.options if not one.is_ruled_out]

    @property
    def conventions(self) -> tuple[str, ...]:
        """Those of the options left, if nothing else tells them apart."""
        found = tuple(one.convention for one in self.left)
        is_open = len(found) > 1 and len({one.words for one in self.left}) == 1
        return found if is_open and _SAMPLES.keys() >= {*found} else ()

    @property
    def may_go(self) -> bool:
        """Whether it may be left out, or an object around it. An item's object does not count."""
        keys = self.value.keys
        first = max((at + 1 for at, key in enumerate(keys) if isinstance(key, int)), default=0)
        return any(self.reply.may_lack(keys[:end]) for end in range(first, len(keys) + 1))

    @property
    def passage(self) -> str:
        """The text around it, which spares reading the whole again."""
        if not self.value.span or self.kind.is_quote:
            return self.reply.text
        start, end = self.value.span
        return self.reply.text[max(start - _AROUND, 0) : end + _AROUND]

    @property
    def may_lack(self) -> bool:
        return self.reply.may_lack(self.value.keys)

    @property
    def has_rivals(self) -> bool:
        """Whether other parts of the text answer the same field."""
        return self.reply.is_part and not self.value.is_in_list

    @property
    def is_shared(self) -> bool:
        """Whether another single value has the same words of the text."""
        start, end = self.value.span or (0, 0)
        others = (one.span for one in self.reply.singles if one.span and one is not self.value)
        return not self.value.is_in_list and any(low < end and start < high for low, high in others)

    @property
    def is_blank(self) -> bool:
        """Many models write an empty string for a field that the text lacks."""
        is_member = bool(self.value.keys) and isinstance(self.value.keys[-1], str)
        return self.value.written == '""' and is_member and self.may_go

    @property
    def is_overruled(self) -> bool:
        return self.value.forced and self.kind.is_choice and self.may_lack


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
        """Converts each value, gives it its confidence, and drops those that the model denies."""
        found = [_Found(r, v, r.literals.options(v)) for r in replies for v in r.values]
        denied = {one.value: one.value.confidence for one in found if one.is_blank}
        doubtful = yield from self._read_again(found)
        # An option that the mask chose is not the model's answer.
        denied |= {one.value: 1 - one.value.confidence for one in found if one.is_overruled}
        texts = {one.value: (one, one.reply.text) for one in doubtful if not one.has_rivals}
        denied |= yield from self._denied(texts)
        # Most parts lack a field, and then the model's words are neither the text's nor a value.
        lacking = (o.value for o in found if o.has_rivals and not (o.options or o.value.span))
        denied |= dict.fromkeys(lacking, 1.0)
        unconverted = [one for one in found if not one.options]
        unconverted = [o for o in unconverted if not (o.value in denied and o.may_lack)]
        passages = {one.value: (one, one.passage) for one in unconverted}
        yield from self._write_typed(unconverted)
        guesses = (o for o in unconverted if o.options and o.may_go and not o.value.span)
        guesses = (one for one in guesses if not one.has_rivals)
        denied |= yield from self._denied({one.value: passages[one.value] for one in guesses})
        yield from self._choose([one for one in found if one.options])
        for reply in replies if denied else ():
            reply.tree = _without(reply.tree, denied, reply, ())

    def weigh_rivals(self, documents: list[list[Reply]]) -> Events[Any]:
        """Checks the best few answers that the parts of a text give for each single value."""
        ranked = []
        for replies in documents:
            rivals: dict[Keys, list[_Found]] = defaultdict(list)
            for one in (_Found(reply, value, []) for reply in replies for value in reply.values):
                if one.has_rivals:
                    rivals[one.value.keys].append(one)
            ranked += [sorted(some, key=lambda o: -o.value.confidence) for some in rivals.values()]
        best = [one for some in ranked for one in some[:_FINALISTS]]
        denied = yield from self._denied({one.value: (one, one.passage) for one in best})
        for some in ranked:
            finalists = [one.value for one in some[:_FINALISTS]]
            is_absent = some[0].kind.is_optional or some[0].kind.is_nullable
            is_absent &= all(one in denied for one in finalists)
            least = min(one.confidence for one in finalists)
            for at, (_, value, _) in enumerate(some):
                if at >= _FINALISTS:  # what was not checked must not win by that
                    value.confidence *= least
                if is_absent:
                    value.alternatives.append(value.as_alternative())
                    value.json, value.span, value.confidence = NULL, None, denied[finalists[0]]

    def _denied(
        self, asked: dict[Value, tuple[_Found, str]]
    ) -> Generator[Event[Any], None, dict[Value, float]]:
        """Checks each value against a text. Returns those that fail, and how surely."""
        checks = [self._check(one, text, one.value.written) for one, text in asked.values()]
        beliefs = dict(zip(asked, (yield from self._beliefs(checks)), strict=True))
        for value, belief in beliefs.items():
            value.confidence *= belief
        return {value: 1 - belief for value, belief in beliefs.items() if belief < 0.5}

    def _write_typed(self, unconverted: list[_Found]) -> Events[Any]:
        """One that fails stays as it was written, and so makes the answer invalid."""
        asked = [(one, request) for one in unconverted if (request := self._conversion(one))]
        if not asked:
            return
        generation = self._engine.generate([request for _, request in asked], self._options)
        outputs = yield from collected(generation.events)
        for ((reply, value, options), _), (_, result) in zip(asked, outputs, strict=True):
            reply.result = replace(reply.result, usage=reply.result.usage + result.usage)
            if not result.error:
                (typed,) = values_of(parse(result.text, result.fields))
                value.json = value.written = typed.written
                value.confidence, value.forced = value.confidence * typed.confidence, typed.forced
                reply.literals.locate_again(value)
                options += [] if value.is_empty else reply.literals.options(value)

    def _read_again(self, found: list[_Found]) -> Generator[Event[Any], None, list[_Found]]:
        """A model that has begun to fill in fields fills them all. So each single value is scored
        again as the first of a reply, and unless it is a copy, also for a text that states nothing.

        Returns those to check: they may be left out, have no words of their own in the text, and
        were not confirmed.
        """
        singles = [one for one in found if not one.value.is_in_list and one.value.written != '""']
        asked = {}
        for one in singles:
            if (prompt := one.reply.prompt) and one.value is not next(values_of(one.reply.tree)):
                asked[one.value, "again"] = Question(prompt, _alone(one.value))
            if prompt and (one.value.span is None or one.kind.is_choice):
                asked[one.value, "blank"] = Question(one.reply.form.blank, _alone(one.value))
        scores = yield from self._scores([*asked.values()])
        read = {
            key: whatever_the_length(math.exp(min(after - before, 0)), key[0].written) + _TINY
            for key, (before, after) in zip(asked, scores, strict=True)
        }
        doubtful = []
        for one in found:
            value = one.value
            again = read.get((value, "again"), value.confidence + _TINY)
            support = again / (again + read.get((value, "blank"), 0))
            value.confidence = min((value.confidence + again) / 2 * support, 1)
            if (value.span and not one.is_shared) or value.written == '""' or one.is_overruled:
                continue
            is_shown = value.written in one.reply.form.example_values
            is_echo = is_shown and not (one.kind.is_choice or value.span)
            if ((again < 0.5 or is_echo) and one.may_go) or (is_echo and value.is_in_list):
                doubtful.append(one)
        return doubtful

    def _choose(self, found: list[_Found]) -> Events[Any]:
        """Among several readings. Values of a reply with the same conventions are read alike."""
        notations: dict[tuple[Reply, tuple[str, ...]], Question] = {}
        checks: list[Question | None] = []
        for one in found:
            if one.conventions:
                notations.setdefault((one.reply, one.conventions), self._notation(one))
            elif len(one.left) > 1:
                is_piece = len({option.words for option in one.left}) > 1
                in_words = is_piece and one.value.written[0] == '"'
                checks += [
                    self._check(one, one.passage, dumps(o.words) if in_words else o.json)
                    for o in one.left
                ]
        scores = dict(zip(notations, (yield from self._scores([*notations.values()])), strict=True))
        beliefs = iter((yield from self._beliefs(checks)))
        for one in found:
            weights = [1.0]
            if one.conventions:
                own = scores[one.reply, one.conventions]
                weights = [math.exp(score - max(own)) for score in own]
            elif len(one.left) > 1:
                # The usual reading stands as far as the model does not deny it, and so on.
                weights, rest = [], 1.0
                for belief in islice(beliefs, len(one.left)):
                    weights.append(rest * belief)
                    rest *= 1 - belief
            _take_best(one, [weight / (sum(weights) or 1) for weight in weights])

    def _conversion(self, one: _Found) -> Request | None:
        reply, value, name = one.reply, one.value, _name(one.value)

        def object_of(schema: Any, **more: bool) -> str:
            return dumps(
                {"type": "object", "properties": {name: schema}, "required": [name]} | more
            )

        schema, shown = one.kind.schema, one.kind.shown
        if in_text := reply.literals.to_choose_from(value):
            schema = shown = {"enum": in_text}
        schema = {"anyOf": [schema, *[{"type": "null"}] * one.may_lack]}
        try:
            constraint = reply.target.compiled(object_of(schema, additionalProperties=False), False)
        except ConstraintError:
            return None
        most = len(value.written) + _CONVERSION_TOKENS
        text = one.passage if value.span or one.kind.is_quote else one.passage[: 2 * _AROUND]
        prompt = prompts.for_conversion(text, value.written, object_of(shown), self._is_chat)
        return Request(prompt, constraint, None, reply.text, most)

    def _notation(self, one: _Found) -> Question:
        """Which convention's sample is likelier in the literal's place."""
        text, words = one.reply.text, one.left[0].words
        start, end = one.value.span or (min(len(text), _BEFORE),) * 2
        digits = [at for at, char in enumerate(words) if char.isdecimal()] or [0]
        before = text[max(start - _BEFORE, 0) : start] + words[: digits[0]]
        after = words[digits[-1] + 1 :] + text[end : end + _AFTER]
        mark = next((char for char in words[digits[0] :] if char in "./- "), "/")
        samples = (_SAMPLES[convention].replace("/", mark) for convention in one.conventions)
        prompt, opening = prompts.for_writing(self._is_chat)
        return Question(prompt, tuple(f"{opening} {before}{sample}{after}" for sample in samples))

    def _check(self, one: _Found, text: str, shown: str) -> Question | None:
        """None if the model cannot be asked, as it would lack the images or the room."""
        if not (self._sees_all and self._splitter.fits(text + shown, self._room)):
            return None
        prompt = prompts.for_check(text, _name(one.value), shown, self._is_chat)
        return Question(prompt, ("No",))

    @cached_property
    def _room(self) -> int:
        empty = prompts.for_check("", "", "", self._is_chat)
        return self._splitter.room(self._engine.context, empty)

    def _beliefs(self, checks: list[Question | None]) -> Generator[Event[Any], None, list[float]]:
        """The chance that the answer is not No. A model that cannot follow denies nothing."""
        scores = iter((yield from self._scores([one for one in checks if one])))
        return [-math.expm1(next(scores)[0]) if one else 1.0 for one in checks]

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
        finite = (one.nan_to_num(_LEAST, neginf=_LEAST).tolist() for one in scores)
        found = dict(zip(shared, finite, strict=True))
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


def _take_best(one: _Found, shares: list[float]) -> None:
    """`shares` are those of the options left. Of equals, the first wins."""
    value, ranked = one.value, sorted(one.options, key=lambda option: option.is_ruled_out)
    pairs = sorted(zip_longest(ranked, shares, fillvalue=0.0), key=lambda pair: -pair[1])
    (best, share), *others = cast(list[tuple[Option, float]], pairs)
    one.reply.literals.narrow(value, best.words)
    value.alternatives = [
        Alternative(json.loads(option.json), value.confidence * own, value.span)
        for option, own in others
    ]
    value.json, value.confidence = best.json, value.confidence * share


def _without(tree: Tree, denied: dict[Value, float], reply: Reply, keys: Keys) -> Tree:
    """A denied value becomes null, as does an object of them. An item of them goes."""
    if not isinstance(tree, list) and reply.may_lack(keys) and _is_denied(tree, denied, reply):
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
