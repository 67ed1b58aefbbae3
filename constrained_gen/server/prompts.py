"""A request's messages and template keywords, with nothing left that names a file or URL."""

from __future__ import annotations

import base64
import inspect
import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import jinja2
from PIL import Image, ImageOps
from pydantic_core import from_json

from constrained_gen.chat.messages import joined
from constrained_gen.chat.templates import ChatTemplate, remembered
from constrained_gen.concurrency import checkpoint
from constrained_gen.server import limits
from constrained_gen.server.protocol import ApiError, ChatRequest, Message

THINKING_SWITCHES = ("enable_thinking", "thinking")

_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # for some others, Pillow runs an outside program
_LOW_DETAIL = (512, 512)  # as OpenAI has it
_RESERVED = re.compile(r"messages|text|images?|videos?|audios?|\w+_token")
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")  # transformers' own
_USUAL_LEVELS = {"minimal": "low", "xhigh": "high", "max": "high"}
_VERBOSITY = {"low": "Keep your answers brief.", "high": "Give thorough, detailed answers."}
_QUOTE = re.compile(r"""["']""")
# Clients add or drop these between the schema in their prompt and the one in their request.
_UNTELLING = {"title", "$schema", "required", "additionalProperties"}


def messages_of(request: ChatRequest) -> list[dict[str, Any]]:
    images = _ImageReader()
    found = [_message(one, f"messages[{at}]", images) for at, one in enumerate(request.messages)]
    return with_system_text(found, _VERBOSITY.get(request.verbosity, ""))


def with_system_text(messages: list[dict[str, Any]], text: str) -> list[dict[str, Any]]:
    """At the end of the first system message, so that later turns share their prefix."""
    if not text:
        return messages
    first, *rest = messages
    if first["role"] not in ("system", "developer"):
        return [{"role": "system", "content": text}, *messages]
    return [first | {"content": joined(first["content"], text)}, *rest]


def format_instructions(request: ChatRequest, schema: str) -> str:
    """What the messages do not yet say of the `response_format`, whose text `schema` is."""
    must_call = request.tool_choice.mode not in ("auto", "none")
    if request.response_format.type == "text" or must_call:
        return ""
    given = (one for one in request.messages if one.role in ("system", "developer", "user"))
    text = "\n".join(part.text or "" for one in given for part in one.content)
    named, when = request.response_format.json_schema, "final " * bool(request.tools)
    lines = [named.description] if named and named.description not in text else []
    if named and named.schema_:
        if not _holds(text, named.schema_):
            lines.append(f"Write your {when}answer as JSON that fits this schema:\n{schema}")
    elif "json" not in text.lower():
        lines.append(f"Write your {when}answer as a JSON object.")
    return "\n".join(lines)


def _holds(text: str, schema: dict[str, Any]) -> bool:
    """Whether it quotes each string of the schema, in any order and layout, as JSON or Python."""
    quoted, strings = set(_QUOTE.split(text.replace("\\", ""))), set(_strings(schema))
    for is_ascii in (False, True):
        written = (
            json.dumps(one, ensure_ascii=is_ascii)[1:-1].replace("\\", "") for one in strings
        )
        if all(quoted.issuperset(_QUOTE.split(one)) for one in written):
            return True
    return False


def _strings(value: Any, are_names: bool = False) -> Iterator[str]:
    if isinstance(value, dict):
        for key, inner in value.items():
            if are_names or key not in _UNTELLING or isinstance(inner, dict):
                yield from (key, *_strings(inner, key == "properties" and not are_names))
    elif isinstance(value, list):
        yield from (one for inner in value for one in _strings(inner))
    elif isinstance(value, str) and value != "object":
        yield value


def _message(message: Message, path: str, images: _ImageReader) -> dict[str, Any]:
    parts: list[dict[str, Any]] = []
    for at, part in enumerate(message.content):
        checkpoint()
        if part.type == "image_url" and part.image_url:
            image = images.read(part.image_url.url, f"{path}.content[{at}].image_url")
            if part.image_url.detail == "low":
                image.thumbnail(_LOW_DETAIL)
            parts.append({"type": "image", "image": image})
        else:
            parts.append({"type": "text", "text": getattr(part, part.type)})
    found = message.model_dump(exclude={"content"}, exclude_none=True)
    functions = [call["function"] for call in found.get("tool_calls", ())]
    for function in filter(None, [*functions, found.get("function_call")]):
        function["arguments"] = _arguments(function["arguments"])
    return found | {"content": parts or ""}


def _arguments(given: str | dict[str, Any]) -> dict[str, Any]:
    """Templates need an object. A client sends a broken call back so that the model can mend it."""
    if isinstance(given, dict):
        return given
    with suppress(ValueError):
        if isinstance(found := from_json(given.strip() or "{}"), dict):
            return found
    return {"malformed_arguments": given}


class _ImageReader:
    """Counts pixels before it decodes them, as a small file can hold very many."""

    def __init__(self) -> None:
        self._count = self._pixels = 0

    def read(self, url: str, param: str) -> Image.Image:
        if not (header := _DATA_URL.match(url)):
            raise ApiError("Nothing is fetched. Send the image as data:image/png;base64,...", param)
        try:
            image = Image.open(io.BytesIO(base64.b64decode(url[header.end() :])), formats=_FORMATS)
            self._count, self._pixels = self._count + 1, self._pixels + image.width * image.height
            if self._count <= limits.IMAGES and self._pixels <= limits.PIXELS:
                return ImageOps.exif_transpose(image).convert("RGB")
        except Image.DecompressionBombError:
            pass
        except (OSError, ValueError, SyntaxError):
            message = f"The image cannot be read. Send one of {', '.join(_FORMATS)}, in base64."
            raise ApiError(message, param) from None
        raise ApiError(
            f"A request may have {limits.IMAGES} images, with {limits.PIXELS:,} pixels in all. "
            "Send fewer or smaller ones.",
            param,
        )


def template_kwargs(request: ChatRequest, template: ChatTemplate) -> dict[str, Any]:
    """Only the template's own variables. Other keywords would steer transformers itself."""
    given, effort = request.chat_template_kwargs, request.reasoning_effort
    own = _variables(template) if given or effort else frozenset()
    for name, value in given.items():
        # A model that cannot think does as it is told already.
        if name not in own and not (name in THINKING_SWITCHES and value is False):
            raise ApiError(
                "It is no variable of the model's chat template that a request may set. Leave it "
                "out.",
                f"chat_template_kwargs.{name:.60}",
                "unsupported_parameter",
            )
    found = {name: value for name, value in given.items() if name in own}
    if effort:
        found = {name: effort != "none" for name in THINKING_SWITCHES if name in own} | found
    if effort and effort != "none" and "reasoning_effort" in own:
        # A model knows the levels that its template names, or else low, medium and high.
        is_known = re.search(f"""['"]{effort}['"]""", template.source)
        level = effort if is_known else _USUAL_LEVELS.get(effort, effort)
        found = {"reasoning_effort": level} | found
    return found


@remembered
def _variables(template: ChatTemplate) -> frozenset[str]:
    if template.owner is None:
        return frozenset()
    environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
    tree = environment.parse(_GENERATION_TAG.sub("", template.source))
    names = {one.name for one in tree.find_all(jinja2.nodes.Name) if one.ctx == "load"}
    for owner in (template.owner, template.tokenizer):
        names -= inspect.signature(owner.apply_chat_template).parameters.keys() - {"documents"}
    return frozenset(name for name in names if not _RESERVED.fullmatch(name))
