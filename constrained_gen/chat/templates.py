"""What a chat template tells of a model: where a reply begins, and how it calls tools."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

from jinja2 import TemplateError

from constrained_gen.errors import ConstraintError
from constrained_gen.grammar.structural.formats import TAGS
from constrained_gen.grammar.structural.spec import Calling, Thinking
from constrained_gen.vocabulary import (
    Vocabulary,
    is_mistral_common,
    per_vocabulary,
    tag_tokens,
    text_tokenizer,
)

_PROBE = "qzprobe"
_ROLES = ("system", "user", "assistant", "user")
_TOOL = {
    "type": "function",
    "function": {
        "name": _PROBE,
        "description": "A tool.",
        "parameters": {"type": "object", "properties": {}, "required": []},
    },
}
_EXAMPLES = {
    "hermes": '<tool_call>\n{"name": NAME, "arguments": ARGUMENTS}\n</tool_call>',
    "llama3": '{"name": NAME, "parameters": ARGUMENTS}',
    "mistral": '[TOOL_CALLS][{"name": NAME, "arguments": ARGUMENTS}]',
    "mistral-v11": "[TOOL_CALLS]NAME[ARGS]ARGUMENTS",
    "json": '{"name": NAME, "arguments": ARGUMENTS}',
}
# Families that put XML or tags of their own between `<tool_call>` and `</tool_call>`.
_NOT_HERMES = ("<function=", "<arg_key>")


P = ParamSpec("P")
T = TypeVar("T")
_FACTS = 256  # that are remembered of one template


class ChatTemplate:
    """A tokenizer's or a processor's template, or the one `given` in its place. Cheap to make."""

    def __init__(self, tokenizer: Any, given: str | None = None):
        self.tokenizer, self.owner = text_tokenizer(tokenizer), owner(tokenizer)
        self._given = {} if given is None else {"chat_template": given}
        own = getattr(self.owner, "chat_template", None) or ""
        if isinstance(own, Mapping):
            own = own.get(given) or "".join(own.values())
            given = None if given in self.owner.chat_template else given
        self.source: str = given or own
        self.is_code = is_mistral_common(self.owner)
        self.facts = _facts(Vocabulary.of(tokenizer), self.source, type(self.owner).__name__)

    def render(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> str:
        options = {**self._given, **options, "tokenize": False}
        return str(self.owner.apply_chat_template(list(messages), **options))

    def probe(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> str:
        """Empty without a template in text, or if that refuses the chat."""
        if self.owner is None or self.is_code:
            return ""
        try:
            return self.render(messages, **options)
        except (TemplateError, TypeError, ValueError, LookupError, AttributeError):
            return ""

    def plain_chat(self) -> str:
        """A few turns without tools, which show the tokens that begin and end one."""
        turns = [turn(self.owner or self.tokenizer, role, "a") for role in _ROLES]
        return "".join(self.probe(turns[start:], add_generation_prompt=True) for start in (0, 1))


def remembered(
    learn: Callable[Concatenate[ChatTemplate, P], T],
) -> Callable[Concatenate[ChatTemplate, P], T]:
    """Keeps what a function learns of a template. That must not refer to the tokenizer."""

    def recall(template: ChatTemplate, /, *args: P.args, **kwargs: P.kwargs) -> T:
        facts, key = template.facts, (learn, *args, *kwargs.items())
        try:
            found: T = facts[key]
        except KeyError:
            found = learn(template, *args, **kwargs)
            if len(facts) < _FACTS:
                found = facts.setdefault(key, found)
        return found

    return recall


@per_vocabulary(8)
def _facts(vocabulary: Vocabulary, source: str, owner: str) -> dict[Any, Any]:
    return {}


def owner(tokenizer: Any) -> Any:
    """The processor or tokenizer that has the chat template; None if there is none."""
    candidates = (tokenizer, text_tokenizer(tokenizer))
    return next((one for one in candidates if _has_template(one)), None)


def _has_template(one: Any) -> bool:
    return bool(getattr(one, "chat_template", None)) or is_mistral_common(one)


def turn(tokenizer: Any, role: str, text: str) -> dict[str, Any]:
    in_parts = owner(tokenizer) is not text_tokenizer(tokenizer)
    return {"role": role, "content": [{"type": "text", "text": text}] if in_parts else text}


def turn_marker(tokenizer: Any, thinking: Thinking) -> str:
    """What stands between the user's words and the reply, up to any tag of thinking."""
    marker = _render(tokenizer, _PROBE).rpartition(_PROBE)[2]
    for tag in (thinking.start.strip(), thinking.end.strip()):
        marker = marker.partition(tag)[0] if tag else marker
    return marker.strip()


def lists_tools(tokenizer: Any) -> bool:
    return is_mistral_common(owner(tokenizer)) or _PROBE in _render(
        tokenizer, "Hello", tools=[_TOOL]
    )


def tool_format(tokenizer: Any, given: str | None) -> str:
    """A key of `TAGS`."""
    if given is not None and (given not in TAGS or given == "mistral-v11"):
        raise ValueError(f'format must be "hermes", "llama3", "mistral" or "json"; got {given!r}.')
    template = getattr(owner(tokenizer), "chat_template", None) or ""
    text = "".join(template.values()) if isinstance(template, Mapping) else template
    if given not in (None, "mistral"):
        return str(given)
    if given or "[TOOL_CALLS]" in text or is_mistral_common(owner(tokenizer)):
        newer = "[ARGS]" in text if "[TOOL_CALLS]" in text else tag_tokens(tokenizer, ["[ARGS]"])
        return "mistral-v11" if newer else "mistral"
    if "<tool_call>" in text and not any(mark in text for mark in _NOT_HERMES):
        return "hermes"
    if "<|start_header_id|>" in text and '"parameters": ' in text:
        return "llama3"
    if not lists_tools(tokenizer):
        return "json"
    raise ConstraintError(
        "The chat template writes tool calls in none of the known formats. Pass format="
        '"hermes", "llama3", "mistral" or "json" to have the model use that one all the same.'
    )


def instructions(calling: Calling, tools: Sequence[Mapping[str, Any]]) -> str:
    """Words for a model whose template takes no tools."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    when = "Reply with a call" if calling.required else "To use one, reply with a call"
    several = calling.parallel and calling.format == "json"
    return (
        f"You have these tools:\n{listed}\n\n{when} of this form, where ARGUMENTS is a JSON "
        f"object:\n{_EXAMPLES[calling.format]}"
        + ("\nFor several calls, reply with a JSON array of them." if several else "")
    )


def _render(tokenizer: Any, text: str, **options: Any) -> str:
    """A chat of one message; empty without a template in text, or if that refuses such a chat."""
    if (found := owner(tokenizer)) is None or is_mistral_common(found):
        return ""
    messages = [turn(tokenizer, "user", text)]
    try:
        return str(
            found.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, **options
            )
        )
    except (TemplateError, TypeError, ValueError):
        return ""
