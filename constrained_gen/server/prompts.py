"""A request's messages and template keywords, with nothing left that names a file or URL."""

from __future__ import annotations

import base64
import inspect
import io
import re
from typing import Any

import jinja2
from PIL import Image, ImageOps

from constrained_gen.chat.templates import ChatTemplate, remembered
from constrained_gen.server import limits
from constrained_gen.server.protocol import ApiError, ChatRequest, Message

THINKING_SWITCHES = ("enable_thinking", "thinking")

_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # for some others, Pillow runs an outside program
_LOW_DETAIL = (512, 512)  # as OpenAI has it
_RESERVED = re.compile(r"messages|text|images?|videos?|audios?|\w+_token")
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")  # transformers' own


def has_images(request: ChatRequest) -> bool:
    return any(part.type == "image_url" for one in request.messages for part in one.content)


def messages_of(request: ChatRequest) -> list[dict[str, Any]]:
    images = _ImageReader()
    return [_message(one, f"messages[{at}]", images) for at, one in enumerate(request.messages)]


def _message(message: Message, path: str, images: _ImageReader) -> dict[str, Any]:
    parts: list[dict[str, Any]] = []
    for at, part in enumerate(message.content):
        if part.type == "image_url" and part.image_url:
            image = images.read(part.image_url.url, f"{path}.content[{at}].image_url")
            if part.image_url.detail == "low":
                image.thumbnail(_LOW_DETAIL)
            parts.append({"type": "image", "image": image})
        else:
            parts.append({"type": "text", "text": getattr(part, part.type)})
    return message.model_dump(exclude={"content"}, exclude_none=True) | {"content": parts or ""}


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
        found = {"reasoning_effort": effort} | found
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
