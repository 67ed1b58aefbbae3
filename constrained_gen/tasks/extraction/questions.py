"""What the model is asked about its own replies. Each step takes all replies in one batch."""

from __future__ import annotations

import math
from collections.abc import Generator
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

from constrained_gen.chat.prompts import Prompt
from constrained_gen.engine.engine import Engine
from constrained_gen.engine.events import Event, Events, collected
from constrained_gen.engine.options import GenerationOptions
from constrained_gen.engine.request import Request, ScoreRequest
from constrained_gen.errors import ConstraintError
from constrained_gen.hf.settings import Settings
from constrained_gen.tasks.extraction import prompts
from constrained_gen.tasks.extraction.answers import (
    Value,
    dumps,
    parse,
    values_of,
    whatever_the_length,
)
from constrained_gen.tasks.extraction.parts import Splitter
from constrained_gen.tasks.extraction.replies import (
    AROUND,
    SAMPLES,
    Found,
    Reply,
    take_best,
    weigh_by_places,
    without_denied,
)

_BEFORE, _AFTER = 80, 16  # characters around a literal, that show its language
_GREEDY = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "repetition_penalty": 1.0}
_CONVERSION_TOKENS = 64  # besides a string's own
_TINY, _LEAST = 1e-12, -1e4  # in place of a probability of 0, and of its logarithm


class Question(NamedTuple):
    prompt: Prompt
    replies: tuple[str, ...]


