"""Whole options, in the order of their probability as the model's reply."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from constrained_gen.chat.prompts import Prompt, split
from constrained_gen.engine.engine import Engine
from constrained_gen.engine.options import GenerationOptions
from constrained_gen.engine.request import ScoreRequest, with_media
from constrained_gen.errors import ConstraintError
from constrained_gen.schema.text import distinct_options
from constrained_gen.tasks.call import gathered


def ranking_options(
    model: Any,
    eos_token_id: int | Sequence[int] | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    images: Any = None,
    split_special_tokens: bool = True,
) -> GenerationOptions:
    keywords = {
        "eos_token_id": eos_token_id,
        "chat_template_kwargs": chat_template_kwargs,
        "images": images,
        "split_special_tokens": split_special_tokens,
        "cache_implementation": "dynamic",  # scoring never uses the cache that a model names
    }
    return GenerationOptions.parse(model, keywords)


def rank_prompts(
    engine: Engine,
    prompts: Prompt | Sequence[Prompt],
    replies: Iterable[str],
    options: GenerationOptions,
) -> Any:
    listed, single = split(prompts)
    texts = tuple(distinct_options(replies, "rank", "All prompts share one list."))
    requests = [ScoreRequest(prompt, texts) for prompt in with_media(listed, options)]
    scores = gathered(engine.score(requests, options), len(listed))
    rankings = [ranking(scores[number], texts) for number in range(len(listed))]
    return rankings[0] if single else rankings


def ranking(scores: Tensor, options: Sequence[str]) -> list[tuple[str, float]]:
    shares = scores.softmax(0)
    if shares.isnan().any():
        raise ConstraintError(
            "The model's logits are NaN, or rule out every option. In float16, try bfloat16 or "
            "float32; doctor() looks for other causes."
        )
    # By score, which still tells options apart where their probabilities round to 0.
    order, found = scores.argsort(descending=True, stable=True).tolist(), shares.tolist()
    return [(options[index], found[index]) for index in order]
