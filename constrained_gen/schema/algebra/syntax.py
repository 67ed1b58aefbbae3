"""Which keywords there are, and what their values must look like."""

from __future__ import annotations

import difflib
from collections.abc import Callable
from typing import Any

from constrained_gen.schema.algebra.document import METADATA, Document, Subschema

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")


def _number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _types(value: Any) -> bool:
    return all(name in TYPES for name in (value if isinstance(value, list) else [value]))


def _dependencies(value: Any) -> bool:
    return isinstance(value, dict) and all(
        isinstance(entry, dict | bool) or _names(entry) for entry in value.values()
    )


_FORMS: tuple[tuple[str, str, Callable[[Any], bool]], ...] = (
    ("type", f"one or more of {', '.join(TYPES)}", _types),
    ("const", "", lambda value: True),
    ("enum allOf anyOf oneOf prefixItems", "a list", lambda value: isinstance(value, list)),
    ("minimum maximum", "a number", _number),
    ("exclusiveMinimum exclusiveMaximum", "a number", lambda value: isinstance(value, int | float)),
    ("multipleOf", "a number above 0", lambda value: _number(value) and value > 0),
    (
        "minLength maxLength minItems maxItems minContains maxContains minProperties maxProperties",
        "a whole number from 0 up",
        lambda value: _number(value) and value >= 0 and value == int(value),
    ),
    (
        "x-spelling pattern format $ref $dynamicRef $recursiveRef",
        "a string",
        lambda v: isinstance(v, str),
    ),
    ("uniqueItems", "true or false", lambda value: isinstance(value, bool)),
    ("required", "a list of property names, on the object that has them", _names),
    ("properties patternProperties x-string", "an object", lambda value: isinstance(value, dict)),
    (
        "dependencies dependentRequired dependentSchemas",
        "an object of schemas or lists of names",
        _dependencies,
    ),
    ("items", "a schema", lambda value: isinstance(value, dict | bool | list)),
    (
        "not if then else contains additionalItems unevaluatedItems additionalProperties "
        "unevaluatedProperties propertyNames x-number",
        "a schema",
        lambda value: isinstance(value, dict | bool),
    ),
)
KEYWORDS = {name: (form, fits) for names, form, fits in _FORMS for name in names.split()}

# Draft 3 and common extensions meant these as constraints, so skipping them would mislead.
_REFUSED = {
    "divisibleBy": "use multipleOf",
    "disallow": "use not",
    "formatMinimum": "use pattern",
    "formatMaximum": "use pattern",
    "formatExclusiveMinimum": "use pattern",
    "formatExclusiveMaximum": "use pattern",
}


def keywords(document: Document, subschema: Subschema) -> dict[str, Any]:
    """The subschema's keywords that constrain values, checked for form."""
    contents = subschema.contents
    # Before draft 2019, `$ref` replaces the whole subschema.
    replaced = "$ref" in contents and document.ref_replaces
    found: dict[str, Any] = {}
    for name, value in contents.items():
        if name in METADATA:
            continue
        if replaced and name != "$ref":
            document.note(
                "annotation", subschema, name, f"draft {document.draft} skips it beside $ref"
            )
            if name == "x-quote" and value:
                document.refuse_quote(subschema, "this draft skips it beside $ref; use allOf")
        elif name == "x-quote":
            found |= {name: value} if value is True else {}
            if not isinstance(value, bool):
                document.refuse_quote(subschema, f"it must be true or false, not {value!r:.60}")
        elif name in KEYWORDS:
            form, fits = KEYWORDS[name]
            if not fits(value):
                raise document.refuse(subschema, name, f"it must be {form}, not {value!r:.60}")
            found[name] = value
        elif name in _REFUSED:
            raise document.refuse(
                subschema, name, f"it is not in drafts 4 to 2020-12; {_REFUSED[name]}"
            )
        elif name == "nullable" and not document.declares_draft:
            found[name] = value is True
        elif right := _meant(document, name, value):
            document.note(
                "annotation", subschema, name, f"it is no keyword; did you mean {right!r}?"
            )
            document.warn(
                subschema, name, f"is no keyword, so it is not enforced. Did you mean {right!r}?"
            )
        else:
            document.note(
                "annotation", subschema, name, "it is not a keyword that constrains values"
            )
    if subschema is document.root and not found and (unknown := sorted(contents.keys() - METADATA)):
        document.warn(
            subschema, unknown[0], "is no keyword, and the schema has none: it admits any JSON"
        )
    return found


def _meant(document: Document, name: str, value: Any) -> str | None:
    """The keyword of which an unknown one looks like a misspelling."""
    if name not in document.misspellings:
        document.misspellings[name] = _closest(name)
    close = document.misspellings[name]
    return close if close and KEYWORDS[close][1](value) else None


def _closest(name: str) -> str | None:
    plain = {keyword.lower(): keyword for keyword in KEYWORDS if keyword.isalpha()}
    close = difflib.get_close_matches(name.lower().replace("_", ""), plain, n=1, cutoff=0.87)
    return plain[close[0]] if close and not name.startswith(("x-", "$", "_")) else None
