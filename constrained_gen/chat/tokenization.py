"""Tokenizing rendered prompts, so that others' text in them stays text.

Control tokens give a chat its structure. Before a chat is rendered, each one in others' text is
replaced by a number that stands for it. Those in the rendered text are then the template's own.
"""

from __future__ import annotations

import json
import re
import secrets
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from cachetools import LRUCache
from tokenizers import AddedToken, Tokenizer, normalizers

from constrained_gen.chat.templates import (
    REASONING_FIELDS,
    ChatTemplate,
    Message,
    message,
    remembered,
    shape_of,
)
from constrained_gen.chat.tool_formats import call_shape, written_calls
from constrained_gen.concurrency import cached_property, checkpoint

_BARRED = re.compile(r"<[|\uff5c].+[|\uff5c]>")  # as in <|user|>, with either width of bar
_BRACKETED = re.compile(r"\s*[<\[\u25c1].+[>\]\u25b7]\s*")
_MEDIA = ("image", "video", "audio", "boi", "eoi", "vision_start", "vision_end")
_ENCODING_METHODS = ("__call__", "_encode_plus", "_batch_encode_plus")
_CACHED_CHARACTERS = 10_000_000  # holds a batch of `extract`, whose prompts are encoded twice
_OVERHEAD = 50  # what an entry costs beside its text, in characters
_CHUNK = 400  # characters
_WORD_END = re.compile("[a-z](?= [a-z])")
_ANCHOR = "\U0010fffe"  # a noncharacter

# The pre-tokenizers of GPT-2, Llama 3, Qwen, GPT-4o and Tekken are made of these. None has a
# lookbehind, and none goes from a letter over a space, so a text can be cut there.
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


