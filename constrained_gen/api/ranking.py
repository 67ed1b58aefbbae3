"""Whole options, in the order of their probability as the model's reply."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch

from constrained_gen.api.call import Steps
from constrained_gen.api.executor import Executor
from constrained_gen.api.request import unknown_token
from constrained_gen.api.waiting import run_with_bar
from constrained_gen.chat import media
from constrained_gen.chat import prompts as prompting
from constrained_gen.chat.prompts import Prompt
from constrained_gen.chat.reply_start import ReplyStarts
from constrained_gen.chat.templates import ChatTemplate
from constrained_gen.errors import ConstraintError
from constrained_gen.grammar.tokens import token_classes
from constrained_gen.hf.scoring import log_probabilities
from constrained_gen.hf.settings import Settings
from constrained_gen.kernels import guard
from constrained_gen.runtime.scoring import score
from constrained_gen.schema.text import distinct_options
from constrained_gen.vocabulary import Vocabulary, head_width, stops

Options = tuple[str, ...]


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
    listed, single = prompting.split(prompt)
    texts = distinct_options(options, "rank", "All prompts share one list.")
    scorer = OptionScorer(executor, eos_token_id, templating or {}, split_special_tokens)
    if images is not None:
        listed = [*media.with_media(listed, images, "image")]
    steps, scores = scorer.score(listed, [tuple(texts)] * len(listed))
    run_with_bar(steps, len(listed))
    rankings = [ranking(one, texts) for one in scores]
    return rankings[0] if single else rankings


class OptionScorer(NamedTuple):
    executor: Executor
    eos_token_id: int | Sequence[int] | None
    templating: Mapping[str, Any]
    split_special_tokens: bool

    def score(
        self,
        prompts: list[Prompt],
        options: list[Options],
        *,
        ends: bool = True,
        biases: Mapping[Options, list[float]] | None = None,
        margin: float | None = None,
    ) -> tuple[Steps, list[torch.Tensor]]:
        """Steps, and a list that they fill with the log-probabilities of each prompt's options.

        `ends` says whether EOS must follow. `biases` are added. Options more than `margin` below
        the best get -inf, which spares reading most of them.
        """
        executor, model, tokenizer = self.executor, self.executor.model, self.executor.tokenizer
        with executor.preparing():
            if has_media := media.is_in(prompts):
                prompts = [*media.with_media(prompts, None, "image")]
            chats = prompting.chats_for(
                prompts, [None] * len(prompts), self.templating, self.split_special_tokens
            )
            settings = Settings(model, {"cache_implementation": "dynamic"})
            stop_ids = stops(tokenizer, model, self.eos_token_id)
            ids = token_classes(Vocabulary.of(tokenizer), stop_ids, head_width(model))
            template = ChatTemplate(tokenizer, self.templating.get("chat_template"))
            reader = ReplyStarts(template, ids, settings.encoder_decoder)
            if has_media and settings.encoder_decoder:
                raise TypeError(
                    "rank() takes no images for an encoder-decoder model. Use generate() with "
                    "choice()."
                )

            def encode(chat: prompting.Chat) -> dict[str, Any]:
                return media.encode([chat], tokenizer, 0, "left", model.dtype, reader.answer_start)

            @cache
            def spelt(texts: Options, gaps: tuple[str, ...]) -> _Spelt:
                found = reader.spellings(list(texts), gaps)
                added = zip(found, biases[texts] if biases else [0.0] * len(texts), strict=True)
                pairs = [(row, bias) for some, bias in added for row in some]
                rows = [row for row, _ in pairs]
                starts = list(accumulate(map(len, found[:-1]), initial=0))
                return _Spelt(rows, [bias for _, bias in pairs], starts, max(map(len, rows)))

            # Everything is checked before the first forward pass.
            work: list[tuple[list[int], _Spelt]] = []
            for index, (chat, texts) in enumerate(zip(chats, options, strict=True)):
                # Pixels are not kept, since those of many prompts would fill the memory.
                expanded = encode(chat)["input_ids"][0].tolist() if has_media else None
                start = reader.opening(chat)
                work.append((expanded or start.ids, spelt(texts, start.gaps)))
                _check_fit(settings, index, work[-1][0], work[-1][1].longest)
            guard(model)
            length = max((len(context) + one.longest for context, one in work), default=0)
            submit = "images" if has_media else executor.submitter(length)

        eos, totals, scores = sorted(ids.eos) * ends, list[torch.Tensor](), list[torch.Tensor]()

        def steps() -> Steps:
            if isinstance(submit, str):
                for index, (context, one) in enumerate(work):
                    inputs = encode(chats[index]) if has_media else {}
                    settings.reset_rope(len(context))
                    total = log_probabilities(model, context, one.rows, eos, inputs)
                    totals.append(total + torch.tensor(one.biases))
                    yield [index]
            else:
                listed = [(context, one.rows, one.biases) for context, one in work]
                yield from score(listed, eos, submit, totals, margin)
            for total, (_, one) in zip(totals, work, strict=True):
                if margin:
                    total = total.masked_fill(total <= total.max() - margin, -torch.inf)
                with np.errstate(invalid="ignore"):  # `ranking` reports NaN
                    scores.append(torch.tensor(np.logaddexp.reduceat(total.numpy(), one.starts)))

        return steps(), scores


class _Spelt(NamedTuple):
    rows: list[list[int]]
    biases: list[float]  # of each row
    starts: list[int]  # of each option's rows
    longest: int


def ranking(scores: torch.Tensor, options: Sequence[str]) -> list[tuple[str, float]]:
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
    if (
        room is None
        and settings.context
        and settings.decoder_length(len(prompt)) + longest > settings.context
    ):
        warnings.warn(
            f"A prompt and its longest option exceed the model's context of {settings.context:,} "
            "tokens, so its ranking is unreliable. Shorten the prompt.",
            stacklevel=5,
        )
