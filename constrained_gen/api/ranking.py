"""Whole options, in the order of their probability as the model's reply."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from constrained_gen.api.executions import Steps
from constrained_gen.api.executor import Executor
from constrained_gen.api.request import unknown_token
from constrained_gen.api.waiting import run_with_bar
from constrained_gen.chat import media
from constrained_gen.chat import prompts as prompting
from constrained_gen.chat.prompts import Prompt
from constrained_gen.chat.reply_start import ReplyStart, ReplyStarts
from constrained_gen.chat.templates import ChatTemplate
from constrained_gen.errors import ConstraintError
from constrained_gen.grammar.tokens import token_classes
from constrained_gen.hf.scoring import log_probabilities
from constrained_gen.hf.settings import Settings
from constrained_gen.kernels import guard
from constrained_gen.runtime.scoring import score
from constrained_gen.schema.text import distinct_options
from constrained_gen.vocabulary import Vocabulary, head_width, stops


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
    executor, templating = Executor(model, tokenizer, max_memory), chat_template_kwargs
    return run_ranking(
        executor, prompt, options, eos_token_id, templating, images, split_special_tokens
    )


def run_ranking(
    executor: Executor,
    prompt: Prompt | Sequence[Prompt],
    options: Iterable[str],
    eos_token_id: int | Sequence[int] | None,
    templating: Mapping[str, Any] | None = None,
    images: Any = None,
    split_special_tokens: bool = True,
) -> Any:
    model, tokenizer = executor.model, executor.tokenizer
    with executor.preparing():
        listed, single = prompting.split(prompt)
        texts = distinct_options(options, "rank", "All prompts share one list.")
        if has_media := images is not None or media.is_in(listed):
            listed = [*media.with_media(listed, images, "image")]
        chats = prompting.chats_for(
            listed, [None] * len(listed), templating or {}, split_special_tokens
        )
        settings = Settings(model, {"cache_implementation": "dynamic"})
        ends = stops(tokenizer, model, eos_token_id)
        ids = token_classes(Vocabulary.of(tokenizer), ends, head_width(model))
        template = ChatTemplate(tokenizer, (templating or {}).get("chat_template"))
        reader = ReplyStarts(template, ids, settings.encoder_decoder)
        if has_media and settings.encoder_decoder:
            raise TypeError(
                "rank() takes no images for an encoder-decoder model. Use generate() with choice()."
            )

        def encode(chat: prompting.Chat) -> dict[str, Any]:
            return media.encode([chat], tokenizer, 0, "left", model.dtype, reader.answer_start)

        def opening(chat: prompting.Chat) -> ReplyStart:
            # Pixels are not kept, since those of many prompts would fill the memory.
            expanded = encode(chat)["input_ids"][0].tolist() if has_media else None
            start = reader.opening(chat)
            return start._replace(ids=expanded or start.ids)

        # Everything is checked before the first forward pass.
        starts = list(map(opening, chats))
        spellings = {gaps: reader.spellings(texts, gaps) for gaps in {one.gaps for one in starts}}
        rows = {gaps: [row for some in spelt for row in some] for gaps, spelt in spellings.items()}
        longest = max((len(row) for some in rows.values() for row in some), default=0)
        for index, start in enumerate(starts):
            _check_fit(settings, index, start.ids, longest)
        guard(model)
        length = max((len(one.ids) for one in starts), default=0) + longest
        submit = "images" if has_media else executor.submitter(length)

    eos, totals = sorted(ids.eos), list[torch.Tensor]()
    work = [(start.ids, rows[start.gaps]) for start in starts]

    def on_stock() -> Steps:
        for index, (context, continuations) in enumerate(work):
            inputs = encode(chats[index]) if has_media else {}
            totals.append(log_probabilities(model, context, continuations, eos, inputs))
            yield [index]

    steps = on_stock() if isinstance(submit, str) else score(work, eos, submit, totals)
    run_with_bar(steps, len(work))
    pairs = zip(totals, starts, strict=True)
    rankings = [_ranking(total, texts, spellings[start.gaps]) for total, start in pairs]
    return rankings[0] if single else rankings


def _ranking(
    totals: torch.Tensor, options: list[str], spellings: list[list[list[int]]]
) -> list[tuple[str, float]]:
    parts = totals.split([len(rows) for rows in spellings])
    scores = torch.stack([part.logsumexp(0) for part in parts])
    shares = scores.softmax(0)
    if shares.isnan().any():
        raise ConstraintError(
            "The model's logits are NaN, or rule out every option. In float16, try bfloat16 or "
            "float32; doctor() looks for other causes."
        )
    # By score, which still tells options apart where their probabilities round to 0.
    order, found = scores.argsort(descending=True, stable=True).tolist(), shares.tolist()
    return [(options[index], found[index]) for index in order]


def _check_fit(settings: Settings, index: int, prompt: list[int], longest: int) -> None:
    """An id or a position past its table is an index error, and on CUDA a fatal one."""
    if not prompt:
        raise ValueError(f"Prompt {index} is empty. Give the model some text to start from.")
    known = getattr(settings.model.get_input_embeddings(), "num_embeddings", None)
    if known is not None and max(prompt) >= known:
        raise ValueError(f"Prompt {index}: {unknown_token(max(prompt), known)}")
    forced = settings.model.generation_config.forced_bos_token_id is not None
    room = settings.room_in_table(len(prompt))
    if room is not None and (room := room - 1 - (forced and settings.encoder_decoder)) < longest:
        raise ValueError(
            f"The longest option has {longest} tokens, and the model has positions for {room} "
            f"after prompt {index}. Shorten the prompt or the option."
        )
