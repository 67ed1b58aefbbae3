"""Where a model's reply to a prompt begins, and the tokens of a given reply there."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from constrained_gen.chat import tokenization
from constrained_gen.chat.prompts import Chat, is_new_turn, render, token_ids
from constrained_gen.chat.reply_shape import shape_of
from constrained_gen.chat.templates import ChatTemplate
from constrained_gen.errors import ConstraintError
from constrained_gen.grammar.tokens import TokenClasses
from constrained_gen.vocabulary import is_mistral_common

_PROBE = "yes"
# Many tokenizers put a space before a text. After one of these, they leave it as it is.
_ANCHORS = ("", "\n", ".")


class ReplyStart(NamedTuple):
    ids: list[int]  # all that comes before the reply
    gaps: tuple[str, ...]  # what may stand between them and the reply's text


class ReplyStarts:
    def __init__(self, template: ChatTemplate, ids: TokenClasses, encoder_decoder: bool):
        self._template, self._tokenizer = template, template.tokenizer
        self._ids = ids
        self._encoder_decoder = encoder_decoder
        self._spelt: dict[str, list[int] | None] = {}

    def opening(self, chat: Chat) -> ReplyStart:
        template = self._template
        if template.is_code or self._encoder_decoder:
            # mistral-common's text does not encode back, so its own ids serve.
            ids = token_ids([chat], template.owner or template.tokenizer)[0]
            return ReplyStart(ids, (" " if self._drops_space else "",))
        text, is_raw = render(chat, template), template.owner is None
        cut, added = self.answer_start(chat, template, text)
        text = text[: len(text) - cut] + added
        # The template or the tokenizer may put a space here. It belongs to the reply's first token.
        ids, probed = tokenization.encode(template, [text.removesuffix(" "), text + _PROBE])
        spaced = self._bytes(probed[-8:]).rstrip(b"\xff").endswith(f" {_PROBE}".encode())
        gaps: tuple[str, ...] = (" " if spaced else "",)
        if (is_raw or not is_new_turn(chat)) and not text[-1:].isspace():
            gaps = ("", " ")  # "Answer:" wants a space, an opening quote or Chinese text does not
        return ReplyStart(ids, gaps)

    def answer_start(self, chat: Chat, template: ChatTemplate, text: str) -> tuple[int, str]:
        """As `prompts.answer_start`, but with all that the template writes before an answer.

        That may be a space, an empty thinking block or the name of a channel.
        """
        if not is_new_turn(chat):
            return 0, ""
        shape, own = shape_of(template), ""
        if text.endswith(shape.prompt) and shape.before_answer.startswith(shape.prompt):
            own = shape.before_answer[len(shape.prompt) :]
        cut, closing = shape.closing(text + own)
        return max(0, cut - len(own)), own[: max(0, len(own) - cut)] + closing

    def spellings(self, options: list[str], gaps: tuple[str, ...]) -> list[list[list[int]]]:
        """For each option, the rows of tokens that count as it. No row counts for two."""
        found = []
        taken = set(options)
        for option in options:
            texts = [gap + option if option else "" for gap in gaps]
            if len(texts) > 1 and (not option or option[0].isspace() or texts[1] in taken):
                texts = [option]
            rows = [row for row in map(self._spell, texts) if row is not None]
            # WordPiece has most words only with their space.
            if not rows and self._drops_space and (row := self._spell(f" {option}")):
                rows = [row]
            if not rows:
                raise ConstraintError(
                    f"The model has no tokens that spell the option {option!r:.80}. Reword it, or "
                    "use another model."
                )
            found.append(rows)
        return found

    @property
    def _drops_space(self) -> bool:
        return bool(self._ids.vocabulary.openings)

    def _encode(self, text: str, **options: bool) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False, **options)["input_ids"])

    def _bytes(self, ids: list[int]) -> bytes:
        """Ids that are no text for this model read as a byte that no text holds."""
        tokens, is_text = self._ids.vocabulary.tokens, self._ids.is_text
        return b"".join(tokens[t] if t < len(is_text) and is_text[t] else b"\xff" for t in ids)

    def _spell(self, text: str) -> list[int] | None:
        """Text tokens for exactly `text`: the tokenizer's own, or else the fewest."""
        if text not in self._spelt:
            data = text.encode()
            exact = (ids for ids in self._usual(text) if self._bytes(ids) == data)
            self._spelt[text] = next(exact, None) or self._fewest(data)
        return self._spelt[text]

    def _usual(self, text: str) -> Iterator[list[int]]:
        yield self._encode(text)
        yield self._encode(text.removeprefix(" "))
        as_text = {} if is_mistral_common(self._tokenizer) else {"split_special_tokens": True}
        for anchor in _ANCHORS:
            ids = self._encode(anchor + text, **as_text)
            # This call also undoes the last, whose setting stays on the tokenizer's backend.
            yield ids[len(self._encode(anchor)) :]

    def _fewest(self, data: bytes) -> list[int] | None:
        if self._ids.speller.count(data) == math.inf:
            return None
        ids = []
        while data:
            token, data = self._ids.speller.first(data)
            ids.append(token)
        return ids
