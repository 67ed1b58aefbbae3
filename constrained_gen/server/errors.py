"""Errors in OpenAI's shape."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from jinja2 import TemplateError

from constrained_gen.errors import ConstraintError

BAD_INPUT = (ConstraintError, ValueError, TypeError, TemplateError, RecursionError)
"""What the library and chat templates raise for it."""
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "server_error",
}


class ApiError(Exception):
    """`param` names the field of the request that is to blame."""

    def __init__(
        self, message: str, param: str | None = None, code: str | None = None, status: int = 400
    ):
        super().__init__(message, param, code, status)
        self.message, self.param, self.code, self.status = message, param, code, status

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        message = f"{self.param}: {self.message}" if self.param else self.message
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}


def overloaded(what: str) -> ApiError:
    return ApiError(f"The server has {what} already. Try again later.", None, "queue_full", 429)


@contextmanager
def refusing(param: str) -> Iterator[None]:
    """The library's errors for bad input become a 400."""
    try:
        yield
    except BAD_INPUT as error:
        raise ApiError(str(error), param) from None