def _control_tokens(tokenizer: Any, template: str) -> dict[str, int]:
    """Special tokens, and the added ones that are tags of the template. Added words are neither."""
    special = set(tokenizer.all_special_tokens)
    return {
        text: token
        for token, entry in tokenizer.added_tokens_decoder.items()
        if (text := entry.content).strip()
        and (
            entry.special
            or text in special
            or _BARRED.fullmatch(text)
            or (_BRACKETED.fullmatch(text) and text in template)
        )
    }


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest, in one group. As a trie, it is as quick for thousands as for ten."""

    def branch(tails: list[str]) -> str:
        groups = groupby(filter(None, tails), key=lambda tail: tail[0])
        ways: list[str] = [
            re.escape(head) + branch([one[1:] for one in same]) for head, same in groups
        ]
        if len(ways) == 1 and tails[0]:
            return ways[0]
        return f"(?:{'|'.join(ways)}){'' if tails[0] else '?'}" if ways else ""

    ordered = sorted(set(texts))
    return re.compile(f"({branch(ordered) if ordered else '(?!)'})")


class Escaper:
    """Replaces the control tokens in what users, tools and the model wrote by numbers."""

    def __init__(self, template: ChatTemplate):
        self.controls = _control_tokens(template.tokenizer, template.source)
        # Digits stand for a token, since no filter of a template changes them.
        self._mark = str(10**24 + secrets.randbelow(10**24))
        self._numbers = {text: f"{self._mark}{at:07}" for at, text in enumerate(self.controls)}
        self._tokens = {number: text for text, number in self._numbers.items()}
        # The placeholders of images, video and audio stay tokens.
        holders = template.tokenizer, template.owner
        media = {str(getattr(one, f"{kind}_token", "") or "") for one in holders for kind in _MEDIA}
        escaped = self.controls.keys() - media
        self._all, self._others = _any_of(self.controls), _any_of(escaped)
        # A system prompt may name tags, as of thinking or tools. It may not end its turn.
        chat = [message(role, "a") for role in ("system", "user", "assistant", "user")]
        turns = "".join(
            template.probe(chat[start:], add_generation_prompt=True) for start in (0, 1)
        )
        turns += template.tokenizer.eos_token or ""
        of_turns = {one for one in escaped if one in turns and "think" not in one}
        self._system = _any_of(of_turns)
        shape = shape_of(template)
        start, end = shape.thinking or ("", "")
        opening, closing = re.escape(start), re.escape(end)
        # Where the prompt opens the block, a reply has only its end tag, beside a line break.
        alone = rf"(?<=\n)|(?={closing}\n)" if shape.prompt.rstrip().endswith(start) else "(?!)"
        block = rf"(\s*{opening})?(.*?)(?(1)|(?:{alone}))({closing})"
        is_inside_turn = end and not self._system.search(start + end)
        self._block = re.compile(block if is_inside_turn else "(?!)", re.DOTALL)
        own = start + end + (written_calls(template, {}) if call_shape(template) else "")
        self._tools: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
        self._prefill = _any_of(one for one in self.controls if one in of_turns or one not in own)

    def messages(self, messages: list[Message], continues: bool) -> list[Message]:
        """If the reply `continues` the last one, that may open a call or a thinking block."""
        escaped = list(map(self._message, messages))
        if continues and (last := messages[-1])["role"] == "assistant":
            escaped[-1]["content"] = self._escape(last["content"], self._prefill)
        return escaped

    def _message(self, message: Message) -> Message:
        escape, role, content = self._escape, message["role"], message["content"]
        if role != "assistant":
            tokens = self._system if role in ("system", "developer") else self._others
            return dict(escape(message, tokens))
        # A model copies what it reads, so its replies are others' text too. Templates look for
        # the tags of a thinking block at the start of one.
        escaped = dict(escape(message, self._all))
        is_raw = isinstance(content, str) and message.keys().isdisjoint(REASONING_FIELDS)
        if is_raw and (block := self._block.match(content)):
            thought, answer = escape([block[2], content[block.end() :]], self._all)
            escaped["content"] = f"{block[1] or ''}{thought}{block[3]}{answer}"
        return escaped

    def data(self, value: Any) -> Any:
        return self._escape(value, self._others)

    def tools(self, constraint: Any) -> Any:
        """Its `tools` as `data`. That is kept, since many prompts may list the same ones."""
        if constraint not in self._tools:
            self._tools[constraint] = self.data(constraint.tools)
        return self._tools[constraint]

    def _escape(self, value: Any, tokens: re.Pattern[str]) -> Any:
        """A copy of text, or of lists and dicts of it, without those tokens."""
        checkpoint()
        if isinstance(value, str):
            return tokens.sub(lambda match: self._numbers[match[0]], value)
        if isinstance(value, Mapping):
            return {self._escape(k, tokens): self._escape(v, tokens) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [self._escape(item, tokens) for item in value]
        return value

    def is_in(self, text: str) -> bool:
        """Whether the text holds a token that was escaped."""
        return self._mark in text

    def restore(self, text: str) -> str:
        return re.sub(f"{self._mark}[0-9]{{7}}", lambda match: self._tokens[match[0]], text)


escaper_of = remembered(Escaper)


class Segment(NamedTuple):
    """Text, and the control tokens around it, which may swallow its spaces or mark it as first."""

    before: str
    text: str
    after: str
    is_literal: bool = False  # the control tokens that it spells are text


# A segment's ids, with the token after it; None if the tokenizer cuts the text elsewhere.
_Entry = tuple[Segment, Sequence[int] | None]


def _size(entry: _Entry) -> int:
    return len(entry[0].text) + _OVERHEAD


class PromptEncoder:
    """Gives a tokenizer's own ids, without tokenizing any segment twice.

    A tokenizer cuts its input at added tokens first, and reads each segment between them by itself.
    So an agent's earlier turns, and an instruction that many prompts share, can be looked up.
    The encoder has backends of its own, so no setting of the caller's is read or changed.
    """

    def __init__(self, backend: Tokenizer, escaper: Escaper):
        self._escaper, self._controls = escaper, escaper.controls
        self._added = backend.get_added_tokens_decoder()
        self._backend = _twin(backend, self._added)
        self._any_control = _any_of(self._controls)
        everything = "\0".join(entry.content for entry in self._added.values())
        self._sure_control = _any_of(
            text
            for text, token in self._controls.items()
            if not (self._added[token].normalized and backend.normalizer)
            and not self._added[token].single_word
            and everything.count(text) == 1
        )
        self._cuts_at_words = _cuts_at_words(backend, everything)
        self._cache: LRUCache[Segment, _Entry] = LRUCache(_CACHED_CHARACTERS, _size)
        self._lock = threading.Lock()
        # All prompts share one object for each id, which spares making and freeing millions.
        self._shared = cache(int)

    def encode(self, texts: list[str], add_special_tokens: bool = False) -> list[list[int]]:
        if add_special_tokens and self._backend.num_special_tokens_to_add(False):
            return [one.ids for one in self._backend.encode_batch_fast(texts)]
        distinct: dict[Segment, Segment] = {}
        split = [[distinct.setdefault(one, one) for one in self._segments(text)] for text in texts]
        known = self._look_up(distinct)
        rows = []
        for text, segments in zip(texts, split, strict=True):
            row: list[int] = []
            for segment in segments:
                if (ids := known[segment]) is None:
                    row = self._backend.encode(text, add_special_tokens=False).ids
                    break
                row += ids
            rows.append(row)
        return rows

    def _segments(self, text: str) -> Iterator[Segment]:
        escaped = self._escaper.is_in(text)
        pieces = ["", *(self._any_control if escaped else self._sure_control).split(text), ""]
        for before, piece, after in zip(pieces[::2], pieces[1::2], pieces[2::2], strict=False):
            rest, start = self._escaper.restore(piece) if escaped else piece, 0
            # Cuts depend only on the text before them, so equal beginnings are cut alike.
            while self._cuts_at_words and (cut := _WORD_END.search(rest, start + _CHUNK)):
                yield Segment("" if start else before, rest[start : cut.end()], "", escaped)
                start = cut.end()
            yield Segment("" if start else before, rest[start:], after, escaped)

    def _look_up(self, wanted: Collection[Segment]) -> dict[Segment, Sequence[int] | None]:
        with self._lock:
            known = dict(filter(None, map(self._cache.get, wanted)))
        missing = [one for one in wanted if one not in known]
        new = list(self._encode([one for one in missing if not one.is_literal]))
        new += self._encode_literally([one for one in missing if one.is_literal])
        with self._lock:
            self._cache.update((one[0], one) for one in new if _size(one) <= _CACHED_CHARACTERS)
        return known | dict(new)

    def _encode(self, segments: list[Segment]) -> Iterator[_Entry]:
        texts = [one.before + one.text + one.after for one in segments]
        found = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        for segment, encoding in zip(segments, found, strict=True):
            before, after, ids = segment.before, segment.after, encoding.ids
            begins = not before or ids[:1] == [self._controls[before]]
            ids = ids[bool(before) :]
            ends = not after or ids[-1:] == [self._controls[after]]
            yield segment, tuple(map(self._shared, ids)) if begins and ends else None

    def _encode_literally(self, segments: list[Segment]) -> Iterator[_Entry]:
        for segment in segments:
            before, after = self._controls.get(segment.before), self._controls.get(segment.after)
            text = segment.text
            text = text.lstrip() if before is not None and self._added[before].rstrip else text
            text = text.rstrip() if after is not None and self._added[after].lstrip else text
            ids = self.literal_ids(text, is_first=before is None)
            yield segment, ids if after is None else [*ids, after]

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
    """A copy without padding or truncation. It shares the model, the bulk of a backend."""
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


def encode(template: ChatTemplate, texts: list[str]) -> list[list[int]]:
    """Texts without a template get the special tokens that the tokenizer adds."""
    tokenizer, is_raw = template.tokenizer, template.owner is None
    if _is_backend_alone(tokenizer) and (encoder := _encoder(template)):
        return encoder.encode(texts, is_raw)
    return [
        _encode_escaped(template, text)
        if not is_raw and escaper_of(template).is_in(text)
        else list(tokenizer(text, add_special_tokens=is_raw)["input_ids"])
        for text in texts
    ]


def literal_ids(template: ChatTemplate, text: str) -> list[int]:
    """Ids for `text` among which is no control token."""
    if encoder := _encoder(template):
        return encoder.literal_ids(text, is_first=False)
    found = template.tokenizer(text, add_special_tokens=False, split_special_tokens=True)
    return list(found["input_ids"])


def _encode_escaped(template: ChatTemplate, text: str) -> list[int]:
    if encoder := _encoder(template):
        return encoder.encode([text])[0]
    escaper, ids = escaper_of(template), []
    for index, piece in enumerate(_any_of(escaper.controls).split(text)):
        if index % 2:
            ids.append(escaper.controls[piece])
        elif piece:
            ids += literal_ids(template, escaper.restore(piece))
    return ids


def _is_backend_alone(tokenizer: Any) -> bool:
    """Whether calling the tokenizer does nothing but ask its backend."""
    methods = filter(None, (getattr(type(tokenizer), name, None) for name in _ENCODING_METHODS))
    is_stock = all(one.__module__.startswith("transformers.tokenization_utils") for one in methods)
    return is_stock and not getattr(tokenizer, "split_special_tokens", False)


def _encoder(template: ChatTemplate) -> PromptEncoder | None:
    backend = getattr(template.tokenizer, "backend_tokenizer", None)
    if backend is None:
        return None
    # Settings such as `add_bos_token` replace these.
    steps = backend.normalizer, backend.pre_tokenizer, backend.post_processor
    return _encoder_for(template, tuple(map(_described, steps)))


@remembered
def _encoder_for(template: ChatTemplate, steps: tuple[str, ...]) -> PromptEncoder:
    return PromptEncoder(template.tokenizer.backend_tokenizer, escaper_of(template))


def _described(step: Any) -> str:
    try:
        return repr(step)
    except Exception:  # tokenizers raises just that, for a step written in Python
        return type(step).__name__
