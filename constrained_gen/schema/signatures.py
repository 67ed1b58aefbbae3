"""A function's parameters as a pydantic model, and back."""

from __future__ import annotations

import inspect
import re
import textwrap
import typing
from collections.abc import Callable, Collection
from types import SimpleNamespace
from typing import Any

import pydantic
from pydantic.fields import FieldInfo

from constrained_gen.errors import UnsupportedSchema, first_line

_ARGUMENTS = re.compile(
    r"^( *)(?:Args|Arguments|Parameters|Attributes): *\n((?:\1 +\S.*\n?| *\n)+)", re.MULTILINE
)
_ENTRY = re.compile(r"(\w+) *(?:\([^:]*\))? *:(.*)", re.DOTALL)


def model_of(function: Callable[..., Any]) -> type[pydantic.BaseModel]:
    name, fields = function.__name__, {}
    try:
        parameters = inspect.signature(function).parameters.values()
        # The return type plays no part, and may name what only a type checker imports.
        typed = {one.name: one.annotation for one in parameters if one.annotation is not one.empty}
        namespace = getattr(inspect.unwrap(function), "__globals__", {})
        holder = SimpleNamespace(__annotations__=typed)
        hints = typing.get_type_hints(holder, namespace, include_extras=True)
    except (NameError, TypeError, ValueError) as error:
        raise TypeError(
            f"Tool {name!r}: its types cannot be read ({error}). Define them at the top level of "
            "the function's module."
        ) from None
    for index, one in enumerate(parameters):
        if one.kind not in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY):
            raise TypeError(f"Tool {name!r}: {one} cannot be passed by name. Use named parameters.")
        if one.name not in hints:
            raise TypeError(f"Tool {name!r}: the parameter {one.name} has no type. Annotate it.")
        default = ... if one.default is one.empty else one.default
        fields[f"field_{index}"] = hints[one.name], default
    # Fields go by alias, since pydantic reserves names that a parameter may have.
    aliases = {key: one.name for key, one in zip(fields, parameters, strict=True)}
    config = pydantic.ConfigDict(alias_generator=lambda key: aliases.get(key, key))
    try:
        return pydantic.create_model(name, __config__=config, **fields)  # type: ignore[call-overload,no-any-return]
    except pydantic.PydanticUserError as error:
        cause = first_line(error)
        raise UnsupportedSchema(f"A parameter's type has no JSON schema: {cause}") from error


def keywords_for(function: Callable[..., Any], found: pydantic.BaseModel) -> dict[str, Any]:
    """Those that were given, and those whose default is a `Field`, which only pydantic can read."""
    parameters = inspect.signature(function).parameters.values()
    return {
        one.name: getattr(found, key)
        for key, one in zip(type(found).model_fields, parameters, strict=True)
        if key in found.model_fields_set or isinstance(one.default, FieldInfo)
    }


def read_docstring(docstring: str, names: Collection[str]) -> tuple[str, dict[str, str]]:
    """It without the section that describes `names`, and their descriptions. Google's style."""
    if re.match(r"Args: *\n\S", docstring):  # `cleandoc` has taken the indentation of such a one
        docstring = docstring.replace("\n", "\n  ")
    found = _ARGUMENTS.search(docstring)
    if found is None:
        return docstring, {}
    entries = map(_ENTRY.fullmatch, re.split(r"\n(?=\S)", textwrap.dedent(found[2]).strip()))
    described = {one[1]: " ".join(one[2].split()) for one in entries if one and one[1] in names}
    rest = (docstring[: found.start()].strip(), docstring[found.end() :].strip("\n"))
    return ("\n\n".join(filter(None, rest)) if described else docstring), described
