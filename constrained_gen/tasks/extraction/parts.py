"""A text in overlapping parts, each short enough for a model to read it well."""

from __future__ import annotations

import math
from statistics import harmonic_mean
from typing import NamedTuple

from semantic_text_splitter import TextSplitter

from constrained_gen.chat.prompts import Prompt
from constrained_gen.engine.engine import Engine
from constrained_gen.engine.request import Request
from constrained_gen.grammar import CompiledConstraint
from constrained_gen.vocabulary import text_tokenizer

WHOLE_TOKENS = 4096  # about six pages; a longer text is read in parts
PART_TOKENS = 512
_PASSAGE_TOKENS = 64  # a sentence or two
_LEAST_TOKENS = 16
_SAMPLED_TEXTS = 16
TURN_TOKENS = 32  # that a chat template may add


class Document(NamedTuple):
    number: int  # among the call's texts
    text: str
    constraint: CompiledConstraint
    request: Request  # with the text alone as its prompt; it has the seed, the source and any media
    shown: tuple[int, ...]  # of the task's examples

    @property
    def source(self) -> str:
        return self.request.source or self.text

    @property
    def is_divisible(self) -> bool:
        """Images, and a source that is not the text, belong to no one part."""
        return self.request.prompt == self.text == self.source


class Part(NamedTuple):
    start: int  # in the whole text
    text: str


class Splitter:
    """Parts end at a paragraph where they can, and else at a line, a sentence or a word."""

    def __init__(self, engine: Engine):
        self._tokenizer, self._context = text_tokenizer(engine.tokenizer), engine.context

    def count(self, text: str) -> int:
        return len(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def room(self, prompt: Prompt) -> int:
        """About as many tokens as the context has left after this prompt."""
        turns = [prompt] if isinstance(prompt, str) else [one["content"] for one in prompt]
        return self._context - sum(self.count(one) + TURN_TOKENS for one in turns)

    def fits(self, text: str, tokens: int) -> bool:
        """A token has at least one byte, which spares tokenizing most texts."""
        return len(text.encode()) < tokens or self.count(text) <= tokens

    def parts(self, document: Document, room: int) -> list[Part]:
        """`room` is what the context leaves for a text and its answer."""
        whole, text, most = Part(0, document.text), document.text, room // 2
        if not document.is_divisible or most < _LEAST_TOKENS:
            return [whole]
        if len(text.encode()) <= min(most, WHOLE_TOKENS):
            return [whole]
        tokens, parts = len(text) / self._width(text), [whole]
        if tokens > WHOLE_TOKENS:
            tokens, parts = PART_TOKENS, self._split(whole, PART_TOKENS, PART_TOKENS // 8)
        # Only near the limit is it worth counting exactly.
        if 2 * tokens < most or all(self.fits(one.text, most) for one in parts):
            return parts
        most = min(most, PART_TOKENS)
        return _chunks(whole, TextSplitter.from_callback(self.count, most, most // 8))

    def is_long(self, document: Document) -> bool:
        text = document.text
        return document.is_divisible and len(text) > PART_TOKENS * self._width(text)

    def passages(self, document: Document) -> list[Part]:
        return self._split(Part(0, document.text), _PASSAGE_TOKENS, _PASSAGE_TOKENS // 4)

    def _split(self, whole: Part, tokens: int, overlap: int) -> list[Part]:
        """Into parts of about so many tokens."""
        width = self._width(whole.text)
        return _chunks(whole, TextSplitter(math.ceil(tokens * width), int(overlap * width)))

    def characters(self, tokens: float, texts: list[str]) -> float:
        """About as many characters of these texts as make that many tokens."""
        some = texts[:: len(texts) // _SAMPLED_TEXTS + 1]
        return tokens * harmonic_mean([self._width(text) or 1 for text in some])

    def _width(self, text: str) -> float:
        """Characters for each token, from a sample."""
        sample = "".join(text[at : at + 128] for at in range(0, len(text), len(text) // 4 + 128))
        return len(sample) / max(self.count(sample), 1)


def _chunks(whole: Part, splitter: TextSplitter) -> list[Part]:
    return [Part(whole.start + at, text) for at, text in splitter.chunk_indices(whole.text)]
