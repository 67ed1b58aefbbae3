"""OpenAI's protocol: its errors, and the body of a request for a chat completion.

Whatever has no field here is refused by name.
"""

from __future__ import annotations

import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Annotated, Any, Literal, TypeVar

import pydantic
from jinja2 import TemplateError
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import from_json

from constrained_gen.concurrency import checkpoint
from constrained_gen.errors import ConstraintError
from constrained_gen.server import limits

BAD_INPUT = (ConstraintError, ValueError, TypeError, TemplateError, RecursionError)
"""What the library and chat templates raise for it."""
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "server_error",
}
_MOST_ERRORS = 100_000  # listing more would hold the GIL for long
_GREEDY_BELOW = 1e-5  # a logit divided by less could overflow

# Never a string, which the library would read as a path.
Schema = dict[str, Any]
StopString = Annotated[str, Field(min_length=1, max_length=limits.STOP_LENGTH)]
StopStrings = Annotated[list[StopString], Field(max_length=limits.STOP_STRINGS)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]
Detail = Literal["auto", "low", "high", "original"]
M = TypeVar("M", bound=BaseModel)


class ApiError(Exception):
    """`param` names the field of the request that is to blame."""

    def __init__(
        self, message: str, param: str | None = None, code: str | None = None, status: int = 400
    ):
        super().__init__(message, param, code, status)
        self.message, self.param, self.code, self.status = message, param, code, status

    def body(self) -> dict[str, Any]:
        return {
            "error": self.warning() | {"type": _TYPES.get(self.status, "invalid_request_error")}
        }

    def warning(self) -> dict[str, Any]:
        """For the `warnings` of a reply that is given all the same."""
        message = f"{self.param}: {self.message}" if self.param else self.message
        return {"message": message, "param": self.param, "code": self.code}


@contextmanager
def refusing(param: str) -> Iterator[None]:
    """The library's errors for bad input become a 400."""
    try:
        yield
    except BAD_INPUT as error:
        raise ApiError(str(error), param) from None


def or_text(expand: Callable[[str], Any]) -> BeforeValidator:
    """For a field that takes a string too, as a short form."""
    return BeforeValidator(lambda given: expand(given) if isinstance(given, str) else given)


def _schema_in(text: str) -> Any:
    try:
        return from_json(text, allow_inf_nan=False)
    except ValueError:
        raise ValueError("Give the schema as an object, or as the JSON text of one") from None


class Object(BaseModel):
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        """Clients write null for what they leave unset."""
        checkpoint()
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data


class Echoed(Object):
    """Clients send earlier replies back with notes of their own, such as `parsed`."""

    model_config = ConfigDict(extra="ignore")


class ImageUrl(Object):
    url: str
    detail: Detail = "auto"


class Part(Echoed):
    type: Literal["text", "refusal", "image_url"]
    text: str | None = None
    refusal: str | None = None
    image_url: ImageUrl | None = None

    @model_validator(mode="after")
    def _has_its_field(self) -> Part:
        if getattr(self, self.type) is None:
            raise ValueError(f"A part of type {self.type!r} needs the field {self.type!r}")
        return self


class CalledFunction(Echoed):
    name: str
    arguments: str | dict[str, Any] = ""


