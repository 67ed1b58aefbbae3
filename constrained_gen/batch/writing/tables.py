"""CSV and Parquet, written from a finished journal.

A column's type is what the schema says, widened until it holds every value.
"""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial, reduce
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow

from constrained_gen.batch.writing.journal import Journal, Line
from constrained_gen.schema.pointers import keys_of, pointer_to
from constrained_gen.tables.parquet import Parquet

# None: only nulls so far. Else a scalar's name or MIXED, [kind] for an array, {key: kind} for an
# object.
Kind = Any
MIXED = "mixed"  # stored as text: a string as it is, and the rest as JSON

_SCALARS = {bool: "boolean", int: "integer", float: "number", str: "string"}
# Past these, a part is MIXED.
_DEPTH, _KEYS, _SUBSCHEMAS = 10, 1000, 20_000

Keys = tuple[str, ...]

_GROUP_BYTES = 2**22  # of the journal, which are in memory at once
_ARROW_TYPES = {"boolean": pyarrow.bool_(), "integer": pyarrow.int64(), "number": pyarrow.float64()}
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_NEGATIVE = re.compile(r"-[0-9]*[.,]?[0-9]+(?:[eE][-+]?[0-9]+)?")


def _kind_of(value: Any, depth: int = 0) -> Kind:
    if not isinstance(value, list | dict):
        is_huge = isinstance(value, int) and not -(2**63) <= value < 2**63
        return MIXED if is_huge else _SCALARS.get(type(value))
    if depth == _DEPTH or (isinstance(value, dict) and len(value) > _KEYS):
        return MIXED
    if isinstance(value, list):
        return [reduce(_widened, (_kind_of(item, depth + 1) for item in value), None)]
    return {key: _kind_of(item, depth + 1) for key, item in value.items()}


def _widened(kind: Kind, other: Kind) -> Kind:
    """May change `kind`, and keep parts of `other`."""
    if kind is None or other is None or kind == other:
        return other if kind is None else kind
    if isinstance(kind, dict) and isinstance(other, dict):
        kind.update({key: _widened(kind.get(key), part) for key, part in other.items()})
        return MIXED if len(kind) > _KEYS else kind
    if isinstance(kind, list) and isinstance(other, list):
        return [_widened(kind[0], other[0])]
    return "number" if [kind, other] in (["integer", "number"], ["number", "integer"]) else MIXED


def kind_of_schema(root: Any) -> Kind:
    """So that jobs with one schema get the same columns, whichever fields their rows fill."""
    visits = count()

    def visit(schema: Any, references: tuple[str, ...]) -> Kind:
        if next(visits) > _SUBSCHEMAS:
            return MIXED
        return reduce(_widened, parts(schema, references), None)

    def parts(schema: Any, references: tuple[str, ...]) -> Iterator[Kind]:
        if not isinstance(schema, dict):
            return
        if isinstance(reference := schema.get("$ref"), str):
            # For other references than pointers into this schema, the values decide.
            target = _at(keys_of(unquote(reference)), root) if reference.startswith("#/") else None
            yield MIXED if reference in references else visit(target, (*references, reference))
        if "const" in schema or "enum" in schema:
            yield from map(_kind_of, [schema["const"]] if "const" in schema else schema["enum"])
            return
        for keyword in ("allOf", "anyOf", "oneOf"):
            yield from (visit(branch, references) for branch in schema.get(keyword, ()))
        if properties := schema.get("properties"):
            yield {key: visit(part, references) for key, part in properties.items()}
        elif schema.get("additionalProperties") or schema.get("patternProperties"):
            yield MIXED  # a mapping, whose keys are data
        names = schema.get("type", [])
        for name in [names] if isinstance(names, str) else names:
            if name == "array":
                yield [visit(schema.get("items"), references)]
            elif name in _SCALARS.values():
                yield name

    return visit(root, ("#",))


