"""One call's prompts and settings, checked and encoded."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, partial
from hashlib import blake2b
from typing import Any

from constrained_gen.api.sources import sources_for, with_sources
from constrained_gen.chat import audio, media
from constrained_gen.chat.prompts import Chat, Prompt, chats_for, continued, token_ids
from constrained_gen.errors import BudgetTooSmall
from constrained_gen.grammar import CompiledConstraint
from constrained_gen.grammar.confidence import ALTERNATIVES
from constrained_gen.hf.fallback import Sampler, StockBatch
from constrained_gen.hf.padding import padded
from constrained_gen.hf.processor import check_budget
from constrained_gen.hf.settings import Settings
from constrained_gen.runtime.images import images_of
from constrained_gen.runtime.sequence import NO_SALT, Images
from constrained_gen.vocabulary import Stops, Vocabulary, head_width, stops, text_tokenizer
from constrained_gen.vocabulary.stop_strings import StopStrings

SCHEMA_KEYWORDS = ("engine", "whitespace", "key_order", "documents", "thinking")
_MOST_TOP_LOGPROBS = 100
_KEPT_BYTES = 2**30  # of pixels; those of further prompts are made again when they run


@dataclass
class RequestRow:
    """One prompt."""

    chat: Chat
    ids: list[int]
    constraint: CompiledConstraint | None
    seed: int | None
    images: Images | None = None
    source: str | None = None  # that quotes come from, and spans point into
    error: str | None = None  # why it cannot run
    budget: int = 0
    ends_repetition: bool = False  # whether it ends once it only repeats itself


class Request:
    """With `fails_alone`, a row whose shortest answer does not fit the context gets an error, and
    every budget stays inside the context. Without, that holds only for a table of positions, and
    raises, as the module's functions always have."""

    def __init__(
        self,
        settings: Settings,
        tokenizer: Any,
        prompts: list[Prompt],
        constraints: list[CompiledConstraint | None],
        fails_alone: bool = False,
    ):
        self.settings, self.tokenizer, self.model = settings, tokenizer, settings.model
        sounds = audio.entries(settings.kwargs.pop("audio", None))
        images = settings.kwargs.pop("images", None)
        templating = settings.kwargs.pop("chat_template_kwargs", None)
        as_text = settings.kwargs.pop("split_special_tokens", True)
        seeds = _seeds(settings.kwargs.pop("seed", None), len(prompts))
        sources = sources_for(prompts, constraints, settings.kwargs)
        self.top_logprobs = _top_logprobs(settings.kwargs)
        self.cache_salt = _cache_salt(settings.kwargs.pop("cache_salt", None))
        self.copies: int = settings.value("num_return_sequences") or 1
        self.rows: list[RequestRow] = []
        self._kept_bytes = 0
        if not prompts:
            return
        self.eos = _eos(tokenizer, settings, constraints)
        self.pad = settings.pad_token_id(text_tokenizer(tokenizer), self.eos[0])
        strings = settings.value("stop_strings")
        self.stop_strings = StopStrings(strings, tokenizer) if strings else None
        vocabulary, ends = Vocabulary.of(tokenizer), Stops(self.eos, self.eos)
        width = head_width(self.model)
        fitted = {one: one.for_model(vocabulary, ends, width) for one in {*constraints} if one}
        constraints, errors = with_sources([one and fitted[one] for one in constraints], sources)

        chats = chats_for(prompts, constraints, templating or {}, as_text)
        self.has_media = images is not None or media.is_in(prompts)
        self.has_media |= sounds is not None or settings.speech
        if self.has_media:
            pictured = media.with_media([chat.prompt for chat in chats], images, "image")
            heard = media.with_media(pictured, sounds, "audio")
            pictured = [audio.checked(one, tokenizer) for one in heard]
            chats = [chat._replace(prompt=one) for one, chat in zip(pictured, chats, strict=True)]
            ids, pixels = zip(*map(self._with_images, chats), strict=True)
        else:
            ids, pixels = tuple(token_ids(chats, tokenizer)), (None,) * len(chats)
        constraints = [continued(*pair, vocabulary) for pair in zip(chats, ids, strict=True)]
        self.rows = list(map(RequestRow, chats, ids, constraints, seeds, pixels, sources, errors))
        self._set_budgets(fails_alone)

    @property
    def alternatives(self) -> int:
        """The best tokens that each step is to list; 0 without log-probabilities."""
        return 0 if self.top_logprobs is None else max(self.top_logprobs, ALTERNATIVES)

    def outputs_of(self, numbers: Iterable[int]) -> list[int]:
        """Outputs are numbered prompt by prompt."""
        return [number * self.copies + copy for number in numbers for copy in range(self.copies)]

    def stock_batch(self, numbers: list[int], steps: int, sampler: Sampler | None) -> StockBatch:
        rows, side = [self.rows[number] for number in numbers], self._padding_side
        if self.settings.speech:
            inputs = audio.encode([r.chat.prompt for r in rows], self.tokenizer, self.model.dtype)
        elif self.has_media:
            inputs = self._encode_media([row.chat for row in rows])
        else:
            inputs = padded([row.ids for row in rows], self.pad, side)
        return StockBatch(
            self.settings, self.tokenizer, inputs, rows, steps, self.eos, self.alternatives, sampler
        )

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
        return ids, images_of(inputs, self.model.config, load)

    @property
    def _padding_side(self) -> str:
        return "right" if self.settings.encoder_decoder else "left"

    def _encode_media(self, chats: list[Chat]) -> dict[str, Any]:
        return media.encode(chats, self.tokenizer, self.pad, self._padding_side, self.model.dtype)

    def _set_budgets(self, fails_alone: bool) -> None:
        settings, check = self.settings, cache(lambda one, budget: check_budget([one], budget))
        embeddings = getattr(self.model.get_input_embeddings(), "num_embeddings", None)
        context = settings.context
        if fails_alone:
            context = context or text_tokenizer(self.tokenizer).model_max_length
        for number, row in enumerate(self.rows):
            if not row.ids:
                raise ValueError(
                    f"Prompt {number} is empty. Give the model some text to start from."
                )
            constraint, length = row.constraint, len(row.ids)
            if (budget := settings.given_budget(length)) is None:
                least = constraint.enough_tokens() if constraint else 1
                budget, row.ends_repetition = max(settings.default_budget(length), least), True
            row.budget = budget
            room = None if fails_alone else settings.room_in_table(length)
            check(constraint, row.budget)
            if room is not None and room < row.budget:
                check(constraint, room)
                row.budget = room
            if context and (fails_alone or length > context):
                _fit(row, context, settings.decoder_length(length))
            if embeddings and not row.images and (highest := max(row.ids)) >= embeddings:
                row.error = unknown_token(highest, embeddings)