class Call(Echoed):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Echoed):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[list[Part], or_text(lambda text: [{"type": "text", "text": text}])] = []
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = Field(
        None, validation_alias=pydantic.AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: list[Call] | None = None
    function_call: CalledFunction | None = None
    tool_call_id: str | None = None
    audio: None = None


class JsonSchema(Object):
    name: str = ""
    description: str = ""
    strict: bool = True  # it is enforced either way
    schema_: Schema | None = Field(default=None, alias="schema")  # None: any object


class ResponseFormat(Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> ResponseFormat:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("The type 'json_schema' and the field json_schema go together")
        return self


class StructuredOutputs(Object):
    """As vLLM has it."""

    json_: Annotated[Schema | None, or_text(_schema_in)] = Field(None, alias="json")
    json_object: Literal[True] | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None

    @model_validator(mode="after")
    def _has_one(self) -> StructuredOutputs:
        if len(self.model_fields_set) != 1:
            raise ValueError("Give exactly one of json, json_object, regex, choice and grammar")
        return self


class Function(Object):
    name: str = Field(max_length=256)
    description: str = ""
    parameters: Schema | None = None
    strict: bool = False  # whether to refuse parameters that cannot all be enforced


class Tool(Echoed):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(Object):
    mode: Literal["auto", "required"]
    tools: list[Tool] = Field(min_length=1)


class ToolChoice(Object):
    type: Literal["none", "auto", "required", "function", "allowed_tools"]
    function: Function | None = None
    allowed_tools: AllowedTools | None = None

    @model_validator(mode="after")
    def _has_its_field(self) -> ToolChoice:
        if self.model_fields_set - {"type"} != {self.type} & {"function", "allowed_tools"}:
            raise ValueError('Name a tool as {"type": "function", "function": {"name": ...}}')
        return self

    @property
    def mode(self) -> str:
        return self.allowed_tools.mode if self.allowed_tools else self.type


_AUTO = ToolChoice(type="auto")


class StreamOptions(Object):
    include_usage: bool = False
    include_obfuscation: bool = False  # padding, which no client reads


class BaseRequest(Object):
    """What both routes take. The defaults are OpenAI's, whatever the generation config says."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    chat_template_kwargs: dict[str, Any] = {}
    structured_outputs: StructuredOutputs | None = None
    parallel_tool_calls: bool = True

    stop: Annotated[StopStrings, or_text(lambda text: [text])] = []
    seed: int = Field(default_factory=lambda: secrets.randbits(62), ge=-(2**63), lt=2**64)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**31)
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    top_logprobs: int = Field(0, ge=0, le=limits.TOP_LOGPROBS)

    # Requests share the prefix cache only if all three are the same.
    user: str = ""
    safety_identifier: str = ""
    prompt_cache_key: str = ""

    # These ask for nothing that would change the reply.
    metadata: dict[str, Any] = {}
    store: bool = False
    service_tier: str = "auto"
    prompt_cache_retention: str = "in_memory"
    prompt_cache_options: dict[str, Any] = {}


class ChatRequest(BaseRequest):
    messages: list[Message] = Field(min_length=1, max_length=limits.MESSAGES)
    response_format: ResponseFormat = ResponseFormat(type="text")
    tools: list[Tool] = []
    tool_choice: Annotated[ToolChoice, or_text(lambda text: {"type": text})] = _AUTO
    reasoning_effort: Effort | None = None
    verbosity: Verbosity = "medium"
    max_tokens: int | None = Field(None, ge=1, lt=2**31)
    max_completion_tokens: int | None = Field(None, ge=1, lt=2**31)
    n: int = Field(1, ge=1)
    logprobs: bool = False

    modalities: list[Literal["text"]] = []
    prediction: dict[str, Any] = {}  # a hint for speed

    @cached_property
    def has_images(self) -> bool:
        return any(part.type == "image_url" for one in self.messages for part in one.content)

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def has_format(self) -> bool:
        return self.response_format.type != "text" or self.structured_outputs is not None

    @property
    def cache_salt(self) -> str:
        return repr((self.user, self.safety_identifier, self.prompt_cache_key))

    def generate_kwargs(self) -> dict[str, Any]:
        """The keywords of `generate` that say how tokens are picked."""
        found: dict[str, Any] = {"num_beams": 1, "num_return_sequences": 1, "do_sample": False}
        if self.temperature >= _GREEDY_BELOW:
            found |= {"do_sample": True, "temperature": self.temperature, "top_p": self.top_p}
            found |= {"top_k": max(self.top_k, 0), "min_p": self.min_p}
        names = ("logit_bias", "presence_penalty", "frequency_penalty", "logprobs", "top_logprobs")
        found |= {name: value for name in names if (value := getattr(self, name))}
        return found | {"repetition_penalty": self.repetition_penalty}


def read_object(body: bytes) -> dict[str, Any]:
    try:
        data = from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(data, dict):
        raise ApiError("The body must be a JSON object.")
    return data


def validated(kind: type[M], data: dict[str, Any]) -> M:
    try:
        return kind.model_validate(data)
    except pydantic.ValidationError as error:
        if (count := error.error_count()) > _MOST_ERRORS:
            raise ApiError(f"The body has {count:,} invalid values. Try a part of it.") from None
        raise _named(error.errors(include_url=False, include_context=False)[0]) from None


def chat_request(data: dict[str, Any]) -> ChatRequest:
    _check_together(request := validated(ChatRequest, data))
    return request


def _named(error: Any) -> ApiError:
    path = "".join(f"[{at}]" if isinstance(at, int) else f".{at:.60}" for at in error["loc"])[1:]
    if error["type"] in ("extra_forbidden", "none_required"):
        message = "This server does not support it. Leave it out."
        return ApiError(message, path, "unsupported_parameter")
    given = error["input"]
    shown = f"; got {given!r:.60}" if isinstance(given, str | int | float) else ""
    return ApiError(f"{error['msg'].removeprefix('Value error, ')}{shown}.", path, "invalid_value")


def _check_together(request: ChatRequest) -> None:
    if sum(len(one.tool_calls or ()) for one in request.messages) > limits.MESSAGES:
        raise ApiError(f"The limit is {limits.MESSAGES:,} calls in all. Send fewer.", "messages")
    if request.max_tokens not in (None, request.token_limit):
        raise ApiError("It differs from max_completion_tokens. Give one of them.", "max_tokens")
    if request.top_logprobs and not request.logprobs:
        raise ApiError("It needs logprobs to be true.", "top_logprobs")
    if request.structured_outputs and request.response_format.type != "text":
        raise ApiError("There is a response_format too. Give one of them.", "structured_outputs")
    if request.tool_choice.type not in ("auto", "none") and not request.tools:
        raise ApiError("It asks for a call, and there are no tools.", "tool_choice")