class Layout(NamedTuple):
    """What a job knows of its columns before it has any rows."""

    schema: Any = None  # of the value; None if that is text
    has_confidence: bool = False
    has_reasoning: bool = False
    options: tuple[str, ...] = ()  # that are ranked
    is_input_typed: bool = True  # whether its format tells numbers from text
    parquet: Parquet | None = None  # the input, whose columns a Parquet table takes as they are
    has_documents: bool = False
    has_review: bool = False


class Column(NamedTuple):
    name: str
    kind: Kind
    cell: Callable[[Line], Any]
    is_input: bool = False


def _columns(lines: Iterable[Line], layout: Layout) -> list[Column]:
    """A name that is taken gets a prefix. The job's own columns choose first, the input's last."""
    inputs, value = None, kind_of_schema(layout.schema)
    has_alternatives = False
    if layout.parquet:
        inputs = dict.fromkeys(layout.parquet.schema.names)
    for line in lines:
        inputs = _widened(inputs, _kind_of(line["input"]))
        value = _widened(value, _kind_of(line["value"]))
        has_alternatives = has_alternatives or bool(_alternatives(line))
    taken: set[str] = set()

    def free(name: str, prefix: str) -> str:
        while not name or name.casefold() in taken:  # SQL ignores case
            name = f"{prefix}.{name}"
        taken.add(name.casefold())
        return name

    def column(name: str, kind: Kind, *keys: str) -> Column:
        return Column(free(name, keys[0]), kind, partial(_at, keys), keys[0] == "input")

    first = column("row", "integer", "row")
    names = ["reasoning"] * layout.has_reasoning + ["finish", "error"]
    last = [column(name, "string", name) for name in names]
    if has_alternatives:
        last.insert(0, Column(free("alternatives", "value"), MIXED, _alternatives))
    answers = []
    for keys, kind in _leaves(value):
        answers.append(field := column(".".join(keys) if keys else "value", kind, "value", *keys))
        if layout.has_confidence or layout.options:
            name = free(f"{field.name}.confidence" if keys else "confidence", "value")
            answers.append(Column(name, "number", partial(_confidence, keys)))
        if layout.has_review:
            name = free(f"{field.name}.review" if keys else "review", "value")
            answers.append(Column(name, "boolean", partial(_needs_review, keys)))
    answers += [column(f"probability.{one}", "number", "ranking", one) for one in layout.options]
    if isinstance(inputs, dict):
        cells = [column(name, kind, "input", name) for name, kind in inputs.items()]
    else:
        cells = [column("input", inputs, "input")]
    return [first, *cells, *answers, *last]


def _leaves(kind: Kind, keys: Keys = ()) -> Iterator[tuple[Keys, Kind]]:
    if isinstance(kind, dict) and kind:
        for key, part in kind.items():
            yield from _leaves(part, (*keys, key))
    else:
        yield keys, kind


def _at(keys: Iterable[str], value: Any) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _confidence(keys: Keys, line: Line) -> float | None:
    """That of a list is the lowest inside it."""
    if ranking := line.get("ranking"):
        return float(max(ranking.values()))
    return min((one["confidence"] for one in _fields_at(keys, line)), default=None)


def _needs_review(keys: Keys, line: Line) -> bool:
    """An object that is null has one flag for all its columns, and a failed row has none."""
    found = _fields_at(keys, line)
    return (
        any(one["review"] for one in found) if found else not keys or _needs_review(keys[:-1], line)
    )


def _fields_at(keys: Keys, line: Line) -> list[dict[str, Any]]:
    fields, pointer = line.get("fields", {}), "".join(map(pointer_to, keys))
    if pointer in fields and not isinstance(_at(keys, line["value"]), list | dict):
        return [fields[pointer]]  # spares a search for each cell
    return [one for at, one in fields.items() if f"{at}/".startswith(f"{pointer}/")]


def _alternatives(line: Line) -> dict[str, Any] | None:
    fields = line.get("fields", {}).items()
    return {at: field["alternatives"] for at, field in fields if "alternatives" in field} or None


