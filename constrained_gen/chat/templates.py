"""A chat template, and what rendering sample chats shows of how it writes a reply."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from os.path import commonprefix
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from jinja2 import TemplateError

from constrained_gen.schema.replies import TAG, Thinking, leading_tag
from constrained_gen.vocabulary import (
    Vocabulary,
    is_mistral_common,
    per_vocabulary,
    tag_tokens,
    text_tokenizer,
)

P = ParamSpec("P")
T = TypeVar("T")
Message = dict[str, Any]

# Words that no template holds, and that none of its filters changes.
QUESTION, ANSWER, THOUGHT = "qzquestion", "qzanswer", "qzthought"
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking", "tool_plan")
_FACTS = 256  # that are remembered of one template
_PARAMETERS = {"type": "object", "properties": {}, "required": []}
_TOOL = {
    "type": "function",
    "function": {"name": "a", "description": "", "parameters": _PARAMETERS},
}
_UNIT = re.compile(f"{TAG.pattern}|.", re.DOTALL)
_THINK_TAG = re.compile(r"(<|\[|\u25c1)((?:\w+:)?think(?:ing)?)(>|\]|\u25b7)", re.IGNORECASE)
_SWITCHES = ("enable_thinking", "thinking")


class ChatTemplate:
    """A tokenizer's or a processor's template, or the one `given` in its place. Cheap to make."""

    def __init__(
        self, tokenizer: Any, given: str | None = None, vocabulary: Vocabulary | None = None
    ):
        """The tokenizer's `vocabulary`, if it is at hand, spares reading its added tokens again."""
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
        vocabulary = vocabulary or Vocabulary.of(tokenizer)
        self.facts = _facts(vocabulary, self.source, type(self.owner).__name__)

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


def in_parts(one: Message) -> Message:
    text = one.get("content")
    return one | {"content": [{"type": "text", "text": text}]} if isinstance(text, str) else one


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


class ReplyShape(NamedTuple):
    """What a template writes around a reply."""

    prompt: str  # from the user's words to the reply
    thinking: tuple[str, str] | None  # the tags of its start and end
    lead: str  # before an answer, beside any thinking: a channel or a recipient
    turn_end: str  # after an answer
    before_answer: str  # all that it writes between the user's words and an answer

    @property
    def trail(self) -> str:
        """A tag that ends the answer, and is followed by the one that ends the turn."""
        tags = TAG.findall(self.turn_end)
        return tags[0] if len(tags) > 1 and self.turn_end.startswith(tags[0]) else ""

    def turn_marker(self, thinking: Thinking) -> str:
        """What stands between the user's words and the reply, up to any tag of thinking."""
        marker = self.prompt
        for tag in (thinking.start.strip(), thinking.end.strip()):
            marker = (marker.partition(tag)[0] if tag else "") or marker
        return marker.strip()

    def closing(self, prompt: str) -> tuple[int, str]:
        """To close a block that `prompt` ends in: the characters to take off, and text to add."""
        start, end = self.thinking or ("<think>", "</think>")
        if not prompt.rstrip().endswith(start.strip()) or prompt.rstrip().endswith(end):
            return 0, ""
        own = self.before_answer.removeprefix(self.prompt).removesuffix(self.lead)
        if (
            self.before_answer.startswith(self.prompt)
            and prompt.endswith(self.prompt)
            and end in own
        ):
            return 0, own
        return len(prompt) - len(prompt.rstrip()), f"\n\n{end}\n\n" if TAG.fullmatch(end) else end


@remembered
def shape_of(template: ChatTemplate) -> ReplyShape:
    prompt = template.after_question()
    before, _, turn_end = template.after_question(message("assistant", ANSWER)).partition(ANSWER)
    reply = message("assistant", ANSWER, **dict.fromkeys(REASONING_FIELDS, THOUGHT))
    text = template.after_question(reply, **thinking_switches(template))
    opened, thought, between = text.partition(ANSWER)[0].partition(THOUGHT)
    if not thought:
        tags = _tags_before_calls(template) or _tags_by_name(template, prompt)
        lead = before[len(prompt) :] if before.startswith(prompt) else ""
        lead = lead.rpartition(tags[1])[2] if tags else lead
        return ReplyShape(prompt, tags, lead if TAG.search(lead) else "", turn_end, before)
    header = shared_start(prompt, before or prompt, opened)
    lead = before[len(header) :]
    if not (lead.strip() and between.endswith(lead) and between.strip() != lead.strip()):
        lead = ""
    start = opened[len(header) :]
    if not start.strip():  # every reply has the tag, so it is part of the header
        start = opened[max((one.start() for one in TAG.finditer(opened)), default=0) :]
        words = prompt.removeprefix(opened)
        start = words if words.strip() and not TAG.search(words) else start
    end = between.removesuffix(lead).strip()
    # A reply that goes to a recipient begins with a space.
    start = start.strip() if TAG.match(start.strip()) else start.strip("\n")
    return ReplyShape(prompt, (start, end) if start and end else None, lead, turn_end, before)


def thinking_of(template: ChatTemplate) -> Thinking:
    """With the model's own tags."""
    tags = shape_of(template).thinking
    if tags is None:
        raise ValueError(
            "thinking=True reads the tags from the chat template, and this one has none. Pass "
            "Thinking(start, end) with the tags that the model uses."
        )
    return Thinking(*tags)


@remembered
def thinking_switches(template: ChatTemplate) -> dict[str, bool]:
    """The keywords with which the template lets the model think."""

    def rendered(name: str, is_on: bool) -> str:
        return template.probe([message("user", "a")], add_generation_prompt=True, **{name: is_on})

    return {name: True for name in _SWITCHES if rendered(name, True) != rendered(name, False)}


def _tags_before_calls(template: ChatTemplate) -> tuple[str, str] | None:
    """Some templates keep only the thinking that led to a call."""
    call = {"id": "qzcallida", "type": "function", "function": {"name": ANSWER, "arguments": {}}}
    reply = message("assistant", "", tool_calls=[call], **dict.fromkeys(REASONING_FIELDS, THOUGHT))
    opened, _, rest = template.after_question(reply).partition(THOUGHT)
    starts, end = [one.start() for one in TAG.finditer(opened)], leading_tag(rest.lstrip())
    start = opened[starts[-1] :].strip() if starts else ""
    is_block = start and end and start not in template.after_question(message("assistant", ANSWER))
    return (start, end) if is_block else None


def _tags_by_name(template: ChatTemplate, prompt: str) -> tuple[str, str] | None:
    """For templates that leave earlier thinking out."""
    switched = template.after_question(**thinking_switches(template))
    own = " ".join(name for name, _ in tag_tokens(template.tokenizer, ["<think> [THINK]"]))
    named = template.source.replace("</", "<").replace("[/", "[")
    found = _THINK_TAG.search(" ".join([prompt, switched, named, own]))
    return (found[0], f"{found[1]}/{found[2]}{found[3]}") if found else None
