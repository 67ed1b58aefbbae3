"""Where a model's reply to a prompt begins, and the tokens of a given reply there."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from constrained_gen.chat import templates
from constrained_gen.chat.prompts import Chat, Prompt, token_ids
from constrained_gen.errors import ConstraintError
from constrained_gen.grammar.tokens import TokenClasses
from constrained_gen.vocabulary import is_mistral_common, text_tokenizer

_PROBE = "yes"
_OPEN_THINKING = re.compile(r"<think>\s*\Z")
# Many tokenizers put a space before a text. Behind one of these, they leave it as it is.
_ANCHORS = ("", "\n", ".")


class ReplyStart(NamedTuple):
    ids: list[int]  # all that comes before the reply
    gaps: tuple[str, ...]  # what may stand between them and the reply's text


class ReplyStarts:
    def __init__(self, tokenizer: Any, ids: TokenClasses, encoder_decoder: bool):
        self._tokenizer = text_tokenizer(tokenizer)
        self._owner = templates.owner(tokenizer)
        self._turn = partial(templates.turn, tokenizer)
        self._ids = ids
        self._encoder_decoder = encoder_decoder
        self._spelt: dict[str, list[int] | None] = {}

    def opening(self, prompt: Prompt) -> ReplyStart:
        if is_mistral_common(self._owner):
            # Its text does not encode back, so its own ids serve.
            return ReplyStart(
                token_ids([Chat(prompt, {})], self._owner)[0], (" " if self._drops_space else "",)
            )
        text = self._render(prompt)
        plain = self._owner is None
        if self._encoder_decoder:
            return ReplyStart(self._encode(text, plain), (" " if self._drops_space else "",))
        if not plain:
            text += self._lead()
        if _OPEN_THINKING.search(text):
            text = f"{text.rstrip()}\n\n</think>\n\n"
        # The template or the tokenizer may put a space here. It belongs to the reply's first token.
        spaced = self._bytes(self._encode(text + _PROBE)).endswith(f" {_PROBE}".encode())
        gaps: tuple[str, ...] = (" " if spaced else "",)
        if plain and not text[-1:].isspace():
            gaps = ("", " ")  # "Answer:" wants a space, an opening quote or Chinese text does not
        return ReplyStart(self._encode(text.removesuffix(" "), plain), gaps)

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

    def _render(self, prompt: Prompt) -> str:
        if self._owner is not None:
            return self._chat([self._turn("user", prompt)] if isinstance(prompt, str) else prompt)
        if not isinstance(prompt, str):
            raise ValueError("The tokenizer has no chat template. Pass the prompt as text.")
        return prompt

    def _lead(self) -> str:
        """What the template writes before a finished reply, beyond its generation prompt.

        That may be a space, an empty thinking block or the name of a channel.
        """
        question = self._turn("user", "?")
        asked = self._chat([question])
        answered = self._chat([question, self._turn("assistant", _PROBE)], prompting=False)
        lead, found, _ = answered[len(asked) :].rpartition(_PROBE)
        return lead if found and answered.startswith(asked) else ""

    def _chat(self, messages: Any, prompting: bool = True) -> str:
        options = {"tokenize": False, "add_generation_prompt": prompting}
        return str(self._owner.apply_chat_template(list(messages), **options))

    def _encode(self, text: str, specials: bool = False, **options: bool) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=specials, **options)["input_ids"])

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
        plainly = {} if is_mistral_common(self._tokenizer) else {"split_special_tokens": True}
        for anchor in _ANCHORS:
            ids = self._encode(anchor + text, **plainly)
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
