"""From results to the page's data. The other files here are the page itself."""

from __future__ import annotations

import base64
import hashlib
import json
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from constrained_gen.engine.result import Result
from constrained_gen.schema.pointers import leaves

Document = dict[str, Any]


class Summary(NamedTuple):
    """Of a report."""

    table: list[list[str]]
    notes: list[str]
    curve: list[tuple[float, float]]  # the share accepted, and its error rate
    point: tuple[float, float] | None  # where a profile's flags are


def review(results: Any, path: str | os.PathLike[str], names: Iterable[Any] | None) -> None:
    results = [results] if isinstance(results, Result) else list(results)
    schemas = {id(one.schema): one.schema for one in results if isinstance(one, Result)}
    if not (results and all(isinstance(one, Result) and one.schema is not None for one in results)):
        raise TypeError("review() takes one or more results of extract, one for each text.")
    schema, *others = schemas.values()
    if any(one != schema for one in others):
        raise ValueError("The results have several schemas. Write a page for each.")
    names = [f"Text {at}" for at in range(len(results))] if names is None else list(map(str, names))
    if len(names) != len(results):
        raise ValueError(f"There are {len(names)} names for {len(results)} results. Give one each.")
    write(
        path, [document(one, n, one.source) for one, n in zip(results, names, strict=True)], schema
    )


def document(
    result: Result, name: str, text: str | None, labels: Iterable[tuple[str, Any]] = ()
) -> Document:
    fields = {pointer: asdict(field) for pointer, field in result.fields.items()}
    # A choice or a regex has plain text, and no JSON.
    answer = json.dumps(result.value) if result.value == result.text else result.text
    return of_answer(name, text, None if result.error else answer, fields, result.error, labels)


def of_answer(
    name: str,
    text: str | None,
    answer: str | None,
    fields: Mapping[str, Mapping[str, Any]],
    error: str | None,
    labels: Iterable[tuple[str, Any]] = (),
) -> Document:
    """Values travel as JSON text, since JavaScript would round long numbers. `labels` are those of
    the fields that were wrong."""
    data = (answer or "null").encode()
    return {
        # The browser keeps a person's work under this, so it survives a page that is written anew.
        "id": _id([name, text, answer]),
        "name": name,
        "text": text or "",
        "error": error,
        "layout": json.loads(data),
        "values": {one.pointer: data[one.start : one.end].decode() for one in leaves(data)},
        "fields": {
            pointer: {
                "confidence": round(field["confidence"], 4),
                "review": field.get("review"),
                "span": field.get("span"),
                "others": [_json(one["value"]) for one in field.get("alternatives", ())[:5]],
            }
            for pointer, field in fields.items()
        },
        "labels": [(pointer, _json(value)) for pointer, value in labels],
    }


def write(
    path: str | os.PathLike[str],
    documents: list[Document],
    schema: Any,
    summary: Summary | None = None,
) -> None:
    names = "page.html", "page.css", "schema.js", "answer.js", "page.js"
    html, css, *scripts = (Path(__file__).with_name(one).read_text("utf-8") for one in names)
    script = "\n".join(['"use strict";', *scripts])
    data = {"schema": schema, "schemaId": _id(schema), "documents": documents}
    rates = [rate for _, rate in [*summary.curve, summary.point or (0, 0)]] if summary else []
    rendered = jinja2.Template(html, autoescape=True).render(
        css=css,
        script=script,
        # The page's policy lets no other script run, and nothing leave it.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=json.dumps(data).replace("<", "\\u003c"),
        summary=summary,
        top=math.ceil(max([*rates, 0.01]) * 25) / 25,  # so that each quarter is a whole percent
    )
    Path(path).write_bytes(rendered.encode(errors="replace"))


def _id(value: Any) -> str:
    return hashlib.blake2b(json.dumps(value).encode(), digest_size=8).hexdigest()


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
