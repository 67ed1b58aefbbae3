"""Tokenizing rendered prompts, so that others' text in them stays text."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from constrained_gen.chat.control_tokens import Escapes, any_of, control_tokens, media_placeholders
from constrained_gen.chat.encoding import PromptEncoder
from constrained_gen.chat.reply_shape import REASONING_FIELDS, shape_of
from constrained_gen.chat.templates import ChatTemplate, Message, remembered
from constrained_gen.chat.tool_formats import call_shape, written_calls

_DATA_OPTIONS = ("tools", "xml_tools", "python_tools", "documents")
_ENCODING_METHODS = ("__call__", "_encode_plus", "_batch_encode_plus")


class Escaper:
    """Takes control tokens out of what users, tools and the model wrote."""

    def __init__(self, template: ChatTemplate):
        self.controls = control_tokens(template.tokenizer, template.source)
        self.escapes = Escapes(self.controls)
        escaped = self.controls.keys() - media_placeholders(template.tokenizer, template.owner)
        self._all, self._others = any_of(self.controls), any_of(escaped)
        # A system prompt may name tags, as of thinking or tools. It may not end its turn.
        turns = template.plain_chat() + (template.tokenizer.eos_token or "")
        of_turns = {one for one in escaped if one in turns and "think" not in one}
        self._system = any_of(of_turns)
        shape = shape_of(template)
        start, end = shape.thinking or ("", "")
        opening, closing = re.escape(start), re.escape(end)
        # Where the prompt opens the block, a reply has only its end tag, beside a line break.
        alone = rf"(?<=\n)|(?={closing}\n)" if shape.prompt.rstrip().endswith(start) else "(?!)"
        block = rf"(\s*{opening})?(.*?)(?(1)|(?:{alone}))({closing})"
        is_inside_turn = end and not self._system.search(start + end)
        self._block = re.compile(block if is_inside_turn else "(?!)", re.DOTALL)
        own = start + end + (written_calls(template, {}) if call_shape(template) else "")
        self._prefill = any_of(one for one in self.controls if one in of_turns or one not in own)

    def messages(self, messages: list[Message], continues: bool) -> list[Message]:
        """If the reply `continues` the last one, that may open a call or a thinking block."""
        escaped = list(map(self._message, messages))
        if continues and (last := messages[-1])["role"] == "assistant":
            escaped[-1]["content"] = self.escapes.escape(last["content"], self._prefill)
        return escaped

    def _message(self, message: Message) -> Message:
        escape, role, content = self.escapes.escape, message["role"], message["content"]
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

    def options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        data = {name: options[name] for name in _DATA_OPTIONS if name in options}
        return {**options, **self.data(data)}

    def data(self, value: Any) -> Any:
        return self.escapes.escape(value, self._others)


escaper_of = remembered(Escaper)


def encode(template: ChatTemplate, texts: list[str]) -> list[list[int]]:
    """Texts without a template get the special tokens that the tokenizer adds."""
    tokenizer, is_raw = template.tokenizer, template.owner is None
    if _is_backend_alone(tokenizer) and (encoder := _encoder(template)):
        return encoder.encode(texts, is_raw)
    return [
        _encode_escaped(template, text)
        if not is_raw and escaper_of(template).escapes.occur_in(text)
        else list(tokenizer(text, add_special_tokens=is_raw)["input_ids"])
        for text in texts
    ]


def literal_ids(template: ChatTemplate, text: str, is_first: bool = False) -> list[int]:
    """Ids for `text` among which is no control token."""
    if encoder := _encoder(template):
        return encoder.literal_ids(text, is_first)
    found = template.tokenizer(text, add_special_tokens=False, split_special_tokens=True)
    return list(found["input_ids"])


def _encode_escaped(template: ChatTemplate, text: str) -> list[int]:
    if encoder := _encoder(template):
        return encoder.encode([text])[0]
    escaper, ids = escaper_of(template), []
    for index, piece in enumerate(any_of(escaper.controls).split(text)):
        if index % 2:
            ids.append(escaper.controls[piece])
        elif piece:
            ids += literal_ids(template, escaper.escapes.restore(piece))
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
    escaper = escaper_of(template)
    return PromptEncoder(template.tokenizer.backend_tokenizer, escaper.controls, escaper.escapes)


def _described(step: Any) -> str:
    try:
        return repr(step)
    except Exception:  # tokenizers raises just that, for a step written in Python
        return type(step).__name__
