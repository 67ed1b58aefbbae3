"""Which fields can go unchecked, with a bound on how many of them are wrong.

The method is Learn then Test (Angelopoulos et al., arXiv 2110.01052): rules are put in an order on
one set of labels, and tested in that order on another, until one fails. The unit is the text, so
its fields may depend on each other in any way. docs/labels.md states the guarantee.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

DELTA = 0.1  # the chance that the labels mislead, and the bound does not hold
_MOST_STAKE = 0.9  # below 1, so that one text that is all wrong does not end the test
_THRESHOLDS = 20
_TRIALS, _COPIES = 100, 8  # simulated tests; simulated answers for each text
_MOST_TEXTS = 3000  # more than people label


class Rule(NamedTuple):
    """Accepts the fields of a text that reach the threshold, up to `most` of them.

    Without that limit, one unseen text could hold any number of errors, and no sample could bound
    their share.
    """

    threshold: float
    most: int

    def accepts(self, confidence: Array, is_value: Array) -> Array:
        """The last axis has the fields of a text. Values go before empty fields, surest first."""
        reaches = confidence >= self.threshold
        order = np.argsort(-(reaches * (1 + confidence + 2 * is_value)), kind="stable")
        accepted: Array = reaches & (np.argsort(order) < self.most)
        return accepted


class Sample(NamedTuple):
    """A row for each text and a column for each field. Padding has a confidence of -1."""

    confidence: Array
    is_value: Array
    is_wrong: Array

    @staticmethod
    def of(texts: Sequence[Sequence[tuple[float, bool, bool]]]) -> Sample:
        grid = np.full((len(texts), max([1, *map(len, texts)]), 3), (-1.0, 0, 0))
        for row, fields in zip(grid, texts, strict=True):
            row[: len(fields)] = np.reshape(fields, (-1, 3))
        return Sample(grid[..., 0], grid[..., 1] > 0, grid[..., 2] > 0)

    def share(self, rule: Rule) -> float:
        accepted = rule.accepts(self.confidence, self.is_value)
        return float(accepted.sum() / max((self.confidence >= 0).sum(), 1))

    def counts(self, rule: Rule) -> tuple[Array, Array]:
        """For each text, its accepted fields that are wrong, and those that count. A field that is
        rightly empty does not, or a schema of mostly empty fields would hide its errors."""
        accepted = rule.accepts(self.confidence, self.is_value)
        counted = accepted & (self.is_value | self.is_wrong)
        return (accepted & self.is_wrong).sum(-1), counted.sum(-1)


def least_texts(max_error: float) -> int:
    """With fewer, even a test without any error proves nothing."""
    return math.ceil(math.log(DELTA) / math.log1p(-max_error))


def certified(learning: Sample, tests: Sequence[Sample], max_error: float) -> Rule | None:
    """The last rule to pass on each held-out sample. Only a size may bear on the rules' order."""
    passed = None
    for rule in _in_order(learning, len(tests[0].confidence), max_error):
        if any(p_value(*one.counts(rule), rule.most, max_error) > DELTA for one in tests):
            break
        passed = rule
    return passed


def p_value(wrong: Array, counted: Array, most: int, max_error: float) -> Array:
    """Against an error rate above `max_error`. The last axis has the texts.

    With one field a text, the binomial test is exact. Otherwise the rate is too high just if the
    mean of `wrong - max_error * counted` is above 0. That is a bounded mean, which is tested by
    betting against it (Waudby-Smith and Ramdas, arXiv 2010.09686).
    """
    if most == 1:
        from scipy.special import bdtr

        return np.asarray(bdtr(wrong.sum(-1), counted.sum(-1), max_error))
    loss, size = (wrong - max_error * counted) / ((1 - max_error) * most), wrong.shape[-1]
    # A stake may depend only on the texts before its own.
    variance = (max_error + np.cumsum(loss**2, -1) - loss**2) / np.arange(1, size + 1)
    stake = np.minimum(np.sqrt(-2 * math.log(DELTA) / (max(size, 1) * variance)), _MOST_STAKE)
    return np.asarray(np.exp(-np.cumsum(np.log1p(-stake * loss), -1).max(-1, initial=0)))


def texts_needed(seen: Sample, max_error: float, at_least: int) -> int | None:
    """About how many held-out texts like these would let a rule pass. None: too many."""
    size = max(at_least, least_texts(max_error))
    sums = {rule: np.sum(seen.counts(rule), 1) for rule in _rules(seen)}
    rules = [rule for rule, (wrong, counted) in sums.items() if wrong < max_error * counted]
    while size <= _MOST_TEXTS:
        if any((_trials(seen, rule, size, max_error) <= DELTA).mean() >= 0.5 for rule in rules):
            return size
        size = math.ceil(size * 1.25)
    return None


def _in_order(learning: Sample, size: int, max_error: float) -> list[Rule]:
    """The likeliest to pass comes first, and each accepts more than the one before it. Errors are
    drawn by the calibrated confidences, since the real ones are too few to tell rules apart."""
    confidence, is_value = (np.tile(one, (_COPIES, 1)) for one in learning[:2])
    is_wrong = np.random.default_rng(0).random(confidence.shape) > confidence
    simulated = Sample(confidence, is_value, is_wrong)

    def doubt(rule: Rule) -> tuple[float, float]:
        p_values = _trials(simulated, rule, size, max_error)
        return (p_values > DELTA).mean(), p_values.mean()

    found, share = [], 0.0
    for rule in sorted(_rules(learning), key=doubt):
        # Of two rules that accept the same here, the looser one accepts more of new texts.
        if (own := learning.share(rule) - rule.threshold * 1e-9) > share:
            found.append(rule)
            share = own
    return found


def _rules(sample: Sample) -> list[Rule]:
    confidences, width = sample.confidence[sample.confidence >= 0], sample.confidence.shape[1]
    if not confidences.size:
        return []
    thresholds = {0.0, *np.quantile(confidences, np.arange(1, _THRESHOLDS) / _THRESHOLDS).tolist()}
    limits = {*np.geomspace(1, width, 8).round().astype(int).tolist()}
    return [Rule(threshold, most) for threshold in sorted(thresholds) for most in sorted(limits)]


def _trials(sample: Sample, rule: Rule, size: int, max_error: float) -> Array:
    """The p-values of tests on so many texts, drawn from the sample."""
    wrong, counted = sample.counts(rule)
    drawn = np.random.default_rng(0).integers(len(wrong), size=(_TRIALS, size))
    return p_value(wrong[drawn], counted[drawn], rule.most, max_error)
