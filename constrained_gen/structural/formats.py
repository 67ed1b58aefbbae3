"""The tool formats that have a name, as data, and the texts of a call in any format.

A learnt `CallFormat` holds exactly what its template writes. A named one is a `CallFormat` too,
but its texts also mark what may vary, such as whitespace, and where text commits to being a call.
"""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from constrained_gen.grammar.backends.whitespace import PUNCTUATION
from constrained_gen.schema.replies import (
    CALL_ID,
    INDEX,
    NAME,
    TAG,
    CallFormat,
    Calling,
    leading_tag,
)
from constrained_gen.structural.arguments import rules_of, write

FORMAT_NAMES = ("hermes", "llama3", "mistral", "mistral-v11", "json")
# After COMMIT the text is a call. EARLY_COMMIT counts only if the reply has no answer schema, which
# the same JSON might fit; and in an opening, only at the start of the reply.
COMMIT, EARLY_COMMIT = "\ue003", "\ue004"
# Finds those two, and what `_varying` and `_optional` make.
MARK = re.compile(
    "\ue005(?P<usual>.*?)\ue006(?P<pattern>.*?)\ue007|\ue008(?P<optional>.*?)\ue009"
    f"|{COMMIT}|{EARLY_COMMIT}",
    re.DOTALL,
)
# How a call begins in a named format that has no tag, with the bracket of any array around it.
_JSON_STARTS = ('{"name"', '[{"name"', '{"type"', '[{"type"')


def _varying(usual: str, pattern: str) -> str:
    """Marks text that may be any match of the regex. We write it as `usual`."""
    return f"\ue005{usual}\ue006{pattern}\ue007"


def _optional(text: str) -> str:
    """Marks text that may be left out. Unlike a regex, it can hold a tag."""
    return f"\ue008{text}\ue009"


@cache
def _named(whitespace: str = "flexible") -> dict[str, CallFormat]:
    gaps, commas, colons = PUNCTUATION[whitespace]
    gap, comma, newline = _varying("", gaps), _varying(", ", commas), _varying("\n", "\n?")
    # A commit comes right after a colon. After optional whitespace, it would cut that off.
    space, blanks = _varying(" ", colons.partition(":")[2]), _varying("", "[ \n]{0,2}")
    name = f'"name"{gap}:{EARLY_COMMIT}{space}"'
    head = f'{NAME}"{EARLY_COMMIT}{comma}"arguments"{gap}:{COMMIT}{space}'
    start, end, call_id = "{" + gap + name, gap + "}", "[a-zA-Z0-9]{9}"
    array = CallFormat(f"[{gap}{start}", head, end, comma + start, (f"{gap}]",))
    hermes = f"<tool_call>{newline}{start}"
    llama = "{" + gap + _varying("", f'("type"{colons}"function"{commas})?') + name
    llama_head = head.replace("arguments", "parameters")
    return {
        "hermes": CallFormat(
            hermes, head, f"{end}{newline}</tool_call>", newline + hermes, (_varying("", "\n?"),)
        ),
        "llama3": CallFormat(
            llama,
            llama_head,
            end,
            separator=_varying("; ", "; ?") + llama,
            variants=((f"<|python_tag|>{llama}", llama_head),),
        ),
        "mistral": replace(
            array,
            opening="[TOOL_CALLS]" + _varying("", " ?") + array.opening,
            close=_varying("", f'({commas}"id"{colons}"{call_id}")?') + end,
        ),
        "mistral-v11": CallFormat(
            "[TOOL_CALLS]",
            NAME + _optional("[CALL_ID]" + _varying("", call_id)) + "[ARGS]",
            separator="[TOOL_CALLS]",
        ),
        "json": CallFormat(start, head, end),
        # The two ways in which "json" has several calls.
        "json array": array,
        "json sequence": CallFormat(
            start, head, end, _varying("", ",?") + blanks + start, (blanks,)
        ),
    }


def _usual(text: str) -> str:
    """A format's text as we write it: without marks, and with its slots."""
    return MARK.sub(r"\g<usual>", text)


def formats_of(calling: Calling, allows_text: bool) -> list[CallFormat]:
    """Those in which calls are accepted. `allows_text`: the reply may be free text."""
    if isinstance(calling.format, CallFormat):
        return [calling.format]
    named = _named(calling.tools[0].arguments.whitespace)
    if calling.format == "json" and calling.parallel:
        # A model that has left out the array's bracket may still have more calls in mind. But
        # where no free text is allowed, callers may count on one JSON document.
        return [named["json sequence" if allows_text else "json"], named["json array"]]
    return [named[calling.format]]


def name_of(format: CallFormat) -> str | None:
    """The named format whose calls begin like those of a learnt one."""

    def beginning(one: CallFormat) -> str:
        return "".join(_usual(one.opening + one.head).replace(f"[CALL_ID]{CALL_ID}", "").split())

    if format.style or format.sorts_keys:
        return None
    return next(
        (one for one in FORMAT_NAMES if beginning(_named()[one]) == beginning(format)), None
    )


def required_texts(format: str | CallFormat) -> list[str]:
    """The texts that a call cannot do without. In a named format, only tags may be tokens."""
    if isinstance(format, CallFormat):
        return format.required_texts
    return TAG.findall("".join(_named()[format].required_texts))


def openers(format: str | CallFormat) -> list[str]:
    """The texts with which a call mostly begins, in the middle of free text."""
    if isinstance(format, CallFormat):
        text = leading_tag(format.opening) or re.split(f"[{CALL_ID}{INDEX}]", format.opening)[0]
        return [text] if text.strip() else []
    named = _named()[format]
    openings = [*(opening for opening, _ in named.variants), named.opening]
    return [leading_tag(one) or _usual(one.partition(EARLY_COMMIT)[0]) for one in openings]


def call_starts(format: str | CallFormat) -> list[str]:
    """Every text at which the words before a call may end. A model may add whitespace inside."""
    if isinstance(format, CallFormat):
        variants = (CallFormat(opening, head) for opening, head in format.variants)
        return [text for one in (format, *variants) for text in openers(one)]
    return [*openers(format), *(() if leading_tag(_named()[format].opening) else _JSON_STARTS)]


def write_calls(format: str | CallFormat, calls: Sequence[tuple[str, Any]]) -> str:
    """Each call is a tool's name and its arguments."""
    if isinstance(format, str):
        format = _named()["json array" if format == "json" and len(calls) > 1 else format]
    separator, text = format.separator or f"{format.endings[0]}\n{format.opening}", ""
    for index, (name, arguments) in enumerate(calls):
        slots = {ord(NAME): name, ord(INDEX): str(index), ord(CALL_ID): f"call{index:05}"}
        text += _usual((separator if index else format.opening) + format.head).translate(slots)
        text += _written_arguments(format, arguments) + _usual(format.close).translate(slots)
    return text + _usual(format.endings[0])


def _written_arguments(format: CallFormat, arguments: Any) -> str:
    if format.style:
        compact = json.dumps(arguments, ensure_ascii=False, separators=(",", ":")).encode()
        if text := write(rules_of(format.style, "single_line"), ("start",), compact):
            return text.decode()
    return json.dumps(arguments, ensure_ascii=False)
