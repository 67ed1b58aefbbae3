"""The calls that run a model: functions that keep nothing, and `LLM`, which serves many calls."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from contextlib import aclosing, closing
from typing import TYPE_CHECKING, Any

from constrained_gen.api.constraint import compiled_all, under_attachment
from constrained_gen.api.engine_source import EngineSource
from constrained_gen.api.loaded import LoadedModel
from constrained_gen.chat.prompts import Prompt
from constrained_gen.engine.engine import Engine
from constrained_gen.engine.options import GenerationOptions
from constrained_gen.pickles.llm import from_data, to_data
from constrained_gen.tasks.call import Call, GenerationCall
from constrained_gen.tasks.collector import rare_collections
from constrained_gen.tasks.extraction.extract import extraction_options, start_extraction
from constrained_gen.tasks.generation import start_generation
from constrained_gen.tasks.learning.extraction import start_with_profile
from constrained_gen.tasks.learning.profile import Profile, as_profile, keywords_with
from constrained_gen.tasks.ranking import rank_prompts, ranking_options
from constrained_gen.vocabulary import text_tokenizer

if TYPE_CHECKING:
    from constrained_gen.api.labels import Comparisons, Labelled, Report

Prompts = Prompt | Sequence[Prompt]
Texts = str | os.PathLike[str] | Iterable[str | os.PathLike[str] | None]


def generate(
    model: Any,
    tokenizer: Any,
    prompts: Prompts,
    constraint: Any,
    *,
    guard_kernels: bool = True,
    fast: bool = True,
    max_memory: int | str | None = None,
    **kwargs: Any,
) -> Any:
    """Generate under a constraint, and return a `Result`, or a list of them for a list of prompts.

    `constraint` is a `Constraint`, anything that `json_schema` takes, or a list with one of these
    or None per prompt. With `num_return_sequences` above 1, each prompt gets a list of Results.
    Keywords of `json_schema` apply to schemas, `chat_template_kwargs` go to the chat template,
    `seed` fixes what is sampled, and the others mean what they do to `model.generate`.
    With a processor for `tokenizer`, messages may hold media, or `images` and `audio` give them.
    `guard_kernels=False` skips `kernels.guard(model)`. `fast=False` always runs `model.generate`.
    `max_memory` limits the KV cache.
    """
    engine = Engine(model, tokenizer, max_memory)
    keywords = dict(kwargs, guard_kernels=guard_kernels, fast=fast)
    with rare_collections():
        return _generation(engine, prompts, constraint, keywords).answer()


def stream(
    model: Any,
    tokenizer: Any,
    prompts: Prompts,
    constraint: Any,
    *,
    guard_kernels: bool = True,
    fast: bool = True,
    max_memory: int | str | None = None,
    **kwargs: Any,
) -> Generator[Any, None, None]:
    """As `generate`, but yield its answer as far as it has come, and last the answer itself.

    Unfinished rows have `finish="partial"`. The model runs only while the next answer is awaited.
    """
    engine = Engine(model, tokenizer, max_memory)
    keywords = dict(kwargs, guard_kernels=guard_kernels, fast=fast)
    return _generation(engine, prompts, constraint, keywords, stream=True).answers()


def rank(
    model: Any,
    tokenizer: Any,
    prompt: Prompts,
    options: Iterable[str],
    *,
    eos_token_id: int | Sequence[int] | None = None,
    max_memory: int | str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    images: Any = None,
    split_special_tokens: bool = True,
) -> Any:
    """A list of `(option, probability)`, best first; for a list of prompts, one such list each.

    An option's probability is that of the model writing it and then ending, among these options.
    `eos_token_id` replaces the ids that count as the end. `max_memory` limits the KV cache.
    The other keywords are as in `generate`.
    """
    engine = Engine(model, tokenizer, max_memory)
    parsed = ranking_options(
        model, eos_token_id, chat_template_kwargs, images, split_special_tokens
    )
    return rank_prompts(engine, prompt, options, parsed)


def extract(
    model: Any,
    tokenizer: Any,
    texts: Texts,
    schema: Any,
    instructions: str | None = None,
    examples: Iterable[tuple[str, Any]] = (),
    *,
    profile: Profile | str | os.PathLike[str] | None = None,
    max_memory: int | str | None = None,
    **kwargs: Any,
) -> Any:
    """What a text says, as a `Result` with `fields`; for a list of texts, a list of them.

    `schema` is what `generate` takes as a constraint. `instructions` and `examples`, which are
    (text, value) pairs, go into the prompt. `locale`, such as "de", says how the texts write
    numbers and dates. Other keywords are those of `generate`. Decoding is greedy unless they say
    otherwise. A text is a `str` or a `Path`, of any length. One that is unreadable gets an `error`.
    `profile`, from `LLM.fit`, brings examples, calibrates each confidence and sets `review`.
    """
    engine = Engine(model, tokenizer, max_memory, persistent=True)
    with closing(engine), rare_collections():
        return _extraction(engine, texts, schema, instructions, examples, profile, kwargs).answer()


class LLM:
    """Calls from any thread or task share forward passes, and what was read once is remembered.

    `model` is a loaded model, whose weights are not copied; or a Hub name, a folder or a LoRA
    folder, which is loaded onto `device` in `dtype`. "auto" takes CUDA, else MPS, else the CPU, and
    a type that it is fast in; "int8" rounds the weights. `max_memory` limits the KV cache: bytes,
    or text such as "2GB". By default it takes a quarter of the memory free at the first call.

    One that was loaded by name pickles as that name, and its copy loads the model at first use.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        max_memory: int | str | None = None,
        device: Any = "auto",
        dtype: Any = "auto",
    ):
        origin: LoadedModel | tuple[Any, Any] = model, tokenizer
        if isinstance(model, str | os.PathLike):
            origin = LoadedModel.load(os.fspath(model), tokenizer, device, dtype)
        elif device not in (None, "auto"):
            raise TypeError("device applies to a model's name. Move a loaded one with model.to().")
        elif dtype not in (None, "auto"):
            raise TypeError("dtype applies to a model's name. Give it to from_pretrained instead.")
        self._source = EngineSource(origin, max_memory)
        text_tokenizer(self.tokenizer)  # refuses what is no tokenizer

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_source": to_data(self._source.stored())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        stored = from_data(state["_source"])
        vars(self).update(state, _source=EngineSource(stored, stored.max_memory))

    def __copy__(self) -> LLM:
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    @property
    def _engine(self) -> Engine:
        return self._source.get()

    @property
    def model(self) -> Any:
        return self._engine.model

    @property
    def tokenizer(self) -> Any:
        return self._engine.tokenizer

    def generate(self, prompts: Prompts, constraint: Any = None, **kwargs: Any) -> Any:
        """As `constrained_gen.generate`. A constraint of None is free text."""
        with rare_collections():
            return _generation(self._engine, prompts, constraint, kwargs).answer()

    def stream(
        self, prompts: Prompts, constraint: Any = None, **kwargs: Any
    ) -> Generator[Any, None, None]:
        """As `constrained_gen.stream`. The model runs on while an answer is being looked at."""
        return _generation(self._engine, prompts, constraint, kwargs, stream=True).answers()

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
        texts: Texts,
        schema: Any,
        instructions: str | None = None,
        examples: Iterable[tuple[str, Any]] = (),
        *,
        profile: Profile | str | os.PathLike[str] | None = None,
        **kwargs: Any,
    ) -> Any:
        """As `constrained_gen.extract`."""
        given = texts, schema, instructions, examples, profile, kwargs
        with rare_collections():
            return _extraction(self._engine, *given).answer()

    def evaluate(
        self,
        labelled: Labelled,
        schema: Any,
        instructions: str | None = None,
        examples: Iterable[tuple[str, Any]] = (),
        *,
        profile: Profile | str | os.PathLike[str] | None = None,
        compare: Comparisons | None = None,
        **kwargs: Any,
    ) -> Report:
        """How often `extract` is right, with these arguments, on texts whose values are known.

        `labelled` is (text, value) pairs, or a file of JSON Lines, CSV or a workbook. `compare`
        maps a path, such as "/items/*/price", to a function of the given and the labelled value.
        """
        from constrained_gen.tasks.learning.evaluate import evaluate  # it imports pyarrow

        given = instructions, examples, profile, compare, kwargs
        return evaluate(self._engine, labelled, compiled_all(schema), *given)

    def fit(
        self,
        labelled: Labelled,
        schema: Any,
        instructions: str | None = None,
        *,
        max_error: float | None = None,
        compare: Comparisons | None = None,
        verbose: bool = True,
        **kwargs: Any,
    ) -> Profile:
        """Learn from 20 or more labels which examples to show, and how far to trust a field.

        With `max_error`, the profile flags fields for `review`, so that with 90% confidence at most
        that share of the others is wrong. The labels must be a random sample of the texts.
        `verbose=False` prints nothing. Other arguments are those of `evaluate`.
        """
        from constrained_gen.tasks.learning.fit import fit

        given = instructions, max_error, compare, verbose, kwargs
        return fit(self._engine, labelled, compiled_all(schema), *given)

    async def agenerate(self, prompts: Prompts, constraint: Any = None, **kwargs: Any) -> Any:
        """`generate`, awaited. Cancelling the task ends its rows."""
        call = await asyncio.to_thread(_generation, self._engine, prompts, constraint, kwargs)
        return await call.answer_async()

    async def aextract(
        self,
        texts: Texts,
        schema: Any,
        instructions: str | None = None,
        examples: Iterable[tuple[str, Any]] = (),
        *,
        profile: Profile | str | os.PathLike[str] | None = None,
        **kwargs: Any,
    ) -> Any:
        """`extract`, awaited."""
        given = texts, schema, instructions, examples, profile, kwargs
        call = await asyncio.to_thread(_extraction, self._engine, *given)
        return await call.answer_async()

    async def astream(
        self, prompts: Prompts, constraint: Any = None, **kwargs: Any
    ) -> AsyncGenerator[Any, None]:
        """`stream`, for `async for`."""
        given = self._engine, prompts, constraint, kwargs
        call = await asyncio.to_thread(_generation, *given, stream=True)
        async with aclosing(call.answers_async()) as found:
            async for answer in found:
                yield answer

    def reset_cache(self) -> None:
        """Forget all that was read, after a change to the model that cannot be detected."""
        self._engine.reset_cache()

    def close(self) -> None:
        """Free the cache. Calls under way raise. The model stays as it is."""
        self._source.close()

    def __enter__(self) -> LLM:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def engine_of(llm: LLM) -> Engine:
    """A function, so that it is no part of the public class."""
    return llm._engine


def _generation(
    engine: Engine, prompts: Prompts, schemas: Any, keywords: dict[str, Any], stream: bool = False
) -> GenerationCall:
    options = GenerationOptions.parse(engine.model, keywords, stream)
    constraints = under_attachment(engine.model, compiled_all(schemas))
    return start_generation(engine, prompts, constraints, options)


def _extraction(
    engine: Engine,
    texts: Texts,
    schemas: Any,
    instructions: str | None,
    examples: Iterable[tuple[str, Any]],
    profile: Any,
    keywords: dict[str, Any],
) -> Call:
    schemas = under_attachment(engine.model, compiled_all(schemas))
    if profile is not None:
        profile = as_profile(profile)
        keywords = keywords_with(profile, instructions, examples, keywords)
        options = extraction_options(engine.model, keywords)
        return start_with_profile(engine, texts, schemas, profile, options)
    options = extraction_options(engine.model, keywords)
    return start_extraction(engine, texts, schemas, instructions, examples, options)
