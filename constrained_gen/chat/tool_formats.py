"""How a model writes tool calls.

The chat template is made to write some calls. Candidate formats are read off that text, and the
first that parses the template's calls back is taken. For a template that writes none, the format
is that which its model's makers document.
"""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from constrained_gen.chat.templates import (
    QUESTION,
    ChatTemplate,
    Message,
    message,
    remembered,
    shape_of,
    shared_start,
)
from constrained_gen.errors import ConstraintError
from constrained_gen.grammar import ToolCall
from constrained_gen.schema.replies import (
    CALL_ID,
    INDEX,
    NAME,
    TAG,
    ArgumentStyle,
    CallFormat,
    Calling,
    Frame,
    ReplySpec,
    leading_tag,
    offered_tools,
)
from constrained_gen.structural.compiled import compile_constraint
from constrained_gen.structural.formats import FORMAT_NAMES, name_of
from constrained_gen.vocabulary import Stops, Vocabulary, tag_tokens

# Words for sample calls, which no template holds.
NAMES, _KEYS, _IDS = ("qzfirst", "qzsecond"), ("qzkeya", "qzkeyb"), ("qzcallida", "qzcallidb")
VALUE = "qzvalue"
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "A tool.",
            "parameters": {
                "type": "object",
                "properties": {key: {"type": "string", "description": "A text."} for key in _KEYS},
                "required": [],
            },
        },
    }
    for name in NAMES
]
_NUMBER = 70717
_SAMPLES = [  # a type, a value, and how it may be written
    ("string", f"{VALUE}\n<{VALUE}", f"{VALUE}\n<{VALUE}"),  # it may get a CDATA section
    ("string", VALUE, VALUE),
    ("number", _NUMBER, f"{_NUMBER}"),
    ("number", _NUMBER + 0.5, rf"{_NUMBER}\.5"),
    ("boolean", True, "(?:true|True)"),
    ("null", None, "(?:null|None)"),
    ("array", [_NUMBER], rf"\[\s*{_NUMBER}\s*\]"),
    ("object", {"qz": _NUMBER}, rf"\{{[^{{}}]*{_NUMBER}\s*\}}"),
]
_STRINGS = dict.fromkeys(reversed(_KEYS), VALUE)
_STOPS = Stops((256,), (256,))
_COUNTER = re.compile(r"(?<![\w.])[012](?![\w.])")
# Arguments that a format must read back.
_HARD: dict[str, Any] = {
    "text": 'a "b" and it\'s\n  <c> & d\\e \u00e9\u65e5 }',
    "count": -12,
    "share": 2.5,
    "flag": False,
    "items": [1, True, "x y", {"inner": "it's", "other": []}],
    "map": {"key": 'a "b"', "empty": {}},
}
_TYPES = "string", "integer", "number", "boolean", "array", "object"  # of those


def tool_format(template: ChatTemplate, given: str | None) -> str | CallFormat:
    if given is not None:
        if not isinstance(given, str) or given not in FORMAT_NAMES or given == "mistral-v11":
            raise ValueError(
                f'format must be "hermes", "llama3", "mistral" or "json"; got {given!r}.'
            )
        return _mistral_version(template) if given == "mistral" else given
    if found := own_format(template):
        return found
    raise ConstraintError(
        "The chat template takes tools, but how the model calls them cannot be read from it. Pass "
        'format="hermes", "llama3", "mistral" or "json" to have the model use that one.'
    )


@remembered
def own_format(template: ChatTemplate) -> str | CallFormat | None:
    """It is "json" for a model without tools, and None if the model's format cannot be told."""
    if call_shape(template):
        return _learn(template)
    return _by_convention(template) or (None if tools_field(template) else "json")


class CallShape(NamedTuple):
    """How a template wants an assistant's turn with calls."""

    names_in_ids: bool  # whether it writes only the id, which then holds the name
    arguments_as_text: bool
    no_content: str | None

    def call(self, name: str, arguments: Any, id: str) -> dict[str, Any]:
        if self.arguments_as_text and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}

    def id(self, name: str, index: int, given: str) -> str:
        return f"functions.{name}:{index}" if self.names_in_ids else given

    def turn(self, arguments: Sequence[Any], ids: Sequence[str] = _IDS) -> Message:
        """With a call for each of `arguments`."""
        calls = [
            self.call(NAMES[at], one, self.id(NAMES[at], at, ids[at]))
            for at, one in enumerate(arguments)
        ]
        return message("assistant", self.no_content, tool_calls=calls)


