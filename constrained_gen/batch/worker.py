"""A loaded model that answers prompts, and keeps one row's failure to that row."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from constrained_gen.api.builders import json_schema
from constrained_gen.api.constraint import Constraint, compiled_all
from constrained_gen.batch.task import Answer, Task
from constrained_gen.chat.prompts import Chat, token_ids
from constrained_gen.engine.engine import Engine
from constrained_gen.engine.events import waited
from constrained_gen.engine.options import GenerationOptions
from constrained_gen.errors import ConstraintError
from constrained_gen.models.pretrained import Checkpoint, load_model, load_tokenizer, quieten
from constrained_gen.schema.text import is_unicode
from constrained_gen.tasks.call import Call
from constrained_gen.tasks.extraction.extract import extraction_options, start_extraction
from constrained_gen.tasks.generation import start_generation
from constrained_gen.tasks.learning.extraction import start_with_profile
from constrained_gen.tasks.ranking import rank_prompts, ranking_options

# A row's answer must not depend on its batch, and a checkpoint's own settings would make it:
# penalties and minimum lengths count the padding. Only the task turns sampling on, with seeds.
_GREEDY: dict[str, Any] = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
}


class Worker:
    def __init__(self, model: Any, tokenizer: Any, task: Task, batch_size: int | None):
        self._engine = Engine(model, tokenizer, max_rows=batch_size, persistent=True)
        self._task, self._schema = task, compiled_all(task.constraint)
        self._options = _options_for(task, model)
        self.is_on_cpu: bool = model.device.type == "cpu"
        # Settings or a chat template that no prompt can pass are not the fault of a row.
        if task.kind == "rank":
            token_ids([Chat(task.prompt("Hello"), {})], tokenizer)
        else:
            self._start({0: "Hello"}, self._options)

    def answers(self, prompts: Mapping[int, Any]) -> Iterator[dict[int, Answer]]:
        """By the number of their row, as they come."""
        usable = {}
        for number, prompt in prompts.items():
            if fault := _fault(prompt, self._task.kind != "extract"):
                yield {number: Answer.failed(fault)}
            else:
                usable[number] = prompt
        if usable:
            yield from self._run(usable)

    def _run(self, prompts: dict[int, Any]) -> Iterator[dict[int, Answer]]:
        """What fails the whole call, such as a chat template, is narrowed down to its row."""
        left = dict(prompts)
        try:
            for answers in self._answer(prompts, self._options):
                left = {row: prompt for row, prompt in left.items() if row not in answers}
                yield answers
            return
        except Exception as error:
            cause = str(error) or repr(error)
            if not isinstance(error, ConstraintError):
                self._check_health()
        if len(prompts) == 1:
            yield {row: Answer.failed(cause) for row in left}
            return
        items = list(left.items())
        for half in (items[: len(items) // 2], items[len(items) // 2 :]):
            yield from self._run(dict(half))

    def _check_health(self) -> None:
        """A lost device fails every row. That must stop the job, so that a resume redoes them."""
        try:
            list(self._answer({0: "Hello"}, self._with_least_budget()))
        except Exception as error:
            raise RuntimeError(
                f"The model fails on any prompt: {str(error).rstrip('.') or repr(error)}. "
                "Once that is mended, the same command resumes."
            ) from error

    def _with_least_budget(self) -> GenerationOptions:
        options = self._options
        # The length of a quote depends on the prompt.
        if self._task.kind == "generate" and not self._schema.has_quotes:
            with suppress(ConstraintError):  # a grammar whose shortest output is unknown
                least, given = self._schema.min_tokens(), options.settings.given("max_new_tokens")
                return options.with_settings({"max_new_tokens": min(least, given or least)})
        return options

    def _answer(
        self, prompts: dict[int, Any], options: GenerationOptions
    ) -> Iterator[dict[int, Answer]]:
        if self._task.kind == "rank":
            yield self._ranked({number: self._task.prompt(one) for number, one in prompts.items()})
            return
        numbers = list(prompts)
        for results in waited(self._start(prompts, options).events):
            yield {numbers[at]: Answer.of_result(one) for at, one in results.items()}

    def _start(self, prompts: dict[int, Any], options: GenerationOptions) -> Call:
        engine, task, schema = self._engine, self._task, self._schema
        listed = list(map(task.prompt, prompts.values()))
        if task.settings.get("do_sample"):
            first = task.settings.get("seed", 0) << 64
            options = replace(options, seed=tuple(first + number for number in prompts))
        if task.kind == "generate":
            return start_generation(engine, listed, schema, options)
        if task.profile:
            return start_with_profile(engine, listed, schema, task.profile, options)
        return start_extraction(engine, listed, schema, task.instructions, task.examples, options)

    def _ranked(self, chats: dict[int, Any]) -> dict[int, Answer]:
        """`rank` itself reads on past the context of a model with rotary positions."""
        options, context = self._options, self._options.settings.context
        encoded = token_ids([Chat(one, {}) for one in chats.values()], self._engine.tokenizer)
        too_long = {
            number: Answer.failed(
                f"The prompt has {len(ids):,} tokens, and the model's context has {context:,}. "
                "Shorten it."
            )
            for number, ids in zip(chats, encoded, strict=True)
            if context and len(ids) >= context
        }
        fitting = {number: one for number, one in chats.items() if number not in too_long}
        rankings = rank_prompts(self._engine, [*fitting.values()], self._task.constraint, options)
        return too_long | dict(zip(fitting, map(Answer.of_ranking, rankings), strict=True))


def _options_for(task: Task, model: Any) -> GenerationOptions:
    if task.kind == "rank":
        return ranking_options(model)
    # Only those that are needed, since some keywords rule out our runtime.
    keywords = {
        name: value
        for name, value in _GREEDY.items()
        if getattr(model.generation_config, name, None) not in (None, value)
    }
    if task.default_budget:
        own = model.generation_config.max_new_tokens
        keywords["max_new_tokens"] = task.default_budget(task, own)
    parse = extraction_options if task.kind == "extract" else GenerationOptions.parse
    return parse(model, keywords | task.settings)


def _fault(prompt: Any, takes_chats: bool) -> str | None:
    if prompt is None or (isinstance(prompt, str) and not prompt.strip()):
        return "The prompt is empty."
    if isinstance(prompt, str):
        whole = is_unicode(prompt)
        return None if whole else "The prompt is not valid Unicode: it holds half a character."
    if not takes_chats:
        return "extract takes text, and writes the prompt itself. For chats, use --task generate."
    if isinstance(prompt, list) and {type(message) for message in prompt} == {dict}:
        return None
    return (
        "A prompt is text, or a list of chat messages such as {'role': 'user', 'content': '...'}."
    )


def load_worker(
    checkpoint: Checkpoint, device: str, dtype: str | None, task: Task, batch_size: int | None
) -> Worker:
    quieten()
    name, revision = checkpoint
    tokenizer, model = load_tokenizer(name, revision), load_model(name, device, dtype, revision)
    if task.kind == "generate" and not isinstance(task.constraint, Constraint):
        task = task._replace(constraint=json_schema(task.constraint, tokenizer, model=model))
    return Worker(model, tokenizer, task, batch_size)