class Questions:
    def __init__(self, engine: Engine, options: GenerationOptions, is_chat: bool):
        self._engine, self._is_chat, self._splitter = engine, is_chat, Splitter(engine)
        self._sees_all = not options.has_media  # a question shows the text, and no image
        self._expects_copies = not (options.has_media or options.reason_first)
        eos = {name: ids for name, ids in options.settings.kwargs.items() if name == "eos_token_id"}
        settings = Settings(engine.model, _GREEDY | eos)
        self._options = replace(options.without_media(), settings=settings, top_logprobs=0)

    def settle(self, replies: list[Reply]) -> Events[Any]:
        """Converts each value, gives it its confidence, and drops those that the model denies."""
        found = [Found(r, v, r.literals.options(v)) for r in replies for v in r.values]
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
        for reply in replies:
            if denied:
                reply.tree = without_denied(reply.tree, denied, reply, ())
            if self._expects_copies:
                weigh_by_places(reply)

    def weigh_rivals(self, fields: list[list[Found]]) -> Events[Any]:
        """Each list has the answers of a text's parts for one single value, in the text's order.

        A model is sure of the best that a part offers, however poor that is. So the answers are
        scored again, for one text of all their passages, and the winner is checked.
        """
        asked = [(some, question) for some in fields if (question := self._among(some))]
        scores = yield from self._scores([question for _, question in asked])
        for (some, _), (before, *afters) in zip(asked, scores, strict=True):
            for (_, value, _), after in zip(some, afters, strict=True):
                value.confidence = math.sqrt(value.confidence * _read(before, after, value))
        winners = [max(some, key=lambda one: one.value.confidence) for some in fields]
        optional = (one for one in winners if one.kind.is_optional or one.kind.is_nullable)
        denied = yield from self._denied({one.value: (one, one.passage) for one in optional})
        for some, winner in zip(fields, winners, strict=True):
            for _, value, _ in some if winner.value in denied else ():
                value.alternatives += (value.as_alternative(),)
                value.clear(denied[winner.value])

    def _among(self, rivals: list[Found]) -> Question | None:
        text = "\n\n".join(dict.fromkeys(passage for one in rivals for passage in one.evidence))
        openings, replies = zip(*(_alone(one.value) for one in rivals), strict=True)
        form, size = rivals[0].reply.form, text + max(replies, key=len)
        if rivals[0].reply.prompt and self._splitter.fits(size, self._splitter.room(form.blank)):
            return Question(form.prompt.for_text(text), (openings[0], *replies))
        return None

    def _denied(
        self, asked: dict[Value, tuple[Found, str]]
    ) -> Generator[Event[Any], None, dict[Value, float]]:
        """Checks each value against a text. Returns those that fail, and how surely.

        The check is lenient. So for a value with no words in the text, it is averaged with the
        probability of the value's tokens, which is low for one that the model made up.
        """
        checks = [self._check(one, text, one.value.written) for one, text in asked.values()]
        denied = {}
        for (one, _), belief in zip(
            asked.values(), (yield from self._beliefs(checks)), strict=True
        ):
            value = one.value
            # Scaling the confidence a second time gives the mean probability of a token.
            own = whatever_the_length(value.confidence, value.written)
            verdict = (
                belief if value.span or one.kind.is_choice else min(belief, (belief + own) / 2)
            )
            value.confidence *= belief
            if verdict < 0.5:
                denied[value] = 1 - verdict
        return denied

    def _write_typed(self, unconverted: list[Found]) -> Events[Any]:
        """One that fails stays as it was written, and so makes the answer invalid."""
        asked = [(one, request) for one in unconverted if (request := self._conversion(one))]
        if not asked:
            return
        generation = self._engine.generate([request for _, request in asked], self._options)
        outputs = yield from collected(generation.events)
        for ((reply, value, options), _), (_, result) in zip(asked, outputs, strict=True):
            has_no_choice = len(reply.literals.to_choose_from(value)) == 1
            reply.usage += result.usage
            if not result.error:
                (typed,) = values_of(parse(result.text, result.fields))
                value.json = value.written = typed.written
                value.confidence *= 1 if has_no_choice else typed.confidence
                value.forced = typed.forced
                reply.literals.locate_again(value)
                options += [] if value.is_empty else reply.literals.options(value)

    def _read_again(self, found: list[Found]) -> Generator[Event[Any], None, list[Found]]:
        """A model that has begun to fill in fields fills them all. So each single value is scored
        again as the first of a reply, and unless it is a copy, also for a text that states nothing.

        Returns those to check: they may be left out, have no words of their own in the text, and
        were not confirmed.
        """
        singles = [one for one in found if not one.value.is_in_list and one.value.written != '""']
        asked = {}
        for one in singles:
            prompt, alone = one.reply.prompt, _alone(one.value)
            if prompt and one.value is not next(values_of(one.reply.tree)):
                asked[one.value, "again"] = Question(prompt, alone)
            if prompt and (one.value.span is None or one.kind.is_choice):
                asked[one.value, "blank"] = Question(one.reply.form.blank, alone)
        scores = yield from self._scores([*asked.values()])
        pairs = zip(asked, scores, strict=True)
        read = {key: _read(before, after, key[0]) for key, (before, after) in pairs}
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

    def _choose(self, found: list[Found]) -> Events[Any]:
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
                # Three digits after a mark are far more often thousands than decimals.
                priors = [0.1 if "." in option.json else 1 for option in one.left]
                weights = [p * math.exp(s - max(own)) for p, s in zip(priors, own, strict=True)]
            elif len(one.left) > 1:
                # The usual reading stands as far as the model does not deny it, and so on.
                weights, rest = [], 1.0
                for belief in islice(beliefs, len(one.left)):
                    weights.append(rest * belief)
                    rest *= 1 - belief
            take_best(one, [weight / (sum(weights) or 1) for weight in weights])

    def _conversion(self, one: Found) -> Request | None:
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
        text = one.passage if value.span or one.kind.is_quote else one.passage[: 2 * AROUND]
        prompt = prompts.for_conversion(text, value.written, object_of(shown), self._is_chat)
        return Request(prompt, constraint, None, reply.text, most)

    def _notation(self, one: Found) -> Question:
        """Which convention's sample is likelier in the literal's place."""
        text, words = one.reply.text, one.left[0].words
        start, end = one.value.span or (min(len(text), _BEFORE),) * 2
        digits = [at for at, char in enumerate(words) if char.isdecimal()] or [0]
        before = text[max(start - _BEFORE, 0) : start] + words[: digits[0]]
        after = words[digits[-1] + 1 :] + text[end : end + _AFTER]
        mark = next((char for char in words[digits[0] :] if char in "./- "), "/")
        samples = (SAMPLES[convention].replace("/", mark) for convention in one.conventions)
        prompt, opening = prompts.for_writing(self._is_chat)
        return Question(prompt, tuple(f"{opening} {before}{sample}{after}" for sample in samples))

    def _check(self, one: Found, text: str, shown: str) -> Question | None:
        """None if the model cannot be asked, as it would lack the images or the room."""
        if not (self._sees_all and self._splitter.fits(text + shown, self._room)):
            return None
        prompt = prompts.for_check(text, _name(one.value), shown, self._is_chat)
        return Question(prompt, ("No",))

    @cached_property
    def _room(self) -> int:
        empty = prompts.for_check("", "", "", self._is_chat)
        return self._splitter.room(empty)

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
    ends = range(len(value.written), 0, -1)
    end = next((at for at in ends if value.written[at - 1].isalnum()), None)
    return opening, f"{opening} {value.written[:end]}".lstrip()


def _read(before: float, after: float, value: Value) -> float:
    """The confidence from the scores of those two."""
    return whatever_the_length(math.exp(min(after - before, 0)), value.written) + _TINY


def _name(value: Value) -> str:
    return next((key for key in reversed(value.keys) if isinstance(key, str)), "value")
