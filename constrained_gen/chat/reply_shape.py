"""What a template writes around a model's thinking and its answer."""

from __future__ import annotations

import re
from typing import NamedTuple

from constrained_gen.chat.templates import ANSWER, ChatTemplate, message, remembered, shared_start
from constrained_gen.schema.replies import TAG, Thinking, leading_tag
from constrained_gen.vocabulary import tag_tokens

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking", "tool_plan")
THOUGHT = "qzthought"
_THINK_TAG = re.compile(r"(<|\[|\u25c1)((?:\w+:)?think(?:ing)?)(>|\]|\u25b7)", re.IGNORECASE)
_SWITCHES = ("enable_thinking", "thinking")


class ReplyShape(NamedTuple):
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
