"""Reading schema files as people save them."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

import yaml

from constrained_gen import limits, text_files
from constrained_gen.errors import UnsupportedSchema


class _JsonLikeLoader(yaml.SafeLoader):  # type: ignore[misc]
    """Reads only JSON's types, so `no`, a date and a postcode such as `01234` stay strings.

    A YAML 1.2 loader would make a number of the last, and stored batch jobs hold a digest of the
    schema as it is read here.
    """

    yaml_implicit_resolvers: dict[str | None, list[Any]] = {}  # noqa: RUF012

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        """Keys are text as written, and none may come twice."""
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and not key.tag.endswith(":merge"):
                if key.value in seen:
                    problem = f"the key {key.value!r} comes twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
                key.tag = "tag:yaml.org,2002:str"
        for key, value in node.value:
            # In `type: [string, null]`, the null is a name.
            names = value.value if isinstance(value, yaml.SequenceNode) else [value]
            for name in names if key.value == "type" else ():
                name.tag = "tag:yaml.org,2002:str" if name.value == "null" else name.tag
        return super().construct_mapping(node, deep)


for _tag, _pattern in (
    ("null", "~|null|Null|NULL|"),
    ("bool", "true|True|TRUE|false|False|FALSE"),
    ("int", "[-+]?(0|[1-9][0-9]*)"),
    ("float", r"[-+]?(\.[0-9]+|(0|[1-9][0-9]*)(\.[0-9]*)?)([eE][-+]?[0-9]+)?"),
    ("merge", "<<"),
):
    _JsonLikeLoader.add_implicit_resolver(
        f"tag:yaml.org,2002:{_tag}", re.compile(f"^({_pattern})$"), None
    )


def read(path: Path, encoding: str | None = None) -> Any:
    try:
        with path.open("rb") as file:
            data = file.read(4 * limits.SCHEMA_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise UnsupportedSchema(
            f"Cannot read the schema file {str(path)!r:.200}: {cause}. Give a path, JSON "
            "text, a dict or a type; for a pattern, use regex()."
        ) from None
    if len(data) > 4 * limits.SCHEMA_BYTES:
        raise UnsupportedSchema(f"{path} is over the limit of {limits.SCHEMA_BYTES:,} bytes.")
    try:
        text = data.decode(encoding, "replace") if encoding else text_files.decode(data, str(path))
    except ValueError as error:
        raise UnsupportedSchema(str(error)) from None
    is_yaml = path.suffix.lower() in (".yaml", ".yml")
    if not is_yaml and (path.suffix.lower() == ".json" or text.lstrip().startswith(("{", "["))):
        schema = parse_json(text, str(path))
    else:
        schema = _parse_yaml(text, str(path))
    if not isinstance(schema, dict | bool):
        raise UnsupportedSchema(f"{path} holds no schema: its top level must be an object.")
    return schema


def parse_json(text: str, name: str) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if found.setdefault(key, value) is not value and repr(found[key]) != repr(value):
                raise UnsupportedSchema(f"{name} gives the key {key!r} twice. Keep one of them.")
        return found

    try:
        return json.loads(text, object_pairs_hook=unique)
    except json.JSONDecodeError as error:
        raise UnsupportedSchema(
            f"{name} is not valid JSON: line {error.lineno}, column {error.colno}: {error.msg}."
        ) from None
    except ValueError as error:  # an integer of thousands of digits
        raise UnsupportedSchema(f"{name} cannot be read: {error}.") from None
    except RecursionError:
        raise _too_deep(name) from None


def _parse_yaml(text: str, name: str) -> Any:
    try:
        found = [one for one in yaml.load_all(text, _JsonLikeLoader) if one is not None]
        return found[0] if len(found) == 1 else found
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
        problem = getattr(error, "problem", error)
        raise UnsupportedSchema(f"{name} is not valid YAML: {where}{problem}.") from None
    except RecursionError:
        raise _too_deep(name) from None


def _too_deep(name: str) -> UnsupportedSchema:
    return UnsupportedSchema(f"{name} is nested more than {limits.SCHEMA_DEPTH} levels deep.")
