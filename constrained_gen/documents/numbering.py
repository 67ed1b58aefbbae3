"""The numbers that Word puts before clauses and list items. A DOCX stores only their rules."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Any

_ROMAN = {1000: "m", 900: "cm", 500: "d", 400: "cd", 100: "c", 90: "xc", 50: "l", 40: "xl"}
_ROMAN |= {10: "x", 9: "ix", 5: "v", 4: "iv", 1: "i"}


class Numbering:
    def __init__(self, numbering: Any, styles: Any):
        """The root elements of numbering.xml and styles.xml."""
        self._rules = _by("abstractNumId", numbering, "abstractNum")
        self._lists = _by("numId", numbering, "num")
        self._styles = _by("styleId", styles, "style")
        self._counts: dict[str, dict[int, int]] = defaultdict(dict)  # by rule, and by level
        self._begun: set[tuple[str, int]] = set()

    def next(self, given: dict[str, str]) -> str:
        """For a paragraph with this `pStyle`, `numId` and `ilvl`. Empty if it has no number."""
        style = self._styles.get(given.get("pStyle", ""))
        for _ in range(9):  # styles may be based on each other in a circle
            if style is not None:
                found = {
                    key: _value(style, f"pPr/{{*}}numPr/{{*}}{key}") for key in ("numId", "ilvl")
                }
                given = {key: value for key, value in found.items() if value} | given
                style = self._styles.get(_value(style, "basedOn"))
        key, depth = given.get("numId", ""), int(given.get("ilvl", 0))
        if key not in self._lists:
            return ""
        rule = _value(self._lists[key], "abstractNumId")
        changes = _by("ilvl", self._lists[key], "lvlOverride")
        levels = _by("ilvl", self._rules.get(rule), "lvl") | _by("ilvl", self._lists[key], "lvl")
        level = levels.get(str(depth))
        if _value(level, "numFmt") == "bullet":
            return "• "

        def start(at: int) -> int:
            return int(_value(levels.get(str(at)), "start") or 0)

        counts = {at: count for at, count in self._counts[rule].items() if at <= depth}
        restart = (key, depth) not in self._begun and _value(
            changes.get(str(depth)), "startOverride"
        )
        counts[depth] = int(restart) if restart else counts.get(depth, start(depth) - 1) + 1
        self._counts[rule] = counts
        self._begun.add((key, depth))

        def number(match: re.Match[str]) -> str:
            at = int(match[1]) - 1
            is_decimal = level is not None and level.find("{*}isLgl") is not None
            style = "" if is_decimal else _value(levels.get(str(at)), "numFmt")
            return _spelled(counts.setdefault(at, start(at)), style)

        return re.sub("%([1-9])", number, _value(level, "lvlText")[:100]) + " "


def _spelled(number: int, style: str) -> str:
    text = f"{number:02}" if style == "decimalZero" else str(number)
    if style.endswith("Letter") and 0 < number < 4000:
        text = chr(ord("a") + (number - 1) % 26) * ((number + 25) // 26)
    elif style.endswith("Roman") and 0 < number < 4000:
        text = ""
        for value, letters in _ROMAN.items():
            text, number = text + letters * (number // value), number % value
    return text.upper() if style.startswith("upper") else text


def _by(key: str, root: Any, tag: str) -> dict[str, Any]:
    return {} if root is None else {_attribute(one, key): one for one in root.iter("{*}" + tag)}


def _value(element: Any, path: str) -> str:
    found = None if element is None else element.find("{*}" + path)
    return "" if found is None else _attribute(found, "val")


def _attribute(element: Any, name: str) -> str:
    return next((value for key, value in element.items() if key.endswith("}" + name)), "")