def unknown_token(token: int, embeddings: int) -> str:
    return (
        f"The prompt holds token {token}, and the model has {embeddings} embeddings. Use the "
        "model's own tokenizer, or call model.resize_token_embeddings()."
    )


def built_already(keywords: Iterable[str]) -> TypeError:
    return TypeError(
        f"{', '.join(keywords)} cannot change a Constraint that is already built. "
        "Pass it where the Constraint is made."
    )


def _fit(row: RequestRow, context: int, used: int) -> None:
    length, room = len(row.ids), context - used
    if length <= context and room >= row.budget:
        return
    row.budget = room
    try:
        if length <= context and room > 0:
            check_budget([row.constraint], room)
            return
    except BudgetTooSmall:
        pass
    row.error = (
        f"The prompt has {length:,} tokens, which leaves no room for an answer in the model's "
        f"context of {context:,}. Shorten it."
    )


def _top_logprobs(kwargs: dict[str, Any]) -> int | None:
    """None without log-probabilities."""
    is_on, count = kwargs.pop("logprobs", None), kwargs.pop("top_logprobs", None)
    if not isinstance(is_on, bool | None):
        raise TypeError(
            f"logprobs is True or False, got {is_on!r:.60}. For each step's best tokens, pass "
            "top_logprobs."
        )
    if count is None:
        return 0 if is_on else None
    if is_on is False:
        raise ValueError("top_logprobs needs logprobs=True.")
    if type(count) is not int or not 0 <= count <= _MOST_TOP_LOGPROBS:
        raise ValueError(f"top_logprobs is from 0 to {_MOST_TOP_LOGPROBS}, got {count!r:.60}.")
    return count


def _cache_salt(given: Any) -> bytes:
    if not isinstance(given, str | None):
        raise TypeError(f"cache_salt is text, such as a user's id; got {given!r:.60}.")
    if not given:
        return NO_SALT
    return blake2b(given.encode(errors="surrogatepass"), digest_size=len(NO_SALT)).digest()


def _seeds(given: Any, count: int) -> list[int | None]:
    seeds = list(given) if isinstance(given, list | tuple) else [given] * count
    if len(seeds) != count:
        raise ValueError(
            f"There are {len(seeds)} seeds for {count} prompts. Give one for all, or one each."
        )
    for seed in seeds:
        if seed is not None and (isinstance(seed, bool) or not hasattr(seed, "__index__")):
            raise TypeError(f"seed must be a whole number, got {seed!r:.60}.")
    return [None if seed is None else int(seed) for seed in seeds]


def _eos(
    tokenizer: Any, settings: Settings, constraints: list[CompiledConstraint | None]
) -> tuple[int, ...]:
    """The ids that end every row."""
    given = settings.given("eos_token_id")
    eos = stops(tokenizer, settings.model, given).eos
    if given is not None:
        return eos
    return tuple(dict.fromkeys([*eos, *(t for one in constraints if one for t in one.stops.eos)]))
