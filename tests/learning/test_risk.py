"""The promised error rate, on simulated texts whose true rate is known."""

import numpy as np
import pytest

from constrained_gen.tasks.learning import risk
from constrained_gen.tasks.learning.risk import Rule, Sample


def independent(rng, count):
    confidence = rng.beta(6, 0.4, (count, 5))
    return Sample(confidence, confidence > 0, rng.random(confidence.shape) > confidence)


def single(rng, count):
    return Sample(*(one[:, :1] for one in independent(rng, count)))


def wrong_together(rng, count):
    """The model is sure of all, and 7% of the texts are wrong throughout."""
    confidence = rng.uniform(0.98, 1, (count, 8))
    return Sample(confidence, confidence > 0, np.repeat(rng.random((count, 1)) < 0.07, 8, 1))


def rare_and_long(rng, count):
    """One text in 200 has 40 wrong fields, and the others have two right ones."""
    is_long = rng.random((count, 1)) < 0.005
    confidence = np.where(is_long | (np.arange(40) < 2), 0.99, -1)
    return Sample(confidence, confidence > 0, is_long & (confidence > 0))


def mostly_empty(rng, count):
    """One value that is wrong a tenth of the time, beside nine fields that are rightly empty."""
    is_value = np.tile(np.arange(10) == 0, (count, 1))
    return Sample(np.full((count, 10), 0.99), is_value, is_value & (rng.random((count, 1)) < 0.1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("draw", "least_share"),
    [(independent, 0.5), (single, 0.3), (wrong_together, 0), (rare_and_long, 0), (mostly_empty, 0)],
)
def test_the_rate_holds_nine_times_in_ten(draw, least_share):
    rng, too_high, shares = np.random.default_rng(0), 0, []
    population = draw(rng, 10_000)
    for _ in range(30):
        if rule := risk.certified(draw(rng, 40), [draw(rng, 100)], 0.05):
            wrong, counted = map(np.sum, population.counts(rule))
            too_high += wrong > 0.05 * counted
        shares.append(population.share(rule) if rule else 0)
    assert too_high <= 3 and np.mean(shares) >= least_share


@pytest.mark.parametrize("most", [1, 2, 6])
@pytest.mark.parametrize("together", [False, True])
def test_p_values_are_valid_at_the_limit(most, together):
    rng = np.random.default_rng(0)
    counted = rng.integers(1, most + 1, (4000, 150))
    wrong = (
        counted * (rng.random(counted.shape) < 0.05) if together else rng.binomial(counted, 0.05)
    )
    assert np.mean(risk.p_value(wrong, counted, most, 0.05) <= 0.1) <= 0.1


def test_too_few_texts_prove_nothing():
    def perfect(count):
        return Sample.of([[(0.99, True, False)]] * count)

    assert risk.least_texts(0.05) == 45
    assert risk.certified(perfect(20), [perfect(44)], 0.05) is None
    assert risk.certified(perfect(20), [perfect(45)], 0.05) == Rule(0, 1)
    assert risk.texts_needed(perfect(20), 0.05, 0) == 45
    assert risk.texts_needed(Sample.of([[(0.9, True, True)], []]), 0.05, 0) is None


def test_a_rule_takes_the_surest_values_before_empty_fields():
    confidence, is_value = np.array([0.99, 0.6, 0.8, 0.7, 0.4]), np.arange(5) > 0
    assert Rule(0.5, 2).accepts(confidence, is_value).tolist() == [0, 0, 1, 1, 0]
    assert Rule(0.5, 9).accepts(confidence, is_value).tolist() == [1, 1, 1, 1, 0]
