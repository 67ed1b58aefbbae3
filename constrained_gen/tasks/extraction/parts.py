"""A text in overlapping parts, each short enough for a model to read it well."""

from __future__ import annotations

from typing import Any, NamedTuple

from semantic_text_splitter import TextSplitter

from constrained_gen.chat.prompts import Prompt
from constrained_gen.engine.request import Request
from constrained_gen.grammar import CompiledConstraint
from constrained_gen.vocabulary import text_tokenizer

WHOLE_TOKENS = 2048  # about three pages; a longer text is read in parts of half as many
PASSAGE_TOKENS = 96  # a sentence or two, or a few rows of a table
_LEAST_TOKENS = 16
_TURN_TOKENS = 32  # that a chat template may add


class Document(NamedTuple):
    number: int  # among the call's texts
    text: str
    constraint: CompiledConstraint
    request: Request  # with the text alone as its prompt; it has the seed, the source and any media

    @property
    def source(self) -> str:
        return self.request.source or self.text


class Part(NamedTuple):
    start: int  # in the whole text
    text: str


class Splitter:
    """Parts end at a paragraph where they can, and else at a line, a sentence or a word."""

    def __init__(self, tokenizer: Any):
        self._tokenizer = text_tokenizer(tokenizer)

    def count(self, text: str) -> int:
        return len(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def room(self, context: int, prompt: Prompt) -> int:
        """About as many tokens as a context has left after this prompt."""
        turns = [prompt] if isinstance(prompt, str) else [one["content"] for one in prompt]
        return context - sum(self.count(one) + _TURN_TOKENS for one in turns)

    def fits(self, text: str, tokens: int) -> bool:
        """A token has at least one byte, which spares tokenizing a short text."""
        return len(text.encode()) < tokens or self.count(text) <= tokens

    def parts(self, document: Document, room: int) -> list[Part]:
        """`room` is what the context leaves for a text and its answer."""
        whole, most = Part(0, document.text), min(WHOLE_TOKENS, room // 2)
        # Images, and a source that is not the text, belong to no one part.
        is_text = document.request.prompt == document.text == document.source
        if not is_text or most < _LEAST_TOKENS or self.fits(document.text, most):
            return [whole]
        tokens = min(WHOLE_TOKENS // 2, most)
        return self.split(whole, tokens, tokens // 8)

    def split(self, whole: Part, tokens: int, overlap: int) -> list[Part]:
        splitter = TextSplitter.from_callback(self.count, tokens, overlap)
        return [Part(whole.start + at, text) for at, text in splitter.chunk_indices(whole.text)]
