"""From rendered prompts to the tokenizer's own ids, without tokenizing any stretch twice.

A tokenizer cuts its input at added tokens first, and reads each stretch between them by itself. So
an agent's earlier turns, and an instruction that many prompts share, can be looked up.
"""

from __future__ import annotations

import json
import re
import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

from tokenizers import AddedToken, Tokenizer, normalizers

from constrained_gen.chat.control_tokens import Escapes, any_of

_CACHED_CHARACTERS = 2_000_000
_ENTRY = 50  # what an entry costs beside its text, in characters
_CHUNK = 400  # characters
_WORD_END = re.compile("[a-z](?= [a-z])")
_ANCHOR = "\U0010fffe"  # a noncharacter

# The pre-tokenizers of GPT-2, Llama 3, Qwen, GPT-4o and Tekken are made of these. None looks
# behind, and none goes from a letter over a space, so a text can be cut there.
_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = (r"\p{L}+", r"[\p{L}\p{M}]+", f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*")
_WORD_BOUND = {
    *("", "'s", "'t", "'re", "'ve", "'m", "'ll", "'d"),
    *(rf"[^\r\n\p{{L}}\p{{N}}]?{word}" for word in _WORDS),
    *(r" ?\p{L}+", r" ?\p{N}+", r"\p{N}", r"\p{N}{1,3}", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"),
    *(r" ?[^\s\p{L}\p{N}]+" + end for end in ("", r"[\r\n]*", r"[\r\n/]*")),
    r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*",
}
_KEEPS_MATCHES = (("Isolated", False), ("Removed", True))


class Stretch(NamedTuple):
    """Text, and the control tokens around it, which may swallow its spaces or mark it as first."""

    before: str
    text: str
    after: str
    is_literal: bool = False  # the control tokens that it spells are text


class PromptEncoder:
    """It has backends of its own, so no setting of the caller's is read or changed."""

    def __init__(self, backend: Tokenizer, controls: Mapping[str, int], escapes: Escapes):
        self._controls, self._escapes = controls, escapes
        self._added = backend.get_added_tokens_decoder()
        self._backend = _twin(backend, self._added)
        self._any_control = any_of(controls)
        everything = "\0".join(entry.content for entry in self._added.values())
        self._sure_control = any_of(
            text
            for text, token in controls.items()
            if not (self._added[token].normalized and backend.normalizer)
            and not self._added[token].single_word
            and everything.count(text) == 1
        )
        self._cuts_at_words = _cuts_at_words(backend, everything)
        self._cache: OrderedDict[Stretch, list[int] | None] = OrderedDict()
        self._cached = 0
        self._lock = threading.Lock()

    def encode(self, texts: list[str], add_special_tokens: bool = False) -> list[list[int]]:
        if add_special_tokens and self._backend.num_special_tokens_to_add(False):
            return [one.ids for one in self._backend.encode_batch_fast(texts)]
        split = [list(self._stretches(text)) for text in texts]
        known = self._look_up(dict.fromkeys(chain.from_iterable(split)))
        rows = []
        for text, stretches in zip(texts, split, strict=True):
            row: list[int] = []
            for stretch in stretches:
                if (ids := known[stretch]) is None:
                    row = self._backend.encode(text, add_special_tokens=False).ids
                    break
                row += ids
            rows.append(row)
        return rows

    def _stretches(self, text: str) -> Iterator[Stretch]:
        escaped = self._escapes.occur_in(text)
        pieces = ["", *(self._any_control if escaped else self._sure_control).split(text), ""]
        for before, piece, after in zip(pieces[::2], pieces[1::2], pieces[2::2], strict=False):
            rest, start = self._escapes.restore(piece) if escaped else piece, 0
            # Cuts depend only on the text before them, so equal beginnings are cut alike.
            while self._cuts_at_words and (cut := _WORD_END.search(rest, start + _CHUNK)):
                yield Stretch("" if start else before, rest[start : cut.end()], "", escaped)
                start = cut.end()
            yield Stretch("" if start else before, rest[start:], after, escaped)

    def _look_up(self, wanted: dict[Stretch, Any]) -> dict[Stretch, list[int] | None]:
        """The ids of each, with the token after it; None if the tokenizer cuts elsewhere."""
        cache = self._cache
        with self._lock:
            known = {one: cache[one] for one in wanted if one in cache}
            for one in known:
                cache.move_to_end(one)
        missing = [one for one in wanted if one not in known]
        new = dict(self._encode([one for one in missing if not one.is_literal]))
        new.update(self._encode_literally([one for one in missing if one.is_literal]))
        with self._lock:
            self._cached += sum(len(one.text) + _ENTRY for one in new if one not in cache)
            cache.update(new)
            while self._cached > _CACHED_CHARACTERS:
                self._cached -= len(cache.popitem(last=False)[0].text) + _ENTRY
        return known | new

    def _encode(self, stretches: list[Stretch]) -> Iterator[tuple[Stretch, list[int] | None]]:
        texts = [one.before + one.text + one.after for one in stretches]
        found = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        for stretch, encoding in zip(stretches, found, strict=True):
            before, after, ids = stretch.before, stretch.after, encoding.ids
            begins = not before or ids[:1] == [self._controls[before]]
            ids = ids[bool(before) :]
            ends = not after or ids[-1:] == [self._controls[after]]
            yield stretch, ids if begins and ends else None

    def _encode_literally(self, stretches: list[Stretch]) -> Iterator[tuple[Stretch, list[int]]]:
        for stretch in stretches:
            before, after = self._controls.get(stretch.before), self._controls.get(stretch.after)
            text = stretch.text
            text = text.lstrip() if before is not None and self._added[before].rstrip else text
            text = text.rstrip() if after is not None and self._added[after].lstrip else text
            ids = self.literal_ids(text, is_first=before is None)
            yield stretch, ids if after is None else [*ids, after]

    def literal_ids(self, text: str, is_first: bool) -> list[int]:
        """Ids with no control token. SentencePiece may put a space before the first text alone."""
        backend, names = self._literal
        anchor, ids = backend.token_to_id(_ANCHOR), []
        for token in backend.encode(_ANCHOR * (not is_first) + text, add_special_tokens=False).ids:
            # Unigram has its control tokens among its pieces, and finds them in any text.
            if token in names and names[token] in text:
                ids += [piece.id for char in names[token] for piece in backend.model.tokenize(char)]
            elif token != anchor:
                ids.append(token)
        return ids

    @cached_property
    def _literal(self) -> tuple[Tokenizer, dict[int, str]]:
        backend = _twin(self._backend, self._added)
        backend.add_special_tokens([AddedToken(text, normalized=False) for text in self._controls])
        backend.add_tokens([AddedToken(_ANCHOR, normalized=False)])
        backend.encode_special_tokens = True
        return backend, {token: text for text, token in self._controls.items()}


def _twin(backend: Tokenizer, added: Mapping[int, AddedToken]) -> Tokenizer:
    """It shares the model, which is the bulk of a backend."""
    twin = Tokenizer(backend.model)
    for step in ("normalizer", "pre_tokenizer", "post_processor"):
        if getattr(backend, step) is not None:
            setattr(twin, step, getattr(backend, step))
    twin.add_tokens([added[token] for token in sorted(added)])
    if any(twin.token_to_id(entry.content) != token for token, entry in added.items()):
        twin = Tokenizer.from_str(backend.to_str())
        twin.no_truncation()
        twin.no_padding()
    return twin


def _cuts_at_words(backend: Tokenizer, added: str) -> bool:
    """Whether the ids of a text are surely those of its halves, when cut at `_WORD_END`."""
    normalizer = backend.normalizer
    is_empty = isinstance(normalizer, normalizers.Sequence) and not len(normalizer)
    if not (normalizer is None or is_empty or isinstance(normalizer, normalizers.NFC)):
        return False
    if backend.pre_tokenizer is None or re.search("[a-z]( |\0|$)| [a-z]", added):
        return False
    try:
        state = json.loads(backend.pre_tokenizer.__getstate__())
    except Exception:  # tokenizers raises just that, for a pre-tokenizer written in Python
        return False
    *steps, last = state.get("pretokenizers") or [state]
    if last["type"] != "ByteLevel":
        return False
    splits = bool(last["use_regex"])
    for step in (one for one in steps if one["type"] != "Digits"):
        pattern = step.get("pattern", {}).get("Regex", "?")
        ways = pattern.replace(f"{_CONTRACTION}?", "").replace(_CONTRACTION, "").split("|")
        keeps = (step.get("behavior"), step.get("invert")) in _KEEPS_MATCHES
        if not (keeps and _WORD_BOUND.issuperset(ways)):
            return False
        splits |= r"\s+" in ways
    return splits
