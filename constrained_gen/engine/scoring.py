"""Requests for scores as token ids. The probabilities of a reply's tokenizations add up."""

from __future__ import annotations

import warnings
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from constrained_gen.chat import media
from constrained_gen.chat.prompts import Chat, ReplyStarts
from constrained_gen.chat.templates import ChatTemplate
from constrained_gen.engine.encoding import chat_of, check_not_empty, unknown_token
from constrained_gen.engine.events import Event, Events
from constrained_gen.engine.options import GenerationOptions
from constrained_gen.engine.request import ScoreRequest
from constrained_gen.grammar.tokens import token_classes
from constrained_gen.hf.scoring import log_probabilities
from constrained_gen.hf.settings import Settings
from constrained_gen.runtime.scoring import Continuations
from constrained_gen.vocabulary import Vocabulary, head_width, stops


class _Tokenized(NamedTuple):
    rows: list[list[int]]  # every tokenization of every reply
    biases: list[float]  # of each row
    starts: list[int]  # of each reply's rows
    longest: int


class EncodedScoring:
    """Everything is checked here, before the first forward pass."""

    def __init__(
        self, requests: list[ScoreRequest], options: GenerationOptions, tokenizer: Any, ends: bool
    ):
        self._settings, self._tokenizer = options.settings, tokenizer
        settings, prompts = options.settings, [one.prompt for one in requests]
        self.has_media = media.is_in(prompts)
        if self.has_media:
            prompts = [*media.with_media(prompts, None, "image")]
        if self.has_media and settings.encoder_decoder:
            raise TypeError(
                "rank() takes no images for an encoder-decoder model. Use generate() with choice()."
            )
        stop_ids = stops(tokenizer, settings.model, settings.given("eos_token_id"))
        ids = token_classes(Vocabulary.of(tokenizer), stop_ids, head_width(settings.model))
        given = options.chat_template_kwargs.get("chat_template")
        template = ChatTemplate(tokenizer, given, ids.vocabulary)
        self._replies = ReplyStarts(template, ids, settings.encoder_decoder)
        self._chats = [chat_of(one, options) for one in prompts]
        self.eos = sorted(ids.eos) if ends else []
        self.work: list[Continuations] = []
        self.longest = 0  # of a prompt with its reply
        self._starts: list[list[int]] = []
        tokenize = cache(self._tokenize)
        starts = self._replies.openings(self._chats)
        for number, (chat, request) in enumerate(zip(self._chats, requests, strict=True)):
            # Pixels are not kept, since those of many prompts would fill the memory.
            inputs, start = self._media_inputs(chat), next(starts)
            prompt = inputs["input_ids"][0].tolist() if inputs else start.ids
            replies = tokenize(request.replies, request.biases, start.gaps)
            _check_fit(settings, number, prompt, replies.longest)
            self.work.append(Continuations(prompt, replies.rows, replies.biases))
            self._starts.append(replies.starts)
            self.longest = max(self.longest, len(prompt) + replies.longest)

    def on_stock_model(self) -> Events[Tensor]:
        """What `runtime_path.score` gives, by the model's own forward pass."""
        for number, (prompt, rows, biases) in enumerate(self.work):
            inputs = self._media_inputs(self._chats[number])
            self._settings.reset_rope(len(prompt))
            totals = log_probabilities(self._settings.model, prompt, rows, self.eos, inputs)
            yield Event({number: totals + torch.tensor(biases)})

    def by_reply(self, margin: float | None, number: int, totals: Tensor) -> Tensor:
        """From the log-probability of each tokenization."""
        if margin:
            totals = totals.masked_fill(totals <= totals.max() - margin, -torch.inf)
        with np.errstate(invalid="ignore"):  # whoever ranks them reports NaN
            return torch.tensor(np.logaddexp.reduceat(totals.numpy(), self._starts[number]))

    def _media_inputs(self, chat: Chat) -> dict[str, Any]:
        if not self.has_media:
            return {}
        dtype = self._settings.model.dtype
        return media.encode([chat], self._tokenizer, 0, "left", dtype, self._replies.answer_start)

    def _tokenize(
        self, replies: tuple[str, ...], biases: tuple[float, ...] | None, gaps: tuple[str, ...]
    ) -> _Tokenized:
        found = self._replies.spellings(list(replies), gaps)
        pairs = zip(found, biases or [0.0] * len(replies), strict=True)
        row_biases = [bias for some, bias in pairs for _ in some]
        rows = [row for some in found for row in some]
        starts = list(accumulate(map(len, found[:-1]), initial=0))
        return _Tokenized(rows, row_biases, starts, max(map(len, rows)))


def _check_fit(settings: Settings, number: int, prompt: list[int], longest: int) -> None:
    """A position past a learned table is an index error, and on CUDA a fatal one."""
    check_not_empty(number, prompt)
    if cause := unknown_token(settings, prompt):
        raise ValueError(f"Prompt {number}: {cause}")
    if (context := settings.context) is None:
        return
    room = context - settings.decoder_length(len(prompt))
    if not settings.has_position_table:
        if room < longest:
            warnings.warn(
                f"A prompt and its longest option exceed the model's context of {context:,} "
                "tokens, so its ranking is unreliable. Shorten the prompt.",
                stacklevel=6,
            )
        return
    if len(prompt) > context:
        raise ValueError(
            f"A prompt has {len(prompt)} tokens, and the model takes {context}. Shorten it."
        )
    if settings.encoder_decoder:  # as in `generate`, whose decoder may start with two tokens
        room -= 1 + (settings.model.generation_config.forced_bos_token_id is not None)
    if room < longest:
        raise ValueError(
            f"The longest option has {longest} tokens, and the model has positions for {room} "
            f"after prompt {number}. Shorten the prompt or the option."
        )
