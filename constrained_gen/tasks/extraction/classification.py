"""`extract` of a bare choice, decided by whole options."""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch

from constrained_gen.engine.engine import Engine
from constrained_gen.engine.events import Events, Generation, Output, collected, mapped
from constrained_gen.engine.fields import Spans
from constrained_gen.engine.options import GenerationOptions
from constrained_gen.engine.request import Constraints, ScoreRequest
from constrained_gen.engine.result import Field, failed
from constrained_gen.errors import ConstraintError
from constrained_gen.grammar import CompiledConstraint
from constrained_gen.schema.specs import ChoiceSpec, JsonSpec
from constrained_gen.schema.view import SchemaView
from constrained_gen.tasks.extraction.prompts import ExtractionPrompt
from constrained_gen.tasks.generation import generate
from constrained_gen.tasks.ranking import ranking

# A model favours some labels whatever the text says. Dividing by all of that overshoots.
_PRIOR_EXPONENT = 0.5
_CONTENT_FREE = "", "N/A"
_MARGIN = 6  # an option this far below the best has a share under 0.3%
# Small models lose their way in a long list of phrases, so there a label gains by sharing words
# with the text, as far as the model is unsure. Single words would mislead, as in "no surprise".
_LONG_LIST = 12
_WORDING_WEIGHT = 45  # per nat of entropy
# With any other keyword, such as sampling, the caller asks for token-by-token decoding.
_KEYWORDS = {"logprobs", "top_logprobs", "source", "seed", "max_new_tokens", "guard_kernels"}
_KEYWORDS |= {"eos_token_id", "chat_template_kwargs", "split_special_tokens"}
_KEYWORDS |= {"do_sample", "temperature", "repetition_penalty", "reason_first"}
_KEYWORDS |= {"engine", "whitespace", "key_order", "documents", "thinking"}

_CAMEL_CASE = re.compile(r"(?<=[a-z])(?=[A-Z])")
_WORD = re.compile(r"[^\W_]+")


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


class Classification:
    def __init__(
        self,
        engine: Engine,
        texts: list[str],
        constraints: Constraints,
        prompts: Mapping[CompiledConstraint, ExtractionPrompt],
        options: GenerationOptions,
    ):
        self._engine, self._options, self._templates = engine, options, prompts
        self._constraints = [one for one in constraints if one]
        self._labels = {one: labels_of(one) for one in prompts}
        pairs = zip(self._constraints, texts, strict=True)
        self._prompts = [prompts[one].for_text(text) for one, text in pairs]
        self._texts, self._index, self._choice = texts, cache(LabelIndex), cache(self._compile)
        self._shares: dict[int, tuple[str, float]] = {}
        # This never runs. It finds the texts that leave no room for the longest label.
        longest = {one: max(labels, key=len) for one, labels in self._labels.items()}
        self._longest = self._writing([longest[one] for one in self._constraints])

    def generation(self) -> Generation:
        return self._longest._replace(events=self._events())

    def _events(self) -> Events[Output]:
        engine, options, constraints = self._engine, self._options, self._constraints
        fit = [index for index, one in enumerate(self._longest.requests) if not one.failure]
        labels = {constraints[index]: (*self._labels[constraints[index]],) for index in fit}
        biases = {}
        for constraint, some in labels.items():
            empty = map(self._templates[constraint].for_text, _CONTENT_FREE)
            requests = [ScoreRequest(prompt, some) for prompt in empty]
            priors = yield from collected(engine.score(requests, options))
            prior = torch.stack(priors).softmax(1).mean(0).clamp(min=1e-13)
            biases[some] = tuple((-_PRIOR_EXPONENT * prior.log()).tolist())
        asked = {index: labels[constraints[index]] for index in fit}
        requests = [ScoreRequest(self._prompts[at], one, biases[one]) for at, one in asked.items()]
        scores = yield from collected(engine.score(requests, options, margin=_MARGIN))
        self._shares = dict(zip(fit, map(self._best, fit, scores, asked.values()), strict=True))
        # Writing the best label gives the result its tokens and their log-probabilities.
        first = (next(iter(self._labels[one])) for one in constraints)
        best = [self._shares.get(at, (label,))[0] for at, label in enumerate(first)]
        yield from mapped(self._writing(best).events, self._with_value)

    def _with_value(self, index: int, output: Output) -> Output:
        request, result = output
        if index not in self._shares:
            return Output(request, self._longest.initial(index))
        if result.error:
            return output
        constraint, (label, share) = self._constraints[index], self._shares[index]
        option = self._labels[constraint][label]
        span = Spans(request.source).find(label if label == option.value else None)
        result = replace(result, text=option.text, finish="complete")
        try:
            value = constraint.outputs.parse_text(option.text)
        except ConstraintError as error:
            return Output(request, failed(replace(result, fields={}), "invalid", str(error)))
        return Output(request, replace(result, value=value, fields={"": Field(share, False, span)}))

    def _best(self, index: int, scores: torch.Tensor, labels: tuple[str, ...]) -> tuple[str, float]:
        if len(labels) >= _LONG_LIST and self._index(labels).are_phrases:
            similarities = torch.tensor(self._index(labels).similarities(self._texts[index]))
            entropy = torch.special.entr(scores.softmax(0)).sum()
            scores = scores + _WORDING_WEIGHT * entropy * similarities
        return ranking(scores, labels)[0]

    def _writing(self, labels: list[str]) -> Generation:
        constraints: Constraints = list(map(self._choice, labels))
        return generate(self._engine, self._prompts, constraints, self._options)

    def _compile(self, label: str) -> CompiledConstraint:
        like = self._constraints[0]
        settings = like.vocabulary, "llguidance", like.stops, like.width
        return CompiledConstraint(ChoiceSpec((label,)), *settings)


class LabelIndex:
    """How much of its wording each label shares with a text. It compares sets of character
    trigrams, which need no stemmer, weighted by their inverse frequency among the labels."""

    def __init__(self, labels: Sequence[str]):
        self.are_phrases = 2 * sum(len(_words(label)) > 1 for label in labels) > len(labels)
        self._labels = list(map(_trigrams, labels))
        self._counts = Counter(trigram for label in self._labels for trigram in label)
        self._totals = list(map(self._weight, self._labels))

    def similarities(self, text: str) -> list[float]:
        """The squared cosine for each label, so that a chance match counts for next to nothing."""
        trigrams = _trigrams(text)
        own = self._weight(trigrams)
        return [
            self._weight(label & trigrams) ** 2 / (total * own or 1)
            for label, total in zip(self._labels, self._totals, strict=True)
        ]

    def _weight(self, trigrams: Iterable[str]) -> float:
        return math.fsum(math.log(len(self._labels) / (self._counts[one] or 1)) for one in trigrams)


def _words(text: str) -> set[str]:
    return set(_WORD.findall(_CAMEL_CASE.sub(" ", text).casefold()))


def _trigrams(text: str) -> set[str]:
    words = (f" {word} " for word in _words(text))
    return {word[at : at + 3] for word in words for at in range(len(word) - 2)}
