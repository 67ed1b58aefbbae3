"""Formats that have a name, and those that a model has though its template does not show them."""

from __future__ import annotations

from dataclasses import replace

from constrained_gen.chat.templates import ChatTemplate
from constrained_gen.schema.replies import CALL_ID, NAME, ArgumentStyle, CallFormat, Frame
from constrained_gen.vocabulary import tag_tokens

_NAME, _HEAD = '{"name": "', f'{NAME}", "arguments": '


def _array(start: str, end: str) -> CallFormat:
    return CallFormat(f"{start}[{_NAME}", _HEAD, "}", f", {_NAME}", (f"]{end}",))


def _python(opening: str, separator: str, ending: str) -> CallFormat:
    others = (Frame(kind, "=", (", ", ")")) for kind in ("number", "boolean", "null"))
    nested = (Frame(kind, "=", (", ", ")")) for kind in ("array", "object"))
    frames = (Frame("string", '="', ('", ', '")')), *others, *nested)
    style = ArgumentStyle("(", "()", frames, escapes=True, nested="python", capitalized=True)
    return CallFormat(opening, NAME, "", separator, (ending,), style)


# As they are written. Their grammars take other whitespace and a few optional fields too.
NAMED = {
    "hermes": CallFormat(
        f"<tool_call>\n{_NAME}", _HEAD, "}\n</tool_call>", f"\n<tool_call>\n{_NAME}"
    ),
    "llama3": CallFormat(_NAME, f'{NAME}", "parameters": ', "}", f"; {_NAME}"),
    "mistral": _array("[TOOL_CALLS]", ""),
    "mistral-v11": CallFormat("[TOOL_CALLS]", f"{NAME}[ARGS]", "", "[TOOL_CALLS]"),
    "json": CallFormat(_NAME, _HEAD, "}"),
}
JSON_ARRAY = _array("", "")

_LFM2 = _python("<|tool_call_start|>[", ", ", "]<|tool_call_end|>")
_DEEPSEEK = "<\uff5ctool\u2581{}\uff5c>"
_DEEPSEEK_CALL = _DEEPSEEK.format("call\u2581begin") + "function" + _DEEPSEEK.format("sep")
# By a text of the template. These write no calls, or none that transformers can hand them.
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


def name_of(format: CallFormat) -> str | None:
    """That of the format whose calls begin alike."""

    def beginning(one: CallFormat) -> str:
        return "".join((one.opening + one.head).replace(f"[CALL_ID]{CALL_ID}", "").split())

    if format.style or format.sorts_keys:
        return None
    return next((name for name, one in NAMED.items() if beginning(one) == beginning(format)), None)


def with_variants(format: CallFormat) -> CallFormat:
    """Harmony lets the recipient follow the channel, and gpt-oss mostly writes it there."""
    if (format.opening, format.head.partition(" ")[0]) != (
        " to=functions.",
        f"{NAME}<|channel|>commentary",
    ):
        return format
    kinds = (" <|constrain|>json", "<|constrain|>json", " json", "")
    late = (("<|channel|>commentary to=functions.", f"{NAME}{kind}<|message|>") for kind in kinds)
    early = (
        (format.opening, f"{NAME}<|channel|>commentary{kind}<|message|>") for kind in kinds[:2]
    )
    return replace(format, variants=(*late, *early))


def by_convention(template: ChatTemplate) -> str | CallFormat | None:
    source = template.source
    if template.is_code or "[TOOL_CALLS]" in source:
        return mistral_version(template)
    if "<tool_call>" in source and not any(mark in source for mark in _NOT_HERMES):
        return "hermes"
    return next((one for marks, one in _CONVENTIONS if all(m in source for m in marks)), None)


def mistral_version(template: ChatTemplate) -> str:
    if "[TOOL_CALLS]" in template.source:
        return "mistral-v11" if "[ARGS]" in template.source else "mistral"
    return "mistral-v11" if tag_tokens(template.tokenizer, ["[ARGS]"]) else "mistral"
