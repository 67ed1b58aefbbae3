"""The fields of an answer or a label, under one schema."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic_core import PydanticSerializationError, to_json

from constrained_gen.chat.building import schema_spec
from constrained_gen.engine.result import Result
from constrained_gen.errors import ConstraintError
from constrained_gen.grammar import CompiledConstraint
from constrained_gen.schema.pointers import keys_of, pointer_to
from constrained_gen.schema.sources import json_spec
from constrained_gen.schema.specs import JsonSpec
from constrained_gen.tasks.extraction.answers import dumps
from constrained_gen.tasks.extraction.forms import without_nulls
from constrained_gen.tasks.extraction.schemas import FieldType, Keys, Types, schema_of_answers
from constrained_gen.tasks.extraction.texts import is_missing

_SECRET = "**********"  # what pydantic writes for any secret


class Location(NamedTuple):
    pointer: str = ""  # "/items/2/price"
    path: str = ""  # "/items/*/price"
    keys: Keys = ()  # in the schema, where all items of a list have the index 0


ROOT = Location()


class Fields:
    """`schema` is what `extract` takes. A list or object at a path in `whole` is one field."""

    def __init__(self, schema: Any, documents: Any = None, whole: Collection[str] = ()):
        is_compiled = isinstance(schema, CompiledConstraint)
        if isinstance(schema, list | tuple | None) or (is_compiled and schema.calling):
            raise TypeError("Labels and profiles need one schema for all texts, and no tools.")
        spec = schema.reply.answer if is_compiled else schema_spec(schema, documents=documents)
        self.is_json, self.whole = isinstance(spec, JsonSpec), frozenset(whole)
        self._types = Types(
            spec if isinstance(spec, JsonSpec) else json_spec(schema_of_answers(spec))
        )
        self.schema = self._types.root
        self._validated: Callable[[str], Any] = self._types.spec.value
        if not self.is_json:
            self._validated = schema.outputs.parse_text if is_compiled else str
        if source := getattr(spec, "pattern", None) or getattr(spec, "grammar", None):
            self.schema = self.schema | {"$comment": source}

    def kind(self, at: Location) -> FieldType:
        return self._types.type_at(at.keys)

    def child(self, at: Location, key: str | int) -> Location:
        kind, step = self.kind(at), pointer_to(str(key))
        is_named = kind.is_tuple if isinstance(key, int) else key in kind.members
        own = key if is_named or isinstance(key, str) else 0
        return Location(at.pointer + step, at.path + (step if is_named else "/*"), (*at.keys, own))

    def has_path(self, path: str) -> bool:
        at = ROOT
        for key in keys_of(path):
            kind = self.kind(at)
            if kind.is_scalar:
                return False
            is_index = "array" in kind.types and (key == "*" or key.isdecimal())
            at = self.child(at, int(key.replace("*", "0")) if is_index else key)
            if key == "*" and not (is_index or kind.has_free_keys):
                return False
        return at.path == path

    def of(self, data: Any, at: Location = ROOT) -> Iterator[tuple[Location, Any]]:
        """Each field with its value. That is None wherever a value could have been missed: for a
        key that is absent or empty, and for a list, which may lack an item."""
        if at.path in self.whole or not isinstance(data, list | dict):
            yield at, None if is_empty(data) else data
            return
        if isinstance(data, list) or self.kind(at).has_free_keys:
            yield at, None
        members = enumerate(data) if isinstance(data, list) else self._members(data, at).items()
        for key, one in members:
            yield from self.of(one, self.child(at, key))

    def _members(self, data: dict[str, Any], at: Location) -> dict[str, Any]:
        return dict.fromkeys(self.kind(at).members) | data

    def answer(self, result: Result) -> Any:
        """As JSON data, in the layout that its pointers have."""
        if result.error:
            return None
        return json.loads(result.text) if self.is_json else result.text

    def label(self, value: Any) -> Any:
        """As JSON data. Raises ValueError if it does not fit."""
        try:
            data = _as_data(value)
            self._check_keys(data, ROOT)
            with suppress(ConstraintError):
                self._value(data)
                return data
            self._value(data := without_nulls(data))  # None stands for a value that is left out
        except (ConstraintError, PydanticSerializationError) as error:
            cause = " ".join(str(error).replace("The output", "It").split())
            raise ValueError(cause.partition(" For further information")[0]) from None
        return data

    def _check_keys(self, data: Any, at: Location) -> None:
        """A validator would drop a misspelt key, and the label would then lack its value."""
        if isinstance(data, dict) and not (kind := self.kind(at)).has_free_keys:
            for key in data.keys() - kind.members.keys():
                raise ValueError(f"The schema has no field {at.pointer + pointer_to(key)!r}.")
        if isinstance(data, list | dict):
            for key, one in data.items() if isinstance(data, dict) else enumerate(data):
                self._check_keys(one, self.child(at, key))

    def _value(self, data: Any) -> Any:
        return self._validated(dumps(data) if self.is_json else str(data))

    def as_validated(self, data: Any) -> Any:
        """With a Python type's defaults, and the changes that its validators make."""
        if self._types.spec.python_type is not None:
            with suppress(ConstraintError, PydanticSerializationError):
                dumped = _as_data(self._value(data))
                return self._overlaid(data, dumped, ROOT)
        return data

    def _overlaid(self, data: Any, dumped: Any, at: Location) -> Any:
        """`data` keeps its layout, since pointers refer to that."""
        if isinstance(data, dict) and isinstance(dumped, dict):
            return {
                key: self._overlaid(one, dumped.get(key, one), self.child(at, key))
                for key, one in self._members(data, at).items()
            }
        if isinstance(data, list) and isinstance(dumped, list):
            if len(data) != len(dumped) or self.kind(at).is_set:
                return data
            pairs = enumerate(zip(data, dumped, strict=True))
            return [self._overlaid(*pair, self.child(at, key)) for key, pair in pairs]
        return data if dumped == _SECRET or isinstance(data, list | dict) else dumped


def _as_data(value: Any) -> Any:
    """Labels often come from a DataFrame, with NumPy's numbers and NaN for what is absent."""

    def plain(one: Any) -> Any:
        if not (is_missing(one) or hasattr(one, "tolist")):
            raise PydanticSerializationError(f"A {type(one).__name__} is no JSON data.")
        return None if is_missing(one) else one.tolist()

    return json.loads(
        to_json(value, by_alias=True, round_trip=True, inf_nan_mode="null", fallback=plain)
    )


def is_empty(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else value in (None, [], {})


def covering(pointer: str, pointers: Collection[str]) -> list[str]:
    """The pointer itself, or else the nearest that holds it, or else all that it holds."""
    outer = pointer
    while outer and outer not in pointers:
        outer = outer.rpartition("/")[0]
    return [outer] if outer in pointers else [p for p in pointers if p.startswith(f"{pointer}/")]
