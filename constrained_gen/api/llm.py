"""A model that serves many calls."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from contextlib import aclosing
from typing import Any

from constrained_gen.api.constraint import compiled_all
from constrained_gen.chat.prompts import Prompt
from constrained_gen.engine.engine import Engine
from constrained_gen.engine.options import GenerationOptions
from constrained_gen.models.pretrained import load_model, load_processor
from constrained_gen.tasks.call import Call
from constrained_gen.tasks.extraction.extract import start_extraction
from constrained_gen.tasks.generation import start_generation
from constrained_gen.tasks.ranking import rank_prompts, ranking_options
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
        self._engine = Engine(model, tokenizer, max_memory, persistent=True)
        text_tokenizer(tokenizer)  # refuses what is no tokenizer

    @property
    def model(self) -> Any:
        return self._engine.model

    @property
    def tokenizer(self) -> Any:
        return self._engine.tokenizer

    def generate(self, prompts: Prompts, constraint: Any = None, **kwargs: Any) -> Any:
        """As `constrained_gen.generate`. A constraint of None is free text."""
        return self._generation(prompts, constraint, kwargs).answer()

    def stream(
        self, prompts: Prompts, constraint: Any = None, **kwargs: Any
    ) -> Generator[Any, None, None]:
        """As `constrained_gen.stream`. The model runs on while an answer is being looked at."""
        return self._generation(prompts, constraint, kwargs, stream=True).answers()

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
        keywords = eos_token_id, chat_template_kwargs, images, split_special_tokens
        return rank_prompts(self._engine, prompt, options, ranking_options(self.model, *keywords))

    def extract(
        self,
        texts: str | Sequence[str],
        schema: Any,
        instructions: str | None = None,
        examples: Iterable[tuple[str, Any]] = (),
        **kwargs: Any,
    ) -> Any:
        """As `constrained_gen.extract`."""
        given = texts, compiled_all(schema), instructions, examples, kwargs
        return start_extraction(self._engine, *given).answer()

    async def agenerate(self, prompts: Prompts, constraint: Any = None, **kwargs: Any) -> Any:
        """`generate`, awaited. Cancelling the task ends its rows."""
        call = await asyncio.to_thread(self._generation, prompts, constraint, kwargs)
        return await call.answer_async()

    async def aextract(
        self,
        texts: str | Sequence[str],
        schema: Any,
        instructions: str | None = None,
        examples: Iterable[tuple[str, Any]] = (),
        **kwargs: Any,
    ) -> Any:
        """`extract`, awaited."""
        given = texts, compiled_all(schema), instructions, examples, kwargs
        call = await asyncio.to_thread(start_extraction, self._engine, *given)
        return await call.answer_async()

    async def astream(
        self, prompts: Prompts, constraint: Any = None, **kwargs: Any
    ) -> AsyncGenerator[Any, None]:
        """`stream`, for `async for`."""
        call = await asyncio.to_thread(self._generation, prompts, constraint, kwargs, stream=True)
        async with aclosing(call.answers_async()) as found:
            async for answer in found:
                yield answer

    def reset_cache(self) -> None:
        """Forget all that was read, after a change to the model that cannot be detected."""
        self._engine.reset_cache()

    def close(self) -> None:
        """Free the cache. Calls under way raise. The model stays as it is."""
        self._engine.close()

    def __enter__(self) -> LLM:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _generation(
        self, prompts: Prompts, constraint: Any, keywords: Mapping[str, Any], stream: bool = False
    ) -> Call:
        options = GenerationOptions.parse(self.model, keywords, stream)
        return start_generation(self._engine, prompts, compiled_all(constraint), options)
