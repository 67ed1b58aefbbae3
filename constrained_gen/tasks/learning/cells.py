"""From a row's cells, as people type them, to its label."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from difflib import get_close_matches
from typing import Any

from babel import Locale
from pydantic import TypeAdapter

from constrained_gen.tables.records import folded, listed, matching
from constrained_gen.tasks.extraction.answers import dumps
from constrained_gen.tasks.extraction.conversion import dates, numbers
from constrained_gen.tasks.extraction.conversion.notation import Notation
from constrained_gen.tasks.learning.fields import ROOT, Fields, Location, is_empty

_WHOLE = ("value", "label", "answer")  # names of a column that holds the whole label
_BOOLEAN = TypeAdapter(bool)
_SHEET_ERROR = re.compile(r"#N/A|#[A-Z][A-Z/0]+[!?]")
_FORMULA_GUARD = re.compile(r"^'(?=\s*[=+\-@])")


class Cells:
    """A label is in one column, or has a column for each field, such as `address.city`.

    The values of a JSON file have their types already, and stay as they are.
    """

    def __init__(
        self,
        path: str,
        rows: list[dict[str, Any]],
        text_column: str,
        fields: Fields,
        is_json: bool,
        locale: Locale | None,
    ):
        self._fields, self._is_json = fields, is_json
        names = list(dict.fromkeys(name for row in rows for name in row))
        self._names = [name for name in names if name not in matching(names, text_column)]
        self._is_job = {"row", "finish", "error"} <= {*names}  # output of ours, corrected
        whole = [name for wanted in _WHOLE for name in matching(self._names, wanted)]
        if fields.kind(ROOT).members:
            whole = [name for name in whole if any(_is_object(row.get(name)) for row in rows)]
        self._columns = {ROOT: whole[0]} if whole else dict(self._by_field(ROOT))
        if not whole:
            self._check_columns(path, text_column)
        # How the file writes one number or date shows how it writes the others.
        typed = [name for at, name in self._columns.items() if name and fields.kind(at).conversion]
        written = (cell for row in rows for name in typed if isinstance(cell := row.get(name), str))
        evidence = " | ".join(written)
        self._notations = [Notation(evidence, None), Notation(evidence, locale)]

    def _check_columns(self, path: str, text_column: str) -> None:
        """A misspelt column would say that the texts lack its field. JSON may leave a key out."""
        dotted = {".".join(map(str, at.keys)): name for at, name in self._columns.items()}
        lacking = [field for field, name in dotted.items() if not name]
        if len(lacking) == len(dotted) or (lacking and not self._is_json):
            raise ValueError(
                f"{path} has no column {listed(lacking) or repr(_WHOLE[0])}; it has "
                f"{listed(self._names) or 'none'} beside the texts in {text_column!r}. Give each "
                "field a column, even an empty one, or put the whole label into a column 'value'."
            )
        for name in (name for name in self._names if name not in dotted.values()):
            is_repeat = name.removesuffix(" 2") in dotted.values()
            if is_repeat or (self._is_json and get_close_matches(name, dotted, cutoff=0.75)):
                raise ValueError(f"{path} has {name!r}, which is like a field's name. Rename it.")

    def _by_field(self, at: Location) -> Iterator[tuple[Location, str | None]]:
        for key in self._fields.kind(at).members:
            child = self._fields.child(at, key)
            dotted = ".".join(map(str, child.keys))
            found = matching(self._names, dotted)
            found = found or [name for name in self._names if _letters(name) == _letters(dotted)]
            if len(found) > 1:
                raise ValueError(f"The columns {listed(found)} are one field. Rename all but one.")
            has_parts = any(folded(name).startswith(folded(dotted) + ".") for name in self._names)
            if has_parts and not found and self._fields.kind(child).members:
                yield from self._by_field(child)
            else:
                yield child, next(iter(found), None)

    def value(self, row: dict[str, Any]) -> Any:
        """Raises ValueError for a cell that cannot be read."""
        cells = {at: row.get(name or "") for at, name in self._columns.items()}
        if self._is_job and row.get("finish") == "failed" and all(map(is_empty, cells.values())):
            raise ValueError("Its job failed on it, so it has no label.")
        is_blank = cells.get(ROOT, 0) in (None, None if self._is_json else "")
        if is_blank and not self._fields.kind(ROOT).is_nullable:
            raise ValueError("It has no label.")
        return self._assembled({at: self._read(cell, at) for at, cell in cells.items()}, ROOT)

    def _assembled(self, values: dict[Location, Any], at: Location) -> Any:
        if at in values:
            return values[at]
        kind, found = self._fields.kind(at), {}
        for key, is_required in kind.members.items():
            value = self._assembled(values, self._fields.child(at, key))
            if value is not None or is_required:
                found[key] = value
        may_lack = kind.is_optional or kind.is_nullable
        return None if may_lack and all(map(is_empty, found.values())) else found

    def _read(self, cell: Any, at: Location) -> Any:
        kind = self._fields.kind(at)
        if isinstance(cell, str | None) and is_empty(cell):
            if self._is_json and cell is not None and kind.is_scalar:
                return cell
            return [] if kind.is_list and not kind.is_nullable else None
        if not isinstance(cell, str):
            is_text = kind.types - {"null"} == {"string"} and not self._is_json
            return self._read(dumps(cell), at) if is_text else cell
        text = _FORMULA_GUARD.sub("", cell.strip())
        if not kind.is_scalar and text[0] in "[{":
            try:
                return json.loads(text)
            except (ValueError, RecursionError) as error:
                raise ValueError(f"{text!r:.60} is not valid JSON: {error}.") from None
        if self._is_json:
            return cell
        if _SHEET_ERROR.fullmatch(text):
            raise ValueError(f"A cell holds the spreadsheet's error {text}.")
        if kind.is_list:
            items = [one for one in re.split(r"[;\n]", text) if one.strip()]
            if "," in text and not re.search(r"[;\n]", text):
                raise ValueError(
                    f"{text!r:.60} may be one item or several. End each item with a semicolon."
                )
            return [self._read(one, self._fields.child(at, n)) for n, one in enumerate(items)]
        return self._scalar(text, at)

    def _scalar(self, text: str, at: Location) -> Any:
        """One that cannot be converted stays text, and the schema then says what is wrong."""
        kind = self._fields.kind(at)
        spelt = {one if isinstance(one, str) else dumps(one): one for one in kind.options}
        found = matching(spelt, text)
        found = found or [o for o in spelt if folded(o.replace("_", " ")) == folded(text)]
        if len(found) == 1:
            return spelt[found[0]]
        if "boolean" in kind.types and "string" not in kind.types:
            with suppress(ValueError):
                return _BOOLEAN.validate_python(text)
        if self._is_job and kind.conversion == "number" and re.fullmatch(r"-?\d+\.\d+", text):
            return float(text)
        for form in kind.conversions if any(map(str.isdecimal, text)) else ():
            for notation in self._notations:
                readings = (
                    numbers.read(text, notation)
                    if form == "number"
                    else dates.read(text, form, notation)
                )
                left = [one.json for one in readings if not one.is_ruled_out]
                if len(left) == 1:
                    return json.loads(left[0])
            if left:
                raise ValueError(
                    f"{text!r} may be {' or '.join(left)}. Pass the locale, such as de or en_GB."
                )
        return text


def _is_object(cell: Any) -> bool:
    return isinstance(cell, dict) or (isinstance(cell, str) and cell.lstrip().startswith("{"))


def _letters(name: str) -> str:
    """So that "Due date" names `due_date` and `dueDate`."""
    return re.sub(r"[\s_-]", "", folded(name))
