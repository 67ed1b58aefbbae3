"""JSON Lines."""

from __future__ import annotations

import json
from collections.abc import Iterator

from constrained_gen.batch.reading.records import Record, plain
from constrained_gen.batch.reading.text import TextFile


def records(file: TextFile) -> Iterator[Record]:
    for number, line in enumerate(file.lines(), 1):
        text = line.strip().rstrip("\x1a")  # the end-of-file mark of DOS
        if not text:
            continue
        try:
            cells = plain(json.loads(text))
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            yield Record({}, f"Line {number} is not valid JSON: {cause}.")
            continue
        if isinstance(cells, dict):
            yield Record(cells, file.damage(text, number))
        else:
            yield Record({}, f'Line {number} is not an object such as {{"prompt": "..."}}.')
