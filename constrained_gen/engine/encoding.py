"""Requests as token ids, each with its budget and its constraint fitted to the model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from hashlib import blake2b
from typing import Any

import torch
from torch import Tensor

from constrained_gen.chat import audio, media
from constrained_gen.chat.prompts import Chat, Prompt, continued, token_ids
from constrained_gen.engine.options import GenerationOptions
from constrained_gen.engine.request import Request
from constrained_gen.errors import BudgetTooSmall, ConstraintError, Failure
from constrained_gen.grammar import CompiledConstraint
from constrained_gen.hf.batching import padded
from constrained_gen.hf.processor import check_budget
from constrained_gen.hf.settings import Settings
from constrained_gen.runtime.sequence import Images
from constrained_gen.vocabulary import Stops, Vocabulary, head_width, stops, text_tokenizer
from constrained_gen.vocabulary.stop_strings import StopStrings

_PLACEHOLDERS = ("image_token_id", "image_token_index", "video_token_id")
_KEPT_BYTES = 2**30  # of pixels; those of further prompts are made again when they run


@dataclass
class EncodedRequest:
    chat: Chat
    ids: list[int]
    constraint: CompiledConstraint | None
    seed: int | None
    images: Images | None = None
    source: str | None = None
    failure: Failure | None = None  # why it cannot run
    budget: int = 0
    ends_repetition: bool = False  # whether it ends once it only repeats itself


class EncodedCall:
    """The requests of one call. One that cannot run gets a `failure`, and the others go on."""

    def __init__(self, requests: list[Request], options: GenerationOptions, tokenizer: Any):
        self.options, self.settings, self.tokenizer = options, options.settings, tokenizer
        settings, constraints = options.settings, {one.constraint for one in requests}
        self.copies = settings.copies
        self.eos = call_eos(tokenizer, settings, [one.constraint for one in requests])
        self.pad = settings.pad_token_id(text_tokenizer(tokenizer), self.eos[0])
        strings = settings.value("stop_strings")
        self.stop_strings = StopStrings(strings, tokenizer) if strings else None
        self._padding_side = "right" if settings.encoder_decoder else "left"
        self._kept_bytes = 0

        vocabulary, ends = Vocabulary.of(tokenizer), Stops(self.eos, self.eos)
        width, with_source = head_width(settings.model), cache(_with_source)
        fitted = {one: one and one.for_model(vocabulary, ends, width) for one in constraints}
        bound = [with_source(fitted[one.constraint], one.source) for one in requests]

        prompts = [one.prompt for one in requests]
        self._has_media = options.has_media or settings.speech or media.is_in(prompts)
        if self._has_media:
            listed = media.with_media(prompts, None, "image")
            prompts = [audio.checked(one, tokenizer) for one in listed]
        chats = [chat_of(p, options, one) for p, (one, _) in zip(prompts, bound, strict=True)]
        self.requests = [
            EncodedRequest(
                chat, ids, continued(chat, ids, vocabulary), one.seed, images, one.source, failure
            )
            for one, chat, (ids, images), (_, failure) in zip(
                requests, chats, self._encoded(chats, vocabulary), bound, strict=True
            )
        ]
        self._set_budgets([one.most_tokens for one in requests])

    def outputs_of(self, numbers: Iterable[int]) -> list[int]:
        """The numbers of these requests' outputs."""
        return [number * self.copies + copy for number in numbers for copy in range(self.copies)]

    def request_of(self, output: int) -> EncodedRequest:
        return self.requests[output // self.copies]

    def model_inputs(self, requests: list[EncodedRequest]) -> dict[str, Any]:
        """One padded batch, for stock `generate`."""
        if self.settings.speech:
            prompts = [one.chat.prompt for one in requests]
            return audio.encode(prompts, self.tokenizer, self.settings.model.dtype)
        if self._has_media:
            return self._encode_media([one.chat for one in requests])
        return padded([one.ids for one in requests], self.pad, self._padding_side)

    def _encoded(
        self, chats: list[Chat], vocabulary: Vocabulary
    ) -> list[tuple[list[int], Images | None]]:
        if self._has_media or not chats:
            return list(map(self._with_images, chats))
        return [(ids, None) for ids in token_ids(chats, self.tokenizer, vocabulary)]

    def _with_images(self, chat: Chat) -> tuple[list[int], Images | None]:
        if self.settings.speech:
            return self.settings.speech_prompt(audio.context_ids(chat.prompt, self.tokenizer)), None
        inputs = self._encode_media([chat])
        ids = inputs["input_ids"][0].tolist()
        if not media.is_in([chat.prompt]):
            return ids, None
        self._kept_bytes += sum(getattr(value, "nbytes", 0) for value in inputs.values())
        is_kept = self._kept_bytes <= _KEPT_BYTES
        load = partial(dict, inputs) if is_kept else partial(self._encode_media, [chat])
        return ids, _images_of(inputs, self.settings.model.config, load)

    def _encode_media(self, chats: list[Chat]) -> dict[str, Any]:
        dtype = self.settings.model.dtype
        return media.encode(chats, self.tokenizer, self.pad, self._padding_side, dtype)

    def _set_budgets(self, limits: list[int | None]) -> None:
        settings, check = self.settings, cache(lambda one, budget: check_budget([one], budget))
        context = context_of(settings, self.tokenizer)
        for number, request in enumerate(self.requests):
            check_not_empty(number, request.ids)
            constraint, length = request.constraint, len(request.ids)
            if (budget := settings.given_budget(length)) is None:
                least = constraint.enough_tokens() if constraint else 1
                default = settings.default_budget(length)
                budget = max(min(default, limits[number] or default), least)
                request.ends_repetition = True
            check(constraint, budget)
            if budget < 1:
                raise ValueError(f"max_new_tokens must be at least 1, got {budget}.")
            request.budget = budget
            _fit(request, context, settings.decoder_length(length))
            if not request.images and (cause := unknown_token(settings, request.ids)):
                request.failure = Failure("bad_prompt", cause)


def chat_of(
    prompt: Prompt, options: GenerationOptions, constraint: CompiledConstraint | None = None
) -> Chat:
    keywords = dict(options.chat_template_kwargs)
    return Chat(prompt, keywords, constraint, options.split_special_tokens)


def context_of(settings: Settings, tokenizer: Any) -> int:
    context: int = settings.context or text_tokenizer(tokenizer).model_max_length
    return context


def check_not_empty(number: int, ids: list[int]) -> None:
    if not ids:
        raise ValueError(f"Prompt {number} is empty. Give the model some text to start from.")


def unknown_token(settings: Settings, ids: list[int]) -> str | None:
    """An id past the embeddings is an index error, and on CUDA a fatal one."""
    if (highest := max(ids)) < settings.embeddings:
        return None
    return (
        f"The prompt holds token {highest}, and the model has {settings.embeddings} embeddings. "
        "Use the model's own tokenizer, or call model.resize_token_embeddings()."
    )


def _with_source(
    constraint: CompiledConstraint | None, source: str | None
) -> tuple[CompiledConstraint | None, Failure | None]:
    if not constraint or source is None or source == constraint.source or not constraint.has_quotes:
        return constraint, None
    try:
        return constraint.with_source(source), None
    except (ConstraintError, ValueError) as error:
        return None, Failure("bad_source", str(error))


def _fit(request: EncodedRequest, context: int, used: int) -> None:
    """Lowers the budget to the room in the context, of which the decoder has `used` some."""
    length, room = len(request.ids), context - used
    if length <= context and room >= request.budget:
        return
    request.budget = room
    try:
        if length <= context and room > 0:
            check_budget([request.constraint], room)
            return
    except BudgetTooSmall:
        pass
    request.failure = Failure(
        "context_length",
        f"The prompt has {length:,} tokens, which leaves no room for an answer in the model's "
        f"context of {context:,}. Shorten it.",
    )


def call_eos(
    tokenizer: Any, settings: Settings, constraints: list[CompiledConstraint | None]
) -> tuple[int, ...]:
    """The ids that end every output."""
    given = settings.given("eos_token_id")
    eos = stops(tokenizer, settings.model, given).eos
    if given is not None:
        return eos
    return tuple(dict.fromkeys([*eos, *(t for one in constraints if one for t in one.stops.eos)]))


def _images_of(inputs: Mapping[str, Any], config: Any, load: Callable[[], Any]) -> Images:
    """`inputs` are the processor's for one prompt, and `load` gives them again."""
    digest, ids = blake2b(digest_size=16), inputs["input_ids"]
    for name, value in sorted(inputs.items()):
        if not isinstance(value, Tensor):
            digest.update(repr((name, value)).encode())
        elif value.shape != ids.shape:  # not one of the text's, which goes on to grow
            digest.update(repr((name, value.shape)).encode())
            digest.update(value.contiguous().view(-1).view(torch.uint8).numpy().data)
    marks = {getattr(config, name, None) for name in _PLACEHOLDERS}
    first = next((at for at, token in enumerate(ids[0].tolist()) if token in marks), 0)
    if not all(name.startswith("pixel_") for name, one in inputs.items() if _is_float(one)):
        first = 0  # audio has no placeholder that all models name alike
    return Images(digest.digest(), first, frozenset(inputs), load)


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()
