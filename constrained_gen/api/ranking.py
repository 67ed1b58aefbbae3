"""Whole options, in the order of their probability as the model's reply."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from constrained_gen.chat import media
from constrained_gen.chat import prompts as prompting
from constrained_gen.chat.prompts import Prompt
from constrained_gen.chat.reply_start import ReplyStarts
from constrained_gen.errors import ConstraintError
from constrained_gen.grammar.tokens import token_classes
from constrained_gen.hf.scoring import log_probabilities
from constrained_gen.hf.settings import Settings
from constrained_gen.kernels import guard
from constrained_gen.schema.text import distinct_options
from constrained_gen.vocabulary import Vocabulary, head_width, stops


def rank(
    model: Any,
    tokenizer: Any,
    prompt: Prompt | Sequence[Prompt],
    options: Iterable[str],
    *,
    eos_token_id: int | Sequence[int] | None = None,
) -> Any:
    """A list of `(option, probability)`, best first; for a list of prompts, one such list each.

    An option's probability is that of the model writing it and then ending, among these options.
    `eos_token_id` replaces the ids that count as the end.
    """
    listed, single = prompting.split(prompt)
    texts = distinct_options(options, "rank", "All prompts share one list.")
    if media.is_in(listed):
        raise TypeError("rank() takes only text. For images, use generate() with choice().")
    encoder_decoder = _settings(model, 1).encoder_decoder
    ends = stops(tokenizer, model, eos_token_id)
    ids = token_classes(Vocabulary.of(tokenizer), ends, head_width(model))
    reader = ReplyStarts(tokenizer, ids, encoder_decoder)

    # Everything is checked before the first forward pass.
    openings = [reader.opening(one) for one in listed]
    spellings = {gaps: reader.spellings(texts, gaps) for gaps in {one.gaps for one in openings}}
    for index, opening in enumerate(openings):
        longest = max(len(row) for rows in spellings[opening.gaps] for row in rows)
        _check_fit(model, index, opening.ids, longest)

    guard(model)
    rankings = [
        _ranking(model, opening.ids, texts, spellings[opening.gaps], sorted(ids.eos))
        for opening in openings
    ]
    return rankings[0] if single else rankings


def _ranking(
    model: Any,
    prompt: list[int],
    options: list[str],
    spellings: list[list[list[int]]],
    eos: list[int],
) -> list[tuple[str, float]]:
    totals = log_probabilities(model, prompt, [row for rows in spellings for row in rows], eos)
    parts = totals.split([len(rows) for rows in spellings])
    scores = torch.stack([part.logsumexp(0) for part in parts])
    shares = scores.softmax(0)
    if shares.isnan().any():
        raise ConstraintError(
            "The model's logits are NaN, or rule out every option. In float16, try bfloat16 or "
            "float32; doctor() looks for other causes."
        )
    # By score, which still tells options apart where their probabilities round to 0.
    order = scores.argsort(descending=True, stable=True).tolist()
    return [(options[index], shares[index].item()) for index in order]


def _settings(model: Any, budget: int) -> Settings:
    return Settings(model, {"max_new_tokens": budget, "cache_implementation": "dynamic"})


def _check_fit(model: Any, index: int, prompt: list[int], longest: int) -> None:
    """An id or a position past its table is an index error, and on CUDA a fatal one."""
    if not prompt:
        raise ValueError(f"Prompt {index} is empty. Give the model some text to start from.")
    known = getattr(model.get_input_embeddings(), "num_embeddings", None)
    if known is not None and max(prompt) >= known:
        raise ValueError(
            f"Prompt {index} holds token {max(prompt)}, and the model has {known} embeddings. "
            "Use the model's own tokenizer, or call model.resize_token_embeddings()."
        )
    forced = model.generation_config.forced_bos_token_id is not None
    settings = _settings(model, longest + 1 + forced)
    extra = 1 + (forced and settings.encoder_decoder)
    room = settings.max_new_tokens(len(prompt), lambda: 1) - extra
    if room < longest:
        raise ValueError(
            f"The longest option has {longest} tokens, and the model has positions for {room} "
            f"after prompt {index}. Shorten the prompt or the option."
        )
