"""Biases on tokens, sequences and strings, and OpenAI's penalties, as logits processors."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence, Set
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import LogitsProcessor

from constrained_gen.errors import DeadEnd
from constrained_gen.hf.allowed_tokens import read_ids, warn_of_dropped
from constrained_gen.masks.biases import Biases, BiasTable, Penalties, add_biases, stage_biases
from constrained_gen.masks.scores import check_step
from constrained_gen.vocabulary import text_tokenizer

# Far past any logit, and low enough that no sum of biases reaches infinity.
_HUGE = 1e300


class LogitsBias(LogitsProcessor):
    """Adds a number to the scores of chosen tokens; `-inf` bans them.

    A key is a token id, a tuple of ids or, with `tokenizer`, a string. A key of several tokens
    biases the last where the row ends with the others. A list holds one dict, or None, per prompt.
    Ids that the scores do not have are dropped, with one warning.
    """

    supports_continuous_batching = False

    def __init__(
        self,
        biases: Mapping[Any, float] | Sequence[Mapping[Any, float] | None],
        tokenizer: Any = None,
    ):
        tokenizer = None if tokenizer is None else text_tokenizer(tokenizer)
        self._tables = [BiasTable(_read_biases(group, tokenizer)) for group in _groups(biases)]
        self._depth = max(table.depth for table in self._tables)
        self._staged: dict[tuple[int, torch.device, torch.dtype], Biases | None] = {}
        self._warned = False

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        check_step(input_ids, scores)
        # Beams and return sequences repeat each prompt in place.
        repeats, extra = divmod(len(scores), len(self._tables))
        if extra:
            raise ValueError(
                f"There are {len(self._tables)} dicts of biases for {len(scores)} rows. "
                "Give one per prompt, with None for no bias, or a single dict for all."
            )
        layers = [self._always(scores)]
        if self._depth:
            tails = input_ids[:, -self._depth :].tolist()
            found = [self._tables[row // repeats].after(tail) for row, tail in enumerate(tails)]
            layers.append(stage_biases(found, scores))
        return add_biases(scores, [layer for layer in layers if layer is not None])

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_staged": {}}  # the receiver may not have these devices

    def _always(self, scores: torch.Tensor) -> Biases | None:
        key = (scores.shape[1], scores.device, scores.dtype)
        if key not in self._staged:
            self._check_width(scores.shape[1])
            self._staged[key] = stage_biases([table.always for table in self._tables], scores)
        return self._staged[key]

    def _check_width(self, width: int) -> None:
        for index, table in enumerate(self._tables):
            if all(table.always.get(token) == -math.inf for token in range(width)):
                raise DeadEnd(
                    f"The biases for prompt {index} ban all ids from 0 to {width - 1}. "
                    "Leave at least one token unbanned."
                )
        dropped = [t for table in self._tables for t in table.targets if not 0 <= t < width]
        if dropped and not self._warned:
            self._warned = True
            warn_of_dropped("biases on token ids", np.array(dropped), width, stacklevel=4)


def _groups(biases: Any) -> list[Mapping[Any, float]]:
    groups = [biases] if isinstance(biases, Mapping) else biases
    listed = isinstance(groups, Sequence) and len(groups) > 0
    if not listed or not all(group is None or isinstance(group, Mapping) for group in groups):
        raise TypeError(
            "Biases must be a dict such as {1234: -5.0, (17, 42): 2.0}, or a list with one such "
            "dict or None per prompt."
        )
    return [group or {} for group in groups]


def _read_biases(biases: Mapping[Any, float], tokenizer: Any) -> Iterator[tuple[list[int], float]]:
    """Each token sequence that a key stands for, with its bias."""
    for key, value in biases.items():
        bias, is_text = _bias(key, value), isinstance(key, str) and key
        for sequence in _tokenizations(tokenizer, key) if is_text else [_sequence(key)]:
            yield sequence, bias


def _sequence(key: Any) -> list[int]:
    if isinstance(key, str | tuple | range) and not key:
        raise ValueError(f"The bias key {key!r} is empty. Give at least one token.")
    flags = isinstance(key, tuple) and any(isinstance(item, bool | np.bool_) for item in key)
    try:
        sequence: list[int] = [] if flags or isinstance(key, Set) else read_ids(key).tolist()
    except TypeError:
        sequence = []
    if not sequence:
        raise TypeError(f"A bias key must be a token id, a tuple of ids or a string, not {key!r}.")
    return sequence


def _bias(key: Any, value: Any) -> float:
    if isinstance(value, bool) or not hasattr(value, "__float__"):
        raise TypeError(f"The bias for {key!r} must be a number, not {value!r}.")
    if isinstance(value, int):  # float() overflows on a long one
        value = max(-_HUGE, min(value, _HUGE))
    bias = float(value)
    if math.isnan(bias) or bias == math.inf:
        raise ValueError(
            f"The bias for {key!r} is {bias}, which would turn the probabilities into NaN. "
            "Use a finite number, -inf to ban a token, or AllowedTokens to force one."
        )
    return bias if bias == -math.inf else max(-_HUGE, min(bias, _HUGE))


def _tokenizations(tokenizer: Any, text: str) -> list[list[int]]:
    """The tokens of `text` inside an output and, where they differ, at its start.

    SentencePiece puts a space before whatever it encodes, so its own encoding of "," is a token
    that hardly ever occurs, and that of " Paris" may hold two spaces.
    """
    if tokenizer is None:
        raise ValueError(f"The bias key {text!r} is a string, so pass tokenizer= as well.")
    encode = partial(tokenizer.encode, add_special_tokens=False)
    decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    opening: list[int] = encode(text)
    if len(opening) == 1 and tokenizer.convert_ids_to_tokens(opening) == [text]:
        return [opening]

    def candidates() -> Iterator[list[int]]:
        yield opening
        yield encode(text.removeprefix(" "))
        for before in ("\n", "0", "=", "a"):  # one of them does not merge with the text
            yield encode(before + text)[len(encode(before)) :]

    anchor = encode("a")
    wanted = decode(anchor) + text
    inside = next((ids for ids in candidates() if decode(anchor + ids) == wanted), None)
    found = [] if inside is None else [inside]
    # Where one tokenization ends with the other, the shorter covers both.
    covered = inside and opening[-len(inside) :] == inside
    if not covered and not text.startswith(" ") and decode(opening) == text:
        found.append(opening)
    if not found:
        raise ValueError(
            f"The tokenizer cannot spell the bias key {text!r}: its tokens read as "
            f"{decode(opening)!r}. Write it that way, or give token ids."
        )
    return found


class PenaltyProcessor(LogitsProcessor):
    """Applies `Penalties` in one call of `generate`. The prompt's tokens are not penalised."""

    def __init__(self, penalties: Penalties):
        self._penalties = penalties
        self._prompt_length: int | None = None
        self._ids, self._biases = map(torch.from_numpy, (penalties.ids, penalties.biases))

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if self._prompt_length is None:
            self._prompt_length = input_ids.shape[1]
        self._ids, self._biases = self._ids.to(scores.device), self._biases.to(scores.device)
        scores = scores.to(torch.float32, copy=True)
        scores[:, self._ids] += self._biases  # finite and in range, so `add_biases` is not needed
        if self._penalties.counts_tokens:
            # The pad id may have no logit. It only occurs in rows that have ended.
            new = input_ids[:, self._prompt_length :].clamp(max=scores.shape[1] - 1)
            new = new.to(scores.device)
            counts = torch.zeros_like(scores).scatter_add_(1, new, scores.new_ones(new.shape))
            scores -= self._penalties.for_counts(counts)
        return scores
