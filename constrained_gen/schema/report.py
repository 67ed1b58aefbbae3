"""Every keyword of a schema that is refused, narrowed, or only an annotation."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import Any

from constrained_gen.errors import UnsupportedSchema
from constrained_gen.schema.algebra.document import Note
from constrained_gen.schema.lowering import language_with_notes
from constrained_gen.schema.pointers import keys_of
from constrained_gen.schema.specs import JsonSpec

_MOST_REFUSALS = 20


def report(spec: JsonSpec) -> tuple[list[Note], str | None]:
    """The notes, and the shortest output; None for that if anything is refused.

    Compiling stops at the first refusal, so that keyword is taken out to find the next.
    """
    schema = json.loads(spec.schema)
    refused: list[Note] = []
    while len(refused) < _MOST_REFUSALS:
        try:
            language, notes = language_with_notes(replace(spec, schema=json.dumps(schema)))
            language.check_quotes()
        except UnsupportedSchema as error:
            heading = f"Cannot enforce {error.keyword!r} at {error.pointer}: "
            refused.append(Note("refused", error.pointer or "", str(error).removeprefix(heading)))
            if not (error.keyword and error.pointer and _remove(schema, error.pointer)):
                break
        else:
            notes = sorted(notes, key=lambda note: note.kind != "narrowed")
            return refused + notes, None if refused else (language.root.text or b"").decode()
    return refused, None


def _remove(schema: Any, pointer: str) -> bool:
    *path, last = keys_of(pointer)
    for part in path:
        schema = schema[int(part) if isinstance(schema, list) else part]
    found = last in schema
    schema.pop(last, None)
    return found
