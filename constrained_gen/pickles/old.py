"""What the constraints and batch jobs that earlier releases stored mean today.

Release 0.2 wrote version 1, which names our classes, and 0.3 wrote version 2.

A batch job stores only a digest of its schema, and resumes under it. So this module can also write
a Python type's schema byte for byte as those versions did.
"""

from __future__ import annotations

import datetime as dt
import json
import re
from dataclasses import fields, replace
from typing import Any

from constrained_gen.automata.regular.addresses import (
    ATEXT,
    GROUP,
    IPV4,
    IPV6,
    OCTET,
    PERCENT,
    idna_label,
    subdomains,
)
from constrained_gen.automata.regular.moments import between
from constrained_gen.grammar import CompiledConstraint
from constrained_gen.schema import specs
from constrained_gen.schema.python import patterns
from constrained_gen.schema.python.keys import Schema
from constrained_gen.schema.python.narrowing import ENCODING, URL_GROWTH, Narrowing, narrow_text
from constrained_gen.schema.python.quote import FromSource
from constrained_gen.schema.python.structure import BOUNDS, Structure, generate, with_pattern
from constrained_gen.schema.replies import Calling, ReplySpec
from constrained_gen.schema.tools import Tool
from constrained_gen.structural.compiled import compile_constraint
from constrained_gen.vocabulary import restore_vocabulary, table

_QUOTE_COMMENT = "constrained_gen.Quote"
_HOLDERS = (ReplySpec, Calling, Tool, specs.ParserSpec, specs.Combination)  # of other specs

# The patterns of version 2.
_SECONDS = r"[0-9]{1,8}(\.[0-9]{1,6})?S"
_TIME = f"T(#H(#M)?({_SECONDS})?|#M({_SECONDS})?|{_SECONDS})"
_TIMEDELTA = f"-?P((#Y(#M)?(#D)?|#M(#D)?|#D|#W)({_TIME})?|{_TIME})".replace("#", "[0-9]{1,6}")
_LOCAL = r"A(\.?A){0,31}|A{1,64}|A{1,31}\.A{1,32}|A{1,20}(\.A{1,20}){2}|A{1,12}(\.A{1,12}){3,4}"
_EMAIL = (
    f"({_LOCAL.replace('A', f'[{ATEXT}-]')})@{subdomains(189 - 24, idna_label, least=1)}"
    "(?!(?i:arpa|invalid|local|localhost|onion|test)(>|$))[a-zA-Z]{2,24}"
)
_V4_NETWORK = "|".join(
    r"\.".join([OCTET] * parts + ["0"] * (4 - parts))
    + f"/({'|'.join(map(str, range(8 * parts, 33)))})"
    for parts in range(5)
)
_V6_NETWORK = "|".join(
    [f"{IPV6}/128", "::/0"]
    + [f"({GROUP}:){{{n}}}:/({'|'.join(map(str, range(16 * n, 129, 4)))})" for n in range(1, 8)]
)
_FORMATS = {
    "email": _EMAIL,
    "name-email": f"{_EMAIL}|[a-zA-Z]{{1,30}}( [a-zA-Z]{{1,30}}){{0,3}} <{_EMAIL}>",
    "ipv4network": _V4_NETWORK,
    "ipv6network": _V6_NETWORK,
    "ipvanynetwork": f"{_V4_NETWORK}|{_V6_NETWORK}",
}


# Version 1 names it so.
vars(table)["_restore"] = restore_vocabulary


def from_version_1(spec: Any, *settings: Any) -> CompiledConstraint:
    """From the arguments that such a pickle calls `Constraint` with."""
    return compile_constraint(with_old_meaning(spec, 1), *settings)


def from_version_2(spec: Any) -> Any:
    """A spec that was built just now, as release 0.3 built and read it. For stored batch jobs."""
    if isinstance(spec, ReplySpec):
        spec = replace(spec, answer=from_version_2(spec.answer))
    elif isinstance(spec, specs.JsonSpec) and spec.python_type is not None:
        schema = generate(spec.python_type, _Version2, _finish_version_2)
        spec = replace(spec, schema=json.dumps(schema), now="")
    return with_old_meaning(spec, 2)


def with_old_meaning(value: Any, version: int) -> Any:
    """A stored spec, or a part of one, with the fields set that keep what it meant."""
    if isinstance(value, specs.LarkSpec) and version < 2:
        # Every Lark grammar was read in llguidance's dialect, which this line asks for.
        return specs.LarkSpec(value.grammar + "\n%llguidance {}")
    # A class of characters held only what every dialect puts in it.
    if isinstance(value, specs.RegexSpec):
        return replace(value, ascii_classes=True)
    if isinstance(value, specs.JsonSpec):
        is_typed = value.is_typed or value.python_type is not None
        text = value.schema + value.documents
        # Only a `Quote` needed a source. Without one, a handwritten "x-quote" was any string.
        optional = '"x-quote"' in text and _QUOTE_COMMENT not in text
        return replace(value, ascii_classes=True, is_typed=is_typed, source_optional=optional)
    if isinstance(value, Tool):
        value = replace(value, arguments=replace(value.arguments, is_typed=callable(value.source)))
    if isinstance(value, _HOLDERS):
        parts = {one.name: getattr(value, one.name) for one in fields(value)}
        return replace(value, **{k: with_old_meaning(v, version) for k, v in parts.items()})
    if isinstance(value, tuple):
        return tuple(with_old_meaning(part, version) for part in value)
    return value


