"""A JSON constraint as the `response_format` of an OpenAI-style chat completion."""

from __future__ import annotations

import re
import warnings
from typing import Any

from constrained_gen.errors import ConstraintError
from constrained_gen.schema.export.bundle import Bundle
from constrained_gen.schema.export.strict import violations
from constrained_gen.schema.specs import JsonSpec

_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")


def response_format(spec: object, name: str | None = None) -> dict[str, Any]:
    """Warns of each way in which a server may promise less than the constraint does."""
    if not isinstance(spec, JsonSpec):
        raise ConstraintError(
            "A response_format holds only a JSON schema, and this constraint is of another kind. "
            "Build one with json_schema(): a regex becomes a field's pattern and a choice its "
            "enum. Tools go in the request's own `tools`."
        )
    bundle = Bundle(spec, for_server=True)
    if name is None:
        name = "_".join(_NAME.findall(bundle.schema.get("title", "")))[:64] or "response"
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ValueError(f"name must be 1 to 64 ASCII letters, digits, _ or -; got {name!r:.80}.")
    if bundle.loose:
        warnings.warn(
            "JSON Schema has no keyword for some of the limits, such as a date's bounds or a "
            "number's digits, so the response_format admits more than the constraint. Validate "
            "the server's replies.",
            stacklevel=3,
        )
    if bundle.has_quotes:
        warnings.warn(
            "A server cannot hold a quote to its source, so the response_format has plain strings "
            "for them. Check the server's replies with parse().",
            stacklevel=3,
        )
    if violation := next(violations(bundle.schema), None):
        warnings.warn(
            f"The response_format is not strict, so OpenAI will not enforce it: {violation}.",
            stacklevel=3,
        )
    described = {"name": name, "schema": bundle.schema, "strict": not violation}
    return {"type": "json_schema", "json_schema": described}
