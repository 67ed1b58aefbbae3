"""A chat template, as something to render with and to probe."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from os.path import commonprefix
from typing import Any, Concatenate, ParamSpec, TypeVar

from jinja2 import TemplateError

from constrained_gen.schema.replies import TAG
from constrained_gen.vocabulary import Vocabulary, is_mistral_common, per_vocabulary, text_tokenizer

P = ParamSpec("P")
T = TypeVar("T")
Message = dict[str, Any]

# Words that no template holds, and that none of its filters changes.
QUESTION, ANSWER = "qzquestion", "qzanswer"
_FACTS = 256  # that are remembered of one template
_PARAMETERS = {"type": "object", "properties": {}, "required": []}
_TOOL = {
    "type": "function",
    "function": {"name": "a", "description": "", "parameters": _PARAMETERS},
}
_UNIT = re.compile(f"{TAG.pattern}|.", re.DOTALL)


class ChatTemplate:
    """A tokenizer's or a processor's template, or the one `given` in its place. Cheap to make."""

    def __init__(self, tokenizer: Any, given: str | None = None):
        self.tokenizer = text_tokenizer(tokenizer)
        # The processor or tokenizer that has the template; None if there is none.
        self.owner: Any = next(filter(_has_template, (tokenizer, self.tokenizer)), None)
        self.is_code = is_mistral_common(self.owner)
        self._given = {} if given is None else {"chat_template": given}
        own = getattr(self.owner, "chat_template", None) or ""
        if isinstance(own, Mapping):
            given = own.get(given, given)
            own = "".join(own.values())
        self.source: str = given or own
        self.facts = _facts(Vocabulary.of(tokenizer), self.source, type(self.owner).__name__)

    def render(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> str:
        options = {**self._given, **options, "tokenize": False}
        return str(self.owner.apply_chat_template(list(messages), **options))

    def probe(self, messages: Sequence[Message], **options: Any) -> str:
        """Renders a sample chat. Empty if there is no Jinja template, or if it refuses the chat."""
        options = {"tools": [_TOOL], **options} if _needs_tools(self) else options
        return _rendered(self, self.with_parts(messages), **options)

    def after_question(self, *replies: Message, **options: Any) -> str:
        """What follows a user's words: those replies, or else the start of one."""
        chat = [message("user", QUESTION), *replies]
        text = self.probe(chat, add_generation_prompt=not replies, **options)
        return text.rpartition(QUESTION)[2]

    def with_parts(self, messages: Sequence[Message], always: bool = False) -> list[Message]:
        """Text as a list of parts, in the roles for which the template wants that."""
        roles = _roles_in_parts(self)
        return [in_parts(one) if always or one["role"] in roles else one for one in messages]


def message(role: str, content: Any, **fields: Any) -> Message:
    return {"role": role, "content": content, **fields}


def shared_start(*texts: str) -> str:
    """The longest common prefix that does not end inside a tag."""
    return "".join(commonprefix([_UNIT.findall(text) for text in texts]))  # noqa: RUF071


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


def _has_template(one: Any) -> bool:
    return bool(getattr(one, "chat_template", None)) or is_mistral_common(one)


def _rendered(template: ChatTemplate, messages: Sequence[Message], **options: Any) -> str:
    if template.owner is None or template.is_code:
        return ""
    try:
        return template.render(messages, **options)
    except (TemplateError, TypeError, ValueError, LookupError, AttributeError):
        return ""


@remembered
def _needs_tools(template: ChatTemplate) -> bool:
    chat = template.with_parts([message("user", QUESTION)])
    return not _rendered(template, chat) and bool(_rendered(template, chat, tools=[_TOOL]))


def in_parts(one: Message) -> Message:
    text = one.get("content")
    return one | {"content": [{"type": "text", "text": text}]} if isinstance(text, str) else one


@remembered
def _roles_in_parts(template: ChatTemplate) -> set[str]:
    def wants_parts(one: Message, before: list[Message], after: list[Message]) -> bool:
        text, parts = (_rendered(template, [*before, m, *after]) for m in (one, in_parts(one)))
        return one["content"] not in text and one["content"] in parts

    question, roles = message("user", QUESTION), set()
    if wants_parts(question, [], []):
        question, roles = in_parts(question), {"user", "tool"}
    roles |= {"assistant"} if wants_parts(message("assistant", ANSWER), [question], []) else set()
    return roles | ({"system"} if wants_parts(message("system", ANSWER), [], [question]) else set())
