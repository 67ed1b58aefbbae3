"""A model that serves many calls."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from contextlib import aclosing
from typing import Any

from constrained_gen.api.executor import Executor
from constrained_gen.api.extraction import prepare_extraction
from constrained_gen.api.ranking import run_ranking
from constrained_gen.api.waiting import answer_async, answers, answers_async, run_with_bar
from constrained_gen.chat.prompts import Prompt
from constrained_gen.hf.settings import Settings
from constrained_gen.models.pretrained import load_model, load_processor
from constrained_gen.vocabulary import text_tokenizer

Prompts = Prompt | Sequence[Prompt]


class LLM:
    """Calls from any thread or task share forward passes, and what was read once is remembered.

    `model` is a loaded model, whose weights are not copied; or a Hub name, a folder or a LoRA
    folder, which is loaded onto `device`. `max_memory` limits the KV cache: bytes, or text such as
    "2GB". By default it takes a quarter of the memory that is free at the first call.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        max_memory: int | str | None = None,
        device: Any = None,
    ):
        if isinstance(model, str | os.PathLike):
            name = os.fspath(model)
            tokenizer = load_processor(name) if tokenizer is None else tokenizer
            model = load_model(name, device)
        elif device is not None:
            raise TypeError("device applies to a model's name. Move a loaded one with model.to().")
        Settings(model, {"cache_implementation": "dynamic"})  # refuses what cannot generate
        text_tokenizer(tokenizer)
        self._executor = Executor(model, tokenizer, max_memory, persistent=True)

    @property
    def model(self) -> Any:
        return self._executor.model

    @property
    def tokenizer(self) -> Any:
        return self._executor.tokenizer

    def generate(self, prompts: Prompts, constraint: Any = None, **kwargs: Any) -> Any:
        """As `constrained_gen.generate`. A constraint of None is free text."""
        call = self._executor.prepare(prompts, constraint, False, **kwargs)
        run_with_bar(call.steps, call.size)
        return call.answer()

    def stream(
        self, prompts: Prompts, constraint: Any = None, **kwargs: Any
    ) -> Generator[Any, None, None]:
        """As `constrained_gen.stream`. The model runs on while an answer is being looked at."""
        return answers(self._executor.prepare(prompts, constraint, True, **kwargs))

    def rank(
        self,
        prompt: Prompts,
        options: Iterable[str],
        *,
        eos_token_id: int | Sequence[int] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        images: Any = None,
        split_special_tokens: bool = True,
    ) -> Any:
        """As `constrained_gen.rank`."""
        prompting = chat_template_kwargs, images, split_special_tokens
        return run_ranking(self._executor, prompt, options, eos_token_id, *prompting)

    def extract(
        self,
        texts: str | Sequence[str],
        schema: Any,
        instructions: str | None = None,
        examples: Iterable[tuple[str, Any]] = (),
        **kwargs: Any,
    ) -> Any:
        """As `constrained_gen.extract`."""
        call = prepare_extraction(self._executor, texts, schema, instructions, examples, **kwargs)
        run_with_bar(call.steps, call.size)
        return call.answer()

    async def agenerate(self, prompts: Prompts, constraint: Any = None, **kwargs: Any) -> Any:
        """`generate`, awaited. Cancelling the task ends its rows."""
        call = await asyncio.to_thread(self._executor.prepare, prompts, constraint, False, **kwargs)
        return await answer_async(call)

    async def aextract(
        self,
        texts: str | Sequence[str],
        schema: Any,
        instructions: str | None = None,
        examples: Iterable[tuple[str, Any]] = (),
        **kwargs: Any,
    ) -> Any:
        """`extract`, awaited."""
        given = self._executor, texts, schema, instructions, examples
        return await answer_async(await asyncio.to_thread(prepare_extraction, *given, **kwargs))

    async def astream(
        self, prompts: Prompts, constraint: Any = None, **kwargs: Any
    ) -> AsyncGenerator[Any, None]:
        """`stream`, for `async for`."""
        call = await asyncio.to_thread(self._executor.prepare, prompts, constraint, True, **kwargs)
        async with aclosing(answers_async(call)) as found:
            async for answer in found:
                yield answer

    def reset_cache(self) -> None:
        """Forget all that was read, after a change to the model that cannot be detected."""
        self._executor.reset_cache()

    def close(self) -> None:
        """Free the cache. Calls under way raise. The model stays as it is."""
        self._executor.close()

    def __enter__(self) -> LLM:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