@remembered
def call_shape(template: ChatTemplate) -> CallShape | None:
    """None if the template writes no calls."""
    fitting = []
    for options in itertools.product((False, True), (False, True), ("", None)):
        shape = CallShape(*options)
        text = _reply(template, shape.turn([{_KEYS[0]: VALUE}]))
        if NAMES[0] in text and VALUE in text:
            if f"{{'{_KEYS[0]}'" not in text:
                return shape
            fitting.append(shape)  # Python's spelling of a dict: it may expect JSON text
    return fitting[0] if fitting else None


@remembered
def tools_field(template: ChatTemplate) -> str | None:
    """Where it takes tools: "option", or the name of a field of the system message."""
    question = message("user", QUESTION)
    if template.is_code or NAMES[0] in template.probe([question], tools=TOOLS):
        return "option"
    for field in ("tools", "functions"):
        if NAMES[0] in template.probe([message("system", "", **{field: NAMES[0]}), question]):
            return field
    return None


def written_calls(template: ChatTemplate, *arguments: Any) -> str:
    """A reply with these calls, from after any thinking to the end of the chat."""
    shape = call_shape(template)
    assert shape is not None
    text, thinking = _reply(template, shape.turn(arguments)), shape_of(template).thinking
    before, name, rest = text.partition(NAMES[0])
    return (before.rpartition(thinking[1])[2] if thinking else before) + name + rest


def _reply(template: ChatTemplate, turn: Message) -> str:
    prompt, text = (template.after_question(*turns, tools=TOOLS) for turns in ([], [turn]))
    text = text[len(shared_start(prompt, text)) :]
    # After instructions that only the prompt has, the turn's header may come again.
    header = (TAG.findall(prompt) or [NAMES[0]])[-1]
    before, name, rest = text.partition(NAMES[0])
    return before.removeprefix(header) + name + rest


def _learn(template: ChatTemplate) -> str | CallFormat | None:
    """None unless a format is found that admits the template's calls and reads them back."""
    for format in _candidates(template):
        replies: list[list[Any]] = [[_HARD], [{}]]
        if format.separator is not None:
            replies.append([_HARD, {"count": 1}])
        for one in (name_of(format), _with_variants(format)):
            if one and all(_reads_back(template, one, *arguments) for arguments in replies):
                return one
    return None


def _candidates(template: ChatTemplate) -> Iterator[CallFormat]:
    calls = _Calls(template)
    one, two = calls.text(_STRINGS), calls.text(_STRINGS, _STRINGS)
    is_json = bool(_objects(one))
    spans, pairs = map(_objects if is_json else _argument_lists, (one, two))
    if not spans or NAME not in one[: spans[0][0]]:
        return
    start, end = spans[0]
    opening, name, head = one[:start].partition(NAME)
    head, rest = name + head, one[end:]
    close, separator, endings = _without_turn_end(template, rest), None, [rest]
    if len(pairs) == 2 and (between := two[pairs[0][1] : pairs[1][0]]).endswith(head):
        between = between.removesuffix(head)
        endings.append(two[pairs[1][1] :])
        close = shared_start(close, between)
        separator = between[len(close.rstrip()) :]
    close = close.rstrip()
    format = CallFormat(
        opening.lstrip() if leading_tag(opening.lstrip()) else opening,
        head,
        close if is_json else "",
        separator,
        _endings(template, [text[len(close) :] for text in endings]),
        sorts_keys=one.find(_KEYS[0]) < one.find(_KEYS[1]),
    )
    styles: list[ArgumentStyle | None]
    styles = [None] if is_json else [*_styles(calls, start, rest[len(close) :])]
    yield from (replace(format, style=style) for style in styles)
    if separator is not None:
        yield from (replace(format, style=style, separator=None) for style in styles)


class _Calls:
    """A template's calls, with slots for what differs from one to the next."""

    def __init__(self, template: ChatTemplate):
        self._template = template
        one, two = (_COUNTER.findall(written_calls(template, *[{}] * count)) for count in (1, 2))
        self._counts = len({*two}) > len({*one})

    def text(self, *arguments: Any) -> str:
        text = written_calls(self._template, *arguments)
        text = re.sub("|".join(_IDS), CALL_ID, re.sub("|".join(NAMES), NAME, text))
        return _COUNTER.sub(INDEX, text) if self._counts else text


