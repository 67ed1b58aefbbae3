"""The labelled tasks: their items, and how an answer is judged."""

import json
import re
from hashlib import blake2b

import numpy as np

from benchmarks.harness.judge import read_cases


def halves(path, task):
    """The items to choose settings on, and those to report on."""
    items = [item for item in read_cases(path) if item["task"] == task]
    items.sort(key=lambda item: blake2b(item["text"].encode()).digest())
    return items[: len(items) // 2], items[len(items) // 2 :]


def by_group(items):
    groups = {}
    for item in items:
        groups.setdefault(item["group"], []).append(item)
    return groups


def json_values(text):
    """The outermost objects in a free reply."""
    found, at = [], 0
    while (at := text.find("{", at)) >= 0:
        try:
            value, at = json.JSONDecoder().raw_decode(text, at)
            found.append(value)
        except ValueError:
            at += 1
    return found


def last_number(text):
    found = re.findall(r"-?\d[\d,]*(?:\.\d+)?", text)
    return float(found[-1].replace(",", "")) if found else None


def are_calls_right(calls, answer):
    """BFCL's rule: the same calls in any order, each argument among its accepted values."""
    if not answer or not calls:
        return not answer and not calls
    ((name, accepted),) = answer[0].items()
    return any(
        are_calls_right(calls[:at] + calls[at + 1 :], answer[1:])
        for at, call in enumerate(calls)
        if call[0] == name and _matches(call[1], accepted)
    )


def _matches(value, accepted):
    if isinstance(accepted, dict):
        options = {key: one if isinstance(one, list) else [one] for key, one in accepted.items()}
        return (
            isinstance(value, dict)
            and value.keys() <= options.keys()
            and all(
                any(_matches(value[key], one) for one in some) if key in value else "" in some
                for key, some in options.items()
            )
        )
    if isinstance(accepted, list):
        same_size = isinstance(value, list) and len(value) == len(accepted)
        return same_size and all(map(_matches, value, accepted))
    if isinstance(accepted, str) and isinstance(value, str):
        value, accepted = (re.sub(r"[ ,./\-_*^]", "", one).lower() for one in (value, accepted))
    return value == accepted


def f1(counts):
    """Each row counts an item's right, given and wanted answers. With one each, it is accuracy."""
    right, given, wanted = np.sum(counts, axis=0)
    return 2 * right / max(given + wanted, 1)


def auroc(items):
    """Each item lists its fields: a confidence, and whether the field is right."""
    pairs = np.asarray([pair for item in items for pair in item], dtype=float).reshape(-1, 2)
    right, wrong = pairs[pairs[:, 1] == 1, 0, None], pairs[pairs[:, 1] == 0, 0]
    return np.mean((right > wrong) + (right == wrong) / 2) if right.size * wrong.size else np.nan


def with_interval(measure, items):
    """The figure, and its 95% interval from 1,000 resamplings of the items."""
    draws = np.random.default_rng(0).integers(len(items), size=(1000, len(items)))
    found = [measure([items[at] for at in draw]) for draw in draws]
    return measure(items), *np.nanpercentile(found, [2.5, 97.5])
