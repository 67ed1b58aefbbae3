"""A loaded model that answers prompts, and keeps one row's failure to that row."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from constrained_gen.api.builders import json_schema
from constrained_gen.api.constraint import Constraint
from constrained_gen.api.executor import Executor
from constrained_gen.api.waiting import ended_outputs
from constrained_gen.batch.answer import Answer
from constrained_gen.chat.prompts import Chat, token_ids
from constrained_gen.errors import ConstraintError
from constrained_gen.hf.settings import DEFAULT_MAX_NEW_TOKENS
from constrained_gen.models.pretrained import load_model, load_tokenizer, quieten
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


class Worker:
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        constraint: Constraint,
        max_new_tokens: int | None,
        batch_size: int | None,
    ):
        constraint.logits_processor(max_new_tokens)  # refuses a budget that no row could meet
        self._executor = Executor(model, tokenizer, max_rows=batch_size, persistent=True)
        self._constraint = constraint
        try:
            self._least = constraint.min_tokens
        except ConstraintError:  # a grammar whose shortest output is unknown
            self._least = 1
        default = model.generation_config.max_new_tokens or DEFAULT_MAX_NEW_TOKENS
        self._budget = max_new_tokens or max(default, self._least)
        # Only those that are needed, since some keywords rule out our runtime.
        self._overrides = {
            name: value
            for name, value in _GREEDY.items()
            if getattr(model.generation_config, name, None) not in (None, value)
        }
        # A chat template that takes no prompt is not the fault of a row.
        token_ids([Chat("Hello", {})], tokenizer)

    def answers(self, prompts: Sequence[Any]) -> Iterator[dict[int, Answer]]:
        """Answers by their prompt's place, as they come."""
        usable = {}
        for place, prompt in enumerate(prompts):
            if fault := _fault(prompt):
                yield {place: Answer.failed(fault)}
            else:
                usable[place] = prompt
        yield from self._run(usable)

    def _run(self, prompts: dict[int, Any]) -> Iterator[dict[int, Answer]]:
        """What fails the whole call, such as a chat template, is narrowed down to its row."""
        left = dict(prompts)
        try:
            for answers in self._generate(prompts, self._budget):
                left = {place: prompt for place, prompt in left.items() if place not in answers}
                yield answers
            return
        except Exception as error:
            cause = str(error) or repr(error)
            if not isinstance(error, ConstraintError):
                self._check_health()
        if len(prompts) == 1:
            yield {place: Answer.failed(cause) for place in left}
            return
        items = list(left.items())
        for half in (items[: len(items) // 2], items[len(items) // 2 :]):
            yield from self._run(dict(half))

    def _check_health(self) -> None:
        """A lost device fails every row. That must stop the job, so that a resume redoes them."""
        try:
            list(self._generate({0: "Hello"}, min(self._least, self._budget)))
        except Exception as error:
            raise RuntimeError(
                f"The model fails on any prompt: {str(error).rstrip('.') or repr(error)}. "
                "Once that is mended, the same command resumes."
            ) from error

    def _generate(self, prompts: dict[int, Any], budget: int) -> Iterator[dict[int, Answer]]:
        places, options = list(prompts), {"max_new_tokens": budget, **self._overrides}
        call = self._executor.prepare(list(prompts.values()), self._constraint, False, **options)
        for ended in ended_outputs(call.steps):
            results = {places[index]: call.outputs.result(index) for index in ended}
            yield {
                place: Answer.failed(one.error) if one.error else Answer(one.text, one.finish)
                for place, one in results.items()
            }


def _fault(prompt: Any) -> str | None:
    if prompt is None or (isinstance(prompt, str) and not prompt.strip()):
        return "The prompt is empty."
    if isinstance(prompt, str):
        whole = is_unicode(prompt)
        return None if whole else "The prompt is not valid Unicode: it holds half a character."
    if isinstance(prompt, list) and {type(message) for message in prompt} == {dict}:
        return None
    return (
        "A prompt is text, or a list of chat messages such as {'role': 'user', 'content': '...'}."
    )


def load_worker(
    name: str,
    device: str | None,
    constraint: Any,
    max_new_tokens: int | None,
    batch_size: int | None,
) -> Worker:
    quieten()
    tokenizer, model = load_tokenizer(name), load_model(name, device)
    if not isinstance(constraint, Constraint):
        constraint = json_schema(constraint, tokenizer, model=model)
    return Worker(model, tokenizer, constraint, max_new_tokens, batch_size)
