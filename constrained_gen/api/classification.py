"""`extract` of a bare choice, decided by whole options."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch

from constrained_gen.api.call import Call, Steps, grouped, stage
from constrained_gen.api.executor import Executor
from constrained_gen.api.fields import Spans
from constrained_gen.api.ranking import Options, OptionScorer, ranking
from constrained_gen.api.request import RequestRow
from constrained_gen.api.result import Field, Result
from constrained_gen.api.similarity import LabelIndex
from constrained_gen.api.sources import Constraints
from constrained_gen.chat.extraction import ExtractionPrompt
from constrained_gen.errors import ConstraintError
from constrained_gen.grammar import CompiledConstraint
from constrained_gen.schema.specs import ChoiceSpec, JsonSpec
from constrained_gen.schema.view import SchemaView

# A model favours some labels whatever the text says. Dividing by all of that overshoots.
_PRIOR_EXPONENT = 0.5
_CONTENT_FREE = "", "N/A"
_MARGIN = 6  # an option this far behind the best has a share under 0.3%
# Small models lose their way in a long list of phrases, so there a label gains by sharing words
# with the text, as far as the model is unsure. Single words would mislead, as in "no surprise".
_LONG_LIST = 12
_WORDING_WEIGHT = 45  # per nat of entropy
# With any other keyword, such as sampling, the caller asks for token-by-token decoding.
_KEYWORDS = {"logprobs", "top_logprobs", "source", "seed", "max_new_tokens", "guard_kernels"}
_KEYWORDS |= {"eos_token_id", "chat_template_kwargs", "split_special_tokens"}
_KEYWORDS |= {"do_sample", "temperature", "repetition_penalty", "reason_first"}


class Option(NamedTuple):
    text: str  # as the constraint has it
    value: Any  # plain data


def is_for_ranking(kwargs: dict[str, Any]) -> bool:
    is_plain = not (kwargs.get("do_sample") or kwargs.get("reason_first"))
    return is_plain and kwargs.keys() <= _KEYWORDS and kwargs["repetition_penalty"] == 1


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
        executor: Executor,
        texts: list[str],
        constraints: Constraints,
        prompts: Mapping[CompiledConstraint, ExtractionPrompt],
        kwargs: dict[str, Any],
    ):
        self._executor, self._kwargs, self._templates = executor, kwargs, prompts
        self._constraints = [one for one in constraints if one]
        self._labels = {one: labels_of(one) for one in prompts}
        pairs = zip(self._constraints, texts, strict=True)
        self._prompts = [prompts[one].for_text(text) for one, text in pairs]
        self.size, self._shares = len(texts), dict[int, tuple[str, float]]()
        self._texts, self._index = texts, cache(LabelIndex)
        self._refused: dict[int, Result] = {}
        # This checks the keywords, and finds the texts that leave no room for the longest label.
        self._choice = cache(self._compile)
        longest = {one: max(labels, key=len) for one, labels in self._labels.items()}
        self._outputs = self._prepare([longest[one] for one in self._constraints]).outputs

    def steps(self) -> Steps:
        kwargs, constraints = self._kwargs, self._constraints
        templating, as_text = kwargs.get("chat_template_kwargs"), kwargs.get("split_special_tokens")
        scorer = OptionScorer(
            self._executor, kwargs.get("eos_token_id"), templating or {}, as_text is not False
        )
        fit = [index for index in range(self.size) if not self.row(index).error]
        options = {constraints[index]: (*self._labels[constraints[index]],) for index in fit}
        biases = {}
        for constraint, labels in options.items():
            empty = list(map(self._templates[constraint].for_text, _CONTENT_FREE))
            steps, priors = scorer.score(empty, [labels] * len(empty))
            yield from stage(steps)
            prior = torch.stack(priors).softmax(1).mean(0).clamp(min=1e-13)
            biases[labels] = (-_PRIOR_EXPONENT * prior.log()).tolist()
        asked = [options[constraints[index]] for index in fit]
        prompts = [self._prompts[index] for index in fit]
        steps, scores = scorer.score(prompts, asked, biases=biases, margin=_MARGIN)
        yield from stage(steps)
        self._shares = dict(zip(fit, map(self._best, fit, scores, asked), strict=True))
        # Writing the best label gives the result its tokens and their log-probabilities.
        first = (next(iter(self._labels[one])) for one in constraints)
        call = self._prepare([self._shares.get(at, (label,))[0] for at, label in enumerate(first)])
        refused = {
            at: self._outputs.result(at) for at in range(self.size) if at not in self._shares
        }
        self._outputs, self._refused = call.outputs, refused
        yield from call.steps

    def result(self, index: int) -> Result:
        if index in self._refused:
            return self._refused[index]
        result, constraint = self._outputs.result(index), self._constraints[index]
        if result.error:
            return result
        label, share = self._shares[index]
        option = self._labels[constraint][label]
        span = Spans(self.row(index).source).find(label if label == option.value else None)
        result = replace(result, text=option.text, finish="complete")
        try:
            value = constraint.outputs.parse_text(option.text)
        except ConstraintError as error:
            return replace(result, value=None, error=str(error), fields={})
        return replace(result, value=value, fields={"": Field(share, False, span)})

    def results(self) -> list[Any]:
        return grouped(self, self.size, self.size)

    def row(self, index: int) -> RequestRow:
        return self._outputs.row(index)

    def _best(self, index: int, scores: torch.Tensor, labels: Options) -> tuple[str, float]:
        if len(labels) >= _LONG_LIST and self._index(labels).are_phrases:
            similarities = torch.tensor(self._index(labels).similarities(self._texts[index]))
            entropy = torch.special.entr(scores.softmax(0)).sum()
            scores = scores + _WORDING_WEIGHT * entropy * similarities
        return ranking(scores, labels)[0]

    def _prepare(self, labels: list[str]) -> Call:
        constraints = list(map(self._choice, labels))
        return self._executor.prepare(self._prompts, constraints, False, **self._kwargs)

    def _compile(self, label: str) -> CompiledConstraint:
        like = self._constraints[0]
        settings = like.vocabulary, "llguidance", like.stops, like.width
        return CompiledConstraint(ChoiceSpec((label,)), *settings)
