"""From a field's confidence to the chance that it is right, by logistic regression."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from constrained_gen.engine.result import Field, Result
from constrained_gen.tasks.learning.fields import Fields

# Profiles store a weight for each feature's name, so changing one needs a new format.
Features = dict[str, float]

_LEAST = 1e-4  # a confidence counts as no nearer than this to 0 or 1
# As if one value of each confidence had been right that often. It keeps a few labels, or labels
# that were all matched, from erasing the order of the confidences.
_PRIOR = (0.1, 0.5, 0.9)


class Observed(NamedTuple):
    pointer: str
    is_value: bool  # otherwise the field says that nothing was missed there
    features: Features


def observed(result: Result, fields: Fields) -> list[Observed]:
    if result.error:
        return []
    found = [
        (at, value, field_at(result, at.pointer, value))
        for at, value in fields.of(fields.answer(result))
    ]
    lowest = min(
        (own.confidence for _, value, own in found if own and value is not None), default=0.5
    )
    listed = []
    for at, value, own in found:
        kind = "empty" if value is None else "value"
        features = _features(kind, own.confidence if own else 0.5) | {f"{kind} at {at.path}": 1}
        if value is None:  # a doubtful value may belong here, or be a piece of what does
            features["empty: lowest confidence"] = _logit(lowest)
        elif own:
            features |= {"value: no span": own.span is None, "value: forced": own.forced}
        listed.append(Observed(at.pointer, value is not None, features))
    return listed


def field_at(result: Result, pointer: str, value: object) -> Field | None:
    """A list or an object that counts as one value is as sure as its least sure part."""
    if pointer in result.fields or not isinstance(value, list | dict):
        return result.fields.get(pointer)
    inner = (one for key, one in result.fields.items() if key.startswith(f"{pointer}/"))
    return min(inner, key=lambda one: one.confidence, default=None)


def fitted(examples: Iterable[tuple[Features, bool]]) -> dict[str, float]:
    """The weights, from fields and whether each was right."""
    from sklearn.feature_extraction import DictVectorizer
    from sklearn.linear_model import LogisticRegression

    rows = [(features, is_right, 1.0) for features, is_right in examples]
    for confidence in _PRIOR:
        features = _features("value", confidence)
        rows += [(features, True, confidence), (features, False, 1 - confidence)]
    all_features, targets, shares = zip(*rows, strict=True)
    vectorizer = DictVectorizer()
    model = LogisticRegression(max_iter=1000)
    model.fit(vectorizer.fit_transform(all_features), targets, sample_weight=shares)
    weights = zip(vectorizer.feature_names_, model.coef_[0].tolist(), strict=True)
    return {"intercept": float(model.intercept_[0]), **dict(weights)}


def probability(weights: Mapping[str, float], features: Features) -> float:
    score = sum(weights.get(name, 0) * one for name, one in (features | {"intercept": 1}).items())
    return (1 + math.tanh(score / 2)) / 2


def _features(kind: str, confidence: float) -> Features:
    return {kind: 1, f"{kind}: confidence": _logit(confidence)}


def _logit(confidence: float) -> float:
    confidence = min(max(confidence, _LEAST), 1 - _LEAST)
    return math.log(confidence / (1 - confidence))