class _Version2(Narrowing):
    def __init__(self, *args: Any, **kwargs: Any):
        super().__init__(*args, **kwargs)
        self._quotes: list[Any] = []  # the core schemas of strings that are a `Quote`

    def generate_inner(self, schema: Any) -> Schema:
        """A `Quote` had a `$comment`, which told it from a handwritten "x-quote"."""
        hooks = schema.get("metadata", {}).get("pydantic_js_annotation_functions", ())
        if any(isinstance(getattr(hook, "__self__", None), FromSource) for hook in hooks):
            self._quotes.append(_inside_validators(schema))
        found = super().generate_inner(schema)
        is_quote = schema["type"] == "str" and any(schema is quote for quote in self._quotes)
        return found | {"$comment": _QUOTE_COMMENT} if is_quote else found

    def pattern_rule(self, pattern: str, dialect: str) -> Schema:
        return {"pattern": pattern}

    def literal_schema(self, schema: Any) -> Schema:
        return Structure.literal_schema(self, schema)

    def decimal_spelling(self, schema: Any, digits: int) -> str:
        return patterns.decimal(digits, schema.get("decimal_places"), "max_digits" in schema)

    def timedelta_schema(self, schema: Any) -> Schema:
        return with_pattern({"type": "string"}, _TIMEDELTA)

    def bounded(self, found: Schema, schema: Any) -> Schema:
        margin, today = 2 * (schema["type"] == "datetime"), dt.date.today().toordinal()
        days = {key: _day(schema[key]) for key in BOUNDS if schema.get(key) is not None}
        first = [day + max(margin, key == "gt") for key, day in days.items() if key[0] == "g"]
        last = [day - max(margin, key == "lt") for key, day in days.items() if key[0] == "l"]
        first += [today + 2] if schema.get("now_op") == "future" else []
        last += [today - max(margin, 1)] if schema.get("now_op") == "past" else []
        ends = max([1, *first]), min([dt.date.max.toordinal(), *last])
        if not (first or last) or ends[0] > ends[1]:
            return found
        low, high = (dt.date.fromordinal(day).isoformat() for day in ends)
        return with_pattern(found, between(low, high) + ".*")

    def url_schema(self, schema: Any) -> Schema:
        pattern = _url(schema.get("allowed_schemes"), schema.get("host_required", False))
        found = with_pattern({"type": "string"}, pattern)
        found[URL_GROWTH] = super().url_schema(schema)[URL_GROWTH]
        longest = schema.get("max_length") or 2000
        return found | {"maxLength": longest} if longest < 2000 else found


def _finish_version_2(node: Schema) -> None:
    if node.get("format") in ("base64", "base64url"):
        node.pop(ENCODING, None)  # the content was ASCII, also for bytes
    if isinstance(name := node.get("format"), str) and name in _FORMATS:
        del node["format"]
        node.update(with_pattern(node, _FORMATS[name]))
    narrow_text(node)


def _inside_validators(schema: Any) -> Any:
    while "schema" in schema or "steps" in schema:
        schema = schema.get("schema") or schema["steps"][0]
    return schema


def _day(value: dt.date | str) -> int:
    return (dt.date.fromisoformat(value[:10]) if isinstance(value, str) else value).toordinal()


def _url(schemes: list[str] | None, host_required: bool) -> str:
    last = "[a-zA-Z](-?[a-zA-Z0-9]){0,30}"
    host = rf"({subdomains(253 - 24, idna_label)}{last}|{IPV4}|\[{IPV6}\])"
    user = "([a-zA-Z0-9._-]{1,32}(:[a-zA-Z0-9._-]{1,32})?@)?"
    port = "(:([1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-4][0-9]{3}))?"
    rest = f"([a-zA-Z0-9._~!$&()*+,;=:@/?#-]|{PERCENT}){{0,480}}"
    path = f"[/?#]{rest}"
    listed = schemes or ["http", "https", "ftp", "ws", "wss", "file"]
    ways = [f"file:///{rest}"] if "file" in listed and not host_required else []
    if networked := "|".join(re.escape(scheme) for scheme in listed if scheme != "file"):
        ways.append(f"({networked})://{user}{host}{port}({path})?")
    if not schemes:
        ways.append(f"[a-z][a-z0-9+.-]{{0,30}}://{host}({path})?")
    return "|".join(ways) or r"[^\s\S]"
