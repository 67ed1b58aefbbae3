"""The functions that take a model and keep nothing between calls."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any

from constrained_gen.api.constraint import compiled_all
from constrained_gen.chat.prompts import Prompt
from constrained_gen.engine.engine import Engine
from constrained_gen.engine.options import GenerationOptions
from constrained_gen.tasks.extraction.extract import start_extraction
from constrained_gen.tasks.generation import start_generation
from constrained_gen.tasks.ranking import rank_prompts, ranking_options


def generate(
    model: Any,
    tokenizer: Any,
    prompts: Prompt | Sequence[Prompt],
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
    options = GenerationOptions.parse(model, dict(kwargs, guard_kernels=guard_kernels, fast=fast))
    return start_generation(engine, prompts, compiled_all(constraint), options).answer()


def stream(
    model: Any,
    tokenizer: Any,
    prompts: Prompt | Sequence[Prompt],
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
    options = GenerationOptions.parse(model, keywords, stream=True)
    return start_generation(engine, prompts, compiled_all(constraint), options).answers()


def rank(
    model: Any,
    tokenizer: Any,
    prompt: Prompt | Sequence[Prompt],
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
    texts: str | Sequence[str],
    schema: Any,
    instructions: str | None = None,
    examples: Iterable[tuple[str, Any]] = (),
    *,
    max_memory: int | str | None = None,
    **kwargs: Any,
) -> Any:
    """What a text says, as a `Result` with `fields`; for a list of texts, a list of them.

    `schema` is what `generate` takes as a constraint. `instructions` and `examples`, which are
    (text, value) pairs, go into the prompt. Other keywords are those of `generate`. Decoding is
    greedy unless they say otherwise. A text that does not fit the context gets an `error`.
    """
    with closing(Engine(model, tokenizer, max_memory, persistent=True)) as engine:
        schemas = compiled_all(schema)
        return start_extraction(engine, texts, schemas, instructions, examples, kwargs).answer()