def write_parquet(path: Path, journal: Journal, layout: Layout) -> None:
    from pyarrow.parquet import ParquetWriter

    columns = _columns(journal.lines(), layout)
    copied = [one.name for one in columns if one.is_input and layout.parquet]
    made = [one for one in columns if one.name not in copied]
    schema = pyarrow.schema((one.name, _arrow_type(one.kind)) for one in made)
    batches = _batches(journal, made, schema, lambda one, cell: _stored(cell, one.kind))
    if layout.parquet:
        for at, (name, field) in enumerate(zip(copied, layout.parquet.schema, strict=True), 1):
            schema = schema.insert(at, field.with_name(name))
        batches = _with_inputs(batches, layout.parquet, schema)
    with path.open("wb") as file, ParquetWriter(file, schema) as writer:
        for batch in batches:
            writer.write(batch)


def _with_inputs(batches: Iterator[Any], source: Parquet, schema: Any) -> Iterator[Any]:
    """From the input itself, since the journal's JSON has lost their types."""
    more, left = source.batches(), pyarrow.Table.from_batches([], source.schema)
    for batch in batches:
        while len(left) < len(batch):
            left = pyarrow.concat_tables([left, pyarrow.Table.from_batches([next(more)])])
        row, *others = batch.columns
        yield pyarrow.table([row, *left.slice(0, len(batch)).columns, *others], schema=schema)
        left = left.slice(len(batch))


def write_csv(path: Path, journal: Journal, layout: Layout) -> None:
    """Arrow puts all text in quotes, so no program splits a cell at a semicolon."""
    from pyarrow.csv import CSVWriter

    def stored(column: Column, cell: Any) -> Any:
        if not isinstance(cell, str):
            return _stored(cell, column.kind)
        is_number = column.is_input and not layout.is_input_typed and _NEGATIVE.fullmatch(cell)
        return cell if is_number else _as_text(cell)

    columns = [
        one._replace(kind=MIXED) if isinstance(one.kind, list | dict) else one
        for one in _columns(journal.lines(), layout)
        # A spreadsheet's cell holds 32,767 characters, and the rest would spill into other rows.
        if not (layout.has_documents and one.is_input and one.name.endswith("text"))
    ]
    schema = pyarrow.schema((_as_text(one.name), _arrow_type(one.kind)) for one in columns)
    with path.open("wb") as file:
        file.write(codecs.BOM_UTF8)  # or Excel takes it for Windows-1252
        with CSVWriter(file, schema) as writer:
            for batch in _batches(journal, columns, schema, stored):
                writer.write_batch(batch)


WRITERS = {".csv": write_csv, ".parquet": write_parquet}


def _as_text(text: str) -> str:
    """Quotes alone do not keep a spreadsheet from running a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def _batches(
    journal: Journal, columns: list[Column], schema: Any, stored: Callable[[Column, Any], Any]
) -> Iterator[Any]:
    with journal.path.open("rb") as file:
        while lines := list(map(json.loads, file.readlines(_GROUP_BYTES))):
            cells = [[stored(one, one.cell(line)) for line in lines] for one in columns]
            yield pyarrow.record_batch(cells, schema=schema)


def _arrow_type(kind: Kind) -> Any:
    if isinstance(kind, list):
        return pyarrow.list_(_arrow_type(kind[0]))
    if isinstance(kind, dict) and kind:  # Parquet has no struct without fields
        return pyarrow.struct([(key, _arrow_type(part)) for key, part in kind.items()])
    return _ARROW_TYPES.get(str(kind), pyarrow.string())


def _stored(value: Any, kind: Kind) -> Any:
    if value is None or isinstance(value, str):
        return value
    if kind in (MIXED, {}):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(kind, list):
        return [_stored(item, kind[0]) for item in value]
    if isinstance(kind, dict):
        return {key: _stored(item, kind[key]) for key, item in value.items()}
    return float(value) if kind == "number" else value
