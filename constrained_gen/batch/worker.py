"""A loaded model that answers prompts in batches, and keeps one row's failure to that row."""

from __future__ import annotations

import gc
import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch

from constrained_gen.api.builders import json_schema
from constrained_gen.api.constraint import Constraint
from constrained_gen.api.generation import generate
from constrained_gen.batch.answer import Answer
from constrained_gen.batch.loading import load_model, load_tokenizer
from constrained_gen.chat import prompts as prompting
from constrained_gen.errors import ConstraintError
from constrained_gen.hf.settings import DEFAULT_MAX_NEW_TOKENS
from constrained_gen.schema.text import is_unicode

# A row's answer must not depend on its batch, and a checkpoint's own settings would make it:
# sampling shares one generator, and penalties and minimum lengths count the padding.
_GREEDY: dict[str, Any] = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
}


class _Item(NamedTuple):
    length: int
    place: int
    budget: int
    prompt: Any


class Worker:
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        constraint: Constraint,
        max_new_tokens: int | None,
        batch_size: int,
    ):
        constraint.logits_processor(max_new_tokens)  # refuses a budget that no row could meet
        self._model, self._tokenizer, self._constraint = model, tokenizer, constraint
        self._batch_size = batch_size
        try:
            self._least = constraint.min_tokens
        except ConstraintError:  # a grammar whose shortest output is unknown
            self._least = 1
        default = model.generation_config.max_new_tokens or DEFAULT_MAX_NEW_TOKENS
        self._budget = max_new_tokens or max(default, self._least)
        # Only those that are needed, since some keywords rule out the fast loop.
        self._overrides = {
            name: value
            for name, value in _GREEDY.items()
            if getattr(model.generation_config, name, None) not in (None, value)
        }
        config = model.config.get_text_config()
        self._context = (
            getattr(config, "max_position_embeddings", None) or tokenizer.model_max_length
        )
        self._too_big = math.inf  # the fewest padded tokens that have run out of memory
        self._length("Hello")  # a chat template that takes no prompt is not the fault of a row

    def answers(self, prompts: Sequence[Any]) -> Iterator[dict[int, Answer]]:
        """Answers by their prompt's place, a batch at a time."""
        items = []
        for place, prompt in enumerate(prompts):
            try:
                items.append(self._measure(place, prompt))
            except Exception as error:  # chat templates raise what they like
                yield {place: Answer.failed(str(error))}
        batches = []
        # Rows near the end of the context have less room, and must not pass that on to others.
        for _, group in groupby(sorted(items), key=lambda item: item.budget):
            alike, size = list(group), self._batch_size
            batches += [alike[start : start + size] for start in range(0, len(alike), size)]
        # Earliest row first, so that lines can be written as soon as possible.
        for batch in sorted(batches, key=lambda batch: min(item.place for item in batch)):
            yield from self._run(batch)

    def _measure(self, place: int, prompt: Any) -> _Item:
        if prompt is None or (isinstance(prompt, str) and not prompt.strip()):
            raise ValueError("The prompt is empty.")
        is_chat = isinstance(prompt, list) and {type(message) for message in prompt} == {dict}
        if not isinstance(prompt, str) and not is_chat:
            raise TypeError(
                "A prompt is text, or a list of chat messages such as "
                "{'role': 'user', 'content': '...'}."
            )
        if isinstance(prompt, str) and not is_unicode(prompt):
            raise ValueError("The prompt is not valid Unicode: it holds half a character.")
        length = self._length(prompt)
        separate = self._model.config.is_encoder_decoder
        most = self._context - (0 if separate else min(self._least, self._budget))
        if length > most:
            raise ValueError(
                f"The prompt has {length:,} tokens, and the model has room for {most:,} beside "
                "the shortest answer. Shorten it."
            )
        room = self._context - (1 if separate else length)
        return _Item(length, place, min(self._budget, room), prompt)

    def _length(self, prompt: Any) -> int:
        inputs = prompting.encode([prompting.Chat(prompt, {})], self._tokenizer, 0, "left")
        return inputs["input_ids"].shape[1]

    def _run(self, batch: list[_Item]) -> Iterator[dict[int, Answer]]:
        # By size and not by rows, so that a few long prompts do not slow down the whole job.
        size = len(batch) * (batch[-1].length + batch[-1].budget)
        if len(batch) == 1 or size < self._too_big:
            try:
                answers = self._generate([item.prompt for item in batch], batch[0].budget)
            except Exception as error:
                cause, refused = str(error) or repr(error), isinstance(error, ConstraintError)
                if _out_of_memory(error):
                    self._too_big = min(self._too_big, size)
                    cause = "Out of memory on this row alone. Shorten it, or lower the budget."
            else:
                yield {item.place: answer for item, answer in zip(batch, answers, strict=True)}
                return
            gc.collect()  # the traceback's frames held the batch's tensors
            if len(batch) == 1:
                if not refused:
                    self._check_health()
                yield {batch[0].place: Answer.failed(cause)}
                return
        yield from self._run(batch[: len(batch) // 2])
        yield from self._run(batch[len(batch) // 2 :])

    def _check_health(self) -> None:
        """A lost device fails every row. That must stop the job, so that a resume redoes them."""
        try:
            self._generate(["Hello"], min(self._least, self._budget))
        except Exception as error:
            raise RuntimeError(
                f"The model fails on any prompt: {str(error).rstrip('.') or repr(error)}. "
                "Once that is mended, the same command resumes."
            ) from error

    def _generate(self, prompts: list[Any], budget: int) -> list[Answer]:
        results = generate(
            self._model,
            self._tokenizer,
            prompts,
            self._constraint,
            max_new_tokens=budget,
            **self._overrides,
        )
        return [
            Answer.failed(one.error) if one.error else Answer(one.text, one.finish)
            for one in results
        ]


def load_worker(
    name: str, device: str | None, constraint: Any, max_new_tokens: int | None, batch_size: int
) -> Worker:
    tokenizer, model = load_tokenizer(name), load_model(name, device)
    if not isinstance(constraint, Constraint):
        constraint = json_schema(constraint, tokenizer, model=model)
    return Worker(model, tokenizer, constraint, max_new_tokens, batch_size)


def _out_of_memory(error: Exception) -> bool:
    # Only CUDA's allocator has a class of its own.
    words = ("out of memory", "can't allocate memory", "not enough memory", "_alloc_failed")
    known = isinstance(error, MemoryError | torch.cuda.OutOfMemoryError)
    return known or any(word in str(error).lower() for word in words)
