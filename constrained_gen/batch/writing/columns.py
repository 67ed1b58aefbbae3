"""From a journal's lines to the columns of a table."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from constrained_gen.batch.reading.parquet import Parquet
from constrained_gen.batch.writing import kinds
from constrained_gen.batch.writing.journal import Line
from constrained_gen.batch.writing.kinds import Kind

Keys = tuple[str, ...]


class Layout(NamedTuple):
    """What a job knows of its columns before it has any rows."""

    schema: Any = None  # of the value; None if that is text
    has_confidence: bool = False
    has_reasoning: bool = False
    options: tuple[str, ...] = ()  # that are ranked
    is_input_typed: bool = True  # whether its format tells numbers from text
    parquet: Parquet | None = None  # the input, whose columns a Parquet table takes as they are


class Column(NamedTuple):
    name: str
    kind: Kind
    cell: Callable[[Line], Any]
    is_input: bool = False


def columns_of(lines: Iterable[Line], layout: Layout) -> list[Column]:
    """A name that is taken gets a prefix. The job's own columns choose first, the input's last."""
    inputs, value = None, kinds.of_schema(layout.schema)
    if layout.parquet:
        inputs = dict.fromkeys(layout.parquet.schema.names)
    for line in lines:
        inputs = kinds.widened(inputs, kinds.of_value(line["input"]))
        value = kinds.widened(value, kinds.of_value(line["value"]))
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
    answers = []
    for keys, kind in _leaves(value):
        answers.append(field := column(".".join(keys) if keys else "value", kind, "value", *keys))
        if layout.has_confidence or layout.options:
            name = free(f"{field.name}.confidence" if keys else "confidence", "value")
            answers.append(Column(name, "number", partial(_confidence, _pointer(keys))))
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


def _at(keys: Keys, value: Any) -> Any:
    for key in keys:
        value = None if value is None else value.get(key)
    return value


def _pointer(keys: Keys) -> str:
    return "".join("/" + key.replace("~", "~0").replace("/", "~1") for key in keys)


def _confidence(pointer: str, line: Line) -> float | None:
    """That of a list is the lowest inside it."""
    if ranking := line.get("ranking"):
        return float(max(ranking.values()))
    fields = line.get("fields", {})
    inside = [pointer] if pointer in fields else [p for p in fields if p.startswith(pointer + "/")]
    return min((fields[one]["confidence"] for one in inside), default=None)