def _objects(text: str) -> list[tuple[int, int]]:
    """Where the arguments stand as JSON."""
    found = re.finditer(r"\{[^{}]*\}", text)
    return [one.span() for one in found if _loads(one[0]) == _STRINGS]


def _argument_lists(text: str) -> list[tuple[int, int]]:
    """Where they stand in another style: from a call's last slot to the end of its last value."""
    slots = NAME + CALL_ID + INDEX
    found = re.finditer(rf"(?<=[{slots}])[^{slots}]*?{VALUE}[^{NAME}]*?{VALUE}", text)
    return [one.span() for one in found]


def _loads(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return None


def _without_turn_end(template: ChatTemplate, text: str) -> str:
    """Cuts off the tag that ends a turn with calls, and any start of the next turn."""
    turn_end = shape_of(template).turn_end.strip()
    last = max(text.rfind(name) for name in (NAME, *NAMES))
    cuts = [text.find(tag, max(last, 0)) for tag in _turn_tags(template)]
    cuts += [text.rindex(turn_end)] if turn_end and text.rstrip().endswith(turn_end) else []
    if (cut := min((at for at in cuts if at >= 0), default=None)) is not None:
        return text[:cut]
    tag = (TAG.findall(text) or [""])[-1]
    is_own = "eos" in tag or (turn_end and not re.search("/|end", tag, re.IGNORECASE))
    return text[: text.rindex(tag)] if tag and is_own and text.rstrip().endswith(tag) else text


@remembered
def _turn_tags(template: ChatTemplate) -> set[str]:
    """The tags that end or begin a turn, and are no part of a call."""
    shape, call = shape_of(template), written_calls(template, _STRINGS).rpartition(VALUE)[0]
    tags = {*TAG.findall(shape.turn_end + shape.prompt), template.tokenizer.eos_token}
    return {tag for tag in tags if tag and tag not in call}


def _endings(template: ChatTemplate, texts: list[str]) -> tuple[str, ...]:
    """What may follow the last call. A model writes the turn's first end tag unless that is EOS."""
    endings = []
    for text in texts:
        bare = _without_turn_end(template, text)
        endings += [bare.rstrip(), bare, bare + leading_tag(text[len(bare) :])]
    return tuple(dict.fromkeys(endings))


def _styles(calls: _Calls, start: int, tail: str) -> Iterator[ArgumentStyle]:
    """Candidate styles. The arguments begin at `start` of a call's text, and `tail` follows."""
    frames: dict[Frame, str] = {}  # with the value as it is written
    first = ""
    for kind, value, pattern in _SAMPLES:
        text = calls.text(dict.fromkeys(_KEYS, value))[start:].removesuffix(tail)
        whole = rf"(.*?){_KEYS[0]}(.*?)({pattern})((?:(?!{pattern}).)*?){_KEYS[1]}\2\3(.*)"
        if found := re.fullmatch(whole, text, re.DOTALL):
            first = first or found[1]
            frames[Frame(kind, found[2], (found[4], found[5]))] = found[3]
    by_kind = {frame.kind: frame for frame in frames}
    empty = calls.text({})[start:].removesuffix(tail)
    if not (first and empty and {"string", "number"} <= by_kind.keys()):
        return
    if not all(text for frame in frames for text in (frame.before, *frame.after)):
        return
    # Some templates leave out an argument that is None.
    listed = (*frames, *([] if "null" in by_kind else [replace(by_kind["number"], kind="null")]))
    string, capitalized = by_kind["string"], "True" in frames.values()
    mark = leading_tag(string.after[1])
    marks = [mark] if mark and string.before.endswith(mark) else []
    is_quoted = string.before[-1] in "'\"" and string.after[1][0] == string.before[-1]
    for escapes in (True, False) if is_quoted else (False,):
        for nested in (*marks, "json", "python"):
            yield ArgumentStyle(first, empty, listed, escapes, nested, capitalized)


def _reads_back(template: ChatTemplate, format: str | CallFormat, *arguments: Any) -> bool:
    schema = {"properties": {key: {"type": kind} for key, kind in zip(_HARD, _TYPES, strict=True)}}
    probes = [{"name": name, "parameters": schema} for name in NAMES]
    tools = offered_tools(probes, format, key_order="declared")
    spec = ReplySpec(None, Calling(tools, format, True, True, tools), None, ())
    text = _without_turn_end(template, written_calls(template, *arguments))
    try:
        constraint = compile_constraint(spec, _bytes(template), "llguidance", _STOPS, None)
        found = constraint.outputs.parse_text(text.strip() if leading_tag(text.strip()) else text)
    except ConstraintError:
        return False
    return bool(found == list(map(ToolCall, NAMES, arguments)))


@remembered
def _bytes(template: ChatTemplate) -> Vocabulary:
    """For checks of text, which need none of a real vocabulary's tables."""
    return Vocabulary([*(bytes([byte]) for byte in range(256)), b""])


_NAME, _HEAD = '{"name": "', f'{NAME}", "arguments": '


def _array(start: str, end: str) -> CallFormat:
    return CallFormat(f"{start}[{_NAME}", _HEAD, "}", f", {_NAME}", (f"]{end}",))


def _python(opening: str, separator: str, ending: str) -> CallFormat:
    kinds = "number", "boolean", "null", "array", "object"
    frames = Frame("string", '="', ('", ', '")')), *(Frame(one, "=", (", ", ")")) for one in kinds)
    style = ArgumentStyle("(", "()", frames, escapes=True, nested="python", capitalized=True)
    return CallFormat(opening, NAME, "", separator, (ending,), style)


_LFM2 = _python("<|tool_call_start|>[", ", ", "]<|tool_call_end|>")
_DEEPSEEK = "<\uff5ctool\u2581{}\uff5c>"
_DEEPSEEK_CALL = _DEEPSEEK.format("call\u2581begin") + "function" + _DEEPSEEK.format("sep")
# By texts that identify a template. These write no calls, or none that transformers can hand them.
_CONVENTIONS: list[tuple[tuple[str, ...], str | CallFormat]] = [
    (("<|tool|>",), _array("<|tool_call|>", "<|/tool_call|>")),  # Phi-4-mini
    (("<|tool_call|>", "JSON list"), _array("<|tool_call|>", "")),  # Granite 3
    (("List of tools: ", "keep_past_thinking"), _LFM2),
    (("<|tool_list_start|>",), _LFM2),
    (("<function_calls>", "<functions>"), _python("<function_calls>", "\n", "</function_calls>")),
    (
        (_DEEPSEEK.format("calls\u2581begin"), "```json"),
        CallFormat(
            _DEEPSEEK.format("calls\u2581begin") + _DEEPSEEK_CALL,
            f"{NAME}\n```json\n",
            "\n```" + _DEEPSEEK.format("call\u2581end"),
            "\n" + _DEEPSEEK_CALL,
            (_DEEPSEEK.format("calls\u2581end"),),
        ),
    ),
    (("<|start_header_id|>", '"parameters": '), "llama3"),
]
# Families that put XML or tags of their own between `<tool_call>` and `</tool_call>`.
_NOT_HERMES = ("<function=", "<arg_key>")


def _with_variants(format: CallFormat) -> CallFormat:
    """Harmony lets the recipient follow the channel, and gpt-oss mostly writes it there."""
    has_channel = format.head.partition(" ")[0] == f"{NAME}<|channel|>commentary"
    if not (has_channel and format.opening == " to=functions."):
        return format
    kinds = (" <|constrain|>json", "<|constrain|>json", " json", "")
    late = (("<|channel|>commentary to=functions.", f"{NAME}{kind}<|message|>") for kind in kinds)
    early = ((format.opening, f"{NAME}<|channel|>commentary{one}<|message|>") for one in kinds[:2])
    return replace(format, variants=(*late, *early))


def _by_convention(template: ChatTemplate) -> str | CallFormat | None:
    source = template.source
    if template.is_code or "[TOOL_CALLS]" in source:
        return _mistral_version(template)
    if "<tool_call>" in source and not any(mark in source for mark in _NOT_HERMES):
        return "hermes"
    return next((one for marks, one in _CONVENTIONS if all(m in source for m in marks)), None)


def _mistral_version(template: ChatTemplate) -> str:
    if "[TOOL_CALLS]" in template.source:
        return "mistral-v11" if "[ARGS]" in template.source else "mistral"
    return "mistral-v11" if tag_tokens(template.tokenizer, ["[ARGS]"]) else "mistral"
