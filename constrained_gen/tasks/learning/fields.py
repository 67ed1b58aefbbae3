"""The fields of an answer or a label, under one schema."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterator, Mapping, Set
from contextlib import suppress
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

from pydantic import BaseModel, RootModel
from pydantic.fields import FieldInfo
from pydantic_core import PydanticSerializationError, to_jsonable_python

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


class Location(NamedTuple):
    pointer: str = ""  # "/items/2/price"
    path: str = ""  # "/items/*/price"
    keys: Keys = ()  # in the schema, where all items of a list have the index 0


ROOT = Location()


class Default(NamedTuple):
    """Stands for a key that was left out. It counts only against a value that was written."""

    value: Any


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
        if isinstance(data, dict):
            data = dict.fromkeys(self.kind(at).members) | data
        for key, one in data.items() if isinstance(data, dict) else enumerate(data):
            yield from self.of(one, self.child(at, key))

    def answer(self, result: Result) -> Any:
        """As JSON data, in the layout that its pointers have."""
        if result.error:
            return None
        return json.loads(result.text) if self.is_json else result.text

    def label(self, value: Any) -> tuple[Any, Any]:
        """As JSON data, and `as_validated`. Raises ValueError if it does not fit."""
        try:
            data = _as_data(value, with_defaults=False)
            self._check_keys(data := data if self.is_json else str(data), ROOT)
            try:
                self._value(data)
            except ConstraintError:  # None stands for a value that is left out, too
                self._value(data := without_nulls(data))
        except (ConstraintError, PydanticSerializationError) as error:
            cause = " ".join(str(error).replace("The output", "It").split())
            if not self.is_json:
                cause = f"{data!r:.60} does not fit {dumps(self.schema):.200}."
            raise ValueError(cause.partition(" For further information")[0]) from None
        if isinstance(value, BaseModel):  # its validators have run
            return data, self._overlaid(data, _as_data(value), ROOT)
        return data, self.as_validated(data)

    def _check_keys(self, data: Any, at: Location) -> None:
        """A validator would drop a misspelt key, and the label would then lack its value."""
        if isinstance(data, dict) and not (kind := self.kind(at)).has_free_keys:
            for key in data.keys() - kind.members.keys():
                raise ValueError(f"The schema has no field {at.pointer + pointer_to(key)!r}.")
        if isinstance(data, list | dict):
            for key, one in data.items() if isinstance(data, dict) else enumerate(data):
                self._check_keys(one, self.child(at, key))

    def _value(self, data: Any) -> Any:
        return self._validated(dumps(data) if self.is_json else data)

    def as_validated(self, data: Any) -> Any:
        """With a Python type's defaults, and the changes that its validators make."""
        if self._types.spec.python_type is not None:
            with suppress(ConstraintError, PydanticSerializationError):
                return self._overlaid(data, _as_data(self._value(data)), ROOT)
        return data

    def _overlaid(self, data: Any, validated: Any, at: Location) -> Any:
        """`data` keeps its layout, since pointers refer to that."""
        if at.path in self.whole:
            return validated
        if isinstance(data, dict) and isinstance(validated, dict):
            members = self.kind(at).members
            return {key: Default(validated.get(key)) for key in members} | {
                key: self._overlaid(one, validated.get(key, one), self.child(at, key))
                for key, one in data.items()
            }
        if isinstance(data, list) and isinstance(validated, list):
            if len(data) != len(validated) or self.kind(at).is_set:
                return data
            pairs = enumerate(zip(data, validated, strict=True))
            return [self._overlaid(*pair, self.child(at, key)) for key, pair in pairs]
        return data if isinstance(data, list | dict) else validated


def _as_data(value: Any, with_defaults: bool = True) -> Any:
    """As a validator takes it. A model's own dump may round, hide or rename its fields."""
    if isinstance(value, RootModel):
        return _as_data(value.root, with_defaults)
    if isinstance(value, BaseModel) or is_dataclass(value):
        value = dict(_attributes(value, with_defaults))
    elif hasattr(value, "get_secret_value"):
        value = value.get_secret_value()
    elif hasattr(value, "tolist"):  # labels often come from a DataFrame
        value = value.tolist()
    if isinstance(value, Mapping):
        keys = to_jsonable_python(dict.fromkeys(value))
        return {
            k: _as_data(one, with_defaults) for k, one in zip(keys, value.values(), strict=True)
        }
    if isinstance(value, list | tuple | Set):
        return [_as_data(one, with_defaults) for one in value]
    return None if is_missing(value) else to_jsonable_python(value)


def _attributes(value: Any, with_defaults: bool) -> Iterator[tuple[str, Any]]:
    """Of a model or a dataclass, by the keys that they have in its schema."""
    declared = getattr(type(value), "__pydantic_fields__", {})
    is_model = isinstance(value, BaseModel)
    for name, one in (
        value if is_model else ((f.name, getattr(value, f.name)) for f in fields(value))
    ):
        field = declared.get(name, FieldInfo())
        is_unset = is_model and name not in value.model_fields_set
        if with_defaults or not (is_unset and (one == field.default or is_empty(one))):
            aliases = getattr(field.validation_alias, "choices", [field.validation_alias])
            yield next((alias for alias in aliases if isinstance(alias, str)), name), one


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return isinstance(value, Default) or value in (None, [], {})


def covering(pointer: str, pointers: Collection[str]) -> list[str]:
    """The pointer itself, or else the nearest that holds it, or else all that it holds."""
    outer = pointer
    while outer and outer not in pointers:
        outer = outer.rpartition("/")[0]
    return [outer] if outer in pointers else [p for p in pointers if p.startswith(f"{pointer}/")]
