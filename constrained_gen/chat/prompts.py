"""From prompts, and from replies that are to be scored, to token ids. No tokenizer is changed."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from constrained_gen.chat import tokenization
from constrained_gen.chat.messages import (
    adapted,
    check_nothing_is_lost,
    instructions,
    joined,
    standardized,
    text_of,
)
from constrained_gen.chat.templates import (
    ChatTemplate,
    Message,
    message,
    shape_of,
    thinking_switches,
)
from constrained_gen.chat.tool_formats import tools_field
from constrained_gen.errors import ConstraintError
from constrained_gen.grammar import CompiledConstraint
from constrained_gen.grammar.tokens import TokenClasses
from constrained_gen.structural.compiled import after_prefill
from constrained_gen.vocabulary import Vocabulary, is_mistral_common

Prompt = str | Sequence[Mapping[str, Any]]

_DATA_OPTIONS = ("tools", "xml_tools", "python_tools", "documents")  # these hold others' text
_BATCH = 1024  # texts that the tokenizer's threads share
_PROBE = "yes"  # a sample reply, which shows whether a space comes before one
# Many tokenizers put a space before a text. After one of these, they leave it as it is.
_ANCHORS = ("", "\n", ".")


def split(prompts: Prompt | Sequence[Prompt]) -> tuple[list[Prompt], bool]:
    """The prompts as a list, and whether the caller gave a single one."""
    if _is_prompt(prompts):
        return [prompts], True  # type: ignore[list-item]
    if isinstance(prompts, Mapping | bytes) or not hasattr(prompts, "__iter__"):
        listed: list[Any] = [prompts]
    else:
        listed = list(prompts)
    for index, prompt in enumerate(listed):
        if not _is_prompt(prompt):
            raise TypeError(
                f"Prompt {index} is {type(prompt).__name__}. A prompt is text, or a list of chat "
                "messages such as {'role': 'user', 'content': '...'}."
            )
    return listed, False


def _is_prompt(value: Any) -> bool:
    if isinstance(value, str):
        return True
    return (
        isinstance(value, Sequence)
        and len(value) > 0
        and all(isinstance(message, Mapping) for message in value)
    )


class Chat(NamedTuple):
    """How one prompt goes through the chat template."""

    prompt: Prompt  # as the caller gave it
    options: dict[str, Any]  # for `apply_chat_template`
    constraint: CompiledConstraint | None = None  # whose tools the model is told of
    split_special_tokens: bool = True  # whether others' text stays text


def token_ids(
    chats: list[Chat], tokenizer: Any, vocabulary: Vocabulary | None = None
) -> list[list[int]]:
    """The chats are those of one call, so they share their template."""
    template = template_for(chats[0], tokenizer, vocabulary)
    if template.is_code:  # its text does not encode back
        encode = partial(template.owner.apply_chat_template, return_dict=True)
        given = (template_inputs(chat, template) for chat in chats)
        return [list(encode(messages, **options)["input_ids"]) for messages, options in given]
    rows: list[list[int]] = []
    for start in range(0, len(chats), _BATCH):
        texts = [render(chat, template) for chat in chats[start : start + _BATCH]]
        rows += tokenization.encode(template, texts)
    return rows


def template_for(chat: Chat, tokenizer: Any, vocabulary: Vocabulary | None = None) -> ChatTemplate:
    return ChatTemplate(tokenizer, chat.options.get("chat_template"), vocabulary)


def render(chat: Chat, template: ChatTemplate) -> str:
    """The text for `tokenization.encode`."""
    if template.owner is not None:
        messages, options = template_inputs(chat, template)
        text = template.render(messages, **options)
        check_nothing_is_lost(messages, text)
        cut, added = answer_start(chat, template, text)
        return text[: len(text) - cut] + added
    if not isinstance(chat.prompt, str):
        raise ValueError("The tokenizer has no chat template. Pass the prompt as text.")
    if chat.options:
        raise ValueError("The tokenizer has no chat template. Leave chat_template_kwargs out.")
    if chat.constraint and (calling := chat.constraint.calling):
        return f"{instructions(calling, chat.constraint.tools or [])}\n\n{chat.prompt}"
    return chat.prompt


def is_new_turn(chat: Chat) -> bool:
    continues = chat.options.get("continue_final_message")
    return bool(chat.options.get("add_generation_prompt", not continues))


def answer_start(chat: Chat, template: ChatTemplate, text: str) -> tuple[int, str]:
    """What puts a constrained answer in its place: characters to take off, and text to add.

    That is after a block of thinking that the template opens, and in the channel for answers.
    """
    constraint = chat.constraint
    if constraint is None or constraint.thinking or not is_new_turn(chat):
        return 0, ""
    shape = shape_of(template)
    cut, closing = shape.closing(text)
    return cut, closing + ("" if constraint.is_structural else shape.lead)


def template_inputs(
    chat: Chat, template: ChatTemplate, in_parts: bool = False
) -> tuple[list[Message], dict[str, Any]]:
    """The messages and keywords for `apply_chat_template`. A processor needs them `in_parts`."""
    prompt, options, constraint = chat[:3]
    messages = standardized(prompt)
    options = {"add_generation_prompt": is_new_turn(chat), **options}
    if constraint and constraint.reply.asks_to_think:
        options = {**thinking_switches(template), **options}
    calling, tools = (constraint.calling, constraint.tools) if constraint else (None, None)
    if chat.split_special_tokens and not template.is_code:
        escaper = tokenization.escaper_of(template)
        messages = escaper.messages(messages, bool(options.get("continue_final_message")))
        options |= {name: escaper.data(options[name]) for name in _DATA_OPTIONS if name in options}
        tools = tools and escaper.tools(constraint)
    messages = adapted(messages, template, calling.format if calling else None)
    if calling and tools:
        first, field = messages[0], tools_field(template)
        if field == "option":
            options = {"tools": tools, **options}
        elif field:
            system = messages.pop(0) if first["role"] == "system" else message("system", "")
            listed = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
            messages.insert(0, {field: listed, **system})
        else:
            content = joined(instructions(calling, tools), first["content"])
            messages[0] = first | {"content": content}
    return template.with_parts(messages, in_parts), options


def continued(chat: Chat, ids: list[int], vocabulary: Vocabulary) -> CompiledConstraint | None:
    """The constraint for what follows `ids`, which may end in the beginning of the reply."""
    constraint, field = chat.constraint, chat.options.get("continue_final_message")
    if constraint is None or field not in (True, "content") or isinstance(chat.prompt, str):
        return constraint
    last = standardized(chat.prompt[-1:])[0]
    if last["role"] != "assistant":
        return constraint
    text = text_of(last)
    ending = b"".join(vocabulary.tokens[token] for token in ids[-1:] if token < len(vocabulary))
    # Templates may trim the message.
    return after_prefill(constraint, text if ending[-1:].isspace() else text.rstrip())


class ReplyStart(NamedTuple):
    ids: list[int]  # all that comes before the reply
    gaps: tuple[str, ...]  # what may stand between them and the reply's text


class ReplyStarts:
    """For scoring given replies: the ids before a reply, and the ids that spell it there."""

    def __init__(self, template: ChatTemplate, ids: TokenClasses, encoder_decoder: bool):
        self._template, self._tokenizer = template, template.tokenizer
        self._ids, self._encoder_decoder = ids, encoder_decoder
        self._drops_space = bool(ids.vocabulary.openings)  # that of the first token
        self._spelt: dict[str, list[int] | None] = {}

    def openings(self, chats: list[Chat]) -> Iterator[ReplyStart]:
        template = self._template
        for start in range(0, len(chats), _BATCH):
            some = chats[start : start + _BATCH]
            if template.is_code or self._encoder_decoder:
                # mistral-common's text does not encode back, so its own ids serve.
                rows = token_ids(some, template.owner or template.tokenizer)
                yield from (ReplyStart(ids, (" " if self._drops_space else "",)) for ids in rows)
                continue
            texts = list(map(self._text_before, some))
            # The template or the tokenizer may end with a space, which belongs to the reply.
            rows = tokenization.encode(template, [text.removesuffix(" ") for text in texts])
            probed = tokenization.encode(template, [text[-256:] + _PROBE for text in texts])
            yield from map(ReplyStart, rows, map(self._gaps, some, texts, probed))

    def _text_before(self, chat: Chat) -> str:
        text = render(chat, self._template)
        cut, added = self.answer_start(chat, self._template, text)
        return text[: len(text) - cut] + added

    def _gaps(self, chat: Chat, text: str, probed: list[int]) -> tuple[str, ...]:
        if (self._template.owner is None or not is_new_turn(chat)) and not text[-1:].isspace():
            return "", " "  # "Answer:" wants a space, an opening quote or Chinese text does not
        spaced = self._bytes(probed[-8:]).rstrip(b"\xff").endswith(f" {_PROBE}".encode())
        return (" " if spaced else "",)

    def answer_start(self, chat: Chat, template: ChatTemplate, text: str) -> tuple[int, str]:
        """As the function `answer_start`, but with all that the template writes before an answer.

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
        if self._ids.counter.count(data) == math.inf:
            return None
        ids = []
        while data:
            token, data = self._ids.counter.first(data)
            ids.append(token)
        return ids
